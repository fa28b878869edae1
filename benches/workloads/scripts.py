"""Users' own Datasets under the drop-in and under torch, on distinct files, with new workers."""

import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedline as fl
import throughput
from harness import CORES, Contender, Epochs, Settings, Workload
from workloads import cached_images, drop_in, images
from workloads.images import BATCH, MEAN, SIZE, STD, Files


def stock_transform() -> Any:
    from torchvision import transforms as t

    moves = [t.RandomResizedCrop(SIZE), t.RandomHorizontalFlip()]
    return t.Compose([*moves, t.ToTensor(), t.Normalize(MEAN, STD)])


def v2_transform() -> Any:
    import torch
    from torchvision.transforms import v2

    moves = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*moves, *to_floats, v2.Normalize(MEAN, STD)])


def evaluation_transform() -> Any:
    from torchvision import transforms as t

    return t.Compose([t.Resize(256), t.CenterCrop(SIZE), t.ToTensor(), t.Normalize(MEAN, STD)])


def two_views() -> Any:
    """SimCLR's, without the blur."""
    from torchvision import transforms as t

    colors = [t.RandomApply([t.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), t.RandomGrayscale(0.2)]
    view = t.Compose(
        [t.RandomResizedCrop(SIZE, (0.2, 1.0)), t.RandomHorizontalFlip(), *colors, t.ToTensor()]
    )
    return lambda image: [view(image), view(image)]


def pillow_only() -> Any:
    """As diffusion scripts do it, without torchvision."""

    def transform(image: Any) -> Any:
        side = min(image.size)
        left, top = (random.randint(0, length - side) for length in image.size)
        square = image.crop((left, top, left + side, top + side))
        return np.asarray(square.resize((256, 256), Image.Resampling.LANCZOS))

    return transform


def open_clip_transform() -> Any:
    import open_clip

    return open_clip.image_transform(SIZE, is_train=True)


def timm_transform() -> Any:
    import timm

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return timm.data.create_transform(SIZE, is_training=True, interpolation="bicubic", **policy)


def with_pillow(make_transform: Callable[[], Any], settings: Settings) -> Any:
    transform = make_transform()
    return Files(settings, lambda path: transform(Image.open(path).convert("RGB")))


def with_opencv(settings: Settings) -> Any:
    import albumentations as a
    import cv2

    moves = [a.RandomResizedCrop((SIZE, SIZE)), a.HorizontalFlip()]
    transform = a.Compose([*moves, a.Normalize(MEAN, STD), a.ToTensorV2()])

    def load(path: str) -> Any:
        return transform(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))["image"]

    return Files(settings, load)


def with_datasets(settings: Settings) -> Any:
    """As in transformers' example, with the files' bytes in the table."""
    import datasets

    files = images.files(settings)
    cells = [{"bytes": Path(path).read_bytes(), "path": None} for path, _ in files]
    table = datasets.Dataset.from_dict({"image": cells, "label": [label for _, label in files]})
    transform = stock_transform()

    def apply(rows: dict[str, Any]) -> dict[str, Any]:
        pixels = [transform(image.convert("RGB")) for image in rows["image"]]
        return {"image": pixels, "label": rows["label"]}

    return table.cast_column("image", datasets.Image()).with_transform(apply)


def tokenised(settings: Settings) -> Any:
    import datasets

    ids = np.random.default_rng(0).integers(50_000, size=(4 * settings.samples, 128))
    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids), "label": ids[:, 0] % 2}
    return datasets.Dataset.from_dict(columns).with_format("torch")


def pairs(loader: Any) -> Epochs:
    def pair(batch: Any) -> Any:
        return batch if isinstance(batch, list) else (batch, batch["label"])

    return lambda: map(pair, loader)


def contender(name: str, data: drop_in.Data, modules: tuple[str, ...], workers: int) -> Contender:
    def prepare(settings: Settings) -> Callable[[], Epochs]:
        dataset = data(settings)
        if name == "fl.from_python":
            wrapped = fl.from_python(dataset, fields=["image", "label"])
            return lambda: pairs(fl.Loader(wrapped, BATCH, shuffle=True, output="torch"))
        kind = drop_in.loader_class(ours=name == "Feedline")
        return lambda: pairs(kind(dataset, BATCH, shuffle=True, num_workers=workers))

    return Contender(name, (*drop_in.OURS, *modules), prepare)


def pillow(make_transform: Callable[[], Any]) -> drop_in.Data:
    return functools.partial(with_pillow, make_transform)


WORKLOADS = [
    Workload(
        f"script-{name}",
        f"{description}; batch {BATCH}, {CORES} workers",
        functools.partial(cached_images.measure, later="warm"),
        [
            cached_images.FIRST,
            cached_images.LATER[0]._replace(has_lead=True),
            cached_images.LATER[1],
        ],
        [contender(each, data, modules, CORES) for each in ("Feedline", "torch", *others)],
        images.WORKLOAD.absence,
        cached_images.make_data,
    )
    for name, description, data, modules, *others in [
        (
            "stock",
            "Pillow and torchvision's usual transforms",
            pillow(stock_transform),
            (),
            "fl.from_python",
        ),
        (
            "open-clip",
            "Pillow and open_clip's transform",
            pillow(open_clip_transform),
            ("open_clip",),
        ),
        ("datasets", "datasets' with_transform", with_datasets, ("datasets",)),
        ("timm", "Pillow and timm's rand-m9", pillow(timm_transform), ("timm",)),
        ("opencv", "OpenCV and albumentations", with_opencv, ("albumentations",)),
        ("v2", "Pillow and torchvision's v2 transforms", pillow(v2_transform), ()),
        ("evaluation", "Pillow, Resize and CenterCrop", pillow(evaluation_transform), ()),
        ("views", "two views with colour jitter", pillow(two_views), ()),
        ("pillow", "a crop and a Lanczos resize in plain Pillow", pillow(pillow_only), ()),
    ]
]
WORKLOADS += [
    Workload(
        f"script-{name}",
        f"a tokenised datasets.Dataset; batch {BATCH}, {workers} workers",
        functools.partial(cached_images.measure, later="warm"),
        throughput.COLUMNS[:2],
        [contender(each, tokenised, ("datasets",), workers) for each in (ours, "torch")],
    )
    for name, ours, workers in [
        ("tokens", "Feedline", 0),
        ("tokens-from-python", "fl.from_python", CORES),
    ]
]
