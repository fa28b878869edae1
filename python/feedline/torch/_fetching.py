"""Calls a dataset and its collate_fn, in a worker or on the training thread."""

import contextlib
import functools
import inspect
import itertools
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import Subset, default_collate

from feedline import _callables
from feedline._caching import CacheHandle
from feedline._dataset import Dataset, cached_in
from feedline._seeding import Seeder
from feedline.torch import _lowering
from feedline.torch._config import Config

_MASK = (1 << 64) - 1


class NoSample:
    """The placeholder key of an empty batch, which the engine cannot represent."""


def takes_batches(dataset: Any) -> bool:
    """Whether the dataset has `__getitems__`. A Subset's does not count, as it only delegates."""
    while getattr(type(dataset), "__getitems__", None) is getattr(Subset, "__getitems__", False):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def is_whole(config: Config) -> bool:
    """Whether a single call to the dataset returns all the data of a step."""
    return not config.batched or takes_batches(config.dataset)


def split_keys(batch: Any) -> list[Any]:
    return list(batch) or [NoSample]


def whole_key(key: Any) -> list[Any]:
    return [key]


def annotate(error: BaseException, subject: str) -> None:
    """Adds `subject` to the message of `error`, which keeps its type."""
    if error.args == (str(error),):
        error.args = (f"{error} ({subject})",)
    elif not error.args and not str(error):
        error.args = (subject,)
    if subject not in str(error):
        error.add_note(f"It was raised {subject}")


def annotate_item_error(error: Exception, key: Any) -> None:
    if not hasattr(error, "dataset_index"):
        with contextlib.suppress(Exception):  # Some exceptions are frozen.
            error.dataset_index = key  # type: ignore[attr-defined]
            annotate(error, f"at dataset index {reprlib.repr(key)}")


def collate_seed(first_seed: int) -> int:
    return (first_seed * 0x9E3779B97F4A7C15 + 1) & _MASK


class Fetcher:
    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        batched: bool,
        native: bool,
        cache: CacheHandle | None = None,
    ) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn
        self.takes_batches = batched and takes_batches(dataset)
        self._whole = not batched or self.takes_batches
        # The dataset's own method, unless native ops load its items, which take their seed.
        self.plain_get: Callable[[Any], Any] | None = None
        self._get: Callable[[Any, int], Any]
        if not self.takes_batches and isinstance(dataset, Dataset):
            self._get = (cached_in(dataset, cache) if cache and batched else dataset).sample
        elif not self.takes_batches and native and (lowering := _lowering.lower(dataset)).ops:
            self._get = _lowering.Getter(lowering, cache)
        else:
            get = dataset.__getitems__ if self.takes_batches else _getter(dataset)
            self.plain_get = get
            self._get = lambda key, _: get(key)
        self.seeder = Seeder()
        self.has_default_collate = collate_fn is default_collate

    def item(self, key: Any, seed: int) -> Any:
        if key is NoSample:
            return NoSample
        try:
            return _callables.call(
                lambda key: self._get(key, seed), key, seed, self._dataset, self.seeder
            )
        except Exception as error:
            annotate_item_error(error, key)
            raise

    def collate(self, items: list[Any], keys: list[Any], first_seed: int | None) -> Any:
        """Without a seed, the caller has taken care of the generators."""
        samples = items[0] if self._whole else [] if items[0] is NoSample else items
        try:
            if first_seed is None:
                return self._collate_fn(samples)
            seed = collate_seed(first_seed)
            return _callables.call(self._collate_fn, samples, seed, self._collate_fn, self.seeder)
        except Exception as error:
            annotate_collate_error(error, samples, keys[0] if self._whole else keys)
            raise

    def batch(self, keys: list[Any], seeds: list[int]) -> Any:
        """Loads a whole batch on the training thread, and restores that thread's generators."""
        with self.seeder:
            # Not `map`, which would take a dataset's StopIteration for its own end.
            items = [self.item(key, seed) for key, seed in zip(keys, seeds, strict=True)]
            return self.collate(items, keys, seeds[0])


def _getter(dataset: Any) -> Callable[[Any], Any]:
    """Like `dataset[key]`. A plain method is bound once, which makes each call faster."""
    method = inspect.getattr_static(type(dataset), "__getitem__", None)
    return (
        method.__get__(dataset)
        if inspect.isfunction(method)
        else functools.partial(operator.getitem, dataset)
    )


def annotate_collate_error(error: Exception, samples: Any, keys: Any = None) -> None:
    subject = "while collating"
    with contextlib.suppress(Exception):  # The samples and the keys may be anything.
        subject += "" if keys is None else f" the dataset indices {reprlib.repr(keys)}"
        if isinstance(samples, list):
            names = [f"index {key!r}" for key in keys] if keys is not None else None
            subject += _mismatch(samples, names or [f"row {n}" for n in range(len(samples))])
    with contextlib.suppress(Exception):
        annotate(error, subject)


def _mismatch(samples: list[Any], names: list[str]) -> str:
    """Describes the first difference in structure between the first sample and another."""
    first = list(_structure("sample", samples[0]))
    for name, sample in zip(names[1:], samples[1:], strict=True):
        for (path, ours), (_, theirs) in zip(first, _structure("sample", sample), strict=False):
            if ours != theirs:
                return f"; {path} is {ours} at {names[0]}, but {theirs} at {name}"
    return ""


def _structure(path: str, value: Any) -> Iterator[tuple[str, str]]:
    kind = type(value).__name__
    if isinstance(value, Mapping):
        keys = sorted(value, key=str)
        yield path, f"a {kind} of {keys}"
        for key in keys:
            yield from _structure(f"{path}[{key!r}]", value[key])
    elif isinstance(value, list | tuple):
        yield path, f"a {kind} of {len(value)}"
        for at, item in itertools.islice(enumerate(value), 20):
            yield from _structure(f"{path}[{at}]", item)
    elif hasattr(value, "shape"):
        yield path, f"of shape {tuple(value.shape)}"
    elif value is None:
        yield path, "None"
    else:
        yield path, "a number" if kind in ("int", "float") else f"a {kind}"


class Batches(Iterator[tuple[Any, int]]):
    """Yields an iterable's batches and their sizes. It continues after an exception, if it can."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], size: int | None, drop: bool
    ) -> None:
        self._items = iter(dataset)
        self._collate = collate
        self._size = size
        self._drop = drop
        self._ended = False

    def __next__(self) -> tuple[Any, int]:
        size = self._size or 1
        items = [] if self._ended else list(itertools.islice(self._items, size))
        self._ended = len(items) < size
        if not items or (self._ended and self._drop):
            raise StopIteration
        try:
            return self._collate(items if self._size else items[0]), len(items)
        except Exception as error:
            annotate_collate_error(error, items if self._size else None)
            raise
