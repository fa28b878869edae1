"""The base class of the generated op classes."""

import dataclasses
import enum
import json
import math
import os
from collections.abc import Sequence
from typing import Any, dataclass_transform

import numpy as np

from feedline import _checks, _native
from feedline._errors import ArgumentError
from feedline._statistics import Statistics

_LOCATION_PARAMETERS = ("ReadFile: root", "ReadFile: allow")


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True, repr=False)
class Op:
    """A native transform. Pass it to `Dataset.map`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)

    def __post_init__(self) -> None:
        if isinstance(statistics := getattr(self, "mean", None), Statistics):
            _take_from(statistics, self)
        elif getattr(self, "std", 1) is None:
            raise ArgumentError(f"{type(self).__name__} needs a mean and a std, or statistics")
        for field in dataclasses.fields(self):
            plain = _plain(f"{type(self).__name__}: {field.name}", getattr(self, field.name))
            object.__setattr__(self, field.name, plain)
        _native.check_op(*spec(self))

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        given = (
            f"{field.name}={_redacted(value)!r}"
            for field, value in values
            if value != field.default
        )
        return f"{type(self).__name__}({', '.join(given)})"


def _redacted(value: Any) -> Any:
    """`value` without the passwords and queries of its URLs."""
    if isinstance(value, tuple):
        return tuple(map(_redacted, value))
    return _native.redact_url(value) if isinstance(value, str) and "://" in value else value


def spec(op: Op) -> tuple[str, str]:
    """The op's name, and its parameters as JSON."""
    return type(op).__name__, json.dumps(_nested(op)["params"], default=_nested)


def _nested(op: Op) -> dict[str, Any]:
    params = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    return {"op": type(op).__name__, "params": params}


def _take_from(statistics: Statistics, op: Any) -> None:
    name = type(op).__name__
    if op.std is not None:
        raise ArgumentError(f"{name} takes statistics in place of both mean and std")
    if not isinstance(op.field, str | None):
        raise ArgumentError(f"{name} takes the statistics of one field; use one op for each")
    fitted = json.loads(_native.fitted_op(name, statistics.to_json(), op.field))
    for parameter in ("mean", "std", "field"):
        object.__setattr__(op, parameter, fitted[parameter])
    if "max_value" in fitted:
        if op.max_value is not None:
            raise ArgumentError(f"{name} takes its max_value from the statistics; leave it out")
        object.__setattr__(op, "max_value", fitted["max_value"])


def _plain(name: str, value: Any) -> Any:
    """`value` in hashable built-in types. Arrays become tuples, and dtypes their names."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike) or name == "Tokenize: tokenizer":
        return _checks.path(name, value)
    if name in _LOCATION_PARAMETERS and isinstance(value, str):
        return _checks.path(name, value)
    if name in _LOCATION_PARAMETERS and not isinstance(value, list | tuple | None):
        # Its repr may hold a password.
        raise ArgumentError(f"{name} takes folders and URLs, not a {type(value).__name__}")
    if isinstance(value, enum.Enum):  # Such as torchvision's InterpolationMode.
        value = value.value
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise ArgumentError(f"{name} must be finite, not {value}")
    if value is None or isinstance(value, str | int | float | Op):
        return value
    if isinstance(value, Sequence):
        return tuple(_plain(name, item) for item in value)
    wanted = "native ops" if name.endswith("transforms") else "a number, a string or a tuple"
    raise ArgumentError(f"{name} cannot be {value!r}; pass {wanted}")
