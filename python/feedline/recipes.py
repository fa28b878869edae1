"""Ready lists of ops, for `Dataset.map`."""

import json as _json

from feedline import _checks, _native
from feedline import ops as _ops

__all__ = ["imagenet_eval", "imagenet_train", "unet3d_prepare", "unet3d_train"]


def imagenet_train(size: int = 224) -> list[_ops.Op]:
    """Decode, `RandomResizedCrop(size)`, a random flip, and ImageNet's normalisation."""
    return _recipe("imagenet_train", size)


def imagenet_eval(size: int = 224) -> list[_ops.Op]:
    """Decode, `Resize(size * 256 // 224)`, `CenterCrop(size)`, and ImageNet's normalisation."""
    return _recipe("imagenet_eval", size)


def unet3d_prepare(size: int = 128) -> list[_ops.Op]:
    """MLPerf's once-only steps for KiTS19: resample, clip, normalise, and pad to `size`³."""
    return _recipe("unet3d_prepare", size)


def unet3d_train(size: int = 128) -> list[_ops.Op]:
    """MLPerf's 3D-UNet steps: a `size`³ crop that favours foreground, flips, brightness, noise."""
    return _recipe("unet3d_train", size)


def _recipe(name: str, size: int) -> list[_ops.Op]:
    specs = _native.recipe(name, _checks.whole_number("size", size, bits=32))
    return [getattr(_ops, op)(**_json.loads(params)) for op, params in specs]
