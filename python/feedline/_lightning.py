"""What Lightning does with a loader, and has no way of telling it."""

import sys
from typing import Any

from feedline._instances import instances

_STRATEGIES = [
    f"{package}.strategies.parallel.ParallelStrategy"
    for package in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_fabric",
    )
]


def is_saving() -> bool:
    """Whether Lightning's Trainer has called the `state_dict` that asks.

    It fetches one batch ahead of training from a loader with no length, and ends an epoch at the
    length of any other. Either way, its position is not the loader's.
    """
    return str(sys._getframe(2).f_globals.get("__name__")).endswith("utilities.combined_loader")


def local_ranks() -> int | None:
    """The ranks that Lightning runs on this machine, if it does. It sets no variable for that."""
    counts = (len(each.parallel_devices or ()) for each in instances(*_STRATEGIES))
    return max(counts, default=0) or None


def fabric_wrapper() -> Any:
    """Fabric's wrapper of the loader, if that has called the `__iter__` that asks."""
    caller = sys._getframe(2)
    is_fabric = str(caller.f_globals.get("__name__")).endswith("fabric.wrappers")
    return caller.f_locals.get("self") if is_fabric else None
