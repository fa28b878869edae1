"""What the tests of the cache share."""

import numpy as np

import feedline as fl
from feedline import ops
from support import frozen, noise

AUGMENT = [ops.RandomResizedCrop(24), ops.RandomHorizontalFlip(), ops.Normalize(0.5, 0.25)]


def epoch(data, batch_size=5, **options):
    """One epoch's batches, bit for bit, and the cache's figures."""
    options = {"shuffle": True, "prefetch_next_epoch": False} | options
    with fl.Loader(data, batch_size, **options) as loader:
        return [frozen(batch) for batch in loader], loader.stats()["cache"]


def counts(data, **options):
    """An epoch's hits and misses."""
    stats = epoch(data, **options)[1]
    return stats["hits"], stats["misses"]


def decoded(folder):
    return fl.open(folder).map(ops.DecodeImage())


def blob(sample):
    """20 kB that cannot be compressed, and that only this sample has."""
    return sample | {"blob": noise(20_000, seed=int(sample["n"]))}


def blobs(count, version=1):
    return fl.from_arrays({"n": np.arange(count)}).map(fl.pure(blob, version=version))


def files_in(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))
