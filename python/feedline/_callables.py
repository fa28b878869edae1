"""Python callables as steps, and the random generator that they draw from."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline._caching import version_text
from feedline._errors import ArgumentError, Error
from feedline._generators import seed_globals
from feedline._values import native_form, own_copy

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


class Misfit(ArgumentError):
    """A mistake in the program that shows only in a step. No stand-in may hide it."""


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


_running = _Running()
_seeds_globals = False


def seed_globals_from_now() -> None:
    """In a worker process, which runs one callable at a time, the global generators are ours."""
    global _seeds_globals
    _seeds_globals = True


def swap_draws(draws: Any) -> Any:
    """Sets what `rng` gives on this thread, and returns what it gave."""
    outer, _running.draws = _running.draws, draws
    return outer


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
        version: Names this version of `fn`'s behaviour. With one, its results can be cached, and
            it must be changed whenever they do.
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
        # What a cache knows it by. It is set whenever a cache is added.
        self.identity: str | None = None

    @property
    def may_be_cached(self) -> bool:
        if isinstance(self.function, Lender):
            return self.function.may_be_cached()
        return isinstance(self.function, Pure) and self.function.version is not None

    def __call__(self, sample: dict[str, Any], seed: int | None, feeds_callable: bool) -> Any:
        """There is no `seed` if the result goes into a cache that allows no draws."""
        # A callable may read another dataset, whose own callables then run on this thread.
        outer = swap_draws(seed if self.random else None)
        was_cached, _running.is_cached = _running.is_cached, self.random and seed is None
        if _seeds_globals and self.random and outer is None and seed is not None:
            seed_globals(seed)
        try:
            result: Any = self.function(sample)
        finally:
            _running.draws, _running.is_cached = outer, was_cached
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


def _name_of(function: Any) -> str:
    if isinstance(function, Pure | Judge):
        return _name_of(function.function)
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))
