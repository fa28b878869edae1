"""A streaming dataset: a Python iterable, which can only be read from its start."""

import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from feedline import _native
from feedline._callables import Stateless
from feedline._dataset import AnyTransform, Dataset, Field
from feedline._errors import ArgumentError, UnsizedError
from feedline._items import ENDLESS, GetItem, by_index


def requires_map_style(option: str, advice: str = "") -> ArgumentError:
    return ArgumentError(
        f"{option} requires a map-style dataset, but this one is streaming{advice}"
    )


class ItemBuffer(Stateless):
    """The items that have been read but are not yet in a batch, by position."""

    def __init__(self) -> None:
        self.items: dict[int, Any] = {}

    def __getitem__(self, position: int) -> Any:
        return self.items[position]

    def receive(self, position: int, pickled: bytes) -> None:
        """Stores the next item to process, in a worker process."""
        self.items = {position: pickle.loads(pickled)}

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemBuffer, ()


class Stream(Dataset):
    """The result of `from_python` for an iterable. It supports `map`, `rename` and iteration."""

    def __init__(
        self, source: Iterable[Any], names: list[str] | None, edits: Sequence[tuple[str, Any]] = ()
    ) -> None:
        self.source = source
        self._names = names
        self._edits = edits
        self.has_transforms = any(method == "map" for method, _ in edits)
        self._template = self.over(ItemBuffer())
        self._native: _native.Dataset = self._template._native
        self._parents = []
        self._callbacks = []

    def over(self, buffer: ItemBuffer) -> Dataset:
        """A map-style dataset that applies the same transforms to the items in `buffer`."""
        owner = type(self.source).__name__
        dataset = by_index(ENDLESS, owner, None).map(
            GetItem(buffer, self._names, f"{owner}'s item")
        )
        for method, argument in self._edits:
            dataset = getattr(dataset, method)(argument)
        return dataset

    def _first(self) -> Dataset:
        if isinstance(self.source, Iterator):
            raise UnsizedError("an iterator's fields cannot be known without using up an item")
        buffer = ItemBuffer()
        buffer.items = dict(enumerate(itertools.islice(self.source, 1)))
        return self.over(buffer).select(list(buffer.items))

    def map(self, *steps: AnyTransform | Sequence[AnyTransform]) -> Dataset:
        return Stream(self.source, self._names, [*self._edits, ("map", steps)])

    def rename(self, names: Mapping[str, str]) -> Dataset:
        return Stream(self.source, self._names, [*self._edits, ("rename", names)])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        buffer = ItemBuffer()
        dataset = self.over(buffer)
        for position, item in enumerate(self.source):
            buffer.items = {position: item}
            yield dataset[position]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise UnsizedError(
            f"this requires a map-style dataset, but the dataset's "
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
