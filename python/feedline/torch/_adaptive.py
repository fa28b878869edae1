"""A batch size that grows with the gradient noise scale."""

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
from feedline._ranks import torch_distributed

# The first steps of a pass or of a new size allocate and wait, so their times are not typical.
_UNTIMED_STEPS = 2
# Copying gradients slows a fast step by up to a fifth, and fast steps are plentiful. So after the
# first steps, some are left unmeasured between two measured pairs.
_FAST_STEP_SECONDS = 0.02
_FIRST_STEPS = 100
_UNMEASURED_STEPS = 8


def _square(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The total squared norm. On a CPU, a dot product is several times faster than a norm."""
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


def _shapes(tensors: list[torch.Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _record_part(seen: list[torch.Tensor], gradient: torch.Tensor) -> None:
    seen.append(_square([gradient.detach()]))


def _is_sharded(parameter: torch.Tensor) -> bool:
    """Whether FSDP, in either version, or tensor parallelism has sharded the parameter."""
    attributes = ("_is_flat_param", "_fsdp_flattened", "device_mesh")
    return any(hasattr(parameter, name) for name in attributes)


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()


class AdaptiveBatchSize:
    """Tunes a loader's batch size for the most training progress per second, on all ranks alike.

    Call `step()` in place of `optimizer.step()`. The loss must be a mean over the batch.

    Args:
        loader: A `feedline.Loader`. Its batch size is the minimum, and the one that the learning
            rate was chosen for.
        optimizer: The optimizer whose parameters' gradients are measured.
        max_batch_size: The maximum number of samples in one rank's batch.
        accumulation: The number of batches whose gradients you accumulate for one step.
        scaling: Whether the learning rate follows the gain (`"linear"`) or its square root
            (`"sqrt"`). Defaults to linear for SGD, and to the square root for other optimizers.
        interval: The number of steps between two decisions. Each decision is one collective.

    Example::

        adaptive = AdaptiveBatchSize(loader, optimizer, max_batch_size=1024)
        for batch in loader:
            optimizer.zero_grad()
            loss_of(batch).backward()
            adaptive.step()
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
        ranks = dist.get_world_size() if torch_distributed() else 1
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
        self._loader = loader
        self._optimizer = optimizer
        self._accumulation = accumulation
        self._interval = interval
        self._power = 1.0 if scaling == "linear" else 0.5
        self._parts = loader.world_size * accumulation
        maximum = _checks.whole_number("max_batch_size", max_batch_size, bits=32)
        self._goodput = _native.Goodput(self.batch_size, maximum, self._parts)
        loader._native.check_batch_size(maximum - maximum % self.batch_size)
        self._factor = 1.0
        self._steps = 0
        self._unmeasured = 0
        # For each step since the last decision: the mean squared norm of the parts, and the
        # squared norm of their mean.
        self._norms: list[torch.Tensor] = []
        self._times: list[tuple[float, float]] = []
        self._parts_seen: list[torch.Tensor] = []
        self._epoch_and_size = (loader.epoch, self.batch_size)
        self._reset_measurements()
        # A hook sees a gradient before it is accumulated or all-reduced.
        hooked: list[Any] = self._parameters() if self._parts > 1 else []
        hook = functools.partial(_record_part, self._parts_seen)
        self._unhook = weakref.finalize(
            self, _remove, [each.register_hook(hook) for each in hooked]
        )

    @property
    def batch_size(self) -> int:
        """The number of samples in one rank's next batch."""
        if not isinstance(size := self._loader.batch_size, int):
            raise ArgumentError("with Buckets, their budget decides the batch size")
        return size

    @property
    def lr_factor(self) -> float:
        """The learning rate multiplier for the gradients of the latest `update()`."""
        return self._factor

    @property
    def noise_scale(self) -> float | None:
        """The global batch size at which a gradient has as much noise as signal."""
        return self._goodput.noise_scale()

    def step(self) -> None:
        """Calls `update()`, and then steps the optimizer at the scaled learning rate."""
        self.update()
        with self.scaled_lr():
            self._optimizer.step()

    @contextlib.contextmanager
    def scaled_lr(self) -> Iterator[None]:
        """Multiplies the learning rates by `lr_factor` in this context, unseen by any scheduler."""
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
            loss_scale: The factor by which the loss was scaled, as by a `GradScaler`.

        Example::

            adaptive.update(loss_scale=scaler.get_scale())
            with adaptive.scaled_lr():
                scaler.step(optimizer)
        """
        gradients = [each.grad for each in self._parameters() if each.grad is not None]
        if not gradients:
            raise ArgumentError("no parameter has a gradient; call update() after backward()")
        # An epoch's last batch may be short, and the time after it is not that of a step.
        if (self._loader.epoch, self.batch_size) != self._epoch_and_size:
            self._factor = 1.0
            self._reset_measurements()
        else:
            self._factor = self._goodput.gain(self.batch_size) ** self._power
            self._measure(gradients, self._parts_seen, loss_scale)
            self._time()
        self._parts_seen.clear()
        self._steps += 1
        if self._steps % self._interval == 0:
            self._decide(gradients[0].device)

    def state_dict(self) -> dict[str, Any]:
        """Returns the gradient estimates and the batch size. They are the same on every rank."""
        state: dict[str, Any] = json.loads(self._goodput.state(self.batch_size))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state`, on any number of ranks, and sets the loader's batch size."""
        try:
            text = json.dumps(state)
        except TypeError as error:
            raise StateError(f"this is not the state of an AdaptiveBatchSize: {error}") from None
        self._loader.set_batch_size(self._goodput.load_state(text))
        self._reset_measurements()

    def close(self) -> None:
        """Removes its hooks from the parameters, as dropping it does."""
        self._unhook()

    def _parameters(self) -> list[torch.Tensor]:
        groups = self._optimizer.param_groups
        return [each for group in groups for each in group["params"] if each.requires_grad]

    def _reset_measurements(self) -> None:
        if self._epoch_and_size[1] != self.batch_size:
            self._norms = []
            self._times = []
        self._epoch_and_size = (self._loader.epoch, self.batch_size)
        self._untimed = _UNTIMED_STEPS
        self._clock = (0.0, 0.0)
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
        elif self._earlier is None or _shapes(gradients) != _shapes(self._earlier):
            # With one gradient per step, two consecutive steps count as the halves of one.
            self._earlier = [gradient / scale for gradient in gradients]
        else:
            sums = self._earlier
            self._earlier = None
            each = (_square(sums) + _square(gradients) / scale**2) / 2
            for total, gradient in zip(sums, gradients, strict=True):
                total.add_(gradient, alpha=1 / scale)
            self._norms.append(torch.stack([each, _square(sums) / 4]))
            is_fast = time.perf_counter() - self._clock[0] < _FAST_STEP_SECONDS
            if self._steps > _FIRST_STEPS and is_fast:
                self._unmeasured = _UNMEASURED_STEPS

    def _time(self) -> None:
        now = time.perf_counter()
        stalled = self._loader._monitor.native.stalled_seconds()
        if self._untimed:
            self._untimed -= 1
        else:
            stall = stalled - self._clock[1]
            self._times.append((now - self._clock[0] - stall, stall))
        self._clock = (now, stalled)

    def _decide(self, device: torch.device) -> None:
        norms = self._norms
        times = self._times
        size = self.batch_size
        self._norms = []
        self._times = []
        means = [sum(column) / len(times) for column in zip(*times, strict=True)] or [0.0, 0.0]
        rows = torch.stack([torch.tensor(means, device=device), *(n.to(device) for n in norms)])
        ranks = [rows]
        if self._loader.world_size > 1:
            ranks = [torch.empty_like(rows) for _ in range(self._loader.world_size)]
            dist.all_gather(ranks, rows)
        # From here on every rank has the same numbers, and so chooses the same size.
        figures = torch.stack(ranks).cpu().double()
        for each, whole in figures[:, 1:].mean(0).tolist():
            self._goodput.add_gradients(size, max(self._parts, 2), each, whole)
        if times:
            # A rank that waits for another rank's data appears to be computing.
            stall = float(figures[:, 0, 1].max())
            self._goodput.add_time(size, float(figures[:, 0].sum(1).max()) - stall, stall)
        if (chosen := self._goodput.choose(size)) != size:
            self._loader.set_batch_size(chosen)
            self._reset_measurements()
