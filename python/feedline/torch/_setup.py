"""A loader's arguments as they were when a pass began, without the loader itself."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

from feedline._caching import Store
from feedline.torch._measuring import Measuring

# Out of order, this many batches may overtake one, or the whole buffer if that is more.
_LEAST_OVERTAKING = 32


@dataclasses.dataclass(frozen=True)
class Setup:
    dataset: Any
    # Gives each step's key: a list of indices if `batched`, and otherwise one index.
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
    cache: Store | None
    pin_memory: bool
    rank: int
    world_size: int
    measuring: Measuring

    @classmethod
    def of(cls, loader: Any) -> "Setup":
        batched = loader.batch_sampler is not None
        is_distributed = dist.is_available() and dist.is_initialized()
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
            rank=dist.get_rank() if is_distributed else 0,
            world_size=dist.get_world_size() if is_distributed else 1,
            measuring=loader._measuring,
            **loader._added,
        )

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_sharded(self) -> bool:
        """Whether its sampler gives only this rank's samples."""
        samplers = self.samplers()
        return any(
            isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in samplers
        )

    @property
    def buffer(self) -> int:
        """The batches that torch would have in the making."""
        return self.workers * self.prefetch_factor

    @property
    def overtaking(self) -> int:
        return 0 if self.in_order else max(_LEAST_OVERTAKING, self.buffer)

    def samplers(self) -> list[Any]:
        """The sampler and those that it wraps, outermost first."""
        found = [self.sampler]
        for outer in found:
            for name in ("batch_sampler", "sampler"):
                inner = getattr(outer, "__dict__", {}).get(name)
                if inner is not None and not any(inner is other for other in found):
                    found.append(inner)
        return found

    def user_parts(self) -> dict[str, Any]:
        """What workers get of the user's."""
        return {name: getattr(self, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
