"""TIFFs of every layout, against tifffile and Pillow."""

import io
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import ops
from support import apply, difference, encode, noise, photograph, pillow_pixels

PHOTO = photograph(45, 70)
DECODE = ops.DecodeImage()
UNCHANGED = ops.DecodeImage("UNCHANGED")


def tiff(pixels, photometric="minisblack", planar=False, **options):
    pixels = np.asarray(pixels)
    if pixels.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
        pixels = np.moveaxis(pixels, 2, 0) if planar else pixels
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, photometric=photometric, **options)
    return file.getvalue()


def assert_same(found, expected):
    np.testing.assert_array_equal(found, np.asarray(expected), strict=True)


def test_tiff_tiled_planar(tmp_path):
    file = tiff(PHOTO, "rgb", planar=True, tile=(16, 32))
    (tmp_path / "a.tif").write_bytes(file)
    assert_same(fl.open(tmp_path).map(DECODE)[0]["image"], pillow_pixels(file))


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 2, 3, 4, 5, 13])),
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4"]),
    planar=st.booleans(),
    tile=st.sampled_from([None, (16, 16), (32, 16), (64, 64)]),
    rowsperstrip=st.sampled_from([1, 7, 100]),
    compression=st.sampled_from([None, "lzw", "zlib", "zstd", "packbits"]),
    predictor=st.booleans(),
    byteorder=st.sampled_from("<>"),
    bigtiff=st.booleans(),
)
def test_any_layout_keeps_its_values(shape, dtype, predictor, **options):
    rng = np.random.default_rng(0)
    numbers = rng.normal(0, 99, shape) if "f" in dtype else rng.integers(0, 1 << 32, shape)
    pixels = numbers.astype(dtype)
    pixels = pixels[..., 0] if shape[2] == 1 else pixels
    predictor &= options["compression"] in ("lzw", "zlib", "zstd")
    assert_same(apply(tiff(pixels, predictor=predictor, **options), UNCHANGED), pixels)


@pytest.mark.parametrize("dtype", ["u2", "i2", "u4", "i4", "f4"])
def test_every_mode_keeps_the_type(dtype):
    pixels = np.random.default_rng(0).integers(-30000, 30000, (6, 9)).astype(dtype)
    file = tiff(pixels)
    assert_same(apply(file, DECODE), np.dstack([pixels] * 3))
    for mode in ("GRAY", "INDEX"):
        assert_same(apply(file, ops.DecodeImage(mode)), pixels)


def test_uint8_scales_floats_and_shifts_integers():
    narrow = ops.DecodeImage("GRAY", dtype="uint8")
    assert apply(tiff(np.float32([[-1, 0.2, 1, 7]])), narrow).tolist() == [[0, 51, 255, 255]]
    assert apply(tiff(np.int16([[-9, 128, 32767]])), narrow).tolist() == [[0, 1, 255]]
    assert apply(tiff(np.uint16([[31, 4095]]), bitspersample=12), narrow).tolist() == [[1, 255]]


@pytest.mark.parametrize("bits", [2, 4, 6, 10, 12, 14])
def test_odd_depths_keep_their_values(bits):
    pixels = np.random.default_rng(0).integers(0, 1 << bits, (9, 13), "u2" if bits > 8 else "u1")
    file = tiff(pixels, bitspersample=bits)
    assert_same(apply(file, ops.DecodeImage("INDEX")), pixels)
    shown = pixels if bits > 8 else np.rint(pixels * (255 / (2**bits - 1))).astype("u1")
    assert_same(apply(file, ops.DecodeImage("GRAY")), shown)


@pytest.mark.parametrize("planar", [False, True])
def test_premultiplied_alpha(planar):
    straight = Image.fromarray(noise(20, 30, 4))
    stored = np.asarray(straight.convert("RGBa"))
    reference = Image.open(io.BytesIO(tiff(stored, "rgb", extrasamples=["assocalpha"])))
    expected = Image.alpha_composite(Image.new("RGBA", (30, 20), "white"), reference)
    file = tiff(stored, "rgb", planar, extrasamples=["assocalpha"])
    assert_same(apply(file, DECODE), expected.convert("RGB"))
    assert_same(apply(file, ops.DecodeImage(background=None)), reference.convert("RGB"))
    assert_same(apply(file, UNCHANGED), stored)
    deep = stored * np.uint16(257)
    file = tiff(deep, "rgb", planar, extrasamples=["assocalpha"])
    assert_same(apply(file, DECODE), deep[..., :3] + (65535 - deep[..., 3:]))


@pytest.mark.parametrize("channels", [4, 6])
def test_an_unspecified_extra_sample_is_not_alpha(channels):
    pixels = noise(9, 11, channels)
    extras = ["unspecified"] * (channels - 3)
    file = tiff(pixels, "rgb", extrasamples=extras, compression="lzw", predictor=True)
    assert_same(apply(file, DECODE), pixels[..., :3])
    assert_same(apply(file, UNCHANGED), pixels)


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
def test_fill_order_2(mode, compression):
    image = PHOTO.convert(mode)
    file = encode(image, "TIFF", compression=compression, tiffinfo={266: 2})
    assert Image.open(io.BytesIO(file)).tag_v2[266] == 2
    assert_same(apply(file, DECODE), image.convert("RGB"))


@given(
    shape=st.tuples(st.integers(1, 30), st.integers(1, 3000)),
    density=st.sampled_from([0, 0.001, 0.05, 0.5, 0.95, 1]),
    photometric=st.sampled_from([0, 1]),
    fill_order=st.sampled_from([1, 2]),
)
def test_fax_group_4(shape, density, photometric, fill_order):
    image = Image.fromarray(np.random.default_rng(0).random(shape) < density)
    tags = {262: photometric, 266: fill_order}
    file = encode(image, "TIFF", compression="group4", tiffinfo=tags, strip_size=2000)
    assert_same(apply(file, DECODE), pillow_pixels(file))


