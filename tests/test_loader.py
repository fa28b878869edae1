"""Epochs, state, ranks, batches and statistics."""

import copy
import itertools
import json
import operator
import pickle
import shutil
import threading

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import feedline as fl
from feedline import ops
from support import encode, frozen, noise, numbers, on_threads, photograph, run, script


def order(batches):
    return [int(n) for batch in batches for n in batch["n"]]


def shuffled(count=20, batch_size=4, **options):
    return fl.Loader(numbers(count), batch_size, shuffle=True, **options)


def test_position_p_goes_to_rank_p_mod_world_size():
    loader = fl.Loader(numbers(7), 2, rank=1, world_size=3, last="pad", valid_field="real")
    assert [(batch["n"].tolist(), batch["real"].tolist()) for batch in loader] == [
        ([1, 4], [True, True]),
        ([0, 3], [False, False]),
    ]


def test_each_pass_is_the_next_epoch():
    loader = shuffled()
    first = order(loader)
    second = order(loader)
    assert loader.epoch == 2
    assert len({tuple(first), tuple(second), tuple(order(shuffled(seed=1)))}) == 3
    loader.set_epoch(0)
    assert order(loader) == first


def test_an_epoch_ends_with_its_last_batch():
    loader = shuffled()
    batches = iter(loader)
    epochs = [(next(batches), loader.epoch, operator.length_hint(batches))[1:] for _ in range(5)]
    assert epochs == [(0, 4), (0, 3), (0, 2), (0, 1), (1, 0)]
    assert next(batches, None) is None


def test_a_peek_restarts_the_epoch_and_ends_the_earlier_pass():
    loader = shuffled()
    earlier = iter(loader)
    next(earlier)
    later = iter(loader)
    with pytest.warns(UserWarning, match="ends 4 batches early"):
        assert list(earlier) == []
    assert order(later) == order(shuffled())


def test_a_peek_after_resuming_goes_back_to_the_resumed_position():
    first = shuffled()
    second = shuffled()
    consumed = order(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    next(iter(second))
    assert consumed + order(second) == order(shuffled())
    assert len(order(second)) == 20


def test_discarding_a_loaded_state_warns():
    first = shuffled()
    second = shuffled()
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match=r"start the loop at loader\.epoch"):
        second.set_epoch(0)


def test_a_resumed_tail_shorter_than_a_step_is_dropped_with_its_epoch():
    first = shuffled()
    second = shuffled(batch_size=8, last="drop")
    list(itertools.islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert (list(second), second.epoch, len(list(second))) == ([], 1, 2)


def test_batch_at_leaves_a_pass_alone():
    loader = shuffled()
    seen = []
    for step, batch in enumerate(loader):
        assert frozen(loader.batch_at(step - 5, epoch=0)) == frozen(batch)
        seen.append(batch)
    assert order(seen) == order(shuffled())
    with pytest.raises(IndexError):
        loader.batch_at(5)


def test_state_goes_through_a_torch_checkpoint(tmp_path):
    first = shuffled(seed=2**64 - 1)
    second = shuffled(seed=2**64 - 1)
    next(iter(first))
    torch.save({"loader": first.state_dict()}, tmp_path / "checkpoint")
    second.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True)["loader"])
    assert len(list(second)) == 4
    assert len(json.dumps(first.state_dict())) < 400


