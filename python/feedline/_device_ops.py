"""Normalize and Resize in torch, for a batch of uint8 images that is on its device."""

import abc
from typing import Any, ClassVar

import numpy as np

from feedline._errors import ArgumentError


def _is_image(value: Any) -> bool:
    """Whether one sample's value is a uint8 image, with or without 1 to 4 channels, or a clip."""
    shape = list(getattr(value, "shape", ()))
    has_image_shape = len(shape) == 2 or (len(shape) in (3, 4) and 1 <= shape[-1] <= 4)
    return has_image_shape and str(value.dtype) == "torch.uint8"


class DeviceOp(abc.ABC):
    name: ClassVar[str]

    def __init__(self, params: dict[str, Any]) -> None:
        self._params = params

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

    def _find(self, fields: dict[str, Any]) -> str:
        """The field that the native op would take. After a callable, only a batch can tell."""
        images = [
            name
            for name, values in fields.items()
            if all(map(_is_image, values if isinstance(values, list) else values[:1]))
        ]
        wanted = self._params["field"]
        if wanted is None:
            images = [name for name in images if name not in ("mask", "masks")] or images
        if wanted is None and len(images) == 1 and ("image" in images or "image" not in fields):
            return images[0]
        if wanted not in images:
            raise ArgumentError(
                f"{self.name} needs one field of uint8 pixels, or field= naming one, but of the "
                f"fields {list(fields)}, those with pixels are {images}"
            )
        return str(wanted)

    @abc.abstractmethod
    def _run(self, images: Any) -> Any: ...


class DeviceNormalize(DeviceOp):
    """The same bits as the native op, since the multiply and the add are not fused in either."""

    name = "Normalize"
    _constants: tuple[Any, Any] | None = None

    def _run(self, images: Any) -> Any:
        import torch

        if self._constants is None:
            mean, std = (np.array(self._params[name], float, ndmin=1) for name in ("mean", "std"))
            scale, bias = (
                torch.tensor(numbers, dtype=torch.float32, device=images.device)
                for numbers in (1 / (255 * std), -mean / std)
            )
            self._constants = scale, bias
        scale, bias = self._constants
        images = images[..., None] if images.ndim == 3 else images
        if not {len(scale), len(bias)} <= {1, images.shape[3]}:
            raise ArgumentError(
                f"Normalize: the images have {images.shape[3]} channels; give one mean and std, "
                "or one for each channel"
            )
        if self._params["layout"] == "CHW":
            images, scale, bias = (
                images.permute(0, 3, 1, 2),
                scale.view(-1, 1, 1),
                bias.view(-1, 1, 1),
            )
        floats = images.to(torch.float32, memory_format=torch.contiguous_format)
        return floats.mul_(scale).add_(bias).to(getattr(torch, self._params["dtype"]))


class DeviceResize(DeviceOp):
    """It rounds once where the native op rounds twice, so pixels may differ by one or two."""

    name = "Resize"

    def _run(self, images: Any) -> Any:
        import torch

        planes = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        if (mode := self._params["interpolation"]) == "nearest":
            raise ArgumentError("device_resize needs a bilinear or a bicubic Resize")
        size = self._size(*planes.shape[2:])
        planes = torch.nn.functional.interpolate(planes.float(), size, mode=mode, antialias=True)
        planes = planes.round_().clamp_(0, 255).to(torch.uint8)
        return planes[:, 0] if images.ndim == 3 else planes.permute(0, 2, 3, 1).contiguous()

    def _size(self, height: int, width: int) -> list[int]:
        size: list[int] = np.ravel(self._params["size"]).tolist()
        if len(size) == 2:
            return size
        short, long = size[0], size[0] * max(height, width) // min(height, width)
        if long > (most := self._params["max_size"] or long):
            short, long = max(most * short // long, 1), most
        return [long, short] if width <= height else [short, long]
