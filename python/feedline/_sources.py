"""Datasets from what is in the program's memory."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from feedline import _checks, _native, _values
from feedline._dataset import Dataset
from feedline._errors import ArgumentError
from feedline._items import as_sizes, from_items
from feedline._stream import Stream


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """A dataset whose sample `i` has row `i` of each array.

    Contiguous NumPy arrays, memory maps included, are not copied. A pass sees what you have written
    to them before it began.

    Args:
        arrays: For each field, a NumPy array, a torch tensor, or a list with a value per sample
            (numbers, strings, bytes, arrays of varying shapes, or any objects).
    """
    if not isinstance(arrays, Mapping):
        raise ArgumentError(
            f"from_arrays needs a dict such as {{'image': x}}, not {type(arrays).__name__}"
        )
    _checks.strings("the fields' names", arrays)
    return _from_columns([(name, _values.column(name, values)) for name, values in arrays.items()])


def _from_columns(columns: list[tuple[str, Any]]) -> Dataset:
    dataset = Dataset(_native.Dataset.from_arrays(columns), _from_columns, columns)
    dataset._has_users_memory = True
    return dataset


def from_python(
    obj: Any, *, fields: Sequence[str] | None = None, sizes: ArrayLike | None = None
) -> Dataset:
    """A dataset whose sample `i` is `obj[i]`, such as a torch Dataset or a list of dicts.

    Items are fetched by the loader's worker processes, with the random generators seeded for each.
    An object that can only be iterated is read in order, in the training process.

    Args:
        obj: Anything with `__len__` and `__getitem__`, whose length stays; or an iterable.
        fields: Names for the parts of items that are tuples or lists, or one name for items that
            are single values. By default the parts are `"0"`, `"1"` and so on, and a single value
            is `"value"`. Dicts and named tuples keep their own names.
        sizes: For each item, any number that its time grows with, such as a clip's duration. Slow
            items can then be started early in the first epoch too.
    """
    kind = type(obj)
    is_stream = isinstance(obj, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))
    is_indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not is_stream
    if not (is_indexed or isinstance(obj, Iterable)):
        raise ArgumentError(
            f"from_python needs an object with __len__ and __getitem__, or an iterable, "
            f"not a {kind.__name__}"
        )
    if isinstance(obj, str | bytes) or (isinstance(obj, Mapping) and 0 not in obj):
        advice = "from_arrays takes a dict of columns" if isinstance(obj, Mapping) else "try open"
        raise ArgumentError(f"a {kind.__name__} has no samples by number; {advice}")
    names = None if fields is None else _checks.strings("fields", fields)
    if names is not None and not 0 < len(set(names)) == len(names):
        raise ArgumentError(f"fields must be one or more different names, not {names}")
    if isinstance(obj, Dataset):
        obj._native.refuse_rotation("from_python")
    if is_indexed:
        return from_items(obj, names, as_sizes(sizes))
    if sizes is not None:
        raise ArgumentError("sizes needs items by number, which an iterable lacks")
    return Stream(obj, names)
