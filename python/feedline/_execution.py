"""Decides where a loader's transforms run: on threads, processes or actors, and on its device."""

import contextlib
import dataclasses
from typing import Any

from feedline import _batching, _caching, _callables, _device, _forking, _jax, _native, _pillow
from feedline._dataset import Dataset
from feedline._errors import ArgumentError, log
from feedline._processes import ProcessLauncher
from feedline._stream import ItemBuffer, Stream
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
    """What a worker process or a Ray actor needs to load samples."""

    dataset: Dataset
    buffer: ItemBuffer
    device_ops: int
    store: _caching.CacheHandle | None
    identities: Identities
    accelerates: bool

    def native(self, *, is_remote: bool = False) -> _native.Dataset:
        native = self.dataset._native
        for _ in range(self.device_ops):
            native = (native.without_last_op() or [native])[0]
        if is_remote:
            native = native.for_actors()
        if self.store is not None:
            identify(self.dataset, self.store, self.identities)
            native = native.cached_in(self.store.native)
        return native

    def for_actor(self) -> list[_native.Dataset]:
        return [self.native(is_remote=True)]

    def __call__(self, parent: _native.Parent, number: int) -> None:
        native = self.native()
        _callables.seed_permanently()
        if self.accelerates:
            _pillow.enable()
        parent.serve_samples(native, self.buffer.receive)


class Execution:
    """The dataset as the workers see it, and the processes, actors and device that run it."""

    def __init__(
        self,
        dataset: Dataset,
        output: str,
        device: Any,
        device_resize: bool,
        store: _caching.CacheHandle | None,
        collate: Any,
        batch_ops: Any,
        executor: Executor,
        native: bool,
    ) -> None:
        cluster = executor if isinstance(executor, Workers) else None
        self.buffer = ItemBuffer()
        full_dataset = dataset.over(self.buffer) if isinstance(dataset, Stream) else dataset
        # What the workers load.
        self.dataset = full_dataset._native.with_batch_ops(_batching.native_batch_ops(batch_ops))
        if (pad := _batching.native_pad(collate)) is not None:
            self.dataset = self.dataset.padded(pad)
        elif callable(collate):
            self.dataset = self.dataset.collated_by_user()
        self.transfer: _device.Transfer | None = None
        ops: list[Any] = []
        if device is not None and output == "torch":
            if collate is None:
                self.dataset, ops = _device.split_off(self.dataset, device_resize)
            elif device_resize:
                raise ArgumentError("device_resize cannot go with collate, which comes after it")
            self.transfer = _device.TorchTransfer(device, ops)
        elif device_resize:
            raise ArgumentError("device_resize needs output='torch' and a device")
        elif device is not None and output == "jax":
            self.transfer = _jax.JaxTransfer(device)
        elif device is not None:
            raise ArgumentError(f"device needs output='torch' or 'jax', not {output!r}")
        if cluster is not None:
            self.dataset = self.dataset.for_actors()
        identities: Identities = []
        if store is not None:
            identities = identify(full_dataset, store)
            self.dataset = self.dataset.cached_in(store.native)
        self._parts = user_parts(full_dataset)
        work = _Work(full_dataset, self.buffer, len(ops), store, identities, native)
        self._full_dataset = full_dataset
        self._executor = executor
        self.runs_user_code = runs_user_code(full_dataset)
        self.may_change = may_change(full_dataset)
        # Why Python code falls back to the training thread, if it does.
        self.fallback_reason: str | None = None
        context = None
        if executor == "auto" and self.runs_user_code:
            context = _forking.default_context(self._parts)
            self.fallback_reason = (
                _forking.fork_hazard(self._parts) if context is _forking.FORK else None
            )
        if native and self.runs_user_code and executor in ("auto", "process"):
            _pillow.prepare()
        self.processes = ProcessLauncher(work, self._parts, context)
        self._local_runners = contextlib.ExitStack()
        self.actors = (
            None if cluster is None else Actors(cluster, work.for_actor, self.dataset, self._parts)
        )

    def options(self, workers: int | None, timeout: float | None) -> dict[str, Any]:
        """The engine's `executor` and `workers`."""
        if self.fallback_reason is not None and workers != 0:
            advice = "if it is thread-safe, pass executor='thread'"
            if timeout is not None:
                raise ArgumentError(f"timeout needs workers, but {self.fallback_reason}; {advice}")
            log.warning(
                "%s, so samples are loaded on the training thread; %s", self.fallback_reason, advice
            )
            workers = 0
        is_chosen = self._executor == "auto" and self.runs_user_code
        in_processes = is_chosen or self._executor == "process"
        return {"executor": "process" if in_processes else "thread", "workers": workers}

    def scanning(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the engine may scan the dataset for its lengths or its classes."""
        local = "auto" if isinstance(self._executor, Workers) else self._executor
        return isolated([self._full_dataset], local)

    def refresh_actors(self, loader: _native.Loader) -> None:
        """Updates the actors and the local threads with the current state of the user's objects."""
        if self.actors is not None:
            self._local_runners.close()
            self._local_runners.enter_context(isolated([self._full_dataset]))
            self.actors.refresh(loader)

    def close(self) -> None:
        self.processes.reap()
        self._local_runners.close()
        if self.actors is not None:
            self.actors.close()
