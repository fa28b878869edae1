"""Lowers a list of torchvision transforms to native ops, up to the first without an equivalent."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch

from feedline import ops
from feedline._errors import ArgumentError
from feedline._transform_names import V2, is_v1, standard_name
from feedline.torch._equivalents import EQUIVALENTS, NotNative


@dataclasses.dataclass
class Prefix:
    """The transforms that were lowered, and the form in which they leave a PIL image."""

    on_pixels: list[ops.Op] = dataclasses.field(default_factory=list)
    form: Literal["pil", "uint8", "scaled", "normalized"] = "pil"
    scaling: Literal["divide", "multiply"] = "divide"
    normalize: ops.Op | None = None
    after_normalize: list[ops.Op] = dataclasses.field(default_factory=list)
    # Whether the tensor is a `tv_tensors.Image`.
    is_tagged: bool = False
    names: list[str] = dataclasses.field(default_factory=list)
    rest: list[Callable[[Any], Any]] = dataclasses.field(default_factory=list)
    fallback_reason: str | None = None

    def all_ops(self) -> list[ops.Op]:
        return [*self.on_pixels, *filter(None, [self.normalize]), *self.after_normalize]


def name_of(transform: Any) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))


def lower(transform: Any) -> Prefix:
    prefix = Prefix()
    transforms = list(_flatten(transform))
    for at, current in enumerate(transforms):
        try:
            _add(prefix, current)
        except (NotNative, ArgumentError) as error:
            prefix.rest = transforms[at:]
            prefix.fallback_reason = f"{name_of(current)}: {error}"
            break
        prefix.names.append(name_of(current))
    return prefix


def _flatten(transform: Any) -> Iterator[Any]:
    name = standard_name(transform)
    if name in ("Compose", "Sequential"):
        for inner in transform.transforms if name == "Compose" else transform:
            yield from _flatten(inner)
    elif transform is not None and name != "Identity":
        yield transform


def equivalents(
    transform: Any, form: str, known: Mapping[str | None, Callable[[Any, str], ops.Op]]
) -> list[ops.Op]:
    """The ops for a transform that is `known`, or that only chooses among those."""

    def one(current: Any) -> ops.Op:
        name = standard_name(current)
        if name in known:
            return known[name](current, form)
        if name not in ("RandomApply", "RandomChoice"):
            raise NotNative(f"{name_of(current)} within it has no native equivalent")
        inner = [equivalents(each, form, known) for each in current.transforms]
        if ops.Grayscale() in (op for each in inner for op in each):
            raise NotNative("its results would differ in their channels")
        if name == "RandomApply":
            return ops.RandomApply([op for each in inner for op in each], current.p)
        branches = [each[0] if len(each) == 1 else ops.RandomApply(each, 1) for each in inner]
        return ops.RandomChoice(branches, current.p)

    return list(map(one, _flatten(transform)))


def _add(prefix: Prefix, transform: Any) -> None:
    """Changes `prefix` only if it raises nothing."""
    name = standard_name(transform)
    is_old = is_v1(type(transform))
    name = "ToTensor" if name == "MaybeToTensor" and prefix.form == "pil" else name
    if name is None and any(
        is_v1(kind) or V2 in kind.__module__ for kind in type(transform).__mro__
    ):
        raise NotNative("it is a subclass of torchvision's transform, or has been changed")
    if is_old and prefix.is_tagged:
        raise NotNative("it is a v1 transform after ToImage")
    if name == "ToTensor" and torch.get_default_dtype() != torch.float32:
        raise NotNative("torch's default type is not float32")
    if name in EQUIVALENTS or name in ("RandomApply", "RandomChoice"):
        if prefix.form != "normalized":
            prefix.on_pixels += equivalents(transform, prefix.form, EQUIVALENTS)
        elif name == "RandomErasing":
            prefix.after_normalize += equivalents(transform, prefix.form, EQUIVALENTS)
        else:
            raise NotNative("it comes after Normalize")
    elif name in ("ToTensor", "PILToTensor") and prefix.form == "pil":
        prefix.form = "scaled" if name == "ToTensor" else "uint8"
    elif name == "ToImage":
        prefix.form = "uint8" if prefix.form == "pil" else prefix.form
        prefix.is_tagged = True
    elif name == "ToPureTensor":
        prefix.is_tagged = False
    elif name in ("ToDtype", "ConvertImageDtype") and prefix.form != "pil":
        if transform.dtype != (torch.uint8 if prefix.form == "uint8" else torch.float32):
            if not (transform.dtype == torch.float32 and getattr(transform, "scale", True)):
                raise NotNative("only scaling to float32 is native")
            prefix.form = "scaled"
            prefix.scaling = "divide" if is_old else "multiply"
    elif name == "Normalize" and prefix.form == "scaled":
        prefix.normalize = ops.Normalize(transform.mean, transform.std, scaling=prefix.scaling)
        prefix.form = "normalized"
    else:
        raise NotNative("it has no native equivalent")
    if prefix.form == "scaled":
        prefix.normalize = ops.Normalize(0, 1, scaling=prefix.scaling)
