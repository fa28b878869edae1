"""The ImageNet training recipe, uncached: every contender reads and decodes every epoch."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import feedline as fl
import throughput
from harness import CORES, Contender, Epochs, Settings, Workload, is_installed

BATCH = 64
SIZE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
TORCH = ("torch", "torchvision")


def repeated(settings: Settings) -> fl.Dataset:
    """The folder, repeated or thinned to the length of an epoch."""
    data = fl.open(settings.images)
    return data.select([i * len(data) // settings.samples for i in range(settings.samples)])


def files(settings: Settings) -> list[tuple[str, int]]:
    """The same samples for a peer, as paths and labels."""
    data = repeated(settings)
    numbers = {name: label for label, name in enumerate(data.classes or [])}
    keys = map(data.key, range(len(data)))
    return [(str(settings.images / key), numbers.get(Path(key).parts[0], 0)) for key in keys]


def feedline(settings: Settings, workers: int) -> Callable[[], Epochs]:
    data = repeated(settings).map(fl.recipes.imagenet_train(SIZE))
    output = "torch" if is_installed("torch") else "numpy"

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, workers=workers, output=output)
        return lambda: ((batch["image"], batch.get("label", batch.indices)) for batch in loader)

    return build


class Files:
    """A map-style dataset for torch's DataLoader."""

    def __init__(self, settings: Settings, load: Callable[[str], Any]) -> None:
        self.files = files(settings)
        self.load = load

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.files[index]
        return self.load(path), label


def data_loader(dataset: Any, batch: int = BATCH, **options: Any) -> Any:
    from torch.utils.data import DataLoader

    workers = {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, batch, shuffle=True, **workers, **options)


def plain_torch(settings: Settings) -> Callable[[], Epochs]:
    """Pillow and torchvision's transforms, as in torch's ImageNet example."""
    from torchvision import transforms as t
    from torchvision.datasets.folder import pil_loader

    transforms = [t.RandomResizedCrop(SIZE), t.RandomHorizontalFlip(), t.ToTensor()]
    transform = t.Compose([*transforms, t.Normalize(MEAN, STD)])
    dataset = Files(settings, lambda path: transform(pil_loader(path)))
    return lambda: data_loader(dataset).__iter__


def sample_crop(height: int, width: int) -> tuple[int, int, int, int]:
    # torchvision's own sampling makes several tensors a try, which costs more than the flip.
    for _ in range(10):
        area = height * width * random.uniform(0.08, 1.0)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        h = round(math.sqrt(area / ratio))
        w = round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return random.randint(0, height - h), random.randint(0, width - w), h, w
    h = min(height, round(width * 4 / 3))
    w = min(width, round(height * 4 / 3))
    return (height - h) // 2, (width - w) // 2, h, w


def uint8_loading(size: int = SIZE, decode: Any = None) -> Callable[[str], Any]:
    """torchvision's own decoder and its SIMD resize, with the crop sampled in plain Python."""
    from torchvision.io import decode_image
    from torchvision.transforms.v2.functional import resized_crop

    def load(path: str) -> Any:
        image = decode(path) if decode else decode_image(path, mode="RGB")
        image = resized_crop(image, *sample_crop(*image.shape[1:]), [size, size], antialias=True)
        image = image.contiguous()
        return image.flip(-1) if random.random() < 0.5 else image

    return load


def normalizing(buffers: int, size: int = SIZE) -> Callable[[Any], Any]:
    """Normalises uint8 images into a ring of reused batches, each while it is in the cache."""
    import torch

    torch.set_num_threads(1)
    std = torch.tensor(STD).view(3, 1, 1)
    scale = 1 / (255 * std)
    bias = -torch.tensor(MEAN).view(3, 1, 1) / std
    ring = itertools.cycle([torch.empty(BATCH, 3, size, size) for _ in range(buffers)])

    def normalize(images: Any) -> Any:
        batch = next(ring)[: len(images)]
        for row, image in zip(batch, images, strict=True):
            row.copy_(image).mul_(scale).add_(bias)
        return batch

    return normalize


def tuned_torch(settings: Settings) -> Callable[[], Epochs]:
    """uint8 crosses from the workers, and the main process normalises into reused buffers."""
    dataset = Files(settings, uint8_loading())

    def build() -> Epochs:
        normalize = normalizing(buffers=2)
        loader = data_loader(dataset)
        return lambda: ((normalize(images), labels) for images, labels in loader)

    return build


def spdl(settings: Settings, loading: Callable[[str], Any] | None = None) -> Callable[[], Epochs]:
    """Threads that each make a whole batch, by default with the kernels of tuned torch."""
    import torch
    from spdl.pipeline import PipelineBuilder

    samples = files(settings)
    load = loading or uint8_loading()

    def build() -> Epochs:
        normalize = normalizing(buffers=CORES + 4)

        def make_batch(rows: list[tuple[str, int]]) -> tuple[Any, Any]:
            images = normalize([load(path) for path, _ in rows])
            return images, torch.tensor([label for _, label in rows])

        def epoch() -> Iterator[tuple[Any, Any]]:
            order = random.sample(samples, len(samples))
            batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
            builder = PipelineBuilder().add_source(batches).pipe(make_batch, concurrency=CORES)
            pipeline = builder.add_sink(2).build(num_threads=CORES)
            with pipeline.auto_stop():
                yield from pipeline

        return epoch

    return build


def dali(settings: Settings, smooth: bool = True) -> Callable[[], Epochs]:
    """DALI on the CPU, with its fused decode and crop, and its own outputs without a copy."""
    import numpy as np
    from nvidia.dali import fn, pipeline_def, types

    paths, labels = zip(*files(settings), strict=True)

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def recipe() -> tuple[Any, Any]:
        encoded, label = fn.readers.file(
            files=list(paths), labels=list(labels), shuffle_after_epoch=True
        )
        image = fn.decoders.image_random_crop(
            encoded, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        image = fn.resize(
            image, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR, antialias=smooth
        )
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=mirror), label

    def build() -> Epochs:
        pipeline = recipe()
        pipeline.build()

        def epoch() -> Iterator[tuple[Any, Any]]:
            for _ in range(-(-len(paths) // BATCH)):
                yield tuple(np.asarray(output.as_tensor()) for output in pipeline.run())

        return epoch

    return build


def needs_images(settings: Settings) -> str | None:
    return None if settings.images else "no image folder was given (DATA=folder)"


OURS = ("torch",) if is_installed("torch") else ()

WORKLOAD = Workload(
    "images",
    f"decode, RandomResizedCrop({SIZE}), flip, normalise to float32; batch {BATCH}",
    functools.partial(throughput.measure, (BATCH, 3, SIZE, SIZE)),
    throughput.COLUMNS,
    [
        Contender("Feedline", OURS, functools.partial(feedline, workers=CORES)),
        Contender("tuned torch", TORCH, tuned_torch),
        Contender("Feedline, 1 thread", OURS, functools.partial(feedline, workers=1)),
        Contender("default torch", TORCH, plain_torch),
        Contender("DALI (CPU)", ("nvidia.dali",), dali),
        Contender("SPDL", (*TORCH, "spdl.pipeline"), spdl),
    ],
    needs_images,
)
