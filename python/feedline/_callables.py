"""Python callables as transforms: calling them, and seeding the RNG that they use."""

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from feedline import _native, _pillow
from feedline._caching import version_text
from feedline._errors import ArgumentError, Error
from feedline._seeding import Seeder
from feedline._values import copy_containers, native_form

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


class UsageError(ArgumentError):
    """A bug in the user's program that shows only in a transform. `on_error` never hides it."""


class Stateless:
    """Marks a callable of Feedline's own, which is thread-safe and immutable."""


class ItemSource:
    """A callable that returns items of the user's dataset, so its results must be copied."""

    obj: Any

    def may_be_cached(self) -> bool:
        return False

    def prefetch(self, indices: list[int]) -> None:
        """A hint that the next calls are for these items."""


class _Running(threading.local):
    # The running callable's seed, which becomes a generator when it first calls `rng()`.
    rng: int | np.random.Generator | None = None
    # Whether `rng` is None because the callable's results are cached.
    is_cached = False
    # Set while this thread is the only one that uses the random generators.
    seeder: Seeder | None = None
    # Whether user code is running. If it reads another dataset, the generators are not reseeded.
    in_user_code = False


_running = _Running()


def seed_permanently() -> None:
    """Takes over the random generators in a worker process, which runs one callable at a time."""
    _running.seeder = Seeder()
    _running.in_user_code = False
    _running.rng = None


class SeededScope:
    """Seeds the generators for callables on this thread, and restores them on exit."""

    def __init__(self, seeder: Seeder | None = None) -> None:
        self._seeder = seeder or Seeder()

    def __enter__(self) -> None:
        self._outer = _running.seeder, _running.in_user_code
        self._seeder.__enter__()
        _running.seeder = self._seeder
        _running.in_user_code = False

    def __exit__(self, *exception: object) -> None:
        _running.seeder, _running.in_user_code = self._outer
        self._seeder.__exit__()


def in_user_code() -> bool:
    """Whether this thread is running user code that Feedline called."""
    return _running.in_user_code


def has_used_rng() -> bool:
    """Whether the running user code has called `rng()`."""
    return isinstance(_running.rng, np.random.Generator)


class RngProbe:
    """A context for user code that is not expected to call `rng()`."""

    def __enter__(self) -> "RngProbe":
        self._outer = _running.rng, _running.in_user_code
        _running.rng = 0
        _running.in_user_code = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.was_used = has_used_rng()
        _running.rng, _running.in_user_code = self._outer


def call(
    function: Callable[[Any], Any],
    argument: Any,
    seed: int | None,
    user_object: Any,
    seeder: Seeder | None,
) -> Any:
    """Calls user code with `rng()` seeded by `seed`. A `seeder` seeds its other generators too."""

    def attempt(argument: Any) -> Any:
        _running.rng = seed
        return function(argument)

    if _pillow.pending:
        _pillow.install_pending()
    outer = _running.rng, _running.in_user_code
    _running.in_user_code = True
    try:
        if seeder is None or seed is None:
            return attempt(argument)
        return seeder.call(user_object, seed, attempt, argument)
    finally:
        _running.rng, _running.in_user_code = outer


def rng() -> np.random.Generator:
    """Returns the random generator for the sample that the calling transform is processing.

    It is seeded from the loader's seed, the epoch, the sample and the transform. A callable that
    takes all its randomness from it gives the same result on any worker, rank or resumed run.

    Example:
        >>> def add_noise(sample):
        ...     return {"x": sample["x"] + fl.rng().normal()}
        >>> noisy = fl.from_arrays({"x": np.zeros(4)}).map(add_noise)
        >>> bool(noisy.sample(0, seed=1)["x"] == noisy.sample(0, seed=1)["x"])
        True
    """
    if _running.rng is None and _running.is_cached:
        raise UsageError(
            "it uses fl.rng(), so its items cannot be cached; move the random part to a map after "
            "the cache, or pass allow_random=True to reuse one random result for each sample"
        )
    if _running.rng is None:
        raise Error("fl.rng() works only inside a callable or __getitem__, and not under fl.pure")
    if isinstance(_running.rng, int):
        _running.rng = np.random.Generator(np.random.PCG64(_running.rng))
    return _running.rng


@dataclasses.dataclass(frozen=True)
class Pure:
    function: Transform
    version: str | None

    def __call__(self, sample: dict[str, Any]) -> Mapping[str, Any]:
        return self.function(sample)


def pure(fn: Transform, version: str | int | None = None) -> Transform:
    """Declares that `fn` is deterministic, so adding it does not change later transforms' seeds.

    Args:
        fn: A callable whose result depends only on its sample.
        version: Identifies this version of `fn`'s behaviour, which allows its results to be
            cached. Change it to invalidate them.

    Example:
        >>> double = fl.pure(lambda sample: {"x": 2 * sample["x"]}, version=1)
        >>> int(fl.from_arrays({"x": np.arange(4)}).map(double).cache()[3]["x"])
        6
    """
    if not callable(fn):
        raise ArgumentError(f"pure needs a callable, not {fn!r}")
    return Pure(fn, None if version is None else version_text("version", version))


