"""The ops of classification recipes, against Pillow and torchvision."""

import collections
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from feedline import ops
from support import MEAN, STD, apply, difference, encode, frozen, many, noise, photograph

FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
factors = st.floats(0, 3, width=32)
filters = st.sampled_from(list(FILTERS))


@st.composite
def pictures(draw, minimum=1):
    """Grey or RGB, and some with a narrow range of levels."""
    height, width, seed = (draw(st.integers(minimum, 70)) for _ in range(3))
    pixels = np.asarray(photograph(height, width, seed)) // draw(st.sampled_from([1, 1, 3, 100]))
    return Image.fromarray(pixels).convert(draw(st.sampled_from(["RGB", "RGB", "L"])))


def ours(picture, *transforms):
    return apply(np.asarray(picture), *transforms)


def on_tensor(function, picture, *arguments):
    pixels = function(tv.pil_to_tensor(picture), *arguments).permute(1, 2, 0).numpy()
    return pixels if picture.mode == "RGB" else pixels[..., 0]


@given(pictures(), factors)
def test_enhancements_give_pillows_bytes(picture, factor):
    for op, kind in [
        (ops.ColorJitter(brightness=(factor, factor), round_blends=True), ImageEnhance.Brightness),
        (ops.ColorJitter(contrast=(factor, factor), round_blends=True), ImageEnhance.Contrast),
        (ops.ColorJitter(saturation=(factor, factor), round_blends=True), ImageEnhance.Color),
        (ops.RandomAdjustSharpness(factor, p=1, round_blends=True), ImageEnhance.Sharpness),
    ]:
        np.testing.assert_array_equal(ours(picture, op), kind(picture).enhance(factor), str(op))


@given(pictures(), factors)
def test_by_default_levels_are_truncated_as_before_pillow_13(picture, factor):
    levels = np.asarray(picture.convert("L"))
    brighter = np.minimum(levels * np.float32(factor), 255).astype("u1")
    np.testing.assert_array_equal(ours(levels, ops.ColorJitter((factor, factor))), brighter)
    low, high = int(levels.min()), int(levels.max())
    if low < high:
        scale = 255 / (high - low)
        stretched = (levels * scale - low * scale).astype("u1")
        np.testing.assert_array_equal(ours(levels, ops.RandomAutocontrast(p=1)), stretched)


@given(pictures(), st.integers(1, 8), st.integers(0, 256))
def test_lookups_and_grey_give_pillows_bytes(picture, bits, threshold):
    for op, expected in [
        (ops.RandomPosterize(bits, p=1), ImageOps.posterize(picture, bits)),
        (ops.RandomSolarize(threshold, p=1), ImageOps.solarize(picture, threshold)),
        (ops.RandomAutocontrast(p=1, integer_autocontrast=True), ImageOps.autocontrast(picture)),
        (ops.RandomEqualize(p=1), ImageOps.equalize(picture)),
        (ops.RandomInvert(p=1), ImageOps.invert(picture)),
        (ops.RandomInvert(p=0), picture),
        (ops.Grayscale(), picture.convert("L")),
        (ops.Grayscale(3), picture.convert("L").convert("RGB")),
        (ops.RandomGrayscale(p=1), picture.convert("L").convert(picture.mode)),
    ]:
        np.testing.assert_array_equal(ours(picture, op), expected, str(op))


@given(pictures(), st.floats(-0.5, 0.5))
def test_the_hue_is_within_one_level_of_torchvisions(picture, turn):
    expected = on_tensor(tv.adjust_hue, picture, turn)
    assert difference(ours(picture, ops.ColorJitter(hue=(turn, turn))), expected).max() <= 1


@given(pictures(minimum=12), st.integers(0, 11), st.integers(0, 11), st.floats(0.1, 5))
def test_the_blur_is_within_one_level_of_torchvisions(picture, across, down, sigma):
    sides = 2 * across + 1, 2 * down + 1
    expected = on_tensor(tv.gaussian_blur, picture, sides, [sigma, sigma])
    assert difference(ours(picture, ops.GaussianBlur(sides, sigma)), expected).max() <= 1


