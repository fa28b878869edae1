"""Finding a framework's objects, where it keeps no list of them."""

import gc
import sys
from collections.abc import Iterable
from typing import Any


def loaded_classes(names: Iterable[str]) -> tuple[type, ...]:
    """Those of the dotted `names` whose modules the program has imported."""
    places = (name.rpartition(".") for name in names)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(each for each in found if isinstance(each, type))


def instances(*names: str) -> list[Any]:
    """The live instances of the named classes and their subclasses. It walks the whole heap."""
    classes = list(loaded_classes(names))
    if not classes:
        return []
    for each in classes:
        classes += type.__subclasses__(each)
    wanted = set(classes)
    return [each for each in gc.get_referrers(*wanted) if type(each) in wanted]
