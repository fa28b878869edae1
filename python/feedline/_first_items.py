"""Hashes an iterable's first items, to check that all ranks read the same ones."""

import collections
import zlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

_MAX_ITEMS = 16


class FirstItems:
    """Hashes only strings and integers. They identify samples, while pixels may be augmented."""

    def __init__(self, batch_size: int, world_size: int) -> None:
        self._count = min(batch_size * world_size, _MAX_ITEMS)
        self._is_wanted = world_size > 1
        # Once the items are read: a hash of each field that varies among them.
        self.hashes: dict[str, int] | None = None

    def watch(self, source: Iterable[Any]) -> Iterable[Any]:
        """Passes the items through. Only the first pass is hashed."""
        if not self._is_wanted:
            return source
        self._is_wanted = False
        return self._read(source)

    def _read(self, source: Iterable[Any]) -> Iterator[Any]:
        columns = collections.defaultdict(list)
        for number, item in enumerate(source, 1):
            if number <= self._count:
                for name, value in _fields(item):
                    if (summary := _summary(value)) is not None:
                        columns[str(name)].append(summary)
            if number == self._count:
                self.hashes = {
                    name: zlib.crc32(str(values).encode())
                    for name, values in columns.items()
                    if len(set(values)) > 1
                }
            yield item


def _summary(value: Any) -> int | None:
    if isinstance(value, str | Integral):
        return zlib.crc32(ascii(value).encode())
    if isinstance(value, list) and value and isinstance(value[0], int):
        return zlib.crc32(ascii(value).encode())
    # Token ids and labels, as arrays or tensors.
    if str(getattr(value, "dtype", "")).endswith(("int32", "int64")):
        return zlib.crc32(ascii(value.tolist()).encode())
    return None


def _fields(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return item.items()
    return enumerate(item) if isinstance(item, tuple) else [("item", item)]
