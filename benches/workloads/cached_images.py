"""The ImageNet training recipe with a cache, on distinct copies of the photographs."""

import functools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import feedline as fl
from harness import (
    CORES,
    Column,
    Contender,
    Epochs,
    Figures,
    Settings,
    Workload,
    bytes_read,
    cpu_seconds,
)
from throughput import MIN_SECONDS
from workloads import images
from workloads.images import BATCH, MEAN, OURS, SIZE, STD, TORCH


def make_data(settings: Settings) -> None:
    for number, (path, label) in enumerate(images.files(settings)):
        copy = settings.scratch / f"images/{label:04}/{number:07}{Path(path).suffix}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        # A trailer keeps the copies from sharing an index.
        copy.write_bytes(Path(path).read_bytes() + b"%d" % number)
    os.sync()


def drop_page_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(contender: Contender, settings: Settings, later: str | None) -> Figures:
    """The first epoch fills an empty cache. `later` ones are "warm" or "cold", if there are any.

    Where they are cold, so is the first.
    """
    (cache := settings.scratch / "cache").mkdir()
    os.environ["FEEDLINE_CACHE_DIR"] = str(cache)
    build = contender.prepare(settings._replace(images=settings.scratch / "images"))
    try:
        if later == "cold":
            drop_page_cache(settings.scratch)
        started = time.perf_counter()
        epochs = build()
        first = sum(len(labels) for _, labels in epochs()) / (time.perf_counter() - started)
        if later == "cold":
            drop_page_cache(settings.scratch)
        elif later:
            os.sync()  # Writing back belongs to the first epoch, and a real one outlasts it.
        samples = 0
        cpu = cpu_seconds()
        read = bytes_read()
        started = time.perf_counter()
        minimum = MIN_SECONDS * settings.time_scale if later == "warm" else 0
        while later and (samples == 0 or time.perf_counter() - started < minimum):
            samples += sum(len(labels) for _, labels in epochs())
        rate = samples / (time.perf_counter() - started)
        cpu = cpu_seconds() - cpu
        each = {"cpu_us": 1e6 * cpu, "read_kb": (bytes_read() - read) / 1e3}
        return {"first": first, "rate": rate} | {
            name: n / max(samples, 1) for name, n in each.items()
        }
    finally:
        shutil.rmtree(cache)


def feedline(settings: Settings, tier: str | None, **options: Any) -> Callable[[], Epochs]:
    decode, *rest = fl.recipes.imagenet_train(SIZE)
    data = fl.open(settings.images).map(decode)
    if tier is not None:
        data = data.cache(**{tier: "1TB"})

    def build() -> Epochs:
        # Otherwise a cold epoch would begin with batches that were made warm.
        loader = fl.Loader(
            data.map(rest), BATCH, shuffle=True, prefetch_next_epoch=False, **options
        )
        return lambda: ((batch["image"], batch["label"]) for batch in loader)

    return build


def sample_tf_crop(shape: Any) -> tuple[Any, Any]:
    """Its start and its size."""
    import tensorflow as tf

    return tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )[:2]


def tf_data(settings: Settings, on_disk: bool) -> Callable[[], Epochs]:
    """It resizes without antialiasing, and from disk it shuffles only 1,000 samples at a time."""
    import tensorflow as tf

    paths, labels = map(list, zip(*images.files(settings), strict=True))
    mean = 255 * tf.constant(MEAN)
    scale = 1 / (255 * tf.constant(STD))

    def decode(path: Any, label: Any) -> tuple[Any, Any]:
        return tf.io.decode_jpeg(tf.io.read_file(path), 3), label

    def augment(image: Any, label: Any) -> tuple[Any, Any]:
        start, size = sample_tf_crop(tf.shape(image))
        image = tf.image.resize(tf.slice(image, start, size), [SIZE, SIZE])
        return (tf.image.random_flip_left_right(image) - mean) * scale, label

    def build() -> Epochs:
        data = tf.data.Dataset.from_tensor_slices((paths, labels)).map(decode, CORES)
        data = data.cache(str(settings.scratch / "cache/tf") if on_disk else "")
        data = data.shuffle(1000 if on_disk else len(paths)).map(augment, CORES)
        return data.batch(BATCH).prefetch(2).__iter__

    return build


def ours(name: str, tier: str | None = None, **options: Any) -> Contender:
    options |= {"output": "torch" if OURS else "numpy"}
    return Contender(name, OURS, functools.partial(feedline, tier=tier, **options))


MEMORY = ours("Feedline, memory", "memory")
DISK = ours("Feedline, disk", "disk")
AUTO = ours('Feedline, "auto"', cache="auto")
NONE = ours("Feedline, no cache")
TUNED_TORCH = Contender("tuned torch", TORCH, images.tuned_torch)
TF_MEMORY, TF_DISK = (
    Contender(name, ("tensorflow",), functools.partial(tf_data, on_disk=on_disk))
    for name, on_disk in (("tf.data, memory", False), ("tf.data, disk", True))
)
FIRST = Column("first epoch, samples/s", "first", ",.0f")
LATER = [Column("samples/s", "rate", ",.0f"), Column("CPU us/sample", "cpu_us", ",.0f")]
LATER += [Column("kB from disk/sample", "read_kb", ",.0f"), FIRST]

WORKLOADS = [
    Workload(
        f"cache-{name}",
        f"the image training recipe, {description}",
        functools.partial(measure, later=later),
        LATER if later else [FIRST],
        contenders,
        images.WORKLOAD.absence,
        make_data,
    )
    for name, description, later, contenders in [
        ("memory", "from memory", "warm", [MEMORY, TUNED_TORCH, TF_MEMORY]),
        ("disk", "from disk, in the page cache", "warm", [DISK, AUTO, TUNED_TORCH, TF_DISK]),
        ("cold", "with the page cache dropped", "cold", [AUTO, NONE, TUNED_TORCH, TF_DISK]),
        ("fill", "in the epoch that fills the cache", None, [NONE, MEMORY, DISK, AUTO]),
    ]
]
