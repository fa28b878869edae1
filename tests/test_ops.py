"""The ops against torchvision and NumPy."""

import collections
import itertools
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import torchvision.transforms as tv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import feedline as fl
from feedline import ops
from support import MEAN, ROOT, STD, apply, difference, encode, noise, photograph, run

sides = st.integers(1, 60)
sizes = sides | st.tuples(sides, sides)
IDENTITY = fl.pure(lambda sample: sample)


def with_torchvision(pixels, transform):
    return np.asarray(transform(Image.fromarray(pixels)))


def random_values(image, op, count):
    copies = fl.from_arrays({"image": image[None]}).select([0] * count)
    return fl.Loader(copies.map(op), count).batch_at(0)["image"]


@given(sides, sides, sizes, st.sampled_from([(), (3,)]))
def test_resize_is_within_two_of_pillow(height, width, size, channels):
    pixels = noise(height, width, *channels)
    expected = with_torchvision(pixels, tv.Resize(size))
    assert difference(apply(pixels, ops.Resize(size)), expected).max() <= 2


@given(st.integers(20, 99), st.integers(20, 99), st.integers(10, 30), st.integers(31, 60))
def test_resize_keeps_to_max_size(height, width, size, max_size):
    pixels = noise(height, width)
    expected = with_torchvision(pixels, tv.Resize(size, max_size=max_size))
    assert apply(pixels, ops.Resize(size, max_size=max_size)).shape == expected.shape


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_channels_are_resized_apart(channels):
    pixels = noise(31, 47, channels)
    resize = ops.Resize((12, 60))
    planes = [apply(pixels[..., channel], resize) for channel in range(channels)]
    np.testing.assert_array_equal(apply(pixels, resize), np.stack(planes, axis=-1))


@given(sides, sides, sizes)
def test_center_crop_is_torchvisions(height, width, size):
    pixels = noise(height, width, 3)
    expected = with_torchvision(pixels, tv.CenterCrop(size))
    np.testing.assert_array_equal(apply(pixels, ops.CenterCrop(size)), expected)


def test_flips():
    pixels = noise(5, 7, 3)
    for op, flipped in [
        (ops.RandomHorizontalFlip, pixels[:, ::-1]),
        (ops.RandomVerticalFlip, pixels[::-1]),
    ]:
        np.testing.assert_array_equal(apply(pixels, op(1)), flipped)
        np.testing.assert_array_equal(apply(pixels, op(0)), pixels)
        hits = (random_values(pixels, op(0.3), 4000) == flipped).all(axis=(1, 2, 3)).sum()
        assert stats.binomtest(int(hits), 4000, 0.3).pvalue > 0.001


def test_two_random_ops_are_independent():
    both = [ops.RandomHorizontalFlip(), ops.RandomVerticalFlip()]
    corners = random_values(np.arange(4, dtype=np.uint8).reshape(2, 2), both, 4000)[:, 0, 0]
    assert stats.chisquare(np.bincount(corners, minlength=4)).pvalue > 0.001


@pytest.mark.parametrize(
    "options",
    [
        {"size": (4, 3)},
        {"size": 5, "padding": 2, "fill": (9, 8, 7)},
        {"size": 5, "padding": (1, 2), "padding_mode": "edge"},
        {"size": 6, "padding": (1, 0, 2, 3), "padding_mode": "reflect"},
        {"size": 6, "padding": 2, "padding_mode": "symmetric"},
        {"size": (9, 5), "pad_if_needed": True, "fill": 200},
        {"size": 9, "padding": 1, "pad_if_needed": True, "padding_mode": "reflect"},
    ],
)
def test_random_crop_gives_torchvisions_crops_equally_often(options):
    pixels = noise(6, 7, 3)
    torch.manual_seed(0)
    theirs = {with_torchvision(pixels, v2.RandomCrop(**options)).tobytes() for _ in range(800)}
    crops = random_values(pixels, ops.RandomCrop(**options), 4000)
    ours = collections.Counter(crop.tobytes() for crop in crops)
    assert set(ours) == theirs
    assert stats.chisquare(list(ours.values())).pvalue > 0.001


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("height", "width", "options"),
    [
        (150, 200, {}),
        (250, 60, {}),
        (12, 250, {}),
        (90, 90, {"scale": (0.6, 1.0), "ratio": (0.4, 1.5)}),
    ],
)
def test_random_resized_crop_follows_torchvisions_distribution(height, width, options):
    # Each pixel holds its own coordinates, and enlarging keeps the corners, so they name the part.
    coordinates = np.stack(np.mgrid[:height, :width], axis=-1).astype(np.uint8)
    copies = fl.from_arrays({"image": coordinates[None]}).select([0] * 4000)
    loader = fl.Loader(copies.map(ops.RandomResizedCrop(256, **options)), 100)
    corners = np.concatenate([batch["image"][:, [0, -1], [0, -1]] for batch in loader]).astype(int)
    ours = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0] + 1])
    torch.manual_seed(0)
    reference = tv.RandomResizedCrop(256, **options)
    image = torch.empty(1, height, width)
    params = reference.scale, reference.ratio
    theirs = np.array([reference.get_params(image, *params) for _ in range(4000)])
    for measure in (
        *(lambda boxes, column=column: boxes[:, column] for column in range(4)),
        lambda boxes: boxes[:, 2] * boxes[:, 3],
        lambda boxes: boxes[:, 3] / boxes[:, 2],
    ):
        assert stats.ks_2samp(measure(ours), measure(theirs), method="asymp").pvalue > 0.001


