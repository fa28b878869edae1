"""The seeds of a step's samples. Ranks that ask for the same keys get the same seeds."""

import operator
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from feedline import _native
from feedline.torch._position import Position

# Marks a pass whose seeds depend on its keys. One that an earlier release began has none, and ends
# with the seeds that it began with. It is kept in `opening`, where that release allows any name.
_BY_KEY = "seeds_by_key"
_PLAIN = (int, float, str, bytes, slice, range, PurePath)


def begin(position: Position) -> None:
    position.opening[_BY_KEY] = True


def of_rows(position: Position, rank: int, first_row: int, keys: list[Any]) -> list[int]:
    is_by_key = _BY_KEY in position.opening
    root = _native.mix_seeds([position.base_seed or 0, 0 if is_by_key else rank, position.reuse])
    if not is_by_key:
        return _native.row_seeds(root, first_row, [None] * len(keys))
    if set(map(type, keys)) == {int} and min(keys) >= 0 and max(keys) < 1 << 64:
        return _native.row_seeds(root, first_row, keys)
    return _native.row_seeds(root, first_row, [_hash(key) for key in keys])


def _hash(key: Any) -> int:
    """The same in every process, which `hash` and pickles are not."""
    if hasattr(key, "tolist"):
        key = key.tolist()
    if hasattr(type(key), "__index__"):
        return operator.index(key) % (1 << 64)
    if isinstance(key, Mapping):
        key = list(key.items())
    if isinstance(key, list | tuple):
        return _native.mix_seeds([_hash(part) for part in key])
    # Another object's text may hold its address. Its fields do not, but may hold anything.
    fields = getattr(key, "__dict__", {}).values()
    plain = [each for each in (key, *fields) if isinstance(each, _PLAIN)]
    return zlib.crc32(repr(plain).encode())
