"""Filters, zips, mixes, weights, balance and the block shuffle."""

import collections
import json
import pickle
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from shards import epoch_numbers, write_shards
from support import frozen, keys, noise, numbers, valid_numbers


def span(first, count):
    return fl.from_arrays({"n": np.arange(first, first + count)})


def with_random_value(sample):
    return sample | {"random_value": fl.rng().random()}


def test_a_filter_runs_once_and_keeps_len_true():
    calls = []
    data = numbers(5000).filter(lambda sample: calls.append(sample["n"]) or sample["n"] % 7 == 0)
    assert (len(data), sorted(calls)) == (715, list(range(5000)))
    assert epoch_numbers(pickle.loads(pickle.dumps(data)), 100) == list(range(0, 5000, 7))
    assert (len(calls), data.key(2), len(data.filter(lambda sample: False))) == (5000, "14", 0)
    with pytest.raises(fl.SampleError, match=r"row 3000 .*ZeroDivisionError"):
        numbers(5000).filter(lambda sample: 1 / (sample["n"] < 3000))


def test_zip_keeps_each_parts_transforms_and_gives_them_random_values_of_their_own():
    images = fl.from_arrays({"image": noise(20, 8, 8, 3)})
    fixed = fl.zip([images.map(ops.CenterCrop(4)), numbers(20)[::-1]])
    assert (fixed[2]["n"], fixed.schema["image"].shape) == (17, (4, 4, 3))
    assert (fixed[2]["image"] == images[2]["image"][2:6, 2:6]).all()
    view = images.map(ops.RandomCrop(4))
    views = fl.zip([view, view.rename({"image": "other"}), numbers(20).map(with_random_value)])
    [batch] = fl.Loader(views, 20, seed=1)
    [again] = fl.Loader(views, 20, seed=1, executor="process")
    assert frozen(batch) == frozen(again)
    assert (batch["image"] != batch["other"]).any()
    assert (batch["image"][5] == views.sample(5, seed=1)["image"]).all()
    assert len(set(batch["random_value"])) == 20
    with pytest.raises(fl.ArgumentError, match=r"their lengths are \[20, 3\]"):
        fl.zip([images, numbers(3)])
    with pytest.raises(fl.ArgumentError, match='a field "image"; rename one'):
        fl.zip([images, view])
    with pytest.raises(fl.SampleError, match='a field "image"; rename one'):
        fl.zip([images, view.map(dict)])[0]


