"""A loader's arguments that decide its order."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import _checks
from feedline._errors import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    """A block shuffle with settings of its own, for `Loader(shuffle=...)`.

    Attributes:
        window: How much a rank mixes at a time, in bytes or as `"1GB"`. It needs twice that in
            memory. By default 128 MiB, or a third of a smaller `memory`.
        lanes: How many lanes the blocks are dealt into. Every world size that divides it has the
            same order, and reads each block once.
        keep_blocks: Whether each rank reads the same part of the dataset in every epoch.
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
