"""Combining datasets: `concat`, `zip` and `mix`."""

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
    """Joins datasets end to end. Each keeps its own transforms.

    Args:
        datasets: Map-style datasets with the same fields.

    Example:
        >>> len(fl.concat([fl.from_arrays({"x": [1, 2]}), fl.from_arrays({"x": [3]})]))
        3
    """
    parts = _parts("concat", datasets)
    joined = _concat(parts)
    _check_classes(parts)
    return joined


def zip(datasets: Iterable[Dataset]) -> Dataset:
    """Joins datasets side by side: sample `i` has the fields of sample `i` of each.

    Each dataset keeps its own transforms and its own random seeds. Keys come from the first.

    Args:
        datasets: Map-style datasets of equal length, whose field names differ.

    Example:
        >>> list(fl.zip([fl.from_arrays({"x": [1, 2]}), fl.from_arrays({"y": [3, 4]})])[0])
        ['x', 'y']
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
    """Interleaves datasets evenly, in exact proportions. Each keeps its own transforms.

    A dataset yields all its samples before it repeats one, and each repeat is augmented anew.
    If an epoch uses only part of a dataset, the following epochs use the rest. `mixed[i]` then
    returns the sample of epoch 0.

    Args:
        datasets: Map-style datasets with the same fields.
        weights: Each dataset's share, in any unit. Defaults to its length.
        length: The number of samples in the mix. By default it follows from `exhausted`.
        temperature: The weights are raised to the power of `1 / temperature`, so a higher value
            evens them out.
        exhausted: What happens when a dataset runs out. `"repeat"` repeats it until all have run
            out once, `"stop"` ends the mix, and `"continue"` goes on with the others.
        seed: Chooses which samples each epoch takes from a dataset that is only partly used.

    Example:
        >>> web = fl.from_arrays({"text": ["web"] * 100})
        >>> code = fl.from_arrays({"text": ["code"] * 100})
        >>> mixed = fl.mix([web, code], weights=[3, 1], length=8)
        >>> [sample["text"] for sample in mixed].count("web")
        6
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
    # The labels conflict for certain, unless a callable may have renumbered them.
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
