"""The drop-in's monitor, its error count, and the preview of its images for the report."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

import torch

from feedline import _native
from feedline._monitoring import Monitor
from feedline._ranks import report_local_ranks, torch_distributed

_IMAGES_SHOWN = 16
_MAX_IMAGE_DEPTH = 3


class Metrics:
    """Starts the monitor lazily, since frameworks create loaders that they never use."""

    def __init__(self, server_options: dict[str, Any]) -> None:
        self.server_options = server_options
        self.errors = 0
        self._has_shown = False

    @functools.cached_property
    def monitor(self) -> Monitor:
        report_local_ranks()
        options: dict[str, Any] = {"rank": 0, "world_size": 1}
        if dist := torch_distributed():
            options = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        options |= self.server_options | {"front": "drop_in"}
        return Monitor(_native.Monitor(json.dumps(options)))

    def show_once(self, batch: Any) -> None:
        if not self._has_shown:
            self._has_shown = True
            # A batch may have any type, and a preview is not worth an error.
            with contextlib.suppress(Exception):
                images = _images_in(batch, _MAX_IMAGE_DEPTH)[0][:_IMAGES_SHOWN].detach().cpu()
                images = images.float() if images.dtype == torch.bfloat16 else images
                self.monitor.native.set_preview(images.contiguous().numpy())

    def blank_copy(self) -> "Metrics":
        return Metrics(self.server_options)


def _images_in(batch: Any, depth: int) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch] if batch.ndim >= 4 else []
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not (depth and isinstance(parts, list | tuple)):
        return []
    return [found for part in parts[:_IMAGES_SHOWN] for found in _images_in(part, depth - 1)]
