"""Datasets whose samples are the items of a Python object."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline import _checks, _native
from feedline._callables import Lender, Misfit
from feedline._dataset import Dataset
from feedline._errors import ArgumentError


def from_python(
    obj: Any, *, fields: Sequence[str] | None = None, sizes: ArrayLike | None = None
) -> Dataset:
    """A dataset whose sample `i` is `obj[i]`, such as a torch Dataset or a list of dicts.

    Items are fetched on the loader's threads, several at once, and may draw from `feedline.rng()`.

    Args:
        obj: Anything with `__len__` and `__getitem__`. Its length must not change.
        fields: Names for the parts of items that are tuples or lists, or one name for items that
            are single values. By default the parts are `"0"`, `"1"` and so on, and a single value
            is `"value"`. Dicts and named tuples keep their own names.
        sizes: For each item, any number that its time grows with, such as a clip's duration. Slow
            items can then be started early in the first epoch too.
    """
    kind = type(obj)
    torch_data = sys.modules.get("torch.utils.data")
    is_stream = torch_data is not None and isinstance(obj, torch_data.IterableDataset)
    if is_stream or not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise ArgumentError(
            f"from_python needs an object with __len__ and __getitem__, not a {kind.__name__}"
        )
    if isinstance(obj, str | bytes) or (isinstance(obj, Mapping) and 0 not in obj):
        advice = "from_arrays takes a dict of columns" if isinstance(obj, Mapping) else "try open"
        raise ArgumentError(f"a {kind.__name__} has no samples by number; {advice}")
    names = None if fields is None else _checks.strings("fields", fields)
    if names is not None and not 0 < len(set(names)) == len(names):
        raise ArgumentError(f"fields must be one or more different names, not {names}")
    return _from_items(obj, names, _sizes(sizes))


def _from_items(obj: Any, names: list[str] | None, sizes: NDArray[np.float64] | None) -> Dataset:
    items = _indices(len(obj), type(obj).__name__, sizes).map(_GetItem(obj, names))
    dataset = Dataset(items._native, _from_items, obj, names, sizes)
    dataset._callbacks = items._callbacks
    return dataset


def _indices(*args: Any) -> Dataset:
    return Dataset(_native.Dataset.from_indices(*args), _indices, *args)


def _sizes(sizes: ArrayLike | None) -> NDArray[np.float64] | None:
    try:
        return None if sizes is None else np.array(sizes, np.float64).reshape(-1)
    except (TypeError, ValueError):
        raise ArgumentError(f"sizes must be numbers, not {type(sizes).__name__}") from None


class _GetItem(Lender):
    def __init__(self, obj: Any, names: list[str] | None) -> None:
        self.__name__ = f"{type(obj).__name__}.__getitem__"
        self._obj = obj
        self._names = names

    def __call__(self, row: dict[str, Any]) -> Mapping[str, Any]:
        item, names = self._obj[row["index"]], self._names
        if isinstance(item, Mapping):
            return item
        # One name is for the whole item, as for a list of tokens, unless that is a tuple of one.
        is_whole = len(names or ()) == 1 and not (isinstance(item, tuple) and len(item) == 1)
        if is_whole or not isinstance(item, tuple | list):
            item, names = (item,), names or ["value"]
        names = names or getattr(item, "_fields", None) or list(map(str, range(len(item))))
        if len(names) != len(item):
            raise Misfit(f"its item has {len(item)} parts, but fields names {len(names)}")
        return dict(zip(names, item, strict=True))
