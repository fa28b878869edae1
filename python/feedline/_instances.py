"""Finds live instances of a framework's classes, where the framework has no registry."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")


def loaded_classes(names: Iterable[str]) -> tuple[type, ...]:
    """Resolves those of the dotted class `names` whose modules are already imported."""
    places = (name.rpartition(".") for name in names)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(each for each in found if isinstance(each, type))


def subclasses(kind: type[_T]) -> Iterator[type[_T]]:
    """Yields `kind` and all classes that derive from it."""
    yield kind
    for child in type.__subclasses__(kind):
        yield from subclasses(child)


def instances(*names: str) -> list[Any]:
    """The live instances of the named classes and their subclasses. It walks the whole heap."""
    classes = loaded_classes(names)
    if not classes:
        return []
    wanted: set[type[Any]] = set()
    for each in classes:
        wanted.update(subclasses(each))
    return [found for found in gc.get_referrers(*wanted) if type(found) in wanted]
