"""Transparency, depth, masks, JPEGs without an end marker, and formats that are not supported."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import ops
from support import apply, encode, noise, photograph, pillow_pixels, write_files

PHOTO = photograph(37, 50)
DECODE = ops.DecodeImage()
UNCHANGED = ops.DecodeImage("UNCHANGED")
INDEX = ops.DecodeImage("INDEX")


def assert_same(found, expected):
    np.testing.assert_array_equal(found, np.asarray(expected), strict=True)


def deep_noise(*shape):
    return np.random.default_rng(0).integers(0, 1 << 16, shape, np.uint16)


def composited(file, color=(255, 255, 255)):
    image = Image.open(io.BytesIO(file)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, color), image).convert("RGB")


def test_hidden_alpha(tmp_path):
    pixels = np.full((20, 20, 4), (255, 0, 255, 0), np.uint8)
    pixels[5:15, 5:15] = 10, 120, 30, 255
    Image.fromarray(pixels).save(path := tmp_path / "0.png")
    image = fl.open(tmp_path).map(DECODE)[0]["image"]
    assert image[0, 0].tolist() == [255, 255, 255]
    assert_same(image, composited(path.read_bytes()))


RGBA = Image.fromarray(noise(37, 50, 4))
TRANSPARENT = {
    "PNG": lambda: encode(RGBA, "PNG"),
    "PNG, grey": lambda: encode(RGBA.convert("LA"), "PNG"),
    "PNG, palette": lambda: encode(PHOTO.convert("P"), "PNG", transparency=bytes(noise(200))),
    "PNG, one level": lambda: encode(Image.fromarray(noise(9, 9) % 4), "PNG", transparency=2),
    "PNG, one colour": lambda: encode(PHOTO, "PNG", transparency=PHOTO.getpixel((3, 3))),
    "GIF": lambda: encode(PHOTO.quantize(8), "GIF", transparency=3),
    "WebP": lambda: encode(RGBA, "WEBP", quality=80),
    "WebP, lossless": lambda: encode(RGBA, "WEBP", lossless=True, exact=True),
    "TIFF": lambda: encode(RGBA, "TIFF"),
    "TIFF, grey": lambda: encode(RGBA.convert("LA"), "TIFF"),
    "TIFF, palette": lambda: encode(RGBA.convert("PA"), "TIFF"),
}


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("kind", TRANSPARENT)
def test_transparency_is_composited_as_pillow_does(kind):
    file = TRANSPARENT[kind]()
    assert_same(apply(file, DECODE), composited(file))
    assert_same(apply(file, ops.DecodeImage(background=0)), composited(file, (0, 0, 0)))
    colored = composited(file, (9, 130, 250))
    assert_same(apply(file, ops.DecodeImage(background=(9, 130, 250))), colored)
    grey = ops.DecodeImage("GRAY", background=(9, 130, 250))
    assert_same(apply(file, grey), colored.convert("L"))
    assert_same(apply(file, ops.DecodeImage(background=None)), pillow_pixels(file))


def test_every_level_and_alpha_is_composited_as_pillow_does():
    level, alpha = np.indices((256, 256), np.uint8)
    file = encode(Image.fromarray(np.dstack([level, level, level, alpha])), "PNG")
    for color in [(255, 0, 127), (1, 128, 254)]:
        assert_same(apply(file, ops.DecodeImage(background=color)), composited(file, color))


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bit_transparency(channels):
    pixels = deep_noise(9, 11, channels)
    opacity = pixels[..., -1:] / 65535
    expected = np.rint(pixels[..., :-1] * opacity + np.multiply([255, 0, 9], 257) * (1 - opacity))
    found = apply(imagecodecs.png_encode(pixels), ops.DecodeImage(background=(255, 0, 9)))
    assert_same(found, expected.astype("u2"))


def test_an_unused_fourth_byte_of_a_bmp_is_not_alpha():
    plain = struct.pack("<IiiHHI20x", 40, 1, 1, 1, 32, 0)
    file = b"BM" + struct.pack("<I4xI", 58, 54) + plain + bytes([10, 20, 30, 0])
    assert apply(file, DECODE).tolist() == [[[30, 20, 10]]]
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    header = struct.pack("<IiiHHI20x", 108, 1, 1, 1, 32, 3) + masks + bytes(52)
    declared = b"BM" + struct.pack("<I4xI", 126, 122) + header
    assert apply(declared + bytes([1, 2, 3, 0]), DECODE).tolist() == [[[3, 2, 1]]]
    assert apply(declared + bytes([0, 0, 0, 51]), DECODE).tolist() == [[[204] * 3]]


def test_a_background_has_one_or_three_levels():
    with pytest.raises(fl.ArgumentError, match="background must be"):
        ops.DecodeImage(background=(1, 2))


def test_depth_png(tmp_path):
    depth = np.linspace(100, 4001, 48).astype("u2").reshape(6, 8)
    Image.fromarray(depth).save(tmp_path / "0.png")
    files = fl.open(tmp_path)
    assert_same(files.map(DECODE)[0]["image"], np.dstack([depth] * 3))
    for mode in ("GRAY", "UNCHANGED", "INDEX"):
        (batch,) = fl.Loader(files.map(ops.DecodeImage(mode)), 1)
        assert_same(batch["image"][0], depth)
    instances = np.array([[7, 26001, 26002]], np.uint16)
    assert_same(apply(encode(Image.fromarray(instances), "PNG"), INDEX), instances)


def test_16_bit_colour_keeps_its_values():
    pixels = deep_noise(9, 11, 3)
    file = imagecodecs.png_encode(pixels)
    assert_same(apply(file, DECODE), pixels)
    assert_same(apply(file, DECODE, ops.CenterCrop(3)), pixels[3:6, 4:7])
    grey = apply(file, ops.DecodeImage("GRAY"))
    assert grey.dtype == np.uint16
    assert np.abs(grey - pixels @ [0.299, 0.587, 0.114]).max() < 1.5
    assert_same(apply(file, ops.DecodeImage(dtype="uint8")), pillow_pixels(file))


def test_dedup_compares_deep_images_by_their_pictures(tmp_path):
    picture, *scans = (np.asarray(photograph(64, 64, seed).convert("L")) for seed in range(3))
    first, second = (scan.astype("u2") * 3 for scan in scans)
    images = [picture, picture * np.uint16(257), first, second, second + 1]
    for number, image in enumerate(images):
        write_files(tmp_path / "scans", {f"{number}.png": encode(Image.fromarray(image), "PNG")})
    report = fl.dedup(fl.open(tmp_path / "scans"), tmp_path / "found")
    assert (report["clusters"], report["duplicates"]) == (2, 2)
    assert Path(report["page"]).read_text().count("<img") == 4


def test_uint8_never_changes_a_class_number():
    narrow = ops.DecodeImage("INDEX", dtype=np.uint8)
    classes = noise(4, 5)
    assert_same(apply(encode(Image.fromarray(classes.astype("u2")), "PNG"), narrow), classes)
    with pytest.raises(fl.SampleError, match="do not fit uint8"):
        apply(encode(Image.fromarray(deep_noise(4, 5)), "PNG"), narrow)


@pytest.mark.parametrize("max_value", [1, 15, 100, 255, 256, 1023, 4095, 65534, 65535])
@pytest.mark.parametrize("is_text", [False, True])
def test_a_pgm_with_any_maximum(max_value, is_text):
    values = (deep_noise(16, 20) % np.uint32(max_value + 1)).astype(
        "u2" if max_value > 255 else "u1"
    )
    text = " ".join(map(str, values.flat)).encode()
    data = text if is_text else values.astype(values.dtype.newbyteorder(">")).tobytes()
    file = b"P%d\n# a comment\n20 16\n%d\n" % (2 if is_text else 5, max_value) + data
    scaled = np.asarray(Image.open(io.BytesIO(file))).astype(values.dtype)
    assert_same(apply(file, ops.DecodeImage("GRAY")), scaled)
    assert_same(apply(file, UNCHANGED), values)
    assert_same(apply(file, INDEX), values)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[("PNG", mode, {}) for mode in ("L", "LA", "RGB", "RGBA")],
        *[("TIFF", mode, {}) for mode in ("L", "LA", "RGBA", "CMYK", "I", "F")],
        *[("JPEG", mode, {}) for mode in ("L", "RGB", "CMYK")],
        *[("JPEG", mode, {"progressive": True}) for mode in ("L", "RGB")],
        ("WEBP", "RGBA", {}),
        ("BMP", "L", {}),
        ("PPM", "RGB", {}),
    ],
)
def test_unchanged_keeps_the_files_channels(format, mode, options):
    file = encode(RGBA.convert(mode), format, **options)
    expected = np.asarray(Image.open(io.BytesIO(file)))
    assert_same(apply(file, UNCHANGED), expected)
    assert_same(apply(file, UNCHANGED, ops.CenterCrop((5, 10))), expected[16:21, 20:30])


@pytest.mark.parametrize("kind", ["PNG, palette", "GIF", "TIFF, palette"])
def test_unchanged_gives_the_colours_of_a_palette(kind):
    file = TRANSPARENT[kind]()
    assert_same(apply(file, UNCHANGED), pillow_pixels(file, "RGBA"))


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {"bits": 2}), ("PNG", {"bits": 4}), ("GIF", {}), ("BMP", {}), ("TIFF", {})],
)
def test_index_gives_the_indices_of_any_palette(format, options):
    indices = noise(7, 13) % 4
    image = Image.fromarray(indices)
    image.putpalette(noise(12).tobytes())
    assert_same(apply(encode(image, format, **options), INDEX), indices)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM"])
def test_index_of_a_bilevel_image_is_0_or_1(format):
    mask = noise(7, 13) % 2
    assert_same(apply(encode(Image.fromarray(mask > 0), format), INDEX), mask)


def test_index_of_a_bmp_with_run_lengths():
    header = struct.pack("<IiiHHI12xI4x", 40, 5, 1, 1, 4, 2, 3) + noise(12).tobytes()
    file = b"BM" + struct.pack("<I4xI", 70, 66) + header + bytes([5, 0x21, 0, 1])
    assert apply(file, INDEX).tolist() == [[2, 1, 2, 1, 2]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_index_refuses_colours(format):
    with pytest.raises(fl.SampleError, match="needs a PNG with a palette"):
        apply(encode(PHOTO, format), INDEX)


def test_jpeg_no_end(tmp_path):
    file = encode(photograph(64, 96))
    (tmp_path / "a.jpg").write_bytes(file[:-2] + b"camera trailer " * 20)
    assert_same(fl.open(tmp_path).map(DECODE)[0]["image"], pillow_pixels(file))


JPEG_KINDS = pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("L", {"optimize": True}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"progressive": True}),
        ("L", {"progressive": True, "restart_marker_rows": 1}),
        ("RGB", {"keep_rgb": True}),
        ("CMYK", {}),
    ],
)


@JPEG_KINDS
def test_whole_pixels_need_no_end_marker(mode, options):
    crop = ops.RandomCrop(9)
    for image in (PHOTO, photograph(20, 33, seed=1), Image.new("RGB", (64, 64), "grey")):
        file = encode(image.convert(mode), **options)
        expected = pillow_pixels(file)
        for end in (b"", b"\xff", bytes(300), b"trailer " * 9, b"ab\xff\xd5", file, b"\xff\xd9ab"):
            if end == bytes(300) and file[-3] == 0:
                continue  # Nothing tells this from a file that was filled with zeros.
            assert_same(apply(file[:-2] + end, DECODE), expected)
            assert_same(apply(file[:-2] + end, DECODE, crop), apply(expected, crop))


@JPEG_KINDS
@pytest.mark.parametrize("is_filled", [False, True])
def test_a_jpeg_that_lacks_pixels_is_still_reported(mode, options, is_filled):
    file = encode(PHOTO.convert(mode), **options)
    scans = [at for at in range(len(file)) if file[at : at + 2] == b"\xff\xda"]
    for length in (*scans, *range(scans[0], len(file) - 5, 7)):
        cut = file[:length].ljust(len(file) * is_filled, b"\0")
        with pytest.raises(fl.SampleError, match=r"truncated|damaged"):
            apply(cut, DECODE, ops.CenterCrop(2))


def with_frame(marker, bits):
    file = bytearray(encode(PHOTO))
    frame = file.index(b"\xff\xc0")
    file[frame + 1] = marker
    file[frame + 4] = bits
    return bytes(file)


UNSUPPORTED = {
    "AVIF is not supported; read it with Pillow": lambda: encode(PHOTO, "AVIF"),
    "HEIC is not supported.*pillow-heif": lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "JPEG XL is not supported": lambda: imagecodecs.jpegxl_encode(np.asarray(PHOTO)),
    "JPEG 2000 is not supported": lambda: encode(PHOTO, "JPEG2000"),
    "PDF is not supported": lambda: encode(PHOTO, "PDF"),
    "ICO is not supported": lambda: encode(PHOTO, "ICO"),
    "PFM is not supported": lambda: encode(PHOTO.convert("F"), "PPM"),
    "OpenEXR is not supported": lambda: b"v/1\x01\x02\0\0\0",
    "PSD is not supported": lambda: b"8BPS\0\x01",
    "DICOM is not supported.*pydicom": lambda: bytes(128) + b"DICM",
    "SVG is not supported": lambda: b'<?xml version="1.0"?>\n<svg width="1"/>',
    "camera raw is not supported": lambda: encode(PHOTO, "TIFF", tiffinfo={50706: b"\1\4\0\0"}),
    "JPEG is not supported: it has 12-bit": lambda: with_frame(0xC1, 12),
    "JPEG is not supported: it is JPEG-LS": lambda: with_frame(0xF7, 8),
    "an HTML page": lambda: b"\n<!DOCTYPE HTML><title>404</title><svg/>",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:",
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_an_unsupported_format_is_named(message):
    with pytest.raises(fl.SampleError, match=message) as caught:
        apply(UNSUPPORTED[message](), DECODE)
    assert "damaged" not in str(caught.value)
