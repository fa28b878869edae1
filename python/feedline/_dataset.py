"""The immutable, lazy dataset."""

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
from feedline._caching import AutoCache, Store
from feedline._callables import Callback, Judge, Transform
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

Step = Op | Transform


@dataclasses.dataclass(frozen=True)
class Field:
    """What is known of one field.

    Attributes:
        kind: `"encoded_image"`, `"image"`, `"boxes"`, `"mask"`, `"frames"`, `"volume"`, `"audio"`,
            `"tokens"`, `"array"`, `"bytes"`, `"text"` or `"object"`.
        dtype: The name of an image's or array's element type.
        shape: Its dimensions, with None for one that varies among samples.
        nullable: Whether the value may be None.
    """

    kind: str
    dtype: str | None
    shape: tuple[int | None, ...] | None
    nullable: bool = False


_RAISE: Any = object()


class Dataset:
    """Samples by index, each a dict of fields. It never changes, and reads nothing until asked.

    Get one from `feedline.open`, `from_sql`, `from_arrays` or `from_python`.
    """

    def __init__(self, native: _native.Dataset, make: Callable[..., "Dataset"], *args: Any) -> None:
        if not isinstance(native, _native.Dataset):
            raise ArgumentError("make a Dataset with feedline.open or feedline.from_arrays")
        self._native = native
        # How to make it again. This also keeps alive the callbacks of the datasets it came from.
        self._recipe = (make, args)
        self._callbacks: list[Callback] = []
        self._has_users_memory = False
        self._parents = list(_datasets_among(args))

    def __len__(self) -> int:
        return self._native.len()

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "dict[str, Any] | Dataset":
        """The sample, with fresh random draws. A slice gives a dataset."""
        if isinstance(index, slice):
            return self.select(index)
        return self._sample(index, None)

    @property
    def __getitems__(self) -> None:
        """A torch DataLoader looks this up before it loads by index, which names no epoch."""
        self._native.refuse_rotation("a DataLoader or a Trainer, unlike fl.Loader,")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        _native.Cache.begin_pass()
        return (self[index] for index in range(len(self)))

    def sample(self, index: SupportsIndex, seed: int = 0, epoch: int = 0) -> dict[str, Any]:
        """The sample exactly as a loader with `seed` gives it in `epoch`."""
        draws = _checks.whole_number("seed", seed), _checks.whole_number("epoch", epoch)
        with seeded(self):
            return self._sample(index, draws)

    def _sample(self, index: SupportsIndex, draws: tuple[int, int] | None) -> dict[str, Any]:
        sample = self._native.sample(_checks.position("index", index, len(self)), draws)
        for notice in self._native.take_notices():
            log.warning("%s", notice)
        shifts = self._native.shift_labels()
        is_unshifted = are_unshifted(sample) if shifts is None else not shifts
        return as_packed_row(sample) if is_unshifted else sample

    def get(self, key: str | int, default: Any = _RAISE) -> Any:
        """The sample that has `key`. If none has, it raises a KeyError, or gives `default`.

        A packed dataset looks it up with a few small reads. Any other goes through its keys.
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
        """A name for the sample that survives moving the data: a relative path, or a row number.

        `epoch` matters only for a mix that uses part of a source.
        """
        index = _checks.position("index", index, len(self))
        return self._native.key(index, _checks.whole_number("epoch", epoch))

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by name.

        After a Python callable, they are read off the first sample. So is a decoded image's type.
        """
        with seeded(self):
            fields = json.loads(self._native.schema(True))
        return {
            name: Field(kind, dtype, None if shape is None else tuple(shape), nullable)
            for name, kind, dtype, shape, nullable in fields
        }

    @property
    def classes(self) -> list[str] | None:
        """The class names by label, of an image folder or a Hugging Face ClassLabel. Or None."""
        return self._native.classes()

    def map(self, *steps: Step | Sequence[Step]) -> "Dataset":
        """The dataset with `steps` applied to every sample, in order.

        Args:
            steps: Native ops, callables that take and return a dict of fields, or lists of those,
                such as a recipe. A loader runs callables in worker processes. Ops on batches, such
                as MixUp, come last: a loader applies them, and single samples are without them.
        """
        flat = [_confined(step, self._native) for step in _flatten(steps)]
        native_steps = [spec(step) if isinstance(step, Op) else Callback(step) for step in flat]
        mapped = Dataset(self._native.map(native_steps), Dataset.map, self, flat)
        mapped._callbacks = [step for step in native_steps if isinstance(step, Callback)]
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
        """The same samples, each of which is made only once and then kept. By default in memory.

        What does not fit is made each time. A sample is made again when its file or a step changes.
        Python code is run again for a few samples, to see whether it is random or has changed.

        Args:
            memory: The limit in memory, in bytes or as `"8GB"`. By default 0 if there is a
                folder, which the page cache serves; or else this rank's share of a quarter of all.
            dir: A folder on a local disk, which all ranks and later runs share.
            disk: The limit for all datasets there. By default half of what is free. Without `dir`,
                it is for the user's cache folder.
            shared: A network folder, which is asked after the local one.
            shared_size: The limit for that.
            ttl: The age at which a sample is made again: seconds, a timedelta, or as `"12h"`.
            version: Names the data. SQL, arrays and Python objects outlive the run only under a
                `version` or a `ttl`, since their changes cannot be seen.
            allow_random: Whether random steps may come before the cache. Every epoch then has the
                same draws from those.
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
        return cached_in(self, Store.of(given, len(self), allow_random=allow_random))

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
        """Rows of `length` tokens that hold each token of each sample once.

        A row has `input_ids`, `labels`, `position_ids` and `segment_ids`. The steps so far run now,
        and their tokens are kept in the user's cache folder, so those must not be random. A token
        stays out of the loss where a document's `labels` are -100, or where its `assistant_masks`,
        `completion_mask` or `loss_mask` is 0.

        Args:
            length: The tokens in a row.
            method: `"concat"` lays the documents end to end, and cuts wherever a row ends.
                `"best_fit"` cuts only those that are longer than a row, and pads a little.
            field: The field with each document's tokens.
            shift_labels: Required. False is for a model that shifts the labels itself, as those of
                transformers do; batches then also have `use_cache`, so that `model(**batch)` keeps
                the documents apart. True makes each label the next token, for a loss of your own.
            pad_id: What fills the rest of a row. By default the pad id of `Tokenize`'s tokenizer,
                or else 0.
            skip_bad: Whether bad documents are counted and left out, instead of raising.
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
        """Each field's mean, deviation, range, class counts and sizes, from one pass on all cores.

        Encoded images are decoded. Random steps draw as for seed 0 and epoch 0.

        Args:
            fields: The fields to describe. By default all.
            channel_axis: The channels' axis in arrays of two or more axes, 0 or -1. By default it
                is guessed.
            skip_bad: Whether bad samples are counted and left out, instead of raising.
            executor: Where Python code runs, as for a `Loader`; or a Ray cluster to read them on.
        """
        names = None if fields is None else _checks.strings("fields", fields)
        if channel_axis not in (None, 0, -1):
            raise ArgumentError(f"channel_axis must be 0 or -1, not {channel_axis!r}")
        identify_pure(self)
        skips = _checks.flag("skip_bad", skip_bad)
        with job_on(executor, [self]) as tasks:
            return Statistics(self._native.statistics(names, channel_axis, skips, tasks))

    def rename(self, names: Mapping[str, str]) -> "Dataset":
        """The dataset with fields renamed, given as `{old: new}`."""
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
        """The samples at `indices`, in that order. A repeated sample gets its own random draws.

        Args:
            indices: Integers, a slice, or a boolean mask as long as the dataset. Or else the path
                or URL of a selection that `dedup` made from this data.
            storage_options: For that URL.
        """
        if isinstance(indices, str | os.PathLike):
            place, storage = (
                _checks.path("the selection", indices),
                _checks.storage(storage_options),
            )
            native = self._native.select_from(place, storage)
            return Dataset(native, Dataset.select, self, native.selection())
        rows = _rows(indices, len(self))
        return Dataset(self._native.select(rows), Dataset.select, self, rows)

    def filter(
        self, fn: Callable[[dict[str, Any]], object], *, executor: LocalExecutor = "auto"
    ) -> "Dataset":
        """The samples for which `fn` is true.

        It is called now, once for each sample, so that `len` stays true. Filter before `map` where
        you can, or the steps run for this too.

        Args:
            fn: Takes a sample.
            executor: By default `fn` runs in this process, on one sample at a time. For a slow one,
                pass `"process"`, or `"thread"` if it and the callables before it are thread-safe.
        """
        if not callable(fn):
            raise ArgumentError(f"filter needs a callable, not {fn!r}")
        judge = Callback(Judge(fn))
        _checks.choice("executor", executor, LOCAL_EXECUTORS)
        # Most predicates take less time than a trip to another process.
        judging = (
            _runners.in_turns([judge])
            if executor == "auto"
            else _runners.running([judge], {judge.name: fn}, executor)
        )
        with isolated([self], executor), judging:
            native = self._native.filter(judge)
        if native.listings():  # It is called again for what arrives, and so must stay alive.
            return Dataset(native, _filtered, self, judge)
        return Dataset(native, Dataset.select, self, native.selection())

    def split(
        self,
        fractions: Mapping[str, float],
        seed: int = 0,
        stratify: str | Iterable[Any] | None = None,
        group: str | Iterable[Any] | None = None,
    ) -> dict[str, "Dataset"]:
        """Divides the samples into named parts, such as `{"train": 0.9, "val": 0.1}`.

        A sample's part depends only on the seed and its `group`, or else its key; the sizes are as
        near the fractions as chance allows. A key changes when a file moves, a row shifts or a
        glob's root widens. For a split that survives changes of the data, pass `group="id"`.

        Args:
            fractions: Each part's share. They must add up to 1.
            seed: Selects one of the possible splits.
            stratify: A field's name, or a value for each sample. Each value's samples are divided
                in the given proportions, to within one. Such a split changes as the data grows.
            group: A field's name, or a value for each sample. Samples with one value stay together.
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
            if doubt := _doubt(part.len(), shares[at], len(self), is_grouped=group is not None):
                warnings.warn(f"the split's part {name!r} {doubt}", stacklevel=2)
        return parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (*self._recipe, self._native.fingerprint(), self._native.listings())

    def __repr__(self) -> str:
        return repr(self._native)


def _unpickle(
    make: Callable[..., Dataset], args: tuple[Any, ...], fingerprint: Any, listings: list[str]
) -> Dataset:
    dataset = make(*args)
    if listings:
        # A worker that is started late in a run must not fail because early files have left.
        try:
            dataset._native = dataset._native.as_listed(listings)
        except (SourceError, StateError) as error:
            log.warning("the unpickled dataset has what is there now, since %s", error)
    elif dataset._native.fingerprint() != fingerprint:
        raise SourceError("the data has changed since this dataset was pickled; open it again")
    return dataset


def _datasets_among(arguments: tuple[Any, ...]) -> Iterator[Dataset]:
    for argument in arguments:
        items = argument if isinstance(argument, list) else [argument]
        yield from itertools.takewhile(lambda item: isinstance(item, Dataset), items)


def cached_in(dataset: Dataset, store: Store, known: Identities | None = None) -> Dataset:
    known = identify(dataset, store, known)
    return Dataset(dataset._native.cached_in(store.native), cached_in, dataset, store, known)


def _packed(documents: Dataset, length: int, options: str) -> Dataset:
    identify_pure(documents)
    with isolated([documents]):
        native = documents._native.pack_sequences(length, options)
    return Dataset(native, _packed, documents, length, options)


def _filtered(whole: Dataset, judge: Callback) -> Dataset:
    return Dataset(whole._native.filter(judge), _filtered, whole, judge)


def _doubt(size: int, share: float, total: int, is_grouped: bool) -> str | None:
    """What is amiss with a part of a split. Groups can explain any size but 0."""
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


def _flatten(steps: Iterable[Any]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, list | tuple):
            yield from _flatten(step)
        elif isinstance(step, type) and issubclass(step, Op):
            raise ArgumentError(f"map needs an op, not its class: write {step.__name__}(...)")
        elif getattr(step, "__module__", None) == "feedline.recipes":
            raise ArgumentError(f"map needs a recipe's ops: write {step.__name__}()")
        elif isinstance(step, Op) or callable(step):
            yield step
        else:
            raise ArgumentError(f"map takes ops, callables and lists of them, not {step!r}")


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
