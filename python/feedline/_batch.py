"""The batch: a dict that also knows which samples it holds."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


class Batch(dict[str, Any]):
    """The fields of one step's samples, so `model(**batch)` works.

    A field is one array whose first dimension is the sample, or a list if its values are not
    arrays of one type and shape.

    Attributes:
        indices: Each row's index in the dataset. For a stand-in, the index of what stands in.
        valid: False for each stand-in: padding, or the replacement of a bad sample.
    """

    # A batch that a framework rebuilds from its fields has neither.
    indices: Any = None
    valid: Any = None

    def copy(self) -> "Batch":
        """A shallow copy, with the same `indices` and `valid`."""
        duplicate = Batch(self)
        duplicate.indices, duplicate.valid = self.indices, self.valid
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
    """Makes Batch a pytree of each framework that the program has imported, and imports none."""
    for module in list(_unregistered):
        if module in sys.modules and (register := _unregistered.pop(module, None)):
            register(sys.modules[module])
