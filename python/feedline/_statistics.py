"""What `Dataset.statistics` gives."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from feedline import _native
from feedline._errors import printable


@dataclasses.dataclass(frozen=True)
class FieldStatistics:
    """One field. Its figures are for each channel, and None for one with no finite number.

    Attributes:
        missing: The samples that have no value for it.
        not_finite: Its numbers that are NaN or infinite, and were left out.
        mean: The mean of all numbers, so that a large image weighs more than a small one.
        std: Their standard deviation, with their count as the divisor.
        scale: What `mean`, `std`, `min` and `max` were divided by: 255 for uint8 images, 65535 for
            uint16 images, else 1.
        channel_axis: 0 or -1, or None if all numbers were taken together.
        counts: The count of each value, if they are integers or short strings of at most
            100,000 kinds.
        sizes: For `height`, `length` and the like: the `min`, `max` and `mean`, and a `histogram`
            with the least size, the greatest and the count of each bin.
    """

    name: str
    missing: int
    not_finite: int
    mean: list[float | None]
    std: list[float | None]
    min: list[float | None]
    max: list[float | None]
    scale: float
    channel_axis: int | None
    counts: dict[int | str, int] | None
    sizes: dict[str, dict[str, Any]]


class Statistics(Mapping[str, FieldStatistics]):
    """A dataset's statistics, by field. `ops.Normalize` and `ops.Standardize` take them.

    Args:
        text: The JSON that `to_json` or `feedline statistics --json` gave.

    Attributes:
        samples: The samples that are described.
        skipped: The bad ones that were left out.
        reasons: What was wrong with the first 100 of those.
    """

    def __init__(self, text: str) -> None:
        self._text = _native.checked_statistics(text)
        whole = json.loads(self._text)
        self.samples: int = whole["samples"]
        self.skipped: int = whole["skipped"]
        self.reasons: list[str] = whole["reasons"]
        self._fields: dict[str, FieldStatistics] = {}
        for field in whole["fields"]:
            counts = None if field["counts"] is None else dict(field["counts"])
            self._fields[field["name"]] = FieldStatistics(**field | {"counts": counts})

    def to_json(self) -> str:
        """A form to store, which every later release reads."""
        return self._text

    def __getitem__(self, field: str) -> FieldStatistics:
        return self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Statistics of {self.samples} samples: {printable(', '.join(self))}>"
