"""The map-style routes that use the engine's scheduler: worker processes, or native threads."""

import abc
import json
import math
import reprlib
import time
from typing import Any

from feedline import _device, _native, _output, _pickling
from feedline._dataset import Dataset
from feedline._errors import Error, SampleError, log
from feedline._items import ENDLESS, by_index
from feedline._processes import ProcessLauncher
from feedline.torch._config import Config
from feedline.torch._fetching import Fetcher
from feedline.torch._lowering import Lowering, are_indices, channels_first
from feedline.torch._position import Position
from feedline.torch._routes import BatchResult, Route, capture_result, count
from feedline.torch._sampling import Step
from feedline.torch._worker import launcher_for

# How many steps beyond the buffer the scheduler sees, so that it can start slow samples early.
_LOOKAHEAD_STEPS = 96
# Steps are submitted and unpacked in groups: small enough that no batch waits long, and large
# enough that most batches do not wait at all.
_STEPS_AT_ONCE = 8
_QUICK_SECONDS = 500e-6


def timed_out(config: Config) -> RuntimeError:
    return RuntimeError(f"DataLoader timed out after {config.timeout} seconds")


class ScheduledRoute(Route):
    """Submits the sampler's steps to the engine's scheduler, and collects their batches."""

    has_engine = True
    _output = _output.NUMPY

    def __init__(self, config: Config, dataset: _native.Dataset, placement: str) -> None:
        super().__init__(config)
        options = {"workers": config.workers, "placement": placement, "front": "drop_in"}
        options |= {"batches": max(config.buffer, 1), "overtaking": config.overtaking}
        self._feed = _native.Feed(dataset, json.dumps(options), config.metrics.monitor.native)
        # The submitted steps by the engine's number for them, and those that are already unpacked.
        self._pending: dict[int, Step] = {}
        self._opened: dict[int, BatchResult] = {}

    def begin(self, position: Position) -> None:
        super().begin(position)
        self._pending = {}
        self._opened = {}
        self._pushed = 0
        self._has_fixed_order = self.config.workers > 0 and self.sampling.has_fixed_order
        self._feed.begin(0, None)
        if not self.sampling.awaits_set_epoch:
            self._top_up(self.config.buffer)

    def top_up(self, held: int = 0) -> None:
        steps = self.config.buffer + 1 - held
        pending = len(self._pending)
        if self._has_fixed_order and pending < steps + _LOOKAHEAD_STEPS:
            steps = max(steps, pending + _STEPS_AT_ONCE)
        self._top_up(steps)

    def take(self) -> BatchResult | None:
        self.top_up()
        return self._wait() if self._pending else None

    def take_ready(self) -> BatchResult | None:
        return self._wait() if self._feed.is_ready() else None

    def end(self, wait: bool = False) -> None:
        self._pending = {}
        self._opened = {}
        self._feed.cancel()

    def close(self) -> None:
        self._feed.close()

    def stats(self) -> dict[str, Any]:
        return {}

    def explain(self) -> str:
        return self._feed.explain(False)

    def _top_up(self, steps: int) -> None:
        while len(self._pending) < steps and (step := self.sampling.pull()) is not None:
            self._push(step)
            self._pending[self._pushed] = step
            self._pushed += 1

    def _wait(self) -> BatchResult:
        taken = self._feed.next(self._output, self._notify, self.config.timeout or math.inf)
        if taken is None:
            raise timed_out(self.config)
        number, loaded = taken
        if isinstance(loaded, Error) and not isinstance(loaded, SampleError):
            raise loaded  # The engine's own failure, which every later step would have too.
        if loaded == {}:
            del self._pending[number]
            return self._opened.pop(number)
        started = time.perf_counter()
        result = self._open(number, loaded)
        del self._pending[number]
        # A training step leaves the CPU's caches cold. This batch has warmed them, so unpack more.
        if time.perf_counter() - started < _QUICK_SECONDS:
            for number, fields in self._feed.take_ahead(self._output, _STEPS_AT_ONCE):
                self._opened[number] = self._open(number, fields)
        return result

    def _open(self, number: int, loaded: Any) -> BatchResult:
        step = self._pending[number]
        samples = count(self.config, step.keys, self._whole)
        return capture_result(step.number, samples, lambda: self._unwrap(step, loaded))

    def _notify(self, reports: list[str], pool: _native.WorkerProcesses | None) -> None:
        for report in reports:
            log.warning("%s", report)

    @abc.abstractmethod
    def _push(self, step: Step) -> None: ...

    @abc.abstractmethod
    def _unwrap(self, step: Step, loaded: Any) -> Any: ...


