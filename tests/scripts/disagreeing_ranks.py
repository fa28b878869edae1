"""Two gloo ranks whose loaders differ, by mistake or on purpose."""

import itertools
import os

import numpy as np
import pytest
import torch.distributed as dist
from torch.utils.data import Subset

import feedline as fl
from ranks import join, of_all_ranks
from support import numbers

folder = join()
rank = dist.get_rank()


def files(name, names):
    (own := folder / f"{name}{rank}").mkdir()
    for each in names:
        (own / f"{each}.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    return fl.open(own)


def assert_both_raise(loader, difference):
    """The rank that begins second raises at once, and the first at its next step."""
    with pytest.raises(fl.ArgumentError, match=f"loaders disagree.*{difference}"):  # noqa: PT012
        if rank == 0:
            batches = iter(loader)
        dist.barrier()
        try:
            if rank == 1:
                batches = iter(loader)
        finally:
            dist.barrier()
        next(batches)


def assert_whole_epoch(loader, count):
    seen = [n for batch in loader for n in batch.indices[batch.valid].tolist()]
    assert sorted(of_all_ranks(seen)) == list(range(count))


def resumed(steps):
    alone = fl.Loader(numbers(200), 2, world_size=1)
    list(itertools.islice(alone, steps))
    loader = fl.Loader(numbers(200), 2)
    if steps:
        loader.load_state_dict(alone.state_dict())
    return loader


data = numbers(40)
items = fl.from_python({"n": n} for n in range(8))
for loader, difference in [
    (
        fl.Loader(files("more", "abc"[: 2 + rank]), 1),
        "rank 0 has samples=4, but rank 1 has samples=6",
    ),
    (fl.Loader(fl.from_python(Subset(range(8), range(rank, 8, 2))), 1), "Subset differ"),
    (fl.Loader(files("other", ["a", "bc"[rank]]), 1), "keys differ"),
    (fl.Loader(data, 4, shuffle=True, seed=rank), "rank 0 has seed=0, but rank 1 has seed=1"),
    (fl.Loader(data, 4, shuffle=rank == 1), "shuffle='none', but rank 1 has shuffle='full'"),
    (fl.Loader(data, 4 + rank), "batch_size=4, but rank 1 has batch_size=5"),
    (fl.Loader(data, 3, last=["keep", "drop"][rank]), "last='keep'"),
    (fl.Loader(data.select(range(rank, 40, 2)), 4), "selections differ"),
    (fl.Loader(data, 4, sample_weights=np.arange(40) + 1 + rank), "sample_weights differ"),
    (fl.Loader(data, 4, seed=rank, rank=rank, world_size=2), "seed=1"),
    (fl.Loader(data, 4, seed=rank, group=dist.group.WORLD), "seed=1"),
    (fl.Loader(items, 1 + rank), "batch_size=2"),
    (resumed(2 + 2 * rank), "resumed position=4, but rank 1 has resumed position=8"),
]:
    assert_both_raise(loader, difference)

# An iterable that shards itself would be sharded twice. One with random values is fine.
items = fl.from_python({"n": n, "source": "web"} for n in range(rank, 80, 2))
batches = iter(fl.Loader(items, 4))
next(batches)
if rank == 0:
    next(batches)
dist.barrier()
if rank == 1:
    with pytest.raises(fl.ArgumentError, match="gives ranks 0 and 1 different items"):
        next(batches)
items = fl.from_python({"n": n, "crop": n + rank} for n in range(40))
assert_whole_epoch(fl.Loader(items, 4), 40)

# Only one rank has loaded the checkpoint.
loader = resumed(2 * rank)
batches = iter(loader)
dist.barrier()
if rank == 0:
    with pytest.raises(fl.ArgumentError, match="rank 1 has loaded a state, but rank 0 has not"):
        list(batches)


def make(count):
    return fl.Loader(numbers(count), 4, shuffle=True, seed=count)


# Loaders that one rank alone makes or iterates, among several others.
if rank == 0:
    assert len(list(make(16))) == 2
train, test = (make(count) for count in (40, 24))
if rank == 1:
    assert len(list(test)) == 3
if rank == 0:
    next(iter(train))
for _ in range(2):
    assert_whole_epoch(train, 40)
for count in (8, 12):
    assert_whole_epoch(make(count), count)

# Changes that all ranks make.
state = train.state_dict()
train.set_batch_size(5)
assert_whole_epoch(train, 40)
train.load_state_dict(state)
assert_whole_epoch(train, 40)

# A short pass of one rank alone leaves it an epoch ahead.
ahead = fl.Loader(data, 2, shuffle=True)
if rank == 0:
    list(itertools.islice(ahead, 3))
batches = iter(ahead)
errors = []
for _ in range(8):
    try:
        next(batches)
    except fl.ArgumentError as error:
        errors.append(str(error))
    dist.barrier()
assert "epoch=1" in errors[0]
assert "call set_epoch" in errors[0]

# The same data in another folder, and data of a rank's own.
assert_whole_epoch(fl.Loader(files("copy", "ab"), 1, shuffle=True), 4)
assert len(list(fl.Loader(numbers(4 + rank), 1, world_size=1))) == 4 + rank

# Ranks that nothing but their processes tells of still share the machine.
shared = make(8).stats()["memory"]["budget"]
for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
    del os.environ[name]
assert make(8).stats()["memory"]["budget"] == shared

# A group's ranks are compared only with each other.
own = [dist.new_group([each]) for each in range(2)][rank]
assert len(list(fl.Loader(numbers(4 + rank), 1, group=own))) == 4 + rank
dist.barrier()
