"""The batch: a dict of fields that also knows which samples it contains."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


class Batch(dict[str, Any]):
    """The fields of one training step's samples. It is a dict, so `model(**batch)` works.

    A field is one array whose first dimension is the sample. It is a list instead if its values
    are not arrays of one type and shape.

    Attributes:
        indices: Each row's index in the dataset. For a padding or replacement row, this is the
            index of the sample that fills it.
        valid: False for each row that is padding or that replaces a bad sample.

    Example:
        >>> dataset = fl.from_arrays({"x": np.arange(3)})
        >>> batch = next(iter(fl.Loader(dataset, 4, last="pad")))
        >>> batch.valid.tolist()
        [True, True, True, False]
    """

    # A batch that a framework rebuilds from its fields has neither attribute.
    indices: Any = None
    valid: Any = None

    def copy(self) -> "Batch":
        """A shallow copy, with the same `indices` and `valid`."""
        duplicate = Batch(self)
        duplicate.indices = self.indices
        duplicate.valid = self.valid
        return duplicate


def _flatten(batch: Batch) -> tuple[list[Any], tuple[str, ...]]:
    return list(batch.values()), tuple(batch)


def _unflatten(values: Iterable[Any], names: Sequence[str]) -> Batch:
    return Batch(zip(names, values, strict=True))


def _register_with_torch(pytree: Any) -> None:
    pytree.register_pytree_node(
        Batch,
        _flatten,
        _unflatten,
        serialized_type_name="feedline.Batch",
        flatten_with_keys_fn=lambda batch: (
            [(pytree.MappingKey(name), value) for name, value in batch.items()],
            tuple(batch),
        ),
    )


def _register_with_jax(tree_util: Any) -> None:
    tree_util.register_pytree_node(Batch, _flatten, lambda names, values: _unflatten(values, names))


_unregistered = {"torch.utils._pytree": _register_with_torch, "jax.tree_util": _register_with_jax}


def register_pytree() -> None:
    """Registers Batch as a pytree with each framework that is already imported."""
    for module in list(_unregistered):
        if module in sys.modules and (register := _unregistered.pop(module, None)):
            register(sys.modules[module])
