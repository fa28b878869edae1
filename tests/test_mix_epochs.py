"""An epoch that has only part of the data is followed by epochs with the rest."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.torch import DataLoader
from ray_support import on_ray, remote
from shards import write_shards
from stored_formats import GOLDEN, load
from support import frozen, numbers, valid_numbers

# What that release gives after loading its own state.
RELEASE_1_SAMPLES = (
    "29 22 5 3 38 34 2 1 32 25 2 39 35 26 8 27 4 24 19 9 4 30 5 14 3 31 20 37 0 23 2 1 1 6"
)
SMALL = fl.from_arrays({"n": -1 - np.arange(20)})


def partial(source):
    """An epoch has all of SMALL, and 20 samples of `source`."""
    return fl.mix([source, SMALL], [1, 1], 40)


def large_ones(batches):
    return [n for n in valid_numbers(batches) if n >= 0]


def with_random_value(sample):
    return sample | {"random_value": fl.rng().random()}


@given(st.integers(2, 200), st.data())
def test_a_source_gives_all_its_samples_before_it_repeats_one(count, choices):
    quota = choices.draw(st.integers(1, count - 1))
    loader = fl.Loader(fl.mix([numbers(count)], length=quota), quota, workers=0)
    cycle = -(-count // quota)
    for _ in range(2):
        epochs = [valid_numbers(loader) for _ in range(cycle)]
        assert all(len(set(epoch)) == quota for epoch in epochs)
        assert set(itertools.chain(*epochs)) == set(range(count))
        assert len(set(itertools.chain(*epochs[: count // quota]))) == count // quota * quota


def test_all_samples_come_equally_often_in_the_long_run():
    loader = fl.Loader(fl.mix([numbers(9)], length=6), 6, workers=0)
    counts = np.bincount([n for _ in range(900) for n in valid_numbers(loader)])
    assert counts == pytest.approx([600] * 9, rel=0.1)


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("shuffle", [False, "full", fl.BlockShuffle(window=1)], ids=str)
def test_it_does_so_under_any_order_executor_and_cache(tmp_path, shuffle, executor):
    shards = write_shards(tmp_path, "jsonl.zst", [25] * 4, lambda n: {"n": n})
    data = partial(fl.open(shards).cache()).map(with_random_value)
    options = {"shuffle": shuffle, "executor": executor, "prefetch_next_epoch": True, "seed": 3}
    loader = fl.Loader(data, 8, workers=2, **options)
    seen = []
    for epoch in range(5):
        batches = list(loader)
        seen += large_ones(batches)
        assert sorted(np.concatenate([batch.indices for batch in batches])) == list(range(40))
        for batch in batches:
            samples = [data.sample(index, 3, epoch) for index in batch.indices]
            assert [(own["n"], own["random_value"]) for own in samples] == list(
                zip(batch["n"], batch["random_value"], strict=True)
            )
    assert sorted(seen) == list(range(100))
    assert frozen(loader.batch_at(1, 4)) == frozen(batches[1])


@on_ray
def test_it_does_so_on_actors():
    from feedline.ray import Workers

    data = fl.mix([numbers(100)], length=20)
    with fl.Loader(data, 4, shuffle=True, workers=0, executor=Workers(min=1, max=1)) as loader:
        assert sorted(n for _ in range(5) for n in valid_numbers(loader)) == list(range(100))
        assert remote(loader)["samples"] > 0


def test_so_does_a_mix_within_a_concat_or_another_mix():
    inner = fl.mix([numbers(60)], length=20)
    for data, epochs in [(fl.concat([SMALL, inner]), 3), (fl.mix([inner], length=10), 6)]:
        loader = fl.Loader(data, 7)
        assert sorted(n for _ in range(epochs) for n in large_ones(loader)) == list(range(60))


def test_a_later_epoch_resumes_at_another_world_size():
    def loader(**options):
        return fl.Loader(partial(numbers(100)), 4, shuffle=True, **options)

    first = loader()
    earlier = [n for _ in range(4) for n in large_ones(first)]
    earlier += large_ones(itertools.islice(first, 3))
    ranks = [loader(rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(first.state_dict())
    assert sorted(earlier + large_ones(itertools.chain(*ranks))) == list(range(100))


def test_a_state_of_the_first_release_keeps_its_samples_for_the_rest_of_its_epoch():
    table = fl.open(GOLDEN / "1/data/parquet")
    data = fl.mix([table, table[:7]], [3, 1], 50, seed=1)
    state = load(GOLDEN / "1/states/mix.json")
    found = []
    for steps in (1, None):
        loader = fl.Loader(data, 4, shuffle=True, seed=5)
        loader.load_state_dict(state)
        found += valid_numbers(itertools.islice(loader, steps))
        state = loader.state_dict()
    assert " ".join(map(str, found)) == RELEASE_1_SAMPLES
    fresh = fl.Loader(data, 4, shuffle=True, seed=5)
    fresh.set_epoch(4)
    assert valid_numbers(loader) == valid_numbers(fresh)


def test_a_record_replays_the_samples_of_each_epoch(tmp_path):
    data = partial(numbers(100))
    with fl.Loader(data, 8, shuffle=True, record=tmp_path / "order") as loader:
        epochs = [valid_numbers(loader) for _ in range(2)]
    replay = fl.Loader(data, 8, shuffle=True, replay=tmp_path / "order")
    assert [valid_numbers(replay) for _ in range(2)] == epochs
    assert set(epochs[0]) != set(epochs[1])


def test_errors_keys_and_replacements_are_those_of_the_epoch():
    plain = fl.mix([numbers(100)], length=20)
    bad = plain.sample(7, epoch=2)["n"]
    data = plain.map(lambda sample: {"n": [sample["n"]][sample["n"] == bad]})
    loader = fl.Loader(data, 20)
    assert len(valid_numbers(loader)) == 20
    loader.set_epoch(2)
    with pytest.raises(fl.SampleError) as caught:
        list(loader)
    assert (caught.value.index, caught.value.key) == (7, str(bad))
    assert data.key(7, epoch=2) == str(bad)
    batch = fl.Loader(data, 20, on_error="replace").batch_at(0, 2)
    assert batch["n"][7] == plain.sample(batch.indices[7], epoch=2)["n"] != bad


@pytest.mark.parametrize(
    "use",
    [
        lambda data: data.filter(bool),
        lambda data: data.split({"all": 1}),
        lambda data: data.pack_sequences(4, shift_labels=True),
        lambda data: fl.zip([data, numbers(4)]),
        lambda data: fl.Loader(data, 2, balance="label"),
        lambda data: fl.Loader(data, 2, sample_weights=[1] * 4),
        lambda data: fl.Loader(data, fl.Buckets(tokens=8)),
    ],
    ids=["filter", "split", "pack", "zip", "balance", "weights", "buckets"],
)
def test_what_would_see_only_the_first_epoch_is_refused(use):
    source = fl.from_arrays({"input_ids": np.ones((12, 3), int), "label": np.arange(12) % 2})
    data = fl.mix([source], length=4)
    with pytest.raises(fl.ArgumentError, match=r"part of a source.*mixed\[:\]"):
        use(data)
    use(data[:])


def test_a_selection_of_a_mix_has_the_same_samples_in_every_epoch():
    loader = fl.Loader(fl.mix([partial(numbers(100))[:10], SMALL]), 30)
    assert valid_numbers(loader) == valid_numbers(loader)


@pytest.mark.parametrize(
    "options",
    [{"balance": "label"}, {"repeats": 3}, {"sample_weights": [1] * 54 + [20] * 6}],
    ids=str,
)
def test_weights_balance_and_repeats_reach_every_sample(options):
    data = fl.from_arrays({"n": np.arange(60), "label": np.arange(60) // 54})
    loader = fl.Loader(data, 6, **options)
    assert len(collections.Counter(n for _ in range(30) for n in valid_numbers(loader))) == 60


def test_a_split_by_id_survives_shifted_rows_and_a_wider_glob(tmp_path):
    def validation(pattern):
        parts = fl.open(f"{tmp_path}/{pattern}").split({"train": 0.7, "val": 0.3}, group="id")
        return {sample["id"] for sample in parts["val"] if 0 <= sample["id"] < 200}

    write_shards(tmp_path / "a", "jsonl", [200], lambda n: {"id": n})
    before = validation("a/*.jsonl")
    write_shards(tmp_path / "a", "jsonl", [203], lambda n: {"id": n - 3})
    write_shards(tmp_path / "b", "jsonl", [50], lambda n: {"id": 200 + n})
    assert validation("*/*.jsonl") == before != set()


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, DataLoader])
def test_a_loader_that_gives_no_epoch_is_refused(kind):
    mixed = partial(numbers(100))
    with pytest.raises(fl.ArgumentError, match=r"unlike fl\.Loader, requires the same samples"):
        list(kind(mixed, 8))
    assert len(list(kind(mixed[:], 8))) == 5
    with pytest.raises(fl.ArgumentError, match="from_python requires the same samples"):
        fl.from_python(mixed)
