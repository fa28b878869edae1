"""torchvision's v2 reference recipe: TrivialAugmentWide, erasing, and MixUp or CutMix."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import feedline as fl
import throughput
from harness import CORES, Contender, Epochs, Settings, Workload
from workloads import images
from workloads.images import BATCH, MEAN, STD, TORCH

SIZE = 176
CLASSES = 1000


def feedline(settings: Settings) -> Callable[[], Epochs]:
    data = images.repeated(settings).map(fl.recipes.torchvision_v2(SIZE, CLASSES))

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, workers=CORES, output="torch")
        return lambda: ((batch["image"], batch["label"]) for batch in loader)

    return build


def as_written(kind: Callable[..., Any], settings: Settings) -> Callable[[], Epochs]:
    """As torchvision's reference script has it."""
    import torch
    from torch.utils.data import Subset, default_collate
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import InterpolationMode, v2

    transforms = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    transforms += [
        v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
        v2.PILToTensor(),
    ]
    transforms += [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(0.1),
    ]
    folder = ImageFolder(settings.images, v2.Compose([*transforms, v2.ToPureTensor()]))
    rows = [i * len(folder) // settings.samples for i in range(settings.samples)]
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)]
    )

    def collate(batch: Any) -> Any:
        return mix(*default_collate(batch))

    options = {"num_workers": CORES, "persistent_workers": True, "collate_fn": collate}
    return lambda: kind(Subset(folder, rows), BATCH, shuffle=True, **options).__iter__


def plain_torch(settings: Settings) -> Callable[[], Epochs]:
    from torch.utils.data import DataLoader

    return as_written(DataLoader, settings)


def drop_in(settings: Settings) -> Callable[[], Epochs]:
    from feedline.torch import DataLoader

    return as_written(DataLoader, settings)


def erase(image: Any) -> None:
    for _ in range(10):
        area = SIZE * SIZE * random.uniform(0.02, 0.33)
        ratio = math.exp(random.uniform(math.log(0.3), math.log(3.3)))
        h = round(math.sqrt(area * ratio))
        w = round(math.sqrt(area / ratio))
        if max(h, w) < SIZE:
            top = random.randint(0, SIZE - h)
            left = random.randint(0, SIZE - w)
            image[:, top : top + h, left : left + w] = 0
            return


def mix(batch: Any, labels: Any) -> tuple[Any, Any]:
    """In place, and a row at a time so that it stays in the cache."""
    import torch

    if random.random() < 0.5:
        own = random.betavariate(0.2, 0.2)
        first = batch[0].clone()
        for row, other in zip(batch, [*batch[1:], first], strict=True):
            row.lerp_(other, 1 - own)
    else:
        half = int(0.5 * math.sqrt(random.random()) * SIZE)
        y = random.randrange(SIZE)
        x = random.randrange(SIZE)
        part = batch[..., max(y - half, 0) : y + half, max(x - half, 0) : x + half]
        part.copy_(part.roll(-1, 0))
        own = 1 - part.shape[2] * part.shape[3] / SIZE**2
    hot = torch.nn.functional.one_hot(labels, CLASSES).float()
    return batch, hot.lerp_(hot.roll(-1, 0), 1 - own)


def tuned_torch(settings: Settings, on_pillow: bool) -> Callable[[], Epochs]:
    """uint8 crosses from the workers, and the main process does the rest in reused buffers."""
    from torchvision.transforms import InterpolationMode, v2

    crop = images.uint8_loading(SIZE)
    augment = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)

    def load(path: str) -> Any:
        if not on_pillow:
            return augment(crop(path))
        return v2.functional.pil_to_tensor(augment(v2.functional.to_pil_image(crop(path))))

    dataset = images.Files(settings, load)

    def build() -> Epochs:
        normalize = images.normalizing(2, SIZE)
        loader = images.data_loader(dataset)

        def finish(pixels: Any, labels: Any) -> tuple[Any, Any]:
            for image in (batch := normalize(pixels)):
                if random.random() < 0.1:
                    erase(image)
            return mix(batch, labels)

        return lambda: (finish(*batch) for batch in loader)

    return build


WORKLOAD = Workload(
    "v2",
    f"RandomResizedCrop({SIZE}), flip, TrivialAugmentWide, erasing, MixUp or CutMix; batch {BATCH}",
    functools.partial(throughput.measure, (BATCH, 3, SIZE, SIZE)),
    throughput.COLUMNS,
    [
        Contender("Feedline", ("torch",), feedline),
        Contender("tuned torch", TORCH, functools.partial(tuned_torch, on_pillow=False)),
        Contender("tuned torch, Pillow", TORCH, functools.partial(tuned_torch, on_pillow=True)),
        Contender("default torch", TORCH, plain_torch),
        Contender("Feedline, drop-in", TORCH, drop_in),
    ],
    images.needs_images,
)
