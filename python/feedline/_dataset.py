"""`Dataset`: an immutable, lazy sequence of samples, and the operations that derive new ones."""

import dataclasses
import itertools
import json
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline import _checks, _native, _runners, _sequences
from feedline._caching import AutoCache, CacheHandle
from feedline._callables import Callback, Predicate, Transform
from feedline._errors import ArgumentError, SourceError, StateError, UnknownKeyError, log
from feedline._op import Op, spec
from feedline._packed_rows import are_unshifted, as_packed_row
from feedline._statistics import Statistics
from feedline._user_code import (
    LOCAL_EXECUTORS,
    Executor,
    Identities,
    LocalExecutor,
    identify,
    identify_pure,
    isolated,
    job_on,
    seeded,
)
from feedline.video import _confined

AnyTransform = Op | Transform


@dataclasses.dataclass(frozen=True)
class Field:
    """The type and shape of one field, as `Dataset.schema` reports them.

    Attributes:
        kind: `"encoded_image"`, `"image"`, `"boxes"`, `"mask"`, `"frames"`, `"volume"`, `"audio"`,
            `"tokens"`, `"array"`, `"bytes"`, `"text"` or `"object"`.
        dtype: The name of an image's or array's element type.
        shape: Its dimensions, with None for one that varies among samples.
        nullable: Whether the value may be None.

    Example:
        >>> fl.from_arrays({"x": np.zeros((5, 3), np.float32)}).schema["x"]
        Field(kind='array', dtype='float32', shape=(3,), nullable=False)
    """

    kind: str
    dtype: str | None
    shape: tuple[int | None, ...] | None
    nullable: bool = False


_RAISE: Any = object()


