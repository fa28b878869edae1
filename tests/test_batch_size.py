"""`set_batch_size`, and the helper that chooses the size by goodput."""

import itertools
import json
import os
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.torch import AdaptiveBatchSize
from support import numbers, run, uneven, valid_numbers


def ranks_of(data, size, world_size, **options):
    return [
        fl.Loader(data, size, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


def take(loaders, sizes):
    """A step of each size, or fewer if the epoch ends."""
    passes = [iter(loader) for loader in loaders]
    found = []
    for size in sizes:
        for loader in loaders:
            loader.set_batch_size(size)
        step = [next(each, None) for each in passes]
        if step[0] is None:
            assert step == [None] * len(loaders)
            break
        assert all(1 <= len(batch.indices) <= size for batch in step)
        found += step
    return found


SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=8)


@given(SIZES, st.integers(1, 3), st.sampled_from([False, "full", "block"]), st.booleans())
def test_any_sizes_give_the_epochs_own_order(sizes, world_size, shuffle, pads):
    options = {"shuffle": shuffle, "last": "pad" if pads else "keep"}
    loaders = ranks_of(numbers(61), 5, world_size, **options)
    plain = ranks_of(numbers(61), 7, world_size, **options)
    for _ in range(2):
        found = take(loaders, itertools.cycle(sizes))
        for rank, other in enumerate(plain):
            assert valid_numbers(found[rank::world_size]) == valid_numbers(other)


@given(SIZES, SIZES, st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_state_resumes_after_any_sizes(before, after, ranks, new_ranks, in_order, has_all):
    data = uneven(300)
    options = {"shuffle": True, "in_order": in_order, "max_slip": 2}
    options["executor"] = "thread"
    loaders = ranks_of(data, 5, ranks, workers=4, **options)
    found = take(loaders, before)
    states = [loader.state_dict() for loader in loaders]
    resumed = ranks_of(data, 9, new_ranks, workers=4, **options)
    is_exact = in_order or has_all or ranks == 1
    for loader in resumed:
        if is_exact:
            loader.load_state_dict(states if has_all else states[-1])
        else:
            with pytest.warns(UserWarning, match="saved out of order"):
                loader.load_state_dict(states[-1])
    found = valid_numbers(found + take(resumed, itertools.cycle([4 * size for size in after])))
    assert sorted(found if is_exact else set(found)) == list(range(300))


def test_a_sample_that_was_overtaken_by_large_batches_is_not_lost_after_small_ones():
    def hold_first(sample):
        time.sleep(0.3 * (sample["n"] == 0))
        return sample

    options = {"in_order": False, "max_slip": 4, "workers": 4}
    loaders = ranks_of(numbers(500).map(hold_first), 20, 2, **options)
    found = take(loaders, [20, 20, 20])
    loaders[1].set_batch_size(1)
    resumed = fl.Loader(numbers(500), 50)
    with pytest.warns(UserWarning, match="saved out of order"):
        resumed.load_state_dict(loaders[1].state_dict())
    assert set(valid_numbers([*found, *resumed])) == set(range(500))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_samples_keep_their_random_values_and_the_length_follows(executor):
    data = numbers(40).map(lambda sample: sample | {"random_value": fl.rng().random()})
    loader = fl.Loader(data, 4, executor=executor, output="torch", device="cpu")
    found = take([loader], [4, 4, 16, 3, 20, 20])
    assert [len(batch["n"]) for batch in found] == [4, 4, 16, 3, 13]
    assert torch.cat([b["random_value"] for b in found]).tolist() == [
        data.sample(n)["random_value"] for n in range(40)
    ]
    assert (loader.batch_size, len(loader), loader.epoch, loader.stats()["samples"]) == (
        20,
        2,
        1,
        40,
    )


def test_a_step_that_no_longer_fits_ends_an_epoch_that_drops():
    loader = fl.Loader(numbers(20), 4, last="drop")
    assert valid_numbers(take([loader], [4, 4, 4, 10])) == list(range(12))
    assert (loader.epoch, len(list(loader))) == (1, 2)


def test_a_balanced_epoch_keeps_its_order_and_the_next_is_made_for_the_new_size():
    data = fl.from_arrays({"n": np.arange(48), "label": np.arange(48) % 4})
    loader, small, large = (fl.Loader(data, size, balance="label") for size in (4, 4, 12))
    assert valid_numbers(take([loader], [4, 12, 12, 12, 12])) == valid_numbers(small)
    large.set_epoch(1)
    assert valid_numbers(loader) == valid_numbers(large)


def test_a_refused_size_changes_nothing(tmp_path):
    loader = fl.Loader(numbers(2000), 4, memory=1000, last="drop")
    batches = iter(loader)
    next(batches)
    for size, why in {0: "at least 1", 1.5: "whole number", 500: "memory", 2001: "drop"}.items():
        with pytest.raises(fl.ArgumentError, match=why):
            loader.set_batch_size(size)
    assert next(batches)["n"].tolist() == [4, 5, 6, 7]
    with pytest.raises(fl.ArgumentError, match="record"):
        fl.Loader(numbers(8), 4, record=tmp_path / "order").set_batch_size(2)
    with pytest.raises(fl.ArgumentError, match="iterable"):
        fl.Loader(fl.from_python(iter([{"n": 1}])), 4).set_batch_size(2)


def points(noise, count=100_000):
    """For half the squared distance from 0, the noise scale is their variance over their mean's
    squared norm."""
    cloud = np.random.default_rng(0).normal(0.5, noise, (count, 16)).astype(np.float32)
    return fl.from_arrays({"x": cloud}), cloud.var(0).sum() / np.square(cloud.mean(0)).sum()


def fit(loader, steps, loss_scale=1.0, **options):
    centre = torch.zeros(16, requires_grad=True)
    optimizer = torch.optim.SGD([centre], 0.0)
    adaptive = AdaptiveBatchSize(loader, optimizer, **options)
    parts = options.get("accumulation", 1)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(steps):
        optimizer.zero_grad()
        for batch in itertools.islice(batches, parts):
            (loss_scale * (batch["x"] - centre).square().sum(1).mean() / 2 / parts).backward()
        adaptive.update(loss_scale)
    return adaptive


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("noise", "options"), [(2, {}), (8, {"loss_scale": 1024.0}), (5, {"accumulation": 4})]
)
def test_the_noise_scale_of_a_known_problem(noise, options, monkeypatch):
    quick = types.SimpleNamespace(perf_counter=itertools.count(0, 0.001).__next__)
    monkeypatch.setattr("feedline.torch._adaptive.time", quick)
    data, expected = points(noise)
    loader = fl.Loader(data, 64, shuffle=True, output="torch")
    found = fit(
        loader, 6000 // options.get("accumulation", 1), max_batch_size=64, **options
    ).noise_scale
    print(f"noise scale {found:.1f} against {expected:.1f}")
    assert found == pytest.approx(expected, rel=0.15)


@pytest.fixture
def steady_steps(monkeypatch):
    """The helper's clock goes on by a second a step, whatever the machine does."""
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr("feedline.torch._adaptive.time", clock)


def test_noisy_gradients_get_large_batches(steady_steps):
    adaptive = fit(
        fl.Loader(points(30)[0], 8, shuffle=True, output="torch"), 200, max_batch_size=256
    )
    assert adaptive.batch_size == 256
    noise = min(adaptive.noise_scale, 1e12) / 8
    assert adaptive.lr_factor == pytest.approx((noise + 1) / (noise / 32 + 1), rel=0.2)


def test_a_slow_loader_keeps_them_small():
    def slowly(sample):
        time.sleep(0.01)
        return sample

    loader = fl.Loader(points(30)[0].map(slowly), 8, shuffle=True, output="torch", workers=1)
    assert fit(loader, 40, max_batch_size=256, interval=10).batch_size == 8


def test_a_short_last_batch_is_not_scaled_and_a_dropped_helper_leaves_no_hook(steady_steps):
    loader = fl.Loader(points(30, 4003)[0], 8, shuffle=True, output="torch")
    centre = torch.zeros(16, requires_grad=True)
    factors = []
    adaptive = AdaptiveBatchSize(loader, optimizer := torch.optim.SGD([centre], 0.0), 64)
    for batch in loader:
        optimizer.zero_grad()
        (batch["x"] - centre).square().mean().backward()
        adaptive.step()
        factors.append(adaptive.lr_factor)
    assert factors[-2] > 2 > factors[-1] == 1
    adaptive = AdaptiveBatchSize(loader, optimizer, 64, accumulation=2)
    assert centre._backward_hooks
    del adaptive
    assert not centre._backward_hooks


@pytest.mark.parametrize(("kind", "power"), [(torch.optim.SGD, 1), (torch.optim.Adam, 0.5)])
def test_a_step_is_scaled_unseen_and_a_state_brings_the_size_back(kind, power, steady_steps):
    data = points(8)[0]
    first = fit(fl.Loader(data, 8, shuffle=True, output="torch"), 100, max_batch_size=64)
    weight = torch.zeros(1, requires_grad=True)
    loader = fl.Loader(data, 8)
    adaptive = AdaptiveBatchSize(loader, optimizer := kind([weight], 0.1), 64)
    adaptive.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (loader.batch_size, adaptive.noise_scale) == (first.batch_size, first.noise_scale)
    weight.sum().backward()
    adaptive.step()
    gain = (first.noise_scale / 8 + 1) / (first.noise_scale / loader.batch_size + 1)
    assert gain > 1.5
    assert weight.item() == pytest.approx(-0.1 * gain**power, rel=1e-4)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
def test_gradients_of_any_type_are_measured(dtype):
    weight = torch.zeros(4, dtype=dtype, requires_grad=True)
    adaptive = AdaptiveBatchSize(
        fl.Loader(numbers(99), 4), torch.optim.SGD([weight], 0.0), 4, interval=2
    )
    # Their squares are too large for float16. The signal is 4 * 512 * 256, the variance a quarter.
    for value in (512, 256):
        weight.grad = torch.full_like(weight, value)
        adaptive.update()
    assert adaptive.noise_scale == pytest.approx(1.0)


def test_misuse_is_named():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    data = numbers(99)
    for loader, options, why in [
        (torch.utils.data.DataLoader([1]), {}, "needs a feedline.Loader"),
        (fl.Loader(data, 32), {}, "below the loader's batch size"),
        (fl.Loader(data, 4, rank=0, world_size=2), {}, "torch.distributed has 1"),
        (fl.Loader(data, 4, memory=100), {}, "one batch takes 128 B"),
        (fl.Loader(data, 4), {"accumulation": 0}, "at least 1"),
    ]:
        with pytest.raises(fl.ArgumentError, match=why):
            AdaptiveBatchSize(loader, optimizer, 16, **options)
    adaptive = AdaptiveBatchSize(fl.Loader(data, 4), optimizer, 16)
    with pytest.raises(fl.ArgumentError, match="after backward"):
        adaptive.step()
    with pytest.raises(fl.StateError, match="not the state"):
        adaptive.load_state_dict({"epoch": 0})


@pytest.mark.heavy
def test_two_ranks_agree_on_every_size_and_see_each_sample_once(tmp_path):
    command = [sys.executable, Path(__file__).parent / "scripts/adaptive_ranks.py", tmp_path]
    run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(first.pop("seen") + second.pop("seen")) == list(range(60_000))
    assert first == second
    assert first["sizes"][0] == 8 < first["sizes"][-1]
    print(f"noise scale {first['noise_scale']:.1f} against {first['expected']:.1f}")
    assert first["noise_scale"] == pytest.approx(first["expected"], rel=0.15)
