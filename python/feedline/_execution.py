"""Where a loader's steps run: on its workers, and for the last ones on its device."""

import dataclasses
from typing import Any

from feedline import _batching, _caching, _callables, _device, _members, _native
from feedline._dataset import Dataset, Identities, callbacks_in, identify
from feedline._errors import ArgumentError
from feedline._processes import Processes
from feedline._stream import Shelf, Stream
from feedline._stream_engine import StreamEngine

Engine = _native.Loader | StreamEngine


@dataclasses.dataclass
class _Work:
    """What a worker process does."""

    dataset: Dataset
    shelf: Shelf
    device_ops: int
    store: _caching.Store | None
    identities: Identities

    def __call__(self, parent: _native.Parent, number: int) -> None:
        native = self.dataset._native
        for _ in range(self.device_ops):
            native = (native.without_last_op() or [native])[0]
        if self.store is not None:
            identify(self.dataset, self.store, self.identities)
            native = native.cached_in(self.store.native)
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
        identities: Identities = []
        if store is not None:
            identities = identify(whole, store)
            self.dataset = self.dataset.cached_in(store.native)
        self._parts = _user_parts(whole)
        work = _Work(whole, self.shelf, len(ops), store, identities)
        self.processes = Processes(work, self._parts)

    def warn_of_held_generators(self) -> None:
        for part in self._parts.items():
            _members.warn_of_held_generator(*part)


def _user_parts(dataset: Dataset) -> dict[str, Any]:
    """The user's objects and callables in `dataset`, by name."""
    parts = {}
    for callback in callbacks_in(dataset):
        function = callback.function
        if isinstance(function, _callables.Lender):
            parts[callback.name.removesuffix(".__getitem__")] = function.obj
        else:
            parts[f"the step {callback.name}"] = function
    return parts
