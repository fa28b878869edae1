"""Where a loader's steps run: on its workers, and for the last ones on its device."""

import contextlib
import dataclasses
from typing import Any

from feedline import _batching, _caching, _callables, _device, _forking, _jax, _native
from feedline._dataset import Dataset
from feedline._errors import ArgumentError, log
from feedline._processes import Processes
from feedline._stream import Shelf, Stream
from feedline._stream_engine import StreamEngine
from feedline._user_code import (
    Executor,
    Identities,
    identify,
    isolated,
    may_change,
    runs_user_code,
    user_parts,
)
from feedline.ray._actors import Actors
from feedline.ray._workers import Workers

Engine = _native.Loader | StreamEngine


@dataclasses.dataclass
class _Work:
    """What a worker process or an actor does."""

    dataset: Dataset
    shelf: Shelf
    device_ops: int
    store: _caching.Store | None
    identities: Identities

    def native(self, *, travels: bool = False) -> _native.Dataset:
        native = self.dataset._native
        for _ in range(self.device_ops):
            native = (native.without_last_op() or [native])[0]
        if travels:
            native = native.for_travel()
        if self.store is not None:
            identify(self.dataset, self.store, self.identities)
            native = native.cached_in(self.store.native)
        return native

    def for_actor(self) -> list[_native.Dataset]:
        return [self.native(travels=True)]

    def __call__(self, parent: _native.Parent, number: int) -> None:
        native = self.native()
        _callables.seed_from_now()
        parent.serve_samples(native, self.shelf.receive)


class Execution:
    def __init__(
        self,
        dataset: Dataset,
        output: str,
        device: Any,
        device_resize: bool,
        store: _caching.Store | None,
        collate: Any,
        batch_ops: Any,
        executor: Executor,
    ) -> None:
        cluster = executor if isinstance(executor, Workers) else None
        self.shelf = Shelf()
        whole = dataset.over(self.shelf) if isinstance(dataset, Stream) else dataset
        # What the workers make.
        self.dataset = whole._native.with_batch_ops(_batching.native_batch_ops(batch_ops))
        if (pad := _batching.native_pad(collate)) is not None:
            self.dataset = self.dataset.padded(pad)
        elif callable(collate):
            self.dataset = self.dataset.collated_by_user()
        self.mover: _device.Mover | None = None
        ops: list[Any] = []
        if device is not None and output == "torch":
            if collate is None:
                self.dataset, ops = _device.split_off(self.dataset, device_resize)
            elif device_resize:
                raise ArgumentError("device_resize cannot go with collate, which comes after it")
            self.mover = _device.TorchMover(device, ops)
        elif device_resize:
            raise ArgumentError("device_resize needs output='torch' and a device")
        elif device is not None and output == "jax":
            self.mover = _jax.JaxMover(device)
        elif device is not None:
            raise ArgumentError(f"device needs output='torch' or 'jax', not {output!r}")
        if cluster is not None:
            self.dataset = self.dataset.for_travel()
        identities: Identities = []
        if store is not None:
            identities = identify(whole, store)
            self.dataset = self.dataset.cached_in(store.native)
        self._parts = user_parts(whole)
        work = _Work(whole, self.shelf, len(ops), store, identities)
        self._whole, self._executor = whole, executor
        self.runs_user_code = runs_user_code(whole)
        self.may_change = may_change(whole)
        # Why Python code runs on the calling thread, if that was not asked for.
        self.obstacle: str | None = None
        context = None
        if executor == "auto" and self.runs_user_code:
            context = _forking.default_context(self._parts)
            self.obstacle = _forking.obstacle(self._parts) if context is _forking.FORK else None
        self.processes = Processes(work, self._parts, context)
        self._beside_actors = contextlib.ExitStack()
        self.actors = (
            None if cluster is None else Actors(cluster, work.for_actor, self.dataset, self._parts)
        )

    def options(self, workers: int | None, timeout: float | None) -> dict[str, Any]:
        """The engine's `executor` and `workers`."""
        if self.obstacle is not None and workers != 0:
            advice = "if it is thread-safe, pass executor='thread'"
            if timeout is not None:
                raise ArgumentError(f"timeout needs workers, but {self.obstacle}; {advice}")
            log.warning(
                "%s, so samples are loaded on the training thread; %s", self.obstacle, advice
            )
            workers = 0
        is_chosen = self._executor == "auto" and self.runs_user_code
        in_processes = is_chosen or self._executor == "process"
        return {"executor": "process" if in_processes else "thread", "workers": workers}

    def scanning(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the engine may go through the dataset for its lengths or its classes."""
        local = "auto" if isinstance(self._executor, Workers) else self._executor
        return isolated([self._whole], local)

    def refresh_actors(self, loader: _native.Loader) -> None:
        """Lets the actors, and the threads beside them, see the user's objects as they are now."""
        if self.actors is not None:
            self._beside_actors.close()
            self._beside_actors.enter_context(isolated([self._whole]))
            self.actors.refresh(loader)

    def close(self) -> None:
        self.processes.reap()
        self._beside_actors.close()
        if self.actors is not None:
            self.actors.close()
