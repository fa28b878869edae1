"""Ready lists of ops, for `Dataset.map`."""

import json as _json

from feedline import _checks, _native
from feedline import ops as _ops

__all__ = ["imagenet_eval", "imagenet_train"]


def imagenet_train(size: int = 224) -> list[_ops.Op]:
    """Decode, `RandomResizedCrop(size)`, a random flip, and ImageNet's normalisation."""
    return _from_specs(_native.imagenet_train(_checks.whole_number("size", size, bits=32)))


def imagenet_eval(size: int = 224) -> list[_ops.Op]:
    """Decode, `Resize(size * 256 // 224)`, `CenterCrop(size)`, and ImageNet's normalisation."""
    return _from_specs(_native.imagenet_eval(_checks.whole_number("size", size, bits=32)))


def _from_specs(specs: list[tuple[str, str]]) -> list[_ops.Op]:
    return [getattr(_ops, name)(**_json.loads(params)) for name, params in specs]
