"""Two JAX processes with two devices each, which meet on loopback."""

import os
import sys

# Only JAX is to know the ranks.
process = int(os.environ.pop("RANK"))
del os.environ["WORLD_SIZE"]
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

import feedline as fl  # noqa: E402

table = np.arange(48 * 4, dtype=np.float32).reshape(48, 4)
data = fl.from_arrays({"n": np.arange(48), "x": table})
too_early = fl.Loader(data, 4)

# Nothing is computed across processes, so no port but the coordinator's is opened.
jax.config.update("jax_cpu_collectives_implementation", None)
address = f"127.0.0.1:{sys.argv[2]}"
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)

with pytest.raises(fl.ArgumentError, match=r"after jax\.distributed\.initialize"):
    iter(too_early)
for output in ("numpy", "jax"):
    seen = [n for batch in fl.Loader(data, 4, output=output) for n in batch["n"].tolist()]
    assert seen == list(range(process, 48, 2))
assert [
    n for batch in fl.Loader(fl.from_python({"n": n} for n in range(6)), 3) for n in batch["n"]
] == [process + 2 * n for n in range(3)]


def sharding(devices, *spec):
    return jax.NamedSharding(jax.sharding.Mesh(devices, ["data", "model"]), jax.P(*spec))


grid = np.array(jax.devices()).reshape(2, 2)
for device, options, rank, world_size in [
    (sharding(grid, ("data", "model")), {}, process, 2),
    (sharding(grid, "data", "model"), {}, process, 2),
    (sharding(grid[::-1], "data"), {}, 1 - process, 2),
    # The model is split between the processes, so both load the same rows.
    (sharding(grid.T, "data", "model"), {}, 0, 1),
    (sharding(grid), {}, 0, 1),
    (sharding(grid, "data"), {"world_size": 1}, 0, 1),
]:
    loader = fl.Loader(data, 4, output="jax", device=device, valid_field="valid", **options)
    assert (loader.rank, loader.world_size) == (rank, world_size)
    batches = list(loader)
    assert len(batches) == 12 // world_size
    for step, batch in enumerate(batches):
        # The global batch has the ranks' batches one after the other.
        numbers = np.arange(4 * world_size).reshape(4, world_size).T.ravel() + 4 * world_size * step
        assert batch["x"].sharding == device
        for name, whole in [("n", numbers), ("x", table[numbers]), ("valid", numbers >= 0)]:
            assert batch[name].shape == whole.shape
            for shard in batch[name].addressable_shards:
                assert np.array_equal(shard.data, whole[shard.index])

by_rows = {"output": "jax", "device": sharding(grid, "data")}
with pytest.raises(fl.ArgumentError, match="pass last='pad' or last='drop'"):
    fl.Loader(data, 5, **by_rows)
*_, last = fl.Loader(data, 5, last="pad", **by_rows)
assert (last["n"].shape, last.valid.sum()) == ((10,), 4)
with pytest.raises(fl.ArgumentError, match="requires batches of one shape"):
    fl.Loader(data, 4, collate="pad", **by_rows)
with pytest.raises(fl.ArgumentError, match="the job has 2 data-parallel ranks"):
    fl.Loader(data, 4, rank=0, world_size=4, **by_rows)
ragged = data.map(lambda sample: {"x": np.zeros(sample["n"] + 1, np.float32)})
with pytest.raises(fl.ArgumentError, match="the shapes of the field 'x' differ"):
    next(iter(fl.Loader(ragged, 4, workers=0, **by_rows)))
with pytest.raises(fl.ArgumentError, match="in_order=False makes batches depend on timing"):
    fl.Loader(data, 4, in_order=False, output="jax", device=sharding(grid.T, "data"))
