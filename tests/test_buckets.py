"""Batches by length keep the loader's promises."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from support import frozen

any_lengths = st.lists(st.integers(0, 60), min_size=1, max_size=80)


def documents(lengths):
    return fl.from_arrays({"input_ids": [np.full(own, n) for n, own in enumerate(lengths)]})


def ranks(data, buckets, world, **options):
    options = {"shuffle": True, "collate": "pad", "world_size": world} | options
    return [fl.Loader(data, buckets, rank=rank, **options) for rank in range(world)]


def delivered(batches):
    return [index for batch in batches for index in batch.indices[batch.valid].tolist()]


@pytest.mark.filterwarnings("ignore:.*longer than the whole budget")
@given(any_lengths, st.integers(1, 200), st.integers(1, 6), st.integers(1, 3), st.booleans())
def test_each_sample_comes_once_in_equal_steps_within_the_budget(
    lengths, budget, count, world, shuffle
):
    buckets = fl.Buckets(tokens=budget, buckets=count, max_batch_size=9)
    loaders = ranks(documents(lengths), buckets, world, shuffle=shuffle)
    epochs = list(map(list, loaders))
    assert {*map(len, epochs), *map(len, loaders)} == {len(epochs[0])}
    assert sorted(delivered(itertools.chain(*epochs))) == list(range(len(lengths)))
    for batch in itertools.chain(*epochs):
        assert batch["input_ids"].size <= budget or len(batch.indices) == 1
        assert len(batch.indices) <= 9
        assert batch["attention_mask"].sum(1).tolist() == [lengths[own] for own in batch.indices]


@given(any_lengths, st.integers(1, 3), st.integers(1, 3), st.integers(0, 10))
def test_a_resume_is_exact_at_any_world_size(lengths, world, later_world, transforms):
    data = documents(lengths)
    buckets = fl.Buckets(tokens=100, buckets=4)
    whole = [list(map(frozen, own)) for own in ranks(data, buckets, world)]
    loaders = ranks(data, buckets, world)
    transforms = min(transforms, len(whole[0]) - 1)
    before = [batch for own in loaders for batch in itertools.islice(own, transforms)]
    state = json.dumps(loaders[-1].state_dict())
    later = ranks(data, buckets, later_world)
    for loader in later:
        loader.load_state_dict(json.loads(state))
    rest = list(map(list, later))
    assert len(set(map(len, rest))) == 1
    assert sorted(delivered(itertools.chain(before, *rest))) == list(range(len(lengths)))
    if world == later_world:
        assert [list(map(frozen, own)) for own in rest] == [own[transforms:] for own in whole]


def test_the_ranks_of_a_step_get_like_batches_and_epochs_differ():
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 6000).astype(int).clip(1, 500)
    loaders = ranks(documents(lengths), fl.Buckets(tokens=2000), 4)
    steps = list(zip(*loaders, strict=True))[:-1]
    tokens = np.array([[batch["input_ids"].size for batch in step] for step in steps])
    attention = tokens * [[batch["input_ids"].shape[1] for batch in step] for step in steps]
    assert tokens.mean() / tokens.max(1).mean() > 0.95
    assert attention.mean() / attention.max(1).mean() > 0.9
    again = {frozenset(batch.indices.tolist()) for loader in loaders for batch in loader}
    assert not again & {frozenset(batch.indices.tolist()) for step in steps for batch in step}
    assert frozen(loaders[2].batch_at(3, epoch=0)) == frozen(steps[3][2])


def test_16_buckets_pad_little_of_real_speech(speech):
    data = fl.open(speech).map(ops.DecodeAudio())
    pad = fl.Pad(sizes=["audio"])
    batches = list(loader := fl.Loader(data, fl.Buckets(seconds=100), shuffle=True, collate=pad))
    real = sum(b["audio_size"].sum() for b in batches)
    padded = sum(b["audio"].size for b in batches)
    print(f"{1 - real / padded:.1%} padding in {len(batches)} batches of {len(data)} recordings")
    assert 1 - real / padded < 0.15
    assert max(batch["audio"].size for batch in batches) <= 100 * 8000
    assert sorted(delivered(batches)) == list(range(len(data)))
    assert "16 buckets" in loader.explain()


def test_given_or_stored_lengths_need_no_transform_to_run():
    lengths = [5, 1, 5, 1, 9, 1]
    calls = []
    data = documents(lengths).map(lambda sample: calls.append(1) or sample)
    loader = fl.Loader(data, fl.Buckets(tokens=10, lengths=lengths), executor="thread")
    assert not calls
    expected = [[1, 3, 5], [0, 2], [4]]
    assert [batch.indices.tolist() for batch in loader] == expected
    table = fl.from_arrays({"duration": np.array(lengths) / 2})
    loader = fl.Loader(table, fl.Buckets(seconds=5, field="duration"))
    assert [batch.indices.tolist() for batch in loader] == expected


def test_seconds_are_those_of_the_audio_and_never_of_tokens_or_frames():
    fields = {"audio": [np.zeros(900, np.float32)] * 6, "sample_rate": [100] * 6}
    data = fl.from_arrays(fields | {"input_ids": [np.arange(n) for n in range(6)]})
    for own in (data, data.map(dict)):
        assert [len(batch.indices) for batch in fl.Loader(own, fl.Buckets(seconds=20))] == [2] * 3
    features = data.map(ops.LogMelSpectrogram(100, n_mels=20), dict)
    for own, by in [(features, None), (data, "input_ids")]:
        with pytest.raises(fl.ArgumentError, match="rate"):
            fl.Loader(own, fl.Buckets(seconds=20, field=by))


def test_rounding_up_counts_against_the_budget():
    loader = fl.Loader(
        documents([9, 10] * 10), fl.Buckets(tokens=64), collate=fl.Pad(multiple_of=8)
    )
    assert {batch["input_ids"].shape for batch in loader} == {(4, 16)}


def test_a_sample_above_the_budget_comes_whole_and_alone_with_a_warning():
    with pytest.warns(UserWarning, match="1 samples are longer than the whole budget"):
        batches = list(fl.Loader(documents([3, 50, 3]), fl.Buckets(tokens=10)))
    assert [batch["input_ids"].shape for batch in batches] == [(2, 3), (1, 50)]


def test_bad_samples_raise_or_are_counted():
    def check(sample):
        if len(sample["input_ids"]) == 7:
            raise ValueError("seven")
        return sample

    lengths = [2, 2, 7, 8, 8, 2]
    data = documents(lengths).map(check)
    with pytest.raises(fl.SampleError, match="seven"):
        fl.Loader(data, fl.Buckets(tokens=24))
    with pytest.raises(fl.Error, match=r"more than max_errors=0\. The first is.* 2"):
        fl.Loader(data, fl.Buckets(tokens=24), on_error="replace", max_errors=0)
    with pytest.warns(UserWarning, match="1 samples cannot be read"):
        batches = list(fl.Loader(data, fl.Buckets(tokens=24), on_error="replace"))
    assert sorted(delivered(batches)) == [0, 1, 3, 4, 5]
    with pytest.warns(UserWarning, match="1 samples cannot be read"):
        bad_first = list(fl.Loader(data[2:], fl.Buckets(tokens=24), on_error="replace"))
    assert sorted(delivered(bad_first)) == [1, 2, 3]
    buckets = fl.Buckets(tokens=24, buckets=2, lengths=lengths)
    _, long = fl.Loader(data, buckets, on_error="replace")
    assert (long["input_ids"].shape, long.valid.tolist()) == ((3, 8), [False, True, True])


def test_other_buckets_cannot_resume_within_an_epoch():
    data = documents(range(1, 40))
    loader, other = (fl.Loader(data, fl.Buckets(tokens=own), shuffle=True) for own in (80, 160))
    batches = iter(loader)
    next(batches)
    with pytest.raises(fl.StateError, match="other Buckets"):
        other.load_state_dict(loader.state_dict())
    list(batches)
    other.load_state_dict(loader.state_dict())
    assert (other.epoch, sorted(delivered(other))) == (1, list(range(39)))


@pytest.mark.parametrize(
    ("buckets", "options", "problem"),
    [
        ({}, {}, "one budget"),
        ({"tokens": 0}, {}, "at least 1"),
        ({"seconds": 5}, {}, "rate"),
        ({"tokens": 9, "field": "text"}, {}, "text"),
        ({"tokens": 9, "lengths": [1]}, {}, "one for each sample"),
        ({"tokens": 9}, {"in_order": False}, "in_order=False"),
        ({"tokens": 9}, {"sample_weights": [1, 2]}, "sample_weights"),
    ],
)
def test_what_cannot_work_is_refused(buckets, options, problem):
    with pytest.raises(fl.ArgumentError, match=problem):
        fl.Loader(documents([1, 2]), fl.Buckets(**buckets), **options)
