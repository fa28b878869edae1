"""Choosing what makes a loader's batches. The dataset is looked at anew before each pass."""

import dataclasses

from torch.utils.data import default_collate

from feedline._dataset import Dataset
from feedline.torch import _lowering, _mixing
from feedline.torch._equivalents import Obstacle
from feedline.torch._lanes import OnLanes
from feedline.torch._lowering import Lowering
from feedline.torch._scheduled import OnProcesses, OnThreads
from feedline.torch._setup import Setup
from feedline.torch._sources import Gathered, Inline, InlineIterable, Source


@dataclasses.dataclass
class Route:
    setup: Setup
    lowering: Lowering

    @classmethod
    def of(cls, setup: Setup) -> "Route":
        if not setup.native:
            return cls(setup, Lowering(setup.dataset, setup.dataset, [], obstacle="native=False"))
        lowering = _lowering.lower(setup.dataset)
        if Gathered.suits(lowering.base):
            lowering.obstacle = None
        elif lowering.obstacle is None:
            lowering.batch_ops = _mixing.lower(setup.collate_fn)
        lowering.obstacle = lowering.obstacle or _needs_python(setup, bool(lowering.batch_ops))
        return cls(setup, lowering)

    @property
    def extent(self) -> str:
        return (
            "whole" if self.lowering.obstacle is None else "prefix" if self.lowering.ops else "none"
        )

    def describe(self) -> list[str]:
        if self.setup.is_iterable:
            return [f"Python: {type(self.setup.dataset).__name__}.__iter__"]
        if self.extent == "whole" and not self.lowering.prefix.names:
            return ["native: indexing the tensors"]
        return self.lowering.describe()

    @property
    def cache_obstacle(self) -> str | None:
        """Why the loader's cache cannot be used, if it has one."""
        lowering, setup = self.lowering, self.setup
        if setup.cache is None or (lowering.has_files and lowering.ops):
            return None
        if isinstance(setup.dataset, Dataset) and setup.batched:
            return None
        return (
            "nothing is cached, since only image files that are decoded natively can be. Otherwise "
            "use fl.from_python(dataset).cache(...), with the random transforms in a map after it"
        )

    def describe_cache(self) -> list[str]:
        """On threads, the engine describes it."""
        if (obstacle := self.cache_obstacle) is not None:
            return [obstacle]
        store = self.setup.cache
        return store.native.explain() if store and self.extent != "whole" else []

    def source(self, spare: Source | None) -> Source:
        """`spare` is used again if it suits, with its buffers and what it has learnt."""
        setup, lowering = self.setup, self.lowering
        if spare is not None and not _is_alike(spare.setup, setup):
            spare = None
        if setup.is_iterable:
            if isinstance(spare, OnLanes) and setup.persistent:
                return spare
            return OnLanes(setup) if setup.workers else InlineIterable(setup)
        if self.extent == "whole" and Gathered.suits(lowering.base):
            return Gathered(setup, lowering)
        if self.extent == "whole" and isinstance(spare, OnThreads) and spare.is_current(lowering):
            spare.setup, spare.lowering = setup, lowering
            return spare
        if self.extent == "whole":
            try:
                return OnThreads(setup, lowering, lowering.whole())
            except Obstacle as obstacle:
                lowering.obstacle = str(obstacle)
        if isinstance(spare, OnProcesses):
            spare.setup = setup
            return spare
        return OnProcesses(setup) if setup.workers else Inline(setup)


def _needs_python(setup: Setup, collates_natively: bool) -> str | None:
    if not setup.batched:
        return "batch_size is None"
    if setup.collate_fn is not default_collate and not collates_natively:
        return "the loader has a collate_fn"
    if setup.worker_init_fn is not None:
        return "the loader has a worker_init_fn, after which each worker lowers its own copy"
    return None


def _is_alike(old: Setup, new: Setup) -> bool:
    names = ("workers", "prefetch_factor", "in_order", "device")
    return all(getattr(old, name) == getattr(new, name) for name in names)
