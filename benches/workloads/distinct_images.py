"""The image recipe's first and later epochs on distinct files, beside peers without antialiasing.

That spares them work, and gives rougher pixels than Feedline's or torchvision's.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from harness import CORES, Contender, Epochs, Settings, Workload
from workloads import cached_images, images
from workloads.images import BATCH, MEAN, SIZE, STD


def opencv_loading() -> Callable[[str], Any]:
    """OpenCV has the quickest resize without antialiasing."""
    import cv2
    import torch

    cv2.setNumThreads(0)

    def load(path: str) -> Any:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        top, left, height, width = images.sample_crop(*image.shape[:2])
        image = cv2.resize(image[top : top + height, left : left + width], (SIZE, SIZE))
        planes = np.empty((3, SIZE, SIZE), np.uint8)
        cv2.split(cv2.flip(image, 1) if random.random() < 0.5 else image, list(planes))
        return torch.from_numpy(planes)

    return load


def spdl(settings: Settings) -> Callable[[], Epochs]:
    return images.spdl(settings, opencv_loading())


def grain(settings: Settings) -> Callable[[], Epochs]:
    """Threads that each make a whole batch, so that nothing crosses between processes."""
    import grain

    samples = images.files(settings)
    load = opencv_loading()

    def build() -> Epochs:
        normalize = images.normalizing(buffers=CORES + 4)

        def make_batch(rows: list[tuple[str, int]]) -> tuple[Any, Any]:
            return normalize([load(path) for path, _ in rows]), np.array([row[1] for row in rows])

        def epoch() -> Any:
            data = grain.MapDataset.source(samples).shuffle(random.getrandbits(31))
            options = grain.ReadOptions(num_threads=CORES, prefetch_buffer_size=CORES + 2)
            return data.batch(BATCH, batch_fn=make_batch).to_iter_dataset(options)

        return epoch

    return build


def tf_data(settings: Settings) -> Callable[[], Epochs]:
    """It decodes only the crop, with the fast and inexact transform, and leaves channels last."""
    import tensorflow as tf

    paths, labels = map(list, zip(*images.files(settings), strict=True))
    # Broadcasting three numbers over the last axis is slow.
    mean, std = (np.tile(np.float32(own) * 255, (SIZE, SIZE, 1)) for own in (MEAN, STD))

    def load(path: Any, label: Any) -> tuple[Any, Any]:
        file = tf.io.read_file(path)
        start, size = cached_images.sample_tf_crop(tf.image.extract_jpeg_shape(file))
        window = tf.concat([start[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(file, window, 3, dct_method="INTEGER_FAST")
        image = tf.image.random_flip_left_right(tf.image.resize(image, [SIZE, SIZE]))
        return (image - mean) * (1 / std), label

    def build() -> Epochs:
        data = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths))
        return data.map(load, CORES, deterministic=False).batch(BATCH).prefetch(2).__iter__

    return build


def make_subsampled(settings: Settings) -> None:
    """As most cameras and web sites write them."""
    for number, path in enumerate(dict(images.files(settings))):
        (folder := settings.scratch / f"subsampled/{number:04}").mkdir(parents=True)
        with Image.open(path) as image:
            image.convert("RGB").save(folder / "0.jpg", quality=90, subsampling="4:2:0")
    cached_images.make_data(settings._replace(images=settings.scratch / "subsampled"))


WORKLOADS = [
    Workload(
        name,
        f"the image training recipe on {files}; only Feedline and torch antialias",
        functools.partial(cached_images.measure, later=later),
        [*cached_images.LATER[:2], cached_images.FIRST._replace(has_lead=True)],
        [
            cached_images.NONE._replace(name="Feedline"),
            cached_images.TUNED_TORCH,
            Contender("DALI (CPU)", ("nvidia.dali",), functools.partial(images.dali, smooth=False)),
            Contender("SPDL", ("torch", "cv2", "spdl.pipeline"), spdl),
            Contender("tf.data", ("tensorflow",), tf_data),
            Contender("Grain", ("torch", "cv2", "grain"), grain),
        ],
        images.WORKLOAD.absence,
        make_data,
    )
    for name, files, later, make_data in [
        ("images-distinct", "distinct copies of the files", "warm", cached_images.make_data),
        ("images-cold", "distinct copies, page cache dropped", "cold", cached_images.make_data),
        ("images-420", "distinct copies with 4:2:0 subsampling", "warm", make_subsampled),
    ]
]