@given(pictures(), st.integers(1, 90), st.integers(1, 90), filters)
def test_resizing_matches_pillows_filters(picture, height, width, name):
    expected = np.asarray(picture.resize((width, height), FILTERS[name]))
    found = ours(picture, ops.Resize((height, width), interpolation=name))
    assert difference(found, expected).max() <= (0 if name == "nearest" else 2)


@pytest.mark.parametrize("size", [(24, 30), (150, 170)])
def test_bicubic_matches_pillow_on_edges_that_overshoot(size):
    picture = Image.fromarray(np.kron(noise(9, 11, 3) // 128 * 255, np.ones((7, 7, 1), np.uint8)))
    expected = np.asarray(picture.resize(size[::-1], Image.BICUBIC))
    assert difference(ours(picture, ops.Resize(size, interpolation="bicubic")), expected).max() <= 2


@given(pictures(), st.floats(-360, 360) | st.sampled_from([90, 180, -90]), filters, st.booleans())
def test_rotation_matches_pillow(picture, angle, name, expand):
    fill = (9, 80, 200) if picture.mode == "RGB" else 77
    op = ops.RandomRotation((angle, angle), name, expand, fill=fill)
    expected = np.asarray(picture.rotate(angle, FILTERS[name], expand, fillcolor=fill))
    assert difference(ours(picture, op), expected).max() <= (name != "nearest")


def share_beyond(found, expected, tolerance):
    return (difference(found, np.asarray(expected)) > tolerance).mean()


@given(pictures(minimum=30), st.floats(-180, 180), st.floats(0.5, 2), st.floats(-40, 40), filters)
def test_affine_maps_match_torchvisions_on_pillow(picture, angle, scale, shear, name):
    shears = shear, shear, shear / 3, shear / 3
    op = ops.RandomAffine((angle, angle), None, (scale, scale), shears, name, 50, (11, 17))
    mode = InterpolationMode(name)
    expected = tv.affine(picture, angle, [0, 0], scale, [shear, shear / 3], mode, 50, [11, 17])
    assert share_beyond(ours(picture, op), expected, name != "nearest") <= 0.04 * (
        name == "nearest"
    )


def test_random_shifts_are_whole_pixels_with_torchvisions_distribution():
    dot = np.zeros((41, 61), np.uint8)
    dot[20, 30] = 255
    found = many(dot, 600, ops.RandomAffine(0, (0.3, 0.1)))
    torch.manual_seed(0)
    expected = [v2.RandomAffine(0, (0.3, 0.1))(Image.fromarray(dot)) for _ in range(600)]
    for axis in (1, 2):
        assert_alike(np.nonzero(found)[axis], np.nonzero(np.stack(expected))[axis])


def assert_alike(found, expected):
    assert stats.ks_2samp(found, expected, method="asymp").pvalue > 1e-4


def traits(images):
    """Figures of each image that tell augmentations apart. They are rounded to ignore one level."""
    images = np.stack(images).astype(np.float32)
    return [
        (images.mean((1, 2, 3)) / 4).round(),
        (images.std((1, 2, 3)) / 4).round(),
        (images.std(3).mean((1, 2)) / 4).round(),
        (np.abs(np.diff(images, axis=2)).mean((1, 2, 3)) / 2).round(),
        (images[:, :8].sum(3) == 0).sum((1, 2)) // 8,
        (images[:, :, -8:].sum(3) == 0).sum((1, 2)) // 8,
    ]


POLICIES = {
    "RandAugment": {"num_ops": 3, "magnitude": 15},
    "TrivialAugmentWide": {},
    "ColorJitter": {"brightness": 0.4, "contrast": 0.5, "saturation": 0.6, "hue": 0.1},
    "RandomRotation": {"degrees": (-10, 50)},
    "RandomAffine": {"degrees": 20, "translate": (0.1, 0.2), "scale": (0.7, 1.1), "shear": 15},
    "GaussianBlur": {"kernel_size": 7},
    "RandomSolarize": {"threshold": 100, "p": 0.3},
    "RandomGrayscale": {},
}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "options"),
    [*POLICIES.items(), *(("AutoAugment", {"policy": own}) for own in v2.AutoAugmentPolicy)],
)
def test_random_ops_have_torchvisions_distribution(name, options):
    picture = photograph(40, 48)
    transform = getattr(v2, name)(**options)
    torch.manual_seed(0)
    expected = [transform(picture) for _ in range(1200)]
    found = many(np.asarray(picture), 1200, getattr(ops, name)(**options))
    for pair in zip(traits(found), traits(expected), strict=True):
        assert_alike(*pair)


