"""Opening datasets from files, object stores and databases: `open` and `from_sql`."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from feedline import _checks, _native
from feedline._checks import PathLike
from feedline._dataset import Dataset
from feedline._errors import ArgumentError, log

Format = Literal[
    "image_folder",
    "idx",
    "volumes",
    "webdataset",
    "tfrecord",
    "parquet",
    "arrow",
    "npy",
    "jsonl",
    "csv",
    "text",
    "audio_folder",
    "video_folder",
    "frame_folder",
    "coco",
    "tokens",
]


def open(
    source: PathLike | Sequence[PathLike],
    format: Format | None = None,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    split: str | None = None,
    config: str | None = None,
    allow: PathLike | Sequence[PathLike] = (),
    where: str | None = None,
    revision: int | None = None,
    mirrors: _checks.Mirrors = (),
    watch: bool | PathLike = False,
    follow: bool = False,
    skip_incomplete: bool = False,
    max_expansion: int | None = None,
    classes: Sequence[str] | None = None,
    extensions: Sequence[str] | None = None,
    labels: PathLike | None = None,
    patterns: Mapping[str, str] | None = None,
    images: PathLike | None = None,
    masks: bool = False,
    window: int | None = None,
    dtype: DTypeLike | None = None,
    shift_labels: bool | None = None,
    split_at_last_dot: bool = False,
    encoding: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    header: bool | Sequence[str] | None = None,
    skip_rows: int | None = None,
    decimal: Literal[".", ","] | None = None,
    types: Mapping[str, str | type] | None = None,
) -> Dataset:
    """Opens a dataset in place: on a local disk, a web server, S3, GCS or Azure.

    It reads folders of images, audio, videos or frames, COCO, volumes, IDX, token files,
    WebDataset, TFRecord, Parquet, Arrow, .npy and .npz rows, JSON Lines, CSV and text, also
    compressed with gzip or zstd. It also reads the folders that `pack` writes.

    Args:
        source: A file, a folder, a glob or a brace range such as `"s3://b/{000..127}.tar"`, or a
            list of those.
        format: Overrides the detected format.
        columns: The fields to read, in this order.
        storage_options: Credentials and settings for a remote store.
        split: The split to read, such as `"train"`. Required if the folder has several.
        config: One of the configs that the folder's README.md declares. Defaults to its default.
        allow: Folders and URL prefixes that paths in the data may point to, besides the dataset's
            own folder. `"https://"` allows any such URL.
        where: A condition on the samples, such as `"year >= 2020 and kind == 'a'"`. If the data
            is packed or Hive-partitioned by that field, other shards are never read.
        revision: The revision of a packed dataset. Defaults to the latest.
        mirrors: Other locations with the same files, which are read when the source fails. Each
            is a path or a URL, or a tuple of that and its own `storage_options`.
        watch: True adds new files at the next epoch. With several ranks, pass a folder or URL
            that all can write to, through which they agree on the files.
        follow: Makes a loader yield samples as they arrive, in one endless pass.
        skip_incomplete: Skips a damaged shard, or a sample that lacks one of its files, with a
            warning instead of an error.
        max_expansion: The maximum compression ratio to accept. Defaults to 500.
        classes: Folders of images, audio or videos: the subfolders to read, in label order.
        extensions: Those folders and frame folders: the file extensions of samples. `""` matches
            files without one.
        labels: IDX: the labels file, if its name does not follow from that of the images file.
        patterns: A path pattern for each field, relative to the folder. Files whose `*` match
            the same text form one sample.
        images: COCO: the folder or URL of the images, if it is not a standard one.
        masks: COCO: whether samples have `masks`.
        window: Token files: the number of tokens in a sample. Without it, a sample is one
            Megatron document.
        dtype: Token files: the type of the ids, if there is no index that gives it.
        shift_labels: Token files: whether a label is the next token. Required with `window`. Pass
            False for a model that shifts the labels itself, as those of transformers do.
        split_at_last_dot: WebDataset: ends a key at a name's last dot instead of its first.
        encoding: Text, JSON and CSV: the encoding, if it is not UTF-8 and there is no BOM.
        delimiter: CSV: the character between cells.
        quote: CSV: the quote character. `""` disables quoting.
        header: CSV: whether the first row names the columns, or else a list of their names.
        skip_rows: CSV: the number of lines to skip before that row.
        decimal: CSV: the decimal separator.
        types: CSV: types by column: `"text"`, `"int64"`, `"float64"` or `"bool"`.

    Example:
        >>> _ = Path("reviews.csv").write_text("text,stars\\ngood,5\\nbad,1\\n")
        >>> fl.open("reviews.csv", columns=["text"], where="stars > 3")[0]
        {'text': 'good'}
    """
    sources = source if isinstance(source, list | tuple) and source else [source]
    optional = _checks.optional
    csv = {
        "delimiter": optional(_checks.string, "delimiter", delimiter),
        "quote": optional(_checks.string, "quote", quote),
        "header": header if isinstance(header, bool | None) else _checks.strings("header", header),
        "skip_rows": optional(_checks.whole_number, "skip_rows", skip_rows),
        "decimal": optional(_checks.string, "decimal", decimal),
        "types": optional(_types, "types", types),
    }
    options = _growing(storage_options, watch, follow) | {
        "format": None if format is None else str(format),
        "columns": optional(_checks.strings, "columns", columns),
        "split": optional(_checks.string, "split", split),
        "config": optional(_checks.string, "config", config),
        "allow": _prefixes(allow),
        "condition": optional(_checks.string, "where", where),
        "revision": optional(_checks.whole_number, "revision", revision),
        "mirrors": _checks.mirrors("mirrors", mirrors),
        "skip_incomplete": _checks.flag("skip_incomplete", skip_incomplete),
        "max_expansion": optional(_checks.whole_number, "max_expansion", max_expansion),
        "classes": optional(_checks.strings, "classes", classes),
        "extensions": optional(_checks.strings, "extensions", extensions),
        "labels": optional(_checks.path, "labels", labels),
        "patterns": optional(_patterns, "patterns", patterns),
        "images": optional(_checks.path, "images", images),
        "masks": _checks.flag("masks", masks),
        "window": optional(_checks.whole_number, "window", window),
        "dtype": optional(_dtype_name, "dtype", dtype),
        "shift_labels": optional(_checks.flag, "shift_labels", shift_labels),
        "split_at_last_dot": _checks.flag("split_at_last_dot", split_at_last_dot),
        "encoding": optional(_checks.string, "encoding", encoding),
        "csv": json.dumps(csv),
    }
    return _with_notes(_open([_checks.path("source", path) for path in sources], options))


def _open(paths: list[str], options: dict[str, Any]) -> Dataset:
    native = _native.Dataset.open(paths, options)
    # A pickle must open the same samples after an append.
    revision = native.revision() or options["revision"]
    return Dataset(native, _open, paths, options | {"revision": revision})


def from_sql(
    url: str,
    query: str,
    key: str | None = None,
    *,
    connections: int = 4,
    watch: bool | PathLike = False,
    follow: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Opens the rows of a PostgreSQL query, from one consistent snapshot.

    Args:
        url: Such as `"postgresql://user:password@host/database?sslmode=verify-full"`.
        query: A SELECT statement.
        key: A result column that is unique, never null and indexed. Rows are then read on demand,
            in ranges of it. Without a key, all rows are copied to the local disk now.
        connections: The number of concurrent readers, besides the one that holds the snapshot.
        watch: True takes a new snapshot for each epoch. With several ranks, pass a folder or URL
            that all can write to. Requires a key.
        follow: Makes a loader yield rows as they arrive. Requires an increasing key.
        storage_options: Credentials and settings for a `watch` location, or for `ReadFile`.

    Example::

        dataset = fl.from_sql("postgresql://localhost/shop", "SELECT * FROM reviews", key="id")
    """
    if not isinstance(url, str):  # Its repr may hold a password.
        raise ArgumentError(f"url must be a string, not a {type(url).__name__}")
    options = _growing(storage_options, watch, follow) | {
        "key": _checks.optional(_checks.string, "key", key),
        "connections": _checks.whole_number("connections", connections, bits=16),
    }
    return _with_notes(_from_sql(url, _checks.string("query", query), options))


