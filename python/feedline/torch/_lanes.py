"""An iterable dataset on worker processes, each of which iterates its own copy."""

import json
import math
import warnings
from typing import Any

from feedline import _generators, _members, _native, _parcels
from feedline._errors import SampleError
from feedline._processes import Processes
from feedline.torch._position import Position
from feedline.torch._scheduled import WorkerError, exited, timed_out
from feedline.torch._setup import Setup
from feedline.torch._sources import Delivery, Source
from feedline.torch._worker import Work


class OnLanes(Source):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._lanes = _native.Lanes(setup.workers, setup.prefetch_factor, setup.in_order)
        self._processes: Processes | None = None
        self._may_warn = setup.workers > 1
        # The generators of Hugging Face's iterables only shuffle.
        is_known = type(setup.dataset).__module__.startswith("datasets.")
        if setup.worker_init_fn is None and not is_known:
            _warn_of_held_generator(setup.dataset)

    def begin(self, position: Position) -> None:
        setup = self.setup
        super().begin(position)
        position = self.order.position
        position.taken = position.taken or [0] * setup.workers
        position.checks = position.checks or [None] * setup.workers
        self._step = position.handed
        self._lanes.begin(position.reuse, position.taken, position.turn)
        if self._processes is None:
            work = Work.of(setup, position.base_seed or 0)
            self._processes = Processes(work, setup.user_parts(), setup.context)
        self._tell = self._processes.tell
        self._tell([], self._lanes.fleet())

    def take(self) -> Delivery | None:
        try:
            delivery = self._take(self.setup.timeout or math.inf)
        except StopIteration:
            self.order.exhausted = True
            return None
        if delivery is None:
            raise timed_out(self.setup)
        return delivery

    def take_ready(self) -> Delivery | None:
        try:
            return self._take(0)
        except StopIteration:
            return None

    def end(self, patiently: bool = False) -> None:
        if not self.setup.persistent:
            self.close(patiently)

    def close(self, patiently: bool = False) -> None:
        self._lanes.close()
        if self._processes is not None:
            self._processes.reap(patiently)

    def stats(self) -> dict[str, Any]:
        return {"workers": self.setup.workers, "processes": json.loads(self._lanes.stats())}

    def explain(self) -> str:
        how = "in turn" if self.setup.in_order else "as they come"
        workers = f"{self.setup.workers} worker processes each iterate a copy"
        return f"{'Engine':8}{workers}, and their batches are taken {how}"

    def _take(self, timeout: float) -> Delivery | None:
        if (taken := self._lanes.next(self._tell, timeout)) is None:
            return None
        (worker, made), step = taken, self._step
        self._step += 1
        if isinstance(made, BaseException):
            return Delivery(step, 0, None, _own_error(made, worker), worker)
        batch, samples, knows_worker, first = _parcels.unpack(made)
        if first is not None:
            self._check_first_batch(worker, first, knows_worker)
        return Delivery(step, samples, batch, None, worker)

    def _check_first_batch(self, worker: int, digest: int, knows_worker: bool) -> None:
        setup, firsts = self.setup, self.order.position.checks
        name, earlier = type(setup.dataset).__name__, firsts[worker]
        is_repeat = earlier is None and digest in firsts
        firsts[worker] = digest
        if earlier not in (None, digest):
            warnings.warn(
                f"{name} was read again for worker {worker}, but began differently, so the rest of "
                "this epoch may repeat or miss samples",
                stacklevel=2,
            )
        if self._may_warn and not knows_worker and (is_repeat or setup.worker_init_fn is None):
            self._may_warn = False
            warnings.warn(
                f"{name} does not ask get_worker_info() which worker it is in, so each of the "
                f"{setup.workers} workers gives all of its samples",
                stacklevel=2,
            )


def _warn_of_held_generator(dataset: Any) -> None:
    """It is left as under torch, since workers may rely on it to shuffle their shards alike."""
    for path, _ in _members.find("dataset", dataset, _generators.is_held_generator):
        warnings.warn(
            f"{path} is a random generator of which each worker has a copy, so its draws repeat. "
            "For augmentation, draw from the global generators, or seed it in worker_init_fn",
            stacklevel=2,
        )
        break


def _own_error(error: BaseException, worker: int) -> BaseException:
    if not isinstance(error, SampleError):
        return exited(error)
    if error.__cause__ is None:
        return WorkerError(f"the iterable failed at {str(error).partition('): ')[2]}", op=error.op)
    error.__cause__.add_note(f"It was raised in worker {worker}")
    return error.__cause__
