"""torchvision's transforms as native ops, for as long as there are equivalents."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from feedline import ops
from feedline._errors import ArgumentError

_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"


class Obstacle(Exception):
    """Why something has no native equivalent."""


@dataclasses.dataclass
class Prefix:
    """The transforms that were lowered, and what they make of a PIL image."""

    geometry: list[ops.Op] = dataclasses.field(default_factory=list)
    form: Literal["pil", "uint8", "scaled", "normalized"] = "pil"
    normalize: ops.Op | None = None
    # Whether the tensor is a `tv_tensors.Image`.
    is_tagged: bool = False
    names: list[str] = dataclasses.field(default_factory=list)
    rest: list[Callable[[Any], Any]] = dataclasses.field(default_factory=list)
    obstacle: str | None = None


def name_of(transform: Any) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))


def lower(transform: Any) -> Prefix:
    prefix, steps = Prefix(), list(_flatten(transform))
    for at, step in enumerate(steps):
        try:
            _add(prefix, step)
        except (Obstacle, ArgumentError) as error:
            prefix.rest, prefix.obstacle = steps[at:], f"{name_of(step)}: {error}"
            break
        prefix.names.append(name_of(step))
    return prefix


def _stock_name(transform: Any) -> str | None:
    """Its class's name, if it is torchvision's or torch's own, with nothing put into its way."""
    kind = type(transform)
    is_stock = kind.__module__ == _V1 or kind.__module__.startswith(_V2)
    if not (is_stock or kind in (torch.nn.Sequential, torch.nn.Identity)):
        return None
    attributes = vars(transform)
    has_hooks = attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")
    is_patched = any(callable(getattr(kind, name, None)) for name in attributes)
    return None if has_hooks or is_patched else kind.__name__


def _flatten(transform: Any) -> Iterator[Any]:
    name = _stock_name(transform)
    if name in ("Compose", "Sequential"):
        for inner in transform.transforms if name == "Compose" else transform:
            yield from _flatten(inner)
    elif transform is not None and name != "Identity":
        yield transform


def _add(prefix: Prefix, step: Any) -> None:
    """Changes `prefix` only if it raises nothing."""
    name, is_v1 = _stock_name(step), type(step).__module__ == _V1
    if name is None and any(
        _V1 in kind.__module__ or _V2 in kind.__module__ for kind in type(step).__mro__
    ):
        raise Obstacle("it is a subclass of torchvision's transform, or has been changed")
    if is_v1 and prefix.is_tagged:
        raise Obstacle("it is a v1 transform after ToImage")
    if name == "ToTensor" and torch.get_default_dtype() != torch.float32:
        raise Obstacle("torch's default type is not float32")
    if name in _GEOMETRY:
        if prefix.form == "normalized":
            raise Obstacle("it comes after Normalize")
        prefix.geometry.append(_GEOMETRY[name](step, prefix.form))
    elif name in ("ToTensor", "PILToTensor") and prefix.form == "pil":
        prefix.form = "scaled" if name == "ToTensor" else "uint8"
    elif name == "ToImage":
        prefix.form, prefix.is_tagged = "uint8" if prefix.form == "pil" else prefix.form, True
    elif name == "ToPureTensor":
        prefix.is_tagged = False
    elif name in ("ToDtype", "ConvertImageDtype") and prefix.form != "pil":
        if step.dtype != (torch.uint8 if prefix.form == "uint8" else torch.float32):
            if not (step.dtype == torch.float32 and getattr(step, "scale", True)):
                raise Obstacle("only scaling to float32 is native")
            prefix.form = "scaled"
    elif name == "Normalize" and prefix.form == "scaled":
        prefix.normalize, prefix.form = ops.Normalize(step.mean, step.std), "normalized"
    else:
        raise Obstacle("it has no native equivalent")
    if prefix.form == "scaled":
        prefix.normalize = ops.Normalize(0, 1)


def _check_filter(step: Any, form: str) -> None:
    interpolation = getattr(step.interpolation, "value", step.interpolation)
    if interpolation not in ("bilinear", 2):
        raise Obstacle(f"only bilinear resizing is native, not {interpolation}")
    if form != "pil" and step.antialias is not True:
        raise Obstacle("the native resize always antialiases")


def _size(size: Any) -> Any:
    if size is None:
        raise Obstacle("it has no size")
    return size[0] if isinstance(size, list | tuple) and len(size) == 1 else size


def _resize(step: Any, form: str) -> ops.Op:
    _check_filter(step, form)
    return ops.Resize(_size(step.size), max_size=step.max_size)


def _random_resized_crop(step: Any, form: str) -> ops.Op:
    _check_filter(step, form)
    return ops.RandomResizedCrop(step.size, scale=step.scale, ratio=step.ratio)


def _random_crop(step: Any, form: str) -> ops.Op:
    padding: Any = step.padding or 0
    if padding and type(step).__module__ != _V1:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    if form == "scaled" and step.fill != 0:
        raise Obstacle("its fill is a float")
    options = {"pad_if_needed": step.pad_if_needed, "padding_mode": step.padding_mode}
    return ops.RandomCrop(step.size, padding=_size(padding), fill=step.fill, **options)


_GEOMETRY: dict[str | None, Callable[[Any, str], ops.Op]] = {
    "Resize": _resize,
    "RandomResizedCrop": _random_resized_crop,
    "RandomCrop": _random_crop,
    "CenterCrop": lambda step, _: ops.CenterCrop(step.size),
    "RandomHorizontalFlip": lambda step, _: ops.RandomHorizontalFlip(step.p),
    "RandomVerticalFlip": lambda step, _: ops.RandomVerticalFlip(step.p),
}
