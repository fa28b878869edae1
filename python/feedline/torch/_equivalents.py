"""The native op for each of torchvision's transforms that change pixels."""

import functools
from collections.abc import Callable
from typing import Any

from feedline import ops
from feedline._transform_names import V1

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}


class NotNative(Exception):
    """Raised when something has no native equivalent. The message says why."""


def _filter(transform: Any) -> Any:
    name = getattr(transform.interpolation, "value", transform.interpolation)
    name = _PILLOW_FILTERS.get(name, name)
    if name not in ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "box"):
        raise NotNative(f"{name} interpolation is not native")
    return name


def _resizing_filter(transform: Any, form: str) -> Any:
    name = _filter(transform)
    if form != "pil" and name in ("lanczos", "box"):
        raise NotNative(f"on tensors, {name} is not native")
    if form != "pil" and name == "nearest":
        raise NotNative("on tensors, only nearest-exact is native")
    if form != "pil" and name != "nearest-exact" and transform.antialias is not True:
        raise NotNative("the native resize always antialiases")
    return name


def _fill(transform: Any, form: str) -> Any:
    if form == "scaled" and transform.fill not in (0, None):
        raise NotNative("its fill is a float")
    return 0 if transform.fill is None else transform.fill


def _size(size: Any) -> Any:
    if size is None:
        raise NotNative("it has no size")
    return size[0] if isinstance(size, list | tuple) and len(size) == 1 else size


def _random_crop(transform: Any, form: str) -> ops.Op:
    padding: Any = transform.padding or 0
    if padding and type(transform).__module__ != V1:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    options = {"pad_if_needed": transform.pad_if_needed, "padding_mode": transform.padding_mode}
    return ops.RandomCrop(
        transform.size, padding=_size(padding), fill=_fill(transform, form), **options
    )


def _warping(transform: Any, form: str, *names: str) -> dict[str, Any]:
    arguments = {name: getattr(transform, name) for name in names}
    return arguments | {"interpolation": _filter(transform), "fill": _fill(transform, form)}


def _is_new(name: str, found: bytes, *, old: list[int], new: list[int]) -> bool:
    if list(found) not in (old, new):
        raise NotNative(f"this Pillow's {name} has arithmetic that is not native")
    return list(found) == new


@functools.cache
def _pillow_rounds_blends() -> bool:
    """Whether the installed Pillow rounds in `Image.blend`. A version number would miss forks."""
    from PIL import Image

    black = Image.new("L", (3, 1))
    levels = Image.frombytes("L", (3, 1), bytes([1, 2, 3]))
    # Pillow has one loop for factors up to 1, and another for larger ones.
    found = b"".join(Image.blend(black, levels, factor).tobytes() for factor in (0.25, 1.25))
    return _is_new("blend", found, old=[0, 0, 0, 1, 2, 3], new=[0, 1, 1, 1, 3, 4])


@functools.cache
def _pillow_stretches_in_integers() -> bool:
    """Whether the installed Pillow computes `ImageOps.autocontrast` in integers."""
    from PIL import Image, ImageOps

    found = ImageOps.autocontrast(Image.frombytes("L", (3, 1), bytes([0, 3, 25]))).tobytes()
    return _is_new("autocontrast", found, old=[0, 30, 254], new=[0, 30, 255])


def _blending(form: str) -> dict[str, Any]:
    return {"round_blends": form == "pil" and _pillow_rounds_blends()}


def _stretching(form: str) -> dict[str, Any]:
    return {"integer_autocontrast": form == "pil" and _pillow_stretches_in_integers()}


def _policy(transform: Any, form: str, *names: str) -> dict[str, Any]:
    return _warping(transform, form, *names) | _blending(form) | _stretching(form)


def _color_jitter(transform: Any, form: str) -> ops.Op:
    names = ("brightness", "contrast", "saturation", "hue")
    ranges: dict[str, Any] = {name: getattr(transform, name) or 0 for name in names}
    return ops.ColorJitter(**ranges, **_blending(form))


