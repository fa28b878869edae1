"""A snapshot of a loader's arguments at the start of a pass, with no reference to the loader."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from feedline._caching import CacheHandle
from feedline._ranks import torch_distributed
from feedline.torch._metrics import Metrics

# Out of order, this many batches may overtake one, or the whole buffer if that is more.
_MIN_OVERTAKING = 32


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: Any
    # Yields each step's key: a list of indices if `batched`, and otherwise one index.
    sampler: Any
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    generator: torch.Generator | None
    context: Any
    workers: int
    prefetch_factor: int
    persistent: bool
    in_order: bool
    timeout: float
    native: bool
    device: Any
    cache: CacheHandle | None
    pin_memory: bool
    rank: int
    world_size: int
    metrics: Metrics

    @classmethod
    def of(cls, loader: Any) -> "Config":
        batched = loader.batch_sampler is not None
        dist = torch_distributed()
        return cls(
            dataset=loader.dataset,
            sampler=loader.batch_sampler if batched else loader.sampler,
            batched=batched,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
            generator=loader.generator,
            context=loader.multiprocessing_context,
            workers=loader.num_workers,
            prefetch_factor=2 if loader.prefetch_factor is None else loader.prefetch_factor,
            persistent=loader.persistent_workers and loader.num_workers > 0,
            in_order=loader.in_order or not loader.num_workers,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory,
            rank=dist.get_rank() if dist else 0,
            world_size=dist.get_world_size() if dist else 1,
            metrics=loader._loader_metrics,
            **loader._added,
        )

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_sharded(self) -> bool:
        """Whether its sampler gives only this rank's samples."""
        distributed = (each for each in self.samplers() if isinstance(each, DistributedSampler))
        return any(each.num_replicas > 1 for each in distributed)

    @property
    def buffer(self) -> int:
        """The number of batches that torch would prefetch."""
        return self.workers * self.prefetch_factor

    @property
    def overtaking(self) -> int:
        return 0 if self.in_order else max(_MIN_OVERTAKING, self.buffer)

    def samplers(self) -> list[Any]:
        """The sampler and those that it wraps, outermost first."""
        found = [self.sampler]
        for outer in found:
            for name in ("batch_sampler", "sampler"):
                inner = getattr(outer, "__dict__", {}).get(name)
                if inner is not None and not any(inner is other for other in found):
                    found.append(inner)
        return found
