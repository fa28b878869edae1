"""The Loader arguments that control batching: bucketing, padding, collation and batch ops."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from feedline import _callables, _checks, _native
from feedline._errors import ArgumentError
from feedline._op import Op, spec
from feedline._seeding import Seeder

Collate = Callable[[list[dict[str, Any]]], Any]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Buckets:
    """Length bucketing for `Loader(batch_size=...)`: each batch has samples of similar length.

    A batch has as many samples as fit in its budget after padding to the longest of them.

    Attributes:
        tokens: The budget of one rank's batch in tokens, or in any other elements of a last axis.
        seconds: The budget in seconds of audio, in place of `tokens`.
        buckets: The number of length ranges. Their bounds are chosen to minimize padding.
        field: The field whose last axis, or whose value, is the length. Defaults to `input_ids`,
            `audio`, or the only field whose length varies.
        lengths: Each sample's length, in the budget's unit. Without it, the loader scans the
            dataset once and stores the lengths in the user's cache folder.
        max_batch_size: The maximum number of samples in a batch.

    Example:
        >>> dataset = fl.from_arrays({"input_ids": [np.arange(n) for n in (2, 2, 8)]})
        >>> loader = fl.Loader(dataset, fl.Buckets(tokens=8, lengths=[2, 2, 8]), collate="pad")
        >>> sorted(batch["input_ids"].shape for batch in loader)
        [(1, 8), (2, 2)]
    """

    tokens: int | None = None
    seconds: float | None = None
    buckets: int = 16
    field: str | None = None
    lengths: ArrayLike | None = dataclasses.field(default=None, repr=False)
    max_batch_size: int = 65536


@dataclasses.dataclass(frozen=True)
class Pad:
    """Pads the arrays of a batch to the largest among them, for `Loader(collate=...)`.

    If `input_ids` is padded and there is no `attention_mask` or `segment_ids`, a mask is added.

    Attributes:
        fields: The fields to pad. Defaults to every array. Other ragged fields become lists.
        values: The padding value by field. Defaults to the tokenizer's pad id for the output of
            `Tokenize`, -100 for `labels`, and 0 otherwise.
        multiple_of: Rounds the lengths that vary up to a multiple of this.
        side: The side on which the padding is added.
        sizes: For each of these fields, adds `NAME_size` with every row's length or shape before
            padding.

    Example:
        >>> dataset = fl.from_arrays({"x": [np.array([1]), np.array([2, 3])]})
        >>> next(iter(fl.Loader(dataset, 2, collate=fl.Pad(values={"x": -1}))))["x"].tolist()
        [[1, -1], [2, 3]]
    """

    fields: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    values: Mapping[str, float] | None = None
    multiple_of: int | None = None
    side: Literal["right", "left"] = "right"
    sizes: Sequence[str] = ()


def size_options(batch_size: Any) -> dict[str, Any]:
    if not isinstance(batch_size, Buckets):
        number = _checks.whole_number("batch_size", batch_size, "Buckets or a whole number")
        return {"batch_size": number, "buckets": None}
    if (batch_size.tokens is None) == (batch_size.seconds is None):
        raise ArgumentError("Buckets needs one budget: tokens= or seconds=")
    budget: dict[str, float] = (
        {"seconds": _finite("seconds", batch_size.seconds)}
        if batch_size.tokens is None
        else {"tokens": _checks.whole_number("tokens", batch_size.tokens)}
    )
    buckets = {
        "budget": budget,
        "buckets": _checks.whole_number("buckets", batch_size.buckets),
        "field": _checks.optional(_checks.string, "field", batch_size.field),
    }
    max_batch_size = _checks.whole_number("max_batch_size", batch_size.max_batch_size)
    return {"batch_size": max_batch_size, "buckets": buckets}


def native_pad(collate: Any) -> str | None:
    if collate is None or (callable(collate) and collate is not Pad):
        return None
    pad = Pad() if isinstance(collate, str) and collate == "pad" else collate
    if not isinstance(pad, Pad):
        raise ArgumentError(f"collate must be 'pad', a Pad(...) or a callable, not {collate!r}")
    if not isinstance(pad.values, Mapping | None):
        raise ArgumentError(f"values must be a dict such as {{'input_ids': 1}}, not {pad.values!r}")
    values = pad.values or {}
    settings = {
        "fields": _checks.optional(_checks.strings, "fields", pad.fields),
        "values": {name: _finite(name, values[name]) for name in _checks.strings("values", values)},
        "multiple_of": _checks.optional(_checks.whole_number, "multiple_of", pad.multiple_of),
        "side": _checks.choice("side", pad.side, ("right", "left")),
        "sizes": _checks.strings("sizes", pad.sizes),
    }
    return json.dumps(settings)


def native_batch_ops(ops: Any) -> list[tuple[str, str]]:
    ops = ops if isinstance(ops, list | tuple) else [] if ops is None else [ops]
    if not all(isinstance(op, Op) for op in ops):
        raise ArgumentError(f"batch_ops takes ops such as MixUp, not {ops!r}; see collate=")
    return [spec(op) for op in ops]


def collated(collate: Collate, fields: dict[str, Any], seed: int, seeder: Seeder) -> Any:
    """Calls the user's `collate` on a batch's samples, with its random generators seeded."""
    if (samples := fields.get(_native.SAMPLES_FIELD)) is None:
        rows = zip(*fields.values(), strict=True)
        samples = [dict(zip(fields, row, strict=True)) for row in rows]
    with seeder:
        return _callables.call(collate, samples, seed, collate, seeder)


def _finite(name: str, value: Any) -> float:
    if abs(number := _checks.number(name, value)) < float("inf"):
        return number
    raise ArgumentError(f"{name} must be finite, not {value!r}")
