"""The volume ops, against NumPy, SciPy and torch."""

import collections

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

import feedline as fl
from feedline import ops
from support import frozen

sides = st.tuples(*[st.integers(1, 12)] * 3)
seeds = st.integers(0, 2**32)


def volume(**fields):
    return fl.from_arrays({name: value[None] for name, value in fields.items()})


def places(*shape):
    """A volume whose voxels say where they came from."""
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def origins(label, op, count):
    data = volume(image=places(*label.shape), label=label).map(op).select([0] * count)
    firsts = np.concatenate([batch["image"][:, 0, 0, 0] for batch in fl.Loader(data, 256)])
    return np.transpose(np.unravel_index(firsts.astype(int), label.shape))


def interpolate(array, shape, mode):
    corners = {"align_corners": True} if mode == "trilinear" else {}
    tensor = torch.from_numpy(array.astype(np.float32))[None]
    return torch.nn.functional.interpolate(tensor, tuple(shape), mode=mode, **corners)[0].numpy()


def edge_pad(array, size):
    missing = np.maximum(np.subtract(size, array.shape[1:]), 0)
    return np.pad(array, [(0, 0), *((n // 2, n - n // 2) for n in missing)], "edge")


def reference_boxes(label):
    """For each class that is present, its components' boxes, the largest last."""

    def boxes(value):
        found = ndimage.find_objects(ndimage.label(label == value)[0])
        return sorted(found, key=lambda box: label[box].size)

    return [boxes(value) for value in np.unique(label[label > 0])]


def allowed_starts(side, size, length):
    """With a start for each way to split the growth or the shrinkage."""
    ends = sorted([side.start, side.stop - size])
    return np.clip(np.arange(ends[0], ends[1] + 1), 0, length - size)


@given(sides, st.tuples(*[st.floats(0.3, 3)] * 3), st.sampled_from(["f4", "i2", "f8"]), seeds)
def test_resampling_agrees_with_torch(shape, spacing, dtype, seed):
    rng = np.random.default_rng(seed)
    target = (1.6, 1.2, 0.7)
    image = rng.uniform(-999, 999, (2, *shape)).astype(dtype)
    label = rng.integers(0, 9, (1, *shape))
    data = volume(image=image, label=label, spacing=np.array(spacing))
    sample = data.map(ops.ResampleVolume(target))[0]
    new = np.maximum((np.divide(spacing, target) * shape).astype(int), 1).tolist()
    np.testing.assert_allclose(sample["image"], interpolate(image, new, "trilinear"), atol=2e-3)
    np.testing.assert_array_equal(sample["label"], interpolate(label, new, "nearest"))
    assert (sample["image"].dtype, sample["label"].dtype) == (np.float32, np.int64)
    assert tuple(sample["spacing"]) == target


def test_resampling_does_not_guess_which_volumes_hold_classes():
    mask = (places(4, 4, 4) % 2 * 9).astype("u1")
    data = volume(image=places(4, 4, 4), mask=mask, spacing=np.ones(3))
    with pytest.raises(fl.ArgumentError, match='"mask" may hold classes'):
        data.map(ops.ResampleVolume(0.4))
    with pytest.raises(fl.ArgumentError, match='no field "msak"'):
        data.map(ops.ResampleVolume(0.4, label_field="msak"))
    assert set(data.map(ops.ResampleVolume(0.4, label_field="mask"))[0]["mask"].flat) == {0, 9}
    assert len(set(data.map(ops.ResampleVolume(0.4, label_field=()))[0]["mask"].flat)) > 2


@given(sides, sides)
def test_padding_agrees_with_numpy(shape, size):
    image = places(2, *shape)
    label = places(1, *shape).astype("u1")
    sample = volume(image=image, label=label).map(ops.PadVolume(size))[0]
    np.testing.assert_array_equal(sample["image"], edge_pad(image, size), strict=True)
    np.testing.assert_array_equal(sample["label"], edge_pad(label, size), strict=True)


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_clipping_and_normalising_agree_with_numpy(dtype):
    image = np.random.default_rng(0).uniform(-999, 999, (3, 5, 7)).astype(dtype)
    transforms = [ops.ClipIntensity(-79, 304), ops.NormalizeIntensity(101, 76.9)]
    expected = (np.clip(image.astype("f4"), -79, 304) - np.float32(101)) / np.float32(76.9)
    np.testing.assert_array_equal(
        volume(image=image).map(transforms)[0]["image"], expected, strict=True
    )


def test_channels_come_first(tmp_path):
    image = places(3, 4, 5, 2)
    label = places(3, 4, 5).astype("u1")
    for name, array in {"a_x.nii": image, "a_y.nii": label}.items():
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), tmp_path / name)
    with pytest.raises(fl.ArgumentError, match=r"put ChannelsFirst\(\) before it"):
        fl.open(tmp_path).map(ops.RandomVolumeFlip())
    data = fl.open(tmp_path).map(ops.ChannelsFirst(), ops.ChannelsFirst())
    np.testing.assert_array_equal(data[0]["image"], np.moveaxis(image, 3, 0))
    np.testing.assert_array_equal(data[0]["label"], label[None])
    assert [data.schema[name].shape for name in ("image", "label")] == [(2, 3, 4, 5), (1, 3, 4, 5)]


def test_flips_are_independent_and_shared_with_the_label():
    image = places(2, 3, 4, 5)
    data = volume(image=image, label=image[0].astype("u1")).map(ops.RandomVolumeFlip(1 / 3))
    counts = collections.Counter()
    for sample in (data.sample(0, seed) for seed in range(2000)):
        corner = np.unravel_index(sample["label"][0, 0, 0], (3, 4, 5))
        axes = tuple(np.flatnonzero(corner).tolist())
        np.testing.assert_array_equal(sample["image"], np.flip(image, [a + 1 for a in axes]))
        np.testing.assert_array_equal(sample["label"], sample["image"][0])
        counts[axes] += 1
    expected = [2000 * (1 / 3) ** len(axes) * (2 / 3) ** (3 - len(axes)) for axes in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 1e-3


@pytest.mark.parametrize("foreground", [0, 1])
def test_a_crop_is_uniform_without_foreground(foreground):
    op = ops.RandomVolumeCrop((2, 3, 4), foreground)
    counts = collections.Counter(map(tuple, origins(np.zeros((5, 6, 7), "u1"), op, 6400)))
    assert len(counts) == 4 * 4 * 4
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@given(sides, st.floats(0.05, 0.7), st.sampled_from(["u1", "i2", "f4"]), seeds)
def test_foreground_crops_lie_in_scipys_largest_boxes(shape, density, dtype, seed):
    rng = np.random.default_rng(seed)
    label = (rng.integers(1, 3, shape) * (rng.random(shape) < density)).astype(dtype)
    label.flat[0] = 5
    found = np.zeros(shape, bool)
    found[*origins(label, ops.RandomVolumeCrop(1, foreground=1), 4000).T] = True
    allowed = np.zeros(shape, bool)
    for boxes in reference_boxes(label):
        sizes = [label[box].size for box in boxes]
        # Boxes of one size may be taken in any order.
        for box, size in zip(boxes, sizes, strict=True):
            allowed[box] |= size >= sizes[-2:][0]
            if sum(other >= size for other in sizes) <= 2 and size < 40:
                assert found[box].all()
    assert not (found & ~allowed).any()


def test_foreground_crops_have_the_recipes_distribution():
    label = np.zeros((14, 12, 10), "u1")
    size = 5
    label[0:2, 1:4, 2:9] = 1
    label[6:13, 5:7, 0:2] = 1
    label[4, 11, 9] = 1
    label[12:, 9:, 7:] = 2
    expected = np.full(np.subtract(label.shape, size - 1), 0.6 / (10 * 8 * 6))
    for boxes in reference_boxes(label):
        for box in boxes[-2:]:
            starts = [
                allowed_starts(*axis) for axis in zip(box, [size] * 3, label.shape, strict=True)
            ]
            chance = 0.4 / 2 / len(boxes[-2:]) / np.prod([len(each) for each in starts])
            np.add.at(expected, np.ix_(*starts), chance)
    counts = np.zeros_like(expected)
    np.add.at(counts, tuple(origins(label, ops.RandomVolumeCrop(size, 0.4), 40_000).T), 1)
    assert stats.chisquare(counts.ravel(), 40_000 * expected.ravel()).pvalue > 1e-3


def test_boxes_are_found_once_and_again_when_the_label_changes(tmp_path):
    def crops_and_events(corner):
        label = np.zeros((9, 9, 9), "u1")
        label[corner] = 1
        np.save(tmp_path / "a_y.npy", label)
        loader = fl.Loader(fl.open(tmp_path).select([0] * 20).map(crop), 20, workers=0)
        assert next(iter(loader))["label"].all()
        assert "found once" in loader.explain()
        return loader.stats()["events"]

    np.save(tmp_path / "a_x.npy", places(9, 9, 9))
    crop = ops.RandomVolumeCrop(1, foreground=1)
    for corner in [(1, 2, 3), (8, 0, 4)]:
        events = crops_and_events(corner)
        assert (events["foreground_boxes_found"], events["foreground_boxes_remembered"]) == (1, 19)
        assert (events["volumes_read_whole"], events["volumes_read_in_part"]) == (1, 39)


def test_brightness_is_one_uniform_factor():
    image = places(2, 3, 4) + 1
    data = volume(image=image).map(ops.RandomBrightness((1.7, 2.3), p=0.25)).select([0] * 4000)
    found = next(iter(fl.Loader(data, 4000)))["image"]
    factors = found[:, 0, 0, 0]
    np.testing.assert_array_equal(found, factors[:, None, None, None] * image)
    assert stats.binomtest((factors != 1).sum(), 4000, 0.25).pvalue > 1e-3
    assert stats.kstest(factors[factors != 1], stats.uniform(1.7, 0.6).cdf).pvalue > 1e-3


def test_noise_is_normal_and_independent():
    data = volume(image=np.full((64, 127, 129), 3, "u1")).map(ops.RandomGaussianNoise((2, 2)))
    noise, other = ((data.sample(0, seed)["image"].astype("f8") - 3) / 2 for seed in (0, 1))
    assert stats.kstest(noise.ravel(), stats.norm.cdf).pvalue > 1e-3
    assert stats.binomtest((abs(noise) > 4).sum(), noise.size, 2 * stats.norm.sf(4)).pvalue > 1e-3
    plane = noise[0].size
    neighbours = [np.roll(noise, shift) for shift in (1, 2, 129, plane // 2, plane)]
    for partner in [other, *neighbours]:
        for power in (1, 2):
            correlation = np.corrcoef(noise.ravel() ** power, partner.ravel() ** power)[0, 1]
            assert abs(correlation) < 4.5 / noise.size**0.5


def test_the_deviation_of_noise_is_chosen_for_each_sample():
    data = volume(image=np.zeros((8, 32, 32))).map(ops.RandomGaussianNoise((0, 0.1), p=0.5))
    deviations = next(iter(fl.Loader(data.select([0] * 800), 800)))["image"].std((1, 2, 3))
    assert stats.binomtest((deviations > 0).sum(), 800, 0.5).pvalue > 1e-3
    assert stats.kstest(deviations[deviations > 0], stats.uniform(0, 0.1).cdf).pvalue > 1e-3


STEPS = [
    ops.RandomVolumeCrop((4, 5, 6), 0.5),
    ops.RandomVolumeFlip(),
    ops.PadVolume((9, 5, 13)),
    ops.ChannelsFirst(),
    ops.ResampleVolume(0.9),
    ops.ClipIntensity(10, 200),
    ops.NormalizeIntensity(3, 0.7),
    ops.RandomBrightness((0.5, 2), 0.7),
    ops.RandomGaussianNoise((1, 2), 0.7),
    ops.Cast("int16"),
    ops.Cast("float64"),
    ops.Cast("int32", field="label"),
]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for case, shape in {"a": (7, 8, 9), "b": (12, 6, 7)}.items():
        for part, array in {
            "x": places(*shape),
            "y": (places(*shape) % 11 // 5).astype("u1"),
        }.items():
            image = nibabel.Nifti1Image(array, np.diag([1.5, 1, 1.2, 1]))
            nibabel.save(image, folder / f"{case}_{part}.nii")
    return fl.open(folder)


@given(st.lists(st.sampled_from(STEPS), max_size=7), seeds)
def test_fusing_changes_no_bit(scans, transforms, seed):
    fused = scans.map(transforms)
    apart = scans.map([[transform, fl.pure(dict)] for transform in transforms])
    batches = [frozen(next(iter(fl.Loader(data, 2, seed=seed)))) for data in (fused, apart)]
    assert batches[0] == batches[1]


def test_the_recipes_agree_with_the_reference_on_a_real_label(public_data, tmp_path):
    source = nibabel.load(public_data / "kits19/case_00004.nii.gz")
    label = np.asarray(source.dataobj)
    image = np.random.default_rng(0).integers(-200, 400, label.shape, "i2")
    (tmp_path / "case_4").mkdir()
    for name, array in {"imaging": image, "segmentation": label}.items():
        nibabel.save(nibabel.Nifti1Image(array, source.affine), tmp_path / f"case_4/{name}.nii")
    prepared = fl.open(tmp_path).map(fl.recipes.unet3d_prepare(192))[0]

    spacing = np.array(source.header["pixdim"][1:4].tolist())
    shape = (spacing / (1.6, 1.2, 1.2) * label.shape).astype(int).tolist()
    image = (np.clip(interpolate(image[None], shape, "trilinear"), -79, 304) - 101) / 76.9
    label = edge_pad(interpolate(label[None], shape, "nearest"), 192)
    np.testing.assert_allclose(prepared["image"], edge_pad(image, 192), atol=1e-3)
    np.testing.assert_array_equal(prepared["label"], label)

    (folder := tmp_path / "prepared").mkdir()
    np.save(folder / "case_4_x.npy", prepared["image"])
    np.save(folder / "case_4_y.npy", prepared["label"])
    loader = fl.Loader(fl.open(folder).select([0] * 8).map(fl.recipes.unet3d_train()), 8)
    batch = next(iter(loader))
    assert batch["image"].shape == batch["label"].shape == (8, 1, 128, 128, 128)
    assert (batch["image"].dtype, batch["label"].dtype) == (np.float32, np.uint8)
    assert batch["label"].any()
    assert "the crop is pushed into the read" in loader.explain()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.RandomVolumeCrop((4, 4)), "depth, height, width"),
        (lambda: ops.RandomVolumeCrop(4, 2), "from 0 to 1"),
        (lambda: ops.PadVolume(100_000), "above the limit"),
        (lambda: ops.RandomVolumeFlip((0.5, 0.5)), "1 or 3 numbers"),
        (lambda: ops.ResampleVolume(0), "above 0"),
        (lambda: ops.ClipIntensity(2, 1), "low <= high"),
        (lambda: ops.NormalizeIntensity(0, 0), "std above 0"),
        (lambda: ops.RandomGaussianNoise((-1, 1)), "0 <= low"),
        (lambda: volume(image=places(4, 4)).map(ops.PadVolume(4)), "there is no volume"),
        (lambda: volume(image=places(4, 4, 4)).map(ops.ResampleVolume(1)), 'a field "spacing"'),
        (lambda: volume(image=places(4, 4, 4)).map(ops.RandomVolumeCrop(2, 1)), 'no field "label"'),
    ],
)
def test_mistakes_are_refused_at_once(make, message):
    with pytest.raises(fl.ArgumentError, match=message):
        make()


@pytest.mark.parametrize(
    ("fields", "op", "message"),
    [
        ({}, ops.RandomVolumeCrop(5), "too small for a crop"),
        ({"label": places(4, 4, 3)}, ops.RandomVolumeFlip(), "the shapes differ"),
        ({"spacing": np.array([1, np.nan, 1])}, ops.ResampleVolume(1), "cannot be right"),
        ({"spacing": np.full(3, 1e6)}, ops.ResampleVolume(1), "cannot be right"),
    ],
)
def test_a_volume_that_does_not_fit_is_a_bad_sample(fields, op, message):
    with pytest.raises(fl.SampleError, match=message) as caught:
        volume(image=places(4, 4, 4), **fields).map(op)[0]
    assert caught.value.op == type(op).__name__
