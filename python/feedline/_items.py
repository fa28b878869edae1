"""Datasets whose samples are the items of a Python object."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline import _native
from feedline._batched_items import BatchedItems
from feedline._callables import ItemSource, UsageError
from feedline._dataset import Dataset
from feedline._errors import ArgumentError, SourceError
from feedline._user_code import callbacks_in

# More positions than any stream or sampler will reach.
ENDLESS = 1 << 62


def from_items(obj: Any, names: list[str] | None, sizes: NDArray[np.float64] | None) -> Dataset:
    items = by_index(len(obj), type(obj).__name__, sizes).map(
        GetItem(obj, names, f"{type(obj).__name__}.__getitem__", len(obj))
    )
    dataset = Dataset(items._native, from_items, obj, names, sizes)
    dataset._callbacks = items._callbacks
    return dataset


def check_lengths(dataset: Dataset) -> None:
    """Raises if a Python object in `dataset` is no longer as long as it was."""
    for getter in (callback.function for callback in callbacks_in(dataset)):
        if isinstance(getter, GetItem) and (now := len(getter.obj)) != getter.length:
            raise SourceError(
                f"the {type(getter.obj).__name__} had {getter.length} items when from_python was "
                f"called, and now has {now}; make a new dataset and loader, or use "
                "feedline.torch.DataLoader, which asks for the length in each pass"
            )


def by_index(*args: Any) -> Dataset:
    return Dataset(_native.Dataset.from_indices(*args), by_index, *args)


def as_sizes(sizes: ArrayLike | None) -> NDArray[np.float64] | None:
    try:
        return None if sizes is None else np.array(sizes, np.float64).reshape(-1)
    except (TypeError, ValueError):
        raise ArgumentError(f"sizes must be numbers, not {type(sizes).__name__}") from None


class GetItem(ItemSource):
    def __init__(
        self, obj: Any, names: list[str] | None, name: str, length: int | None = None
    ) -> None:
        self.__name__ = name
        self.length = length
        self.obj = obj
        self._names = names
        self._batched = BatchedItems(obj)

    def may_be_cached(self) -> bool:
        return True

    def prefetch(self, indices: list[int]) -> None:
        self._batched.prefetch(indices)

    def __call__(self, row: dict[str, Any]) -> Mapping[str, Any]:
        item = self._batched.take(row["index"])
        names = self._names
        if isinstance(item, Mapping):
            return item
        # A single name stands for the whole item, such as a list of tokens, unless it is a 1-tuple.
        is_whole = len(names or ()) == 1 and not (isinstance(item, tuple) and len(item) == 1)
        if is_whole or not isinstance(item, tuple | list):
            item = (item,)
            names = names or ["value"]
        names = names or getattr(item, "_fields", None) or list(map(str, range(len(item))))
        if len(names) != len(item):
            raise UsageError(f"its item has {len(item)} parts, but fields names {len(names)}")
        return dict(zip(names, item, strict=True))
