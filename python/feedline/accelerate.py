"""Hugging Face Accelerate integration: prepared loaders that keep Feedline's engine."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import data_loader as _loaders
from accelerate.state import GradientState
from accelerate.utils import gather_object, send_to_device
from torch.utils import _pytree as pytree
from torch.utils import data

from feedline._batch import Batch
from feedline._errors import ArgumentError
from feedline._loader import Loader
from feedline.torch import DataLoader
from feedline.torch._config import Config

__all__ = ["prepare", "skip_first_batches"]

# The DataLoader arguments that do not depend on the sampler.
_KEPT = [
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
]


def prepare(accelerator: Any, *objects: Any) -> Any:
    """Like `accelerator.prepare(*objects)`, but every loader runs on Feedline's engine.

    Accelerate shards a DataLoader as usual, unless it has a DistributedSampler. A `feedline.Loader`
    shards itself. `accelerator.save_state` saves the position of either.

    Args:
        accelerator: The `accelerate.Accelerator`.
        objects: Models, optimizers, schedulers and loaders. They are returned in the same order.

    Example::

        model, loader = feedline.accelerate.prepare(accelerator, model, loader)
    """
    _save_from_one_rank(accelerator)
    return accelerator.prepare(*(_prepare_loader(accelerator, each) for each in objects))


def skip_first_batches(loader: Any, num_batches: int = 0) -> Any:
    """Like Accelerate's function of this name, but it seeks instead of loading where it can.

    Args:
        loader: A DataLoader that `prepare` returned.
        num_batches: The number of batches to skip.

    Example::

        for batch in feedline.accelerate.skip_first_batches(loader, 1000):
            train(batch)
    """
    if not isinstance(getattr(loader, "base_dataloader", None), DataLoader):
        raise ArgumentError(
            "skip_first_batches needs a DataLoader from feedline.accelerate.prepare; "
            "a feedline.Loader resumes from its state_dict()"
        )
    return _SkippingLoader(loader, num_batches)


def _prepare_loader(accelerator: Any, loader: Any) -> Any:
    if isinstance(loader, Loader):
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)
        accelerator._dataloaders.append(prepared := _PreparedLoader(loader, accelerator))
        return prepared
    if not isinstance(loader, data.DataLoader) or hasattr(loader, "base_dataloader"):
        return loader
    standard = _rebuild(data.DataLoader, loader)
    if Config.of(_rebuild(DataLoader, loader)).is_sharded:
        device = accelerator.device if accelerator.device_placement else None
        options = {"put_on_device": device is not None, "num_processes": 1, "process_index": 0}
        prepared = _loaders.prepare_data_loader(standard, device, **options)
        prepared._drop_last = True  # Otherwise gather_for_metrics trims by one rank's batch size.
        accelerator._dataloaders.append(prepared)
    else:
        prepared = accelerator.prepare_data_loader(standard)
    if not isinstance(loader, DataLoader):
        return _use_engine(prepared)
    config = Config.of(loader)
    return _use_engine(
        prepared, native=config.native, cache=config.cache, **config.metrics.server_options
    )


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Replaces Accelerate's version, which expects a full last batch with its padding last."""
    loader = GradientState().active_dataloader
    if not (isinstance(loader, _PreparedLoader) and loader.end_of_dataloader):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    gathered = gather_object([(send_to_device(input_data, "cpu"), loader.last_valid)])
    parts, masks = zip(*gathered, strict=True)

    def valid_rows(columns: Sequence[Any]) -> list[Any]:
        # Anything but one value for each row, such as a mean loss, is kept whole.
        if list(map(len, columns)) != list(map(len, masks)):
            return [row for column in columns for row in column]
        return list(itertools.compress(itertools.chain(*columns), itertools.chain(*masks)))

    def join(*tensors: torch.Tensor) -> torch.Tensor:
        whole = torch.cat([tensor if tensor.ndim else tensor[None] for tensor in tensors])
        if tensors[0].ndim and list(map(len, tensors)) == list(map(len, masks)):
            whole = whole[list(itertools.chain(*masks))]
        return whole.to(accelerator.device)

    if use_gather_object or not all(map(torch.is_tensor, pytree.tree_leaves(input_data))):
        return valid_rows(parts)
    return pytree.tree_map(join, *parts)


def _use_engine(prepared: Any, **options: Any) -> Any:
    """Swaps Feedline's engine into a loader that Accelerate has prepared, and keeps the rest."""
    if not hasattr(prepared, "base_dataloader"):
        raise ArgumentError(f"Feedline cannot run under Accelerate's {type(prepared).__name__}")
    prepared._is_accelerate_prepared = True
    if isinstance(prepared.base_dataloader, DataLoader):
        return prepared
    prepared.base_dataloader = _rebuild(DataLoader, prepared.base_dataloader, **options)
    prepared.use_stateful_dataloader = _has_position(prepared)
    prepared._update_state_dict()
    adapter = _StateAdapter(prepared)
    prepared.state_dict = adapter.state_dict
    prepared.load_state_dict = adapter.load_state_dict
    return prepared


