"""Hashes a callable or a Python dataset for cache keys: its code and all that it refers to.

The engine also recomputes a few cached samples and compares them, which detects what a hash
cannot see, such as a file that the code reads. The hash detects what a few samples miss, such as
one changed row of a table, and gives jobs with different settings separate cache entries.
"""

import argparse
import collections.abc
import copyreg
import dis
import hashlib
import itertools
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, range, np.generic, np.dtype)
_MAX_DEPTH = 32
_MAX_VALUES = 200_000
_MAX_NAME_LENGTH = 200
# Larger containers, arrays and buffers are sampled evenly, down to about this size.
_MAX_ITEMS = 1000
_MAX_BYTES = 1 << 20
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + "/", "/site-packages/", "/dist-packages/")


def digest(value: Any) -> str:
    """A hash of `value`'s code and of all that it uses. It is stable between runs."""
    walk = _Walk()
    walk.visit(value, _MAX_DEPTH)
    walk.visit_named_members()
    return walk.hash.hexdigest()


def _library_of(module: Any) -> Any:
    """The installed package that contains the named module, or None if it is the user's code."""
    package = sys.modules.get(str(module).partition(".")[0])
    if package is None or package.__name__ in ("__main__", "__mp_main__"):
        return None
    file = getattr(sys.modules.get(module, package), "__file__", None)
    is_installed = isinstance(file, str) and any(folder in file for folder in _LIBRARY_FOLDERS)
    is_built_in = package.__name__ in sys.builtin_module_names
    return package if is_installed or is_built_in or package.__name__ == "feedline" else None


class _Walk:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._values_left = _MAX_VALUES
        # The visit number and the object, by id. Keeping the object prevents the reuse of its id.
        self._seen: dict[int, tuple[int, Any]] = {}
        # The attribute names that the code visited so far may read.
        self._names = {"__call__", "__getattr__", "__getitem__", "forward"}
        # The unvisited members of each class, module or namespace, by its id.
        self._scopes: dict[int, dict[str, Any]] = {}

    def _update(self, *parts: Any) -> None:
        self.hash.update(ascii(parts).encode())

    def visit(self, value: Any, depth: int) -> None:
        self._values_left -= 1
        if isinstance(value, _PLAIN):
            self._update(value)
            self._add_names(value)
        elif id(value) in self._seen:
            self._update("again", self._seen[id(value)][0])
        else:
            self._update((value if isinstance(value, type) else type(value)).__qualname__)
            if not isinstance(value, tuple | bytes | frozenset):
                self._seen[id(value)] = (len(self._seen), value)
            is_iterator = isinstance(value, collections.abc.Iterator)
            if depth > 0 and self._values_left > 0 and not is_iterator:
                try:
                    self._visit_all(self._parts(value), depth - 1)
                except Exception:  # Locks, connections and the like are hashed by type only.
                    self._update("opaque")

    def _add_names(self, value: Any) -> None:
        """Any string may be passed to `getattr`: a constant, an attribute or an item."""
        if isinstance(value, str) and len(value) <= _MAX_NAME_LENGTH:
            self._names.update(value.split("."))

    def visit_named_members(self) -> None:
        """Visits the members that any code names, including the code of those members."""
        while named := [
            (name, scope.pop(name))
            for scope in self._scopes.values()
            for name in sorted(self._names & scope.keys())
        ]:
            self._visit_all(named, _MAX_DEPTH)

    def _visit_all(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            self.visit(value, depth)

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._function_parts(value)
        elif kind is types.CodeType:
            self._names.update(value.co_names)
            yield from (value.co_code, value.co_names, value.co_consts)
        elif kind is types.MethodType:
            yield from (value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield value.fget
        elif isinstance(value, type):
            self._add_class(value)
            yield None if _library_of(value.__module__) else vars(value).get("__init__")
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            if library := _library_of(value.__name__):
                yield vars(library).get("__version__")
            else:
                self._add_scope(value, _without_dunders(vars(value)))
        elif kind in (list, tuple, dict):
            yield len(value)
            yield from _subsample(value.items() if kind is dict else value)
        elif kind in (set, frozenset):
            for item in value:
                self._add_names(item)
            yield sorted(map(ascii, value))
        elif hasattr(kind, "reshape") and hasattr(kind, "tolist"):
            yield from _array_parts(value)
        elif kind.__name__ in ("bytes", "bytearray", "memoryview", "PickleBuffer"):
            view = memoryview(value).cast("B")
            self.hash.update(view[:: len(view) // _MAX_BYTES + 1].tobytes())
        else:
            yield from self._object_parts(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield from (function.__qualname__, code, function.__defaults__, function.__kwdefaults__)
        yield from (
            cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()
        )
        # A library's globals hold its caches and registries, which differ from run to run.
        if library := _library_of(function.__globals__.get("__name__")):
            yield vars(library).get("__version__")
            return
        names = set(_global_names(code))
        if "globals" in names:
            self._add_scope(function.__globals__, _without_dunders(function.__globals__))
        for name in sorted(names & function.__globals__.keys()):
            value = function.__globals__[name]
            if type(value) is argparse.Namespace:
                # Most of a script's arguments, such as the learning rate, are for other code.
                self._add_scope(value, vars(value))
            else:
                yield value

    def _object_parts(self, obj: Any) -> Iterator[Any]:
        """The parts of `obj` that pickling would save."""
        self._add_class(type(obj))
        reduced = copyreg.dispatch_table.get(type(obj), lambda obj: obj.__reduce_ex__(5))(obj)
        if isinstance(reduced, str):
            # A decorator such as `functools.cache` is pickled by its name.
            yield from (reduced, getattr(obj, "__wrapped__", None))
            return
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        yield from (arguments, list(items or ()), list(pairs or ()), state)

    def _add_class(self, kind: type) -> None:
        for base in (base for base in kind.__mro__ if id(base) not in self._scopes):
            is_own = _library_of(base.__module__) is None
            members = {
                name: member
                for name, member in vars(base).items()
                if name != "__init__" and (is_own or isinstance(member, types.FunctionType))
            }
            self._add_scope(base, members)

    def _add_scope(self, owner: Any, members: Mapping[str, Any]) -> None:
        self._scopes.setdefault(id(owner), dict(members))


def _without_dunders(members: Mapping[str, Any]) -> dict[str, Any]:
    return {name: member for name, member in members.items() if name[:2] != "__"}


def _global_names(code: types.CodeType) -> Iterator[str]:
    """The globals that `code` and the functions within it read."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _subsample(items: Collection[Any]) -> Iterator[Any]:
    return itertools.islice(items, 0, None, len(items) // _MAX_ITEMS + 1)


def _array_parts(array: Any) -> Iterator[Any]:
    yield tuple(array.shape), str(array.dtype)
    is_ours = isinstance(array, np.ndarray)
    if is_ours and array.nbytes <= _MAX_BYTES and not array.dtype.hasobject:
        yield array.tobytes()
    else:
        flat = array.flat if is_ours else array.reshape(-1)
        some = flat[:: len(flat) // _MAX_ITEMS + 1].tolist()
        yield some if is_ours and array.dtype.hasobject else ascii(some)
