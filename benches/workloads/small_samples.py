"""Fashion-MNIST from memory, where a loader's own overhead is all there is to measure."""

import functools
import gzip
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
import throughput
from harness import CORES, Contender, Epochs, Settings, Workload

BATCH = 256
MEAN = 0.286
STD = 0.353
SCALE = np.float32(1 / (255 * STD))
BIAS = np.float32(-MEAN / STD)


def images_file(settings: Settings) -> Path:
    return settings.fashion_mnist / "train-images-idx3-ubyte.gz"


def arrays(settings: Settings) -> tuple[Any, Any]:
    def read(path: Path, header: int) -> Any:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    labels = read(settings.fashion_mnist / "train-labels-idx1-ubyte.gz", 8).astype(np.int64)
    return read(images_file(settings), 16).reshape(-1, 1, 28, 28).copy(), labels


def feedline(settings: Settings, workers: int) -> Callable[[], Epochs]:
    data = fl.open(images_file(settings)).map(fl.ops.Normalize(MEAN, STD))

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, workers=workers)
        return lambda: ((batch["image"], batch["label"]) for batch in loader)

    return build


def numpy_indexing(settings: Settings, normalized_once: bool) -> Callable[[], Epochs]:
    """Fancy indexing, normalising in place into a reused buffer; or of a float32 copy of all."""
    images, labels = arrays(settings)
    if normalized_once:
        images = images * SCALE + BIAS
    rng = np.random.default_rng(0)
    buffer = np.empty((BATCH, 1, 28, 28), np.float32)

    def normalize(pixels: Any) -> Any:
        batch = buffer[: len(pixels)]
        batch[...] = pixels
        batch *= SCALE
        batch += BIAS
        return batch

    def epoch() -> Iterator[tuple[Any, Any]]:
        order = rng.permutation(len(labels))
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            yield images[rows] if normalized_once else normalize(images[rows]), labels[rows]

    return lambda: epoch


def torch_getitems(settings: Settings) -> Callable[[], Epochs]:
    """torch's DataLoader at its fastest here: whole batches by `__getitems__`, and no workers."""
    import torch

    images, labels = map(torch.from_numpy, arrays(settings))

    class Batched:
        def __len__(self) -> int:
            return len(labels)

        def __getitems__(self, indices: list[int]) -> tuple[Any, Any]:
            rows = torch.tensor(indices)
            return images.index_select(0, rows).float().mul_(SCALE).add_(BIAS), labels[rows]

    loader = functools.partial(torch.utils.data.DataLoader, shuffle=True, collate_fn=lambda b: b)
    return lambda: loader(Batched(), BATCH).__iter__


WORKLOAD = Workload(
    "small",
    f"Fashion-MNIST, shuffled and normalised to float32; batch {BATCH}",
    functools.partial(throughput.measure, (BATCH, 1, 28, 28)),
    throughput.COLUMNS,
    [
        Contender("Feedline", (), functools.partial(feedline, workers=CORES)),
        Contender("NumPy indexing", (), functools.partial(numpy_indexing, normalized_once=False)),
        Contender(
            "NumPy, float32 copy", (), functools.partial(numpy_indexing, normalized_once=True)
        ),
        Contender("Feedline, 1 thread", (), functools.partial(feedline, workers=1)),
        Contender("torch __getitems__", ("torch",), torch_getitems),
    ],
    lambda settings: None if images_file(settings).exists() else f"no {images_file(settings)}",
)
