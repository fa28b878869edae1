"""Argument validation. Each check returns the normalized value, or says what to pass instead."""

import datetime
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from feedline import _native
from feedline._errors import ArgumentError, OutOfRangeError

PathLike = str | os.PathLike[str]
# A URL whose "://" pathlib has collapsed to ":/". It matches up to the end of the scheme.
_COLLAPSED_URL = re.compile(r"(.*/)?\s*(https?|s3a?|gs|gcs|az|azure|abfss?):(?=/[^/])", re.I)
Duration = float | str | datetime.timedelta
Mirrors = Sequence[PathLike | tuple[PathLike, Mapping[str, Any]]]
T = TypeVar("T")


def optional(check: Callable[[str, Any], T], name: str, value: Any) -> T | None:
    return None if value is None else check(name, value)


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


def size(name: str, value: Any, expected: str = "a size or a whole number") -> int:
    """Bytes, from a number or from a string such as `"2GB"`."""
    if isinstance(value, str | float):
        return _native.parse_bytes(name, value if isinstance(value, str) else f"{value:f}")
    return whole_number(name, value, expected)


def seconds(name: str, value: Any) -> float:
    if isinstance(value, str):
        return _native.parse_duration(name, value)
    number = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if isinstance(number, bool) or not (isinstance(number, numbers.Real) and float(number) > 0):
        raise ArgumentError(
            f"{name} must be seconds above 0, a timedelta or a string such as '12h', not {value!r}"
        )
    return float(number)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, not {value!r}")
    return value


def strings(name: str, values: Any) -> list[str]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        values = list(values)
        if all(isinstance(value, str) for value in values):
            return [str(value) for value in values]
    raise ArgumentError(f"{name} must be a list of strings, not {values!r}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def path(name: str, value: Any) -> str:
    """An absolute path, so that a pickle opens the same data from any working directory."""
    if not isinstance(value, str | bytes | os.PathLike) or not os.fspath(value):
        # A URL in it may hold a password.
        given = f"a {type(value).__name__}" if ":/" in repr(value) else repr(value)
        raise ArgumentError(f"{name} must be a path, not {given}")
    text = os.fsdecode(value)
    url = _COLLAPSED_URL.match(text)
    if url and "://" not in text and not os.path.exists(url[0]):
        raise ArgumentError(
            f"{name} is a URL with one slash after its scheme, as pathlib.Path leaves it; "
            "pass the URL as a str"
        )
    return text if "://" in text else str(Path(os.path.expanduser(text)).absolute())


def storage(options: Any, prefix: str = "") -> list[tuple[str, str]]:
    """Flattens `storage_options`. Errors never show a value, since it may be a secret."""
    if options is None:
        return []
    if not isinstance(options, Mapping):
        raise ArgumentError(f"storage_options must be a dict, not a {type(options).__name__}")
    pairs = []
    for name, value in options.items():
        if name in ("headers", "client_kwargs"):
            pairs += storage(value, "header." if name == "headers" else "")
        elif isinstance(value, bool):
            pairs.append((f"{prefix}{name}", str(value).lower()))
        elif isinstance(value, str | int | float | os.PathLike):
            pairs.append((f"{prefix}{name}", str(value)))
        elif value is not None:
            kind = type(value).__name__
            raise ArgumentError(f"storage_options: {name} must be a string or a number, not {kind}")
    return pairs


def mirrors(name: str, locations: Any) -> list[tuple[str, list[tuple[str, str]] | None]]:
    """Each mirror is a location, or a tuple of a location and its storage options."""
    if not isinstance(locations, list | tuple):
        raise ArgumentError(f"{name} must be a list of locations, not a {type(locations).__name__}")
    pairs = [own if isinstance(own, tuple) and len(own) == 2 else (own, None) for own in locations]
    if not all(isinstance(location, str | os.PathLike) for location, _ in pairs):
        raise ArgumentError(f"each of {name} must be a path, a URL, or (URL, storage_options)")
    return [
        (path(name, location), None if own is None else storage(own)) for location, own in pairs
    ]


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a number, not {value!r}")
    return float(value)


def _integer(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