def _has_position(prepared: Any) -> bool:
    # When one rank reads for all, Accelerate uses another class. The others have no position.
    if isinstance(prepared, _loaders.DataLoaderShard):
        return isinstance(prepared.base_dataloader, DataLoader)
    return isinstance(prepared, _PreparedLoader)


def _save_from_one_rank(accelerator: Any) -> None:
    """Accelerate has all ranks write a loader's state to one file, which unequal states corrupt.

    The ranks cannot gather their states first, since many scripts save only on the main rank.
    """
    if not hasattr(accelerator, "_feedline_hooks"):
        accelerator._feedline_hooks = [
            accelerator.register_save_state_pre_hook(functools.partial(_before_save, accelerator)),
            accelerator.register_load_state_pre_hook(functools.partial(_before_load, accelerator)),
        ]


def _before_save(accelerator: Any, *_: Any) -> None:
    each_node = accelerator.project_configuration.save_on_each_node
    is_writer = accelerator.is_local_main_process if each_node else accelerator.is_main_process
    for prepared in filter(_has_position, accelerator._dataloaders):
        prepared.use_stateful_dataloader = is_writer


def _before_load(accelerator: Any, *_: Any) -> None:
    for prepared in filter(_has_position, accelerator._dataloaders):
        prepared.use_stateful_dataloader = True


def _rebuild(kind: Any, loader: Any, **options: Any) -> Any:
    options |= {name: getattr(loader, name) for name in _KEPT}
    if loader.batch_size is None and loader.batch_sampler is not None:
        options["batch_sampler"] = loader.batch_sampler
    else:
        options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if not isinstance(loader.dataset, data.IterableDataset):
            options["sampler"] = loader.sampler
    with warnings.catch_warnings():  # The original loader has already issued them.
        warnings.simplefilter("ignore")
        return kind(loader.dataset, **options)


class _StateAdapter:
    """Adds Accelerate's own count of epochs, which it passes to the sampler, to the state."""

    def __init__(self, prepared: Any) -> None:
        self._prepared = prepared

    def state_dict(self) -> dict[str, Any]:
        prepared = self._prepared
        state = dict(prepared.dl_state_dict)
        is_running = prepared in GradientState().dataloader_references
        # Accelerate counts an epoch only after the loop has ended.
        has_ended = state.pop("_iterator_finished", False) and is_running
        return state | {"iteration": prepared.iteration + has_ended}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._prepared.base_dataloader.load_state_dict(state)
        self._prepared.iteration = state.get("iteration", 0)
        self._prepared.end_of_dataloader = False
        self._prepared._update_state_dict()


class _SkippingLoader:
    """A view of a prepared loader that skips the first steps. It shares the epoch and the state."""

    def __init__(self, prepared: Any, skipped: int) -> None:
        self._prepared = prepared
        self._skipped = skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_prepared"], name)

    def __len__(self) -> int:
        return max(len(self._prepared) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        history = self._prepared.base_dataloader._history
        if history.loaded is not None and not history.loaded.finished:  # It has skipped them.
            yield from self._prepared
        elif isinstance(self._prepared.dataset, data.IterableDataset):
            yield from itertools.islice(self._prepared, self._skipped, None)
        else:
            history.skip = self._skipped
            yield from self._prepared


class _PreparedLoader:
    """Wraps a `feedline.Loader` to flag its last batch, at which Accelerate syncs gradients."""

    use_stateful_dataloader = True
    end_of_dataloader = False
    remainder = 0
    # `batch.valid` of an epoch's last batch.
    last_valid: Sequence[bool] = ()

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        if accelerator.num_processes % loader.world_size:
            raise ArgumentError(
                f"the loader has world_size={loader.world_size}, which Accelerate's "
                f"{accelerator.num_processes} processes cannot cover; leave world_size out"
            )
        self._loader = loader
        self._device = accelerator.device if accelerator.device_placement else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_loader"], name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        state = GradientState()
        batches = iter(self._loader)
        epoch = self._loader.epoch
        self.end_of_dataloader = False
        state._add_dataloader(self)
        try:
            for batch in batches:
                self.end_of_dataloader = self._loader.epoch != epoch
                if self.end_of_dataloader:
                    self.last_valid = np.asarray(getattr(batch, "valid", ())).tolist()
                batch.update(send_to_device(dict(batch), self._device) if self._device else {})
                yield batch
        finally:
            state._remove_dataloader(self)
