"""Copies batches to a device. The last ops run there, so that fewer bytes are transferred."""

import copy
import functools
import json
import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from feedline import _native
from feedline._device_ops import DeviceNormalize, DeviceOp, DeviceResize
from feedline._errors import ArgumentError

# Waits for a batch that is being copied, and returns it. Call it on the training thread.
PendingBatch = Callable[[], Any]


class Transfer(Protocol):
    def start(self, batch: Any) -> PendingBatch:
        """Starts copying `batch`, and returns immediately."""

    def move(self, array: Any) -> Any:
        """Copies one small array synchronously."""

    def describe(self) -> str: ...


def split_off(dataset: _native.Dataset, resize: bool) -> tuple[_native.Dataset, list[DeviceOp]]:
    """Splits `dataset` into the part that workers run and the last ops, which a device can run."""
    ops: list[DeviceOp] = []
    for kind in (DeviceNormalize, DeviceResize) if resize else (DeviceNormalize,):
        last = dataset.without_last_op()
        if kind is DeviceResize and _has_annotations(dataset):
            raise ArgumentError("device_resize would leave the boxes and masks as they are")
        params = json.loads(last[2]) if last is not None and last[1] == kind.name else None
        if params is not None and isinstance(params["field"], list):
            if resize:
                raise ArgumentError("device_resize takes ops on one image, not field=[...]")
        elif last is not None and params is not None:
            dataset = last[0]
            masks = [name for name, own, *_ in json.loads(dataset.schema(False)) if own == "mask"]
            ops.insert(0, kind(params, masks))
        elif kind is DeviceResize:
            raise ArgumentError("device_resize needs a Resize as the last op, or before Normalize")
    return dataset, ops


def _has_annotations(dataset: _native.Dataset) -> bool:
    return any(
        kind in ("boxes", "mask") or _native.is_annotation(name, shape, kind == "object")
        for name, kind, _, shape, _ in json.loads(dataset.schema(True))
    )


def torch_device(device: Any) -> Any:
    import torch

    try:
        device = torch.device(device)
        # This resolves which GPU "cuda" means, since the copy thread has its own current device.
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ArgumentError(f"device={device!r} cannot be used: {error}") from None


@functools.cache
def _side_stream(device: Any) -> Any:
    """One stream per device. torch caches freed memory by stream, so new ones would waste some."""
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        mapped = {name: map_leaves(function, value) for name, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return mapped
        batch = copy.copy(batch)
        batch.update(mapped)
        return batch
    if isinstance(batch, tuple) and hasattr(batch, "_fields") and not hasattr(batch, "to"):
        return type(batch)(*(map_leaves(function, item) for item in batch))
    if type(batch) in (list, tuple):
        return type(batch)(map_leaves(function, item) for item in batch)
    return function(batch)


class DevicePrefetcher:
    """Keeps one batch ahead on the device, so that its copy overlaps with the training step."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer
        self._ahead: PendingBatch | None = None

    def get(self, batch: Any, following: Any, *, is_prefetched: bool) -> Any:
        """Returns `batch` on the device, and starts copying `following` unless that is None.

        `is_prefetched` says that this batch was the `following` of the previous call.
        """
        pending = self._ahead if is_prefetched and self._ahead else self.transfer.start(batch)
        self._ahead = None if following is None else self.transfer.start(following)
        return pending()

    def clear(self) -> None:
        self._ahead = None


class _CopyThread:
    """A single thread. It does not survive a fork, so each process starts its own."""

    def __init__(self, uses_gpu: bool) -> None:
        self._uses_gpu = uses_gpu
        self._pool: tuple[int, ThreadPoolExecutor] | None = None

    def submit(self, function: Callable[[Any], Any], batch: Any) -> PendingBatch:
        if self._pool is None or self._pool[0] != os.getpid():
            import torch

            torch.get_num_threads()  # Fixes this thread's count before the new one sets its own.
            # Copying into pinned memory must not take cores from the workers.
            limit = (lambda: torch.set_num_threads(1)) if self._uses_gpu else None
            self._pool = os.getpid(), ThreadPoolExecutor(1, "feedline-device", limit)
        return self._pool[1].submit(function, batch).result


class PinMemoryTransfer:
    """Copies batches into pinned memory, as torch's `pin_memory=True` does."""

    def __init__(self) -> None:
        import torch

        self._thread = _CopyThread(True)
        self._index = torch.accelerator.current_device_index()

    def start(self, batch: Any) -> PendingBatch:
        return self._thread.submit(self._pin, batch)

    def move(self, array: Any) -> Any:
        return array.pin_memory()

    def describe(self) -> str:
        return "batches are pinned on a thread, one ahead"

    def _pin(self, batch: Any) -> Any:
        import torch
        from torch.utils.data._utils.pin_memory import pin_memory

        torch.accelerator.set_device_index(self._index)
        return pin_memory(batch)  # type: ignore[no-untyped-call]


class TorchTransfer:
    """Pins and copies batches, and applies the device ops, on its own thread and CUDA stream."""

    def __init__(self, device: Any, ops: Sequence[DeviceOp]) -> None:
        self._device = torch_device(device)
        self._ops = ops
        is_cuda = self._device.type == "cuda"
        self._stream = _side_stream(self._device) if is_cuda else None
        self._thread = _CopyThread(is_cuda)

    def start(self, batch: Any) -> PendingBatch:
        sent = self._thread.submit(self._send, batch)
        return lambda: self._receive(*sent())

    def move(self, array: Any) -> Any:
        return array.to(self._device, non_blocking=self._stream is not None)

    def describe(self) -> str:
        how = "through pinned memory on a side stream" if self._stream else "on a thread"
        there = f"; on the device: {' > '.join(op.name for op in self._ops)}" if self._ops else ""
        return f"batches go to {self._device} {how}, one ahead{there}"

    def _send(self, batch: Any) -> tuple[Any, Any]:
        import torch

        if self._stream is None:
            return self._move(batch), None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return self._move(batch), self._stream.record_event()

    def _move(self, batch: Any) -> Any:
        import torch

        def move(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            # torch reuses a pinned block only once the copy out of it has finished.
            if self._stream is not None and value.is_cpu and value.layout == torch.strided:
                return value.pin_memory().to(self._device, non_blocking=True)
            return value.to(self._device)

        batch = map_leaves(move, batch)
        for op in self._ops if isinstance(batch, dict) else ():
            op.apply(batch)
        return batch

    def _receive(self, batch: Any, copied: Any) -> Any:
        import torch

        stream = None if copied is None else torch.cuda.current_stream(self._device)
        if stream is not None:
            stream.wait_event(copied)

        def adopt(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                # The tensors inside such an object are hidden, so it is copied on this stream.
                moved = value.to(self._device) if callable(getattr(value, "to", None)) else None
                return value if moved is None else moved
            if stream is not None:
                value.record_stream(stream)  # Keeps the side stream from reusing it too early.
            return value

        return map_leaves(adopt, batch)