def test_random_resized_crop_resizes_only_its_part():
    pixels = np.asarray(photograph(40, 300))
    # No try can succeed, which leaves torchvision's central crop.
    expected = with_torchvision(pixels, tv.RandomResizedCrop(32, scale=(0.9, 1.0)))
    found = apply(pixels, ops.RandomResizedCrop(32, scale=(0.9, 1.0)))
    assert difference(found, expected).max() <= 2


@pytest.mark.parametrize("shape", [(9, 35), (9, 35, 1), (9, 35, 2), (9, 35, 3), (9, 35, 4)])
def test_normalize_is_torchvisions(shape):
    pixels = noise(*shape)
    channels = (*shape, 1)[2]
    mean = (*MEAN, 0.5)[:channels]
    std = (*STD, 0.25)[:channels]
    expected = tv.Normalize(mean, std)(tv.ToTensor()(pixels)).numpy()
    found = apply(pixels, ops.Normalize(mean, std))
    assert found.dtype == np.float32
    assert difference(found, expected).max() < 1e-6
    last = apply(pixels, ops.Normalize(mean, std, layout="HWC"))
    np.testing.assert_array_equal(last, found.transpose(1, 2, 0))


def test_normalize_can_only_scale():
    scaled = apply(np.array([[0, 255]], np.uint8), ops.Normalize(0, 1))
    assert scaled.tolist() == [[[0.0, 1.0]]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_are_float32_rounded(dtype):
    data = fl.from_arrays({"image": noise(4, 20, 21, 3)})
    wide, narrow = (
        fl.Loader(data.map(ops.Normalize(MEAN, STD, each)), 4, output="torch").batch_at(0)["image"]
        for each in (torch.float32, dtype)
    )
    assert narrow.dtype == dtype
    assert torch.equal(narrow, wide.to(dtype))


def test_bfloat16_in_numpy_needs_ml_dtypes(monkeypatch):
    data = fl.from_arrays({"image": noise(2, 4, 4)}).map(ops.Normalize(0, 1, "bfloat16"))
    assert fl.Loader(data.map(IDENTITY), 2).batch_at(0)["image"].dtype == ml_dtypes.bfloat16
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(fl.ArgumentError, match="pip install ml_dtypes"):
        fl.Loader(data, 2)


def test_cast_is_numpys():
    names = ["bool", "float16", "bfloat16", "float32", "float64"]
    names += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    for source, target in itertools.product(map(np.dtype, names), repeat=2):
        values = np.array([[0, 1, 2.75, 100, 127]]).astype(source)
        if source.kind in "iu":
            values = np.hstack([values, np.array([[-1, 300]]).astype(source)])
        found = fl.from_arrays({"x": values}).map(ops.Cast(target))[0]["x"]
        with np.errstate(over="ignore"):
            expected = values[0].astype(target)
        assert (found.dtype, found.tobytes()) == (target, expected.tobytes()), (source, target)


def test_cast_saturates_floats():
    data = fl.from_arrays({"x": [[-5.0, 300.0, np.nan]]}).map(ops.Cast("uint8"))
    assert data[0]["x"].tolist() == [0, 255, 0]


geometry = st.one_of(
    st.builds(ops.Resize, sizes),
    st.builds(ops.CenterCrop, sizes),
    st.builds(ops.RandomResizedCrop, sizes),
    st.builds(
        ops.RandomCrop,
        sizes,
        padding=st.integers(0, 5),
        pad_if_needed=st.just(True),
        padding_mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    ),
    st.just(ops.RandomHorizontalFlip()),
    st.just(ops.RandomVerticalFlip()),
)
endings = st.sampled_from(
    [
        [],
        [ops.Cast("int16")],
        [ops.Normalize(0.4, 0.2)],
        [ops.Normalize(0.4, 0.2, "float16", "HWC")],
    ]
)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "GRAY"])
@given(
    st.lists(geometry, max_size=4), endings, st.integers(0, 2), st.booleans(), st.integers(0, 99)
)
def test_fusion_changes_no_bit(format, mode, moves, ending, subsampling, progressive, seed):
    image = photograph(50 + seed, 83, seed)
    data = encode(image, format, subsampling=subsampling, progressive=progressive)
    transforms = [ops.DecodeImage(mode), *moves, *ending]
    apart = [[transform, IDENTITY] for transform in transforms]
    fused = apply(data, transforms, seed=seed)
    unfused = apply(data, apart, seed=seed)
    assert (fused.shape, fused.tobytes()) == (unfused.shape, unfused.tobytes())


