"""A loader's passes: starting them, handing their batches over, and knowing where they stand."""

import collections
import copy
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.autograd import profiler

from feedline import _device, _lifetime, _native
from feedline._errors import log
from feedline.torch import _order, _position
from feedline.torch._position import Position
from feedline.torch._route import Route
from feedline.torch._setup import Setup
from feedline.torch._sources import Delivery, Source


class Keeper:
    """Keeps a source, with its workers, between passes. It is the loader's `_iterator`, since
    frameworks drop that to stop persistent workers."""

    def __init__(self) -> None:
        self.spare: Source | None = None
        self.user: weakref.ref[Pass] | None = None
        self.process = os.getpid()
        _lifetime.close_at_exit(self)

    def keep(self, source: Source) -> None:
        if source is not self.spare:
            self.close()
        self.spare = source

    def close(self) -> None:
        spare, self.spare = self.spare, None
        if spare is not None:
            spare.close()

    __del__ = _shutdown_workers = close


class History:
    """What a loader remembers of its passes."""

    def __init__(self) -> None:
        # Where the next pass starts, if that is not simply after the last.
        self.loaded: Position | None = None
        # The pass that was last begun or advanced.
        self.order: _order.Order | None = None
        self.source: Source | None = None
        self.route: Route | None = None
        self.mover: _device.Mover | None = None
        # Those of the passes that are still open.
        self.open: list[_order.Order] = []
        # For adapters: steps of the next pass to leave out, and the seed and epoch of its draws.
        self.skip = 0
        self.seed_and_epoch: Callable[[], tuple[int, int]] | None = None

    def position(self, *, unused: bool = False, length: int | None = None) -> Position:
        """With `unused`, before the last batch. With `length`, an epoch ends after so many."""
        if self.loaded is not None or self.order is None:
            return self.loaded or Position()
        return self.order.snapshot(unused, length)

    def is_at_end_of(self, setup: Setup) -> bool:
        """Whether the sampler is set to the epoch that the loaded state had ended."""
        loaded = self.loaded
        if loaded is None or not loaded.finished or loaded.sampler_epoch is None:
            return False
        ended, loaded.sampler_epoch = loaded.sampler_epoch, None
        return _order.sampler_epoch(setup.samplers()) == ended

    def load(self, state: Any, setup: Setup) -> None:
        position, is_own = _position.load(state, setup.rank)
        if not is_own:
            _adapt_to_rank(position)
        samplers = setup.samplers()
        for sampler, own in zip(_order.stateful(samplers), position.sampler_states, strict=False):
            sampler.load_state_dict(copy.deepcopy(own))
        if position.finished:
            _order.restore(_order.own_generators(setup), position.opening)
        self.loaded = position
        self.set_loaded_epoch(setup)

    def set_loaded_epoch(self, setup: Setup) -> int | None:
        """Sets the samplers to the epoch that the loaded state goes on in, if they have epochs."""
        if self.loaded is None or self.loaded.sampler_epoch is None:
            return None
        epoch = self.loaded.sampler_epoch + self.loaded.finished
        for sampler in (each for each in setup.samplers() if hasattr(each, "set_epoch")):
            sampler.set_epoch(epoch)
        return epoch

    def next_position(self, setup: Setup, has_workers: bool) -> Position:
        """Persistent workers keep their base seed, as in torch."""
        if self.loaded is not None and not self.loaded.finished:
            return copy.deepcopy(self.loaded)
        if self.loaded is not None:
            last, keeps_seed = self.loaded, setup.persistent
            position = Position(last.epoch, base_seed=last.base_seed, reuse=last.reuse)
        elif self.order is not None:
            last, keeps_seed = self.order.position, setup.persistent and has_workers
            position = Position(last.epoch + 1, base_seed=last.base_seed, reuse=last.reuse + 1)
        else:
            position, keeps_seed = Position(), False
        if not keeps_seed or position.base_seed is None:
            position.base_seed, position.reuse = None, 0
        if self.seed_and_epoch is not None:
            seed, epoch = self.seed_and_epoch()
            position.reuse = epoch if setup.persistent else 0
            position.base_seed = _native.mix_seeds([seed, epoch - position.reuse]) >> 2
        position.settled, self.skip = self.skip, 0
        return position


def _adapt_to_rank(position: Position) -> None:
    """Another rank's state holds this rank's place only as far as ranks move alike."""
    position.checks = []
    if position.overtaking and not position.finished:
        handed, workers = position.handed, len(position.taken)
        position.settled, position.early = max(handed - position.overtaking, 0), []
        if workers:
            position.settled, position.taken, position.turn = 0, [0] * workers, 0
        warnings.warn(
            f"the state is another rank's and was saved out of order, so up to "
            f"{handed - position.settled} batches come again; save each rank's state to avoid that",
            stacklevel=4,
        )


def _mover(setup: Setup, source: Source) -> _device.Mover | None:
    if setup.device is not None:
        return _device.TorchMover(setup.device, source.device_ops)
    if not setup.pin_memory:
        return None
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if accelerator and accelerator.type != "mps":
        return _device.Pinner()
    warnings.warn(
        "'pin_memory' argument is set as true but no accelerator is found that can use it, so "
        "batches are not pinned",
        stacklevel=4,
    )
    return None


