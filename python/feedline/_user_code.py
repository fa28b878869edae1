"""Finds the user's Python code in a dataset, hashes it, and chooses where it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from feedline import _callables, _code_hash, _runners
from feedline._caching import CacheHandle
from feedline._callables import Callback
from feedline._errors import ArgumentError
from feedline.ray._tasks import Tasks, tasks_on
from feedline.ray._workers import Workers

if TYPE_CHECKING:
    from feedline._dataset import Dataset

LocalExecutor = Literal["auto", "process", "thread"]
Executor = LocalExecutor | Workers
LOCAL_EXECUTORS = ("auto", "process", "thread")
Identities = list[str | None]


def _lineage(dataset: Dataset) -> Iterator[Dataset]:
    """Yields the ancestors of `dataset`, and then `dataset` itself."""
    for parent in dataset._parents:
        yield from _lineage(parent)
    yield dataset


def callbacks_in(dataset: Dataset) -> Iterator[Callback]:
    """The callbacks of the ancestors of `dataset`, and then its own."""
    return (callback for each in _lineage(dataset) for callback in each._callbacks)


def user_parts(dataset: Dataset) -> dict[str, Any]:
    """The user's objects and callables in `dataset`, by name."""
    parts: dict[str, Any] = {}
    for callback in callbacks_in(dataset):
        name = callback.name.removesuffix(".__getitem__")
        name = name if callback.is_source else f"the transform {name}"
        while name in parts:  # Every lambda has the same name.
            name += "'"
        parts[name] = callback.user_object
    return parts


def may_change(dataset: Dataset) -> bool:
    """Whether the program can change its samples: they come from its code or its memory."""
    return runs_user_code(dataset) or any(each._has_user_memory for each in _lineage(dataset))


def runs_user_code(dataset: Dataset) -> bool:
    """Whether loading a sample calls Python code that is not Feedline's own."""
    callbacks = callbacks_in(dataset) if dataset._native.has_callables() else ()
    return not all(callback.is_thread_safe for callback in callbacks)


def isolated(
    datasets: Sequence[Dataset], executor: str = "auto"
) -> contextlib.AbstractContextManager[None]:
    """A context in which the engine may scan `datasets` on many threads."""
    datasets = [dataset for dataset in datasets if runs_user_code(dataset)]
    callbacks = [callback for dataset in datasets for callback in callbacks_in(dataset)]
    return _runners.running(callbacks, _parts_of(datasets), executor)


@contextlib.contextmanager
def job_on(executor: Any, datasets: Sequence[Dataset]) -> Iterator[Tasks | None]:
    """Sets up a job on `datasets`. Yields its Ray tasks, or None if it runs locally."""
    executor = checked_executor("auto" if executor is None else executor)
    if isinstance(executor, Workers):
        with tasks_on(executor, datasets, _parts_of(datasets)) as tasks:
            yield tasks
    else:
        with isolated(datasets, executor):
            yield None


def checked_executor(executor: Any) -> Any:
    if isinstance(executor, Workers) or (isinstance(executor, str) and executor in LOCAL_EXECUTORS):
        return executor
    raise ArgumentError(
        f"executor must be 'auto', 'process', 'thread' or an fl.ray.Workers(...), not {executor!r}"
    )


def _parts_of(datasets: Sequence[Dataset]) -> dict[str, Any]:
    return {name: part for dataset in datasets for name, part in user_parts(dataset).items()}


def seeded(dataset: Dataset) -> contextlib.AbstractContextManager[None]:
    """A context in which callables on this thread are seeded as they would be in a loader."""
    is_needed = dataset._native.has_callables() and not _callables.in_user_code()
    return _callables.SeededScope() if is_needed else contextlib.nullcontext()


def identify(dataset: Dataset, store: CacheHandle, known: Identities | None = None) -> Identities:
    """Hashes the callables for a cache's key. A copy passes the original's hashes as `known`."""
    callbacks = list(callbacks_in(dataset))
    if known is None:
        known = [
            _code_hash.digest(each.function)
            if store.allows_random or each.may_be_cached
            else each.identity
            for each in callbacks
        ]
    for callback, identity in zip(callbacks, known, strict=True):
        callback.identity = identity
    return known


def identify_pure(dataset: Dataset) -> None:
    """Hashes the pure callables, so that a job resumes only if they are unchanged."""
    for callback in callbacks_in(dataset):
        if callback.may_be_cached and not callback.is_source:
            callback.identity = _code_hash.digest(callback.function)
