"""Loaders as Statefuls of torch.distributed.checkpoint."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.stateful import Stateful

import feedline as fl
from feedline.torch import AllRanks, DataLoader
from ranks import Points, assert_each_once, join, of_all_ranks, rows
from support import uneven, valid_numbers

folder = join()


def resume(name, saved, fresh):
    assert isinstance(saved, Stateful)
    checkpoint.save({"loader": saved}, checkpoint_id=folder / name)
    checkpoint.load({"loader": fresh}, checkpoint_id=folder / name)


def drop_in():
    return DataLoader(
        Points(), 4, sampler=torch.utils.data.DistributedSampler(Points()), num_workers=1
    )


torch.manual_seed(dist.get_rank())
(loader := drop_in()).sampler.set_epoch(3)
batches = map(rows, loader)
seen = [*next(batches), *next(batches)]
resume("drop-in", loader, fresh := drop_in())
rest = list(map(rows, fresh))
assert rest == list(batches)
assert_each_once(seen + [row for batch in rest for row in batch])

for in_order, wrap in [(True, lambda loader: loader), (False, AllRanks)]:
    loader, fresh = (
        fl.Loader(uneven(200), 4, shuffle=True, in_order=in_order, workers=3) for _ in "ab"
    )
    seen = valid_numbers(itertools.islice(loader, 9))
    resume(f"native-{in_order}", wrap(loader), wrap(fresh))
    assert sorted(of_all_ranks(seen + valid_numbers(fresh))) == list(range(200))

with pytest.warns(UserWarning, match="has 1 of 2 ranks"):
    resume("one of several", loader, fresh)
assert set(of_all_ranks(seen + valid_numbers(fresh))) == set(range(200))
