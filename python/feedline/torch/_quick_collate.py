"""torch's `default_collate`, with less overhead for the usual tuples of tensors and integers."""

import array
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate

_STANDARD = {torch.Tensor: collate.collate_tensor_fn, int: collate.collate_int_fn, tuple: None}


def in_place_of(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function that gives what `collate_fn` gives on the training thread."""
    handlers = collate.default_collate_fn_map
    is_standard = all(handlers.get(kind) is handler for kind, handler in _STANDARD.items())
    is_standard &= torch.get_default_device().type == "cpu"
    return _collate if collate_fn is default_collate and is_standard else collate_fn


def _collate(samples: Any) -> Any:
    if type(samples) is list and samples and type(samples[0]) is tuple:
        try:
            return [_column(values) for values in zip(*samples, strict=True)]
        except Exception:  # torch converts other values, or raises its own error.
            pass
    return default_collate(samples)


def _column(values: Any) -> Any:
    first = values[0]
    if type(first) is torch.Tensor and first.layout is torch.strided and not first.is_nested:
        return torch.stack(values)
    if type(first) is int:
        return torch.frombuffer(array.array("q", values), dtype=torch.int64).clone()
    return default_collate(values)
