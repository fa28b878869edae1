"""Normalize and Resize in torch, for image batches that are already on the device."""

import abc
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from feedline import _native
from feedline._errors import ArgumentError


def _white(dtype: Any) -> int:
    """The value of a white pixel."""
    import torch

    return 1 if dtype.is_floating_point or dtype == torch.bool else int(torch.iinfo(dtype).max)


def _is_image(value: Any) -> bool:
    """Whether one sample's value is a channels-last image or a video clip."""
    shape = list(getattr(value, "shape", ()))
    if len(shape) not in (2, 3, 4) or value.dtype.itemsize > 4:
        return False
    if len(shape) == 2:
        return True
    height, width, channels = shape[-3:]
    if channels > 4:
        return len(shape) == 3 and channels < min(height, width)
    return channels > 0 and (height > 4 or _is_uint8(value))


def _is_uint8(value: Any) -> bool:
    return str(value.dtype) == "torch.uint8"


class DeviceOp(abc.ABC):
    name: ClassVar[str]

    def __init__(self, params: dict[str, Any], masks: Collection[str] = ()) -> None:
        self._params = params
        self._masks = masks

    def apply(self, fields: dict[str, Any]) -> None:
        import torch

        name = self._find(fields)
        if not isinstance(fields[name], list):
            fields[name] = self._on_frames(fields[name])
            return
        images = [self._on_frames(image[None])[0] for image in fields[name]]
        is_even = all(image.shape == images[0].shape for image in images)
        fields[name] = torch.stack(images) if is_even else images

    def _on_frames(self, images: Any) -> Any:
        if images.ndim < 5:
            return self._run(images)
        return self._run(images.flatten(0, 1)).unflatten(0, images.shape[:2])

    def _is_mask(self, name: str) -> bool:
        return name in self._masks or _native.is_mask_name(name)

    def _find(self, fields: dict[str, Any]) -> str:
        """The field that the native op would choose. After a callable, only a batch shows that."""
        images = [
            name
            for name, values in fields.items()
            if all(map(_is_image, values if isinstance(values, list) else values[:1]))
        ]
        wanted = self._params["field"]
        if wanted is None:
            images = [name for name in images if not self._is_mask(name)] or images
            # Any table may have a float matrix, so that counts only if there is no other image.
            images = [n for n in images if n == "image" or _is_uint8(fields[n][0])] or images
        if wanted is None and len(images) == 1 and ("image" in images or "image" not in fields):
            return images[0]
        if wanted not in images:
            raise ArgumentError(
                f"{self.name} needs one field of pixels, or field= naming one, but of the "
                f"fields {list(fields)}, those with pixels are {images}"
            )
        return str(wanted)

    @abc.abstractmethod
    def _run(self, images: Any) -> Any: ...


class DeviceNormalize(DeviceOp):
    """Bit-exact with the native op, since neither fuses the multiply and the add."""

    name = "Normalize"

    def __init__(self, params: dict[str, Any], masks: Collection[str] = ()) -> None:
        super().__init__(params, masks)
        self._constants: dict[float, list[Any]] = {}

    def _run(self, images: Any) -> Any:
        import torch

        white = self._params["max_value"] or _white(images.dtype)
        scaling = self._params.get("scaling") if images.dtype == torch.uint8 else None
        if white not in self._constants:
            mean, std = (np.array(self._params[name], float, ndmin=1) for name in ("mean", "std"))
            step = 1 / white if scaling == "multiply" else white
            constants = (std, mean, [step]) if scaling else (1 / (white * std), -mean / std, [step])
            self._constants[white] = [
                torch.tensor(numbers, dtype=torch.float32, device=images.device)
                for numbers in constants
            ]
        scale, bias, step = self._constants[white]
        images = images[..., None] if images.ndim == 3 else images
        if not {len(scale), len(bias)} <= {1, images.shape[3]}:
            raise ArgumentError(
                f"Normalize: the images have {images.shape[3]} channels; give one mean and std, "
                "or one for each channel"
            )
        if self._params["layout"] == "CHW":
            images = images.permute(0, 3, 1, 2)
            scale = scale.view(-1, 1, 1)
            bias = bias.view(-1, 1, 1)
        floats = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if scaling:
            floats = floats.mul_(step) if scaling == "multiply" else floats.div_(step)
            return floats.sub_(bias).div_(scale)
        return floats.mul_(scale).add_(bias).to(getattr(torch, self._params["dtype"]))


class DeviceResize(DeviceOp):
    """It rounds once where the native op rounds twice, so pixels may differ by one or two."""

    name = "Resize"

    def _run(self, images: Any) -> Any:
        import torch

        planes = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        if (mode := self._params["interpolation"]) not in ("bilinear", "bicubic"):
            raise ArgumentError("device_resize needs a bilinear or a bicubic Resize")
        size = self._size(*planes.shape[2:])
        planes = torch.nn.functional.interpolate(planes.float(), size, mode=mode, antialias=True)
        if not images.dtype.is_floating_point:
            limits = torch.iinfo(images.dtype)
            planes = planes.round_().clamp_(limits.min, limits.max)
        planes = planes.to(images.dtype)
        return planes[:, 0] if images.ndim == 3 else planes.permute(0, 2, 3, 1).contiguous()

    def _size(self, height: int, width: int) -> list[int]:
        size: list[int] = np.ravel(self._params["size"]).tolist()
        if len(size) == 2:
            return size
        short = size[0]
        long = size[0] * max(height, width) // min(height, width)
        if long > (max_size := self._params["max_size"] or long):
            short = max(max_size * short // long, 1)
            long = max_size
        return [long, short] if width <= height else [short, long]
