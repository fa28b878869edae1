"""The array libraries that batches can be handed to, without a copy."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import _checks
from feedline._errors import ArgumentError


class Output(NamedTuple):
    """How to turn a NumPy array into what the user asked for."""

    wrap: Callable[[NDArray[Any]], Any] | None
    wrap_bfloat16: Callable[[NDArray[np.int16]], Any]


def _require(module: str, problem: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ArgumentError(problem) from error


def _numpy_bfloat16(bits: NDArray[np.int16]) -> Any:
    problem = "NumPy needs ml_dtypes for bfloat16: pip install ml_dtypes, or use output='torch'"
    return bits.view(_require("ml_dtypes", problem).bfloat16)


NUMPY = Output(None, _numpy_bfloat16)


def named(name: str) -> Output:
    if _checks.choice("output", name, ("numpy", "torch")) == "numpy":
        return NUMPY
    torch = _require("torch", "output='torch' needs PyTorch: pip install torch")
    return Output(torch.from_numpy, lambda bits: torch.from_numpy(bits).view(torch.bfloat16))
