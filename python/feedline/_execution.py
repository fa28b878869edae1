"""Where a loader's steps run: on its workers, and for the last ones on its device."""

import dataclasses
from typing import Any

from feedline import _batching, _caching, _callables, _device, _members, _native
from feedline._dataset import Dataset, Identities, identify, user_parts
from feedline._errors import ArgumentError
from feedline._processes import Processes
from feedline._stream import Shelf, Stream
from feedline._stream_engine import StreamEngine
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
        _callables.seed_globals_from_now()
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
        cluster: Workers | None,
    ) -> None:
        self.shelf = Shelf()
        whole = dataset.over(self.shelf) if isinstance(dataset, Stream) else dataset
        # What the workers make.
        self.dataset = whole._native.with_batch_ops(_batching.native_batch_ops(batch_ops))
        if (pad := _batching.native_pad(collate)) is not None:
            self.dataset = self.dataset.padded(pad)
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
            self.mover = _device.JaxMover(device)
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
        self.processes = Processes(work, self._parts)
        self.actors = (
            None if cluster is None else Actors(cluster, work.for_actor, self.dataset, self._parts)
        )

    def warn_of_held_generators(self) -> None:
        for part in self._parts.items():
            _members.warn_of_held_generator(*part)
