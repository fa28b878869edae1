"""The result types of `Dataset.statistics`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from feedline import _native
from feedline._errors import printable


@dataclasses.dataclass(frozen=True)
class FieldStatistics:
    """The statistics of one field, per channel. A channel with no finite value has None.

    Attributes:
        missing: The number of samples that have no value for the field.
        not_finite: The number of NaN or infinite values, which were left out.
        mean: The mean of all values, so a large image weighs more than a small one.
        std: Their population standard deviation.
        scale: What `mean`, `std`, `min` and `max` were divided by: 255 for uint8 images, 65535 for
            uint16 images, and 1 otherwise.
        channel_axis: 0 or -1, or None if all values were pooled.
        counts: The count of each value, for integers or short strings with at most 100,000
            distinct values.
        sizes: For `height`, `length` and the like: the `min`, `max` and `mean`, and a `histogram`
            with each bin's lower bound, upper bound and count.

    Example:
        >>> fl.from_arrays({"label": [0, 1, 1]}).statistics()["label"].counts
        {0: 1, 1: 2}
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
    """A dataset's statistics, by field. `ops.Normalize` and `ops.Standardize` accept them.

    Args:
        text: The JSON from `to_json` or from `feedline statistics --json`.

    Attributes:
        samples: The number of samples that are described.
        skipped: The number of bad samples that were left out.
        reasons: The errors of the first 100 bad samples.

    Example:
        >>> saved = fl.from_arrays({"x": [1.0, 3.0]}).statistics().to_json()
        >>> fl.Statistics(saved)["x"].std
        [1.0]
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
        """Returns the statistics as JSON, which every later release can read."""
        return self._text

    def __getitem__(self, field: str) -> FieldStatistics:
        return self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Statistics of {self.samples} samples: {printable(', '.join(self))}>"
