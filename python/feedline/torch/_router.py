"""Chooses the route that loads a DataLoader's batches. It is chosen again before each pass.

| Dataset                        | `num_workers=0`         | With workers         |
|--------------------------------|-------------------------|----------------------|
| Map-style                      | MainThreadRoute         | ProcessRoute         |
| Iterable                       | MainThreadIterableRoute | IterableProcessRoute |
| Map-style, lowered entirely    | NativeRoute             | NativeRoute          |

The first four are torch's own four cases. NativeRoute is a fast path, and so is loading a plain
TensorDataset on the main thread. `benches/routes.py` measures both.
"""

import dataclasses

from torch.utils.data import default_collate

from feedline._dataset import Dataset
from feedline.torch import _lowering, _mixup
from feedline.torch._config import Config
from feedline.torch._equivalents import NotNative
from feedline.torch._iterable_routes import IterableProcessRoute
from feedline.torch._lowering import Lowering
from feedline.torch._map_routes import NativeRoute, ProcessRoute
from feedline.torch._routes import MainThreadIterableRoute, MainThreadRoute, Route, is_plain_tensors


@dataclasses.dataclass
class Router:
    config: Config
    lowering: Lowering

    @classmethod
    def of(cls, config: Config) -> "Router":
        if not config.native:
            unlowered = Lowering(config.dataset, config.dataset, [], fallback_reason="native=False")
            return cls(config, unlowered)
        lowering = _lowering.lower(config.dataset)
        if is_plain_tensors(lowering.base):
            lowering.fallback_reason = None
        elif lowering.fallback_reason is None:
            lowering.batch_ops = _mixup.lower(config.collate_fn)
        lowering.fallback_reason = lowering.fallback_reason or _needs_python(
            config, bool(lowering.batch_ops)
        )
        return cls(config, lowering)

    @property
    def extent(self) -> str:
        if self.lowering.fallback_reason is None:
            return "whole"
        return "prefix" if self.lowering.ops else "none"

    def describe(self) -> list[str]:
        if self.config.is_iterable:
            return [f"Python: {type(self.config.dataset).__name__}.__iter__"]
        if self.extent == "whole" and not self.lowering.prefix.names:
            return ["native: indexing the tensors"]
        return self.lowering.describe()

    @property
    def no_cache_reason(self) -> str | None:
        """Why the loader's cache cannot be used, if it has one."""
        lowering = self.lowering
        config = self.config
        if config.cache is None or (lowering.has_files and lowering.ops):
            return None
        if isinstance(config.dataset, Dataset) and config.batched:
            return None
        return (
            "nothing is cached, since only image files that are decoded natively can be. Otherwise "
            "use fl.from_python(dataset).cache(...), with the random transforms in a map after it"
        )

    def describe_cache(self) -> list[str]:
        """For a NativeRoute, the engine describes the cache instead."""
        if (reason := self.no_cache_reason) is not None:
            return [reason]
        store = self.config.cache
        return store.native.explain() if store and self.extent != "whole" else []

    def route(self, spare: Route | None) -> Route:
        """Reuses `spare` if it still fits, with its buffers and its cost estimates."""
        config = self.config
        lowering = self.lowering
        if spare is not None and not _is_alike(spare.config, config):
            spare = None
        if config.is_iterable:
            if isinstance(spare, IterableProcessRoute) and config.persistent:
                return spare
            if config.workers:
                return IterableProcessRoute(config, spare)
            return MainThreadIterableRoute(config)
        if self.extent == "whole" and is_plain_tensors(lowering.base):
            return MainThreadRoute(config, tensors=lowering)
        if self.extent == "whole" and isinstance(spare, NativeRoute) and spare.is_current(lowering):
            spare.config = config
            spare.lowering = lowering
            return spare
        if self.extent == "whole":
            try:
                return NativeRoute(config, lowering, lowering.whole())
            except NotNative as error:
                lowering.fallback_reason = str(error)
        if isinstance(spare, ProcessRoute):
            spare.config = config
            return spare
        return ProcessRoute(config) if config.workers else MainThreadRoute(config)


def _needs_python(config: Config, collates_natively: bool) -> str | None:
    if not config.batched:
        return "batch_size is None"
    if config.collate_fn is not default_collate and not collates_natively:
        return "the loader has a collate_fn"
    if config.worker_init_fn is not None:
        return "the loader has a worker_init_fn, after which each worker lowers its own copy"
    return None


def _is_alike(old: Config, new: Config) -> bool:
    names = ("workers", "prefetch_factor", "in_order", "device")
    return all(getattr(old, name) == getattr(new, name) for name in names)
