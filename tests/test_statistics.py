"""Whole-dataset statistics against NumPy's, and the ops that take them."""

import collections
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import ops
from shards import tar_bytes
from support import encode, photograph, run, write_files

FEEDLINE = Path(sys.executable).with_name("feedline")
FASHION = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")


def assert_describes(field, columns, rtol=1e-10):
    """`columns` has a column for each channel."""
    for name in ("mean", "std", "min", "max"):
        expected = getattr(np, f"nan{name}")(np.asarray(columns, np.float64), axis=0)
        np.testing.assert_allclose(getattr(field, name), expected, rtol=rtol, atol=1e-12)


def test_images_agree_with_pillow(photos):
    paths = sorted(photos.glob("*/*"))
    images = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    stats = fl.statistics(photos)
    assert (stats.samples, stats.skipped, list(stats)) == (24, 0, ["image", "label"])
    assert_describes(stats["image"], np.concatenate([i.reshape(-1, 3) for i in images]) / 255)
    classes = collections.Counter(path.parent.name for path in paths)
    assert stats["label"].counts == dict(enumerate(classes.values()))
    for axis, name in enumerate(["height", "width"]):
        sizes = np.array([i.shape[axis] for i in images])
        found = stats["image"].sizes[name]
        assert (found["min"], found["max"]) == (sizes.min(), sizes.max())
        assert found["mean"] == pytest.approx(sizes.mean())
        assert sum(count for *_, count in found["histogram"]) == 24
        assert all(n == ((a <= sizes) & (sizes <= b)).sum() for a, b, n in found["histogram"])

    normal = fl.open(photos).map(ops.DecodeImage(), ops.Normalize(stats)).statistics(["image"])
    assert (list(normal), normal["image"].channel_axis) == (["image"], 0)
    np.testing.assert_allclose(normal["image"].mean, [0] * 3, atol=1e-6)
    np.testing.assert_allclose(normal["image"].std, [1] * 3, atol=1e-6)


@pytest.mark.skipif(not FASHION.exists(), reason="dataset-fashion-mnist is not installed")
def test_fashion_mnist():
    stats = fl.statistics(FASHION)
    assert [round(*stats["image"].mean, 4), round(*stats["image"].std, 4)] == [0.2860, 0.3530]
    assert stats["label"].counts == dict.fromkeys(range(10), 6000)


# Each shape with the axis of its channels.
SHAPES = {(): None, (7,): -1, (5000,): -1, (5, 6): None, (3, 70, 70): 0, (70, 70, 3): -1}
SHAPES |= {(5, 6, 7): None, (2, 5, 5, 5): 0}


@given(
    st.sampled_from(list(SHAPES)),
    st.sampled_from(["?", "u1", "i1", "u2", "i4", "u8", "f2", "f4", "f8"]),
    st.integers(1, 150),
)
def test_arrays_agree_with_numpy(shape, dtype, count):
    values = np.random.default_rng(count).uniform(0, 120, (count, *shape)).astype(dtype)
    field = fl.from_arrays({"x": values}).statistics()["x"]
    axis = SHAPES[shape]
    is_image = dtype == "u1" and shape in ((5, 6), (70, 70, 3))
    assert (field.channel_axis, field.scale) == (axis, 255 if is_image else 1)
    last = values[..., None] if axis is None else np.moveaxis(values, 1 if axis == 0 else -1, -1)
    assert_describes(field, last.reshape(-1, last.shape[-1]).astype("f8") / field.scale)
    is_class = shape == () and values.dtype.kind != "f"
    assert field.counts == (collections.Counter(values.tolist()) if is_class else None)


def test_a_table_with_gaps_text_and_lists(tmp_path):
    table = {
        "x": [1.0, None, float("nan"), 4.0, float("inf"), 7.0],
        "none": [float("nan")] * 6,
        "kind": ["b", "é", None, "b", "b", ""],
        "story": ["word " * 50] * 6,
        "tokens": [[1, 2], [3], [], [4, 5], [6, 7, 8], [9]],
    }
    pq.write_table(pa.table(table), tmp_path / "t.parquet", row_group_size=2)
    stats = fl.statistics(tmp_path / "t.parquet")
    assert_describes(stats["x"], [[1], [4], [7]])
    assert (stats["x"].missing, stats["x"].not_finite, stats["none"].mean) == (1, 2, [None])
    assert (stats["kind"].counts, stats["kind"].missing) == ({"": 1, "b": 3, "é": 1}, 1)
    assert (stats["kind"].sizes["characters"]["max"], stats["story"].counts) == (1, None)
    assert_describes(stats["tokens"], np.arange(1, 10)[:, None])
    assert stats["tokens"].sizes["length"]["histogram"] == [
        [0, 0, 1],
        [1, 1, 2],
        [2, 2, 2],
        [3, 3, 1],
    ]
    with pytest.raises(fl.ArgumentError, match="no finite number"):
        ops.Standardize(stats, field="none")


