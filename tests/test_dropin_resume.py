"""The drop-in DataLoader's saved position."""

import io
import itertools
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader
from torch_support import Numbers, RandomItems, Sharded, last_parts, plain


class Global(data.Sampler):
    def __iter__(self):
        order = np.random.permutation(23).tolist()
        random.shuffle(order)
        return iter([order[:2], order[2:11], order[11:12], order[12:20], order[20:]])

    def __len__(self):
        return 5


class Owning(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        yield from self.rng.permutation(23).tolist()

    def __len__(self):
        return 23


class Counting(Owning):
    """Its order follows from a count that only its own state has."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(23).tolist())

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


SAMPLERS = {
    "shuffle": lambda: {"batch_size": 5, "shuffle": True},
    "generator": lambda: {
        "batch_size": 5,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "distributed": lambda: {"batch_size": 5, "sampler": data.DistributedSampler(range(23), 1, 0)},
    "global": lambda: {"batch_sampler": Global()},
    "owning": lambda: {"batch_size": 5, "sampler": Owning()},
    "stateful": lambda: {"batch_size": 5, "sampler": Counting()},
}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def train(loader, first_epoch=0):
    for epoch in range(first_epoch, 3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from map(plain, loader)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return json.loads(json.dumps(torch.load(io.BytesIO(file.getvalue()), weights_only=True)))


@pytest.mark.heavy
@given(
    sampler=st.sampled_from(sorted(SAMPLERS)),
    stop=st.integers(0, 14),
    workers=st.sampled_from([(0, 0), (2, 2), (1, 3)]),
    persistent=st.booleans(),
    restores_generators=st.booleans(),
)
def test_a_resumed_run_goes_on_as_the_whole_one(
    sampler, stop, workers, persistent, restores_generators
):
    def make(workers):
        options = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
        return DataLoader(RandomItems(), **SAMPLERS[sampler](), **options)

    seed(0)
    whole = list(train(make(workers[0])))
    seed(0)
    loader = make(workers[0])
    assert list(itertools.islice(running := train(loader), stop)) == whole[:stop]
    state = through_a_file(loader.state_dict())
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
    assert list(running) == whole[stop:]

    seed(99)
    loader = make(workers[1])
    loader.load_state_dict(state)
    assert through_a_file(loader.state_dict()) == state
    # Later epochs use the global generators, which are the script's to restore.
    exact = 15 if restores_generators or sampler == "generator" else -(-stop // 5) * 5
    if restores_generators:
        torch.set_rng_state(generators[0])
        random.setstate(generators[1])
        np.random.set_state(generators[2])
    rest = list(train(loader, stop // 5))
    assert len(rest) == 15 - stop
    assert rest[: exact - stop] == whole[stop:exact]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_reads_nothing_that_was_consumed_and_can_be_saved_again(workers):
    class Once(Numbers):
        def __getitem__(self, index):
            assert index not in seen
            return super().__getitem__(index)

    seen = []
    state = None
    for _ in range(3):
        loader = DataLoader(Once(), 4, True, num_workers=workers)
        if state:
            loader.load_state_dict(state)
            iter(loader)  # As Lightning does.
        batches = iter(loader)
        seen += last_parts([next(batches), next(batches)])
        state = loader.state_dict()
    assert sorted(seen) == list(range(23))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("stop", [1, 6, 8])
def test_an_iterable_resumes_by_reading_up_to_its_place(workers, stop):
    seed(0)
    loader = DataLoader(Sharded(), 4, num_workers=workers)
    batches = map(plain, loader)
    list(itertools.islice(batches, stop))
    state = through_a_file(loader.state_dict())
    rest = list(batches)
    seed(1)
    loader = DataLoader(Sharded(), 4, num_workers=workers)
    loader.load_state_dict(state)
    resumed = list(map(plain, loader))
    # Without workers, it uses the training loop's generators.
    assert [batch[1][0] for batch in resumed] == [batch[1][0] for batch in rest] != []
    assert resumed == rest or not workers


@pytest.mark.parametrize("stop", [3, 11, 19])
def test_out_of_order_a_resume_has_the_overtaken_batches(stop):
    def make():
        return DataLoader(RandomItems(80, delay=0.01), 4, True, num_workers=3, in_order=False)

    seen = last_parts(itertools.islice(loader := make(), stop))
    state = loader.state_dict()
    loader = make()
    loader.load_state_dict([{"version": 1, "rank1": ["{}"]}, state])
    assert sorted(seen + last_parts(loader)) == list(range(80))


def test_another_ranks_state_from_out_of_order_goes_back_and_warns():
    loader = DataLoader(Numbers(100), 2, num_workers=1, in_order=False)
    list(itertools.islice(loader, 40))
    with pytest.warns(UserWarning, match="up to 32 batches come again"):
        loader.load_state_dict({"version": 1, "rank1": loader.state_dict()["rank0"]})
    assert sorted(last_parts(loader)) == list(range(16, 100))


def saved_in_the_middle(loader):
    list(itertools.islice(loader, 2))
    return loader.state_dict()


def test_another_epoch_discards_the_position_and_warns():
    loader = DataLoader(Numbers(), 4, sampler=data.DistributedSampler(range(23), 1, 0))
    loader.load_state_dict(saved_in_the_middle(loader))
    loader.sampler.set_epoch(1)
    with pytest.warns(UserWarning, match=r"set_epoch\(1\) discards the loaded state"):
        assert last_parts(loader) == list(loader.sampler)


@pytest.mark.parametrize("epoch", [None, 3, 4])
def test_after_an_epochs_last_step_nothing_is_left_of_it(epoch):
    def make():
        return DataLoader(Numbers(), 4, sampler=data.DistributedSampler(range(23), 1, 0))

    (loader := make()).sampler.set_epoch(3)
    list(itertools.islice(loader, 6))
    (resumed := make()).load_state_dict(state := loader.state_dict())
    loader.sampler.set_epoch(4)
    if epoch is not None:
        resumed.sampler.set_epoch(epoch)
    assert last_parts(resumed) == ([] if epoch == 3 else list(loader.sampler))
    assert state["epoch"] == 1


def test_a_peek_does_not_become_the_position():
    batches = iter(loader := DataLoader(Numbers(), 4))
    next(batches)
    next(batches)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert last_parts(loader) == list(range(8, 23))


def test_an_iterable_that_begins_differently_when_it_is_read_again_is_warned_of():
    loader = DataLoader(Sharded(), 4, num_workers=1)
    loader.load_state_dict(saved_in_the_middle(loader))
    loader.dataset.width = 3
    with pytest.warns(UserWarning, match="read again for worker 0, but began differently"):
        list(loader)


def test_a_sampler_that_cannot_give_its_order_again_is_warned_of():
    loader = DataLoader(Numbers(), 4, sampler=range(23))
    loader.load_state_dict(saved_in_the_middle(DataLoader(Numbers(), 4, sampler=range(22, -1, -1))))
    with pytest.warns(UserWarning, match="does not give the order that it gave"):
        list(loader)


def test_a_state_that_does_not_fit_is_refused_unless_its_epoch_had_ended():
    state = saved_in_the_middle(loader := DataLoader(Numbers(), 4))
    other = DataLoader(Numbers(), 5)
    other.load_state_dict(state)
    with pytest.raises(fl.StateError, match="with batches=6, but this loader has batches=5"):
        iter(other)
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert last_parts(other) == list(range(23))
    for bad in ({}, None, {"version": 1}, {"version": 1, "rank0": ['{"settled": -1}']}):
        with pytest.raises(fl.StateError, match="not a Feedline DataLoader's state"):
            other.load_state_dict(bad)
    with pytest.raises(fl.StateError, match="newer Feedline"):
        other.load_state_dict(state | {"version": 2})


VERSION_1 = (
    '{"epoch": 2, "finished": false, "base_seed": 77, "reuse": 0, "settled": 2, "early": [3], '
    '"overtaking": 0, "taken": [], "turn": 0, "sampler_epoch": null, "opening": {"noted": true}, '
    '"starting": {"noted": true}, "shape": {"samples": 23, "batches": 6, "batch_size": 4, '
    '"world_size": 1}, "checks": []}'
)


def test_version_1_of_the_state_is_pinned():
    loader = DataLoader(RandomItems(), 4)
    loader.load_state_dict(state := {"version": 1, "epoch": 2, "rank0": (VERSION_1,)})
    assert loader.state_dict() == state
    batches = list(loader)
    assert last_parts(batches) == [8, 9, 10, 11, *range(16, 23)]
    assert batches[0][1][0].item() == 0.5491718208794454
