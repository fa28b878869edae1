"""Lowers the `collate_fn` that applies torchvision's MixUp and CutMix to native batch ops.

A function can only be recognized by its bytecode. This recognizes just the idiom of torchvision's
documentation and reference scripts: `return transform(*default_collate(batch))`.
"""

import dis
import functools
import inspect
import types
from typing import Any

from torch.utils.data import default_collate

from feedline import ops
from feedline._errors import ArgumentError
from feedline.torch import _transforms
from feedline.torch._equivalents import ON_BATCHES, NotNative

# These opcodes depend on how the two names are bound, and not on what the function does.
_BOOKKEEPING = {"RESUME", "COPY_FREE_VARS", "PUSH_NULL", "PRECALL", "NOP"}
_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}


def _idiom(batch: Any) -> Any:
    return print(*default_collate(batch))


def _bytecode(function: Any) -> tuple[list[Any], list[list[str]]]:
    """Its instructions without the outer names that it loads, and those names, split at dots."""
    opcodes: list[Any] = []
    names: list[list[str]] = []
    for instruction in dis.get_instructions(function):
        if instruction.opname in _LOADS:
            opcodes.append(None)
            names.append([instruction.argval])
        elif instruction.opname in _ATTRIBUTES and opcodes[-1:] == [None]:
            names[-1].append(instruction.argval)
        elif instruction.opname not in _BOOKKEEPING:
            opcodes.append((instruction.opname, instruction.arg))
    return opcodes, names


def lower(collate_fn: Any) -> list[ops.Op]:
    """The ops that `collate_fn` applies after `default_collate`. Empty unless all are native."""
    if type(collate_fn) is not types.FunctionType:
        return []
    opcodes, names = _bytecode(collate_fn)
    if opcodes != _bytecode(_idiom)[0]:
        return []
    try:
        known = collate_fn.__globals__ | dict(inspect.getclosurevars(collate_fn).nonlocals)
        transform, collate = (
            functools.reduce(inspect.getattr_static, rest, known.get(name)) for name, *rest in names
        )
        lowered = _transforms.equivalents(transform, "batch", ON_BATCHES)
    except (NotNative, ArgumentError, AttributeError, ValueError):
        return []
    return lowered if collate is default_collate else []
