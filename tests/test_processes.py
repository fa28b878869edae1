"""A Loader with executor="process"."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from support import Items, examples, frozen, numbers, on_threads, uneven, valid_numbers, wait_until
from torch_support import LARGE, Killer, RandomItems


def load(dataset, batch_size=4, **options):
    return fl.Loader(dataset, batch_size, **{"executor": "process", "workers": 2} | options)


def varied(sample):
    n = sample["n"]
    random_value = fl.rng().random()
    return {
        "n": n,
        "large": np.full(LARGE, random_value, np.float32),
        "ragged": np.full(LARGE + n % 3, n),
        "small": [random_value, None],
        "text": str(n),
        "bytes": bytes(n) * 3000,
    }


@examples(25)
@given(
    count=st.integers(1, 60),
    batch_size=st.integers(1, 9),
    workers=st.integers(1, 3),
    last=st.sampled_from(["keep", "pad"]),
    memory=st.sampled_from(["auto", "4MB"]),
)
def test_batches_are_those_of_threads(count, batch_size, workers, last, memory):
    dataset = numbers(count).map(varied)
    options = {"shuffle": True, "last": last, "memory": memory}
    threads = on_threads(dataset, batch_size, **options)
    with load(dataset, batch_size, workers=workers, **options) as processes:
        for _ in range(2):
            assert list(map(frozen, processes)) == list(map(frozen, threads))


def test_native_ops_run_around_a_callable_in_the_worker(photos):
    dataset = fl.open(photos).map(ops.DecodeImage(), lambda sample: sample | {"pid": os.getpid()})
    dataset = dataset.map(ops.RandomResizedCrop(64), ops.Normalize(0.5, 0.2, dtype="float16"))
    loader = load(dataset)
    for ours, theirs in zip(loader, on_threads(dataset, 4), strict=True):
        np.testing.assert_array_equal(ours["image"], theirs["image"])
        assert set(ours["pid"].tolist()) <= set(loader.stats()["processes"]["pids"])
    assert "in the worker processes" in loader.explain()
    assert sum(loader.stats()["events"].values()) >= 24
    assert all(stage["seconds"] > 0 for stage in loader.stats()["stages"])
    assert load(fl.open(photos).map(ops.DecodeImage())).stats()["processes"] is None


@pytest.fixture
def spawning():
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def test_global_generators_are_seeded_for_each_sample():
    dataset = fl.from_python(RandomItems(30, delay=0.002))
    first, second = (list(map(frozen, loader)) for loader in [load(dataset, workers=1)] * 2)
    assert list(map(frozen, loader := load(dataset, workers=3))) == first != second
    assert frozen(loader.batch_at(5, epoch=1)) == second[5]


@pytest.mark.heavy
def test_spawn_gives_the_same_and_names_what_it_cannot_pickle(spawning):
    dataset = fl.from_python(RandomItems(30)).select(range(20)).rename({"3": "n"}).map(varied)
    assert list(map(frozen, load(dataset, workers=1))) == list(map(frozen, fl.Loader(dataset, 4)))
    with pytest.raises(fl.ArgumentError, match=r"the transform <lambda> .* cannot be pickled"):
        iter(load(dataset.map(lambda sample: sample)))


@pytest.mark.parametrize("seed", range(4))
def test_out_of_order_every_sample_comes_once_across_a_resume(seed):
    dataset = uneven(150, seed).map(lambda sample: sample | {"x": np.full(LARGE, sample["n"])})
    loader = load(dataset, shuffle=True, in_order=False, max_slip=3, workers=3)
    batches = list(itertools.islice(loader, 11))
    resumed = load(dataset, 5, shuffle=True, in_order=False)
    resumed.load_state_dict(loader.state_dict())
    batches += resumed
    assert sorted(valid_numbers(batches)) == list(range(150))
    assert all((batch["x"] == batch["n"][:, None]).all() for batch in batches)


def fail_at_seven(n):
    if n == 7:
        raise KeyError("seven")


def test_errors_name_the_sample_and_are_replaced_as_on_threads():
    dataset = fl.from_python(Items(300, fail_at_seven))
    with pytest.raises(fl.SampleError, match="item 7 of Items") as caught:
        list(load(dataset))
    assert type(caught.value.__cause__) is KeyError
    assert "in fail_at_seven" in "".join(traceback.format_exception(caught.value))
    options = {"on_error": "replace", "shuffle": True}
    assert list(map(frozen, load(dataset, 50, **options))) == list(
        map(frozen, on_threads(dataset, 50, **options))
    )


def test_a_value_that_cannot_be_pickled_is_named():
    dataset = numbers(8).map(lambda sample: {"guard": threading.Lock()})
    with pytest.raises(fl.SampleError, match='the field "guard": a value must be picklable'):
        list(load(dataset, on_error="replace"))


@pytest.mark.parametrize("in_order", [True, False])
def test_killed_workers_change_no_sample(tmp_path, in_order):
    def rows(dataset, kill):
        loader = load(fl.from_python(dataset), in_order=in_order)
        found = []
        for step, batch in enumerate(loader):
            found += zip(batch["3"].tolist(), map(bytes, batch["0"]), strict=True)
            if kill and step == 20:
                os.kill(loader.stats()["processes"]["pids"][0], signal.SIGKILL)
        assert loader.stats()["processes"]["deaths"] >= 3 * kill
        return found if in_order else sorted(found)

    options = {"count": 200, "width": LARGE, "delay": 0.001}
    assert rows(Killer([3, 50, 51], tmp_path, **options), True) == rows(
        RandomItems(**options), False
    )


def test_a_sample_that_keeps_killing_workers_is_a_bad_sample():
    dataset = fl.from_python(Killer([333], count=400))
    with pytest.raises(fl.SampleError, match=r"Killer.__getitem__ failed on item 333 .* killed 3"):
        list(load(dataset, 40))
    batches = list(load(dataset, 40, on_error="replace", prefetch_next_epoch=False))
    assert [n for b in batches for n in b["3"][b.valid]] == [n for n in range(400) if n != 333]


def test_a_sample_that_times_out_has_its_worker_killed():
    dataset = fl.from_python(Items(400, lambda n: time.sleep(1000 * (n == 333))))
    loader = load(dataset, 40, timeout=1.5, on_error="replace", prefetch_next_epoch=False)
    assert valid_numbers(loader) == [n for n in range(400) if n != 333]
    stats = loader.stats()
    assert (stats["slow"]["timeouts"], stats["slow"]["stuck_threads"]) == (1, 0)
    assert "still running after timeout=1.5" in stats["recent_errors"][0]


@pytest.mark.parametrize("prefetch", [True, False])
def test_without_prefetching_each_pass_has_fresh_copies(prefetch):
    state = {"scale": 1}
    loader = load(numbers(8).map(lambda _: state), prefetch_next_epoch=prefetch)
    list(loader)
    state["scale"] = 2
    assert {n for batch in loader for n in batch["scale"]} == {1 if prefetch else 2}


def test_batches_outlive_their_loader_and_nothing_else_does():
    gc.collect()
    before = psutil.Process().num_fds()
    loader = load(numbers(40).map(varied), output="torch")
    batches = list(loader)
    pids = loader.stats()["processes"]["pids"]
    expected = [batch["large"].clone() for batch in batches]
    del loader
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    assert all(map(torch.equal, expected, [batch["large"] for batch in batches]))
    del batches
    wait_until(lambda: psutil.Process().num_fds() <= before)