def evaluation_errors(folder):
    """Each image's mean and greatest difference from torchvision on Pillow, out of 255."""
    transforms = [tv.Resize(256), tv.CenterCrop(224), tv.ToTensor(), tv.Normalize(MEAN, STD)]
    theirs = ImageFolder(folder, tv.Compose(transforms))
    ours = fl.open(folder).map(fl.recipes.imagenet_eval(224))
    to_levels = 255 * np.array(STD)[:, None, None]
    for sample, (image, label) in zip(ours, theirs, strict=True):
        assert sample["label"] == label
        levels = difference(sample["image"], image.numpy()) * to_levels
        yield levels.mean(), levels.max()


@pytest.mark.parametrize("where", ["photos", "public_data"])
def test_the_evaluation_recipe_is_torchvisions(where, request):
    folder = request.getfixturevalue(where) / {"photos": "", "public_data": "imagenet-200"}[where]
    means, maxima = np.array(list(evaluation_errors(folder))).T
    print(f"mean {means.mean():.3f}, worst image's mean {means.max():.3f}, max {maxima.max():.3f}")
    assert maxima.max() < 0.01


def test_recipes_are_lists_of_ops():
    normalize = ops.Normalize(MEAN, STD)
    train = [ops.DecodeImage(), ops.RandomResizedCrop(96), ops.RandomHorizontalFlip(), normalize]
    assert fl.recipes.imagenet_train(96) == train
    evaluate = [ops.DecodeImage(), ops.Resize(512), ops.CenterCrop(448), normalize]
    assert fl.recipes.imagenet_eval(448) == evaluate


def test_ops_are_plain_values():
    op = ops.Normalize(np.array([0.5, 0.25]), torch.tensor(0.5), dtype=np.float16)
    assert repr(op) == "Normalize(mean=(0.5, 0.25), std=0.5, dtype='float16')"
    assert {op, pickle.loads(pickle.dumps(op))} == {ops.Normalize([0.5, 0.25], 0.5, "float16")}


def test_field_chooses_among_images():
    images = noise(2, 4, 6)
    data = fl.from_arrays({"a": images, "b": images}).map(ops.RandomHorizontalFlip(1, field="b"))
    np.testing.assert_array_equal(data[1]["a"], images[1])
    np.testing.assert_array_equal(data[1]["b"], images[1, :, ::-1])


def test_decode_names_its_result_image_unless_told_the_field():
    data = fl.from_arrays({"jpg": [encode(photograph(8, 8))]})
    assert list(data.map(ops.DecodeImage())[0]) == ["image"]
    assert list(data.map(ops.DecodeImage(field="jpg"))[0]) == ["jpg"]


def test_the_generated_files_are_fresh():
    run([sys.executable, ROOT / "tools/generate_ops.py", "--check"])
