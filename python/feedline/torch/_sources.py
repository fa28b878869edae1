"""What a pass takes its batches from. This file has those that work on the training thread."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import TensorDataset

from feedline.torch import _fetching
from feedline.torch._fetching import Batches, Fetcher
from feedline.torch._lowering import Lowering
from feedline.torch._order import Order, Step
from feedline.torch._position import Position
from feedline.torch._setup import Setup


class Delivery(NamedTuple):
    step: int
    samples: int
    # The batch, or what went wrong.
    batch: Any
    error: BaseException | None = None
    # For an iterable, the worker that it is from.
    worker: int | None = None


class Source(abc.ABC):
    """It serves one pass at a time."""

    order: Order
    # Whether the engine's workers make its batches, and so measure them.
    has_engine = False
    # What the device is to do to a batch's fields.
    device_ops: Sequence[Any] = ()

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def begin(self, position: Position) -> None:
        setup = self.setup
        self._whole = _fetching.is_whole(setup)
        keys_of = _fetching.whole_key if self._whole else _fetching.split_keys
        self.order = Order(setup, position, lambda: iter(setup.sampler), keys_of)

    @abc.abstractmethod
    def take(self) -> Delivery | None:
        """The next batch, once there is one; or None at the end."""

    def top_up(self, held: int = 0) -> None:  # noqa: B027
        """Advances the sampler for one more step. The caller has `held` batches to hand over."""

    def take_ready(self) -> Delivery | None:
        """The next batch, if that needs neither waiting nor the sampler."""
        return None

    def shape(self, batch: Any) -> Any:
        """The batch as the user gets it, once it is on its device."""
        return batch

    def end(self, patiently: bool = False) -> None:  # noqa: B027
        """The pass is over, or was given up."""

    def close(self) -> None:  # noqa: B027
        """No pass will follow."""

    def stats(self) -> dict[str, Any]:
        return {"workers": 0, "processes": None}

    def explain(self) -> str:
        return f"{'Engine':8}the training thread makes each batch when it is asked for"


def deliver(step: int, samples: int, make: Callable[[], Any]) -> Delivery:
    try:
        return Delivery(step, samples, make())
    except Exception as error:
        return Delivery(step, samples, None, error)


def count(setup: Setup, keys: list[Any], whole: bool) -> int:
    """The samples that a step's keys stand for."""
    if whole:
        return len(keys[0]) if setup.batched and hasattr(keys[0], "__len__") else 1
    return 0 if keys[0] is _fetching.NoSample else len(keys)


class Inline(Source):
    def begin(self, position: Position) -> None:
        super().begin(position)
        setup = self.setup
        self._due: Step | None = None
        self._fetcher = Fetcher(
            setup.dataset, setup.collate_fn, setup.batched, setup.native, setup.cache
        )

    def take(self) -> Delivery | None:
        if (step := self._due or self.order.pull()) is None:
            return None
        self._due = step  # After an interrupt, it is still due.
        samples = count(self.setup, step.keys, self._whole)
        delivery = deliver(step.number, samples, lambda: self._make(step))
        self._due = None
        return delivery

    def _make(self, step: Step) -> Any:
        return self._fetcher.batch(step.keys, self.order.seeds(step))


class Gathered(Inline):
    """A TensorDataset's batch is one indexing of each tensor, which no worker could speed up."""

    def __init__(self, setup: Setup, lowering: Lowering) -> None:
        super().__init__(setup)
        self._lowering = lowering

    @staticmethod
    def suits(dataset: Any) -> bool:
        return type(dataset) is TensorDataset and all(
            type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
            for tensor in dataset.tensors
        )

    def _make(self, step: Step) -> Any:
        if (rows := self._lowering.base_indices(step.keys)) is None:
            return super()._make(step)
        indices = torch.tensor(rows, device="cpu")
        tensors = self._lowering.base.tensors
        return [tensor.index_select(0, indices.to(tensor.device)) for tensor in tensors]

    def explain(self) -> str:
        return f"{'Engine':8}the training thread indexes each tensor once for a batch"


class InlineIterable(Source):
    """As in torch, the iterable draws from the training thread's own generators."""

    def begin(self, position: Position) -> None:
        setup = self.setup
        opened: list[Batches] = []

        def open_dataset() -> None:
            opened[:] = [
                Batches(setup.dataset, setup.collate_fn, setup.batch_size, setup.drop_last)
            ]

        def outcomes() -> Iterator[tuple[Any, ...]]:
            """With exceptions as values, so that a failed batch has a step like any other."""
            while True:
                try:
                    yield *next(opened[0]), None
                except StopIteration:
                    return
                except Exception as error:
                    yield None, 0, error

        self.order = Order(setup, position, outcomes, _fetching.whole_key, open_dataset)

    def take(self) -> Delivery | None:
        if (step := self.order.pull()) is None:
            return None
        batch, samples, error = step.keys[0]
        return Delivery(step.number, samples, batch, error)
