"""The route for an iterable dataset on worker processes, each of which iterates its own copy."""

import json
import math
import warnings
from typing import Any

from feedline import _introspection, _native, _pickling, _rng
from feedline._errors import SampleError, explain_line
from feedline._processes import ProcessLauncher
from feedline.torch._config import Config
from feedline.torch._map_routes import WorkerError, exited, timed_out
from feedline.torch._position import Position
from feedline.torch._routes import BatchResult, Route
from feedline.torch._worker import launcher_for


class IterableProcessRoute(Route):
    def __init__(self, config: Config, earlier: Route | None) -> None:
        super().__init__(config)
        inherited = earlier._queues if isinstance(earlier, IterableProcessRoute) else None
        self._queues: _native.WorkerQueues = _native.WorkerQueues(
            config.workers, config.prefetch_factor, config.in_order, inherited
        )
        self._processes: ProcessLauncher | None = None
        self._may_warn = config.workers > 1
        # Hugging Face's iterables use their generators only to shuffle.
        is_known = type(config.dataset).__module__.startswith("datasets.")
        if config.worker_init_fn is None and not is_known:
            _warn_of_held_generator(config.dataset)

    def begin(self, position: Position) -> None:
        config = self.config
        super().begin(position)
        position = self.sampling.position
        position.taken = position.taken or [0] * config.workers
        position.checks = position.checks or [None] * config.workers
        self._step = position.yielded
        self._queues.begin(position.reuse, position.taken, position.turn)
        if self._processes is None:
            self._processes = launcher_for(config, position)
        self._notify = self._processes.notify
        self._notify([], self._queues.process_pool())

    def take(self) -> BatchResult | None:
        try:
            result = self._take(self.config.timeout or math.inf)
        except StopIteration:
            self.sampling.exhausted = True
            return None
        if result is None:
            raise timed_out(self.config)
        return result

    def take_ready(self) -> BatchResult | None:
        try:
            return self._take(0)
        except StopIteration:
            return None

    def end(self, wait: bool = False) -> None:
        if not self.config.persistent:
            self.close(wait)

    def close(self, wait: bool = False) -> None:
        self._queues.close()
        if self._processes is not None:
            self._processes.reap(wait)

    def stats(self) -> dict[str, Any]:
        return {"workers": self.config.workers, "processes": json.loads(self._queues.stats())}

    def explain(self) -> str:
        how = "in turn" if self.config.in_order else "as they come"
        workers = f"{self.config.workers} worker processes each iterate a copy"
        return explain_line("Engine", f"{workers}, and their batches are taken {how}")

    def _take(self, timeout: float) -> BatchResult | None:
        if (taken := self._queues.next(self._notify, timeout)) is None:
            return None
        (worker, loaded) = taken
        step = self._step
        self._step += 1
        if isinstance(loaded, BaseException):
            return BatchResult(step, 0, None, _own_error(loaded, worker), worker)
        batch, samples, knows_worker, first = _pickling.unpack(loaded)
        if first is not None:
            self._check_first_batch(worker, first, knows_worker)
        return BatchResult(step, samples, batch, None, worker)

    def _check_first_batch(self, worker: int, digest: int, knows_worker: bool) -> None:
        config = self.config
        firsts = self.sampling.position.checks
        name = type(config.dataset).__name__
        earlier = firsts[worker]
        is_repeat = earlier is None and digest in firsts
        firsts[worker] = digest
        if earlier not in (None, digest):
            warnings.warn(
                f"{name} was read again for worker {worker}, but began differently, so the rest of "
                "this epoch may repeat or miss samples",
                stacklevel=2,
            )
        if self._may_warn and not knows_worker and (is_repeat or config.worker_init_fn is None):
            self._may_warn = False
            warnings.warn(
                f"{name} does not ask get_worker_info() which worker it is in, so each of the "
                f"{config.workers} workers gives all of its samples",
                stacklevel=2,
            )


def _warn_of_held_generator(dataset: Any) -> None:
    """It is not reseeded, as in torch, since workers may rely on it to shuffle shards alike."""
    for path, _ in _introspection.find("dataset", dataset, _rng.is_held_generator):
        warnings.warn(
            f"{path} is a random generator of which each worker has a copy, so its values repeat. "
            "For augmentation, use the global generators, or seed it in worker_init_fn",
            stacklevel=2,
        )
        break


def _own_error(error: BaseException, worker: int) -> BaseException:
    if not isinstance(error, SampleError):
        return exited(error)
    if error.__cause__ is None:
        return WorkerError(f"the iterable failed at {error._reason or error}", op=error.op)
    error.__cause__.add_note(f"It was raised in worker {worker}")
    return error.__cause__
