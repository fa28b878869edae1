"""DecodeImage against Pillow, and on bad files."""

import shutil
import struct
import subprocess
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import feedline as fl
from feedline import ops
from support import apply, encode, noise, photograph, pillow_pixels

PHOTO = photograph(75, 101)
DECODE = ops.DecodeImage()


@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    mode=st.sampled_from(["RGB", "L"]),
    subsampling=st.sampled_from([0, 1, 2]),
    quality=st.integers(5, 100),
    progressive=st.booleans(),
    restart_marker_blocks=st.sampled_from([0, 1, 3]),
)
def test_jpeg_is_pillows_bit_for_bit(height, width, mode, **options):
    data = encode(photograph(height, width).convert(mode), **options)
    np.testing.assert_array_equal(apply(data, DECODE), pillow_pixels(data))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_cmyk_jpeg_becomes_rgb(progressive, subsampling):
    image = Image.merge("CMYK", [*PHOTO.split(), photograph(75, 101, seed=1).convert("L")])
    data = encode(image, progressive=progressive, subsampling=subsampling)
    np.testing.assert_array_equal(apply(data, DECODE), pillow_pixels(data))


def test_ycck_jpeg_becomes_rgb():
    data = bytearray(encode(PHOTO.convert("CMYK")))
    data[data.index(b"Adobe") + 11] = 2
    np.testing.assert_array_equal(apply(bytes(data), DECODE), pillow_pixels(data))


def test_jpeg_that_stores_rgb():
    data = encode(PHOTO, keep_rgb=True)
    np.testing.assert_array_equal(apply(data, DECODE), pillow_pixels(data))


@pytest.mark.skipif(not shutil.which("cjpeg"), reason="libjpeg-turbo's cjpeg is not installed")
@pytest.mark.parametrize(
    "options",
    [
        "-arithmetic",
        "-arithmetic -progressive",
        "-sample 4x1",
        "-sample 1x2",
        "-sample 2x2,2x1,1x1",
        "-grayscale -sample 2x2",
        "-rgb -progressive",
        "-scans one-per-channel",
        "-lossless 1",
        "-lossless 4 -grayscale",
    ],
)
def test_jpeg_kinds_that_pillow_cannot_write(options, tmp_path):
    (tmp_path / "one-per-channel").write_text("0; 1; 2;")
    command = ["cjpeg", *options.split()]
    pixels = encode(PHOTO, "PPM")
    written = subprocess.run(command, input=pixels, capture_output=True, cwd=tmp_path)
    if written.returncode and "lossless" in options:
        pytest.skip("cjpeg writes lossless JPEG only from version 3")
    expected = pillow_pixels(written.stdout)
    crop = ops.RandomCrop(20)
    np.testing.assert_array_equal(apply(written.stdout, DECODE), expected)
    np.testing.assert_array_equal(apply(written.stdout, DECODE, crop), apply(expected, crop))


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("BMP", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1")],
        *[("TIFF", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "CMYK")],
        *[
            ("TIFF", "RGB", {"compression": kind})
            for kind in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")
        ],
        ("TIFF", "1", {"compression": "group4"}),
        ("TIFF", "P", {"compression": "tiff_lzw"}),
        ("TIFF", "P", {"big_tiff": True}),
        ("TIFF", "YCbCr", {"compression": "jpeg"}),
        ("TIFF", "RGB", {"big_tiff": True}),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGB", {"quality": 80}),
        ("WEBP", "RGBA", {"quality": 80}),
        ("GIF", "P", {}),
        ("GIF", "P", {"save_all": True, "append_images": [ImageOps.invert(PHOTO)]}),
        ("PPM", "RGB", {}),
        ("PPM", "L", {}),
    ],
)
def test_other_formats_give_pillows_pixels(format, mode, options):
    data = encode(PHOTO.convert(mode), format, **options)
    np.testing.assert_array_equal(apply(data, DECODE), pillow_pixels(data))


def test_uint8_keeps_the_high_byte_of_16_bit_samples():
    samples = np.random.default_rng(0).integers(0, 1 << 16, (9, 7), np.uint16)
    decoded = apply(encode(Image.fromarray(samples), "PNG"), ops.DecodeImage(dtype="uint8"))
    np.testing.assert_array_equal(decoded, np.stack([samples >> 8] * 3, axis=-1))


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_png_suite(public_data):
    paths = sorted((public_data / "formats/png").glob("*.png"))
    assert len(paths) > 40
    decode = ops.DecodeImage(background=None, dtype="uint8")
    for path in paths:
        with Image.open(path) as image:
            # Pillow clips 16-bit grey instead of scaling it.
            is_deep = image.mode == "I;16"
            image = Image.fromarray((np.asarray(image) >> 8).astype("u1")) if is_deep else image
            expected = np.asarray(image.convert("RGB"))
        np.testing.assert_array_equal(apply(path.read_bytes(), decode), expected, str(path))