def _erasing(transform: Any, form: str) -> ops.Op:
    value: Any = "random" if transform.value is None else _size(transform.value)
    # Before Normalize, native pixels are uint8 whatever torchvision's are.
    if form != "normalized" and value != 0 and (form == "scaled" or value == "random"):
        raise NotNative("before Normalize, only its plain values are native")
    return ops.RandomErasing(transform.p, transform.scale, transform.ratio, value)


def _auto_augment(transform: Any, form: str) -> ops.Op:
    pairs = "policies" if hasattr(transform, "policies") else "_policies"
    if getattr(transform, pairs) != transform._get_policies(transform.policy):
        raise NotNative("it has policies of its own")
    return ops.AutoAugment(transform.policy.value, **_policy(transform, form))


# Each function takes the transform and the form of its input.
EQUIVALENTS: dict[str | None, Callable[[Any, str], ops.Op]] = {
    "Resize": lambda transform, form: ops.Resize(
        _size(transform.size), transform.max_size, _resizing_filter(transform, form)
    ),
    "RandomResizedCrop": lambda transform, form: ops.RandomResizedCrop(
        transform.size, transform.scale, transform.ratio, _resizing_filter(transform, form)
    ),
    "RandomShortestSize": lambda transform, form: ops.RandomShortestSize(
        transform.min_size, transform.max_size, _resizing_filter(transform, form)
    ),
    "ScaleJitter": lambda transform, form: ops.ScaleJitter(
        transform.target_size, transform.scale_range, _resizing_filter(transform, form)
    ),
    "RandomCrop": _random_crop,
    "CenterCrop": lambda transform, _: ops.CenterCrop(transform.size),
    "RandomHorizontalFlip": lambda transform, _: ops.RandomHorizontalFlip(transform.p),
    "RandomVerticalFlip": lambda transform, _: ops.RandomVerticalFlip(transform.p),
    "RandomRotation": lambda transform, form: ops.RandomRotation(
        **_warping(transform, form, "degrees", "expand", "center")
    ),
    "RandomAffine": lambda transform, form: ops.RandomAffine(
        **_warping(transform, form, "degrees", "translate", "scale", "shear", "center")
    ),
    "ColorJitter": _color_jitter,
    "Grayscale": lambda transform, _: ops.Grayscale(transform.num_output_channels),
    "RandomGrayscale": lambda transform, _: ops.RandomGrayscale(transform.p),
    "GaussianBlur": lambda transform, _: ops.GaussianBlur(transform.kernel_size, transform.sigma),
    "RandomPosterize": lambda transform, _: ops.RandomPosterize(transform.bits, transform.p),
    "RandomSolarize": lambda transform, form: ops.RandomSolarize(
        transform.threshold * (255 if form == "scaled" else 1), transform.p
    ),
    "RandomAutocontrast": lambda transform, form: ops.RandomAutocontrast(
        transform.p, **_stretching(form)
    ),
    "RandomEqualize": lambda transform, _: ops.RandomEqualize(transform.p),
    "RandomInvert": lambda transform, _: ops.RandomInvert(transform.p),
    "RandomAdjustSharpness": lambda transform, form: ops.RandomAdjustSharpness(
        transform.sharpness_factor, transform.p, **_blending(form)
    ),
    "RandAugment": lambda transform, form: ops.RandAugment(
        **_policy(transform, form, "num_ops", "magnitude", "num_magnitude_bins")
    ),
    "TrivialAugmentWide": lambda transform, form: ops.TrivialAugmentWide(
        **_policy(transform, form, "num_magnitude_bins")
    ),
    "AutoAugment": _auto_augment,
    "RandomErasing": _erasing,
}


def _mixup(kind: Callable[..., ops.Op]) -> Callable[[Any, str], ops.Op]:
    def equivalent(transform: Any, _: str) -> ops.Op:
        if transform._labels_getter.__name__ != "_find_labels_default_heuristic":
            raise NotNative("it has a labels_getter")
        if transform.num_classes is None:
            raise NotNative("it has no num_classes")
        return kind(transform.alpha, transform.num_classes)

    return equivalent


ON_BATCHES: dict[str | None, Callable[[Any, str], ops.Op]] = {
    "MixUp": _mixup(ops.MixUp),
    "CutMix": _mixup(ops.CutMix),
}
