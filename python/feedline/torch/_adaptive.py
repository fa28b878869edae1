"""A batch size that grows with the gradients' noise."""

import contextlib
import functools
import json
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist

from feedline import _checks, _native
from feedline._errors import ArgumentError, StateError
from feedline._loader import Loader

# The first steps of a pass or of a size allocate and wait, and say little about the later ones.
_UNTIMED_STEPS = 2
# Copying gradients slows a quick step by up to a fifth, and such steps come in plenty. So after the
# first ones, some go unmeasured between two pairs.
_QUICK_STEP, _FIRST_STEPS, _UNMEASURED_STEPS = 0.02, 100, 8


def _square(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The squared norm of all. A dot product is several times quicker than a norm on a CPU."""
    squares = []
    for tensor in tensors:
        flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).reshape(-1)
        flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
        if flat.is_cpu and flat.dtype == torch.float32:
            square = flat.dot(flat)
        else:
            wide = torch.promote_types(flat.dtype, torch.float32)
            square = torch.linalg.vector_norm(flat, dtype=wide).square().float()
        squares.append(square.to(tensors[0].device))
    return torch.stack(squares).sum()


def _see_part(seen: list[torch.Tensor], gradient: torch.Tensor) -> None:
    seen.append(_square([gradient.detach()]))


def _is_sharded(parameter: torch.Tensor) -> bool:
    """By FSDP, in either version, or by tensor parallelism."""
    marks = ("_is_flat_param", "_fsdp_flattened", "device_mesh")
    return any(hasattr(parameter, mark) for mark in marks)


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()


class AdaptiveBatchSize:
    """Gives a loader the batch size that makes most progress in a second, the same on every rank.

    Call `step()` in place of `optimizer.step()`. The loss must be a mean over the batch.

    Args:
        loader: A `feedline.Loader`. Its batch size is the smallest, and the one that the learning
            rate was chosen for.
        optimizer: Its parameters' gradients are measured.
        max_batch_size: The most samples that one rank's batch may have.
        accumulation: How many batches' gradients you add up for one step.
        scaling: Whether the learning rate follows the gain (`"linear"`) or its root (`"sqrt"`). By
            default the former for SGD, and the latter for any other optimizer.
        interval: The steps between two decisions. Each is one collective call.
    """

    def __init__(
        self,
        loader: Loader,
        optimizer: torch.optim.Optimizer,
        max_batch_size: int,
        *,
        accumulation: int = 1,
        scaling: Literal["auto", "linear", "sqrt"] = "auto",
        interval: int = 20,
    ) -> None:
        if not (isinstance(loader, Loader) and isinstance(optimizer, torch.optim.Optimizer)):
            raise ArgumentError("AdaptiveBatchSize needs a feedline.Loader and a torch optimizer")
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if loader.world_size != ranks:
            raise ArgumentError(
                f"the loader has {loader.world_size} ranks, and torch.distributed has {ranks}; "
                "they must be the same, so that all take one batch size"
            )
        if any(_is_sharded(each) for group in optimizer.param_groups for each in group["params"]):
            raise ArgumentError(
                "AdaptiveBatchSize requires whole gradients on each rank, as under DDP, but these "
                "parameters are sharded by FSDP or tensor parallelism; use a fixed batch size"
            )
        counts = {"accumulation": accumulation, "interval": interval}
        for name, count in counts.items():
            if _checks.whole_number(name, count, bits=16) == 0:
                raise ArgumentError(f"{name} must be at least 1")
        if _checks.choice("scaling", scaling, ("auto", "linear", "sqrt")) == "auto":
            scaling = "linear" if isinstance(optimizer, torch.optim.SGD) else "sqrt"
        self._loader, self._optimizer = loader, optimizer
        self._accumulation, self._interval = accumulation, interval
        self._power = 1.0 if scaling == "linear" else 0.5
        self._parts = loader.world_size * accumulation
        largest = _checks.whole_number("max_batch_size", max_batch_size, bits=32)
        self._goodput = _native.Goodput(self.batch_size, largest, self._parts)
        loader._native.check_batch_size(largest - largest % self.batch_size)
        self._factor, self._steps, self._unmeasured = 1.0, 0, 0
        # Since the last decision: the mean of the parts' squared norms and their mean's, by step.
        self._norms: list[torch.Tensor] = []
        self._times: list[tuple[float, float]] = []
        self._parts_seen: list[torch.Tensor] = []
        self._circumstances = (loader.epoch, self.batch_size)
        self._start_afresh()
        # A hook sees a gradient before it is added to others, here or on other ranks.
        hooked: list[Any] = self._parameters() if self._parts > 1 else []
        see = functools.partial(_see_part, self._parts_seen)
        self._unhook = weakref.finalize(self, _remove, [each.register_hook(see) for each in hooked])

    @property
    def batch_size(self) -> int:
        """The samples in one rank's next batch."""
        if not isinstance(size := self._loader.batch_size, int):
            raise ArgumentError("with Buckets, their budget decides the batch size")
        return size

    @property
    def lr_factor(self) -> float:
        """What to multiply the learning rate by, for the gradients of the latest `update()`."""
        return self._factor

    @property
    def noise_scale(self) -> float | None:
        """The samples, over all ranks, at which a gradient has as much noise as signal."""
        return self._goodput.noise_scale()

    def step(self) -> None:
        """Does `update()`, and then the optimizer's step at the scaled learning rate."""
        self.update()
        with self.scaled_lr():
            self._optimizer.step()

    @contextlib.contextmanager
    def scaled_lr(self) -> Iterator[None]:
        """Multiplies the learning rates by `lr_factor` for a while, unseen by any scheduler."""
        rates = [(group, group["lr"]) for group in self._optimizer.param_groups]
        for group, rate in rates:
            group["lr"] = rate * self._factor
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    @torch.no_grad()
    def update(self, loss_scale: float = 1.0) -> None:
        """Measures the gradients, and may change the batch size. Every rank must call it.

        Call it after a step's last `backward()`, before the gradients are unscaled or clipped.

        Args:
            loss_scale: What the loss was multiplied by, as a `GradScaler` does.
        """
        gradients = [each.grad for each in self._parameters() if each.grad is not None]
        if not gradients:
            raise ArgumentError("no parameter has a gradient; call update() after backward()")
        # An epoch's last batch may be short, and whatever follows it is no step.
        if (self._loader.epoch, self.batch_size) != self._circumstances:
            self._factor = 1.0
            self._start_afresh()
        else:
            self._factor = self._goodput.gain(self.batch_size) ** self._power
            self._measure(gradients, self._parts_seen, loss_scale)
            self._time()
        self._parts_seen.clear()
        self._steps += 1
        if self._steps % self._interval == 0:
            self._decide(gradients[0].device)

    def state_dict(self) -> dict[str, Any]:
        """What is known of the gradients, and the batch size. It is the same on every rank."""
        state: dict[str, Any] = json.loads(self._goodput.state(self.batch_size))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state`, on any number of ranks, and sets the loader's batch size."""
        try:
            text = json.dumps(state)
        except TypeError as error:
            raise StateError(f"this is not the state of an AdaptiveBatchSize: {error}") from None
        self._loader.set_batch_size(self._goodput.load_state(text))
        self._start_afresh()

    def close(self) -> None:
        """Removes its hooks from the parameters, as dropping it does."""
        self._unhook()

    def _parameters(self) -> list[torch.Tensor]:
        groups = self._optimizer.param_groups
        return [each for group in groups for each in group["params"] if each.requires_grad]

    def _start_afresh(self) -> None:
        if self._circumstances[1] != self.batch_size:
            self._norms, self._times = [], []
        self._circumstances = (self._loader.epoch, self.batch_size)
        self._untimed, self._clock = _UNTIMED_STEPS, (0.0, 0.0)
        self._earlier: list[torch.Tensor] | None = None

    def _measure(
        self, gradients: list[torch.Tensor], parts: list[torch.Tensor], scale: float
    ) -> None:
        if self._parts > 1:
            whole = _square(gradients)
            each = self._accumulation * sum(part.to(whole.device) for part in parts)
            self._norms.append(torch.stack([torch.as_tensor(each).to(whole), whole]) / scale**2)
        elif self._unmeasured:
            self._unmeasured -= 1
        elif self._earlier is None or [g.shape for g in gradients] != [
            g.shape for g in self._earlier
        ]:
            # With one gradient a step, two steps are taken for the halves of one.
            self._earlier = [gradient / scale for gradient in gradients]
        else:
            sums, self._earlier = self._earlier, None
            each = (_square(sums) + _square(gradients) / scale**2) / 2
            for total, gradient in zip(sums, gradients, strict=True):
                total.add_(gradient, alpha=1 / scale)
            self._norms.append(torch.stack([each, _square(sums) / 4]))
            if self._steps > _FIRST_STEPS and time.perf_counter() - self._clock[0] < _QUICK_STEP:
                self._unmeasured = _UNMEASURED_STEPS

    def _time(self) -> None:
        now, stalled = time.perf_counter(), self._loader._monitor.native.stalled_seconds()
        if self._untimed:
            self._untimed -= 1
        else:
            stall = stalled - self._clock[1]
            self._times.append((now - self._clock[0] - stall, stall))
        self._clock = (now, stalled)

    def _decide(self, device: torch.device) -> None:
        norms, times, size = self._norms, self._times, self.batch_size
        self._norms, self._times = [], []
        means = [sum(column) / len(times) for column in zip(*times, strict=True)] or [0.0, 0.0]
        rows = torch.stack([torch.tensor(means, device=device), *(n.to(device) for n in norms)])
        ranks = [rows]
        if self._loader.world_size > 1:
            ranks = [torch.empty_like(rows) for _ in range(self._loader.world_size)]
            dist.all_gather(ranks, rows)
        # From here on every rank has the same numbers, and so comes to the same size.
        figures = torch.stack(ranks).cpu().double()
        for each, whole in figures[:, 1:].mean(0).tolist():
            self._goodput.add_gradients(size, max(self._parts, 2), each, whole)
        if times:
            # A rank that waits for another's data seems to compute meanwhile.
            stall = float(figures[:, 0, 1].max())
            self._goodput.add_time(size, float(figures[:, 0].sum(1).max()) - stall, stall)
        if (chosen := self._goodput.choose(size)) != size:
            self._loader.set_batch_size(chosen)
            self._start_afresh()
