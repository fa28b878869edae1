"""A dataset that can only be read from its start: a Python iterable."""

import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from feedline import _native
from feedline._callables import Stateless
from feedline._dataset import Dataset, Field, Step
from feedline._errors import UnsizedError
from feedline._items import GetItem, by_index

# More positions than any stream will reach.
ENDLESS = 1 << 62


class Shelf(Stateless):
    """The items that have been read and are not yet in a batch, by their position."""

    def __init__(self) -> None:
        self.items: dict[int, Any] = {}

    def __getitem__(self, position: int) -> Any:
        return self.items[position]

    def receive(self, position: int, pickled: bytes) -> None:
        """In a worker process, takes the item that is wanted next."""
        self.items = {position: pickle.loads(pickled)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()


class Stream(Dataset):
    """What `from_python` gives for an iterable. It can be mapped, renamed, iterated and loaded."""

    def __init__(
        self, source: Iterable[Any], names: list[str] | None, edits: Sequence[tuple[str, Any]] = ()
    ) -> None:
        self.source, self._names, self._edits = source, names, edits
        self.has_steps = any(method == "map" for method, _ in edits)
        self._template = self.over(Shelf())
        self._native: _native.Dataset = self._template._native
        self._parents, self._callbacks = [], []

    def over(self, shelf: Shelf) -> Dataset:
        """The same steps, on the items of `shelf`."""
        owner = type(self.source).__name__
        dataset = by_index(ENDLESS, owner, None).map(GetItem(shelf, self._names, f"{owner}'s item"))
        for method, argument in self._edits:
            dataset = getattr(dataset, method)(argument)
        return dataset

    def _first(self) -> Dataset:
        if isinstance(self.source, Iterator):
            raise UnsizedError("an iterator's fields cannot be known without using up an item")
        shelf = Shelf()
        shelf.items = dict(enumerate(itertools.islice(self.source, 1)))
        return self.over(shelf).select(list(shelf.items))

    def map(self, *steps: Step | Sequence[Step]) -> Dataset:
        return Stream(self.source, self._names, [*self._edits, ("map", steps)])

    def rename(self, names: Mapping[str, str]) -> Dataset:
        return Stream(self.source, self._names, [*self._edits, ("rename", names)])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        shelf = Shelf()
        dataset = self.over(shelf)
        for position, item in enumerate(self.source):
            shelf.items = {position: item}
            yield dataset[position]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise UnsizedError(
            f"this needs samples by number, or their count, but the dataset's "
            f"{type(self.source).__name__} can only be iterated"
        )

    def filter(self, *args: Any, **options: Any) -> NoReturn:
        self.__len__()

    def pack_sequences(self, *args: Any, **options: Any) -> NoReturn:
        self.__len__()

    def split(self, *args: Any, **options: Any) -> NoReturn:
        self.__len__()

    def statistics(self, *args: Any, **options: Any) -> NoReturn:
        self.__len__()

    @property
    def schema(self) -> dict[str, Field]:
        return self._first().schema

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.source, self._names, self._edits)

    def __repr__(self) -> str:
        return f"Dataset(the items of a {type(self.source).__name__})"