@given(
    parts=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=1, max_size=5),
    length=st.integers(1, 300),
)
def test_a_mix_has_exact_quotas_evenly_spread_and_repeats_nothing_early(parts, length):
    lens, weights = zip(*parts, strict=True)
    weights = np.array([weights[0] + 1, *weights[1:]])
    mixed = fl.mix([span(100 * at, count) for at, count in enumerate(lens)], weights, length)
    found = np.array([sample["n"] for sample in mixed])
    assert len(found) == length
    for at, (count, share) in enumerate(zip(lens, weights / weights.sum(), strict=True)):
        own = found[found // 100 == at]
        assert abs(len(own) - share * length) < 1
        assert (
            np.abs(
                np.cumsum(found // 100 == at) - len(own) / length * np.arange(1, length + 1)
            ).max()
            <= 3
        )
        rounds = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(
            len(set(round)) == len(round) and round.max() < 100 * at + count for round in rounds
        )


def test_what_a_mix_does_when_a_source_runs_out():
    def counts(*args, **options):
        found = [
            sample["n"] for sample in fl.mix([span(0, 10), span(1000, 1000)], *args, **options)
        ]
        return sum(n < 1000 for n in found), sum(n >= 1000 for n in found), len(set(found))

    assert counts() == counts([1, 1], exhausted="continue") == (10, 1000, 1010)
    assert counts([1, 1]) == (1000, 1000, 1010)
    assert counts([1, 3], exhausted="stop") == (10, 30, 40)
    assert counts([1, 1], 50, exhausted="continue") == (10, 40, 50)
    assert counts(None, 110, temperature=2) == (10, 100, 110)
    assert counts([0, 1]) == (0, 1000, 1000)
    for options, problem in [
        ({"length": 99, "weights": [1, 1], "exhausted": "stop"}, "run out after 20 samples"),
        ({"weights": [1]}, "1 weights for 2"),
        ({"weights": [1, -1]}, "at least 0"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"temperature": 0}, "above 0"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            counts(**options)


def test_a_mix_reseeds_repeats_and_its_seed_chooses_the_part_that_is_used():
    assert (
        len(
            {
                sample["random_value"]
                for b in fl.Loader(fl.mix([numbers(3).map(with_random_value)], length=30), 1)
                for sample in [{"random_value": b["random_value"][0]}]
            }
        )
        == 30
    )
    first, again, second = (fl.mix([numbers(1000)], length=100, seed=seed) for seed in (0, 0, 1))
    assert keys(first) == keys(pickle.loads(pickle.dumps(again))) != keys(second)
    assert len({sample["n"] % 10 for sample in first}) == 10
    with pytest.raises(fl.StateError, match="selection differs"):
        fl.Loader(second, 4).load_state_dict(fl.Loader(first, 4).state_dict())


@pytest.mark.parametrize("shuffle", [False, fl.BlockShuffle(window=1)], ids=["full", "block"])
def test_weights(shuffle):
    weights = np.tile([0, 0.25, 0.75, 3], 100)
    options = {"sample_weights": weights, "shuffle": shuffle}
    loader = fl.Loader(numbers(400).map(with_random_value), 50, **options)
    counts = []
    for _ in range(10):
        batches = list(loader)
        counts.append(np.bincount(valid_numbers(batches), minlength=400))
        assert (
            len({random_value for batch in batches for random_value in batch["random_value"]})
            == 400
        )
    assert (np.abs(np.array(counts) - weights) < 2).all()
    assert np.sum(counts, 0).reshape(-1, 4).sum(0) == pytest.approx([0, 250, 750, 3000], rel=0.15)
    whole = epoch_numbers(numbers(400), 10, **options)
    seen = valid_numbers([next(iter(first := fl.Loader(numbers(400), 10, **options)))])
    (second := fl.Loader(numbers(400), 7, **options)).load_state_dict(first.state_dict())
    assert seen + valid_numbers(second) == whole
    with pytest.raises(fl.StateError, match="other sample_weights"):
        fl.Loader(numbers(400), 7, sample_weights=weights[::-1], shuffle=shuffle).load_state_dict(
            first.state_dict()
        )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("classes", "per_class", "batch_size"), [(4, None, 8), (3, 2, 8), (20, 4, 12)]
)
def test_balanced_batches(classes, per_class, batch_size):
    labels = np.repeat(np.arange(classes), np.arange(1, classes + 1) ** 2 + 2)
    data = fl.from_arrays({"n": np.arange(len(labels)), "label": [f"class {n}" for n in labels]})
    options = {"balance": "label", "per_class": per_class, "world_size": 2}
    loaders = [
        fl.Loader(data.map(with_random_value), batch_size, rank=rank, **options)
        for rank in range(2)
    ]
    seen = []
    for _ in range(4):
        batches = [batch for loader in loaders for batch in loader]
        for batch in batches:
            counts = collections.Counter(batch["label"])
            assert batch.valid.all()
            assert min(counts.values()) >= (per_class or 1)
            assert len(counts) == classes or classes * per_class > batch_size
        counts = np.bincount(labels[valid_numbers(batches)])
        assert counts.max() - counts.min() <= (per_class or 1)
        assert (
            len({random_value for batch in batches for random_value in batch["random_value"]})
            == counts.sum()
        )
        seen += valid_numbers(batches)
    assert len(set(seen)) > 0.99 * len(labels)


def test_a_balanced_epoch_resumes_at_another_world_size():
    data = fl.from_arrays({"n": np.arange(50), "label": np.arange(50) // 45})
    whole = epoch_numbers(data, 8, balance="label")
    seen = valid_numbers([next(iter(first := fl.Loader(data, 8, balance="label")))])
    for rank in range(3):
        loader = fl.Loader(data, 6, balance="label", rank=rank, world_size=3)
        loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
        seen += valid_numbers(loader)
        assert [(batch["label"] == 1).sum() for batch in loader] == [3] * 3
    assert sorted(seen) == sorted(whole)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"sample_weights": [1]}, "1 sample_weights for 4 samples"),
        ({"sample_weights": [1, 1, -1, 1]}, "number 2 is -1"),
        ({"sample_weights": [0] * 4}, "add up to 0"),
        ({"sample_weights": "heavy"}, "one number for each"),
        ({"balance": "label"}, 'balance: there is no field "label"'),
        ({"balance": "n", "per_class": 3}, "per_class must divide"),
        ({"per_class": 2}, "needs balance"),
        ({"balance": "n", "shuffle": "block"}, "cannot be combined with"),
        ({"shuffle": fl.BlockShuffle(lanes=0)}, "lanes must be from 1"),
        ({"shuffle": fl.BlockShuffle(window="big")}, "window"),
    ],
)
def test_wrong_options(options, problem):
    with pytest.raises(fl.ArgumentError, match=problem):
        fl.Loader(numbers(4), 4, **options)