class Dataset:
    """A sequence of samples, each a dict of fields. It is immutable, and reads data lazily.

    Create one with `feedline.open`, `from_sql`, `from_arrays` or `from_python`.

    Example:
        >>> dataset = fl.from_arrays({"text": ["a", "b", "c"]})
        >>> len(dataset), dataset[1]
        (3, {'text': 'b'})
    """

    def __init__(
        self, native: _native.Dataset, build: Callable[..., "Dataset"], *args: Any
    ) -> None:
        if not isinstance(native, _native.Dataset):
            raise ArgumentError("create a Dataset with feedline.open or feedline.from_arrays")
        self._native = native
        # How to rebuild it after pickling. This also keeps its parents' callbacks alive.
        self._recipe = (build, args)
        self._callbacks: list[Callback] = []
        self._has_user_memory = False
        self._parents = list(_datasets_among(args))

    def __len__(self) -> int:
        return self._native.len()

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "dict[str, Any] | Dataset":
        """Returns a sample, with new random parameters on each call. A slice gives a dataset."""
        if isinstance(index, slice):
            return self.select(index)
        return self._sample(index, None)

    @property
    def __getitems__(self) -> None:
        """torch's DataLoader looks this up before it loads by index, which has no epoch."""
        self._native.refuse_rotation("a DataLoader or a Trainer, unlike fl.Loader,")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        _native.Cache.begin_pass()
        return (self[index] for index in range(len(self)))

    def sample(self, index: SupportsIndex, seed: int = 0, epoch: int = 0) -> dict[str, Any]:
        """Returns a sample exactly as a loader would yield it.

        Args:
            index: The sample's index.
            seed: The loader's seed.
            epoch: The epoch.

        Example:
            >>> fl.from_arrays({"text": ["a", "b"]}).sample(1, seed=7, epoch=2)
            {'text': 'b'}
        """
        rng_key = _checks.whole_number("seed", seed), _checks.whole_number("epoch", epoch)
        with seeded(self):
            return self._sample(index, rng_key)

    def _sample(self, index: SupportsIndex, rng_key: tuple[int, int] | None) -> dict[str, Any]:
        sample = self._native.sample(_checks.position("index", index, len(self)), rng_key)
        for notice in self._native.take_notices():
            log.warning("%s", notice)
        shifts = self._native.shift_labels()
        is_unshifted = are_unshifted(sample) if shifts is None else not shifts
        return as_packed_row(sample) if is_unshifted else sample

    def get(self, key: str | int, default: Any = _RAISE) -> Any:
        """Returns the sample with a given key.

        A packed dataset finds it with a few small reads. Any other dataset scans its keys.

        Args:
            key: A key, as `key()` returns it.
            default: The result if no sample has that key. Without it, a KeyError is raised.

        Example:
            >>> dataset = fl.from_arrays({"text": ["a", "b"]})
            >>> dataset.get(dataset.key(1)), dataset.get("missing", None)
            ({'text': 'b'}, None)
        """
        is_number = isinstance(key, numbers.Integral)
        index = self._native.find(str(key) if is_number else _checks.string("key", key))
        if index is None and default is _RAISE:
            raise UnknownKeyError(f"no sample has the key {key!r}")
        return default if index is None else self[index]

    @property
    def revision(self) -> int | None:
        """The revision of the packed dataset that it comes from, or None."""
        return self._native.revision()

    def key(self, index: SupportsIndex, epoch: int = 0) -> str:
        """Returns a sample's key: a relative path or a row number, which survives moving the data.

        Args:
            index: The sample's index.
            epoch: Matters only for a mix that uses part of a dataset in each epoch.

        Example:
            >>> fl.from_arrays({"text": ["a", "b"]}).key(1)
            '1'
        """
        index = _checks.position("index", index, len(self))
        return self._native.key(index, _checks.whole_number("epoch", epoch))

    @property
    def schema(self) -> dict[str, Field]:
        """The type and shape of each field, by name.

        After a Python callable, these are inferred from the first sample. So is the type of a
        decoded image.
        """
        with seeded(self):
            fields = json.loads(self._native.schema(True))
        return {
            name: Field(kind, dtype, None if shape is None else tuple(shape), nullable)
            for name, kind, dtype, shape, nullable in fields
        }

    @property
    def classes(self) -> list[str] | None:
        """The class names of an image folder or a Hugging Face ClassLabel, by label. Or None."""
        return self._native.classes()

    def map(self, *steps: AnyTransform | Sequence[AnyTransform]) -> "Dataset":
        """Returns a dataset that applies transforms to every sample, in order.

        Args:
            steps: Native ops, callables that take and return a dict of fields, or lists of those,
                such as a recipe. A loader runs callables in worker processes. Batch ops such as
                MixUp must come last: a loader applies them, but indexing a sample does not.

        Example:
            >>> images = fl.from_arrays({"image": np.zeros((2, 32, 32, 3), np.uint8)})
            >>> images.map(fl.ops.RandomCrop(24), fl.ops.RandomHorizontalFlip())[0]["image"].shape
            (24, 24, 3)
        """
        flat = [_confined(transform, self._native) for transform in _flatten(steps)]
        native = [spec(each) if isinstance(each, Op) else Callback(each) for each in flat]
        mapped = Dataset(self._native.map(native), Dataset.map, self, flat)
        mapped._callbacks = [each for each in native if isinstance(each, Callback)]
        return mapped

    def cache(
        self,
        *,
        memory: int | str | None = None,
        dir: _checks.PathLike | None = None,
        disk: int | str | None = None,
        shared: _checks.PathLike | None = None,
        shared_size: int | str | None = None,
        ttl: _checks.Duration | None = None,
        version: str | int | None = None,
        allow_random: bool = False,
    ) -> "Dataset":
        """Returns a dataset that loads each sample once and caches it, by default in memory.

        Samples that do not fit are loaded each time. An entry is invalidated when its file or a
        transform changes. Python code is rerun on a few samples, to detect whether it is random
        or has changed.

        Args:
            memory: The memory limit, in bytes or as `"8GB"`. With a folder it defaults to 0, since
                the page cache serves that. Otherwise it defaults to this rank's share of a quarter
                of the machine's memory.
            dir: A folder on a local disk, shared by all ranks and by later runs.
            disk: The limit for all datasets in that folder. Defaults to half of the free space.
                Without `dir`, it applies to the user's cache folder.
            shared: A network folder, which is tried after the local one.
            shared_size: The limit for the network folder.
            ttl: The age at which an entry expires: seconds, a timedelta, or as `"12h"`.
            version: Identifies the data. Changes to SQL, arrays and Python objects cannot be
                detected, so their entries outlive the run only with a `version` or a `ttl`.
            allow_random: Allows random transforms before the cache. Every epoch then gets the
                same result from them.

        Example::

            decoded = fl.open("photos").map(ops.DecodeImage(), ops.Resize(256)).cache(memory="8GB")
            train = decoded.map(ops.RandomCrop(224))
        """
        given = AutoCache(
            memory=memory,
            dir=dir,
            disk=disk,
            shared=shared,
            shared_size=shared_size,
            ttl=ttl,
            version=version,
        )
        allow_random = _checks.flag("allow_random", allow_random)
        return cached_in(self, CacheHandle.of(given, len(self), allow_random=allow_random))

    def pack_sequences(
        self,
        length: int,
        method: Literal["concat", "best_fit"] = "concat",
        *,
        field: str = "input_ids",
        shift_labels: bool | None = None,
        pad_id: int | None = None,
        skip_bad: bool = False,
    ) -> "Dataset":
        """Packs documents into rows of `length` tokens. Every token appears exactly once.

        A row has `input_ids`, `labels`, `position_ids` and `segment_ids`. The transforms so far
        run now, and their tokens are stored in the user's cache folder, so they must not be
        random. A token is left out of the loss where a document's `labels` are -100, or where its
        `assistant_masks`, `completion_mask` or `loss_mask` is 0.

        Args:
            length: The number of tokens in a row.
            method: `"concat"` joins the documents and cuts wherever a row ends. `"best_fit"` cuts
                only documents that are longer than a row, and pads a little.
            field: The field with each document's tokens.
            shift_labels: Required. Pass False for a model that shifts the labels itself, as those
                of transformers do. Batches then also have `use_cache`, so that `model(**batch)`
                keeps the documents apart. True makes each label the next token, for your own loss.
            pad_id: The token that fills the rest of a row. Defaults to the pad id of `Tokenize`'s
                tokenizer, or else 0.
            skip_bad: Counts and skips bad documents instead of raising.

        Example:
            >>> documents = fl.from_arrays({"input_ids": [np.arange(3), np.arange(5)]})
            >>> documents.pack_sequences(4, shift_labels=False)[0]["input_ids"].tolist()
            [0, 1, 2, 0]
        """
        options = _sequences.packing_options(method, field, shift_labels, pad_id, skip_bad)
        packed = _packed(self, _checks.whole_number("length", length), options)
        for problem in packed._native.problems():
            log.warning("pack_sequences: %s", problem)
        return packed

    def statistics(
        self,
        fields: Iterable[str] | None = None,
        *,
        channel_axis: int | None = None,
        skip_bad: bool = False,
        executor: Executor | None = "auto",
    ) -> Statistics:
        """Computes each field's mean, deviation, range, class counts and sizes, on all cores.

        Encoded images are decoded. Random transforms behave as for seed 0 and epoch 0.

        Args:
            fields: The fields to describe. Defaults to all.
            channel_axis: The channel axis of arrays with two or more axes: 0 or -1. By default it
                is guessed.
            skip_bad: Counts and skips bad samples instead of raising.
            executor: Where Python code runs, as for a `Loader`, or a Ray cluster to run on.

        Example:
            >>> fl.from_arrays({"x": [1.0, 3.0]}).statistics()["x"].mean
            [2.0]
        """
        names = None if fields is None else _checks.strings("fields", fields)
        if channel_axis not in (None, 0, -1):
            raise ArgumentError(f"channel_axis must be 0 or -1, not {channel_axis!r}")
        identify_pure(self)
        skips = _checks.flag("skip_bad", skip_bad)
        with job_on(executor, [self]) as tasks:
            return Statistics(_native.statistics(self._native, names, channel_axis, skips, tasks))

    def rename(self, names: Mapping[str, str]) -> "Dataset":
        """Returns a dataset with renamed fields.

        Args:
            names: The changes, as `{old: new}`.

        Example:
            >>> fl.from_arrays({"txt": ["a"]}).rename({"txt": "text"})[0]
            {'text': 'a'}
        """
        if not isinstance(names, Mapping):
            raise ArgumentError(f"rename needs a dict such as {{'old': 'new'}}, not {names!r}")
        _checks.strings("the names", [*names, *names.values()])
        return Dataset(self._native.rename(list(names.items())), Dataset.rename, self, dict(names))

    def select(
        self,
        indices: ArrayLike | Iterable[int] | slice | _checks.PathLike,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Returns the samples at `indices`, in that order. Each repeat is augmented anew.

        Args:
            indices: Integers, a slice, or a boolean mask as long as the dataset. It may also be
                the path or URL of a selection that `dedup` wrote for this data.
            storage_options: Credentials and settings for that URL.

        Example:
            >>> list(fl.from_arrays({"text": ["a", "b", "c"]}).select([2, 0]))
            [{'text': 'c'}, {'text': 'a'}]
        """
        if isinstance(indices, str | os.PathLike):
            location = _checks.path("the selection", indices)
            storage = _checks.storage(storage_options)
            native = self._native.select_from(location, storage)
            return Dataset(native, Dataset.select, self, native.selection())
        rows = _rows(indices, len(self))
        return Dataset(self._native.select(rows), Dataset.select, self, rows)

    def filter(
        self, fn: Callable[[dict[str, Any]], object], *, executor: LocalExecutor = "auto"
    ) -> "Dataset":
        """Returns the samples for which `fn` is true.

        `fn` is called now, once for each sample, so that `len` stays correct. Filter before `map`
        where you can, or else the transforms run for the filter too.

        Args:
            fn: Takes a sample.
            executor: By default `fn` runs in this process, on one sample at a time. If it is slow,
                pass `"process"`, or `"thread"` if it and the callables before it are thread-safe.

        Example:
            >>> len(fl.from_arrays({"x": np.arange(10)}).filter(lambda sample: sample["x"] < 3))
            3
        """
        if not callable(fn):
            raise ArgumentError(f"filter needs a callable, not {fn!r}")
        predicate = Callback(Predicate(fn))
        _checks.choice("executor", executor, LOCAL_EXECUTORS)
        # Most predicates take less time than a round trip to another process.
        runner = (
            _runners.serially([predicate])
            if executor == "auto"
            else _runners.running([predicate], {predicate.name: fn}, executor)
        )
        with isolated([self], executor), runner:
            native = self._native.filter(predicate)
        if native.listings():  # The predicate is called for new samples too, so keep it alive.
            return Dataset(native, _filtered, self, predicate)
        return Dataset(native, Dataset.select, self, native.selection())

    def split(
        self,
        fractions: Mapping[str, float],
        seed: int = 0,
        stratify: str | Iterable[Any] | None = None,
        group: str | Iterable[Any] | None = None,
    ) -> dict[str, "Dataset"]:
        """Splits the samples into named parts.

        A sample's part depends only on the seed and on its `group`, or else its key. The sizes
        therefore match the fractions only approximately. A key changes when a file moves, a row
        shifts or a glob's root widens. For a split that survives such changes, pass `group="id"`.

        Args:
            fractions: Each part's share. The shares must add up to 1.
            seed: Selects one of the possible splits.
            stratify: A field's name, or a value for each sample. Each value's samples are split in
                the given proportions, to within one. Such a split changes as the data grows.
            group: A field's name, or a value for each sample. Samples with one value stay together.

        Example:
            >>> parts = fl.from_arrays({"x": np.arange(1000)}).split({"train": 0.9, "val": 0.1})
            >>> len(parts["train"]) + len(parts["val"])
            1000
        """
        if not isinstance(fractions, Mapping) or not all(
            isinstance(share, numbers.Real) for share in fractions.values()
        ):
            raise ArgumentError(
                f"split needs a dict such as {{'train': 0.9, 'val': 0.1}}, not {fractions!r}"
            )
        shares = [float(share) for share in fractions.values()]
        seed = _checks.whole_number("seed", seed)
        args = (shares, seed, _grouping("stratify", stratify), _grouping("group", group))
        parts = {}
        for at, (name, part) in enumerate(zip(fractions, _split(self, args), strict=True)):
            parts[name] = Dataset(part, _split_part, self, args, at)
            if warning := _size_warning(
                part.len(), shares[at], len(self), is_grouped=group is not None
            ):
                warnings.warn(f"the split's part {name!r} {warning}", stacklevel=2)
        return parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (*self._recipe, self._native.fingerprint(), self._native.listings())

    def __repr__(self) -> str:
        return repr(self._native)


def _unpickle(
    build: Callable[..., Dataset], args: tuple[Any, ...], fingerprint: Any, listings: list[str]
) -> Dataset:
    dataset = build(*args)
    if listings:
        # A worker that starts late in a run must not fail because early files were removed.
        try:
            dataset._native = dataset._native.as_listed(listings)
        except (SourceError, StateError) as error:
            log.warning("the unpickled dataset uses the data as it is now, since %s", error)
    elif dataset._native.fingerprint() != fingerprint:
        raise SourceError("the data has changed since this dataset was pickled; open it again")
    return dataset


def _datasets_among(arguments: tuple[Any, ...]) -> Iterator[Dataset]:
    for argument in arguments:
        items = argument if isinstance(argument, list) else [argument]
        yield from itertools.takewhile(lambda item: isinstance(item, Dataset), items)


def cached_in(dataset: Dataset, store: CacheHandle, known: Identities | None = None) -> Dataset:
    known = identify(dataset, store, known)
    return Dataset(dataset._native.cached_in(store.native), cached_in, dataset, store, known)


def _packed(documents: Dataset, length: int, options: str) -> Dataset:
    identify_pure(documents)
    with isolated([documents]):
        native = documents._native.pack_sequences(length, options)
    return Dataset(native, _packed, documents, length, options)


def _filtered(whole: Dataset, predicate: Callback) -> Dataset:
    return Dataset(whole._native.filter(predicate), _filtered, whole, predicate)


def _size_warning(size: int, share: float, total: int, is_grouped: bool) -> str | None:
    """Describes a suspicious size of a split's part. Groups can explain any size but 0."""
    again = "if the samples are a part of an earlier split, pass another seed"
    if share > 0 and size == 0:
        return f"is empty: there may be too few samples or groups for its share; {again}"
    expected = share * total
    if not is_grouped and abs(size - expected) > max(5 * expected**0.5, 0.05 * expected, 5):
        found = f"has {size / total:.1%} of the samples, which is far from its share"
        return f"{found}: samples with one key stay together, and {again}"
    return None


def _split(whole: Dataset, args: tuple[Any, ...]) -> list[_native.Dataset]:
    reads_fields = any(isinstance(argument, str) for argument in args)
    with isolated([whole] if reads_fields else []):
        return whole._native.split(*args)


def _split_part(whole: Dataset, args: tuple[Any, ...], at: int) -> Dataset:
    return Dataset(_split(whole, args)[at], _split_part, whole, args, at)


def _flatten(transforms: Iterable[Any]) -> Iterator[AnyTransform]:
    for transform in transforms:
        if isinstance(transform, list | tuple):
            yield from _flatten(transform)
        elif isinstance(transform, type) and issubclass(transform, Op):
            raise ArgumentError(f"map needs an op, not its class: write {transform.__name__}(...)")
        elif getattr(transform, "__module__", None) == "feedline.recipes":
            raise ArgumentError(f"map needs a recipe's ops: write {transform.__name__}()")
        elif isinstance(transform, Op) or callable(transform):
            yield transform
        else:
            raise ArgumentError(f"map takes ops, callables and lists of them, not {transform!r}")


def _rows(indices: Any, length: int) -> NDArray[np.uint64]:
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length)).astype(np.uint64)
    is_lazy = isinstance(indices, Iterable) and not hasattr(indices, "__array__")
    rows = np.asarray(list(indices) if is_lazy else indices)
    if rows.dtype == bool and rows.shape == (length,):
        rows = np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ArgumentError(
            f"select needs a list of integers, a slice, or a mask of {length} booleans, "
            f"not {rows.dtype} values of shape {rows.shape}"
        )
    for extreme in (rows.min(), rows.max()) if rows.size else ():
        _checks.position("index", extreme, length)
    return (rows.astype(np.int64) % max(length, 1)).view(np.uint64)


def _grouping(name: str, by: Any) -> str | list[str] | None:
    if by is None or isinstance(by, str):
        return by
    if not isinstance(by, Iterable):
        raise ArgumentError(f"{name} must be a field's name or a value per sample, not {by!r}")
    return [str(value) for value in (by.tolist() if hasattr(by, "tolist") else by)]
