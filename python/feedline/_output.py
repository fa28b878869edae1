"""Zero-copy conversion of batches to NumPy, torch, JAX or TensorFlow arrays."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import _checks
from feedline._errors import ArgumentError


class Output(NamedTuple):
    """Functions that convert a NumPy array to the requested library's type."""

    wrap: Callable[[NDArray[Any]], Any] | None
    wrap_bfloat16: Callable[[NDArray[np.int16]], Any]


def require(module: str, problem: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ArgumentError(problem) from error


def _numpy_bfloat16(bits: NDArray[np.int16]) -> Any:
    problem = "NumPy needs ml_dtypes for bfloat16: pip install ml_dtypes, or use output='torch'"
    return bits.view(require("ml_dtypes", problem).bfloat16)


NUMPY = Output(None, _numpy_bfloat16)


def _torch() -> Output:
    torch = require("torch", "output='torch' needs PyTorch: pip install torch")
    return Output(torch.from_numpy, lambda bits: torch.from_numpy(bits).view(torch.bfloat16))


def require_jax() -> ModuleType:
    return require("jax", "output='jax' needs JAX: pip install jax")


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """Unless 64-bit types are enabled, JAX narrows them, and would wrap large integers around."""
    dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if narrow.dtype.kind in "iu" and not np.array_equal(array, narrow):
        raise ArgumentError(f"a batch has integers that do not fit {dtype}; set jax_enable_x64")
    return narrow


def _jax() -> Output:
    """Uncommitted arrays on the default device, which `jit` may move to its other arguments."""
    put = functools.partial(require_jax().device_put, may_alias=True)
    return Output(lambda array: put(_narrowed(array)), lambda bits: put(_numpy_bfloat16(bits)))


def _tensorflow() -> Output:
    tf = require("tensorflow", "output='tensorflow' needs TensorFlow: pip install tensorflow")

    def wrap(array: NDArray[Any]) -> Any:
        # TensorFlow's kernels abort on unaligned memory. Batches are aligned, but not `indices`.
        if array.ctypes.data % 64 or not array.size:
            return tf.constant(array)
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    return Output(wrap, lambda bits: tf.bitcast(wrap(bits), tf.bfloat16))


_OUTPUTS = {"numpy": lambda: NUMPY, "torch": _torch, "jax": _jax, "tensorflow": _tensorflow}


def named(name: str, device: Any = None) -> Output:
    output = _OUTPUTS[_checks.choice("output", name, list(_OUTPUTS))]()
    if name == "jax" and device is not None:  # Arrays go straight from the host to the device.
        return Output(_narrowed, _numpy_bfloat16)
    return output
