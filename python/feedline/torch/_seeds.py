"""Derives the seeds of a step's samples. Ranks that request the same keys get the same seeds."""

import operator
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from feedline import _native
from feedline.torch._position import Position

# Flags a pass whose seeds depend on its keys. A pass begun by an earlier release lacks the flag,
# and keeps its old seeds. The flag is stored in `opening`, where that release allows any name.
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
    """A hash that is equal in every process, unlike `hash` and pickles."""
    if hasattr(key, "tolist"):
        key = key.tolist()
    if hasattr(type(key), "__index__"):
        return operator.index(key) % (1 << 64)
    if isinstance(key, Mapping):
        key = list(key.items())
    if isinstance(key, list | tuple):
        return _native.mix_seeds([_hash(part) for part in key])
    # Another object's repr may contain its address, so only its plain attributes are hashed.
    fields = getattr(key, "__dict__", {}).values()
    plain = [each for each in (key, *fields) if isinstance(each, _PLAIN)]
    return zlib.crc32(repr(plain).encode())
