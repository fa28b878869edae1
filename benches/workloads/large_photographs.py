"""Real, uneven CPU work in a first epoch, where only the files' sizes can tell what is slow."""

import functools
import os
import random
import time
from collections.abc import Callable

from PIL import Image

import feedline as fl
import utilisation
from harness import CORES, Contender, Epochs, Figures, Settings, Workload
from workloads import images

BATCH = 8
BUFFER = 4
SAMPLES = 2000
ONE_IN = 50
LARGE_PIXELS = 24e6
DISTINCT_LARGE = 8
# The step leaves the cores this much to spare.
HEADROOM = 1.3
BATCH_BYTES = BATCH * (3 * images.SIZE**2 * 4 + 8)


def make_data(settings: Settings) -> None:
    """Links to the photographs, one in fifty of them to an enlarged one; and the step's time."""
    paths = [path for path, _ in images.files(settings._replace(samples=SAMPLES))]
    folder = settings.scratch / "photographs/all"
    large = []
    folder.mkdir(parents=True)
    for number, path in enumerate(random.Random(0).sample(paths, DISTINCT_LARGE)):
        with Image.open(path) as small:
            factor = (LARGE_PIXELS / (small.width * small.height)) ** 0.5
            size = round(small.width * factor), round(small.height * factor)
            large.append(settings.scratch / f"large-{number}.jpg")
            small.convert("RGB").resize(size, Image.BICUBIC).save(large[-1], quality=90)
    for number, path in enumerate(paths):
        target = path if number % ONE_IN else large[number // ONE_IN % DISTINCT_LARGE]
        (folder / f"{number:05}.jpg").symlink_to(os.path.abspath(target))
    data = fl.open(folder.parent).map(fl.recipes.imagenet_train(images.SIZE))
    with fl.Loader(data, BATCH, shuffle=True, workers=CORES) as loader:
        started = time.perf_counter()
        steps = sum(1 for _ in loader)
        (settings.scratch / "step").write_text(
            str(HEADROOM * (time.perf_counter() - started) / steps)
        )


def measure(contender: Contender, settings: Settings) -> Figures:
    step = float((settings.scratch / "step").read_text())
    build = contender.prepare(
        settings._replace(images=settings.scratch / "photographs", samples=SAMPLES)
    )
    accelerator = utilisation.Accelerator(step)
    accelerator.train(build()())
    return accelerator.figures()


def feedline(
    settings: Settings, in_order: bool = True, first_come: bool = False
) -> Callable[[], Epochs]:
    os.environ["_FEEDLINE_FIRST_COME"] = str(int(first_come))
    data = fl.open(settings.images).map(fl.recipes.imagenet_train(images.SIZE))
    options = {"seed": settings.seed, "in_order": in_order, "memory": BUFFER * BATCH_BYTES}

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, workers=CORES, **options)
        return lambda: ((batch["image"], batch["label"]) for batch in loader)

    return build


def tuned_torch(settings: Settings, in_order: bool) -> Callable[[], Epochs]:
    """It stops at uint8, and so is spared the normalising."""
    import torch

    torch.manual_seed(settings.seed)
    data = images.Files(settings, images.uint8_loading())
    workers = {"num_workers": CORES, "prefetch_factor": max(BUFFER // CORES, 1)}
    loader = functools.partial(torch.utils.data.DataLoader, shuffle=True, in_order=in_order)
    return lambda: loader(data, BATCH, multiprocessing_context="fork", **workers).__iter__


WORKLOAD = Workload(
    "large-photographs",
    f"a first epoch with one photograph in {ONE_IN} enlarged to 24 megapixels; batch {BATCH}, "
    f"{CORES} workers, a buffer of {BUFFER}",
    measure,
    utilisation.COLUMNS,
    [
        Contender("Feedline, in order", (), feedline),
        Contender("Feedline, first come", (), functools.partial(feedline, first_come=True)),
        Contender("Feedline, out of order", (), functools.partial(feedline, in_order=False)),
        Contender("torch", images.TORCH, functools.partial(tuned_torch, in_order=True)),
        Contender(
            "torch, out of order", images.TORCH, functools.partial(tuned_torch, in_order=False)
        ),
    ],
    images.WORKLOAD.absence,
    make_data,
)
