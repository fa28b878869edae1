"""Helpers for training scripts that make or save their loaders in ways of their own."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from feedline._loader import Loader
from feedline.torch._loader import DataLoader


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Within it, `torch.utils.data.DataLoader` is Feedline's.

    It is for libraries that make the loader themselves, as timm's `create_loader` does.
    """
    original = torch.utils.data.DataLoader
    torch.utils.data.DataLoader = DataLoader  # type: ignore[misc]
    try:
        yield
    finally:
        torch.utils.data.DataLoader = original  # type: ignore[misc]


class AllRanks:
    """A `feedline.Loader`'s states of all ranks as one, which an out-of-order run needs to resume.

    `state_dict` is a collective: every rank must call it, as `torch.distributed.checkpoint` does.
    """

    def __init__(self, loader: Loader, group: Any = None) -> None:
        self._loader, self._group = loader, group

    def state_dict(self) -> dict[str, Any]:
        states = [self._loader.state_dict()]
        if dist.is_available() and dist.is_initialized():
            states *= dist.get_world_size(self._group)
            dist.all_gather_object(states, states[0], self._group)
        # One value, so that a checkpoint can be read at another world size.
        return {"states": json.dumps(states)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(json.loads(state["states"]))
