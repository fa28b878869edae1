"""Dataset preparation jobs. Each returns what its command prints with `--json`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from feedline import _checks, _native
from feedline._checks import PathLike, flag, optional, string, whole_number
from feedline._dataset import Dataset
from feedline._errors import ArgumentError, log
from feedline._opening import open
from feedline._statistics import Statistics
from feedline._user_code import Executor, identify_pure, job_on
from feedline.ray._workers import Workers

Source = Dataset | PathLike | Sequence[PathLike]
Storage = Mapping[str, Any] | None
Report = dict[str, Any]


def pack(
    source: Source,
    destination: PathLike,
    format: Literal["tar", "parquet", "arrow", "tfrecord"] | None = None,
    *,
    shards: int | None = None,
    shard_size: int | str | None = None,
    by: str | None = None,
    column_groups: Mapping[str, Sequence[str]] | Sequence[Sequence[str]] | None = None,
    compression: Literal["gzip", "zstd", "lz4", "snappy"] | None = None,
    parity: int | None = None,
    select: PathLike | None = None,
    key: str | None = None,
    key_prefix: str = "",
    append: bool = False,
    max_skew: float | None = None,
    skip_bad: bool = False,
    storage_options: Storage = None,
    executor: Executor | None = "auto",
) -> Report:
    """Writes a dataset as standard shards with a manifest, which `open` reads without a scan.

    After an interruption, the same call resumes the job. It returns a report.

    Args:
        source: A dataset without random transforms, or anything that `open` takes.
        destination: A new or empty folder, or the URL of one.
        format: Defaults to tar. An append takes this and the other settings from the dataset.
        shards: The number of shards to write.
        shard_size: The size of each shard before compression, in place of `shards`. Defaults to
            `"256MB"`.
        by: `"size"`, `"hash"`, `"hash:FIELD"`, `"range:FIELD"` or `"directory:FIELD"`.
        column_groups: Lists of fields that get their own files, as a dict or a list. The
            remaining fields form one more group.
        compression: Defaults to none.
        parity: How many lost shards `verify` can rebuild in each group of up to 16.
        select: A selection from `dedup`, to pack only its samples.
        key: The field whose value becomes each sample's key.
        key_prefix: A prefix for each key.
        append: Adds the samples to an existing packed dataset, as a new revision.
        max_skew: An append rebalances if the largest shard exceeds the mean by this factor.
            Defaults to 1.5.
        skip_bad: Counts and skips bad samples instead of raising.
        storage_options: For the destination, and for a source or a selection given by URL.
        executor: Where Python code runs, as for a `Loader`, or a Ray cluster to run the tasks on.

    Example:
        >>> report = fl.pack(fl.from_arrays({"x": np.arange(100)}), "packed", "parquet", shards=2)
        >>> len(fl.open("packed"))
        100
    """
    options = _sizes(shards, shard_size, max_skew) | {
        "format": optional(string, "format", format),
        "by": optional(string, "by", by),
        "column_groups": optional(_groups, "column_groups", column_groups),
        "compression": optional(string, "compression", compression),
        "parity": optional(whole_number, "parity", parity),
        "key": optional(string, "key", key),
        "key_prefix": string("key_prefix", key_prefix),
        "append": flag("append", append),
        "skip_bad": flag("skip_bad", skip_bad),
        "storage": _checks.storage(storage_options),
    }
    path = _checks.path("destination", destination)
    dataset = _opened(source, storage_options)
    if select is not None:
        dataset = dataset.select(_checks.path("select", select), storage_options=storage_options)
    with job_on(executor, [dataset]) as tasks:
        return _report(_native.pack(dataset._native, path, options, tasks))


def reshard(
    path: PathLike,
    shards: int | None = None,
    *,
    shard_size: int | str | None = None,
    max_skew: float | None = None,
    dry_run: bool = False,
    storage_options: Storage = None,
    executor: Workers | None = None,
) -> Report:
    """Changes a packed dataset's number of shards, or rebalances them, as a new revision.

    Args:
        path: The folder or URL that `pack` wrote.
        shards: The new number of shards. By default it follows from the dataset's shard size.
        shard_size: The size of each shard before compression, in place of `shards`.
        max_skew: A shard is kept if it is within this factor of the mean. Defaults to 1.25.
        dry_run: Only reports the skew and what would move.
        storage_options: Credentials and settings for a URL.
        executor: A Ray cluster to run the tasks on.

    Example:
        >>> report = fl.pack(fl.from_arrays({"x": np.arange(100)}), "packed", shards=2)
        >>> report = fl.reshard("packed", shards=4)
        >>> fl.open("packed").revision
        2
    """
    options = _sizes(shards, shard_size, max_skew) | {
        "dry_run": flag("dry_run", dry_run),
        "storage": _checks.storage(storage_options),
    }
    with job_on(executor, []) as tasks:
        return _report(_native.reshard(_checks.path("path", path), options, tasks))


def verify(
    path: PathLike,
    *,
    revision: int | None = None,
    repair: bool = False,
    mirrors: _checks.Mirrors = (),
    storage_options: Storage = None,
    executor: Workers | None = None,
) -> Report:
    """Checks every file of a packed dataset against its manifest. See the report's `ok`.

    Args:
        path: The folder or URL that `pack` wrote.
        revision: Defaults to the latest.
        repair: Rebuilds damaged files, from mirrors or else from parity.
        mirrors: Copies to repair from, as `open` takes them.
        storage_options: Credentials and settings for a URL.
        executor: A Ray cluster to read the files on. Repairs always run locally.

    Example:
        >>> report = fl.pack(fl.from_arrays({"x": np.arange(100)}), "packed")
        >>> fl.verify("packed")["ok"]
        True
    """
    options = {
        "revision": optional(whole_number, "revision", revision),
        "repair": flag("repair", repair),
        "mirrors": _checks.mirrors("mirrors", mirrors),
        "storage": _checks.storage(storage_options),
    }
    with job_on(executor, []) as tasks:
        return _report(_native.verify(_checks.path("path", path), options, tasks))


def gc(
    path: PathLike,
    *,
    keep: int = 1,
    unfinished: bool = False,
    dry_run: bool = False,
    storage_options: Storage = None,
) -> Report:
    """Removes a packed dataset's old revisions, and the files that only those need.

    Args:
        path: The folder or URL that `pack` wrote.
        keep: The number of latest revisions to keep.
        unfinished: Also removes the files of interrupted jobs. On an object store, no job may be
            running.
        dry_run: Only reports what would be removed.
        storage_options: Credentials and settings for a URL.

    Example::

        fl.gc("s3://bucket/packed", keep=2)
    """
    options = {
        "keep": whole_number("keep", keep),
        "unfinished": flag("unfinished", unfinished),
        "dry_run": flag("dry_run", dry_run),
        "storage": _checks.storage(storage_options),
    }
    return _report(_native.gc(_checks.path("path", path), options))


def dedup(
    source: Source,
    destination: PathLike = "duplicates",
    *,
    method: Literal["exact", "text", "image"] | None = None,
    field: str | None = None,
    threshold: float | None = None,
    distance: int | None = None,
    against: Source | None = None,
    memory: int | str | None = None,
    scratch: PathLike | None = None,
    skip_bad: bool = False,
    storage_options: Storage = None,
    executor: Executor | None = "auto",
) -> Report:
    """Finds the samples that duplicate an earlier one. The source is not changed.

    Pass the report's `selection` to `Dataset.select` or `pack`. After an interruption, the same
    call resumes the job.

    Args:
        source: A dataset, or anything that `open` takes.
        destination: The folder or URL for the clusters, the selection and an HTML preview.
        method: Defaults to the one that suits the field.
        field: Defaults to the image, or else the main text, or else all fields.
        threshold: Text: the minimum Jaccard similarity of word 5-gram sets. Defaults to 0.8.
        distance: Images: the maximum Hamming distance of 64-bit perceptual hashes. Defaults to 6.
        against: Other data, such as a test set. Only duplicates of its samples are then found.
        memory: The memory limit, such as `"512MB"`. Defaults to a quarter of the machine's.
        scratch: A local folder to spill to. Defaults to `destination`, if that is local.
        skip_bad: Counts bad samples and keeps them without comparing, instead of raising.
        storage_options: Credentials and settings for any location that is a URL.
        executor: Where Python code runs, as for a `Loader`, or a Ray cluster to run the tasks on.

    Example:
        >>> dataset = fl.from_arrays({"text": ["a", "b", "a"]})
        >>> report = fl.dedup(dataset, "duplicates", method="exact")
        >>> len(dataset.select(report["selection"]))
        2
    """
    if distance is not None and (not isinstance(distance, int) or not 0 <= distance <= 10):
        raise ArgumentError(f"distance must be from 0 to 10, not {distance!r}")
    options = {
        "method": optional(string, "method", method),
        "field": optional(string, "field", field),
        "threshold": optional(_checks.number, "threshold", threshold),
        "distance": distance,
        "memory": optional(_checks.size, "memory", memory),
        "scratch": optional(_checks.path, "scratch", scratch),
        "skip_bad": flag("skip_bad", skip_bad),
        "storage": _checks.storage(storage_options),
    }
    path = _checks.path("destination", destination)
    dataset = _opened(source, storage_options)
    other = None if against is None else _opened(against, storage_options)
    both = [dataset] if other is None else [dataset, other]
    natives = {"against": None if other is None else other._native}
    with job_on(executor, both) as tasks:
        return _report(_native.dedup(dataset._native, path, options | natives, tasks))


def statistics(
    source: Any,
    fields: Iterable[str] | None = None,
    *,
    channel_axis: int | None = None,
    skip_bad: bool = False,
    executor: Executor | None = "auto",
    **options: Any,
) -> Statistics:
    """Calls `Dataset.statistics`, whose arguments it shares, on a dataset or a path.

    Args:
        source: A dataset, or anything that `open` takes.
        options: Further arguments for `open`.

    Example::

        normalize = ops.Normalize(fl.statistics("photos", fields=["image"]))
    """
    if isinstance(source, Dataset) and options:
        raise ArgumentError(f"{', '.join(options)} can only be given with a path or a URL")
    dataset = source if isinstance(source, Dataset) else open(source, **options)
    return dataset.statistics(
        fields, channel_axis=channel_axis, skip_bad=skip_bad, executor=executor
    )


def _opened(source: Source, storage_options: Storage) -> Dataset:
    if not isinstance(source, Dataset):
        return open(source, storage_options=storage_options)
    identify_pure(source)
    return source


def _sizes(shards: Any, shard_size: Any, max_skew: Any) -> dict[str, Any]:
    return {
        "shards": optional(whole_number, "shards", shards),
        "shard_size": optional(_checks.size, "shard_size", shard_size),
        "max_skew": optional(_checks.number, "max_skew", max_skew),
    }


def _groups(name: str, groups: Any) -> list[tuple[str, list[str]]]:
    """A group without a name is named after its first field."""
    if isinstance(groups, Mapping):
        return [(string(name, own), _checks.strings(name, groups[own])) for own in groups]
    if not isinstance(groups, list | tuple):
        raise ArgumentError(
            f"{name} must be a dict such as {{'pixels': ['image']}}, not {groups!r}"
        )
    lists = [_checks.strings(f"each of {name}", fields) for fields in groups]
    return [("".join(fields[:1]), fields) for fields in lists]


def _report(text: str) -> Report:
    report: Report = json.loads(text)
    if report.get("skipped"):
        first = report["reasons"][0]
        log.warning("bad samples were skipped: %d, the first being: %s", report["skipped"], first)
    return report
