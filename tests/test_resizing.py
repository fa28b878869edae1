"""Resizes against Pillow and OpenCV, crops pushed through them, and reduced decoding."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import feedline as fl
from feedline import ops
from support import apply, difference, encode, examples, noise, photograph, pillow_pixels

FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4}
sizes = st.tuples(*[st.integers(1, 6) | st.integers(1, 150)] * 2)


@examples(600)
@given(sizes, sizes, st.sampled_from(list(FILTERS)), st.sampled_from([(), (2,), (3,), (4,)]))
def test_a_resize_gives_pillows_bytes(before, after, name, channels):
    pixels = noise(*before, *channels)
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    expected = [Image.fromarray(plane).resize(after[::-1], FILTERS[name]) for plane in planes]
    found = apply(pixels, ops.Resize(after, interpolation=name))
    np.testing.assert_array_equal(np.atleast_3d(found), np.dstack(expected))


@examples(120)
@given(sizes, sizes)
def test_area_is_the_mean_of_what_each_pixel_covers(before, after):
    def coverage(old, new):
        return np.eye(old).repeat(new, 0).reshape(new, old, old).mean(1)

    pixels = noise(*before)
    expected = coverage(before[0], after[0]) @ pixels @ coverage(before[1], after[1]).T
    assert np.abs(apply(pixels, ops.Resize(after, interpolation="area")) - expected).max() < 1.01


@pytest.mark.heavy
def test_area_is_opencvs():
    cv2 = pytest.importorskip("cv2")
    pixels = noise(97, 131, 3)
    expected = cv2.resize(pixels, (40, 33), interpolation=cv2.INTER_AREA)
    assert (
        difference(apply(pixels, ops.Resize((33, 40), interpolation="area")), expected).max() <= 1
    )


@pytest.mark.parametrize("op", [ops.RandomRotation, ops.RandomAffine, ops.RandAugment])
def test_a_warp_refuses_the_filters_that_only_resize(op):
    with pytest.raises(fl.ArgumentError, match="nearest, bilinear or bicubic"):
        op(2, interpolation="lanczos")


def oriented(image, kind, orientation, **options):
    exif = Image.Exif()
    exif[274] = orientation
    return encode(image, kind, exif=exif, **options)


@examples(400)
@given(
    sides=sizes,
    size=sizes,
    shares=st.tuples(*[st.floats(0, 1)] * 2),
    name=st.sampled_from([*FILTERS, "area"]),
    options=st.sampled_from(
        [{}, {"progressive": True}, {"kind": "WEBP"}, {"kind": "WEBP", "lossless": True}]
    ),
    orientation=st.integers(1, 8),
    seed=st.integers(0, 99),
)
def test_a_crop_pushed_through_a_resize_changes_no_byte(
    sides, size, shares, name, options, orientation, seed
):
    file = oriented(
        Image.fromarray(noise(*sides, 3)), **{"kind": "JPEG"} | options, orientation=orientation
    )
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    crop = ops.RandomCrop(
        [max(int(side * share), 1) for side, share in zip(size, shares, strict=True)]
    )
    first = [ops.RandomHorizontalFlip(), ops.Resize(size, interpolation=name)]
    rest = [ops.RandomVerticalFlip(), crop]
    # A callable keeps the ops on either side of it apart.
    expected = apply(upright, *first, fl.pure(lambda sample: sample), *rest, seed=seed)
    np.testing.assert_array_equal(
        apply(file, ops.DecodeImage(), *first, *rest, seed=seed), expected
    )


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_only_the_center_is_decoded_for_evaluation(kind):
    data = fl.from_arrays({"image": [encode(photograph(200, 300), kind)]})
    loader = fl.Loader(data.map(fl.recipes.imagenet_eval(64)), 1, prefetch_next_epoch=False)
    list(loader)
    assert loader.stats()["events"] == {"images_decoded_in_part": 1}
    assert "CenterCrop's crop is pushed through Resize" in loader.explain()


@pytest.mark.skipif(not shutil.which("jpegtran"), reason="jpegtran is not installed")
def test_a_progressive_file_with_separate_dc_scans_and_split_bands_is_pillows(tmp_path):
    scans = "0: 0 0 0 1; 1 2: 0 0 0 0; 0: 1 8 0 3; 0: 9 63 0 3; 0: 1 63 3 2; 2: 1 63 0 0; "
    (script := tmp_path / "scans").write_text(
        scans + "0: 1 63 2 1; 1: 1 63 0 0; 0: 0 0 1 0; 0: 1 63 1 0;"
    )
    baseline = encode(Image.fromarray(noise(53, 70, 3)), quality=98)
    file = subprocess.check_output(["jpegtran", "-scans", script], input=baseline)
    (batch,) = loader = fl.Loader(fl.from_arrays({"image": [file]}).map(ops.DecodeImage()), 1)
    np.testing.assert_array_equal(batch["image"][0], pillow_pixels(baseline))
    assert "jpegs_decoded_by_library" not in loader.stats()["events"]


def waves(height, width):
    """Smooth and yet steep, so that a shift by a fraction of a pixel shows."""
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(
        np.dstack([128 + 100 * np.sin(x / 19 + n) * np.cos(y / 23) for n in range(3)]).astype(
            np.uint8
        )
    )


@examples(160)
@given(
    sides=st.tuples(*[st.integers(150, 420)] * 2),
    size=st.integers(16, 70),
    orientation=st.integers(1, 8),
    subsampling=st.integers(0, 2),
    progressive=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_reduced_decode_is_close_to_a_whole_one_and_not_shifted(
    sides, size, orientation, seed, **options
):
    file = oriented(waves(*sides), "JPEG", orientation, quality=95, **options)
    moves = [ops.RandomHorizontalFlip(), ops.RandomResizedCrop(size, scale=(0.6, 1))]
    whole, reduced = (
        apply(file, ops.DecodeImage(reduce=own), *moves, seed=seed) for own in (False, True)
    )
    assert np.abs(whole.astype(int) - reduced)[1:-1, 1:-1].mean() < 1.5


def test_reduce_changes_nothing_unless_a_jpeg_is_shrunk_by_half():
    jpeg, png = (encode(Image.fromarray(noise(128, 128, 3)), kind) for kind in ("JPEG", "PNG"))
    cases = [
        (jpeg, ops.Resize(65), True),
        (jpeg, ops.CenterCrop(9), True),
        (png, ops.Resize(16), True),
    ]
    cases += [(jpeg, ops.Resize(16, interpolation="nearest"), True), (jpeg, ops.Resize(64), False)]
    for file, op, is_same in cases:
        whole, reduced = (apply(file, ops.DecodeImage(reduce=own), op) for own in (False, True))
        assert np.array_equal(whole, reduced) == is_same


@pytest.mark.parametrize("resize", [ops.Resize(20), ops.RandomResizedCrop(20)])
def test_an_automatic_cache_changes_no_reduced_pixel(resize):
    files = [encode(Image.fromarray(noise(400, 400, 3, seed=n)), quality=95) for n in range(8)]
    data = fl.from_arrays({"image": files}).map(ops.DecodeImage(reduce=True), resize)
    plain, cached = (fl.Loader(data, 8, cache=own) for own in (None, "auto"))
    for _ in range(2):
        np.testing.assert_array_equal(*(next(iter(own))["image"] for own in (plain, cached)))


@pytest.mark.heavy
def test_the_tolerance_of_reduced_decoding_on_photographs(public_data):
    errors = []
    for sample in fl.open(public_data / "imagenet-200"):
        for size in (96, 48, 24):
            whole, reduced = (
                apply(sample["image"], ops.DecodeImage(reduce=own), ops.Resize(size))
                for own in (False, True)
            )
            errors.append(np.abs(whole.astype(int) - reduced))
    means = [each.mean() for each in errors]
    worst = max(each.max() for each in errors)
    print(f"\nmean {np.mean(means):.2f}, worst image {max(means):.2f}, worst pixel {worst}")
    assert np.mean(means) < 2