class Pass(Iterator[Any]):
    """One pass over a loader. After a batch's exception, `next` goes on with the batch after it."""

    _source: Source | None = None

    def __init__(self, setup: Setup, history: History, keeper: Keeper, length: int | None) -> None:
        self._history, self._keeper, self._setup = history, weakref.ref(keeper), setup
        self._promised, self._monitor = length, setup.measuring.monitor.native
        self._transfer = 0.0
        # A batch that has raised. It counts as consumed only once the loop goes on past it.
        self._failed: Delivery | None = None
        self._staged: collections.deque[tuple[Delivery, _device.Claim]] = collections.deque()
        if setup.persistent and (earlier := keeper.user and keeper.user()):
            earlier.close()
        spare, keeper.spare, keeper.user = keeper.spare, None, weakref.ref(self)
        position = history.next_position(setup, spare is not None)
        self._monitor.begin_pass(position.epoch)
        route = Route.of(setup)
        if history.route is None and (obstacle := route.cache_obstacle) is not None:
            log.warning("%s", obstacle)
        source = self._source = route.source(spare)
        if spare is not None and spare is not source:
            spare.close()
        try:
            self._mover = _mover(setup, source)
            source.begin(position)
        except BaseException:
            self._source = None
            source.close()
            raise
        self._order = history.order = source.order
        history.source, history.route, history.mover = source, route, self._mover
        history.open.append(self._order)
        if not source.has_engine:
            self._monitor.watch_others(source.stats()["workers"])
        setup.measuring.monitor.tell()
        _lifetime.close_at_exit(self)

    def __next__(self) -> Any:
        if not getattr(profiler, "_is_profiler_enabled", True):
            return self._next()
        with profiler.record_function("enumerate(DataLoader)#feedline.__next__"):
            return self._next()

    def _next(self) -> Any:
        source, asked = self._source, time.perf_counter()
        if source is None:
            raise StopIteration
        if (failed := self._failed) is not None:
            self._failed = None
            self._count(failed)
        self._monitor.begin_wait()
        if self._staged:
            source.top_up(held=len(self._staged))
        elif not self._stage(source.take()):
            self._history.loaded, self._history.order = None, self._order
            self._order.has_told_end = True
            self.close(patiently=True)
            raise StopIteration
        if self._mover is not None and len(self._staged) == 1:
            self._stage(source.take_ready())
        delivery, claim = self._staged[0]
        batch, error = None, delivery.error
        claimed = time.perf_counter()
        try:
            batch = None if error else source.shape(claim())
        except Exception as failure:
            error = failure
        self._transfer += time.perf_counter() - claimed
        if (store := self._setup.cache) and (warning := store.native.take_warning()):
            log.warning("%s", warning)
        self._measure(delivery.samples, batch, error, asked)
        self._staged.popleft()
        if error is None:
            self._count(delivery)
        else:
            self._failed = delivery
        if isinstance(error, StopIteration):
            raise RuntimeError(
                "the dataset raised StopIteration, which would end the epoch"
            ) from error
        if error is not None:
            raise error
        return batch

    def _stage(self, delivery: Delivery | None) -> bool:
        if delivery is not None:
            mover = self._mover if delivery.error is None else None
            started = time.perf_counter()
            claim = mover.start(delivery.batch) if mover else lambda: delivery.batch
            self._transfer += time.perf_counter() - started
            self._staged.append((delivery, claim))
        return delivery is not None

    def _measure(self, samples: int, batch: Any, error: BaseException | None, asked: float) -> None:
        transfer, self._transfer = self._transfer if self._mover else 0.0, 0.0
        if error is not None:
            self._setup.measuring.errors += 1
            self._monitor.end_wait(f"a batch failed with {type(error).__name__}")
            return
        self._monitor.hand_over(samples, time.perf_counter() - asked - transfer)
        if self._mover is not None:
            self._monitor.add_transfer(transfer)
        self._setup.measuring.show_once(batch)

    def _count(self, delivery: Delivery) -> None:
        self._history.loaded, self._history.order = None, self._order
        self._order.hand_over(delivery.step, delivery.worker)
        if self._promised is not None and self._order.position.handed == self._promised + 1:
            warnings.warn(
                f"Length of IterableDataset {self._setup.dataset} was reported to be "
                f"{self._promised}, but it has given more batches than that",
                stacklevel=4,
            )

    def close(self, patiently: bool = False) -> None:
        source, self._source = self._source, None
        if source is None:
            return
        self._staged.clear()
        self._monitor.end_wait(None)
        history = self._history
        # A peek in the middle of an epoch must not become the position to save.
        earlier = history.open[: history.open.index(self._order)]
        history.open.remove(self._order)
        if (
            history.order is self._order
            and earlier
            and earlier[-1].position.handed
            and not patiently
        ):
            history.order = earlier[-1]
        source.end(patiently)
        keeper = self._keeper()
        if keeper is None or _lifetime.is_exiting():
            source.close()
        else:
            keeper.keep(source)

    __del__ = _shutdown_workers = close

    def __len__(self) -> int:
        return len(self._setup.sampler)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("a pass over a DataLoader cannot be pickled; save state_dict()")