@dataclasses.dataclass(frozen=True)
class Predicate:
    """Wraps the function of `Dataset.filter` as a transform."""

    function: Callable[[dict[str, Any]], object]

    def __call__(self, sample: dict[str, Any]) -> Mapping[str, Any]:
        return {"keep": bool(self.function(sample))}


class Callback:
    """The wrapper through which the engine calls a user's callable."""

    def __init__(self, function: Transform) -> None:
        self.function = function
        self.random = not isinstance(function, Pure)
        self.name = _name_of(function)
        self.is_source = isinstance(function, ItemSource)
        self.user_object = _user_object_of(function)
        self.is_thread_safe = isinstance(self.user_object, Stateless)
        # The callable's part of a cache key. It is set whenever a cache is added.
        self.identity: str | None = None

    @property
    def may_be_cached(self) -> bool:
        if isinstance(self.function, ItemSource):
            return self.function.may_be_cached()
        return isinstance(self.function, Pure) and self.function.version is not None

    def __call__(self, sample: dict[str, Any], seed: int | None, feeds_callable: bool) -> Any:
        """`seed` is None if the result goes into a cache that forbids randomness."""
        if self.is_thread_safe or _running.in_user_code or not _native.must_isolate():
            return self.run(sample, seed, feeds_callable)
        runner = (_runners.get(self) or [_fallback])[-1]
        return runner.run(self, sample, seed, feeds_callable)

    def prefetch(self, indices: list[int]) -> None:
        if isinstance(self.function, ItemSource):
            self.function.prefetch(indices)

    def run(self, sample: dict[str, Any], seed: int | None, feeds_callable: bool) -> Any:
        """Calls the function on this thread."""
        # A callable may read another dataset, whose own callables then run on this thread.
        seeder = None if _running.in_user_code or self.is_thread_safe else _running.seeder
        was_cached = _running.is_cached
        _running.is_cached = self.random and seed is None
        try:
            result = call(
                self.function, sample, seed if self.random else None, self.user_object, seeder
            )
        finally:
            _running.is_cached = was_cached
        if not isinstance(result, Mapping):
            return result  # The engine reports this, as an error that `on_error` cannot hide.
        if not feeds_callable:
            result = {name: native_form(value) for name, value in result.items()}
        if isinstance(self.function, ItemSource):
            # The engine copies the arrays that it is given in native form.
            return {
                name: value
                if type(value) is np.ndarray and not feeds_callable
                else copy_containers(value)
                for name, value in result.items()
            }
        return dict(result)


class Runner(Protocol):
    """Runs callables on behalf of engine threads, which must not run them concurrently."""

    def run(self, callback: Callback, *arguments: Any) -> Any: ...


class SerialRunner:
    """Runs callables in this process, one at a time."""

    def __init__(self, seeder: Seeder | None = None) -> None:
        """The owner of `seeder` restores the generators. Without a seeder, each call does."""
        self._lock = threading.Lock()
        self._seeder = seeder
        self._own_seeders: weakref.WeakKeyDictionary[Callback, Seeder] = weakref.WeakKeyDictionary()

    def run(self, callback: Callback, *arguments: Any) -> Any:
        with self._lock:
            if self._seeder is None:
                with SeededScope(self._own_seeders.setdefault(callback, Seeder())):
                    return callback.run(*arguments)
            _running.seeder = self._seeder
            try:
                return callback.run(*arguments)
            finally:
                _running.seeder = None


# A stack of runners for each callback, and the runner for callbacks whose stack is empty.
_runners: weakref.WeakKeyDictionary[Callback, list[Runner]] = weakref.WeakKeyDictionary()
_fallback = SerialRunner()


@contextlib.contextmanager
def using_runner(runner: Runner, callbacks: Sequence[Callback]) -> Iterator[None]:
    stacks = [_runners.setdefault(callback, []) for callback in callbacks]
    for stack in stacks:
        stack.append(runner)
    try:
        yield
    finally:
        for stack in stacks:
            stack.remove(runner)


def _forget_runners() -> None:
    """A forked child must not use its parent's locks and processes."""
    global _fallback
    _native.forget_engine_thread()
    _runners.clear()
    _fallback = SerialRunner()


os.register_at_fork(after_in_child=_forget_runners)


def _user_object_of(function: Any) -> Any:
    """The user's own object behind a transform."""
    if isinstance(function, Pure | Predicate):
        return _user_object_of(function.function)
    return function.obj if isinstance(function, ItemSource) else function


def _name_of(function: Any) -> str:
    if isinstance(function, Pure | Predicate):
        return _name_of(function.function)
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))