def test_large_offsets_lose_nothing_and_the_cores_do_not_matter():
    values = 1e12 + np.random.default_rng(0).normal(size=120_000)
    data = fl.from_arrays({"time": values, "id": np.arange(120_000)})
    stats = data.statistics()
    cores = os.sched_getaffinity(0)
    assert stats["time"].std == pytest.approx([(values - 1e12).std()], rel=1e-5)
    assert stats["id"].counts is None
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert data.statistics().to_json() == stats.to_json()
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("dtype", ["f8", "i2", "u1"])
def test_standardize_agrees_with_numpy(dtype):
    rows = np.random.default_rng(0).uniform(0, 100, (50, 70)).astype(dtype)
    rows[:, 3] = 9
    data = fl.from_arrays({"x": rows, "one": rows[:, 0].copy()})
    stats = data.statistics()
    transforms = pickle.loads(pickle.dumps([ops.Standardize(stats, field=name) for name in stats]))
    [batch] = fl.Loader(data.map(transforms), 50)
    expected = (rows - rows.mean(0)) / np.where(rows.std(0) > 0, rows.std(0), 1)
    assert batch["x"].dtype == np.float32
    np.testing.assert_allclose(batch["x"], expected, atol=1e-6)
    np.testing.assert_allclose(batch["one"], expected[:, 0], atol=1e-6)


def test_transforms_and_remote_shards(tmp_path, web):
    images = [photograph(20, 30, seed) for seed in range(6)]
    members = [(f"{n}.png", encode(image, "PNG")) for n, image in enumerate(images)]
    write_files(tmp_path, {"0.tar": tar_bytes(members[:4]), "1.tar": tar_bytes(members[4:])})
    data = fl.open(f"{web.url}/{{0..1}}.tar")
    pixels = np.stack([np.asarray(image) for image in images]).reshape(-1, 3)
    assert_describes(data.statistics(["png"])["png"], pixels / 255)
    halved = data.map(ops.DecodeImage(), lambda sample: {"half": sample["image"] / 2})
    assert_describes(halved.statistics()["half"], pixels / 2)
    with pytest.raises(fl.ArgumentError, match='no field "whole"'):
        halved.statistics(["whole"])


def test_bad_samples_raise_or_are_counted(photos, tmp_path):
    (shutil.copytree(photos, tmp_path / "data") / "cat/00.jpg").write_bytes(b"junk")
    with pytest.raises(fl.SampleError, match=r"00\.jpg"):
        fl.statistics(tmp_path / "data")
    stats = fl.statistics(tmp_path / "data", skip_bad=True)
    assert (stats.samples, stats.skipped, "00.jpg" in stats.reasons[0]) == (23, 1, True)
    assert stats["image"].mean == pytest.approx(fl.open(photos)[1:].statistics()["image"].mean)

    command = [FEEDLINE, "statistics", tmp_path / "data"]
    assert fl.Statistics(run([*command, "--json"], code=1).stdout) == stats
    text = run(command, code=1).stdout
    assert f"{stats['image'].mean[0]:.4f}" in text
    assert "23 samples are described, and 1 bad" in text
    assert "classes" in run([*command, "--fields", "label"]).stdout


def test_mistakes_are_named():
    data = fl.from_arrays({"a": np.zeros((3, 2)), "b": np.ones(3)})
    stats = data.statistics()
    newer = json.dumps(json.loads(stats.to_json()) | {"feedline_statistics": 2})
    assert (data[:0].statistics().samples, len(data[:0].statistics())) == (0, 0)
    for mistake, message in [
        (lambda: data.statistics(["c"]), 'no field "c"'),
        (lambda: data.statistics("a"), "list of strings"),
        (lambda: fl.statistics(data, columns=["a"]), "columns can only be given with a path"),
        (lambda: fl.from_python(iter([1])).statistics(), "only be iterated"),
        (lambda: ops.Normalize(stats), "of images, and these have none"),
        (lambda: ops.Normalize(0.5), "needs a mean and a std"),
        (lambda: ops.Standardize(stats), "name one with field="),
        (lambda: ops.Standardize(stats, 1, field="a"), "in place of both"),
        (lambda: ops.Standardize(0, 0), "above 0"),
        (lambda: data.map(ops.Standardize(0, 1)), "pass field="),
        (lambda: data.map(ops.Standardize([1, 2, 3], 1, field="a")), "last axis has 2"),
        (lambda: fl.Statistics("{}"), "not Feedline's statistics"),
        (lambda: fl.Statistics(newer), "version 2; upgrade"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            mistake()


def test_images_are_decoded_wherever_they_hide_and_may_be_missing(photos):
    whole = fl.open(photos)
    files = [own["image"] for own in whole]
    expected = whole.statistics()["image"].mean
    assert whole.map(lambda sample: sample).statistics()["image"].mean == expected
    assert fl.from_arrays({"jpg": files}).statistics()["jpg"].mean == pytest.approx(expected)
    some = fl.from_arrays({"jpg": [None, *files]}).map(dict).statistics()["jpg"]
    assert (some.missing, some.mean) == (1, pytest.approx(expected))


@pytest.mark.parametrize("axis", [0, -1])
def test_the_channels_axis_can_be_given(axis):
    bands = np.random.default_rng(0).normal(size=(6, 13, 5, 7))
    found = fl.from_arrays({"x": bands}).statistics(channel_axis=axis)["x"]
    assert found.mean == pytest.approx(bands.mean((0, 2, 3) if axis == 0 else (0, 1, 2)))
