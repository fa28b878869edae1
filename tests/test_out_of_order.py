"""Slow samples on real threads: overtaking, early starts, resuming, and the next epoch."""

import collections
import itertools
import json
import random
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from support import Items, numbers, on_threads, uneven, valid_numbers, wait_until

runs = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 5),
        "world_size": st.integers(1, 3),
        "workers": st.integers(0, 6),
        "max_slip": st.integers(0, 4),
        "last": st.sampled_from(["keep", "pad"]),
    }
)


def ranks(data, run, **options):
    options |= {"shuffle": True, "in_order": False, **run}
    return [on_threads(data, rank=rank, **options) for rank in range(run["world_size"])]


def despite_errors(loader):
    """The batches of a pass, trying each step again until it works."""
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except StopIteration:
            return
        except fl.SampleError:
            pass


@pytest.mark.parametrize("max_slip", [1, 3, 50])
def test_others_overtake_a_slow_sample_as_far_as_allowed(max_slip):
    go = threading.Event()
    calls = collections.Counter()
    items = Items(40, lambda n: calls.update([n]) or n != 5 or go.wait())
    options = {"max_slip": max_slip, "workers": 2, "prefetch_next_epoch": False}
    loader = on_threads(fl.from_python(items), 4, in_order=False, **options)
    batches = iter(loader)
    deadline = min(1 + max_slip, 9)
    before = [next(batches) for _ in range(deadline)]
    wait_until(lambda: len(calls) == 40)
    assert 5 not in valid_numbers(before)
    assert loader.stats()["ready_batches"] == 0
    go.set()
    after = list(batches)
    assert 5 in after[0]["n"]
    assert sorted(valid_numbers(before + after)) == sorted(calls.elements()) == list(range(40))
    assert loader.stats()["slow"]["largest_slip"] == deadline - 1


