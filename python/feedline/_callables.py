"""Python callables as steps, and the random generator that they draw from."""

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from feedline import _native
from feedline._caching import version_text
from feedline._errors import ArgumentError, Error
from feedline._seeding import Seeder
from feedline._values import native_form, own_copy

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


class Misfit(ArgumentError):
    """A mistake in the program that shows only in a step. No stand-in may hide it."""


class Stateless:
    """A callable of Feedline's own, which is thread-safe and never changes."""


class Lender:
    """A callable whose results may still belong to the user's dataset, which must not change."""

    obj: Any

    def may_be_cached(self) -> bool:
        return False


class _Running(threading.local):
    # The running callable's seed, until it first asks for the generator.
    draws: int | np.random.Generator | None = None
    # Whether that is None because the callable's results are cached.
    is_cached = False
    # It is there while this thread is the only one that uses the generators.
    seeder: Seeder | None = None
    # Whether user code is running. A dataset that it reads goes on with its generators as they are.
    is_inside = False


_running = _Running()


def seed_from_now() -> None:
    """In a worker process, which runs one callable at a time, the generators are ours for good."""
    _running.seeder, _running.is_inside, _running.draws = Seeder(), False, None


class Seeded:
    """Within it, callables on this thread get seeded generators. Afterwards those are restored."""

    def __init__(self, seeder: Seeder | None = None) -> None:
        self._seeder = seeder or Seeder()

    def __enter__(self) -> None:
        self._outer = _running.seeder, _running.is_inside
        self._seeder.__enter__()
        _running.seeder, _running.is_inside = self._seeder, False

    def __exit__(self, *exception: object) -> None:
        _running.seeder, _running.is_inside = self._outer
        self._seeder.__exit__()


def is_inside() -> bool:
    """Whether user code that Feedline has called is running on this thread."""
    return _running.is_inside


def call(
    function: Callable[[Any], Any],
    argument: Any,
    seed: int | None,
    holder: Any,
    seeder: Seeder | None,
) -> Any:
    """Calls user code, whose `rng` has `seed`. With a seeder, so do its other generators."""

    def attempt(argument: Any) -> Any:
        _running.draws = seed
        return function(argument)

    outer = _running.draws, _running.is_inside
    _running.is_inside = True
    try:
        if seeder is None or seed is None:
            return attempt(argument)
        return seeder.call(holder, seed, attempt, argument)
    finally:
        _running.draws, _running.is_inside = outer


def rng() -> np.random.Generator:
    """The generator for the sample that the calling step is working on.

    It is keyed by the loader's seed, the epoch, the sample and the step, so a callable that takes
    all its randomness from it gives the same result on any worker, rank or resumed run.
    """
    if _running.draws is None and _running.is_cached:
        raise Misfit(
            "it draws from fl.rng(), so its items cannot be cached; draw in a map after the "
            "cache, or pass allow_random=True to keep one draw of each sample for ever"
        )
    if _running.draws is None:
        raise Error("fl.rng() works only inside a callable or __getitem__, and not under fl.pure")
    if isinstance(_running.draws, int):
        _running.draws = np.random.Generator(np.random.PCG64(_running.draws))
    return _running.draws


@dataclasses.dataclass(frozen=True)
class Pure:
    function: Transform
    version: str | None

    def __call__(self, sample: dict[str, Any]) -> Mapping[str, Any]:
        return self.function(sample)


def pure(fn: Transform, version: str | int | None = None) -> Transform:
    """Declares that `fn` draws nothing, so adding it leaves the draws of later steps unchanged.

    Args:
        fn: A callable whose result depends on its sample alone.
        version: Names this version of `fn`'s behaviour. With one, its results can be cached.
            Change it to discard them.
    """
    if not callable(fn):
        raise ArgumentError(f"pure needs a callable, not {fn!r}")
    return Pure(fn, None if version is None else version_text("version", version))


