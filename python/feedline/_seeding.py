"""Seeds every random generator that user code uses: the global ones, and those that it holds."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from feedline import _introspection, _native, _rng
from feedline._values import copy_containers

_T = TypeVar("_T")

# A generator may be created on first use, so the search is repeated after calls 1, 8, 64 and so on.
_SEARCH_FACTOR = 8


@dataclasses.dataclass
class _Owner:
    """A dataset or a callable, and the generators that it holds."""

    value: Any
    # Each generator and the number of its stream, by the attribute path that leads to it.
    held: dict[str, tuple[Any, int]] = dataclasses.field(default_factory=dict)
    calls: int = 0
    next_search: int = 1

    def search(self) -> list[Any]:
        """Finds the generators, and returns those at paths that are new.

        Generators with equal states share a stream. Two transforms that were seeded alike, as for
        an image and its mask, therefore keep producing the same numbers.
        """
        streams: dict[str, int] = {}
        new = []
        for path, generator in _introspection.find("", self.value, _rng.is_held_generator):
            if path in self.held:
                stream = self.held[path][1]
            else:
                state = repr(_rng.save(generator))
                stream = streams.setdefault(state, zlib.crc32(path.encode(errors="replace")))
                new.append(generator)
            self.held[path] = generator, stream
        return new

    def seed(self, seed: int) -> None:
        _rng.seed_globals(seed)
        for generator, stream in self.held.values():
            _rng.reseed(generator, _native.mix_seeds([seed, stream]))


class Seeder:
    """Calls user code with its generators seeded. It serves one thread at a time.

    In the training process, use it as a context manager, which restores the generators on exit.
    """

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}
        self._preserved: _rng.PreservedRng | None = None
        # If set, it makes each call once the generators are seeded.
        self.observer: Callable[[Callable[[Any], Any], Any], Any] | None = None

    @property
    def holds_generators(self) -> bool:
        return any(owner.held for owner in self._owners.values())

    @property
    def user_objects(self) -> list[Any]:
        return [owner.value for owner in self._owners.values()]

    def search_again(self) -> bool:
        """Returns whether any dataset or callable has gained a generator."""
        return any([self._search(owner) for owner in self._owners.values()])

    def __enter__(self) -> None:
        self._preserved = _rng.PreservedRng()
        self._preserved.__enter__()
        for owner in self._owners.values():
            self._preserved.add(generator for generator, _ in owner.held.values())

    def __exit__(self, *exception: object) -> None:
        preserved = self._preserved
        self._preserved = None
        if preserved is not None:
            preserved.__exit__()

    def call(self, user_object: Any, seed: int, function: Callable[[Any], _T], argument: Any) -> _T:
        """Calls `function(argument)`. `user_object` is the dataset or callable behind it."""
        if self.observer is not None:
            function = functools.partial(self.observer, function)
        if (owner := self._owners.get(id(user_object))) is None:
            owner = self._owners[id(user_object)] = _Owner(user_object)
            self._search(owner)
        owner.calls += 1
        if owner.calls < owner.next_search:
            owner.seed(seed)
            return function(argument)
        owner.next_search *= _SEARCH_FACTOR
        spare = copy_containers(argument)
        owner.seed(seed)
        result = function(argument)
        if not self._search(owner):
            return result
        # The call used a generator that was not seeded, so it is repeated.
        owner.seed(seed)
        return function(spare)

    def _search(self, owner: _Owner) -> bool:
        new = owner.search()
        if self._preserved is not None:
            self._preserved.add(new)
        return bool(new)
