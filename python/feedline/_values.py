"""Converts tensors, PIL images and unusual arrays to the few types that the engine reads."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._errors import ArgumentError

_BUILT_IN = frozenset({bool, int, float, str, bytes})


class Bfloat16(NamedTuple):
    """A bfloat16 array, which NumPy has no type for."""

    bits: NDArray[np.int16]


def native_form(value: Any, copy_tensors: bool = False) -> Any:
    """Returns `value` as a contiguous array if it is numeric, and otherwise unchanged.

    With `copy_tensors`, a tensor is copied. torch may move a tensor's memory, as `share_memory_`
    does, which would leave a long-lived view of it dangling.
    """
    if type(value) in _BUILT_IN:
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", copy=copy_tensors)
        if value.dtype == torch.bfloat16:
            return Bfloat16(_contiguous(value.view(torch.int16).numpy()))
    if not (hasattr(value, "__array__") or hasattr(type(value), "__array_interface__")):
        return value
    if hasattr(value, "mask") and isinstance(value, np.ndarray):  # A plain array would lose it.
        return value
    array = np.asarray(value)
    if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
        return _contiguous(array)
    if array.dtype.name == "bfloat16":
        return Bfloat16(_contiguous(array).view(np.int16))
    return value


def column(name: str, values: Any) -> Any:
    """One argument of `from_arrays`, as an array or as a list with a value for each row."""
    whole = native_form(values, copy_tensors=True)
    if isinstance(whole, Bfloat16) or _is_numeric(whole):
        return whole
    is_array = hasattr(values, "__array__") and np.ndim(values) > 0
    if not (is_array or isinstance(values, Sequence)) or isinstance(values, str | bytes):
        raise ArgumentError(
            f"{name!r} must be an array or a list with a value per sample, "
            f"not {type(values).__name__}"
        )
    rows = [native_form(row, copy_tensors=True) for row in values]
    if all(type(row) is int for row in rows):
        # Left to itself, NumPy would round 64-bit ids into floats.
        low = min(rows, default=0)
        high = max(rows, default=0)
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return np.array(rows, dtype)
    elif all(type(row) in (bool, int, float, list, tuple, np.ndarray) for row in rows):
        with contextlib.suppress(ValueError):  # The rows may differ in shape.
            if _is_numeric(stacked := np.asarray(rows)):
                return stacked
    return rows


def copy_containers(value: Any) -> Any:
    """A copy of the lists, dicts, sets, arrays, tensors and PIL images in `value`.

    Other objects are shared.
    """
    if type(value) in (list, tuple):
        return type(value)(
            [item if type(item) in _BUILT_IN else copy_containers(item) for item in value]
        )
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.clone()
    image = getattr(sys.modules.get("PIL.Image"), "Image", ())
    return value.copy() if isinstance(value, (set, np.ndarray, image)) else value


def _is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8


def _contiguous(array: NDArray[Any]) -> NDArray[Any]:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")
