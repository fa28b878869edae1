"""A loader's arguments that decide what a batch holds."""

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
    """Batches of samples of like length, for `Loader(batch_size=...)`.

    A batch has as many samples as fit its budget, if each is as long as the batch's longest.

    Attributes:
        tokens: The budget of one rank's batch in tokens, or in any other steps of a last axis.
        seconds: Or its budget in seconds of audio.
        buckets: How many ranges of length there are. Their bounds are those that pad least.
        field: The one whose last axis is the length, or which has it as a number. By default
            `input_ids`, `audio`, or the only field whose length varies.
        lengths: Each sample's length in the budget's unit. Without it, the loader goes through the
            dataset once, and keeps what it finds in the user's cache folder.
        max_batch_size: The most samples in a batch.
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
        fields: The fields to pad. By default every array. Others whose shapes differ are lists.
        values: What some fields are padded with. By default the tokenizer's pad id for the
            result of `Tokenize`, -100 for `labels`, and otherwise 0.
        multiple_of: The lengths that vary are rounded up to a multiple of this.
        side: Where the padding goes.
        sizes: For each of these, a field `NAME_size` has every row's length, or its shape, before
            padding.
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
    most = _checks.whole_number("max_batch_size", batch_size.max_batch_size)
    return {"batch_size": most, "buckets": buckets}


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
    """What `collate` makes of a batch's samples, with its random generators seeded."""
    if (samples := fields.get(_native.SAMPLES_FIELD)) is None:
        rows = zip(*fields.values(), strict=True)
        samples = [dict(zip(fields, row, strict=True)) for row in rows]
    with seeder:
        return _callables.call(collate, samples, seed, collate, seeder)


def _finite(name: str, value: Any) -> float:
    if abs(number := _checks.number(name, value)) < float("inf"):
        return number
    raise ArgumentError(f"{name} must be finite, not {value!r}")
