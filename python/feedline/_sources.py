"""Datasets from in-memory data and Python objects: `from_arrays` and `from_python`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from feedline import _checks, _native, _values
from feedline._dataset import Dataset
from feedline._errors import ArgumentError
from feedline._items import as_sizes, from_items
from feedline._stream import Stream, requires_map_style


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """Creates a dataset whose sample `i` has row `i` of each array.

    Contiguous NumPy arrays, including memory maps, are not copied. A pass sees whatever you wrote
    to them before it began.

    Args:
        arrays: For each field, a NumPy array, a torch tensor, or a list with a value per sample
            (numbers, strings, bytes, arrays of varying shapes, or any objects).

    Example:
        >>> dataset = fl.from_arrays({"x": np.zeros((100, 8)), "name": ["a", "b"] * 50})
        >>> dataset[1]["x"].shape, dataset[1]["name"]
        ((8,), 'b')
    """
    if not isinstance(arrays, Mapping):
        raise ArgumentError(
            f"from_arrays needs a dict such as {{'image': x}}, not {type(arrays).__name__}"
        )
    _checks.strings("the fields' names", arrays)
    return _from_columns([(name, _values.column(name, values)) for name, values in arrays.items()])


def _from_columns(columns: list[tuple[str, Any]]) -> Dataset:
    dataset = Dataset(_native.Dataset.from_arrays(columns), _from_columns, columns)
    dataset._has_user_memory = True
    return dataset


def from_python(
    obj: Any, *, fields: Sequence[str] | None = None, sizes: ArrayLike | None = None
) -> Dataset:
    """Creates a dataset whose sample `i` is `obj[i]`, from a torch Dataset, a list or the like.

    The loader's worker processes fetch the items, with the random generators seeded for each.
    An iterable without random access is streamed in order, in the training process.

    Args:
        obj: Anything with `__getitem__` and a constant `__len__`, or an iterable.
        fields: Names for the parts of items that are tuples or lists, or one name for items that
            are single values. By default the parts are `"0"`, `"1"` and so on, and a single value
            is `"value"`. Dicts and named tuples keep their own names.
        sizes: For each item, any number that its loading time grows with, such as a clip's
            duration. This lets the loader start slow items early in the first epoch too.

    Example:
        >>> fl.from_python([("good", "en"), ("gut", "de")], fields=["text", "language"])[1]
        {'text': 'gut', 'language': 'de'}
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
        raise ArgumentError(f"a {kind.__name__} is not a sequence of samples; {advice}")
    names = None if fields is None else _checks.strings("fields", fields)
    if names is not None and not 0 < len(set(names)) == len(names):
        raise ArgumentError(f"fields must be one or more different names, not {names}")
    if isinstance(obj, Dataset):
        obj._native.refuse_rotation("from_python")
    if is_indexed:
        return from_items(obj, names, as_sizes(sizes))
    if sizes is not None:
        raise requires_map_style("sizes=")
    return Stream(obj, names)
