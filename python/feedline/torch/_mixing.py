"""The `collate_fn` by which torchvision applies MixUp and CutMix, as native ops on batches.

A function can only be told by its code. This knows the one that torchvision's documentation and
reference scripts use, `return transform(*default_collate(batch))`, and no other.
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
from feedline.torch._equivalents import ON_BATCHES, Obstacle

# They differ with how the two names are bound, and say nothing of what is done.
_BOOKKEEPING = {"RESUME", "COPY_FREE_VARS", "PUSH_NULL", "PRECALL", "NOP"}
_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}


def _idiom(batch: Any) -> Any:
    return print(*default_collate(batch))


def _outline(function: Any) -> tuple[list[Any], list[list[str]]]:
    """Its instructions without the outer names that it loads, and those names, split at dots."""
    outline: list[Any] = []
    names: list[list[str]] = []
    for step in dis.get_instructions(function):
        if step.opname in _LOADS:
            outline.append(None)
            names.append([step.argval])
        elif step.opname in _ATTRIBUTES and outline[-1:] == [None]:
            names[-1].append(step.argval)
        elif step.opname not in _BOOKKEEPING:
            outline.append((step.opname, step.arg))
    return outline, names


def lower(collate_fn: Any) -> list[ops.Op]:
    """What it does after `default_collate`, if all of that is native; or else nothing."""
    if type(collate_fn) is not types.FunctionType:
        return []
    outline, names = _outline(collate_fn)
    if outline != _outline(_idiom)[0]:
        return []
    try:
        known = collate_fn.__globals__ | dict(inspect.getclosurevars(collate_fn).nonlocals)
        transform, collate = (
            functools.reduce(inspect.getattr_static, rest, known.get(name)) for name, *rest in names
        )
        lowered = _transforms.equivalents(transform, "batch", ON_BATCHES)
    except (Obstacle, ArgumentError, AttributeError, ValueError):
        return []
    return lowered if collate is default_collate else []
