"""TensorFlow batches, and Keras's fit on a loader."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import feedline as fl
from feedline import ops
from feedline.tensorflow import as_dataset

images = np.random.default_rng(0).integers(0, 256, (45, 4, 4), np.uint8)
columns = {"image": images, "n": np.arange(45), "name": list(map(str, range(45)))}
data = fl.from_arrays(columns | {"label": (images.mean((1, 2)) > 127).astype(np.float32)})

for dtype in ("float32", "bfloat16"):
    normalized = data.map(ops.Normalize(0, 1, dtype=dtype))
    batches = list(fl.Loader(normalized, 7, shuffle=True, output="tensorflow"))
    for ours, plain in zip(batches, fl.Loader(normalized, 7, shuffle=True), strict=True):
        assert all(
            tf.is_tensor(each) for each in (ours["image"], ours["n"], ours.indices, ours.valid)
        )
        assert (ours["image"].dtype.name, ours["name"]) == (dtype, plain["name"])
        np.testing.assert_array_equal(
            tf.cast(ours["image"], "float32"), plain["image"].astype("f4")
        )
        assert tf.reduce_all((ours["n"] == ours.indices) & ours.valid)
aligned = next(iter(fl.Loader(data, 7)))["image"]
assert (
    np.from_dlpack(fl._output.named("tensorflow").wrap(aligned)).ctypes.data == aligned.ctypes.data
)

seen = []


class Model(keras.Sequential):
    def train_step(self, data):
        x, y, weights = data
        tf.numpy_function(lambda n: seen.extend(n.tolist()), [x["n"][weights > 0]], [])
        return super().train_step((x["image"], y, weights))


for output in ("numpy", "tensorflow"):
    seen.clear()
    loader = fl.Loader(
        data.map(ops.Normalize(0.5, 0.3)), 8, shuffle=True, last="pad", output=output
    )
    model = Model([keras.Input((1, 4, 4)), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=False)
    dataset = as_dataset(loader, ["image", "n"], "label", weigh_valid=True)
    losses = model.fit(dataset, epochs=4, verbose=0, shuffle=False).history["loss"]
    epochs = np.reshape(seen, (4, 45))
    assert (np.sort(epochs) == np.arange(45)).all()
    assert len(np.unique(epochs, axis=0)) == 4
    assert (loader.stats()["samples"], loader.epoch, len(dataset)) == (180, 4, 6)
    assert losses[-1] < losses[0]

evaluated = as_dataset(fl.Loader(data.map(ops.Normalize(0.5, 0.3)), 8), "image", "label")
assert model.predict(evaluated, verbose=0).shape == (45, 1)
assert next(iter(as_dataset(fl.Loader(data, 3))))["name"].numpy().tolist() == [b"0", b"1", b"2"]

batches = iter(as_dataset(loader := fl.Loader(data, 8, shuffle=True), "n"))
first = [*next(batches).numpy(), *next(batches).numpy()]
(resumed := fl.Loader(data, 8, shuffle=True)).load_state_dict(loader.state_dict())
assert sorted(first + [n for batch in as_dataset(resumed, "n") for n in batch.numpy()]) == list(
    range(45)
)

with pytest.raises(fl.ArgumentError, match="the field 'nope' is not among"):
    as_dataset(loader, "nope")
(resumed := fl.Loader(data, 8, shuffle=True)).load_state_dict(loader.state_dict())
rest = as_dataset(resumed, "n")
assert len(rest) == len(list(rest)) == 4
with pytest.raises(Exception, match="call as_dataset again"):
    list(rest)

os.environ["TF_CONFIG"] = '{"cluster": {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}}'
with pytest.raises(fl.ArgumentError, match="TF_CONFIG names 2 workers"):
    as_dataset(loader, "n")
assert len(as_dataset(fl.Loader(data, 8, rank=1, world_size=2), "n")) == 3
assert len(as_dataset(fl.Loader(data, 8, world_size=1), "n")) == 6