@dataclasses.dataclass(frozen=True)
class Judge:
    """A filter's callable, as a step."""

    function: Callable[[dict[str, Any]], object]

    def __call__(self, sample: dict[str, Any]) -> Mapping[str, Any]:
        return {"keep": bool(self.function(sample))}


class Callback:
    """What the engine calls for a user's callable."""

    def __init__(self, function: Transform) -> None:
        self.function = function
        self.random = not isinstance(function, Pure)
        self.name = _name_of(function)
        self.is_source = isinstance(function, Lender)
        self.holder = _holder_of(function)
        self.is_thread_safe = isinstance(self.holder, Stateless)
        # What a cache knows it by. It is set whenever a cache is added.
        self.identity: str | None = None

    @property
    def may_be_cached(self) -> bool:
        if isinstance(self.function, Lender):
            return self.function.may_be_cached()
        return isinstance(self.function, Pure) and self.function.version is not None

    def __call__(self, sample: dict[str, Any], seed: int | None, feeds_callable: bool) -> Any:
        """There is no `seed` if the result goes into a cache that allows no draws."""
        if self.is_thread_safe or _running.is_inside or not _native.must_isolate():
            return self.run(sample, seed, feeds_callable)
        runner = (_runners.get(self) or [_fallback])[-1]
        return runner.run(self, sample, seed, feeds_callable)

    def run(self, sample: dict[str, Any], seed: int | None, feeds_callable: bool) -> Any:
        """Calls the function on this thread."""
        # A callable may read another dataset, whose own callables then run on this thread.
        seeder = None if _running.is_inside or self.is_thread_safe else _running.seeder
        was_cached, _running.is_cached = _running.is_cached, self.random and seed is None
        try:
            result = call(self.function, sample, seed if self.random else None, self.holder, seeder)
        finally:
            _running.is_cached = was_cached
        if not isinstance(result, Mapping):
            return result  # The engine reports it, as an error that no stand-in can hide.
        if not feeds_callable:
            result = {name: native_form(value) for name, value in result.items()}
        if isinstance(self.function, Lender):
            # The engine copies the arrays that it is given in native form.
            return {
                name: value if type(value) is np.ndarray and not feeds_callable else own_copy(value)
                for name, value in result.items()
            }
        return dict(result)


class Runner(Protocol):
    """Runs callables for engine threads, which must not run them side by side."""

    def run(self, callback: Callback, *arguments: Any) -> Any: ...


class OneAtATime:
    """Runs callables in this process, in turns."""

    def __init__(self, seeder: Seeder | None = None) -> None:
        """The owner of `seeder` restores the generators. Without one, each call does."""
        self._turn, self._seeder = threading.Lock(), seeder
        self._own_seeders: weakref.WeakKeyDictionary[Callback, Seeder] = weakref.WeakKeyDictionary()

    def run(self, callback: Callback, *arguments: Any) -> Any:
        with self._turn:
            if self._seeder is None:
                with Seeded(self._own_seeders.setdefault(callback, Seeder())):
                    return callback.run(*arguments)
            _running.seeder = self._seeder
            try:
                return callback.run(*arguments)
            finally:
                _running.seeder = None


# Each callback's runners, of which the last is in use, and the one for callbacks that have none.
_runners: weakref.WeakKeyDictionary[Callback, list[Runner]] = weakref.WeakKeyDictionary()
_fallback = OneAtATime()


@contextlib.contextmanager
def run_by(runner: Runner, callbacks: Sequence[Callback]) -> Iterator[None]:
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
    _fallback = OneAtATime()


os.register_at_fork(after_in_child=_forget_runners)


def _holder_of(function: Any) -> Any:
    """The user's own object behind a step."""
    if isinstance(function, Pure | Judge):
        return _holder_of(function.function)
    return function.obj if isinstance(function, Lender) else function


def _name_of(function: Any) -> str:
    if isinstance(function, Pure | Judge):
        return _name_of(function.function)
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))