@pytest.fixture
def streams(tmp_path):
    """12 compressed shards of 3 MB, with 300 records each."""
    folder = tmp_path / "streams"
    return fl.open(
        write_shards(folder, "jsonl.zst", [300] * 12, lambda n: {"n": n, "pad": "x" * 10_000})
    )


def test_the_layout_chooses_the_shuffle(streams, tmp_path):
    def chosen(data, **options):
        return fl.Loader(data, 4, shuffle=True, **options).state_dict()["plan"]["shuffle"]

    assert (chosen(streams), chosen(streams, memory="30MB")) == ("full", "block")
    assert chosen(fl.open(write_shards(tmp_path / "tar", "tar", [400])), memory="1MB") == "full"
    with pytest.warns(UserWarning, match="each sample costs a whole block"):
        next(iter(fl.Loader(streams, 1, shuffle="full", memory="30MB")))
    with pytest.warns(UserWarning, match="goes over the budget"):
        iter(fl.Loader(streams, 1, shuffle=fl.BlockShuffle(window="20MB"), memory="10MB"))


@pytest.mark.parametrize("chosen", [slice(None), slice(None, None, -3)], ids=["whole", "selection"])
def test_a_block_shuffle_mixes_many_shards_within_memory_and_loads_each_block_once(streams, chosen):
    data = streams if chosen == slice(None) else streams[chosen]
    loader = fl.Loader(data, 40, shuffle=True, memory="30MB", prefetch_next_epoch=False)
    batches = [batch["n"] for batch in loader]
    assert sorted(np.concatenate(batches)) == sorted(range(3600)[chosen])
    assert np.mean([len(set(batch // 300)) for batch in batches]) > 5
    stats = loader.stats()
    assert (stats["io"]["loads"], stats["io"]["unplanned_loads"]) == (36, 0)
    assert stats["io"]["read_ahead_peak"] + stats["memory"]["peak"] <= 30e6
    assert "shuffled by block" in loader.explain()


@pytest.mark.parametrize("in_order", [True, False])
def test_running_ahead_of_a_slow_sample_stays_within_memory(streams, in_order):
    def sometimes_slow(sample):
        time.sleep(0.1 * (sample["n"] % 450 == 0))
        return sample

    data = streams[::3].map(sometimes_slow)
    with fl.Loader(data, 40, shuffle=True, memory="30MB", workers=3, in_order=in_order) as loader:
        assert sorted(n for batch in loader for n in batch["n"]) == list(range(0, 3600, 3))
        stats = loader.stats()
    assert stats["io"]["read_ahead_peak"] + stats["memory"]["peak"] <= 30e6


def test_a_resume_and_a_lookup_read_only_what_is_left(streams):
    options = {"shuffle": True, "memory": "30MB", "prefetch_next_epoch": False}
    batches = iter(first := fl.Loader(streams, 40, **options))
    for _ in range(80):
        next(batches)
    state = first.state_dict()
    rest = [frozen(batch) for batch in batches]
    (second := fl.Loader(streams, 40, **options)).load_state_dict(state)
    assert [frozen(batch) for batch in second] == rest
    assert second.stats()["io"]["loads"] <= 9
    assert frozen(second.batch_at(80, epoch=0)) == rest[0]
    with pytest.warns(UserWarning, match="1 lanes.*stays exact, but each block is read by 2 ranks"):
        fl.Loader(streams, 40, rank=0, world_size=2, **options).load_state_dict(state)
    with pytest.raises(fl.StateError, match='it had shuffle "block", and the loader has "full"'):
        fl.Loader(streams, 40, shuffle="full").load_state_dict(state)


def test_balance_leaves_out_what_cannot_be_read_only_if_errors_are_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 0}\n{"n": oops}\n{"n": 1}\n')
    with pytest.raises(fl.SampleError, match="line 2"):
        fl.Loader(fl.open(tmp_path), 2, balance="n")
    with pytest.warns(UserWarning, match="1 samples cannot be read"):
        assert sorted(epoch_numbers(fl.open(tmp_path), 2, balance="n", on_error="replace")) == [
            0,
            1,
        ]
