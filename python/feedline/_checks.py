"""Checks of arguments' types, with messages that say what to pass."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from feedline._errors import ArgumentError, OutOfRangeError


def whole_number(name: str, value: Any, expected: str = "a whole number", bits: int = 64) -> int:
    """`value` as an unsigned integer."""
    number = _integer(value)
    if number is None or not 0 <= number < 1 << bits:
        raise ArgumentError(f"{name} must be {expected} from 0 to 2**{bits} - 1, not {value!r}")
    return number


def position(name: str, value: Any, length: int) -> int:
    """`value` as an index into `length` items, counting from the end if it is negative."""
    number = _integer(value)
    if number is None:
        raise ArgumentError(f"{name} must be an integer, not {value!r}")
    if not -length <= number < length:
        raise OutOfRangeError(f"{name} {number} is out of range for a length of {length}")
    return number % length


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {list(choices)}, not {value!r}")
    return value


def strings(name: str, values: Any) -> list[str]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        values = list(values)
        if all(isinstance(value, str) for value in values):
            return [str(value) for value in values]
    raise ArgumentError(f"{name} must be a list of strings, not {values!r}")


def _integer(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
