"""Recognises unmodified transforms of torchvision, timm and open_clip, without importing them."""

import functools
from typing import Any

V1 = "torchvision.transforms.transforms"
V2 = "torchvision.transforms.v2"
_OTHERS = {
    ("torch.nn.modules.container", "Sequential"),
    ("torch.nn.modules.linear", "Identity"),
    ("timm.data.transforms", "MaybeToTensor"),
    ("open_clip.transform", "MaybeToTensor"),
}


def is_v1(kind: type) -> bool:
    return kind.__module__ in (V1, "torchvision.transforms.autoaugment")


@functools.lru_cache(256)
def _methods(kind: Any) -> frozenset[str] | None:
    """The names of the methods of a standard class, and None for any other class."""
    if not (
        is_v1(kind) or kind.__module__.startswith(V2) or (kind.__module__, kind.__name__) in _OTHERS
    ):
        return None
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def standard_name(transform: Any) -> str | None:
    """The class name of a standard transform that has no hooks or methods of its own."""
    kind: Any = type(transform)
    if (methods := _methods(kind)) is None:
        return None
    attributes = vars(transform)
    has_hooks = attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")
    return None if has_hooks or not methods.isdisjoint(attributes) else str(kind.__name__)
