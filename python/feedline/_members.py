"""Looking inside a user's dataset, to name the part of it that is a problem."""

import functools
import itertools
import pickle
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from feedline import _generators

_DEEPEST = 5
_MOST_MEMBERS = 2000
# A longer list holds data, and its first few items stand for the rest.
_MOST_ITEMS = 20


def _members(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield from _members(f"{path}.args", value.args)
        yield from _members(f"{path}.keywords", value.keywords)
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (
            (f"{path}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS)
        )
    elif not isinstance(value, type | types.ModuleType | types.FunctionType):
        attributes = getattr(value, "__dict__", {})
        yield from ((f"{path}.{name}", member) for name, member in list(attributes.items()))


def held_generator(path: str, value: Any) -> str | None:
    """What to say of a random generator within `value`, if there is one."""
    level, seen = [(path, value)], {id(value)}
    for _ in range(_DEEPEST):
        members = [member for holder in level for member in _members(*holder)]
        level = list({id(m): (p, m) for p, m in reversed(members) if id(m) not in seen}.values())
        seen.update(id(member) for _, member in level)
        for where, member in level:
            if _generators.is_generator(member):
                return (
                    f"{where} is a random generator that each worker process has for itself, so "
                    "draws may repeat, and differ from run to run. Draw from the global generators "
                    "or from feedline.rng(), which are seeded for each sample"
                )
        if len(seen) > _MOST_MEMBERS:
            break
    return None


def warn_of_held_generator(path: str, value: Any) -> None:
    if message := held_generator(path, value):
        warnings.warn(message, stacklevel=2)


def _dump(value: Any) -> None:
    pickle.Pickler(_Nowhere(), 5, buffer_callback=lambda _: False).dump(value)


def unpicklable(
    path: str, value: Any, depth: int = 2 * _DEEPEST, dump: Callable[[Any], object] = _dump
) -> str | None:
    """The innermost member of `value` that cannot be pickled, if there is one."""
    try:
        dump(value)
    except Exception as error:
        # Locks and queues of multiprocessing can be pickled only while a process starts.
        if "through inheritance" in str(error):
            return None
        inner = (unpicklable(*member, depth - 1, dump) for member in _members(path, value) if depth)
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return next(filter(None, inner), f"{path} ({name})")
    return None


class _Nowhere:
    def write(self, data: Any) -> None:
        pass
