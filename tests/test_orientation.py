"""Images come out upright, as Pillow's `exif_transpose` gives them."""

import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import feedline as fl
from feedline import ops
from support import apply, encode, noise, photograph, pillow_pixels

PHOTO = photograph(43, 70)
DECODE = ops.DecodeImage()
ALL = pytest.mark.parametrize("orientation", range(1, 9))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def upright(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_hf_exif(tmp_path):
    file = encode(photograph(40, 80), exif=exif(6))
    pq.write_table(pa.table({"image": [{"bytes": file, "path": "a.jpg"}]}), tmp_path / "a.parquet")
    image = fl.open(tmp_path / "a.parquet").map(DECODE)[0]["image"]
    assert image.shape == (80, 40, 3)
    np.testing.assert_array_equal(image, upright(file))


def test_tiff_orientation(tmp_path):
    (tmp_path / "page").mkdir()
    photograph(32, 48).save(path := tmp_path / "page/6.tif", exif=exif(6))
    image = fl.open(tmp_path).map(DECODE)[0]["image"]
    assert image.shape == (48, 32, 3)
    np.testing.assert_array_equal(image, pillow_pixels(path.read_bytes()))


@ALL
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"keep_rgb": True}),
        ("PNG", {}),
        ("WEBP", {}),
        ("TIFF", {}),
        ("TIFF", {"big_tiff": True}),
    ],
)
def test_every_format_is_turned_whole_and_cropped(format, options, orientation):
    file = encode(PHOTO, format, exif=exif(orientation), **options)
    expected = upright(file)
    np.testing.assert_array_equal(apply(file, DECODE), expected)
    transforms = ops.RandomHorizontalFlip(1), ops.RandomCrop((21, 34)), ops.RandomVerticalFlip(1)
    np.testing.assert_array_equal(apply(file, DECODE, transforms), apply(expected, transforms))
    grey = Image.fromarray(expected).convert("L")
    np.testing.assert_array_equal(apply(file, ops.DecodeImage("GRAY")), grey)
    stored = apply(file, ops.DecodeImage(apply_exif_orientation=False))
    np.testing.assert_array_equal(stored, pillow_pixels(encode(PHOTO, format, **options)))


@given(
    height=st.integers(1, 90),
    width=st.integers(1, 90),
    orientation=st.integers(2, 8),
    subsampling=st.sampled_from([0, 1, 2]),
    progressive=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_crop_of_a_turned_jpeg(height, width, orientation, seed, **options):
    file = encode(photograph(height, width), exif=exif(orientation), **options)
    crop = ops.RandomResizedCrop(16, interpolation="nearest")
    expected = apply(upright(file), crop, seed=seed)
    np.testing.assert_array_equal(apply(file, DECODE, crop, seed=seed), expected)


@ALL
def test_a_turned_jpeg_is_decoded_in_part_and_then_by_its_index(orientation):
    file = encode(photograph(200, 300), exif=exif(orientation))
    crop = ops.CenterCrop((51, 70))
    data = fl.from_arrays({"image": [file]}).map(DECODE, crop)
    loader = fl.Loader(data, 1, prefetch_next_epoch=False)
    for _ in range(2):
        (batch,) = loader
        np.testing.assert_array_equal(batch["image"][0], apply(upright(file), crop))
    assert loader.stats()["events"] == {"images_decoded_in_part": 1, "images_decoded_by_index": 1}


@ALL
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["INDEX", "UNCHANGED", "GRAY"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(200)])
def test_masks_and_deep_images_are_turned(format, mode, scale, orientation):
    file = encode(Image.fromarray(noise(9, 14) * scale), format, exif=exif(orientation))
    np.testing.assert_array_equal(apply(file, ops.DecodeImage(mode)), upright(file), strict=True)


def png_with_late_exif():
    file = encode(PHOTO, "PNG")
    chunk = b"eXIf" + exif(6).tobytes()[6:]
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return file[:-12] + framed + file[-12:]


def png_with_text(keyword, text, method="add_text", **options):
    info = PngImagePlugin.PngInfo()
    getattr(info, method)(keyword, text, **options)
    return encode(PHOTO, "PNG", pnginfo=info)


def webp_with_prefix():
    file = encode(PHOTO, "WEBP", exif=b"Exif\0\0" + exif(6).tobytes())
    assert b"Exif\0\0" in file
    return file


ATTRIBUTE = b'<rdf:Description tiff:Orientation="6"/>'
ELEMENT = b"<tiff:Orientation>8</tiff:Orientation>"
RAW_PROFILE = f"\nexif\n      32\n{exif(5).tobytes().hex()}\n"
AS_LONG = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
PLACES = {
    "after the pixels": png_with_late_exif,
    "ImageMagick's text": lambda: png_with_text("Raw profile type exif", RAW_PROFILE, zip=True),
    "XMP in a PNG": lambda: png_with_text("XML:com.adobe.xmp", ELEMENT, "add_itxt", zip=True),
    "XMP in a JPEG": lambda: encode(PHOTO, xmp=ATTRIBUTE),
    "XMP in a WebP": lambda: encode(PHOTO, "WEBP", xmp=ELEMENT),
    "XMP in a TIFF": lambda: encode(PHOTO, "TIFF", tiffinfo={700: ATTRIBUTE}),
    "EXIF before XMP": lambda: encode(PHOTO, exif=exif(8), xmp=ATTRIBUTE),
    "a prefix in a WebP": webp_with_prefix,
    "32 bits": lambda: encode(PHOTO, exif=AS_LONG),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_tag_is_found_wherever_pillow_finds_it(place):
    file = PLACES[place]()
    image = apply(file, DECODE)
    assert image.shape == (70, 43, 3)
    np.testing.assert_array_equal(image, upright(file))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_broken_tag_is_ignored(format):
    stored = pillow_pixels(encode(PHOTO, format))
    cut = [exif(6).tobytes()[:length] for length in range(7, 26)]
    for tags in (exif(0), exif(9), exif(262), b"Exif\0\0II*\0\xff\xff\xff\xff", *cut):
        np.testing.assert_array_equal(apply(encode(PHOTO, format, exif=tags), DECODE), stored)