@given(st.integers(1, 60), runs, st.integers(0, 999))
def test_every_sample_comes_once_and_unchanged_within_its_slip(count, run, seed):
    data = uneven(count, seed, failing=0.05)
    stride = run["batch_size"] * run["world_size"]
    loaders = ranks(data, run, seed=seed)
    for epoch in range(2):
        whole = on_threads(uneven(count), count, shuffle=True, seed=seed).batch_at(0, epoch)
        places = {n: place for place, n in enumerate(whole["n"].tolist())}
        seen = []
        for loader in loaders:
            batches = list(despite_errors(loader))
            assert len(batches) == len(loaders[0])
            for step, batch in enumerate(batches):
                for n, random_value in zip(
                    batch["n"][batch.valid], batch["random_value"][batch.valid], strict=True
                ):
                    assert abs(step - places[n] // stride) <= run["max_slip"]
                    assert random_value == whole["random_value"][places[n]]
            seen += valid_numbers(batches)
        assert sorted(seen) == list(range(count))


@given(st.integers(1, 60), st.lists(st.tuples(runs, st.integers(1, 4), st.booleans()), min_size=1))
def test_resuming_is_exact_at_any_world_size(count, legs):
    data = uneven(count, count, failing=0.03)
    states = None
    seen = []
    for run, steps, in_order in itertools.cycle(legs):
        loaders = ranks(data, run | {"in_order": in_order})
        for loader in loaders:
            if states:
                loader.load_state_dict(json.loads(states))
            seen += valid_numbers(itertools.islice(despite_errors(loader), steps))
        if loaders[0].epoch == 1:
            break
        saved = [loader.state_dict() for loader in reversed(loaders)]
        assert not in_order or all(state == saved[0] for state in saved)
        states = json.dumps(saved[0] if in_order or len(saved) == 1 else saved)
    assert sorted(seen) == list(range(count))


def test_one_state_of_several_rewinds_and_warns():
    run = {"batch_size": 2, "world_size": 3, "max_slip": 2, "workers": 4}
    first = ranks(uneven(90), run)
    seen = []
    for loader in first:
        seen += valid_numbers(itertools.islice(loader, 5))
    for loader, saver in zip(ranks(uneven(90), run), first, strict=True):
        with pytest.warns(UserWarning, match="1 of 3 ranks.*repeats 12 samples"):
            loader.load_state_dict(saver.state_dict())
        batches = list(loader)
        assert len(batches) == 15 - 3
        seen += valid_numbers(batches)
    assert (set(seen), len(seen)) == (set(range(90)), 90 + 12)
    first[0].set_epoch(1)
    with pytest.raises(fl.StateError, match="save every rank at one step"):
        first[1].load_state_dict([loader.state_dict() for loader in first])


@pytest.mark.parametrize("in_order", [True, False])
def test_bad_samples_are_replaced_in_either_order(in_order):
    items = Items(50, lambda n: time.sleep(random.random() / 1000) or 1 / (n % 7))
    loader = fl.Loader(fl.from_python(items), 4, in_order=in_order, on_error="replace", workers=4)
    assert sorted(valid_numbers(loader)) == [n for n in range(50) if n % 7]
    assert loader.stats()["errors"] == 8


def test_native_pipelines_give_the_same_samples_out_of_order(photos):
    data = fl.open(photos).map(fl.recipes.imagenet_train(32))
    for batch in fl.Loader(data, 5, shuffle=True, in_order=False, workers=4):
        for index, image in zip(batch.indices, batch["image"], strict=True):
            np.testing.assert_array_equal(image, data.sample(index)["image"])


@pytest.mark.parametrize("known_by", ["size", "an earlier epoch"])
def test_a_slow_sample_starts_before_its_turn(known_by):
    calls = []
    costs = [0.3 if n == 150 else 0.001 for n in range(200)]
    items = Items(200, lambda n: calls.append(n) or time.sleep(costs[n]))
    data = fl.from_python(items, sizes=costs if known_by == "size" else None)
    options = {"workers": 4, "memory": 3 * 4 * 8, "prefetch_next_epoch": False}
    loader = on_threads(data, 4, **options)
    for _ in range(1 if known_by == "size" else 2):
        calls.clear()
        assert valid_numbers(loader) == list(range(200))
    # The buffer holds twelve samples, so in its turn it could not start before the 138th.
    assert calls.index(150) < 130
    assert loader.stats()["slow"]["started_early"] > 0


def test_the_next_epoch_is_prefetched_and_no_further():
    calls = []
    loader = on_threads(
        fl.from_python(Items(8, calls.append)), 4, shuffle=True, prefetch_next_epoch=True
    )
    list(loader)
    wait_until(lambda: loader.stats()["ready_batches"] == 2)
    assert len(calls) == 16
    loader.set_epoch(1)
    expected = on_threads(numbers(8), 8, shuffle=True)
    assert valid_numbers(loader) == expected.batch_at(0, 1)["n"].tolist()
    wait_until(lambda: loader.stats()["ready_batches"] == 2)
    assert len(calls) == 24
    loader.set_epoch(7)
    assert valid_numbers(loader) == expected.batch_at(0, 7)["n"].tolist()


def test_without_that_a_dataset_may_change_between_epochs():
    values = [{"n": 0}] * 4
    loader = fl.Loader(fl.from_python(values), 2, prefetch_next_epoch=False)
    for epoch in range(3):
        values[:] = [{"n": epoch}] * 4
        assert valid_numbers(loader) == [epoch] * 4


def test_an_error_in_the_next_epoch_waits_for_its_turn():
    calls = []
    loader = on_threads(
        fl.from_python(Items(4, lambda n: calls.append(n) or 1 / (len(calls) != 5))),
        2,
        workers=1,
        prefetch_next_epoch=True,
    )
    batches = iter(loader)
    wait_until(lambda: len(calls) >= 5)
    assert valid_numbers(batches) == [0, 1, 2, 3]
    with pytest.raises(fl.SampleError):
        next(iter(loader))
    assert (loader.epoch, valid_numbers(loader)) == (1, [0, 1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"in_order": "no"},
        {"max_slip": -1},
        {"timeout": 0},
        {"timeout": "soon"},
        {"timeout": float("nan")},
        {"timeout": 1, "workers": 0},
        {"record": 3},
        {"record": "a", "replay": "b"},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(fl.ArgumentError, match=next(iter(options))):
        fl.Loader(numbers(4), 2, **options)
