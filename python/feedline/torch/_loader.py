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
from feedline._errors import ArgumentError, explain_line
from feedline._monitoring import metrics_options
from feedline.torch import _position
from feedline.torch._config import Config
from feedline.torch._history import PassHistory
from feedline.torch._iterator import DataLoaderIterator, RouteKeeper
from feedline.torch._metrics import Metrics
from feedline.torch._router import Router

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(data.DataLoader[_T_co]):
    """A drop-in replacement for torch's DataLoader. All of torch's arguments mean the same.

    Args:
        native: Allows torchvision's datasets and transforms to run as native ops.
        device: The device for the batches' tensors. They are copied one batch ahead.
        cache: `"auto"` or an `fl.AutoCache` caches the work up to the first random transform, for
            image files that are decoded natively and for Feedline datasets.
        metrics_port: Serves Prometheus metrics and a health check on this port plus `LOCAL_RANK`,
            from the first pass on.
        metrics_host: The address to serve them on. Defaults to the loopback interface.

    Example:
        >>> from feedline.torch import DataLoader
        >>> list(DataLoader(range(4), batch_size=2, num_workers=1))
        [tensor([0, 1]), tensor([2, 3])]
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
        # Frameworks rebuild a loader from the attributes that are named like its arguments. A
        # subclass may use these names for other purposes, so the engine does not read them.
        self.native = getattr(self, "native", native)
        self.device = getattr(self, "device", device)
        self.cache = getattr(self, "cache", cache)
        self.metrics_port = getattr(self, "metrics_port", metrics_port)
        self.metrics_host = getattr(self, "metrics_host", metrics_host)
        self._history = PassHistory()
        self._loader_metrics = Metrics(metrics_options(metrics_port, metrics_host))

    def __iter__(self) -> Any:
        _lightning.install_checkpoint_hook()
        if self._history.loaded is not None and (wrapper := _lightning.fabric_wrapper()):
            # Fabric has set the sampler's epoch from its own count, which starts at 0 in each run.
            epoch = self._history.set_loaded_epoch(Config.of(self))
            wrapper._num_iter_calls = wrapper._num_iter_calls if epoch is None else epoch + 1
        return super().__iter__() if self._is_datapipe() else self._get_iterator()

    def _get_iterator(self) -> Any:
        if self._is_datapipe():
            return super()._get_iterator()
        if self.timeout and not self.num_workers:
            raise ArgumentError(
                "timeout needs workers, since the training thread cannot be interrupted"
            )
        if self.num_workers and self.prefetch_factor == 0:
            raise ArgumentError("prefetch_factor must be above 0")
        if (state := _lightning.unloaded_state(self)) is not None:
            self.load_state_dict(state)
        if self._history.is_at_end_of(config := Config.of(self)):
            return iter(())
        keeper: Any = self._iterator
        if not isinstance(keeper, RouteKeeper) or keeper.process != os.getpid():
            keeper = self._iterator = RouteKeeper()  # type: ignore[assignment]
        return DataLoaderIterator(config, self._history, keeper, self._IterableDataset_len_called)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the batches yielded so far. It contains only plain values.

        Example:
            >>> from feedline.torch import DataLoader
            >>> loader = DataLoader(range(4), batch_size=2)
            >>> first = next(iter(loader))
            >>> resumed = DataLoader(range(4), batch_size=2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3])]
        """
        options: dict[str, Any] = {}
        if (steps := _lightning.checkpointed_steps(self)) is not None:
            try:
                options["length"] = int(min(len(self), steps))
            except (TypeError, NotImplementedError):
                options["unused"] = True
        return _position.dump(self._history.position(**options), Config.of(self).rank)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass resume from `state`. `state_dict` has an example.

        Args:
            state: The result of `state_dict()`, or a list of all ranks' states.
        """
        self._history.load(state, Config.of(self))
        self._iterator = None  # Persistent workers have the wrong seed.

    def stats(self) -> dict[str, Any]:
        """Returns counts, waits and engine metrics over all passes, as a JSON-compatible dict."""
        history = self._history
        router = history.router or Router.of(Config.of(self))
        stats = self._loader_metrics.monitor.stats() | {"errors": self._loader_metrics.errors}
        stats |= {"epoch": history.sampling.position.epoch if history.sampling else 0}
        stats |= {"native": router.extent, "python_fallbacks": 0}
        store = self._added["cache"]
        stats |= {"cache": store and json.loads(store.native.stats())}
        idle = {"workers": self.num_workers, "processes": None}
        return stats | (history.route.stats() if history.route else idle)

    def explain(self) -> str:
        """Describes what runs natively and why the rest does not, and where the time goes."""
        history = self._history
        if self._is_datapipe():
            return explain_line("Engine", "torch's own, since the dataset is a DataPipe")
        router = history.router or Router.of(Config.of(self))
        sections = {"Steps": router.describe(), "Cache": router.describe_cache()}
        lines = [
            explain_line("" if at else title, line)
            for title, section in sections.items()
            for at, line in enumerate(section)
        ]
        lines += [history.route.explain()] if history.route else []
        lines += [explain_line("Device", history.transfer.describe())] if history.transfer else []
        return "\n".join([*lines, self._loader_metrics.monitor.native.explain()])

    def report(self, path: _checks.PathLike) -> Path | None:
        """Writes a report with the diagnosis and charts, as `feedline.Loader.report` does."""
        return self._loader_metrics.monitor.write(path)

    def trace(self, path: _checks.PathLike) -> Path | None:
        """Writes a trace of each worker's recent work, as `feedline.Loader.trace` does."""
        return self._loader_metrics.monitor.write(path, trace=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers, and starts afresh unless a state was loaded."""
        history = PassHistory()
        history.loaded = self._history.loaded
        fresh = {"_history": history, "_loader_metrics": self._loader_metrics.blank_copy()}
        return vars(self) | fresh | {"_iterator": None}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this just before it replaces this loader with one of its own."""
        if self.__dict__.get("_is_kept_by_accelerate", False):
            return True
        if Config.of(self).is_sharded:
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
