"""select, split, rename, concat, random seeds and pickling."""

import pickle
import shutil

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import ops
from shards import write_shards
from support import frozen, keys, noise, numbers, write_files

TRAIN = fl.recipes.imagenet_train(16)


def values(dataset):
    return [sample["n"] for sample in dataset]


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([3, 0, 3, -1], [3, 0, 3, 4]),
        (range(1, 5, 2), [1, 3]),
        (slice(None, None, -2), [4, 2, 0]),
        (np.arange(5) > 2, [3, 4]),
        (torch.tensor([2, 1]), [2, 1]),
        (iter([1]), [1]),
        ([], []),
    ],
)
def test_select(indices, expected):
    selected = numbers(5).select(indices)
    assert values(selected) == expected
    assert keys(selected) == [str(number) for number in expected]


def test_indexing():
    data = numbers(5)
    assert (data[np.int64(1)], data[-1], values(data[1:3])) == ({"n": 1}, {"n": 4}, [1, 2])
    for bad in (lambda: data[5], lambda: data[-6], lambda: data.select([0, 5])):
        with pytest.raises(IndexError, match="out of range"):
            bad()


def test_random_values_follow_the_key_and_its_occurrence(photos):
    data = fl.open(photos).map(TRAIN)

    def randomized(dataset, index, seed=0, epoch=0):
        return dataset.sample(index, seed, epoch)["image"].tobytes()

    assert randomized(data.select([9, 5]), 1) == randomized(data, 5)
    assert randomized(fl.open(photos, classes=["dog"]).map(TRAIN), 0) == randomized(data, 8)
    repeats = fl.concat([data.select([5, 5])] * 2)
    variants = [randomized(repeats, index) for index in range(4)]
    variants += [randomized(data, 5, seed=1), randomized(data, 5, epoch=1)]
    variants += [data[5]["image"].tobytes() for _ in range(2)]
    assert len(set(variants)) == 8


def test_a_plain_split_survives_growth():
    fractions = {"train": 0.7, "val": 0.2, "test": 0.1}
    small = numbers(3000).split(fractions)
    large = numbers(6000).split(fractions)
    assert sorted(n for part in small.values() for n in values(part)) == list(range(3000))
    for name, fraction in fractions.items():
        assert len(large[name]) / 6000 == pytest.approx(fraction, abs=0.02)
        assert values(small[name]) == [n for n in values(large[name]) if n < 3000]
    assert values(numbers(3000).split(fractions, seed=1)["val"]) != values(small["val"])


def test_a_part_can_be_split_again_and_still_survives_growth():
    def val(count):
        rest = numbers(count).split({"train": 0.8, "rest": 0.2})["rest"]
        return values(rest.split({"val": 0.5, "test": 0.5})["val"])

    assert len(val(10_000)) == pytest.approx(1000, abs=120)
    assert val(3000) == [n for n in val(10_000) if n < 3000]


def test_an_empty_part_is_pointed_out():
    with pytest.warns(UserWarning, match="is empty"):
        numbers(30).split({"a": 0.5, "b": 0.5}, group=[0] * 30)


def test_splitting_a_stored_part_with_the_same_seed_is_pointed_out(tmp_path):
    fl.pack(numbers(4000).split({"train": 0.8, "test": 0.2})["train"], tmp_path)
    fractions = {"train": 0.7, "val": 0.3}
    bare = fl.open(sorted(tmp_path.rglob("*.tar")))
    with pytest.warns(UserWarning, match="far from its share.*another seed"):
        bare.split(fractions)
    assert len(bare.split(fractions, seed=1)["val"]) == pytest.approx(960, abs=100)


@pytest.mark.parametrize("kind", ["arrays", "parquet", "jsonl", "tar"])
def test_packing_moves_no_sample_to_another_part(kind, tmp_path):
    if kind != "arrays":
        write_shards(tmp_path / "data", kind, [50, 50])
    data = numbers(100) if kind == "arrays" else fl.open(tmp_path / "data")
    fl.pack(data, tmp_path / "packed", by="hash", shards=3)
    packed = fl.open(tmp_path / "packed")
    fractions = {"train": 0.7, "val": 0.3}
    assert set(keys(packed.split(fractions)["val"])) == set(keys(data.split(fractions)["val"]))


def test_no_dataset_passes_the_limit_of_its_length():
    longest = fl.from_python(range(2**62))
    for make in (
        lambda: fl.from_python(range(2**62 + 1)),
        lambda: fl.concat([longest, longest]),
        lambda: fl.mix([numbers(3)], length=2**62 + 1),
    ):
        with pytest.raises(fl.ArgumentError, match=r"over 2\^62 samples"):
            make()


