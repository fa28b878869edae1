"""Standard preprocessing pipelines. Each is a list of ops for `Dataset.map`."""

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
    """Decode, `RandomResizedCrop(size)`, a random flip, and ImageNet's normalisation.

    Args:
        size: The side of the square output, in pixels.
        field: The image field or fields. By default it is detected.

    Example::

        train = fl.open("imagenet/train").map(fl.recipes.imagenet_train())
    """
    return _on(field, _recipe("imagenet_train", size))


def imagenet_eval(size: int = 224, *, field: _Fields = None) -> list[_ops.Op]:
    """Decode, `Resize(size * 256 // 224)`, `CenterCrop(size)`, and ImageNet's normalisation.

    Args:
        size: The side of the square output, in pixels.
        field: The image field or fields. By default it is detected.

    Example::

        val = fl.open("imagenet/val").map(fl.recipes.imagenet_eval())
    """
    return _on(field, _recipe("imagenet_eval", size))


def torchvision_v2(size: int = 176, num_classes: int | None = None) -> list[_ops.Op]:
    """torchvision's v2 recipe: `imagenet_train`, TrivialAugmentWide, erasing, and MixUp or CutMix.

    Args:
        size: The side of the square output, in pixels.
        num_classes: The length of the soft labels. Defaults to the dataset's number of classes.

    Example::

        train = fl.open("imagenet/train").map(fl.recipes.torchvision_v2())
    """
    return _recipe("torchvision_v2", size, num_classes)


def deit3(size: int = 224, num_classes: int | None = None) -> list[_ops.Op]:
    """DeiT III: a bicubic crop, a flip, 3-Augment, colour jitter, and MixUp or CutMix.

    Args:
        size: The side of the square output, in pixels.
        num_classes: The length of the soft labels. Defaults to the dataset's number of classes.

    Example, with DeiT's repeated augmentation::

        loader = fl.Loader(fl.open("imagenet/train").map(fl.recipes.deit3()), 256, repeats=3)
    """
    return _recipe("deit3", size, num_classes)


def detection_train(size: int = 800, *, field: _Fields = None) -> list[_ops.Op]:
    """torchvision's multi-scale detection: a resize, a flip and ImageNet's normalisation.

    Crowd annotations and empty boxes are removed.

    Args:
        size: The shorter side is resized to between 0.6 and 1 times this.
        field: The image field or fields. Boxes belong to the first.

    Example::

        train = fl.open("instances_train2017.json").map(fl.recipes.detection_train())
    """
    return _on(field, _recipe("detection_train", size))


def whisper(n_mels: int = 80) -> list[_ops.Op]:
    """Decodes to mono at 16 kHz, and computes Whisper's `input_features` for 30 seconds.

    Args:
        n_mels: The number of mel bands.

    Example::

        speech = fl.open("clips").map(fl.recipes.whisper(n_mels=128))
    """
    return _recipe("whisper", n_mels)


def unet3d_prepare(size: int = 128) -> list[_ops.Op]:
    """MLPerf's one-off preprocessing for KiTS19: resample, clip, normalise and pad.

    Args:
        size: The minimum side of the padded volume, in voxels.

    Example::

        prepared = fl.open("kits19").map(fl.recipes.unet3d_prepare()).cache(disk="50GB")
    """
    return _recipe("unet3d_prepare", size)


def unet3d_train(size: int = 128) -> list[_ops.Op]:
    """MLPerf's 3D-UNet augmentation: a crop that favours foreground, flips, brightness and noise.

    Args:
        size: The side of the cubic crop, in voxels.

    Example::

        train = prepared.map(fl.recipes.unet3d_train())
    """
    return _recipe("unet3d_train", size)


def _recipe(name: str, size: int, num_classes: int | None = None) -> list[_ops.Op]:
    if num_classes is not None:
        num_classes = _checks.whole_number("num_classes", num_classes, bits=32)
    specs = _native.recipe(name, _checks.whole_number("size", size, bits=32), num_classes)
    return [_build_op(op, _json.loads(params, object_hook=_op_or_dict)) for op, params in specs]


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
    return _build_op(**found) if found.keys() == {"op", "params"} else found


def _build_op(op: str, params: dict[str, _Any]) -> _ops.Op:
    built: _ops.Op = getattr(_ops, op)(**params)
    return built