class ProcessRoute(ScheduledRoute):
    """Loads a map-style dataset in worker processes."""

    def __init__(self, config: Config) -> None:
        owner = type(config.dataset).__name__
        # The engine needs only the names, since the workers call the dataset themselves.
        self._dataset = by_index(ENDLESS, owner, None).map(_Named(f"{owner}.__getitem__"))
        super().__init__(config, self._dataset._native, "collating_process")
        self._processes: ProcessLauncher | None = None

    def begin(self, position: Position) -> None:
        super().begin(position)
        if self._processes is None:
            self._processes = launcher_for(self.config, self.sampling.position)
        self._processes.fill(self._feed.process_pool())

    def top_up(self, held: int = 0) -> None:
        super().top_up(held)
        # Let finished workers exit during the last training steps, rather than after them.
        is_ending = self.sampling.exhausted and not self.config.persistent
        if is_ending and self._feed.has_loaded_all() and (pool := self._feed.process_pool()):
            pool.dismiss()

    def end(self, wait: bool = False) -> None:
        super().end()
        if not self.config.persistent:
            self._feed.renew_workers()
            self._reap(wait)

    def close(self) -> None:
        super().close()
        self._reap(False)

    def _reap(self, wait: bool) -> None:
        processes = self._processes
        self._processes = None
        if processes is not None:
            processes.reap(wait)

    def _notify(self, reports: list[str], pool: _native.WorkerProcesses | None) -> None:
        if self._processes is not None:
            self._processes.notify(reports, pool)

    def _indices(self, step: Step) -> list[int] | None:
        """The step's samples, unless their keys must be pickled."""
        keys = step.keys[0] if self._whole and self.config.batched else step.keys
        return keys if type(keys) is list and are_indices(keys) and max(keys) < ENDLESS else None

    def _push(self, step: Step) -> None:
        seeds = self.sampling.seeds(step)
        if (indices := self._indices(step)) is not None:
            # One call may load all of them. The engine still counts each as a sample.
            seeds *= len(indices) // len(seeds)
            self._feed.push(step.position, indices, [], self._whole, seeds)
        else:
            positions = list(range(step.position, step.position + len(step.keys)))
            keys = [_pickling.dump_object(key) for key in step.keys]
            self._feed.push(step.position, positions, keys, self._whole, seeds)

    def _unwrap(self, step: Step, loaded: Any) -> Any:
        if not isinstance(loaded, BaseException):
            return _pickling.unpack(list(loaded.values()))
        if not isinstance(loaded, SampleError):
            raise exited(loaded)
        if loaded.__cause__ is not None:
            raise loaded.__cause__
        key = loaded.index
        if self._whole:
            key = step.keys[0]
        elif self._indices(step) is None:
            key = step.keys[loaded.index - step.position]
        reason = loaded._reason or loaded
        where = f"dataset index {reprlib.repr(key)}"
        if loaded.op == "collate":
            where = f"the batch of {reprlib.repr(step.keys)}"
        raise WorkerError(f"{loaded.op} failed on {where}: {reason}", str(key), key, loaded.op)


class WorkerError(SampleError, RuntimeError):
    """A sample killed its workers. It is a RuntimeError, as torch raises when a worker dies."""


def exited(error: BaseException) -> BaseException:
    """A worker's SystemExit must not end the training process as if all were well."""
    if isinstance(error, Exception):
        return error
    failure = WorkerError(f"the dataset raised {error!r} in a worker process")
    failure.__cause__ = error
    return failure


class _Named:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        raise AssertionError("only worker processes load these samples")


class NativeRoute(ScheduledRoute):
    """Loads a fully lowered dataset on threads. A batch that fails is retried in Python."""

    def __init__(self, config: Config, lowering: Lowering, dataset: Dataset) -> None:
        native = dataset._native
        if config.device is not None:
            native, self.device_ops = _device.split_off(native, resize=False)
        if config.cache is not None and lowering.has_files:
            native = native.cached_in(config.cache.native)
        super().__init__(config, native, "thread")
        self.lowering = lowering
        self._output = _output.named("torch")
        self._fallbacks = 0
        self._files = list(lowering.base.samples) if lowering.has_files else None

    def is_current(self, lowering: Lowering) -> bool:
        """Whether it has the same files and ops. Arrays never match, as they may have changed."""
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
        return {"python_fallbacks": self._fallbacks}

    def _push(self, step: Step) -> None:
        indices = self.lowering.base_indices(step.keys) or [0]
        self._feed.push(step.position, indices, [], False, self.sampling.seeds(step))

    def _unwrap(self, step: Step, loaded: Any) -> Any:
        is_loaded = not isinstance(loaded, BaseException) and not isinstance(loaded["image"], list)
        if is_loaded and (len(loaded["label"]) > 1 or self.lowering.base_indices(step.keys)):
            return loaded
        self._fallbacks += 1
        fetcher = Fetcher(self.config.dataset, self.config.collate_fn, batched=True, native=True)
        return fetcher.batch(step.keys, self.sampling.seeds(step))
