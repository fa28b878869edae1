"""Notices, within microseconds, which global random generators some code has drawn from.

`getstate` and `get_state` build 625 Python integers, which takes longer than loading many a sample.
So this reads the memory of the Mersenne Twisters of Python and NumPy.
"""

import _random
import ctypes
import random
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline import _introspection, _rng

# 624 words and a position.
_TWISTER_BYTES = 625 * 4
# The names by which code reaches each generator. A false match only costs the time to seed it.
_NAMES = {
    "python": re.compile(r"random$|rng$"),
    "numpy": re.compile(r"random$|rng$"),
    "torch": re.compile(
        r"rand(?!om$|range$)|(normal|uniform|bernoulli|poisson)_?$|multinomial|dropout|distributions|initial_seed|rng$"
    ),
}


class Watched(NamedTuple):
    """One global generator. Equal results of `save` mean that nothing was drawn in between."""

    save: Callable[[], Any]
    restore: Callable[[Any], None]
    seed: Callable[[int], None]


def _fields(instance: object, kind: type) -> Any:
    """The C fields that `kind` adds to an object."""
    size = kind.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(instance) + object.__basicsize__)


def _python() -> Watched:
    instance = random.seed.__self__  # type: ignore[attr-defined]
    twister = _fields(instance, _random.Random)

    def restore(state: Any) -> None:
        twister.raw, instance.gauss_next = state

    return Watched(lambda: (twister.raw, instance.gauss_next), restore, _rng.seed_python)


def _numpy() -> Watched:
    instance = np.random.random.__self__  # type: ignore[attr-defined]
    bits = instance._bit_generator
    if type(bits) is not np.random.MT19937:
        return Watched(lambda: _rng.save(np.random), np.random.set_state, _rng.seed_numpy)
    twister = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
    # These have a normal variate that is kept for the next call, and references that change
    # only with the bit generator.
    fields = _fields(instance, np.random.RandomState)

    def restore(state: Any) -> None:
        twister.raw = state[0]
        if instance._bit_generator is bits:
            fields.raw = state[1]

    return Watched(lambda: (twister.raw, fields.raw, bits), restore, _rng.seed_numpy)


def _torch() -> Watched:
    torch = sys.modules["torch"]
    generator = torch.default_generator

    def restore(state: bytes) -> None:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return Watched(lambda: generator.get_state().numpy().tobytes(), restore, _rng.seed_torch)


def watch_globals() -> dict[str, Watched]:
    """The generators by the names that `_rng.global_generators` gives them."""
    watchers = {"python": _python, "numpy": _numpy, "torch": _torch}
    return {name: watchers[name]() for name in _rng.global_generators()}


def mentioned(*roots: Any) -> set[str]:
    """The global generators that the code of `roots` names, even if it rarely draws from them."""
    behind = {id(random.seed.__self__): "python", id(np.random.random.__self__): "numpy"}  # type: ignore[attr-defined]
    found = set()
    functions: list[Any] = []

    def visit(value: Any) -> bool:
        if id(value) in behind:
            found.add(behind[id(value)])
        elif type(value) is types.FunctionType:
            functions.append(value)
        return False

    for root in roots:
        list(_introspection.find("", root, visit))
    names = _names_reached(functions)
    return found | {own for own, pattern in _NAMES.items() if any(map(pattern.match, names))}


def _names_reached(functions: list[Any]) -> set[str]:
    """The names in the code that loading may run. That leaves out what only a constructor calls."""
    used = {function: set(_introspection.names_in(function.__code__)) for function in functions}
    called = set().union(*used.values())
    # A function that no code calls by its name is a callback, or a special method.
    reached = {each.__name__ for each in functions} - called - {"__init__", "__post_init__"}
    reached |= {"__getitem__", "__getitems__", "__call__"}
    while new := [function for function in used if function.__name__ in reached]:
        for function in new:
            reached |= used.pop(function)
    return reached
