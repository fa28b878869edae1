"""Scripts for torch's DataLoader, with nothing changed but the import."""

import functools
from collections.abc import Callable
from typing import Any

import throughput
from harness import CORES, Contender, Epochs, Settings, Workload
from workloads import images, slow_samples

TORCH = ("torch", "torchvision")
OURS = (*TORCH, "feedline.torch")
Data = Callable[[Settings], Any]


def loader_class(ours: bool) -> Any:
    import torch

    import feedline.torch

    return feedline.torch.DataLoader if ours else torch.utils.data.DataLoader


def image_folder(settings: Settings) -> Any:
    """The recipe of torch's ImageNet example, on the folder repeated to the length of an epoch."""
    from torchvision import datasets
    from torchvision import transforms as t

    transforms = [t.RandomResizedCrop(images.SIZE), t.RandomHorizontalFlip(), t.ToTensor()]
    transform = t.Compose([*transforms, t.Normalize(images.MEAN, images.STD)])
    dataset = datasets.ImageFolder(settings.images, transform)
    dataset.samples = images.files(settings)
    return dataset


class Tensors:
    """Returns tensors that it already has, so that only the loader's own work is measured."""

    def __init__(self, shape: tuple[int, ...], scale: int, settings: Settings) -> None:
        import torch

        self.count = scale * settings.samples
        self.tensors = list(torch.rand(64, *shape))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.tensors[index % 64], index


def contender(name: str, data: Data, ours: bool, **options: Any) -> Contender:
    def prepare(settings: Settings) -> Callable[[], Epochs]:
        dataset = data(settings)
        kind = loader_class(ours)
        given = {"shuffle": True, "num_workers": CORES} | options
        return lambda: kind(dataset, images.BATCH, **given).__iter__

    return Contender(name, OURS if ours else TORCH, prepare)


def both(data: Data, **ours: Any) -> list[Contender]:
    """Persistent workers are torch's best setting. By default it starts new ones each epoch."""
    return [
        contender("Feedline", data, True, persistent_workers=True, **ours),
        contender("torch", data, False, persistent_workers=True),
        contender("Feedline, new workers", data, True, **ours),
        contender("torch, new workers", data, False),
    ]


def workload(name: str, what: str, shape: tuple[int, ...], contenders: list[Contender]) -> Workload:
    measure = functools.partial(throughput.measure, (images.BATCH, *shape))
    absence = images.WORKLOAD.absence if "ImageFolder" in what else lambda _: None
    description = f"{what}; batch {images.BATCH}, {CORES} workers"
    return Workload(name, description, measure, throughput.COLUMNS, contenders, absence)


def sleepy(name: str, ours: bool, in_order: bool) -> Contender:
    def prepare(data: slow_samples.Sleepy) -> Callable[[], Epochs]:
        return slow_samples.torch_loader(data, in_order, loader_class(ours))

    return Contender(name, ("torch", "feedline.torch"), prepare)


PHOTO = (3, images.SIZE, images.SIZE)
DIGIT = (1, 28, 28)
TINY = functools.partial(Tensors, DIGIT, 12)
WORKLOADS = [
    workload("drop-in", "ImageFolder and its standard transforms", PHOTO, both(image_folder)),
    workload(
        "drop-in-python",
        "the same ImageFolder, not lowered",
        PHOTO,
        both(image_folder, native=False),
    ),
    workload("drop-in-tensors", "ready tensors", PHOTO, both(functools.partial(Tensors, PHOTO, 1))),
    workload(
        "drop-in-tiny",
        "ready 1×28×28 tensors",
        DIGIT,
        [
            *both(TINY)[:2],
            contender("Feedline, no workers", TINY, True, num_workers=0),
            contender("torch, no workers", TINY, False, num_workers=0),
        ],
    ),
    slow_samples.workload(
        "drop-in-heavy-tail",
        f"forked workers on {slow_samples.TAIL}",
        slow_samples.Shape(slow_samples.heavy_tail, 24),
        [
            sleepy("Feedline, out of order", True, False),
            sleepy("Feedline, in order", True, True),
            sleepy("torch", False, True),
            sleepy("torch, out of order", False, False),
        ],
    ),
]
