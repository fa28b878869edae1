"""Where datasets come from."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from feedline import _checks, _native, _values
from feedline._checks import PathLike
from feedline._dataset import Dataset
from feedline._errors import ArgumentError, log
from feedline._items import as_sizes, from_items
from feedline._stream import Stream


def open(
    source: PathLike | Sequence[PathLike],
    format: Literal["image_folder", "idx", "volumes"] | None = None,
    *,
    classes: Sequence[str] | None = None,
    extensions: Sequence[str] | None = None,
    labels: PathLike | None = None,
    patterns: Mapping[str, str] | None = None,
    skip_incomplete: bool = False,
) -> Dataset:
    """Opens an image folder, a folder of volumes or an IDX file where it lies.

    An image folder gives `image` (the file's bytes) and `label`, numbered as torchvision's
    ImageFolder numbers them. An IDX file of images gives `image`, and `label` from its labels file.
    A folder of .npy, .npz or NIfTI volumes gives `image`, and `label` from the file paired with it.

    Args:
        source: A path, or a list of paths whose samples follow one another.
        format: The format, if it should not be detected.
        classes: Image folders: the subfolders to read, in the order that numbers them.
        extensions: Image folders: the extensions of samples; `""` stands for none.
        labels: IDX: the labels file, if its name does not follow from the images file's.
        patterns: Volumes: for each field, the pattern of its files' paths from the folder, such as
            `"*/ct.nii.gz"`. Files whose `*` stand for the same text make one sample.
        skip_incomplete: Volumes: whether a case that lacks a file is left out, and not an error.
    """
    if isinstance(source, list | tuple) and source:
        options: dict[str, Any] = {"classes": classes, "extensions": extensions, "labels": labels}
        options |= {"patterns": patterns, "skip_incomplete": skip_incomplete}
        return concat([open(path, format, **options) for path in source])
    dataset = _open(
        _checks.path("source", source),
        None if format is None else str(format),
        None if classes is None else _checks.strings("classes", classes),
        None if extensions is None else _checks.strings("extensions", extensions),
        None if labels is None else _checks.path("labels", labels),
        (_patterns(patterns), _checks.flag("skip_incomplete", skip_incomplete)),
    )
    for note in dataset._native.notes():
        log.warning("%s", note)
    return dataset


def _open(*args: Any) -> Dataset:
    return Dataset(_native.Dataset.open(*args), _open, *args)


def _patterns(patterns: Any) -> list[tuple[str, str]] | None:
    if patterns is None:
        return None
    if not isinstance(patterns, Mapping):
        raise ArgumentError(
            f"patterns must be a dict such as {{'image': '*.nii'}}, not {patterns!r}"
        )
    _checks.strings("patterns", [*patterns, *patterns.values()])
    return list(patterns.items())


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """A dataset whose sample `i` has row `i` of each array.

    Contiguous NumPy arrays, memory maps included, are not copied: do not write to them afterwards.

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
    return Dataset(_native.Dataset.from_arrays(columns), _from_columns, columns)


def from_python(
    obj: Any, *, fields: Sequence[str] | None = None, sizes: ArrayLike | None = None
) -> Dataset:
    """A dataset whose sample `i` is `obj[i]`, such as a torch Dataset or a list of dicts.

    Items are fetched by the loader's workers, several at once, and may draw from `feedline.rng()`.
    An object that can only be iterated is read in order, by one thread.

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
    if is_indexed:
        return from_items(obj, names, as_sizes(sizes))
    if sizes is not None:
        raise ArgumentError("sizes needs items by number, which an iterable lacks")
    return Stream(obj, names)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The samples of each dataset after those of the one before. Each keeps its own steps."""
    is_list = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    parts = list(datasets) if is_list else []
    if not is_list or not all(isinstance(part, Dataset) for part in parts):
        raise ArgumentError("concat needs a list of Feedline datasets")
    if any(isinstance(part, Stream) for part in parts):
        raise ArgumentError("concat needs lengths; join iterables before from_python")
    joined = _concat(parts)
    # The engine refuses this, unless a callable may have renumbered the labels.
    if len({tuple(classes) for part in parts if (classes := part.classes)}) > 1:
        warnings.warn(
            "the datasets have different classes, so a label means two things unless your "
            "callables renumber it; open each with the same classes=[...]",
            stacklevel=2,
        )
    return joined


def _concat(parts: list[Dataset]) -> Dataset:
    return Dataset(_native.Dataset.concat([part._native for part in parts]), _concat, parts)
