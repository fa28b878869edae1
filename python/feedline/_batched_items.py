"""Fetches items through `__getitems__`, where that gives what `__getitem__` gives.

Which items are fetched together depends on timing. So they must not depend on each other, as they
would if they were padded alike, or drew random numbers from one seed.
"""

import collections
import sys
from typing import Any

from feedline import _callables, _draws, _introspection, _pickling, _rng

# This many items are first fetched one at a time, and then compared with a batch of them.
_COMPARED_ITEMS = 16


class BatchedItems:
    def __init__(self, obj: Any) -> None:
        self._obj = obj
        self._ready: collections.deque[tuple[int, Any]] = collections.deque()
        # Decided in the worker process, whose copy of the object does not change.
        self._is_usable: bool | None = None
        # Items that were fetched alone, until they have been compared.
        self._examples: dict[int, list[bytes]] | None = {}

    def take(self, index: int) -> Any:
        if self._ready and self._ready[0][0] == index:
            return self._ready.popleft()[1]
        item = self._obj[index]
        if self._is_usable and self._examples is not None and len(self._examples) < _COMPARED_ITEMS:
            try:
                self._examples[index] = _serialized(item)
            except Exception:  # It cannot be compared.
                self._is_usable = False
        return item

    def prefetch(self, indices: list[int]) -> None:
        self._ready.clear()
        if self._is_usable is None:
            self._is_usable = _may_batch(self._obj)
        if self._is_usable and self._examples is not None:
            if len(self._examples) < _COMPARED_ITEMS:
                return
            items = self._fetch(list(self._examples))
            self._is_usable = list(map(_serialized, items)) == list(self._examples.values())
            self._examples = None
        if self._is_usable and len(indices) > 1:
            self._ready.extend(zip(indices, self._fetch(indices), strict=False))

    def _fetch(self, indices: list[int]) -> list[Any]:
        """Returns nothing, and is not called again, if the result is odd or random."""
        # An exception leaves it unusable too, and `take` then raises it for the right item.
        self._is_usable = False
        watched = _draws.watch_globals().values()
        before = [each.save() for each in watched]
        with _callables.RngProbe() as probe:
            items = self._obj.__getitems__(indices)
        has_drawn = probe.was_used or before != [each.save() for each in watched]
        self._is_usable = type(items) is list and len(items) == len(indices) and not has_drawn
        return items if self._is_usable else []


def _serialized(item: Any) -> list[bytes]:
    return [part.tobytes() for part in _pickling.pack(item)]


def _may_batch(obj: Any) -> bool:
    owners = [
        kind for kind in type(obj).__mro__ if vars(kind).keys() & {"__getitem__", "__getitems__"}
    ]
    # A subclass that overrides only `__getitem__` would be bypassed.
    if not callable(vars(owners[0]).get("__getitems__")):
        return False
    if type(obj) is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        return _may_batch(obj.dataset)
    if isinstance(obj, getattr(sys.modules.get("datasets"), "Dataset", ())):
        # A transform sees whole batches, and one null turns a batch's integers into floats.
        table: Any = obj
        form = table.format["type"]
        has_nulls = any(column.null_count for column in table.data.columns)
        return form is None or (form in ("numpy", "torch") and not has_nulls)
    return not (_draws.mentioned(obj) or any(_introspection.find("", obj, _rng.is_held_generator)))
