"""Native pipelines on other formats and on large photographs, beside each one's fastest peers."""

import functools
from collections.abc import Callable
from typing import Any

from PIL import Image

import feedline as fl
from harness import Contender, Epochs, Settings, Workload
from workloads import cached_images, images
from workloads.images import BATCH, SIZE, TORCH

SHORT_SIDE = 256


def make_copies(suffix: str, options: dict[str, Any], settings: Settings) -> None:
    for number, path in enumerate(dict(images.files(settings))):
        (folder := settings.scratch / f"converted/{number:04}").mkdir(parents=True)
        with Image.open(path) as image:
            image.convert("RGB").save(folder / f"0.{suffix}", **options)
    cached_images.make_data(settings._replace(images=settings.scratch / "converted"))


def in_workers(load: Callable[[str], Any], settings: Settings) -> Callable[[], Epochs]:
    """As tuned torch: uint8 crosses from the workers, and is normalised into reused buffers."""
    dataset = images.Files(settings, load)

    def build() -> Epochs:
        normalize = images.normalizing(buffers=2)
        loader = images.data_loader(dataset)
        return lambda: ((normalize(pixels), labels) for pixels, labels in loader)

    return build


def opencv(settings: Settings) -> Callable[[], Epochs]:
    """OpenCV's decoder, and torchvision's antialiased resize of uint8."""
    import cv2
    import torch

    cv2.setNumThreads(0)

    def decode(path: str) -> Any:
        pixels = cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return torch.from_numpy(pixels).permute(2, 0, 1)

    return in_workers(images.uint8_loading(decode=decode), settings)


def draft(settings: Settings) -> Callable[[], Epochs]:
    from torchvision.transforms.v2 import functional as f

    def load(path: str) -> Any:
        image = Image.open(path)
        image.draft("RGB", (SHORT_SIDE, SHORT_SIDE))
        pixels = f.resize(f.pil_to_tensor(image.convert("RGB")), [SHORT_SIDE])
        return f.center_crop(pixels, [SIZE]).contiguous()

    return in_workers(load, settings)


def evaluation(settings: Settings, reduce: bool) -> Callable[[], Epochs]:
    _, *rest = fl.recipes.imagenet_eval(SIZE)
    data = fl.open(settings.images).map(fl.ops.DecodeImage(reduce=reduce), rest)

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, prefetch_next_epoch=False, output="torch")
        return lambda: ((batch["image"], batch.indices) for batch in loader)

    return build


def workload(name: str, what: str, contenders: list[Contender], make_data: Any) -> Workload:
    columns = [cached_images.FIRST, cached_images.LATER[0]._replace(has_lead=True)]
    measure = functools.partial(cached_images.measure, later="warm")
    return Workload(name, what, measure, columns, contenders, images.WORKLOAD.absence, make_data)


WORKLOADS = [
    workload(
        f"images-{name}",
        f"the image training recipe on {name} files",
        [
            cached_images.NONE._replace(name="Feedline"),
            Contender("OpenCV", (*TORCH, "cv2"), opencv),
        ],
        functools.partial(make_copies, suffix, options),
    )
    for name, suffix, options in [
        ("webp", "webp", {"quality": 90}),
        ("progressive", "jpg", {"quality": 90, "progressive": True}),
        ("png", "png", {}),
    ]
]
WORKLOADS += [
    workload(
        "images-reduced",
        f"Resize({SHORT_SIDE}) and CenterCrop({SIZE}), for large photographs",
        [
            Contender("Feedline, reduce=True", TORCH, functools.partial(evaluation, reduce=True)),
            Contender("Feedline", TORCH, functools.partial(evaluation, reduce=False)),
            Contender("Pillow's draft", TORCH, draft),
        ],
        cached_images.make_data,
    )
]
