"""A loader as a `tf.data.Dataset`, which Keras's `fit` accepts."""

import json
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._errors import ArgumentError
from feedline._loader import Loader
from feedline._stream import Stream

__all__ = ["as_dataset"]

Fields = str | Sequence[str]


def as_dataset(
    loader: Loader, x: Fields | None = None, y: Fields | None = None, *, weigh_valid: bool = False
) -> Any:
    """Wraps a loader as a `tf.data.Dataset`. Each iteration of it is the loader's next pass.

    After a state was loaded, it yields the rest of that epoch. Later epochs require a new call.

    Args:
        loader: A loader whose output is `"numpy"` or `"tensorflow"`.
        x: The model's input: a field, or a list of fields for a dict. Defaults to all but `y`.
        y: The targets, likewise. With them, an element is `(x, y)`.
        weigh_valid: Adds sample weights: 0 for padding and replacement rows, and 1 otherwise.

    Example::

        model.fit(feedline.tensorflow.as_dataset(loader, x="image", y="label"), epochs=10)
    """
    if not isinstance(loader, Loader):
        raise ArgumentError(f"as_dataset needs a feedline.Loader, not {type(loader).__name__}")
    if weigh_valid and y is None:
        raise ArgumentError("weigh_valid needs y, since Keras reads the second part as the targets")
    if loader.world_size == 1 and not loader._ranks.is_given and (workers := _workers()) > 1:
        raise ArgumentError(
            f"TF_CONFIG names {workers} workers, but the loader does not know its rank, so each "
            f"would read the same data; pass it rank= and world_size={workers}, or world_size=1 "
            "to read everything on each"
        )
    specs = _specs(loader)
    targets = [y] if isinstance(y, str) else list(y or ())
    inputs = [name for name in specs if name not in targets] if x is None else x
    for name in [*([inputs] if isinstance(inputs, str) else inputs), *targets]:
        if specs.get(name) is None:
            problem = (
                "is not an array or a string" if name in specs else f"is not among {list(specs)}"
            )
            raise ArgumentError(f"the field {name!r} {problem}")

    def element(fields: dict[str, Any], weights: Any) -> Any:
        parts = [
            fields[names] if isinstance(names, str) else {name: fields[name] for name in names}
            for names in ([inputs] if y is None else [inputs, y])
        ]
        return parts[0] if y is None else (*parts, weights)[: 2 + weigh_valid]

    # Keras assumes that every epoch is as long as the first.
    steps = None if isinstance(loader.dataset, Stream) else operator.length_hint(iter(loader))

    def epoch() -> Iterator[Any]:
        batches = iter(loader)
        if steps is not None and (now := operator.length_hint(batches)) != steps:
            raise ArgumentError(
                f"this dataset has {steps} batches, but the loader's pass has {now}; "
                "call as_dataset again after loading a state, and after the resumed epoch"
            )
        for batch in batches:
            yield element(batch, np.asarray(batch.valid, np.float32))

    signature = element(specs, tf.TensorSpec([None], tf.float32))
    dataset = tf.data.Dataset.from_generator(epoch, output_signature=signature)
    options = tf.data.Options()
    # The loader prefetches and shards. A second prefetch would run ahead of its saved position.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    if steps is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return dataset.with_options(options)


def _workers() -> int:
    """The number of processes that train together under tf.distribute."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    return sum(len(cluster.get(job, ())) for job in ("chief", "worker"))


def _specs(loader: Loader) -> dict[str, Any]:
    """Each field's TensorSpec in a batch, or None if TensorFlow cannot represent it."""
    specs: dict[str, Any] = {}
    for name, field in loader.dataset.schema.items():
        if field.dtype is not None and field.shape is not None:
            specs[name] = tf.TensorSpec([None, *field.shape], tf.as_dtype(field.dtype))
        else:
            is_string = field.kind in ("text", "bytes", "encoded_image")
            specs[name] = tf.TensorSpec([None], tf.string) if is_string else None
    return specs