def every_result(policy, picture, bins, strengths):
    """All that one of torchvision's 14 augmentations can make of `picture`, with the odds."""
    results = collections.Counter()
    for name, (scale, is_signed) in policy._AUGMENTATION_SPACE.items():
        magnitudes = scale(bins, picture.height, picture.width)
        for strength in strengths:
            magnitude = 0.0 if magnitudes is None else float(magnitudes[strength])
            for signed in (magnitude, -magnitude if is_signed else magnitude):
                arguments = picture, name, signed, policy.interpolation, policy._fill
                results[policy._apply_image_or_video_transform(*arguments).tobytes()] += 1
    return results


@pytest.mark.parametrize("name", ["nearest", "bilinear"])
@pytest.mark.parametrize(
    ("kind", "options", "strengths"),
    [("TrivialAugmentWide", {}, range(7)), ("RandAugment", {"num_ops": 1, "magnitude": 4}, [4])],
)
def test_a_policy_makes_torchvisions_very_results_as_often(kind, options, strengths, name):
    picture = Image.fromarray(np.asarray(photograph(36, 44)) // 2 + 30)
    options = options | {"num_magnitude_bins": 7, "interpolation": InterpolationMode(name)}
    results = every_result(getattr(v2, kind)(**options), picture, 7, strengths)
    known = np.stack([np.frombuffer(result, np.uint8) for result in results]).astype(np.int16)
    found = many(np.asarray(picture), 3000, getattr(ops, kind)(**options))
    counts = np.zeros(len(known))
    for image, count in collections.Counter(image.tobytes() for image in found).items():
        distances = np.abs(known - np.frombuffer(image, np.uint8))
        nearest = distances.sum(1).argmin()
        assert (distances[nearest] > 1).mean() <= 0.04
        counts[nearest] += count
    odds = np.array(list(results.values()))
    assert stats.chisquare(counts, odds / odds.sum() * len(found)).pvalue > 1e-4


def erased_parts(images):
    """The height, width, top and left of each image's zeros."""
    rows = (np.stack(images)[:, 0] == 0).any(2)
    columns = (np.stack(images)[:, 0] == 0).any(1)
    return rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1)


def test_erasing_has_torchvisions_distribution():
    white = np.full((30, 50, 3), 255, np.uint8)
    options = (0.7, (0.05, 0.5), (0.2, 2.0))
    found = many(white, 1500, ops.Normalize(0, 1), ops.RandomErasing(*options))
    torch.manual_seed(0)
    expected = [v2.RandomErasing(*options)(torch.ones(3, 30, 50)).numpy() for _ in range(1500)]
    for pair in zip(erased_parts(found), erased_parts(expected), strict=True):
        assert_alike(*pair)


def test_erasing_writes_its_value_in_any_layout():
    black = np.zeros((60, 60, 3), np.uint8)
    erase = ops.RandomErasing(1, (0.2, 0.3), value=(1, 2, 3))
    plain = apply(black, erase)
    assert np.unique(plain.reshape(-1, 3), axis=0).tolist() == [[0, 0, 0], [1, 2, 3]]
    np.testing.assert_array_equal(
        apply(black, ops.Normalize(0, 1), erase), plain.transpose(2, 0, 1)
    )
    last = ops.Normalize(0, 1, dtype="float16", layout="HWC")
    np.testing.assert_array_equal(apply(black, last, erase), plain)
    noisy = apply(black, ops.Normalize(0, 1), ops.RandomErasing(1, (0.2, 0.3), value="random"))
    assert stats.kstest(noisy[noisy != 0], "norm").pvalue > 1e-4


