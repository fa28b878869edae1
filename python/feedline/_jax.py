"""JAX's processes, devices and shardings. Importing this module does not import JAX."""

import collections
import sys
from typing import Any

import numpy as np

from feedline._batching import Pad
from feedline._device import PendingBatch, map_leaves
from feedline._errors import ArgumentError
from feedline._output import require_jax


def process(*, starts: bool) -> tuple[int, int]:
    """This process's index, and the number of processes.

    Asking JAX starts its backends, after which `jax.distributed.initialize` fails. So unless
    `starts` is true, a JAX that is not running yet counts as one process.
    """
    jax = require_jax() if starts else sys.modules.get("jax")
    bridge = sys.modules.get("jax._src.xla_bridge")
    if jax is None or bridge is None:
        return 0, 1
    if starts or bridge.backends_are_initialized() or jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return 0, 1


def multi_host(device: Any) -> Any:
    """`device`, if it is a sharding over several processes."""
    is_sharding = isinstance(device, require_jax().sharding.Sharding)
    return device if is_sharding and not device.is_fully_addressable else None


def rank_in(sharding: Any) -> tuple[int, int, list[int]]:
    """This process's data-parallel rank and world size, and the processes with the same rows."""
    import jax

    if not isinstance(sharding, jax.NamedSharding):
        raise ArgumentError(
            f"a sharding over several processes must be a NamedSharding, not {sharding!r}"
        )
    starts = collections.defaultdict(set)
    indices = _for_dimensions(sharding, 1).devices_indices_map((sharding.num_devices,))
    for device, (rows,) in indices.items():
        starts[device.process_index].add(rows.start or 0)
    if jax.process_index() not in starts:
        raise ArgumentError(f"process {jax.process_index()} has no device in the sharding")
    parts = sorted({tuple(sorted(each)) for each in starts.values()})
    is_even = len({len(part) for part in parts}) == 1
    if not is_even or sum(map(len, parts)) != len(set().union(*parts)):
        raise ArgumentError(
            "the sharding gives processes unequal or overlapping parts of the batch; order the "
            "mesh's devices by process"
        )
    own = starts[jax.process_index()]
    peers = [index for index, each in starts.items() if each == own]
    return parts.index(tuple(sorted(own))), len(parts), peers


def _for_dimensions(sharding: Any, count: int) -> Any:
    """Truncates the partition spec to `count` dimensions, since fields differ in their rank."""
    import jax

    if not isinstance(sharding, jax.NamedSharding) or len(sharding.spec) <= count:
        return sharding
    spec = jax.sharding.PartitionSpec(*tuple(sharding.spec)[:count])  # type: ignore[no-untyped-call]
    return jax.NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


class JaxTransfer:
    """Copies batches with `jax.device_put`, which is already asynchronous."""

    def __init__(self, device: Any) -> None:
        import jax

        if isinstance(device, str):
            platform, _, number = device.partition(":")
            try:
                device = jax.local_devices(backend=platform)[int(number or 0)]
            except (RuntimeError, IndexError, ValueError) as error:
                raise ArgumentError(f"device={device!r} cannot be used: {error}") from None
        if not isinstance(device, jax.Device | jax.sharding.Sharding):
            raise ArgumentError(f"device must be a JAX device, sharding or name, not {device!r}")
        self._device = device
        # For a sharding over several processes: the number of local batches in a global one.
        self._world_size: int | None = None

    def join_ranks(self, options: dict[str, Any], collate: Any, samples: int | None) -> None:
        """Checks that all processes' batches have one shape, since they form one global array."""
        if multi_host(self._device) is None:
            return
        self._world_size = world_size = options["world_size"]
        if world_size == 1:
            return
        pads_freely = collate == "pad" or (isinstance(collate, Pad) and not collate.multiple_of)
        if options["buckets"] is not None or pads_freely:
            raise ArgumentError(
                "a sharding over several processes requires batches of one shape, but Buckets and "
                "padding give each process its own; crop or pad the samples to a fixed size"
            )
        is_even = samples is not None and samples % (options["batch_size"] * world_size) == 0
        if options["last"] == "keep" and not is_even:
            raise ArgumentError(
                "a sharding over several processes requires full batches, but an epoch's last may "
                "be short; pass last='pad' or last='drop'"
            )

    def start(self, batch: Any) -> PendingBatch:
        if self._world_size is not None and isinstance(batch, dict):
            for name, value in batch.items():
                if isinstance(value, list) and any(map(_is_array, value)):
                    raise ArgumentError(
                        f"the shapes of the field {name!r} differ, so it cannot be sharded over "
                        "several processes; crop or pad the samples to a fixed size"
                    )
        moved = map_leaves(self.move, batch)
        return lambda: moved

    def move(self, array: Any) -> Any:
        import jax

        if not _is_array(array):
            return array
        target = _for_dimensions(self._device, array.ndim)
        if self._world_size is None:
            return jax.device_put(array, target)
        shape = array.shape and (len(array) * self._world_size, *array.shape[1:])
        return jax.make_array_from_process_local_data(target, np.asarray(array), shape)  # type: ignore[no-untyped-call]

    def describe(self) -> str:
        return f"batches go to {self._device}, one ahead"


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, sys.modules["jax"].Array)