def _from_sql(url: str, query: str, options: dict[str, Any]) -> Dataset:
    return Dataset(_native.Dataset.from_sql(url, query, options), _from_sql, url, query, options)


def _with_notes(dataset: Dataset) -> Dataset:
    for note in dataset._native.notes():
        log.warning("%s", note)
    return dataset


def _growing(storage_options: Any, watch: Any, follow: Any) -> dict[str, Any]:
    return {
        "storage": _checks.storage(storage_options),
        "watch": bool(watch)
        if isinstance(watch, bool | np.bool_)
        else _checks.path("watch", watch),
        "follow": _checks.flag("follow", follow),
    }


def _prefixes(allow: Any) -> list[str]:
    prefixes = allow if isinstance(allow, list | tuple) else [allow]
    if not all(isinstance(prefix, str | os.PathLike) for prefix in prefixes):
        # Its repr may hold a password.
        raise ArgumentError("allow must be a list of folders and URL prefixes")
    return [_checks.path("allow", prefix) for prefix in prefixes]


def _dtype_name(name: str, dtype: Any) -> str:
    try:
        known = np.dtype(dtype)
    except TypeError:
        raise ArgumentError(f"{name} must be such as 'uint16', not {dtype!r}") from None
    return str(known)


def _patterns(name: str, patterns: Any) -> list[tuple[str, str]]:
    if not isinstance(patterns, Mapping):
        raise ArgumentError(f"{name} must be a dict such as {{'image': '*.nii'}}, not {patterns!r}")
    _checks.strings(name, [*patterns, *patterns.values()])
    return list(patterns.items())


def _types(name: str, types: Any) -> list[tuple[str, str]]:
    if not isinstance(types, Mapping):
        raise ArgumentError(f"{name} must be a dict such as {{'zip': 'text'}}, not {types!r}")
    return [(str(column), str(getattr(kind, "__name__", kind))) for column, kind in types.items()]
