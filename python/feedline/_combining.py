"""Datasets from other datasets."""

import json
import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any, Literal

from feedline import _checks, _native
from feedline._dataset import Dataset
from feedline._errors import ArgumentError
from feedline._stream import Stream


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The samples of each dataset after those of the one before. Each keeps its own steps."""
    parts = _parts("concat", datasets)
    joined = _concat(parts)
    _check_classes(parts)
    return joined


def zip(datasets: Iterable[Dataset]) -> Dataset:
    """A dataset whose sample `i` has the fields of sample `i` of each.

    They must be equally long, and their fields' names must differ. Each keeps its own steps, with
    draws of its own. The keys are the first's.
    """
    return _zip(_parts("zip", datasets))


def mix(
    datasets: Iterable[Dataset],
    weights: Iterable[float] | None = None,
    length: int | None = None,
    *,
    temperature: float = 1.0,
    exhausted: Literal["repeat", "stop", "continue"] = "repeat",
    seed: int = 0,
) -> Dataset:
    """The datasets' samples, evenly interleaved in exact proportions. Each keeps its own steps.

    A dataset gives all its samples before it repeats one, and each repeat gets its own draws. One
    that an epoch uses only in part gives its other samples in the following epochs; `mixed[i]` is
    then the sample of epoch 0.

    Args:
        datasets: Their fields must agree.
        weights: Each one's share, in any unit. By default its length.
        length: The samples in the mix. By default that follows from `exhausted`.
        temperature: The weights are raised to the power of one over this, which evens them out.
        exhausted: When a dataset runs out, it may `"repeat"` until all have run out once, the mix
            may `"stop"`, or the others may `"continue"` without it.
        seed: Chooses which epoch has which samples of a dataset that is only used in part.
    """
    parts = _parts("mix", datasets)
    shares = list(weights) if isinstance(weights, Iterable) else weights
    for number in [temperature, *(shares if isinstance(shares, list) else [shares or 0])]:
        if not (isinstance(number, numbers.Real) and math.isfinite(number)):
            raise ArgumentError(f"mix needs finite weights and temperature, not {number!r}")
    if not isinstance(shares, list | None):
        raise ArgumentError(f"weights must have a number for each dataset, not {shares!r}")
    options = {
        "weights": None if shares is None else [float(share) for share in shares],
        "temperature": float(temperature),
        "length": _checks.optional(_checks.whole_number, "length", length),
        "exhausted": _checks.choice("exhausted", exhausted, ("repeat", "stop", "continue")),
        "seed": _checks.whole_number("seed", seed),
    }
    mixed = _mix(parts, json.dumps(options))
    _check_classes(parts)
    return mixed


def _parts(action: str, datasets: Any) -> list[Dataset]:
    is_list = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    parts = list(datasets) if is_list else []
    if not is_list or not all(isinstance(part, Dataset) for part in parts):
        raise ArgumentError(f"{action} needs a list of Feedline datasets")
    if any(isinstance(part, Stream) for part in parts):
        raise ArgumentError(f"{action} needs lengths; join iterables before from_python")
    return parts


def _check_classes(parts: list[Dataset]) -> None:
    # The engine refuses this, unless a callable may have renumbered the labels.
    if len({tuple(classes) for part in parts if (classes := part.classes)}) > 1:
        if all(part._native.keeps_classes() for part in parts):
            raise ArgumentError(
                "the datasets have different classes and no callable renumbers them, so a label "
                "would mean two things; open each with the same classes=[...]"
            )
        warnings.warn(
            "the datasets have different classes, so a label means two things unless your "
            "callables renumber it; open each with the same classes=[...]",
            stacklevel=3,
        )


def _concat(parts: list[Dataset]) -> Dataset:
    return Dataset(_native.Dataset.concat([part._native for part in parts]), _concat, parts)


def _zip(parts: list[Dataset]) -> Dataset:
    return Dataset(_native.Dataset.zip([part._native for part in parts]), _zip, parts)


def _mix(parts: list[Dataset], options: str) -> Dataset:
    native = _native.Dataset.mix([part._native for part in parts], options)
    return Dataset(native, _mix, parts, options)