def test_white_is_zero():
    levels = noise(9, 11)
    for file in (tiff(levels, "miniswhite"), tiff(levels > 99, "miniswhite")):
        assert_same(apply(file, DECODE), pillow_pixels(file))
    assert_same(apply(file, ops.DecodeImage("INDEX")), (levels > 99).astype("u1"))
    deep = levels * np.uint16(9)
    assert_same(apply(tiff(deep, "miniswhite"), ops.DecodeImage("GRAY")), 65535 - deep)
    assert_same(apply(tiff(deep, "miniswhite"), UNCHANGED), deep)


@pytest.mark.parametrize("planar", [False, True])
def test_cmyk(planar):
    inks = noise(20, 30, 4)
    expected = pillow_pixels(tiff(inks, "separated"))
    assert_same(apply(tiff(inks, "separated", planar), DECODE), expected)


@pytest.mark.parametrize("mode", ["L", "RGB", "YCbCr", "CMYK"])
def test_jpeg_strips(mode):
    file = encode(PHOTO.convert(mode), "TIFF", compression="jpeg", strip_size=3000)
    assert_same(apply(file, DECODE), pillow_pixels(file))


@pytest.mark.parametrize("tile", [None, (16, 32), (128, 128)])
def test_subsampled_jpeg_tiles(tile):
    file = tiff(PHOTO, "rgb", compression="jpeg", tile=tile, rowsperstrip=16)
    assert_same(apply(file, DECODE), pillow_pixels(file))


def test_ycbcr_without_jpeg():
    file = encode(PHOTO.convert("YCbCr"), "TIFF", compression="tiff_lzw")
    assert difference(apply(file, DECODE), pillow_pixels(file)).max() <= 1


def test_tiles_that_a_sparse_file_leaves_out():
    file = io.BytesIO()
    tiles = iter([np.ones((16, 16), "i2"), None])
    missing = [(42113, "s", 0, "-9999", True)]
    tifffile.imwrite(file, tiles, shape=(16, 32), dtype="i2", tile=(16, 16), extratags=missing)
    expected = tifffile.imread(io.BytesIO(file.getvalue()))
    assert_same(apply(file.getvalue(), UNCHANGED), expected)


def test_pages():
    file = encode(PHOTO, "TIFF", save_all=True, append_images=[photograph(45, 70, seed=1)])
    assert_same(apply(file, DECODE), PHOTO)
    with pytest.raises(fl.SampleError, match="a stack of pages"):
        apply(file, UNCHANGED)
    pyramid = encode(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.reduce(2)])
    assert_same(apply(pyramid, UNCHANGED), PHOTO)


REFUSED = {
    "CCITT Group 3 compression": lambda: encode(PHOTO.convert("1"), "TIFF", compression="group3"),
    "LZMA compression": lambda: tiff(noise(9, 9), compression="lzma"),
    "64-bit complex samples": lambda: tiff(np.zeros((9, 9), "c8")),
    '13 bands.*mode="UNCHANGED"': lambda: tiff(noise(9, 9, 13)),
    'Lab colours.*mode="UNCHANGED"': lambda: tiff(noise(9, 9, 3), "cielab"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused_is_named(message):
    with pytest.raises(fl.SampleError, match=message) as caught:
        apply(REFUSED[message](), DECODE)
    assert "damaged" not in str(caught.value)


def test_check_takes_a_multiband_image_as_sound(tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(noise(9, 9, 13)))
    command = [sys.executable, "-m", "feedline", "check", tmp_path]
    assert "0 bad" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "options",
    [
        {"planar": True, "tile": (16, 16), "compression": "lzw", "predictor": True},
        {"compression": "jpeg", "tile": (16, 16)},
        {"compression": "packbits", "bigtiff": True},
    ],
)
def test_damaged_tags_never_panic(options):
    original = np.frombuffer(tiff(noise(20, 20, 3), "rgb", **options), np.uint8)
    rng = np.random.default_rng(0)
    problems = []
    for _ in range(400):
        file = original.copy()
        file[rng.integers(4, 400, 2)] = rng.choice([0, 1, 2, 3, 5, 16, 32, 255], 2)
        try:
            apply(file.tobytes(), ops.DecodeImage(max_pixels=10**5))
        except fl.SampleError as error:
            problems.append(str(error))
    assert problems
    assert not [problem for problem in problems if "panic" in problem]


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_an_infrared_band_that_is_tagged_as_alpha_is_not_composited(dtype):
    pixels = np.zeros((8, 8, 4), dtype) + np.array([500, 800, 600, 3000], dtype)
    file = tiff(pixels, "rgb", extrasamples=["unassalpha"])
    with pytest.raises(fl.SampleError, match=r"nowhere opaque.*UNCHANGED.*background=None"):
        apply(file, DECODE)
    assert_same(apply(file, UNCHANGED), pixels)
    assert_same(apply(file, ops.DecodeImage(background=None)), pixels[..., :3])


def test_no_band_or_channel_page_is_dropped():
    with pytest.raises(fl.SampleError, match=r"2 bands.*UNCHANGED"):
        apply(tiff(noise(8, 8, 2)), DECODE)
    for kind in ("imagej", "ome"):
        options = {kind: True, "metadata": {"axes": "CYX"}, "photometric": "minisblack"}
        tifffile.imwrite(file := io.BytesIO(), noise(3, 8, 8), **options)
        with pytest.raises(fl.SampleError, match=r"ImageJ or OME stack.*tifffile"):
            apply(file.getvalue(), DECODE)
