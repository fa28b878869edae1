"""Ready lists of ops, for `Dataset.map`."""

import dataclasses as _dataclasses
import json as _json
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from feedline import _checks, _native
from feedline import ops as _ops

__all__ = [
    "deit3",
    "detection_train",
    "imagenet_eval",
    "imagenet_train",
    "torchvision_v2",
    "unet3d_prepare",
    "unet3d_train",
    "whisper",
]

_Fields = str | _Sequence[str] | None


def imagenet_train(size: int = 224, *, field: _Fields = None) -> list[_ops.Op]:
    """Decode, `RandomResizedCrop(size)`, a random flip, and ImageNet's normalisation."""
    return _on(field, _recipe("imagenet_train", size))


def imagenet_eval(size: int = 224, *, field: _Fields = None) -> list[_ops.Op]:
    """Decode, `Resize(size * 256 // 224)`, `CenterCrop(size)`, and ImageNet's normalisation."""
    return _on(field, _recipe("imagenet_eval", size))


def torchvision_v2(size: int = 176, num_classes: int | None = None) -> list[_ops.Op]:
    """torchvision's v2 reference: `imagenet_train` with TrivialAugmentWide, erasing, and MixUp or
    CutMix. By default there are as many classes as the dataset names."""
    return _recipe("torchvision_v2", size, num_classes)


def deit3(size: int = 224, num_classes: int | None = None) -> list[_ops.Op]:
    """DeiT III: a bicubic crop, a flip, 3-Augment, colour jitter, and MixUp or CutMix. Its
    repeated augmentation is `Loader(repeats=3)`."""
    return _recipe("deit3", size, num_classes)


def detection_train(size: int = 800, *, field: _Fields = None) -> list[_ops.Op]:
    """torchvision's multi-scale detection: a shorter side from 0.6 to 1 times `size`, a flip,
    ImageNet's normalisation, and no crowds or empty boxes."""
    return _on(field, _recipe("detection_train", size))


def whisper(n_mels: int = 80) -> list[_ops.Op]:
    """Decode to mono at 16 kHz, and Whisper's features for 30 seconds, as `input_features`."""
    return _recipe("whisper", n_mels)


def unet3d_prepare(size: int = 128) -> list[_ops.Op]:
    """MLPerf's once-only steps for KiTS19: resample, clip, normalise, and pad to `size`³."""
    return _recipe("unet3d_prepare", size)


def unet3d_train(size: int = 128) -> list[_ops.Op]:
    """MLPerf's 3D-UNet steps: a `size`³ crop that favours foreground, flips, brightness, noise."""
    return _recipe("unet3d_train", size)


def _recipe(name: str, size: int, num_classes: int | None = None) -> list[_ops.Op]:
    if num_classes is not None:
        num_classes = _checks.whole_number("num_classes", num_classes, bits=32)
    specs = _native.recipe(name, _checks.whole_number("size", size, bits=32), num_classes)
    return [_made(op, _json.loads(params, object_hook=_op_or_dict)) for op, params in specs]


def _on(field: _Fields, recipe: list[_Any]) -> list[_ops.Op]:
    """`recipe` with `field` given to every op. Boxes belong to the first listed image."""
    first = field if field is None or isinstance(field, str) else next(iter(field), None)
    return [
        _dataclasses.replace(
            op, field=first if isinstance(op, _ops.SanitizeBoundingBoxes) else field
        )
        for op in recipe
    ]


def _op_or_dict(found: dict[str, _Any]) -> _Any:
    return _made(**found) if found.keys() == {"op", "params"} else found


def _made(op: str, params: dict[str, _Any]) -> _ops.Op:
    made: _ops.Op = getattr(_ops, op)(**params)
    return made
