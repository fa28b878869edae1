"""Helpers for training scripts that create or checkpoint their loaders in their own way."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from feedline._loader import Loader
from feedline._ranks import torch_distributed
from feedline.torch._loader import DataLoader


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Replaces `torch.utils.data.DataLoader` with Feedline's within a `with` block.

    Use it for libraries that create the loader themselves.

    Example::

        with feedline.torch.patch():
            loader = timm.data.create_loader(dataset, input_size=224, batch_size=256)
    """
    original = torch.utils.data.DataLoader
    torch.utils.data.DataLoader = DataLoader  # type: ignore[misc]
    try:
        yield
    finally:
        torch.utils.data.DataLoader = original  # type: ignore[misc]


class AllRanks:
    """Checkpoints the states of all ranks together, which `in_order=False` needs to resume exactly.

    `state_dict` is a collective: every rank must call it, as `torch.distributed.checkpoint` does.

    Args:
        loader: This rank's `feedline.Loader`.
        group: The process group to gather the states from. Defaults to all ranks.

    Example::

        torch.distributed.checkpoint.save({"loader": AllRanks(loader)}, checkpoint_id="step-100")
    """

    def __init__(self, loader: Loader, group: Any = None) -> None:
        self._loader = loader
        self._group = group

    def state_dict(self) -> dict[str, Any]:
        """Gathers the states of all ranks."""
        states = [self._loader.state_dict()]
        if dist := torch_distributed():
            states *= dist.get_world_size(self._group)
            dist.all_gather_object(states, states[0], self._group)
        # One value, so that a checkpoint can be read at another world size.
        return {"states": json.dumps(states)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes this rank's loader from the result of `state_dict()`."""
        self._loader.load_state_dict(json.loads(state["states"]))
