"""Map-style datasets under the engine's scheduler: on worker processes, or natively on threads."""

import abc
import json
import math
import reprlib
import time
from typing import Any

from feedline import _device, _native, _output, _parcels
from feedline._dataset import Dataset
from feedline._errors import Error, SampleError, log
from feedline._items import by_index
from feedline._processes import Processes
from feedline.torch._fetching import Fetcher
from feedline.torch._lowering import Lowering, are_indices, channels_first
from feedline.torch._order import Step
from feedline.torch._position import Position
from feedline.torch._setup import Setup
from feedline.torch._sources import Delivery, Source, count, deliver
from feedline.torch._worker import Work

# Steps beyond the buffer that the scheduler is shown, so that it can start slow samples early.
_FORESIGHT = 96
# Few enough that no batch waits long, and enough that most wait for none.
_STEPS_AT_ONCE = 8
_QUICK_SECONDS = 500e-6
_ENDLESS = 1 << 62


def timed_out(setup: Setup) -> RuntimeError:
    return RuntimeError(f"DataLoader timed out after {setup.timeout} seconds")


class Scheduled(Source):
    has_engine = True
    _output = _output.NUMPY

    def __init__(self, setup: Setup, dataset: _native.Dataset, placement: str) -> None:
        super().__init__(setup)
        options = {"workers": setup.workers, "placement": placement, "front": "drop_in"}
        options |= {"batches": max(setup.buffer, 1), "overtaking": setup.overtaking}
        self._feed = _native.Feed(dataset, json.dumps(options), setup.measuring.monitor.native)
        # What the feed has, by its own count of steps, and those of them that are unpacked already.
        self._pending: dict[int, Step] = {}
        self._opened: dict[int, Delivery] = {}

    def begin(self, position: Position) -> None:
        super().begin(position)
        self._pending, self._opened, self._pushed = {}, {}, 0
        self._foreseeable = self.setup.workers > 0 and self.order.is_foreseeable
        self._feed.begin(0, None)
        if not self.order.may_be_redirected:
            self._top_up(self.setup.buffer)

    def top_up(self, held: int = 0) -> None:
        steps, pending = self.setup.buffer + 1 - held, len(self._pending)
        if self._foreseeable and pending < steps + _FORESIGHT:
            steps = max(steps, pending + _STEPS_AT_ONCE)
        self._top_up(steps)

    def take(self) -> Delivery | None:
        self.top_up()
        return self._wait() if self._pending else None

    def take_ready(self) -> Delivery | None:
        return self._wait() if self._feed.is_ready() else None

    def end(self, patiently: bool = False) -> None:
        self._pending, self._opened = {}, {}
        self._feed.give_up()

    def close(self) -> None:
        self._feed.close()

    def stats(self) -> dict[str, Any]:
        return {}

    def explain(self) -> str:
        return self._feed.explain(False)

    def _top_up(self, steps: int) -> None:
        while len(self._pending) < steps and (step := self.order.pull()) is not None:
            self._push(step)
            self._pending[self._pushed] = step
            self._pushed += 1

    def _wait(self) -> Delivery:
        taken = self._feed.next(self._output, self._tell, self.setup.timeout or math.inf)
        if taken is None:
            raise timed_out(self.setup)
        number, made = taken
        if isinstance(made, Error) and not isinstance(made, SampleError):
            raise made  # The engine's own failure, which every later step would have too.
        if made == {}:
            del self._pending[number]
            return self._opened.pop(number)
        started = time.perf_counter()
        delivery = self._open(number, made)
        del self._pending[number]
        # After a training step the CPU's caches are cold, and one batch has now warmed them.
        if time.perf_counter() - started < _QUICK_SECONDS:
            for number, fields in self._feed.take_ahead(self._output, _STEPS_AT_ONCE):
                self._opened[number] = self._open(number, fields)
        return delivery

    def _open(self, number: int, made: Any) -> Delivery:
        step = self._pending[number]
        samples = count(self.setup, step.keys, self._whole)
        return deliver(step.number, samples, lambda: self._unwrap(step, made))

    def _tell(self, reports: list[str], fleet: _native.Fleet | None) -> None:
        for report in reports:
            log.warning("%s", report)

    @abc.abstractmethod
    def _push(self, step: Step) -> None: ...

    @abc.abstractmethod
    def _unwrap(self, step: Step, made: Any) -> Any: ...


