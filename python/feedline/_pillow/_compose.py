"""Runs torchvision's `Compose`, which timm and open_clip use too, with fewer steps on a PIL image.

Conversions to a tensor and normalisation become one pass. The commonest random transforms make the
same draws from torch's generator with less overhead. All others are called as they are.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from feedline import _native
from feedline._pillow import _patches
from feedline._pillow._core import RAW_MODES, DeferredCore
from feedline._transform_names import standard_name

# These transforms map each level of a channel to one value, which only `_PARAMETERS` decide.
_CONVERSIONS = frozenset({"ToTensor", "MaybeToTensor", "PILToTensor", "ToImage"})
_POINTWISE = _CONVERSIONS | {"ToPureTensor", "Normalize", "ToDtype", "ConvertImageDtype"}
_PARAMETERS = ("mean", "std", "dtype", "scale")
_MAX_TABLES = 64


class _Table(NamedTuple):
    """What some pointwise transforms make of each level of each channel."""

    # None if they stay the uint8 levels.
    values: Any
    kind: type
    # Later code may depend on the strides: `view` does, and so do the draws of `randn_like`.
    channels_last: bool


_tables: dict[Any, _Table | None] = {}


def install() -> bool:
    if not _patches.install():
        return False
    _patch(transforms.Compose, "__call__")
    if v2 := sys.modules.get("torchvision.transforms.v2"):
        _patch(v2.Compose, "forward")
    return True


def _patch(kind: type, name: str) -> None:
    plain = getattr(kind, name)

    @functools.wraps(plain)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(self.transforms) in (list, tuple):
            return _run(self.transforms, args[0]) if self.transforms else plain(self, *args)
        return plain(self, *args, **kwargs)

    setattr(kind, name, call)


def _run(steps: Sequence[Any], value: Any) -> Any:
    at = 0
    while at < len(steps):
        count = 0
        if isinstance(value, Image.Image) and value.mode in RAW_MODES and 0 not in value.size:
            value, count = _run_known(steps[at:], value)
        if not count:
            value = steps[at](value)
        at += count or 1
    return value


def _run_known(steps: Sequence[Any], image: Any) -> tuple[Any, int]:
    """Runs the leading transforms that need no PIL image between them, and counts them."""
    name = standard_name(steps[0])
    if (
        name not in _SHORTCUTS and name not in _CONVERSIONS
    ) or torch.get_default_dtype() is not torch.float32:
        return image, 0
    image.load()
    core = first = image._im
    count = 0
    while name in _SHORTCUTS and (edited := _SHORTCUTS[name](steps[count], core)) is not None:
        core = edited
        count += 1
        name = standard_name(steps[count]) if count < len(steps) else None
    if name in _CONVERSIONS and (fused := _convert(core, steps[count:])):
        return fused[0], count + fused[1]
    return image if core is first else image._new(core), count


def _convert(core: Any, steps: Sequence[Any]) -> tuple[Any, int] | None:
    """The tensor that the leading pointwise transforms make of an image, and their number."""
    key: list[Any] = [core.mode]
    for transform in steps:
        if standard_name(transform) not in _POINTWISE:
            break
        attributes = vars(transform)
        key.append(
            (
                type(transform),
                *[_frozen(attributes[name]) for name in _PARAMETERS if name in attributes],
            )
        )
    count = len(key) - 1
    try:
        table = _tables[tuple(key)]
    except KeyError:
        if len(_tables) >= _MAX_TABLES:  # The parameters keep changing.
            return None
        table = _tables[tuple(key)] = _tabulate(core.mode, steps[:count])
    except TypeError:  # A parameter is not a plain number.
        return None
    if table is None:
        return None
    native = DeferredCore.of(core).native
    channels = len(core.mode)
    pixels = (
        native.pixels(channels)
        if table.values is None
        else native.look_up(table.values, table.channels_last)
    )
    if pixels is None:
        return None
    _native.count_event("tensors_fused")
    tensor = torch.from_numpy(pixels)
    if table.channels_last:
        tensor = tensor.view(core.size[1], core.size[0], channels).permute(2, 0, 1)
    return tensor if table.kind is torch.Tensor else tensor.as_subclass(table.kind), count


def _frozen(parameter: Any) -> Any:
    """A hashable form of a number, or of one for each channel."""
    if isinstance(parameter, torch.Tensor | np.ndarray):
        parameter = parameter.tolist()
    return tuple(parameter) if type(parameter) is list else parameter


def _tabulate(mode: str, steps: Sequence[Any]) -> _Table | None:
    """Runs the user's own transforms on every level, so the table has their very rounding."""
    channels = len(mode)
    levels = np.arange(256, dtype=np.uint8)
    value: Any = Image.frombytes(mode, (256, 2), 2 * levels.repeat(channels).tobytes())
    try:
        for transform in steps:
            value = transform(value)
    except Exception:  # It is raised again for the image itself.
        return None
    if not value.is_cpu or value.requires_grad or value.shape != (channels, 2, 256):
        return None
    channels_last = value.stride() == (1, 256 * channels, channels)
    values = value.as_subclass(torch.Tensor)[:, 0]
    if value.dtype == torch.uint8 and channels_last and (values.numpy() == levels).all():
        return _Table(None, type(value), True)
    if value.dtype == torch.float32 and (channels_last or value.stride() == (512, 256, 1)):
        return _Table(values.numpy().copy(), type(value), channels_last)
    return None


@functools.lru_cache(64)
def _logarithms(ratio: tuple[float, ...]) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _random_resized_crop(transform: Any, core: Any) -> Any:
    method = transforms.functional.pil_modes_mapping.get(transform.interpolation)
    if (
        method is None
        or transform.antialias is False
        or list(map(type, transform.size)) != [int, int]
    ):
        return None
    size = transform.size[1], transform.size[0]
    core = core.crop(_random_box(transform, *core.size))
    if core.size != size:
        core = (core if 0 in core.size else DeferredCore.of(core)).resize(
            size, method, (0, 0, *core.size)
        )
    return core


def _random_box(transform: Any, width: int, height: int) -> tuple[int, int, int, int]:
    """torchvision's choice, from the same draws."""
    ratio = transform.ratio
    # Version 2 takes the logarithms once, when it is created.
    kept = vars(transform).get("_log_ratio")
    log_ratio = _logarithms(tuple(ratio)) if kept is None else kept.tolist()
    draw = torch.empty(1)
    for _ in range(10):
        area = height * width * draw.uniform_(transform.scale[0], transform.scale[1]).item()
        aspect = draw.uniform_(log_ratio[0], log_ratio[1]).exp_().item()
        across = round(math.sqrt(area * aspect))
        down = round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            offset = torch.empty(1, dtype=torch.int64)
            top = int(offset.random_(0, height - down + 1).item())
            left = int(offset.random_(0, width - across + 1).item())
            return left, top, left + across, top + down
    across = round(height * max(ratio)) if width / height > max(ratio) else width
    down = round(width / min(ratio)) if width / height < min(ratio) else height
    left = (width - across) // 2
    top = (height - down) // 2
    return left, top, left + across, top + down


def _random_horizontal_flip(transform: Any, core: Any) -> Any:
    is_flipped = torch.rand(1).item() < np.float32(transform.p)
    return core.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_flipped else core


# Each returns the edited C image, or None if the transform itself must run.
_SHORTCUTS: dict[str | None, Callable[[Any, Any], Any]] = {
    "RandomResizedCrop": _random_resized_crop,
    "RandomHorizontalFlip": _random_horizontal_flip,
}
