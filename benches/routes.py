"""Times each route of the drop-in DataLoader against the routes that could replace it.

The contenders of a case take turns in each round, so that drift in the machine's speed touches
all alike. It prints the medians. CPU time includes the workers'.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import data

from feedline.torch import DataLoader
from harness import CORES, FASHION_MNIST, Settings, cpu_seconds, describe_machine
from workloads.drop_in import Tensors, image_folder

WORKERS = {"num_workers": CORES, "persistent_workers": True}


class Streamed(data.IterableDataset):
    """The samples of a map-style dataset, sharded over the workers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        worker = data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.dataset.__getitem__, range(first, len(self.dataset), stride))


class PerSample(DataLoader):
    """Runs the same native ops in worker processes, as for a partly lowered dataset."""

    def __iter__(self) -> Any:
        with mock.patch("feedline.torch._router._needs_python", return_value="a benchmark"):
            return super().__iter__()


def cases(settings: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    def both(dataset: Any, **options: Any) -> dict[str, Any]:
        return {
            "main thread": DataLoader(dataset, 64, **options),
            "processes": DataLoader(dataset, 64, **options, **WORKERS),
        }

    tiny = Tensors((1, 28, 28), 20, settings)
    photos = image_folder(settings)
    table = data.TensorDataset(torch.rand(len(tiny), 1, 28, 28), torch.arange(len(tiny)))
    native = {
        "native threads": DataLoader(photos, 64, **WORKERS),
        "processes, native ops": PerSample(photos, 64, **WORKERS),
    }
    yield "map-style, ready tensors", both(tiny)
    yield "ImageFolder", native | both(photos, native=False)
    yield "iterable, ready tensors", both(Streamed(tiny))
    yield "iterable, photos", both(Streamed(photos))
    yield "TensorDataset", {"index_select": DataLoader(table, 64)} | both(table, native=False)


def epoch(loader: Any) -> tuple[float, float]:
    """Samples per second, and CPU microseconds per sample."""
    cpu = cpu_seconds()
    started = time.perf_counter()
    samples = sum(len(labels) for _, labels in loader)
    return samples / (time.perf_counter() - started), 1e6 * (cpu_seconds() - cpu) / samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an image folder")
    parser.add_argument("--samples", type=int, default=1024, help="images in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_machine())
    for name, loaders in cases(Settings(args.data, Path(FASHION_MNIST), args.samples)):
        rounds = [list(map(epoch, loaders.values())) for _ in range(1 + args.rounds)]
        print(f"\n{name:28}{'samples/s':>12}{'CPU us/sample':>16}")
        for route, *runs in zip(loaders, *rounds[1:], strict=True):
            rate, cpu = map(statistics.median, zip(*runs, strict=True))
            print(f"  {route:26}{rate:12,.0f}{cpu:16,.1f}")


if __name__ == "__main__":
    main()
