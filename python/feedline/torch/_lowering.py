"""Lowers torchvision's datasets to native ops, entirely or up to the first unknown transform."""

import dataclasses
import operator
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from feedline import _native, ops
from feedline._caching import CacheHandle
from feedline._callables import pure
from feedline._dataset import Dataset, cached_in
from feedline._errors import Error, SampleError, log
from feedline._items import ENDLESS, by_index
from feedline._sources import from_arrays
from feedline.torch import _transforms
from feedline.torch._equivalents import NotNative
from feedline.torch._transforms import Prefix

# The classes whose `__getitem__` is known, and whether their images are files.
_KNOWN = {
    ("torchvision.datasets.folder", "DatasetFolder.__getitem__"): True,
    ("torchvision.datasets.mnist", "MNIST.__getitem__"): False,
    ("torchvision.datasets.cifar", "CIFAR10.__getitem__"): False,
}
# Besides the base class's own methods, these attributes determine what a sample is.
_DECISIVE = {"__getitems__", "__getattr__", "transform", "target_transform", "loader"}
_DECISIVE |= {"samples", "data", "targets"}
_HARMLESS = {"__init__", "__repr__", "extra_repr", "__dict__", "__weakref__"}


@dataclasses.dataclass
class Lowering:
    """How much of a torch dataset can run natively."""

    dataset: Any
    # The dataset inside any Subsets, whose indices come outermost first.
    base: Any
    subsets: list[Any]
    has_files: bool = False
    prefix: Prefix = dataclasses.field(default_factory=Prefix)
    ops: list[Any] = dataclasses.field(default_factory=list)
    # The native ops for the loader's `collate_fn`. They are used only if all else is native.
    batch_ops: list[Any] = dataclasses.field(default_factory=list)
    # Why not all of it is native.
    fallback_reason: str | None = None

    def base_indices(self, keys: list[Any]) -> list[int] | None:
        """Maps keys through the Subsets. Returns None if any key is not a valid plain index."""
        if not self.subsets and are_indices(keys) and max(keys) < len(self.base):
            return keys
        try:
            for indices in self.subsets:
                keys = [indices[key] for key in keys]
            rows = range(len(self.base))
            # A tensor of one element has an index too, but as a key it keeps its axis.
            if any(getattr(key, "ndim", 0) for key in keys):
                return None
            return [rows[operator.index(key)] for key in keys]
        except (TypeError, LookupError):
            return None

    def whole(self) -> Dataset:
        """The fully native dataset. Raises NotNative if the labels or the images are unusual."""
        try:
            if self.has_files:
                source = Dataset(_native.Dataset.from_image_files(self.base.samples), Dataset)
                labels: Any = [label for _, label in self.base.samples]
            else:
                labels = self.base.targets
                source = from_arrays({"image": self.base.data, "label": labels})
            is_tensor = isinstance(labels, torch.Tensor)
            if labels.dtype != torch.int64 if is_tensor else set(map(type, labels)) != {int}:
                raise TypeError
            return source.map(self.ops, self.batch_ops)
        except Error as error:
            raise NotNative(str(error)) from None
        except (TypeError, ValueError, OverflowError):
            raise NotNative("its labels are not plain integers") from None

    def describe(self) -> list[str]:
        lines = []
        if self.ops:
            names = ["decoding"] * self.has_files + self.prefix.names
            names += ["collate_fn"] * (bool(self.batch_ops) and self.fallback_reason is None)
            lines.append(f"native: {' > '.join(names)}")
        if self.ops and self.prefix.rest:
            lines.append(f"Python: {' > '.join(map(_transforms.name_of, self.prefix.rest))}")
        elif not self.ops:
            lines.append(f"Python: {type(self.base).__name__}.__getitem__")
        return lines + [f"not native: {self.fallback_reason}"] * (self.fallback_reason is not None)


def are_indices(keys: list[Any]) -> bool:
    return set(map(type, keys)) == {int} and min(keys) >= 0


def lower(dataset: Any) -> Lowering:
    lowering = Lowering(dataset, dataset, [])
    while type(lowering.base) is Subset:
        lowering.subsets.append(lowering.base.indices)
        lowering.base = lowering.base.dataset
    try:
        lowering.has_files = _check_dataset(lowering.base)
    except NotNative as error:
        lowering.fallback_reason = str(error)
        return lowering
    prefix = lowering.prefix = _transforms.lower(lowering.base.transform)
    prefix_ops = prefix.all_ops()
    lowering.fallback_reason = prefix.fallback_reason
    if prefix.fallback_reason is None and prefix.form == "pil":
        lowering.fallback_reason = "the transform gives a PIL image"
    # Pillow decodes as fast, if nothing else can be fused with that.
    if prefix_ops or prefix.form != "pil":
        lowering.ops = [_pillow_decoder(), *prefix_ops] if lowering.has_files else prefix_ops
    if lowering.fallback_reason is None and lowering.base.target_transform is not None:
        lowering.fallback_reason = "it has a target_transform"
    return lowering


