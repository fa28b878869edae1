"""Makes loaders follow Lightning's epochs and checkpoints, for which it offers no hooks."""

import contextvars
import functools
import itertools
import sys
import traceback
from typing import Any

from feedline._instances import instances, loaded_classes

_STRATEGIES = [
    f"{package}.strategies.parallel.ParallelStrategy"
    for package in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_fabric",
    )
]
_FIT_LOOPS = [
    "lightning.pytorch.loops.fit_loop._FitLoop",
    "pytorch_lightning.loops.fit_loop._FitLoop",
]
# Lightning's loops call a loader through this many frames at most.
_MAX_CALLERS = 10

_saving_loop: contextvars.ContextVar[Any] = contextvars.ContextVar("saving_loop", default=None)


def install_checkpoint_hook() -> None:
    """Wraps the Trainer's checkpointing for `checkpointed_steps`, if Lightning is imported."""
    loop_class: Any
    for loop_class in loaded_classes(_FIT_LOOPS):
        if not hasattr(loop_class.on_save_checkpoint, "notifies_feedline"):
            loop_class.on_save_checkpoint = _recording_loop(loop_class.on_save_checkpoint)


def _recording_loop(save: Any) -> Any:
    @functools.wraps(save)
    def wrapper(loop: Any) -> Any:
        token = _saving_loop.set(loop)
        try:
            return save(loop)
        finally:
            _saving_loop.reset(token)

    wrapper.notifies_feedline = True  # type: ignore[attr-defined]
    return wrapper


def checkpointed_steps(loader: Any) -> float | None:
    """The Trainer's steps per epoch while it saves the state of `loader`, and otherwise None.

    The Trainer's position differs from the loader's. It prefetches one batch from a loader with
    no length. For any other, it ends the epoch after this many steps without exhausting the
    iterator, and `limit_train_batches` may have lowered the number.
    """
    loop = _saving_loop.get()
    if loop is None or not any(each is loader for each in loop._combined_loader.flattened):
        return None
    return float(loop.max_batches)


def starting_epoch() -> int | None:
    """The Trainer's epoch, if its training loop is requesting an iterator at an epoch's start."""
    loop = _calling_loop()
    if loop is None or loop.restarting:
        return None
    # After a checkpoint, `current_epoch` is still that of the epoch which saved it.
    return int(loop.trainer.fit_loop.epoch_progress.current.processed)


def unloaded_state(loader: Any) -> Any:
    """The loader's state in the Trainer's checkpoint, if the Trainer has not loaded it.

    The Trainer loads the state only in the middle of an epoch. Each state is returned once.
    """
    states = getattr(loop := _calling_loop(), "_combined_loader_states_to_load", None)
    if not states:
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    for at, each in enumerate(stateful[: len(states)]):
        if each is loader:
            state = states[at]
            states[at] = None
            return state
    return None


def _calling_loop() -> Any:
    """The nearest Lightning loop on the call stack, if it is a training loop."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), _MAX_CALLERS):
        package, _, module = str(frame.f_globals.get("__name__")).rpartition(".loops.")
        if "lightning" in package:
            if module != "fetchers":
                is_training = module in ("fit_loop", "training_epoch_loop")
                return frame.f_locals.get("self") if is_training else None
        elif not module.startswith(("feedline", "lightning", "pytorch_lightning")):
            return None  # The caller is the user's own code, such as a hook.
    return None


def local_ranks() -> int | None:
    """The number of ranks that Lightning runs on this machine. It sets no variable for that."""
    counts = (len(each.parallel_devices or ()) for each in instances(*_STRATEGIES))
    return max(counts, default=0) or None


def fabric_wrapper() -> Any:
    """Fabric's wrapper of the loader, if it is the caller of the loader's `__iter__`."""
    caller = sys._getframe(2)
    is_fabric = str(caller.f_globals.get("__name__")).endswith("fabric.wrappers")
    return caller.f_locals.get("self") if is_fabric else None
