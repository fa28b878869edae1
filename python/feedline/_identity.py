"""What tells one callable or Python dataset from another, beside the version that it was given.

None of this can see every change. It only keeps a forgotten version from doing harm more often.
"""

import dis
import functools
import hashlib
import os
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_DEEPEST = 4
_MOST_ITEMS = 16


def of_function(function: Any) -> str:
    """Its name and its code, and the plain values that it was bound to."""
    return _digest(_function_parts(function, _DEEPEST))


def of_items(obj: Any) -> str:
    """Its class and the strings that it was made with, or a few of its items if it is a list."""
    return _digest(_item_parts(obj, _DEEPEST))


def seems_random(obj: Any) -> bool:
    """Whether it is a dataset in torchvision's style, with a random transform."""
    for _ in range(_DEEPEST):
        attributes = getattr(obj, "__dict__", {})
        text = "".join(repr(attributes.get(name)) for name in ("transform", "transforms"))
        if any(word in text for word in ("Random", "Augment", "Jitter")):
            return True
        obj = attributes.get("dataset")
    return False


def _digest(parts: Iterator[Any]) -> str:
    return hashlib.blake2b(ascii(list(parts)).encode(), digest_size=16).hexdigest()


def _function_parts(function: Any, depth: int) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield _glance([function.args, function.keywords], depth)
        yield from _function_parts(function.func, depth)
        return
    yield getattr(function, "__qualname__", type(function).__qualname__)
    function = function if hasattr(function, "__code__") else type(function).__call__
    if not isinstance(code := getattr(function, "__code__", None), types.CodeType):
        return
    yield from _code_parts(code)
    yield _glance([function.__defaults__, function.__kwdefaults__], depth)
    # A variable that it writes to is its state, such as a count of its calls.
    written = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = None if name in written else cell.cell_contents
        except ValueError:
            continue
        if isinstance(value, types.FunctionType) and depth > 0:
            yield from _function_parts(value, depth - 1)
        elif isinstance(value, (*_PLAIN, tuple)):
            yield _glance(value, depth)


def _code_parts(code: types.CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_parts(constant)
        else:
            yield sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant


def _item_parts(obj: Any, depth: int) -> Iterator[Any]:
    yield type(obj).__qualname__, _glance(obj, depth)
    for name, value in sorted(getattr(obj, "__dict__", {}).items()):
        if isinstance(value, str | bool | os.PathLike) or name in ("indices", "tensors"):
            yield name, _glance(value, depth)
        elif name == "dataset" and depth > 0:
            yield from _item_parts(value, depth - 1)


def _glance(value: Any, depth: int) -> Any:
    """A small part of `value` that is the same in every run."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (*_PLAIN, range, np.generic)):
        return value
    if depth > 0 and isinstance(value, list | tuple):
        some = value[:: len(value) // _MOST_ITEMS + 1]
        return len(value), [_glance(item, depth - 1) for item in some]
    if depth > 0 and type(value) is dict:
        return _glance(list(value.items()), depth - 1)
    if hasattr(type(value), "reshape") and hasattr(type(value), "tolist"):
        try:
            ends = [value[end].reshape(-1) for end in (slice(1), slice(-1, None))]
            return tuple(value.shape), [_glance(e[:: len(e) // 16 + 1].tolist(), 1) for e in ends]
        except (TypeError, ValueError, LookupError, RuntimeError):
            return None
    return None