def test_stratifying_tells_sources_apart_but_keeps_repeats_together():
    a, b = (fl.from_arrays({"n": np.arange(100) // 10 + first}) for first in (0, 10))
    val = fl.concat([a, b, a]).split({"train": 0.8, "val": 0.2}, stratify="n")["val"]
    assert np.bincount(values(val)).tolist() == [4] * 10 + [2] * 10
    assert keys(val)[:20] == keys(val)[40:]


def test_a_stratified_split_is_exact_in_every_class():
    labels = np.repeat([0, 1, 2], [200, 50, 10])
    data = fl.from_arrays({"n": labels, "name": [f"class {label}" for label in labels]})
    for by in ("n", "name", labels):
        val = data.split({"train": 0.8, "val": 0.2}, stratify=by)["val"]
        assert np.bincount(values(val)).tolist() == [40, 10, 2]


def test_small_strata_do_not_starve_a_small_part():
    parts = numbers(3000).split({"train": 0.9, "val": 0.1}, stratify=np.arange(3000) // 3)
    assert 250 < len(parts["val"]) < 350


def test_stratifying_by_label_reads_no_file(tmp_path):
    write_files(tmp_path, {f"{name}/{n}.jpg": b"unreadable" for name in "ab" for n in range(10)})
    val = fl.open(tmp_path).map(TRAIN).split({"train": 0.8, "val": 0.2}, stratify="label")["val"]
    assert [key[0] for key in keys(val)] == list("aabb")


@pytest.mark.parametrize("stratify", [None, "odd"])
def test_a_group_stays_together(stratify):
    patients = np.arange(10_000) // 5
    data = fl.from_arrays({"n": patients, "odd": patients % 2})
    a, b = map(values, data.split({"a": 0.5, "b": 0.5}, group="n", stratify=stratify).values())
    assert not set(a) & set(b)
    assert len(a) + len(b) == 10_000
    assert len(a) == pytest.approx(5000, abs=0 if stratify else 450)


def test_rename():
    data = fl.from_arrays({"a": [1], "b": [2.0]})
    assert data.rename({"a": "b", "b": "a"})[0] == {"b": 1, "a": 2.0}
    assert data.map(lambda sample: {"c": 3}).rename({"c": "d"})[0] == {"d": 3}


def test_concat_keeps_each_parts_transforms():
    images = noise(3, 4, 6)
    plain = fl.from_arrays({"image": images, "n": [0, 1, 2]})
    reordered = fl.from_arrays({"n": [3, 4, 5], "image": images})
    expected = np.concatenate([images, images[:, :, ::-1]])
    for second in (plain, reordered):
        both = fl.concat([plain, plain.select([]), second.map(ops.RandomHorizontalFlip(1))])
        (batch,) = fl.Loader(both, 6, shuffle=True)
        np.testing.assert_array_equal(batch["image"], expected[batch.indices])
        assert keys(both) == list("012012")


def test_concat_of_other_shapes_gives_lists_until_resized():
    both = fl.concat([fl.from_arrays({"image": noise(1, side, 5)}) for side in (3, 4)])
    assert both.schema["image"].shape == (None, 5)
    assert isinstance(fl.Loader(both, 2).batch_at(0)["image"], list)
    assert fl.Loader(both.map(ops.CenterCrop(2)), 2).batch_at(0)["image"].shape == (2, 2, 2)


def test_concat_refuses_labels_that_mean_different_things(photos):
    with pytest.raises(fl.ArgumentError, match="same classes="):
        fl.concat([fl.open(photos, classes=["cat"]), fl.open(photos, classes=["dog"])])
    with pytest.raises(fl.ArgumentError, match="same classes="):
        fl.concat([fl.open(photos, classes=[name]).map(dict) for name in ("cat", "dog")])
    assert fl.concat([fl.open(photos)] * 2).classes == ["cat", "dog", "owl"]


def add_noise(sample):
    return {**sample, "noise": fl.rng().random()}


def test_a_pickled_dataset_gives_the_same_batches(photos):
    part = fl.open(photos).split({"a": 0.5, "b": 0.5}, seed=3, stratify="label")["b"]
    arrays = fl.from_arrays({"image": noise(3, 20, 20, 3), "label": [7, 8, 9]})
    data = fl.concat([part.map(TRAIN), arrays.map(TRAIN[1:])])
    data = data.map(add_noise, fl.pure(dict, version=1)).rename({"label": "y"}).select([0, 13, 0])
    copy = pickle.loads(pickle.dumps(data))
    assert frozen(fl.Loader(copy, 3).batch_at(0)) == frozen(fl.Loader(data, 3).batch_at(0))


def test_a_pickle_of_data_that_changed_is_refused(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    saved = pickle.dumps(fl.open(root).select([0]))
    (root / "cat/00.jpg").unlink()
    with pytest.raises(fl.SourceError, match="changed since"):
        pickle.loads(saved)
