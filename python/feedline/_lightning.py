"""What Lightning does with a loader, and has no way of telling it."""

import sys


def is_saving() -> bool:
    """Whether Lightning's Trainer has called the `state_dict` that asks.

    It fetches one batch ahead of training from a loader with no length, and ends an epoch at the
    length of any other. Either way, its position is not the loader's.
    """
    return str(sys._getframe(2).f_globals.get("__name__")).endswith("utilities.combined_loader")
