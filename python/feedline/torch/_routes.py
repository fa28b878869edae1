"""The interface of a route, which loads a pass's batches, and the two main-thread routes."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import TensorDataset

from feedline._errors import explain_line
from feedline.torch import _fetching
from feedline.torch._config import Config
from feedline.torch._fetching import Batches, Fetcher
from feedline.torch._lazy_seeding import LazySeeding
from feedline.torch._lowering import Lowering
from feedline.torch._position import Position
from feedline.torch._quick_collate import in_place_of
from feedline.torch._sampling import SamplerPass, Step


class BatchResult(NamedTuple):
    step: int
    samples: int
    # The batch, or the error that it raised.
    batch: Any
    error: BaseException | None = None
    # For an iterable, the worker that loaded it.
    worker: int | None = None


class Route(abc.ABC):
    """One way of loading a DataLoader's batches. It serves one pass at a time."""

    sampling: SamplerPass
    # Whether the engine's workers load its batches, and so record their metrics.
    has_engine = False
    # The ops that run on the device.
    device_ops: Sequence[Any] = ()

    def __init__(self, config: Config) -> None:
        self.config = config

    def begin(self, position: Position) -> None:
        config = self.config
        self._whole = _fetching.is_whole(config)
        keys_of = _fetching.whole_key if self._whole else _fetching.split_keys
        self.sampling = SamplerPass(config, position, lambda: iter(config.sampler), keys_of)

    @abc.abstractmethod
    def take(self) -> BatchResult | None:
        """Waits for the next batch. Returns None at the end of the pass."""

    def top_up(self, held: int = 0) -> None:  # noqa: B027
        """Advances the sampler by one step. The caller still has `held` batches to yield."""

    def take_ready(self) -> BatchResult | None:
        """The next batch, if it is ready and the sampler need not be advanced."""
        return None

    def shape(self, batch: Any) -> Any:
        """The batch as the user gets it, once it is on its device."""
        return batch

    def end(self, wait: bool = False) -> None:  # noqa: B027
        """Called when the pass is over or was abandoned."""

    def close(self) -> None:  # noqa: B027
        """Called when no pass will follow."""

    def stats(self) -> dict[str, Any]:
        return {"workers": 0, "processes": None}

    def explain(self) -> str:
        return explain_line("Engine", "the training thread loads each batch on demand")


def capture_result(step: int, samples: int, load: Callable[[], Any]) -> BatchResult:
    try:
        return BatchResult(step, samples, load())
    except Exception as error:
        return BatchResult(step, samples, None, error)


def count(config: Config, keys: list[Any], whole: bool) -> int:
    """The number of samples that a step's keys stand for."""
    if whole:
        return len(keys[0]) if config.batched and hasattr(keys[0], "__len__") else 1
    return 0 if keys[0] is _fetching.NoSample else len(keys)


def is_plain_tensors(dataset: Any) -> bool:
    """Whether it is a TensorDataset whose batches can be gathered with `index_select`."""
    return type(dataset) is TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        for tensor in dataset.tensors
    )


class MainThreadRoute(Route):
    """Loads a map-style dataset on the training thread.

    With `tensors`, a batch is one `index_select` of each tensor, which no worker could speed up.
    """

    def __init__(self, config: Config, tensors: Lowering | None = None) -> None:
        super().__init__(config)
        self._tensors = tensors

    def begin(self, position: Position) -> None:
        super().begin(position)
        config = self.config
        self._due: Step | None = None
        collate_fn = in_place_of(config.collate_fn) if config.native else config.collate_fn
        self._fetcher = Fetcher(
            config.dataset, collate_fn, config.batched, config.native, config.cache
        )
        get = self._fetcher.plain_get
        self._lazy = LazySeeding(self._fetcher, get) if get and config.native else None

    def take(self) -> BatchResult | None:
        if (step := self._due or self.sampling.pull()) is None:
            return None
        self._due = step  # After an interrupt, the same step is loaded again.
        samples = count(self.config, step.keys, self._whole)
        result = capture_result(step.number, samples, lambda: self._load(step, samples))
        self._due = None
        return result

    def _load(self, step: Step, samples: int) -> Any:
        if self._tensors is None or (rows := self._tensors.base_indices(step.keys)) is None:
            if self._lazy is not None:
                return self._lazy.batch(step.keys, lambda: self.sampling.seeds(step), samples)
            return self._fetcher.batch(step.keys, self.sampling.seeds(step))
        indices = torch.tensor(rows, device="cpu")
        tensors = self._tensors.base.tensors
        return [tensor.index_select(0, indices.to(tensor.device)) for tensor in tensors]

    def explain(self) -> str:
        if self._tensors is None:
            return super().explain()
        return explain_line("Engine", "the training thread indexes each tensor once for a batch")


class MainThreadIterableRoute(Route):
    """Iterates on the training thread. As in torch, the iterable uses that thread's generators."""

    def begin(self, position: Position) -> None:
        config = self.config
        opened: list[Batches] = []

        def open_dataset() -> None:
            opened[:] = [
                Batches(config.dataset, config.collate_fn, config.batch_size, config.drop_last)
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

        self.sampling = SamplerPass(config, position, outcomes, _fetching.whole_key, open_dataset)

    def take(self) -> BatchResult | None:
        if (step := self.sampling.pull()) is None:
            return None
        batch, samples, error = step.keys[0]
        return BatchResult(step.number, samples, batch, error)
