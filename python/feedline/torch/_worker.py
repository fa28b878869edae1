"""What a worker process of the DataLoader does."""

import contextlib
import dataclasses
import multiprocessing
import pickle
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker

from feedline import _generators, _native
from feedline._caching import Store
from feedline._parcels import Part, pack, unpack
from feedline.torch._fetching import Batches, Fetcher, blame
from feedline.torch._setup import Setup
from feedline.torch._stacking import Stacker

Row = tuple[int, bytes | None, int, list[Part] | None]


@dataclasses.dataclass
class Work:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    batch_size: int | None
    drop_last: bool
    workers: int
    native: bool
    cache: Store | None
    is_iterable: bool
    base_seed: int

    @classmethod
    def of(cls, setup: Setup, base_seed: int) -> "Work":
        names = [field.name for field in dataclasses.fields(cls)][:-1]
        return cls(**{name: getattr(setup, name) for name in names}, base_seed=base_seed)

    def __call__(self, parent: _native.Parent, number: int) -> None:
        seed = self.base_seed + number
        if self.is_iterable or self.worker_init_fn is not None:
            self._seed_as_torch(number)
        info = _WatchedInfo if self.is_iterable else worker.WorkerInfo
        worker._worker_info = info(
            id=number, num_workers=self.workers, seed=seed, dataset=self.dataset
        )
        stacker = Stacker(parent)
        stacker.install()
        handler: object
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(number)
            handler = _Stream(self, stacker) if self.is_iterable else _Map(self, parent, stacker)
        except Exception as error:
            blame(error, f"in the worker_init_fn of worker {number}")
            handler = _Failed(error)
        parent.serve_items(handler)

    def _seed_as_torch(self, number: int) -> None:
        seed = self.base_seed + number
        random.seed(seed)
        # Seeding the GPUs takes milliseconds, and a forked worker cannot use them.
        is_forked = multiprocessing.get_start_method() == "fork"
        (torch.default_generator if is_forked else torch).manual_seed(seed)
        entropy = [number, self.base_seed & 0xFFFFFFFF, self.base_seed >> 32, 0]
        np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


class _Failed:
    def __init__(self, error: Exception) -> None:
        self._error, self._told = error, False

    def item(self, *request: Any) -> list[Part]:
        raise self._error

    collate = item

    def next(self, *request: Any) -> list[Part]:
        told, self._told = self._told, True
        return [] if told else self.item()


class _Map:
    def __init__(self, work: Work, parent: _native.Parent, stacker: Stacker) -> None:
        self._fetcher = Fetcher(
            work.dataset, work.collate_fn, work.batched, work.native, work.cache
        )
        self._parent, self._stacker = parent, stacker
        self._samples_travel = True

    def item(self, index: int, key: bytes | None, seed: int) -> list[Part]:
        """torch never pickles samples. One that cannot be is left for the collating worker."""
        if self._samples_travel:
            sample = self._fetcher.item(index if key is None else pickle.loads(key), seed)
            try:
                return pack(sample)
            except Exception:
                self._samples_travel = False
        return []

    def collate(self, rows: list[Row], columns: list[Part]) -> list[Part]:
        fetcher, begin, items = self._fetcher, self._parent.begin, []
        keys = [index if key is None else pickle.loads(key) for index, key, _, _ in rows]
        for at, (_, _, seed, parts) in enumerate(rows):
            if parts is not None:
                with contextlib.suppress(Exception):
                    items.append(unpack(parts))
            if len(items) == at:
                begin(at)
                items.append(fetcher.item(keys[at], seed))
        begin(None)
        # Another collate_fn may change the stack in place and then read the samples.
        with self._stacker.sharing(columns if fetcher.has_default_collate else ()):
            return _pack_batch(fetcher.collate(items, keys, rows[0][2]))


def _pack_batch(batch: Any) -> list[Part]:
    try:
        return pack(batch)
    except Exception as error:
        blame(
            error, "while pickling what collate_fn returned, which has to leave its worker process"
        )
        raise


class _WatchedInfo(worker.WorkerInfo):
    """Notes whether the dataset has asked which worker it is in."""

    __slots__ = ()
    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        _WatchedInfo.was_asked |= name in ("id", "seed")
        return super().__getattribute__(name)


class _Stream:
    """Any batch can be asked for: a new worker gets there by skipping those before it."""

    def __init__(self, work: Work, stacker: Stacker) -> None:
        self._work, self._stacker = work, stacker
        generators = _generators.global_generators().values()
        self._start = [(each, _generators.save(each)) for each in generators]
        self._batches: Batches | None = None
        self._epoch, self._number = -1, 0
        # A hash of the first batch, which goes with the next that is asked for.
        self._first: int | None = None

    def next(self, epoch: int, number: int) -> list[Part]:
        if epoch != self._epoch or number < self._number:
            self._restart(epoch)
        while self._number < number:
            with contextlib.suppress(Exception):  # It was raised when that batch was first due.
                self._advance()
        try:
            with self._stacker.sharing():
                batch, size = self._advance()
        except StopIteration:
            return []
        first, self._first = self._first, None
        return _pack_batch((batch, size, _WatchedInfo.was_asked, first))

    def _advance(self) -> tuple[Any, int]:
        self._number += 1
        if self._batches is None:
            work = self._work
            self._batches = Batches((), work.collate_fn, None, False)  # In case `iter` raises.
            self._batches = Batches(work.dataset, work.collate_fn, work.batch_size, work.drop_last)
        batch, size = next(self._batches)
        if self._number == 1:
            self._first = _native.mix_seeds([zlib.crc32(part.data) for part in _pack_batch(batch)])
        return batch, size

    def _restart(self, epoch: int) -> None:
        self._epoch, self._number, self._batches = epoch, 0, None
        for generator, state in self._start:
            _generators.restore(generator, state)
        if epoch:  # Each follows from its own first state, which worker_init_fn may have set.
            _generators.branch_globals(epoch)