def test_real_photographs_are_pillows_bit_for_bit(public_data):
    files = fl.open(public_data / "imagenet-200")
    for file, decoded in zip(files, files.map(DECODE), strict=True):
        np.testing.assert_array_equal(decoded["image"], pillow_pixels(file["image"]))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_gray_mode_is_pillows(format):
    data = encode(PHOTO, format)
    np.testing.assert_array_equal(apply(data, ops.DecodeImage("GRAY")), pillow_pixels(data, "L"))


def test_exif_examples(public_data):
    for path in (public_data / "formats/exif").glob("*.jpg"):
        with Image.open(path) as image:
            upright = np.asarray(ImageOps.exif_transpose(image))
        decoded = apply(path.read_bytes(), DECODE)
        np.testing.assert_array_equal(decoded, upright)


def test_harmless_oddities_are_accepted():
    data = encode(PHOTO)
    tables = data.index(b"\xff\xdb")
    for odd in (
        data + b"a trailer, as some cameras write",
        data[:tables] + b"\0\0\0\0\0stray" + data[tables:],
        data[:-2] + b"\0" * 20 + data[-2:],
    ):
        np.testing.assert_array_equal(apply(odd, DECODE), pillow_pixels(data))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restart_marker_rows", [0, 1])
def test_a_truncated_jpeg_is_reported_wherever_the_crop_falls(progressive, restart_marker_rows):
    data = encode(PHOTO, progressive=progressive, restart_marker_rows=restart_marker_rows)
    for length in [*range(3, len(data) - 4, 23), len(data) - 4]:
        for transforms in ([], [ops.CenterCrop(2)]):
            with pytest.raises(fl.SampleError, match=r"DecodeImage.*(truncated|damaged)"):
                apply(data[:length], DECODE, transforms)


def test_a_jpeg_that_lost_its_middle_is_reported():
    data = encode(PHOTO)
    with pytest.raises(fl.SampleError, match=r"truncated|damaged"):
        apply(data[: len(data) // 2] + data[-2:], DECODE)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.95])
def test_other_truncated_files_are_reported(format, kept):
    data = encode(PHOTO, format)
    with pytest.raises(fl.SampleError, match="DecodeImage"):
        apply(data[: int(len(data) * kept)], DECODE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
def test_damaged_bytes_give_pixels_or_a_sample_error(format):
    original = encode(photograph(24, 24), format)
    rng = np.random.default_rng(0)
    files = []
    for _ in range(400):
        data = np.frombuffer(original, np.uint8).copy()
        data[rng.integers(0, min(len(data), rng.choice([64, 700])), 3)] = noise(3, seed=rng)
        files.append(data.tobytes())
    transforms = ops.DecodeImage(max_pixels=10**6), ops.RandomResizedCrop(8)
    data = fl.from_arrays({"image": [*files, *[original] * 400]}).map(transforms)
    loader = fl.Loader(data, 800, on_error="replace")
    (batch,) = loader
    assert batch["image"].shape == (800, 8, 8, 3)
    assert 0 < loader.stats()["errors"] == (~batch.valid[:400]).sum()


def claiming_60000_squared(format):
    data = bytearray(encode(PHOTO, format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
    elif format == "PNG":
        struct.pack_into(">II", data, 16, 60000, 60000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif format == "GIF":
        struct.pack_into("<HH", data, 6, 60000, 60000)
    else:
        struct.pack_into("<ii", data, 18, 60000, 60000)
    return bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
def test_a_huge_image_is_refused_from_its_header(format):
    with pytest.raises(fl.SampleError, match=r"60000 high.*178956970 pixels; raise max_pixels"):
        apply(claiming_60000_squared(format), DECODE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_pixel_limit_is_exact_and_can_be_set(format):
    data = encode(PHOTO, format)
    assert apply(data, ops.DecodeImage(max_pixels=75 * 101)).shape == (75, 101, 3)
    with pytest.raises(fl.SampleError, match="max_pixels"):
        apply(data, ops.DecodeImage(max_pixels=75 * 101 - 1))
