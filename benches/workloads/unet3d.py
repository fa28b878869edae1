"""MLPerf's 3D-UNet recipe on memory-mapped volumes.

The labels are KiTS19's, resampled as the recipe does. The images are synthetic, at the same shapes.
"""

import functools
import os
import pickle
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from harness import CORES, Column, Contender, Epochs, Figures, Settings, Workload, bytes_read

BATCH = 2
SIZE = 128
# Each volume comes so often in an epoch, which is then as long as MLPerf's.
REPEATS = 14
MIN_SECONDS = 3.0
Box = tuple[slice, ...]


class Task(NamedTuple):
    folder: Path
    repeats: int
    seed: int


def label_files(settings: Settings) -> list[Path]:
    return sorted(settings.kits19.glob("case_*.nii.gz")) if settings.kits19 else []


def make_data(settings: Settings) -> None:
    prepare = [
        fl.ops.ResampleVolume((1.6, 1.2, 1.2)),
        fl.ops.PadVolume(SIZE),
        fl.ops.ChannelsFirst(),
    ]
    labels = fl.open(settings.kits19, patterns={"label": "*.nii.gz"}).map(prepare)
    rng = np.random.default_rng(0)
    boxes = {}
    for index in range(len(labels)):
        case = settings.scratch / labels.key(index)
        label = labels[index]["label"].astype(np.uint8)
        np.save(f"{case}_x.npy", rng.standard_normal(label.shape, np.float32) + label)
        np.save(f"{case}_y.npy", label)
        boxes[case.name] = [largest_boxes(label, value) for value in np.unique(label[label > 0])]
    (settings.scratch / "boxes.pickle").write_bytes(pickle.dumps(boxes))
    os.sync()


def largest_boxes(label: Any, value: int) -> list[Box]:
    from scipy import ndimage

    boxes = ndimage.find_objects(ndimage.label(label == value)[0])
    return sorted(boxes, key=lambda box: np.prod([side.stop - side.start for side in box]))[-2:]


class Reference:
    """The recipe in NumPy and SciPy. Unless it is given boxes, it finds them for every crop."""

    def __init__(self, folder: Path, repeats: int, has_boxes: bool) -> None:
        self.repeats = repeats
        self.cases = sorted(str(path).removesuffix("_x.npy") for path in folder.glob("*_x.npy"))
        self.boxes = pickle.loads((folder / "boxes.pickle").read_bytes()) if has_boxes else None

    def __len__(self) -> int:
        return self.repeats * len(self.cases)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        case = self.cases[index % len(self.cases)]
        image, label = (np.load(f"{case}_{part}.npy", mmap_mode="r") for part in "xy")
        last = [side - SIZE for side in label.shape[1:]]
        if random.random() < 0.4:
            box = random.choice(self.foreground(case, label))[1:]
            starts = [
                min(start_around(side), maximum) for side, maximum in zip(box, last, strict=True)
            ]
        else:
            starts = [random.randint(0, maximum) for maximum in last]
        crop = (slice(None), *(slice(start, start + SIZE) for start in starts))
        axes = [axis for axis in (1, 2, 3) if random.random() < 1 / 3]
        image = np.array(np.flip(image[crop], axes), np.float32, order="C")
        label = np.array(np.flip(label[crop], axes), np.uint8, order="C")
        if random.random() < 0.1:
            image *= 1 + random.uniform(0.7, 1.3)
        if random.random() < 0.1:
            image += random.uniform(0, 0.1) * self.noise(image.shape)
        return image, label

    def foreground(self, case: str, label: Any) -> list[Box]:
        if self.boxes is not None:
            return random.choice(self.boxes[Path(case).name])
        return largest_boxes(label, random.choice(np.unique(label[label > 0])))

    def noise(self, shape: tuple[int, ...]) -> Any:
        return np.random.default_rng(random.getrandbits(64)).standard_normal(shape, np.float32)


def start_around(side: slice) -> int:
    spare = SIZE - (side.stop - side.start)
    return max(side.start - random.randint(min(spare, 0), max(spare, 0)), 0)


def feedline(task: Task) -> Callable[[], Epochs]:
    data = fl.open(task.folder)
    data = data.select(list(range(len(data))) * task.repeats).map(fl.recipes.unet3d_train())
    # The bytes read must be those of the epoch that is measured.
    options = {"seed": task.seed, "workers": CORES, "prefetch_next_epoch": task.repeats > 1}

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, **options)
        return lambda: ((batch["image"], batch["label"]) for batch in loader)

    return build


def torch_loader(task: Task, has_boxes: bool) -> Callable[[], Epochs]:
    import torch

    torch.manual_seed(task.seed)
    data = Reference(task.folder, task.repeats, has_boxes)
    workers = {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = functools.partial(torch.utils.data.DataLoader, shuffle=True, in_order=False)
    return lambda: loader(data, BATCH, **workers).__iter__


def count(batches: Any) -> int:
    samples = 0
    for images, labels in batches:
        if not tuple(images.shape) == tuple(labels.shape) == (BATCH, 1, SIZE, SIZE, SIZE):
            raise RuntimeError(f"a batch is {images.shape} and {labels.shape}")
        samples += BATCH
    return samples


def measure(contender: Contender, settings: Settings) -> Figures:
    """With every file in the page cache. The first epoch has each volume once, and the start."""
    for path in settings.scratch.glob("*.npy"):
        path.read_bytes()
    build = contender.prepare(Task(settings.scratch, 1, settings.seed))
    started = time.perf_counter()
    first = count(build()()) / (time.perf_counter() - started)
    epochs = contender.prepare(Task(settings.scratch, REPEATS, settings.seed))()
    count(epochs())
    samples = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < MIN_SECONDS:
        samples += count(epochs())
    return {"rate": samples / seconds, "first_epoch": first}


def measure_cold(contender: Contender, settings: Settings) -> Figures:
    """A first epoch with no file in the page cache, and each volume in it only once."""
    files = list(settings.scratch.glob("*.npy"))
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    read = bytes_read()
    started = time.perf_counter()
    epochs = contender.prepare(Task(settings.scratch, 1, settings.seed))()
    samples = count(epochs())
    seconds = time.perf_counter() - started
    read = bytes_read() - read
    share = read / sum(path.stat().st_size for path in files)
    return {"rate": samples / seconds, "read_mb": read / samples / 1e6, "share": share}


CONTENDERS = [
    Contender("Feedline", (), feedline),
    Contender("torch, given boxes", ("torch",), functools.partial(torch_loader, has_boxes=True)),
    Contender(
        "torch, reference",
        ("torch", "scipy.ndimage"),
        functools.partial(torch_loader, has_boxes=False),
    ),
]
WARM = Workload(
    "unet3d",
    f"a {SIZE}³ crop, flips, brightness and noise, from .npy files; batch {BATCH}",
    measure,
    [Column("samples/s", "rate", ",.0f"), Column("first epoch", "first_epoch", ",.0f")],
    CONTENDERS,
    lambda settings: None if label_files(settings) else "no case_*.nii.gz labels (--kits19 FOLDER)",
    make_data,
)
COLD = WARM._replace(
    name="unet3d-cold",
    description="the same, once for each volume, with the page cache dropped",
    measure=measure_cold,
    columns=[
        Column("samples/s", "rate", ",.1f"),
        Column("MB read/sample", "read_mb", ",.1f"),
        Column("of the files", "share", ".0%"),
    ],
)
