"""Serializes objects between processes, as a header followed by out-of-band large arrays."""

import contextlib
import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import _native
from feedline._instances import subclasses

Part = NDArray[np.uint8]

# Smaller arrays stay in the header. The engine puts larger ones in shared memory.
MIN_OUT_OF_BAND_BYTES = 32 << 10


def pack(value: Any) -> list[Part]:
    """Serializes `value`. The parts refer to its memory, without a copy."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if plain := _native.pack_plain(value, tensor, MIN_OUT_OF_BAND_BYTES):
        return plain
    parts: list[Part] = []
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=out_of_band(parts, MIN_OUT_OF_BAND_BYTES)).dump(value)
    return [np.frombuffer(file.getvalue(), np.uint8), *parts]


def out_of_band(parts: list[Part], min_bytes: int) -> Callable[[pickle.PickleBuffer], bool]:
    """A `buffer_callback` for pickle that moves buffers of `min_bytes` or more to `parts`."""

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= min_bytes:
            parts.append(np.frombuffer(raw, np.uint8))
        return raw.nbytes < min_bytes

    return is_in_band


def unpack(parts: Sequence[Part]) -> Any:
    """Deserializes a value, whose large arrays are views of `parts`."""
    if parts[0][0] != pickle.PROTO[0]:
        return _native.unpack_plain(parts[0], parts[1:])
    return pickle.loads(parts[0].data, buffers=parts[1:])


def dump_object(value: Any) -> bytes:
    file = io.BytesIO()
    _ForkPickler(file, 5).dump(value)
    return file.getvalue()


load_object = pickle.loads


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is a plain, strided CPU tensor without autograd state."""
    return bool(
        tensor.is_cpu
        and tensor.layout == sys.modules["torch"].strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


class _Pickler(pickle.Pickler):
    """torch's own pickling is slow, and writes all of the storage that a tensor is a view of."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return NotImplemented
        kind = type(value)
        attributes = value.__dict__
        if kind is not torch.Tensor:
            hooks = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")
            own = any(getattr(kind, hook) is not getattr(torch.Tensor, hook) for hook in hooks)
            if own or getattr(kind, "__slots__", None):
                return NotImplemented
            value = value.as_subclass(torch.Tensor)
        if value.layout != torch.strided and kind is torch.Tensor and value.is_cpu:
            return _reduce_sparse(value)
        if not is_dense(value):
            return NotImplemented
        axes = None
        if not value.is_contiguous():  # A layout such as channels_last is kept.
            order = sorted(range(value.ndim), key=value.stride, reverse=True)
            if value.permute(order).is_contiguous():
                value = value.permute(order)
                axes = np.argsort(order).tolist()
            value = value.contiguous()
        try:
            numbers = value.numpy()
            view = None
        except (TypeError, RuntimeError):  # NumPy lacks the type, or it is a lazy conjugate.
            flat = value.new_empty(value.numel()).copy_(value.flatten())
            numbers = flat.view(torch.uint8).numpy()
            view = (value.dtype, value.shape)
        array = numbers.shape, numbers.dtype.char, pickle.PickleBuffer(numbers)
        is_plain = not (view or axes or attributes) and kind is torch.Tensor
        return _tensor, (array,) if is_plain else (array, view, axes, kind, attributes)


class _ForkPickler(_Pickler):
    """Pickles local classes by address: they cannot be imported, but a fork keeps the address."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return _local_class, (id(value), value.__qualname__)
        return super().reducer_override(value)


@functools.lru_cache(64)
def _local_class(address: int, name: str) -> type:
    for kind in subclasses(object):
        if id(kind) == address and kind.__qualname__ == name:
            return kind
    raise pickle.UnpicklingError(
        f"the class {name} exists only in another process; define it at the top of a module"
    )


def _reduce_sparse(tensor: Any) -> Any:
    """torch keeps every sparse tensor that it unpickles, until its own `load` next runs."""
    torch = sys.modules["torch"]
    if tensor.is_sparse:
        parts: tuple[Any, ...] = tensor._indices(), tensor._values()
        options = {"is_coalesced": tensor.is_coalesced()}
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = (tensor.crow_indices(), tensor.col_indices(), tensor.values())
        options = {}
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
        options = {}
    else:
        return NotImplemented
    make = torch.sparse_coo_tensor if tensor.is_sparse else torch.sparse_compressed_tensor
    options |= {"check_invariants": False} | ({} if tensor.is_sparse else {"layout": tensor.layout})
    return functools.partial(make, **options), (*parts, tensor.shape)


def _tensor(
    array: tuple[Any, ...],
    view: tuple[Any, Any] | None = None,
    axes: list[int] | None = None,
    kind: Any = None,
    attributes: dict[str, Any] | None = None,
) -> Any:
    tensor = (sys.modules.get("torch") or __import__("torch")).from_numpy(np.ndarray(*array))
    if view is not None:
        dtype, shape = view
        tensor = (
            tensor.view(dtype).view(shape) if len(tensor) else tensor.new_empty(shape, dtype=dtype)
        )
    if kind is not None:
        tensor = (tensor.permute(axes) if axes else tensor).as_subclass(kind)
        tensor.__dict__.update(attributes or {})
    return tensor


class WorkerTraceback(Exception):
    """The cause of an exception from a worker process, which shows where it was raised there."""


def dump_exception(error: BaseException) -> bytes:
    whole = None
    with contextlib.suppress(Exception):  # Many exception classes do not survive pickling.
        copy = pickle.loads(pickled := pickle.dumps(error))
        whole = pickled if type(copy) is type(error) and str(copy) == str(error) else None
    attributes = {}
    for name, value in {"args": error.args, **vars(error)}.items():
        with contextlib.suppress(Exception):
            attributes[name] = pickle.dumps(value)
    classes = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
    text = "".join(traceback.format_exception(error)).rstrip()
    return pickle.dumps((whole, classes, attributes, str(error), text))


def load_exception(data: bytes) -> BaseException:
    """Rebuilds an exception with its own class, or else its nearest base that is known here."""
    whole, classes, attributes, message, text = pickle.loads(data)
    try:
        error: BaseException = pickle.loads(whole)
    except Exception:
        known = {(kind.__module__, kind.__qualname__): kind for kind in subclasses(BaseException)}
        error = _blank([known[name] for name in classes if name in known])
        error.args = (message,)
    for name, value in attributes.items():
        with contextlib.suppress(Exception):
            setattr(error, name, pickle.loads(value))
    error.__cause__ = WorkerTraceback(f"in the worker process\n{text}")
    return error


def _blank(classes: list[type[BaseException]]) -> BaseException:
    for kind in classes:
        with contextlib.suppress(Exception):
            return kind.__new__(kind)
    return Exception()
