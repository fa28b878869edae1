"""What tells one callable or Python dataset from another, beside the version that it was given.

None of this can see every change. It only keeps a forgotten version from doing harm more often.
"""

import collections.abc
import copyreg
import dis
import functools
import hashlib
import itertools
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, range, np.generic, np.dtype)
_UNSEEN = (types.ModuleType, collections.abc.Iterator)
_DEEPEST = 32
_MOST_VALUES = 200_000
# Of a larger container, array or buffer, only a spread of this size is looked at.
_MOST_ITEMS = 1000
_MOST_BYTES = 1 << 20
_CHANGING_METHODS = frozenset({"append", "extend", "add", "update", "setdefault", "put"})


def digest(value: Any) -> str:
    """A hash of the code of `value` and of all that it holds, which is the same in every run."""
    walk = _Walk()
    walk.visit(value, _DEEPEST)
    return walk.hash.hexdigest()


def seems_random(obj: Any) -> bool:
    """Whether it is a dataset in torchvision's style, with a random transform."""
    for _ in range(_DEEPEST):
        attributes = getattr(obj, "__dict__", {})
        text = "".join(repr(attributes.get(name)) for name in ("transform", "transforms"))
        if any(word in text for word in ("Random", "Augment", "Jitter")):
            return True
        obj = attributes.get("dataset")
    return False


class _Walk:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._values_left = _MOST_VALUES
        # By id, each with its turn. They are held so that no id comes twice.
        self._seen: dict[int, tuple[int, Any]] = {}
        # The methods that the code met so far may call.
        self._called = {"__call__", "__getitem__", "forward"}

    def _note(self, *parts: Any) -> None:
        self.hash.update(ascii(parts).encode())

    def visit(self, value: Any, depth: int) -> None:
        self._values_left -= 1
        if isinstance(value, _PLAIN):
            self._note(value)
        elif isinstance(value, type):
            self._note(value.__qualname__)
        elif id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
        else:
            self._note(type(value).__qualname__)
            if not isinstance(value, tuple | bytes | frozenset):
                self._seen[id(value)] = (len(self._seen), value)
            if depth > 0 and self._values_left > 0 and not isinstance(value, _UNSEEN):
                try:
                    self._visit_all(self._parts(value), depth - 1)
                except Exception:  # Locks, connections and the like are known by their type.
                    self._note("opaque")

    def _visit_all(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            self.visit(value, depth)

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._function_parts(value)
        elif kind is types.CodeType:
            self._called.update(value.co_names)
            yield from (value.co_code, value.co_names, value.co_consts)
        elif kind is types.MethodType:
            self._called.add(value.__name__)
            yield from (value.__name__, value.__self__)
        elif kind in (list, tuple, dict):
            yield len(value)
            yield from _spread(value.items() if kind is dict else value)
        elif kind in (set, frozenset):
            yield sorted(map(ascii, value))
        elif hasattr(kind, "reshape") and hasattr(kind, "tolist"):
            yield from _array_parts(value)
        elif kind.__name__ in ("bytes", "bytearray", "memoryview", "PickleBuffer"):
            view = memoryview(value).cast("B")
            self.hash.update(view[:: len(view) // _MOST_BYTES + 1].tobytes())
        else:
            yield from self._object_parts(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield from (function.__qualname__, code, function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType() and not _is_state(name, cell.cell_contents, [code]):
                yield cell.cell_contents

    def _object_parts(self, obj: Any) -> Iterator[Any]:
        """Its methods that may run, and what pickling would keep of it."""
        methods = self._methods(type(obj))
        yield from methods
        reduced = copyreg.dispatch_table.get(type(obj), lambda obj: obj.__reduce_ex__(5))(obj)
        if isinstance(reduced, str):
            yield reduced
            return
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        yield from (arguments, list(items or ()), list(pairs or ()))
        codes = [method.__code__ for method in methods]
        # An object with slots has two dicts.
        for part in state if type(state) is tuple else [state]:
            if type(part) is dict:
                part = {name: it for name, it in part.items() if not _is_state(name, it, codes)}
            yield part

    def _methods(self, kind: type) -> list[types.FunctionType]:
        known = {
            name: member
            for base in reversed(kind.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, types.FunctionType) and name != "__init__"
        }
        found: list[types.FunctionType] = []
        names = self._called
        while more := [known.pop(name) for name in sorted(names & known.keys())]:
            found += more
            names = {name for method in more for name in method.__code__.co_names}
        return found


def _spread(items: Collection[Any]) -> Iterator[Any]:
    return itertools.islice(items, 0, None, len(items) // _MOST_ITEMS + 1)


def _array_parts(array: Any) -> Iterator[Any]:
    yield tuple(array.shape), str(array.dtype)
    is_ours = isinstance(array, np.ndarray)
    if is_ours and array.nbytes <= _MOST_BYTES and not array.dtype.hasobject:
        yield array.tobytes()
    else:
        flat = array.flat if is_ours else array.reshape(-1)
        some = flat[:: len(flat) // _MOST_ITEMS + 1].tolist()
        yield some if is_ours and array.dtype.hasobject else ascii(some)


def _is_state(name: Any, value: Any, codes: Iterable[types.CodeType]) -> bool:
    """Whether `codes` change this variable or attribute, as they would a count of calls."""
    # An array's `add` gives a new one.
    is_container = not hasattr(type(value), "reshape")
    changes = map(_changes, codes)
    return any(name in written or (is_container and name in grown) for written, grown in changes)


@functools.lru_cache(maxsize=256)
def _changes(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that `code` assigns to or into, and those that it calls a changing method of."""
    written, grown = set(), set()
    # For each place in the source, the last name of the expression that starts there.
    names: dict[Any, str] = {}
    for op in dis.get_instructions(code):
        start = op.positions and (op.positions.lineno, op.positions.col_offset)
        if op.opname == "STORE_DEREF":
            written.add(op.argval)
        elif op.opname == "STORE_ATTR":
            written.update([op.argval, names.get(start, "")])
        elif op.opname == "STORE_SUBSCR":
            written.add(names.get(start, ""))
        elif op.opname in ("LOAD_METHOD", "LOAD_ATTR") and op.argval in _CHANGING_METHODS:
            grown.add(names.get(start, ""))
        elif op.opname in ("LOAD_DEREF", "LOAD_ATTR") and start and start[1] is not None:
            names[start] = op.argval
    return frozenset(written), frozenset(grown)
