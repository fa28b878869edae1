"""The native op for each of torchvision's transforms that change pixels."""

from collections.abc import Callable
from typing import Any

from feedline import ops

V1, V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


class Obstacle(Exception):
    """Why something has no native equivalent."""


def _filter(step: Any) -> Any:
    name = getattr(step.interpolation, "value", step.interpolation)
    name = _PILLOW_FILTERS.get(name, name)
    if name not in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        raise Obstacle(f"{name} interpolation is not native")
    return name


def _resizing_filter(step: Any, form: str) -> Any:
    name = _filter(step)
    if form != "pil" and name == "nearest":
        raise Obstacle("on tensors, only nearest-exact is native")
    if form != "pil" and name != "nearest-exact" and step.antialias is not True:
        raise Obstacle("the native resize always antialiases")
    return name


def _fill(step: Any, form: str) -> Any:
    if form == "scaled" and step.fill not in (0, None):
        raise Obstacle("its fill is a float")
    return 0 if step.fill is None else step.fill


def _size(size: Any) -> Any:
    if size is None:
        raise Obstacle("it has no size")
    return size[0] if isinstance(size, list | tuple) and len(size) == 1 else size


def _random_crop(step: Any, form: str) -> ops.Op:
    padding: Any = step.padding or 0
    if padding and type(step).__module__ != V1:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    options = {"pad_if_needed": step.pad_if_needed, "padding_mode": step.padding_mode}
    return ops.RandomCrop(step.size, padding=_size(padding), fill=_fill(step, form), **options)


def _warping(step: Any, form: str, *names: str) -> dict[str, Any]:
    own = {name: getattr(step, name) for name in names}
    return own | {"interpolation": _filter(step), "fill": _fill(step, form)}


def _color_jitter(step: Any, _: str) -> ops.Op:
    names = ("brightness", "contrast", "saturation", "hue")
    ranges: dict[str, Any] = {name: getattr(step, name) or 0 for name in names}
    return ops.ColorJitter(**ranges)


def _erasing(step: Any, form: str) -> ops.Op:
    value: Any = "random" if step.value is None else _size(step.value)
    # Before Normalize, native pixels are uint8 whatever torchvision's are.
    if form != "normalized" and value != 0 and (form == "scaled" or value == "random"):
        raise Obstacle("before Normalize, only its plain values are native")
    return ops.RandomErasing(step.p, step.scale, step.ratio, value)


def _auto_augment(step: Any, form: str) -> ops.Op:
    pairs = "policies" if hasattr(step, "policies") else "_policies"
    if getattr(step, pairs) != step._get_policies(step.policy):
        raise Obstacle("it has policies of its own")
    return ops.AutoAugment(step.policy.value, **_warping(step, form))


# Each takes the transform, and the form of its input.
EQUIVALENTS: dict[str | None, Callable[[Any, str], ops.Op]] = {
    "Resize": lambda step, form: ops.Resize(
        _size(step.size), step.max_size, _resizing_filter(step, form)
    ),
    "RandomResizedCrop": lambda step, form: ops.RandomResizedCrop(
        step.size, step.scale, step.ratio, _resizing_filter(step, form)
    ),
    "RandomShortestSize": lambda step, form: ops.RandomShortestSize(
        step.min_size, step.max_size, _resizing_filter(step, form)
    ),
    "ScaleJitter": lambda step, form: ops.ScaleJitter(
        step.target_size, step.scale_range, _resizing_filter(step, form)
    ),
    "RandomCrop": _random_crop,
    "CenterCrop": lambda step, _: ops.CenterCrop(step.size),
    "RandomHorizontalFlip": lambda step, _: ops.RandomHorizontalFlip(step.p),
    "RandomVerticalFlip": lambda step, _: ops.RandomVerticalFlip(step.p),
    "RandomRotation": lambda step, form: ops.RandomRotation(
        **_warping(step, form, "degrees", "expand", "center")
    ),
    "RandomAffine": lambda step, form: ops.RandomAffine(
        **_warping(step, form, "degrees", "translate", "scale", "shear", "center")
    ),
    "ColorJitter": _color_jitter,
    "Grayscale": lambda step, _: ops.Grayscale(step.num_output_channels),
    "RandomGrayscale": lambda step, _: ops.RandomGrayscale(step.p),
    "GaussianBlur": lambda step, _: ops.GaussianBlur(step.kernel_size, step.sigma),
    "RandomPosterize": lambda step, _: ops.RandomPosterize(step.bits, step.p),
    "RandomSolarize": lambda step, form: ops.RandomSolarize(
        step.threshold * (255 if form == "scaled" else 1), step.p
    ),
    "RandomAutocontrast": lambda step, _: ops.RandomAutocontrast(step.p),
    "RandomEqualize": lambda step, _: ops.RandomEqualize(step.p),
    "RandomInvert": lambda step, _: ops.RandomInvert(step.p),
    "RandomAdjustSharpness": lambda step, _: ops.RandomAdjustSharpness(
        step.sharpness_factor, step.p
    ),
    "RandAugment": lambda step, form: ops.RandAugment(
        **_warping(step, form, "num_ops", "magnitude", "num_magnitude_bins")
    ),
    "TrivialAugmentWide": lambda step, form: ops.TrivialAugmentWide(
        **_warping(step, form, "num_magnitude_bins")
    ),
    "AutoAugment": _auto_augment,
    "RandomErasing": _erasing,
}


def _mixing(kind: Callable[..., ops.Op]) -> Callable[[Any, str], ops.Op]:
    def equivalent(step: Any, _: str) -> ops.Op:
        if step._labels_getter.__name__ != "_find_labels_default_heuristic":
            raise Obstacle("it has a labels_getter")
        if step.num_classes is None:
            raise Obstacle("it has no num_classes")
        return kind(step.alpha, step.num_classes)

    return equivalent


ON_BATCHES: dict[str | None, Callable[[Any, str], ops.Op]] = {
    "MixUp": _mixing(ops.MixUp),
    "CutMix": _mixing(ops.CutMix),
}