def test_moved_data_resumes_and_changed_data_is_refused(photos, tmp_path):
    state = fl.Loader(fl.open(photos), 4).state_dict()
    root = shutil.copytree(photos, tmp_path / "moved")
    fl.Loader(fl.open(root).map(ops.DecodeImage()), 5).load_state_dict(state)
    for change, difference in [
        (lambda: (root / "cat/00.jpg").write_bytes(b"x"), "sizes differ"),
        (lambda: (root / "cat/00.jpg").rename(root / "cat/zz.jpg"), "keys differ"),
        (lambda: (root / "cat/zz.jpg").unlink(), "had 24 samples, and the dataset has 23"),
    ]:
        change()
        with pytest.raises(fl.StateError, match=difference):
            fl.Loader(fl.open(root), 4).load_state_dict(state)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    loader = shuffled()
    state = loader.state_dict()
    reversed_data = fl.Loader(numbers(20)[::-1], 4, shuffle=True)
    for bad, message in [
        (reversed_data.state_dict(), "selection differs"),
        (shuffled(seed=5).state_dict(), "pass seed=5"),
        (fl.Loader(numbers(20), 4).state_dict(), "shuffle"),
        ({**state, "version": 2}, "newer Feedline"),
        ({**state, "position": 20}, "past the epoch's end"),
        ({**state, "position": -1}, "not a Feedline loader's state"),
        ([state, {**state, "position": 4}], "ranks 0 and 1 differ"),
        ({"model": object()}, "not a Feedline loader's state"),
        ({}, "missing field"),
        ([], "empty"),
        (None, "not a Feedline loader's state"),
    ]:
        with pytest.raises(fl.StateError, match=message):
            loader.load_state_dict(bad)
    assert loader.state_dict() == state


def test_ranks_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(fl.ArgumentError, match="set WORLD_SIZE"):
        shuffled()
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert order(fl.Loader(numbers(6), 9)) == [2, 5]
    assert order(fl.Loader(numbers(6), 9, world_size=1)) == list(range(6))
    monkeypatch.setenv("RANK", "two")
    with pytest.raises(fl.ArgumentError, match="RANK must be a whole number"):
        shuffled()


def test_torch_distributed_comes_before_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    too_early = shuffled()
    torch.distributed.init_process_group("fake", rank=5, world_size=8)
    try:
        assert (shuffled().rank, shuffled().world_size) == (5, 8)
        assert len(order(shuffled(world_size=1))) == 20
        with pytest.raises(fl.ArgumentError, match="create it after init_process_group"):
            iter(too_early)
    finally:
        torch.distributed.destroy_process_group()


