"""The drop-in DataLoader."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from feedline import _caching, _checks, _lightning
from feedline._errors import ArgumentError
from feedline._monitoring import metrics_options
from feedline.torch import _position
from feedline.torch._measuring import Measuring
from feedline.torch._passes import History, Keeper, Pass
from feedline.torch._route import Route
from feedline.torch._setup import Setup

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(data.DataLoader[_T_co]):
    """torch's DataLoader, with Feedline's engine under it. All of torch's arguments mean the same.

    Args:
        native: Whether torchvision's datasets and transforms may run as native ops.
        device: Where the batches' tensors are to be. They are copied a batch ahead.
        cache: `"auto"` or an `fl.AutoCache` keeps the work on image files that runs natively, or
            on a Feedline dataset, up to the first random transform.
        metrics_port: Serves Prometheus metrics and a health check on this port plus `LOCAL_RANK`,
            from the first pass on.
        metrics_host: The address to serve them on. By default only this machine can ask.
    """

    def __init__(
        self,
        dataset: data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        native: bool = True,
        device: Any = None,
        cache: Literal["auto"] | _caching.AutoCache | None = None,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._added = {"native": _checks.flag("native", native), "device": device}
        entries = len(dataset) if cache is not None and isinstance(dataset, Sized) else 0
        self._added["cache"] = _caching.automatic(cache, entries)
        # Frameworks rebuild a loader from the attributes that are named as its arguments. A
        # subclass may use these names for its own ends, so the engine does not read them.
        self.native, self.device = getattr(self, "native", native), getattr(self, "device", device)
        self.cache = getattr(self, "cache", cache)
        self.metrics_port = getattr(self, "metrics_port", metrics_port)
        self.metrics_host = getattr(self, "metrics_host", metrics_host)
        self._history = History()
        self._measuring = Measuring(metrics_options(metrics_port, metrics_host))

    def __iter__(self) -> Any:
        if self._history.loaded is not None and (wrapper := _lightning.fabric_wrapper()):
            # Fabric has set the sampler's epoch from its own count, which starts at 0 in each run.
            epoch = self._history.set_loaded_epoch(Setup.of(self))
            wrapper._num_iter_calls = wrapper._num_iter_calls if epoch is None else epoch + 1
        return super().__iter__() if self._is_datapipe() else self._get_iterator()

    def _get_iterator(self) -> Any:
        if self._is_datapipe():
            return super()._get_iterator()
        if self.timeout and not self.num_workers:
            raise ArgumentError(
                "timeout needs workers, since the training thread cannot be given up"
            )
        if self.num_workers and self.prefetch_factor == 0:
            raise ArgumentError("prefetch_factor must be above 0")
        if (state := _lightning.unloaded_state(self)) is not None:
            self.load_state_dict(state)
        if self._history.is_at_end_of(setup := Setup.of(self)):
            return iter(())
        keeper: Any = self._iterator
        if not isinstance(keeper, Keeper) or keeper.process != os.getpid():
            keeper = self._iterator = Keeper()  # type: ignore[assignment]
        return Pass(setup, self._history, keeper, self._IterableDataset_len_called)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that were handed over. It holds only plain values."""
        options: dict[str, Any] = {}
        if _lightning.is_saving():
            try:
                options["length"] = int(min(len(self), _lightning.steps_per_epoch()))
            except (TypeError, NotImplementedError):
                options["unused"] = True
        return _position.dump(self._history.position(**options), Setup.of(self).rank)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass go on from `state`, or from this rank's in a list of all ranks'."""
        self._history.load(state, Setup.of(self))
        self._iterator = None  # Persistent workers have the wrong seed.

    def stats(self) -> dict[str, Any]:
        """Counts and waits over all passes, and the engine's figures, as a JSON-able dict."""
        history = self._history
        route = history.route or Route.of(Setup.of(self))
        stats = self._measuring.monitor.stats() | {"errors": self._measuring.errors}
        stats |= {"epoch": history.order.position.epoch if history.order else 0}
        stats |= {"native": route.extent, "python_fallbacks": 0}
        store = self._added["cache"]
        stats |= {"cache": store and json.loads(store.native.stats())}
        idle = {"workers": self.num_workers, "processes": None}
        return stats | (history.source.stats() if history.source else idle)

    def explain(self) -> str:
        """What runs natively and what prevents the rest, who does the work, and where time goes."""
        history = self._history
        if self._is_datapipe():
            return f"{'Engine':8}torch's own, since the dataset is a DataPipe"
        route = history.route or Route.of(Setup.of(self))
        sections = {"Steps": route.describe(), "Cache": route.describe_cache()}
        lines = [
            f"{'' if at else title:8}{line}"
            for title, section in sections.items()
            for at, line in enumerate(section)
        ]
        lines += [history.source.explain()] if history.source else []
        lines += [f"{'Device':8}{history.mover.describe()}"] if history.mover else []
        return "\n".join([*lines, self._measuring.monitor.native.explain()])

    def report(self, path: _checks.PathLike) -> Path | None:
        """Writes one HTML page with the verdict and charts, as `feedline.Loader.report` does."""
        return self._measuring.monitor.write(path)

    def trace(self, path: _checks.PathLike) -> Path | None:
        """Writes what each worker has done of late, as `feedline.Loader.trace` does."""
        return self._measuring.monitor.write(path, trace=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers, and starts afresh unless a state was loaded."""
        history = History()
        history.loaded = self._history.loaded
        fresh = {"_history": history, "_measuring": self._measuring.blank_copy()}
        return vars(self) | fresh | {"_iterator": None}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it puts a loader of its own in this one's place."""
        if self.__dict__.get("_is_kept_by_accelerate", False):
            return True
        if Setup.of(self).is_sharded:
            raise ArgumentError(
                "Accelerate's prepare() would shard this DataLoader again beside its "
                "DistributedSampler, and most samples would never be loaded; remove the sampler, "
                "or use feedline.accelerate.prepare(accelerator, ...)"
            )
        warnings.warn(
            "Accelerate's prepare() replaces this DataLoader with torch's; use "
            "feedline.accelerate.prepare(accelerator, ...) to keep Feedline's engine",
            stacklevel=2,
        )
        return False

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._is_kept_by_accelerate = value

    def _is_datapipe(self) -> bool:
        return isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe)
