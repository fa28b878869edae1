"""Datasets from files, object stores and databases."""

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
    """Opens data where it lies: on a local disk, a web server, S3, GCS or Azure.

    It reads folders of images, audio, videos or frames, COCO, volumes, IDX, token files,
    WebDataset, TFRecord, Parquet, Arrow, .npy and .npz rows, JSON Lines, CSV and text, also under
    gzip or zstd, and the folders that `pack` writes.

    Args:
        source: A file, a folder, a glob or a brace range such as `"s3://b/{000..127}.tar"`, or a
            list of those.
        format: The format, if it should not be detected.
        columns: The fields to read, in this order.
        storage_options: Credentials and settings for a remote store.
        split: The split to read, such as `"train"`. A folder that has several requires it.
        config: The config to read, of those that the folder's README.md declares. By default the
            one that it marks as the default.
        allow: Folders and URL prefixes that paths in the data may point to, beside the dataset's
            own folder. `"https://"` stands for any such URL.
        where: Keeps the samples for which it holds, such as `"year >= 2020 and kind == 'a'"`.
            If the data is packed or Hive-partitioned by that field, other shards are never read.
        revision: The revision of a packed dataset. By default the latest.
        mirrors: Other places with the same files, which are read where the source fails. Each is
            a path or a URL, or a tuple of that and its own `storage_options`.
        watch: True lets files that arrive join at the next epoch. With several ranks, pass a
            folder or URL that all can write to, where they agree on what has arrived.
        follow: Whether a loader gives the samples as they arrive, in one endless pass.
        skip_incomplete: Whether a damaged shard, or a sample that lacks one of its files, is left
            out with a warning, and not an error.
        max_expansion: How many times its size compressed data may unpack to. By default 500.
        classes: Folders of images, audio or videos: the subfolders to read, in the order that
            numbers them.
        extensions: Those, and frame folders: the extensions of samples; `""` stands for none.
        labels: IDX: the labels file, if its name does not follow from the images file's.
        patterns: For each field, the pattern of its files' paths from the folder; files whose `*`
            stand for the same text make one sample.
        images: COCO: the folder or URL of the images, if it is not a usual one.
        masks: COCO: whether samples have `masks`.
        window: Token files: the tokens in a sample. Without it, a sample is a document of Megatron.
        dtype: Token files: the type of the ids, if no index says it.
        shift_labels: Token files: whether a label is the next token. Required with `window`. Pass
            False for a model that shifts the labels itself, as those of transformers do.
        split_at_last_dot: WebDataset: whether a key ends at a name's last dot, not at its first.
        encoding: Text, JSON and CSV: the encoding, if it is not UTF-8 and has no byte-order mark.
        delimiter: CSV: the character between cells.
        quote: CSV: the character around cells; `""` stands for none.
        header: CSV: whether the first row names the columns, or their names if it does not.
        skip_rows: CSV: the lines above that row.
        decimal: CSV: the decimal mark.
        types: CSV: columns, each with its type: `"text"`, `"int64"`, `"float64"` or `"bool"`.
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
    """The rows of a PostgreSQL query, as they were at one moment.

    Args:
        url: Such as `"postgresql://user:password@host/database?sslmode=verify-full"`.
        query: A SELECT.
        key: A column of the result that is unique, never null and indexed. Rows are then read in
            ranges of it as they are needed. Without one, all are copied to local disk now.
        connections: How many read at once, beside the one that holds the snapshot.
        watch: True lets each epoch see the table as it is then. With several ranks, pass a folder
            or URL that all can write to. It needs a key.
        follow: Whether a loader gives the rows as they arrive. It needs a key that rises.
        storage_options: For a `watch` location, or for `ReadFile`.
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