def test_a_machines_ranks_share_its_cores_and_memory(monkeypatch):
    alone = shuffled().stats()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    shared = shuffled().stats()
    assert shared["workers"] == max(alone["workers"] // 2, 1)
    assert shared["memory"]["budget"] == alone["memory"]["budget"] // 2


@pytest.mark.parametrize(("memory", "budget"), [("2GB", 2 * 10**9), ("1 MiB", 2**20), (1e6, 10**6)])
def test_memory_sizes(memory, budget):
    assert shuffled(memory=memory).stats()["memory"]["budget"] == budget


def test_a_batch_of_unforeseen_size_may_pass_the_budget_but_says_so():
    data = numbers(8).map(lambda sample: {"x": np.zeros(1000, np.uint8)})
    with pytest.warns(UserWarning, match="over the budget") as warned:
        assert len(list(fl.Loader(data, 2, memory=100))) == 4
    assert len(warned) == 1


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("transforms", [[], [dict]])
def test_buffers_are_yielded_without_a_copy_and_reused(output, transforms):
    data = fl.from_arrays({"x": noise(1000, 2048)}).map(transforms)
    # Each worker that "auto" adds on a busy machine would deepen the window.
    loader = fl.Loader(data, 2, output=output, workers=2)
    addresses = set()
    for batch in loader:
        addresses.add(np.asarray(batch["x"]).ctypes.data)
        assert output == "torch" or not batch["x"].flags.owndata
        batch["x"][:] = 0
    memory = loader.stats()["memory"]
    # After a callable, the batches that are opened before the first is finished have no buffer.
    unpooled = 100 * len(transforms)
    # A callable's uneven times also make the window grow, shrink and grow again on a busy machine.
    assert len(addresses) - unpooled <= memory["buffers_allocated"] < (200 if transforms else 120)
    assert memory["buffers_reused"] > 450 - 2 * unpooled


def test_a_batch_is_a_dict_and_a_pytree():
    data = fl.from_arrays({"x": np.ones((3, 2), np.float32), "y": [0, 1, 2]})
    (batch,) = fl.Loader(data, 3, output="torch")
    assert (lambda x, y: (x.dtype, y.dtype))(**batch) == (torch.float32, torch.int64)
    assert (batch.indices.dtype, batch.valid.dtype) == (torch.int64, torch.bool)
    doubled = pytree.tree_map(lambda tensor: 2 * tensor, batch)
    assert (type(doubled), doubled["y"].tolist()) == (fl.Batch, [0, 2, 4])
    for duplicate in (batch.copy(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert (list(duplicate), duplicate.indices.tolist()) == (["x", "y"], [0, 1, 2])


def test_a_batch_goes_through_jax_jit():
    source = """
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax
        total = jax.jit(lambda batch: print("traced") or batch["n"].sum())
        print([int(total(batch)) for batch in fl.Loader(fl.from_arrays({"n": range(4)}), 2)])
    """
    assert run(script(source)).stdout == "traced\n[1, 5]\n"


def test_stats_time_every_stage(photos):
    data = fl.open(photos).map(fl.recipes.imagenet_train(32))
    loader = fl.Loader(data, 5, last="pad", prefetch_next_epoch=False)
    assert loader.stats()["batches"] == 0
    list(loader)
    stats = json.loads(json.dumps(loader.stats(), allow_nan=False))
    assert (stats["batches"], stats["samples"], stats["stand_ins"]) == (5, 24, 1)
    seconds = {stage["name"]: stage["seconds"] for stage in stats["stages"]}
    transforms = ["DecodeImage", "RandomResizedCrop", "RandomHorizontalFlip", "Normalize"]
    assert list(seconds) == ["read", *transforms, "collate"]
    assert [name for name, time in seconds.items() if time == 0] == ["RandomHorizontalFlip"]
    assert sum(stats["events"].values()) == 25
    assert stats["events"]["images_decoded_in_part"] > 0
    assert 0 < stats["first_batch_seconds"] <= stats["seconds"]


def test_a_batchs_events_are_counted_before_it_is_yielded():
    data = fl.from_arrays({"image": [encode(photograph(64, 64))] * 8}).map(ops.DecodeImage())
    # Workers that outnumber the cores are often interrupted between two steps.
    with fl.Loader(data.map(ops.CenterCrop(9)), 8, workers=8, prefetch_next_epoch=False) as loader:
        for epoch in range(1, 1000):
            (_,) = loader
            assert sum(loader.stats()["events"].values()) == 8 * epoch


def test_explain_says_what_runs_where(photos):
    def relabel(sample):
        return sample

    loader = fl.Loader(fl.open(photos).map(fl.recipes.imagenet_train(32), relabel), 5, last="drop")
    assert "not known until" in loader.explain()
    list(loader)
    for part in (
        "native, fused: DecodeImage > RandomResizedCrop > RandomHorizontalFlip > Normalize",
        "crop is pushed into the JPEG decoder",
        "RandomHorizontalFlip + Normalize: one",
        "callable: relabel",
        "the last 4 samples of each epoch are dropped",
        "us per sample",
        "waited",
    ):
        assert part in loader.explain()
    assert "a column at a time" in shuffled().explain()


def test_another_thread_can_read_the_loader_while_it_waits():
    inside = threading.Event()
    proceed = threading.Event()

    def held(sample):
        inside.set()
        proceed.wait()
        return sample

    loader = on_threads(numbers(2).map(held), 1)
    result = []
    thread = threading.Thread(target=lambda: result.extend(loader))
    thread.start()
    inside.wait()
    assert (loader.state_dict()["position"], loader.stats()["batches"]) == (0, 0)
    proceed.set()
    thread.join()
    assert order(result) == [0, 1]


def test_a_closed_loader_says_so_and_keeps_its_state():
    with shuffled() as loader:
        batches = iter(loader)
        next(batches)
    assert loader.state_dict()["position"] == 4
    for use in (lambda: next(batches), lambda: iter(loader), lambda: loader.batch_at(0)):
        with pytest.raises(fl.Error, match="closed"):
            use()