def test_choices_have_their_odds_and_nest():
    grey = np.full((2, 2), 100, np.uint8)
    invert = ops.RandomInvert(1)
    darken = ops.RandomPosterize(2, 1)
    choice = ops.RandomChoice([invert, darken, ops.RandomApply([invert, darken], 0.25)], [1, 1, 2])
    counts = collections.Counter(many(grey, 4000, choice)[:, 0, 0].tolist())
    odds = {155: 0.25, 64: 0.25, 128: 0.125, 100: 0.375}
    assert counts.keys() == odds.keys()
    assert (
        stats.chisquare([counts[own] for own in odds], [4000 * p for p in odds.values()])[1] > 1e-4
    )
    assert pickle.loads(pickle.dumps(choice)) == choice


def test_a_choice_works_on_any_op():
    data = fl.from_arrays({"audio": np.ones((400, 100), np.float32)})
    data = data.map(ops.RandomApply([ops.SpeedPerturbation(2.0)], 0.3))
    lengths = collections.Counter(map(len, next(iter(fl.Loader(data, 400)))["audio"]))
    assert lengths.keys() == {50, 100}
    assert stats.binomtest(lengths[50], 400, 0.3).pvalue > 1e-4


@given(st.integers(0, 1000))
def test_fusing_changes_no_byte(seed):
    transforms = [
        ops.DecodeImage(),
        ops.RandomHorizontalFlip(),
        ops.RandomResizedCrop(40, interpolation="bicubic"),
        ops.RandomVerticalFlip(),
        ops.RandomApply([ops.GaussianBlur(5), ops.RandomHorizontalFlip()]),
        ops.RandAugment(3, interpolation="bilinear"),
        ops.RandomCrop(33, padding=2),
        ops.ColorJitter(0.4, 0.4, 0.4, 0.1),
        ops.Normalize(MEAN, STD),
        ops.RandomErasing(value="random"),
    ]
    apart = [each for transform in transforms for each in (transform, fl.pure(dict, version="1"))]
    file = encode(photograph(90, 70))
    np.testing.assert_array_equal(apply(file, transforms, seed=seed), apply(file, apart, seed=seed))


@pytest.mark.parametrize("recipe", [fl.recipes.torchvision_v2, fl.recipes.deit3])
def test_recipes_run_natively_and_reproducibly(photos, recipe):
    data = fl.open(photos).map(recipe(32))
    loaders = [fl.Loader(data, 8, shuffle=True, workers=workers) for workers in (0, 3)]
    first, second = map(list, loaders)
    assert list(map(frozen, first)) == list(map(frozen, second))
    assert (first[0]["image"].shape, first[0]["label"].shape) == ((8, 3, 32, 32), (8, 3))
    np.testing.assert_allclose(first[0]["label"].sum(1), 1, 1e-6)
    assert "native, on whole batches: RandomChoice" in loaders[1].explain()


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: ops.ColorJitter(hue=0.6), "hue"),
        (lambda: ops.ColorJitter(brightness=(2, 1)), "brightness"),
        (lambda: ops.GaussianBlur(4), "odd"),
        (lambda: ops.RandomSolarize(0.5), "from 0 to 255"),
        (lambda: ops.RandomPosterize(9), "bits"),
        (lambda: ops.RandAugment(magnitude=31), "below num_magnitude_bins"),
        (lambda: ops.AutoAugment("mnist"), "imagenet"),
        (lambda: ops.RandomAffine(0, translate=(2, 0)), "fractions"),
        (lambda: ops.Resize(8, interpolation="hamming"), "bicubic"),
        (lambda: ops.RandomErasing(value="noise"), "random"),
        (lambda: ops.RandomChoice([]), "transforms"),
        (lambda: ops.RandomChoice([ops.RandomInvert()], [1, 2]), "p "),
        (lambda: ops.RandomApply([abs]), "native ops"),
        (lambda: apply(noise(4, 4, 4), ops.ColorJitter(0.5)), "channels"),
        (
            lambda: apply(noise(4, 4, 3), ops.Normalize(0, 1), ops.RandAugment()),
            "put it before Normalize",
        ),
    ],
)
def test_bad_arguments_are_named(make, problem):
    with pytest.raises(fl.ArgumentError, match=re.escape(problem)):
        make()
