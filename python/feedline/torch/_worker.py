"""The code that runs in the drop-in's worker processes."""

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

from feedline import _native, _pillow, _rng
from feedline._caching import CacheHandle
from feedline._pickling import Part, pack, unpack
from feedline._processes import ProcessLauncher
from feedline.torch._config import Config
from feedline.torch._fetching import Batches, Fetcher, annotate
from feedline.torch._position import Position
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
    cache: CacheHandle | None
    is_iterable: bool
    base_seed: int

    def __call__(self, parent: _native.Parent, number: int) -> None:
        seed = self.base_seed + number
        if self.is_iterable or self.worker_init_fn is not None:
            self._seed_as_torch(number)
        info = _WatchedInfo if self.is_iterable else worker.WorkerInfo
        worker._worker_info = info(
            id=number, num_workers=self.workers, seed=seed, dataset=self.dataset
        )
        if self.native:
            _pillow.enable()
        stacker = Stacker(parent)
        stacker.install()
        handler: object
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(number)
            handler = _Stream(self, stacker) if self.is_iterable else _Map(self, parent, stacker)
        except Exception as error:
            annotate(error, f"in the worker_init_fn of worker {number}")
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


def launcher_for(config: Config, position: Position) -> ProcessLauncher:
    """The launcher of the worker processes for a pass."""
    if config.native:
        _pillow.prepare()
    names = [field.name for field in dataclasses.fields(Work) if field.name != "base_seed"]
    fields = {name: getattr(config, name) for name in names}
    work = Work(**fields, base_seed=position.base_seed or 0)
    parts = {name: getattr(config, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    return ProcessLauncher(work, parts, config.context)


class _Failed:
    def __init__(self, error: Exception) -> None:
        self._error = error
        self._has_raised = False

    def item(self, *request: Any) -> list[Part]:
        raise self._error

    collate = item

    def next(self, *request: Any) -> list[Part]:
        has_raised = self._has_raised
        self._has_raised = True
        return [] if has_raised else self.item()


class _Map:
    def __init__(self, work: Work, parent: _native.Parent, stacker: Stacker) -> None:
        self._fetcher = Fetcher(
            work.dataset, work.collate_fn, work.batched, work.native, work.cache
        )
        self._parent = parent
        self._stacker = stacker
        self._samples_are_picklable = True

    def item(self, index: int, key: bytes | None, seed: int) -> list[Part]:
        """torch allows unpicklable samples, so those are left for the collating worker to load."""
        if self._samples_are_picklable:
            sample = self._fetcher.item(index if key is None else pickle.loads(key), seed)
            try:
                return pack(sample)
            except Exception:
                self._samples_are_picklable = False
        return []

    def collate(self, rows: list[Row], columns: list[Part]) -> list[Part]:
        fetcher = self._fetcher
        begin = self._parent.begin
        items = []
        keys = [index if key is None else pickle.loads(key) for index, key, _, _ in rows]
        if fetcher.takes_batches:
            keys = [keys] if rows[0][1] is None else keys
            begin(0, len(rows))
            items.append(fetcher.item(keys[0], rows[0][2]))
        for at, (_, _, seed, parts) in enumerate([] if fetcher.takes_batches else rows):
            if parts is not None:
                with contextlib.suppress(Exception):
                    items.append(unpack(parts))
            if len(items) == at:
                begin(at, at + 1)
                items.append(fetcher.item(keys[at], seed))
        begin(0, 0)
        # Another collate_fn may change the stack in place and then read the samples.
        with self._stacker.sharing(columns if fetcher.has_default_collate else ()):
            return _pack_batch(fetcher.collate(items, keys, rows[0][2]))


def _pack_batch(batch: Any) -> list[Part]:
    try:
        return pack(batch)
    except Exception as error:
        subject = "while pickling what collate_fn returned, which has to leave its worker process"
        annotate(error, subject)
        raise


class _WatchedInfo(worker.WorkerInfo):
    """Records whether the dataset has asked which worker it is in."""

    __slots__ = ()
    was_asked = False

    def __getattribute__(self, name: str) -> Any:
        _WatchedInfo.was_asked |= name in ("id", "seed")
        return super().__getattribute__(name)


class _Stream:
    """Serves any batch by number: a new worker reaches it by skipping the batches before it."""

    def __init__(self, work: Work, stacker: Stacker) -> None:
        self._work = work
        self._stacker = stacker
        generators = _rng.global_generators().values()
        self._start = [(each, _rng.save(each)) for each in generators]
        self._batches: Batches | None = None
        self._epoch = -1
        self._number = 0
        # A hash of the first batch, which is sent with the next batch that is requested.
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
        first = self._first
        self._first = None
        return _pack_batch((batch, size, _WatchedInfo.was_asked, first))

    def _advance(self) -> tuple[Any, int]:
        _pillow.install_pending()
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
        self._epoch = epoch
        self._number = 0
        self._batches = None
        for generator, state in self._start:
            _rng.restore(generator, state)
        if epoch:  # Derived from each generator's initial state, which worker_init_fn may have set.
            _rng.branch_globals(epoch)
