"""Searches a user's dataset or callable for the objects that it contains or refers to."""

import collections
import functools
import itertools
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MAX_DEPTH = 16
_MAX_MEMBERS = 20_000
# A longer container is taken to be data, unless its first few items contain a match.
_MAX_ITEMS = 256
_PROBED_ITEMS = 4
_PROBED_DEPTH = 4
_LEAVES = frozenset({bool, int, float, complex, str, bytes, type(None), np.ndarray, range})
# Their code keeps no generator or file of its own, and is too large to search in every epoch.
_KNOWN_LIBRARIES = ("torch", "torchvision", "datasets", "webdataset")

Member = tuple[str, Any]


def find(
    path: str, root: Any, is_wanted: Callable[[Any], bool], depth: int = _MAX_DEPTH
) -> Iterator[Member]:
    """Yields the matching objects reachable from `root` and their paths, nearest first.

    It follows attributes, containers, closures, classes, and the globals that the user's own
    functions refer to. It runs none of the user's code.
    """
    walk = _Walk(_package(root), is_wanted)
    queue = collections.deque([(path, root, depth)])
    seen = {id(root)}
    while queue:
        path, value, depth = queue.popleft()
        if is_wanted(value):
            yield path, value
        elif depth and len(seen) < _MAX_MEMBERS:
            for name, member in walk.members(value, depth):
                if type(member) not in _LEAVES and id(member) not in seen:
                    seen.add(id(member))
                    queue.append((path + name, member, depth - 1))


class _Walk:
    def __init__(self, package: str, is_wanted: Callable[[Any], bool]) -> None:
        self._package = package
        self._is_wanted = is_wanted

    def members(self, value: Any, depth: int) -> Iterator[Member]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._of_function(value)
        elif kind in (types.MethodType, types.BuiltinFunctionType):
            yield ".__self__", value.__self__
            yield ".__func__", getattr(value, "__func__", None)
        elif kind in (staticmethod, classmethod):
            yield "", value.__func__
        elif kind is property:
            yield "", value.fget
        elif issubclass(kind, type):
            yield from self._of_class(value)
        elif not issubclass(kind, types.ModuleType):
            yield from _attributes(value)
            yield from _items(value, self._item_count(value, depth))
            yield ".__class__", kind

    def _item_count(self, value: Any, depth: int) -> int:
        first = list(_items(value, _MAX_ITEMS + 1))
        if len(first) <= _MAX_ITEMS:
            return _MAX_ITEMS
        depth = min(depth - 1, _PROBED_DEPTH)
        probes = (find("", item, self._is_wanted, depth) for _, item in first[:_PROBED_ITEMS])
        return _MAX_MEMBERS if any(any(probe) for probe in probes) else _PROBED_ITEMS

    def _of_class(self, kind: type) -> Iterator[Member]:
        if str(kind.__module__).partition(".")[0] in (*_KNOWN_LIBRARIES, "builtins"):
            return
        is_followed = self._is_users(kind.__module__)
        for name, member in list(vars(kind).items()):
            if is_followed or self._is_wanted(member):
                yield f".{name}", member
        yield from ((f".__bases__[{at}]", base) for at, base in enumerate(kind.__bases__))

    def _of_function(self, function: Any) -> Iterator[Member]:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                yield f"'s {name}", cell.cell_contents
            except ValueError:  # It has no value yet.
                continue
        yield ".__defaults__", function.__defaults__
        yield ".__kwdefaults__", function.__kwdefaults__
        yield from _attributes(function)
        if not self._is_users(function.__module__):
            return
        names = names_in(function.__code__)
        for name in names:
            # A module may be imported within the function.
            member = function.__globals__.get(name, sys.modules.get(name))
            yield f"'s {name}", member
            if type(member) is types.ModuleType and self._is_users(member.__name__):
                yield from ((f"'s {name}.{own}", vars(member).get(own)) for own in names)

    def _is_users(self, module: Any) -> bool:
        """Whether `module` is the user's: outside any library, or in the package of the root."""
        package = str(module).partition(".")[0]
        if package == "feedline" or package in sys.stdlib_module_names:
            return False
        file = str(getattr(sys.modules.get(package), "__dict__", {}).get("__file__"))
        return package == self._package or "-packages" not in file


def _package(value: Any) -> str:
    owner = value if type(value) in (types.FunctionType, types.MethodType) else type(value)
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    return "" if package in _KNOWN_LIBRARIES else package


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def _attributes(value: Any) -> Iterator[Member]:
    """Yields the attributes without calling `__getattr__` or any property."""
    slots = (
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind) or kind is functools.partial
        for name, member in vars(kind).items()
        if type(member) is types.MemberDescriptorType
    )
    for name in ("__dict__", *slots):
        try:
            member = object.__getattribute__(value, name)
        except (AttributeError, TypeError):
            continue
        if name != "__dict__":
            yield f".{name}", member
        elif type(member) is dict:
            yield from ((f".{own}", attribute) for own, attribute in list(member.items()))


def _items(value: Any, count: int) -> Iterator[Member]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), count))
        for at, (key, item) in enumerate(items):
            yield f"[{key!r}]" if type(key) in (str, int) else f"[key {at}]", item
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            first = itertools.islice(sequence.__iter__(value), count)
            yield from ((f"[{at}]", item) for at, item in enumerate(first))


def _dump(value: Any) -> None:
    pickle.Pickler(_Nowhere(), 5, buffer_callback=lambda _: False).dump(value)


def unpicklable(
    path: str, value: Any, depth: int = 10, dump: Callable[[Any], object] = _dump
) -> str | None:
    """The innermost member of `value` that cannot be pickled, if there is one."""
    try:
        dump(value)
    except Exception as error:
        # Locks and queues of multiprocessing can be pickled only while a process starts.
        if traceback.extract_tb(error.__traceback__)[-1].name == "assert_spawning":
            return None
        is_opaque = not depth or isinstance(value, type | types.ModuleType | types.FunctionType)
        members = () if is_opaque else (*_attributes(value), *_items(value, _MAX_ITEMS))
        inner = (unpicklable(path + name, member, depth - 1, dump) for name, member in members)
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return next(filter(None, inner), f"{path} ({name})")
    return None


class _Nowhere:
    def write(self, data: Any) -> None:
        pass
