"""What Lightning does with a loader, and has no way of telling it."""

import itertools
import math
import sys
import traceback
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
# Lightning's loops call a loader through this many frames at most.
_MAX_CALLERS = 10


def is_saving() -> bool:
    """Whether Lightning's Trainer has called the `state_dict` that asks.

    It fetches one batch ahead of training from a loader with no length, and ends an epoch at the
    length of any other. Either way, its position is not the loader's.
    """
    return str(sys._getframe(2).f_globals.get("__name__")).endswith("utilities.combined_loader")


def steps_per_epoch() -> float:
    """Those of the Trainer that is saving, which `limit_train_batches` may have lowered."""
    loop = _calling_loop()
    return math.inf if loop is None else float(loop.max_batches)


def starting_epoch() -> int | None:
    """The Trainer's epoch, if its training loop asks for a pass from the start of one."""
    loop = _calling_loop()
    if loop is None or loop.restarting:
        return None
    # After a checkpoint, `current_epoch` is still that of the epoch which saved it.
    return int(loop.trainer.fit_loop.epoch_progress.current.processed)


def unloaded_state(loader: Any) -> Any:
    """The loader's state in the checkpoint that the Trainer resumes from, if that was left out.

    The Trainer loads it only in the middle of an epoch. It is returned once.
    """
    states = getattr(loop := _calling_loop(), "_combined_loader_states_to_load", None)
    if not states:
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    for at, each in enumerate(stateful[: len(states)]):
        if each is loader:
            state, states[at] = states[at], None
            return state
    return None


def _calling_loop() -> Any:
    """The training loop that has called, if the nearest of Lightning's loops is one."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), _MAX_CALLERS):
        package, _, module = str(frame.f_globals.get("__name__")).rpartition(".loops.")
        if "lightning" in package:
            if module != "fetchers":
                is_training = module in ("fit_loop", "training_epoch_loop")
                return frame.f_locals.get("self") if is_training else None
        elif not module.startswith(("feedline", "lightning", "pytorch_lightning")):
            return None  # The user's own code has called, as in a hook.
    return None


def local_ranks() -> int | None:
    """The ranks that Lightning runs on this machine, if it does. It sets no variable for that."""
    counts = (len(each.parallel_devices or ()) for each in instances(*_STRATEGIES))
    return max(counts, default=0) or None


def fabric_wrapper() -> Any:
    """Fabric's wrapper of the loader, if that has called the `__iter__` that asks."""
    caller = sys._getframe(2)
    is_fabric = str(caller.f_globals.get("__name__")).endswith("fabric.wrappers")
    return caller.f_locals.get("self") if is_fabric else None
