"""Multi-scale detection, on real photographs with made-up objects in COCO's format."""

import functools
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedline as fl
import throughput
from harness import CORES, Contender, Epochs, Settings, Workload
from workloads import images
from workloads.images import MEAN, STD

BATCH = 8
STRIDE = 32
SIDES = range(480, 801, 32)
LONGEST = 1333
# COCO's means.
OBJECTS = 7
CORNERS = 24
PEER = ("torch", "torchvision", "pycocotools")


def annotations(settings: Settings) -> Path:
    return settings.scratch / "instances_train.json"


def make_data(settings: Settings) -> None:
    rng = np.random.default_rng(0)
    pictures = []
    objects = []
    angles = np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
    files = images.files(settings._replace(samples=max(settings.samples // 5, BATCH)))
    for number, (path, _) in enumerate(files):
        with Image.open(path) as image:
            size = np.array(image.size)
        name = str(Path(path).relative_to(settings.images))
        pictures.append(
            {"id": number, "file_name": name, "width": image.width, "height": image.height}
        )
        for _ in range(rng.integers(1, 2 * OBJECTS)):
            radius = rng.uniform(0.03, 0.3) * rng.uniform(0.7, 1, (CORNERS, 1)) * size
            around = np.stack([np.cos(angles), np.sin(angles)], 1)
            corners = (rng.random(2) * size + radius * around).clip(0, size).round(2)
            box = [*corners.min(0), *np.ptp(corners, axis=0)]
            thing = {"id": len(objects), "image_id": number, "category_id": 1, "iscrowd": 0}
            objects.append(thing | {"bbox": box, "segmentation": [corners.ravel().tolist()]})
    contents = {"images": pictures, "annotations": objects, "categories": [{"id": 1}]}
    annotations(settings).write_text(json.dumps(contents))


def feedline(settings: Settings, masks: bool) -> Callable[[], Epochs]:
    data = fl.open(annotations(settings), images=settings.images, masks=masks)
    data = data.map(fl.recipes.detection_train())

    def build() -> Epochs:
        pad = fl.Pad(["image"], multiple_of=STRIDE)
        loader = fl.Loader(data, BATCH, shuffle=True, workers=CORES, collate=pad, output="torch")
        return lambda: ((batch["image"], batch["boxes"]) for batch in loader)

    return build


class Uint8Scenes:
    """torchvision's decoder and SIMD resize, with the boxes in NumPy."""

    def __init__(self, settings: Settings, masks: bool) -> None:
        from pycocotools.coco import COCO

        self.coco = COCO(annotations(settings))
        self.root = settings.images
        self.masks = masks

    def __len__(self) -> int:
        return len(self.coco.imgs)

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        import torch
        from torchvision.io import decode_image
        from torchvision.transforms.v2.functional import resize

        image = decode_image(str(self.root / self.coco.imgs[index]["file_name"]), mode="RGB")
        objects = self.coco.imgToAnns[index]
        (_, h, w) = image.shape
        factor = min(random.choice(SIDES) / min(h, w), LONGEST / max(h, w))
        flips = random.random() < 0.5
        size = [int(h * factor), int(w * factor)]
        boxes = np.array([own["bbox"] for own in objects], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        if flips:  # Before the resize, since the image is smaller then.
            image = image.flip(-1)
            boxes[:, ::2] = w - boxes[:, 2::-2]
        boxes *= [size[1] / w, size[0] / h] * 2
        keep = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
        objects = list(itertools.compress(objects, keep))
        target = {"boxes": boxes[keep], "labels": np.array([own["category_id"] for own in objects])}
        if self.masks:
            masks = np.stack([self.coco.annToMask(own) for own in objects])
            masks = torch.from_numpy(np.ascontiguousarray(masks[..., :: -1 if flips else 1]))
            target["masks"] = torch.nn.functional.interpolate(masks[None], size)[0]
        return resize(image, size, antialias=True).contiguous(), target


def tuned_torch(settings: Settings, masks: bool) -> Callable[[], Epochs]:
    """uint8 crosses from the workers, and the main process pads into reused buffers."""
    import torch

    dataset = Uint8Scenes(settings, masks)
    std = torch.tensor(STD).view(3, 1, 1)
    scale = 1 / (255 * std)
    bias = -torch.tensor(MEAN).view(3, 1, 1) / std

    def build() -> Epochs:
        torch.set_num_threads(1)
        loader = images.data_loader(dataset, BATCH, collate_fn=list)
        ring = itertools.cycle([torch.empty(BATCH * 3 * (LONGEST + STRIDE) ** 2) for _ in range(2)])

        def pad(samples: list[Any]) -> tuple[Any, Any]:
            pixels, targets = zip(*samples, strict=True)
            sides = [
                -(-max(own.shape[axis] for own in pixels) // STRIDE) * STRIDE for axis in (1, 2)
            ]
            batch = next(ring)[: len(pixels) * 3 * sides[0] * sides[1]].view(-1, 3, *sides)
            for row, image in zip(batch, pixels, strict=True):
                _, h, w = image.shape
                row[:, :h, :w].copy_(image).mul_(scale).add_(bias)
                row[:, h:] = 0
                row[:, :h, w:] = 0
            return batch, targets

        return lambda: map(pad, loader)

    return build


def plain_torch(settings: Settings, masks: bool) -> Callable[[], Epochs]:
    """torchvision's CocoDetection and v2 transforms, padded as its detectors do it."""
    import torch
    from torchvision import datasets
    from torchvision.models.detection.transform import GeneralizedRCNNTransform
    from torchvision.transforms import v2

    transforms = [
        v2.RandomShortestSize(list(SIDES), LONGEST),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
    ]
    transforms += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    transform = v2.Compose([*transforms, v2.SanitizeBoundingBoxes(), v2.ToPureTensor()])
    dataset = datasets.CocoDetection(settings.images, annotations(settings), transforms=transform)
    dataset = datasets.wrap_dataset_for_transforms_v2(
        dataset, ["boxes", "labels"] + ["masks"] * masks
    )
    pad = GeneralizedRCNNTransform(0, 0, MEAN, STD).batch_images

    def collate(samples: list[Any]) -> tuple[Any, Any]:
        pixels, targets = zip(*samples, strict=True)
        return pad(list(pixels), STRIDE), targets

    return lambda: images.data_loader(dataset, BATCH, collate_fn=collate).__iter__


WORKLOADS = [
    Workload(
        name,
        f"shorter side 480 to 800, flip, normalise, sanitise, pad; with {what}; batch {BATCH}",
        functools.partial(throughput.measure, (BATCH, 3)),
        throughput.COLUMNS,
        [
            Contender("Feedline", ("torch",), functools.partial(feedline, masks=masks)),
            Contender("tuned torch", PEER, functools.partial(tuned_torch, masks=masks)),
            Contender("default torch", PEER, functools.partial(plain_torch, masks=masks)),
        ],
        images.needs_images,
        make_data,
    )
    for name, what, masks in [("detection", "boxes", False), ("masks", "boxes and masks", True)]
]
