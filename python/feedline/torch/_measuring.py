"""The drop-in's side of its measurements: the batches that it hands over, and their images."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from feedline import _native
from feedline._monitoring import Monitor
from feedline._ranks import share_machine

_IMAGES_SHOWN = 16
_DEEPEST_IMAGE = 3


class Measuring:
    """Frameworks make loaders that they never use, so nothing starts until it is needed."""

    def __init__(self, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        self.errors = 0
        self._has_shown = False

    @functools.cached_property
    def monitor(self) -> Monitor:
        share_machine()
        options = {"rank": 0, "world_size": 1}
        if dist.is_available() and dist.is_initialized():
            options = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        return Monitor(_native.Monitor(json.dumps(options | self.metrics | {"front": "drop_in"})))

    def show_once(self, batch: Any) -> None:
        if not self._has_shown:
            self._has_shown = True
            # A batch may be of any kind, and a picture is not worth an error.
            with contextlib.suppress(Exception):
                images = _images_in(batch, _DEEPEST_IMAGE)[0][:_IMAGES_SHOWN].detach().cpu()
                images = images.float() if images.dtype == torch.bfloat16 else images
                self.monitor.native.show(images.contiguous().numpy())

    def blank_copy(self) -> "Measuring":
        return Measuring(self.metrics)


def _images_in(batch: Any, depth: int) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch] if batch.ndim >= 4 else []
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not (depth and isinstance(parts, list | tuple)):
        return []
    return [found for part in parts[:_IMAGES_SHOWN] for found in _images_in(part, depth - 1)]
