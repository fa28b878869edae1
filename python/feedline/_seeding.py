"""Seeding every generator that user code draws from: the global ones, and those that it holds."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from feedline import _generators, _members, _native
from feedline._values import own_copy

_T = TypeVar("_T")

# A generator may be created on first use, so the search is repeated after calls 1, 8, 64 and so on.
_SEARCH_FACTOR = 8


@dataclasses.dataclass
class _Owner:
    """A dataset or a callable, and the generators that it holds."""

    value: Any
    # By the expression that leads to each: the generator, and the number of its stream.
    held: dict[str, tuple[Any, int]] = dataclasses.field(default_factory=dict)
    calls: int = 0
    next_search: int = 1

    def search(self) -> list[Any]:
        """Finds the generators, and returns those that are in new places.

        Generators whose states are equal share a stream, so that two transforms which were seeded
        alike, as for an image and its mask, keep drawing alike.
        """
        streams: dict[str, int] = {}
        new = []
        for path, generator in _members.find("", self.value, _generators.is_held_generator):
            if path in self.held:
                stream = self.held[path][1]
            else:
                state = repr(_generators.save(generator))
                stream = streams.setdefault(state, zlib.crc32(path.encode(errors="replace")))
                new.append(generator)
            self.held[path] = generator, stream
        return new

    def seed(self, seed: int) -> None:
        _generators.seed_globals(seed)
        for generator, stream in self.held.values():
            _generators.reseed(generator, _native.mix_seeds([seed, stream]))


class Seeder:
    """Calls user code with its generators seeded. It serves one thread at a time.

    In the training process, use it within `with`, which leaves the generators as they were.
    """

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}
        self._borrowed: _generators.Borrowed | None = None

    def __enter__(self) -> None:
        self._borrowed = _generators.Borrowed()
        self._borrowed.__enter__()
        for owner in self._owners.values():
            self._borrowed.add(generator for generator, _ in owner.held.values())

    def __exit__(self, *exception: object) -> None:
        borrowed, self._borrowed = self._borrowed, None
        if borrowed is not None:
            borrowed.__exit__()

    def call(self, holder: Any, seed: int, function: Callable[[Any], _T], argument: Any) -> _T:
        """`function(argument)`, where `holder` is the user's object behind `function`."""
        if (owner := self._owners.get(id(holder))) is None:
            owner = self._owners[id(holder)] = _Owner(holder)
            self._search(owner)
        owner.calls += 1
        if owner.calls < owner.next_search:
            owner.seed(seed)
            return function(argument)
        owner.next_search *= _SEARCH_FACTOR
        spare = own_copy(argument)
        owner.seed(seed)
        result = function(argument)
        if not self._search(owner):
            return result
        # It has drawn from a generator that was not seeded.
        owner.seed(seed)
        return function(spare)

    def _search(self, owner: _Owner) -> bool:
        new = owner.search()
        if self._borrowed is not None:
            self._borrowed.add(new)
        return bool(new)
