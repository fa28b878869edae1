"""A jitted training loop on JAX batches, over two devices."""

import os
from unittest import mock

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import feedline as fl
from feedline import ops

images = np.random.default_rng(0).integers(0, 256, (48, 4, 4), np.uint8)
data = fl.from_arrays({"image": images, "n": np.arange(48), "y": images.mean((1, 2)) / 255})

for dtype in ("float32", "bfloat16"):
    normalized = data.map(ops.Normalize(0, 1, dtype=dtype))
    batches = list(fl.Loader(normalized, 7, shuffle=True, output="jax"))
    for ours, plain in zip(batches, fl.Loader(normalized, 7, shuffle=True), strict=True):
        assert all(
            isinstance(each, jax.Array) for each in (*ours.values(), ours.indices, ours.valid)
        )
        assert ours["image"].dtype == dtype
        assert (np.asarray(ours["image"]) == plain["image"]).all()
        assert ours["n"].tolist() == ours.indices.tolist() == plain["n"].tolist()
output = fl._output.named("jax")
aligned = next(iter(fl.Loader(data, 8)))["image"]
assert output.wrap(aligned).unsafe_buffer_pointer() == aligned.ctypes.data
assert output.wrap_bfloat16(aligned.view("i2")).unsafe_buffer_pointer() == aligned.ctypes.data
# A batch goes to the default device, and jit may move it on to the weights'.
with jax.default_device(jax.devices()[1]):
    assert next(iter(fl.Loader(data, 8, output="jax")))["y"].devices() == {jax.devices()[1]}
batch = next(iter(fl.Loader(data, 8, output="jax")))
elsewhere = jax.device_put(1.0, jax.devices()[1])
assert jax.jit(jnp.add)(elsewhere, batch["y"]).devices() == {jax.devices()[1]}

# As under JAX_PLATFORMS=cuda, where asking for the CPU is an error.
with (
    mock.patch("jax.local_devices", side_effect=RuntimeError("Unknown backend cpu")),
    mock.patch("jax.dlpack.from_dlpack", side_effect=RuntimeError("Unknown backend cpu")),
):
    for device in (None, jax.devices()[1]):
        batches = fl.Loader(normalized, 48, output="jax", device=device)
        assert next(iter(batches))["n"].tolist() == list(range(48))

with pytest.raises(fl.ArgumentError, match="do not fit int32; set jax_enable_x64"):
    next(iter(fl.Loader(fl.from_arrays({"id": np.array([2**40])}), 1, output="jax")))


@jax.jit
def step(weights, batch):
    def loss(weights):
        return jnp.mean((batch["image"].reshape(-1, 16) @ weights - batch["y"]) ** 2)

    value, gradient = jax.value_and_grad(loss)(weights)
    return weights - 0.1 * gradient, value


mesh = jax.sharding.Mesh(jax.devices(), ["data"])
for device, count in [(None, 1), ("cpu:1", 1), (jax.NamedSharding(mesh, jax.P("data")), 2)]:
    loader = fl.Loader(data.map(ops.Normalize(0, 1)), 8, shuffle=True, output="jax", device=device)
    weights = np.zeros(16, np.float32)
    losses = []
    for _ in range(3):
        seen = []
        for batch in loader:
            weights, loss = step(weights, batch)
            seen = seen + batch["n"].tolist()
            losses = [*losses, loss]
        assert sorted(seen) == list(range(48))
    assert losses[-1] < losses[0] / 10
    assert len(batch["image"].devices()) == count
    assert (jax.devices()[1] in batch["image"].devices()) == (device is not None)
    assert loader.stats()["samples"] == 144
