"""`Workers`: the user's settings for a Ray cluster."""

import dataclasses
import importlib.util
import numbers
from collections.abc import Mapping
from typing import Any

from feedline import _checks
from feedline._errors import ArgumentError, Error

# Ray's other options would break assumptions of loaders and jobs.
_OPTIONS = ("resources", "memory", "label_selector", "runtime_env", "scheduling_strategy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workers:
    """A Ray `executor` for a loader, or for `pack`, `reshard`, `verify`, `statistics` and `dedup`.

    Each loader that uses it gets its own actors. A job runs up to `max * cpus` tasks at once.

    Args:
        min: The number of actors that a loader starts with and keeps.
        max: The maximum number of actors. Defaults to this rank's share of the cluster's CPUs.
        cpus: The CPUs of one actor, each of which gets a thread. Keep it at 1 for callables that
            hold the GIL.
        idle: Spare actors are stopped once the training loop has not waited for this long:
            seconds, a timedelta, or as `"5m"`. Their in-memory caches are lost.
        address: The cluster's address, unless this process has called `ray.init`. Defaults to
            `RAY_ADDRESS`, or the cluster on this machine. Feedline never starts a cluster.
        options: Passed to Ray's `options`: `resources`, `memory`, `label_selector`, `runtime_env`
            or `scheduling_strategy`.

    Example::

        loader = fl.Loader(dataset, 256, executor=fl.ray.Workers(min=4, max=32))
    """

    min: int = 1
    max: int | None = None
    cpus: int = 1
    idle: _checks.Duration = 60
    address: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        minimum = _checks.whole_number("min", self.min, bits=16)
        maximum = None if self.max is None else _checks.whole_number("max", self.max, bits=16)
        if maximum is not None and maximum < max(minimum, 1):
            raise ArgumentError(
                f"max must be at least 1 and at least min ({minimum}), not {maximum}"
            )
        if isinstance(self.cpus, bool | float) or self.cpus not in range(1, 1025):
            raise ArgumentError(f"cpus must be from 1 to 1024, and whole, not {self.cpus!r}")
        _checks.seconds("idle", self.idle)
        if _checks.optional(_checks.string, "address", self.address) == "":
            raise ArgumentError("address must be HOST:PORT or auto, but is empty")
        if not isinstance(self.options, Mapping):
            raise ArgumentError(f"options must be a dict, not {self.options!r}")
        if unknown := [name for name in self.options if name not in _OPTIONS]:
            raise ArgumentError(f"options may have {', '.join(_OPTIONS)}, but not {unknown[0]!r}")
        for name in ("resources", "label_selector", "runtime_env"):
            if not isinstance(given := self.options.get(name), Mapping | None):
                raise ArgumentError(f"{name} must be a dict, not {given!r}")
        resources = self.options.get("resources") or {}
        if not all(isinstance(amount, numbers.Real) for amount in resources.values()):
            raise ArgumentError(f"resources must have a number for each name, not {resources!r}")
        if importlib.util.find_spec("ray") is None:
            raise Error("Ray is not installed on this machine; pip install 'feedline[ray]'")
