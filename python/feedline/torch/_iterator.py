"""The drop-in's iterator, which yields one pass's batches from a route."""

import collections
import os
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.autograd import profiler

from feedline import _device, _lifetime
from feedline._errors import log
from feedline.torch._config import Config
from feedline.torch._history import PassHistory
from feedline.torch._router import Router
from feedline.torch._routes import BatchResult, Route


class RouteKeeper:
    """Keeps a route and its workers between passes.

    It is stored as the loader's `_iterator`, since frameworks drop that to stop persistent workers.
    """

    def __init__(self) -> None:
        self.spare: Route | None = None
        self.user: weakref.ref[DataLoaderIterator] | None = None
        self.process = os.getpid()
        _lifetime.close_at_exit(self)

    def keep(self, route: Route) -> None:
        if route is not self.spare:
            self.close()
        self.spare = route

    def close(self) -> None:
        spare = self.spare
        self.spare = None
        if spare is not None:
            spare.close()

    __del__ = _shutdown_workers = close


def _transfer_for(config: Config, route: Route) -> _device.Transfer | None:
    if config.device is not None:
        return _device.TorchTransfer(config.device, route.device_ops)
    if not config.pin_memory:
        return None
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if accelerator and accelerator.type != "mps":
        return _device.PinMemoryTransfer()
    warnings.warn(
        "'pin_memory' argument is set as true but no accelerator is found that can use it, so "
        "batches are not pinned",
        stacklevel=4,
    )
    return None


class DataLoaderIterator(Iterator[Any]):
    """One pass over a loader. After a batch raises, `next` continues with the following batch."""

    _route: Route | None = None

    def __init__(
        self, config: Config, history: PassHistory, keeper: RouteKeeper, length: int | None
    ) -> None:
        self._history = history
        self._keeper = weakref.ref(keeper)
        self._config = config
        self._reported_length = length
        self._monitor = config.metrics.monitor.native
        # A batch that raised. It counts as consumed only once the loop continues past it.
        self._failed: BatchResult | None = None
        # The next batch and, with a device, the one after it.
        self._ready: collections.deque[BatchResult] = collections.deque()
        self._prefetched: BatchResult | None = None
        if config.persistent and (earlier := keeper.user and keeper.user()):
            earlier.close()
        spare = keeper.spare
        keeper.spare = None
        keeper.user = weakref.ref(self)
        position = history.next_position(config, spare is not None)
        self._monitor.begin_pass(position.epoch)
        router = Router.of(config)
        if history.router is None and (reason := router.no_cache_reason) is not None:
            log.warning("%s", reason)
        route = self._route = router.route(spare)
        if spare is not None and spare is not route:
            spare.close()
        try:
            transfer = _transfer_for(config, route)
            route.begin(position)
        except BaseException:
            self._route = None
            route.close()
            raise
        self._prefetcher = None if transfer is None else _device.DevicePrefetcher(transfer)
        self._sampling = history.sampling = route.sampling
        history.route = route
        history.router = router
        history.transfer = transfer
        history.open.append(self._sampling)
        if not route.has_engine:
            self._monitor.watch_external_workers(route.stats()["workers"])
        config.metrics.monitor.log_warnings()
        _lifetime.close_at_exit(self)

    def __next__(self) -> Any:
        if not getattr(profiler, "_is_profiler_enabled", True):
            return self._next()
        with profiler.record_function("enumerate(DataLoader)#feedline.__next__"):
            return self._next()

    def _next(self) -> Any:
        route = self._route
        asked = time.perf_counter()
        if route is None:
            raise StopIteration
        if (failed := self._failed) is not None:
            self._failed = None
            self._count(failed)
        self._monitor.begin_wait()
        if self._ready:
            route.top_up(held=len(self._ready))
        elif (taken := route.take()) is not None:
            self._ready.append(taken)
        else:
            self._history.loaded = None
            self._history.sampling = self._sampling
            self._sampling.has_stopped = True
            self.close(wait=True)
            raise StopIteration
        if self._prefetcher and len(self._ready) == 1 and (taken := route.take_ready()):
            self._ready.append(taken)
        result = self._ready[0]
        batch = None
        error = result.error
        received = time.perf_counter()
        try:
            batch = route.shape(self._on_device(result))
        except Exception as failure:
            error = failure
        transfer_seconds = time.perf_counter() - received if self._prefetcher else 0.0
        if (store := self._config.cache) and (warning := store.native.take_warning()):
            log.warning("%s", warning)
        if error is None:
            self._measure(result.samples, batch, asked, transfer_seconds)
        else:
            self._config.metrics.errors += 1
            self._monitor.end_wait(f"a batch failed with {type(error).__name__}")
        self._ready.popleft()
        if error is None:
            self._count(result)
        else:
            self._failed = result
        if isinstance(error, StopIteration):
            message = "the dataset raised StopIteration, which would end the epoch"
            raise RuntimeError(message) from error
        if error is not None:
            raise error
        return batch

    def _on_device(self, result: BatchResult) -> Any:
        if self._prefetcher is None:
            return result.batch
        is_prefetched = result is self._prefetched
        self._prefetched = self._ready[1] if len(self._ready) > 1 else None
        following = None if self._prefetched is None else self._prefetched.batch
        return self._prefetcher.get(result.batch, following, is_prefetched=is_prefetched)

    def _measure(self, samples: int, batch: Any, asked: float, transfer_seconds: float) -> None:
        self._monitor.record_yield(samples, time.perf_counter() - asked - transfer_seconds)
        if self._prefetcher is not None:
            self._monitor.add_transfer(transfer_seconds)
        self._config.metrics.show_once(batch)

    def _count(self, result: BatchResult) -> None:
        self._history.loaded = None
        self._history.sampling = self._sampling
        self._sampling.advance(result.step, result.worker)
        if self._sampling.position.yielded - 1 == self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._config.dataset} was reported to be "
                f"{self._reported_length}, but it has given more batches than that",
                stacklevel=4,
            )

    def close(self, wait: bool = False) -> None:
        route = self._route
        self._route = None
        if route is None:
            return
        self._ready.clear()
        self._prefetched = None
        self._prefetcher = None
        self._monitor.end_wait(None)
        history = self._history
        # A peek in the middle of an epoch must not become the position to save.
        earlier = history.open[: history.open.index(self._sampling)]
        history.open.remove(self._sampling)
        interrupted_another = earlier and earlier[-1].position.yielded and not wait
        if history.sampling is self._sampling and interrupted_another:
            history.sampling = earlier[-1]
        route.end(wait)
        keeper = self._keeper()
        if keeper is None or _lifetime.is_exiting():
            route.close()
        else:
            keeper.keep(route)

    __del__ = _shutdown_workers = close

    def __len__(self) -> int:
        return len(self._config.sampler)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("a pass over a DataLoader cannot be pickled; save state_dict()")