class OnProcesses(Scheduled):
    def __init__(self, setup: Setup) -> None:
        owner = type(setup.dataset).__name__
        # The engine needs only the names: what runs is the workers' business.
        self._dataset = by_index(_ENDLESS, owner, None).map(_Named(f"{owner}.__getitem__"))
        super().__init__(setup, self._dataset._native, "collating_process")
        self._processes: Processes | None = None

    def begin(self, position: Position) -> None:
        setup = self.setup
        super().begin(position)
        if self._processes is None:
            work = Work.of(setup, self.order.position.base_seed or 0)
            self._processes = Processes(work, setup.user_parts(), setup.context)
        self._processes.fill(self._feed.fleet())

    def top_up(self, held: int = 0) -> None:
        super().top_up(held)
        # Workers that are done exit behind the last steps, rather than after them.
        is_done = self.order.exhausted and not self.setup.persistent and self._feed.has_made_all()
        if is_done and (fleet := self._feed.fleet()) is not None:
            fleet.dismiss()

    def end(self, patiently: bool = False) -> None:
        super().end()
        if not self.setup.persistent:
            self._feed.renew_workers()
            self._reap(patiently)

    def close(self) -> None:
        super().close()
        self._reap(False)

    def _reap(self, patiently: bool) -> None:
        processes, self._processes = self._processes, None
        if processes is not None:
            processes.reap(patiently)

    def _tell(self, reports: list[str], fleet: _native.Fleet | None) -> None:
        if self._processes is not None:
            self._processes.tell(reports, fleet)

    def _push(self, step: Step) -> None:
        seeds = self.order.seeds(step)
        if _go_bare(step.keys):
            self._feed.push(step.position, step.keys, [], self._whole, seeds)
        else:
            places = list(range(step.position, step.position + len(step.keys)))
            keys = [_parcels.dump_object(key) for key in step.keys]
            self._feed.push(step.position, places, keys, self._whole, seeds)

    def _unwrap(self, step: Step, made: Any) -> Any:
        if not isinstance(made, BaseException):
            return _parcels.unpack(list(made.values()))
        if not isinstance(made, SampleError):
            raise exited(made)
        if made.__cause__ is not None:
            raise made.__cause__
        key = made.index if _go_bare(step.keys) else step.keys[made.index - step.position]
        reason = str(made).partition("): ")[2]
        where = (
            f"the batch of {reprlib.repr(step.keys)}"
            if made.op == "collate"
            else f"dataset index {reprlib.repr(key)}"
        )
        raise WorkerError(f"{made.op} failed on {where}: {reason}", str(key), key, made.op)


class WorkerError(SampleError, RuntimeError):
    """A sample that kills its workers. torch raises a RuntimeError when a worker dies."""


def exited(error: BaseException) -> BaseException:
    """A worker's SystemExit must not end the training process as if all were well."""
    if isinstance(error, Exception):
        return error
    failure = WorkerError(f"the dataset raised {error!r} in a worker process")
    failure.__cause__ = error
    return failure


def _go_bare(keys: list[Any]) -> bool:
    return are_indices(keys) and max(keys) < _ENDLESS


class _Named:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        raise AssertionError("only worker processes make these samples")


class OnThreads(Scheduled):
    """A dataset that was lowered wholly. A batch that fails is left to Python, and counted."""

    def __init__(self, setup: Setup, lowering: Lowering, dataset: Dataset) -> None:
        native = dataset._native
        if setup.device is not None:
            native, self.device_ops = _device.split_off(native, resize=False)
        if setup.cache is not None and lowering.has_files:
            native = native.cached_in(setup.cache.native)
        super().__init__(setup, native, "thread")
        self.lowering, self._output, self._fallbacks = lowering, _output.named("torch"), 0
        self._files = list(lowering.base.samples) if lowering.has_files else None

    def is_current(self, lowering: Lowering) -> bool:
        """Whether it has the same files and ops. A change within an array could not be seen."""
        is_same = lowering.has_files and lowering.ops == self.lowering.ops
        is_same &= lowering.batch_ops == self.lowering.batch_ops
        return is_same and lowering.base.samples == self._files

    def shape(self, batch: Any) -> Any:
        if not isinstance(batch, dict):
            return batch
        images = batch["image"]
        if self.lowering.prefix.form == "uint8":
            images = channels_first(images, images.ndim == 3).contiguous()
        return (images, batch["label"]) if self.lowering.batch_ops else [images, batch["label"]]

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"python_fallbacks": self._fallbacks}

    def _push(self, step: Step) -> None:
        indices = self.lowering.base_indices(step.keys) or [0]
        self._feed.push(step.position, indices, [], False, self.order.seeds(step))

    def _unwrap(self, step: Step, made: Any) -> Any:
        is_made = not isinstance(made, BaseException) and not isinstance(made["image"], list)
        if is_made and (len(made["label"]) > 1 or self.lowering.base_indices(step.keys)):
            return made
        self._fallbacks += 1
        fetcher = Fetcher(self.setup.dataset, self.setup.collate_fn, batched=True, native=True)
        return fetcher.batch(step.keys, self.order.seeds(step))
