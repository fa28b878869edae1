"""The Loader arguments that control the order: shuffling and sample weights."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import _checks
from feedline._errors import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    """Settings for a block shuffle, for `Loader(shuffle=...)`.

    Attributes:
        window: The size of a rank's shuffle buffer, in bytes or as `"1GB"`. It requires twice
            that in memory. Defaults to 128 MiB, or a third of a smaller `memory`.
        lanes: The number of partitions that the blocks are assigned to. Every world size that
            divides it gives the same order, and reads each block once.
        keep_blocks: Makes each rank read the same part of the dataset in every epoch.

    Example::

        loader = fl.Loader(fl.open("s3://bucket/shards"), 64, shuffle=fl.BlockShuffle(window="1GB"))
    """

    window: int | str | None = None
    lanes: int | None = None
    keep_blocks: bool = False


def native_shuffle(shuffle: Any) -> Any:
    if isinstance(shuffle, bool | np.bool_):
        return "auto" if shuffle else "none"
    if isinstance(shuffle, str) and shuffle == "full":
        return shuffle
    if isinstance(shuffle, str) and shuffle == "block":
        shuffle = BlockShuffle()
    if not isinstance(shuffle, BlockShuffle):
        raise ArgumentError(
            f"shuffle must be True, False, 'full', 'block' or a BlockShuffle, not {shuffle!r}"
        )
    settings = {
        "window": _checks.optional(_checks.size, "window", shuffle.window),
        "lanes": _checks.optional(_checks.whole_number, "lanes", shuffle.lanes),
        "keep_blocks": _checks.flag("keep_blocks", shuffle.keep_blocks),
    }
    return {"block": settings}


def native_weights(name: str, weights: Any) -> NDArray[np.float64]:
    try:
        array = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        array = np.zeros(())
    if array.ndim != 1:
        raise ArgumentError(f"{name} must have one number for each sample")
    return array
