"""Datasets and comparisons for the tests of the drop-in DataLoader. They can all be pickled."""

import os
import random
import signal
import time
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils import data

from feedline.torch import DataLoader

# A tensor of this many floats travels in shared memory.
LARGE = 20_000


class Numbers(data.Dataset):
    def __init__(self, count=23, width=3):
        self.count = count
        self.width = width

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if not 0 <= index < self.count:
            raise IndexError(f"there is no {index}")
        return torch.full([self.width], float(index)), int(index)


class RandomItems(Numbers):
    """Each sample uses all three global generators. Some take a while."""

    def __init__(self, count=23, width=3, delay=0.0):
        super().__init__(count, width)
        self.delay = delay

    def __getitem__(self, index):
        time.sleep(self.delay * (int(index) % 5 == 0))
        return torch.rand(self.width), random.random(), np.random.rand(), index


class Killer(RandomItems):
    """Its `victims` kill their worker: always, or once if there is a `folder` to note that in."""

    def __init__(self, victims, folder=None, **options):
        super().__init__(**options)
        self.victims = victims
        self.folder = folder

    def __getitem__(self, index):
        if index in self.victims:
            die(self.folder and self.folder / str(index))
        return super().__getitem__(index)


def die(unless=None):
    if unless is None or not unless.exists():
        if unless is not None:
            unless.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Sharded(data.IterableDataset):
    """Worker n has every n-th number, and the later workers have fewer. Each has a random value."""

    def __init__(self, count=41, width=2):
        self.count = count
        self.width = width

    def __iter__(self):
        info = data.get_worker_info()
        number, workers = (info.id, info.num_workers) if info else (0, 1)
        for n in range(number, self.count - 9 * number, workers):
            yield n, torch.rand(self.width), random.random(), np.random.rand()


def plain(value):
    """A form that compares types, shapes and bits."""
    if isinstance(value, torch.Tensor):
        dense = value.as_subclass(torch.Tensor).detach().to_dense().resolve_conj()
        bits = (
            dense.new_empty(dense.numel())
            .copy_(dense.flatten())
            .view(torch.uint8)
            .numpy()
            .tobytes()
            if dense.numel()
            else b""
        )
        return type(value), value.dtype, value.shape, bits
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(name, plain(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), value


def epochs(loader, count=2):
    return [[plain(batch) for batch in loader] for _ in range(count)]


def assert_like_torch(make, count=2):
    """`make` builds a loader of the class that it is given. Both must use the RNG alike."""
    results = []
    for kind in (data.DataLoader, DataLoader):
        torch.manual_seed(5)
        random.seed(5)
        np.random.seed(5)
        loader = make(kind)
        results.append((epochs(loader, count), torch.rand(1).item(), random.random()))
    assert results[0][0][0], "the comparison would be empty"
    assert results[1] == results[0]
    return loader


def last_parts(batches):
    return [n for batch in batches for n in batch[-1].tolist()]