def _pillow_decoder() -> ops.DecodeImage:
    """A decoder that matches Pillow's `convert("RGB")` exactly, or leaves the file to Pillow."""
    mode: Any = "_PILLOW"
    # Above its limit, Pillow warns or raises.
    limit = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS
    return ops.DecodeImage(mode, max_pixels=max(int(min(limit or sys.maxsize, sys.maxsize)), 1))


def _check_dataset(dataset: Any) -> bool:
    """Raises NotNative for an unknown dataset. Returns whether its images are files."""
    kind = type(dataset)
    standard = next(
        (each for each in kind.__mro__ if each.__module__.startswith("torchvision.")), None
    )
    method = getattr(standard, "__getitem__", None)
    known = _KNOWN.get((getattr(method, "__module__", ""), getattr(method, "__qualname__", "")))
    if standard is None or known is None or hasattr(method, "__wrapped__"):
        raise NotNative(f"{kind.__name__} is not torchvision's ImageFolder, MNIST or CIFAR")
    for added in (each for each in kind.__mro__ if each not in standard.__mro__):
        for name, value in vars(added).items():
            is_code = callable(value) or hasattr(value, "__get__")
            if is_code and name not in _HARMLESS and (name in _DECISIVE or hasattr(standard, name)):
                raise NotNative(f"{added.__name__} overrides {name}")
    if getattr(dataset, "__getitems__", None):
        raise NotNative("it has __getitems__")
    if known:
        backend = sys.modules["torchvision"].get_image_backend()
        folder = sys.modules["torchvision.datasets.folder"]
        if dataset.loader not in (folder.default_loader, folder.pil_loader) or backend != "PIL":
            raise NotNative("it has a loader of its own")
    else:
        axes = getattr(dataset.data, "shape", ())[1:]
        dtype = str(getattr(dataset.data, "dtype", ""))
        if not dtype.endswith("uint8") or not (len(axes) == 2 or tuple(axes[2:]) == (3,)):
            raise NotNative("its data is not an array of uint8 images")
    return known


def channels_first(pixels: torch.Tensor, is_grey: bool) -> torch.Tensor:
    """Converts a uint8 image, or a batch of them, to torchvision's layout."""
    return pixels.unsqueeze(-3) if is_grey else pixels.movedim(-1, -3)


class Getter:
    """Loads one sample at a time: the native prefix, and then the remaining Python transforms."""

    def __init__(self, lowering: Lowering, cache: CacheHandle | None) -> None:
        self._lowering = lowering
        self._base = lowering.base
        self._transform = lowering.base.transform
        # Reading is declared pure, so the ops get the same seeds as in a fully native dataset.
        reading = pure(_Reading(lowering.base, lowering.has_files))
        self._dataset = by_index(ENDLESS, type(self._base).__name__, None).map(
            reading, lowering.ops
        )
        if cache is not None and lowering.has_files:
            # A cache must see the files, to know their versions.
            files = _native.Dataset.from_image_files([(path, 0) for path, _ in self._base.samples])
            self._dataset = cached_in(Dataset(files, Dataset).map(lowering.ops), cache)

    def __call__(self, key: Any, seed: int) -> Any:
        base = self._base
        prefix = self._lowering.prefix
        indices = self._lowering.base_indices([key])
        if indices is None or base.transform is not self._transform:
            return self._lowering.dataset[key]
        index = indices[0]
        problem = None
        try:
            pixels = self._dataset._native.with_seed(index, seed)["image"]
        except SampleError as error:
            problem = str(error)
        if problem is not None:
            # Pillow may read what the native decoder refuses, and otherwise raises its own error.
            sample = base[index]
            log.warning("%s. torchvision has loaded it instead", problem)
            return sample
        image = self._convert(pixels)
        for transform in prefix.rest:
            image = transform(image)
        target = base.samples[index][1] if self._lowering.has_files else base.targets[index]
        if type(base).__getitem__.__qualname__.startswith("MNIST"):
            target = int(target)
        return image, target if base.target_transform is None else base.target_transform(target)

    def _convert(self, pixels: Any) -> Any:
        prefix = self._lowering.prefix
        if prefix.form == "pil":
            return sys.modules["PIL.Image"].fromarray(pixels)
        image = torch.from_numpy(pixels)
        if prefix.form == "uint8":
            image = channels_first(image, image.ndim == 2)
        if prefix.is_tagged:
            return image.as_subclass(sys.modules["torchvision.tv_tensors"].Image)
        return image


@dataclasses.dataclass
class _Reading:
    base: Any
    has_files: bool
    __name__ = "read"

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        if not self.has_files:
            return {"image": np.asarray(self.base.data[row["index"]])}
        with open(self.base.samples[row["index"]][0], "rb") as file:
            return {"image": file.read()}
