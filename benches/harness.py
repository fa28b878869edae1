"""What a workload is, and how one contender is measured."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
LEAST_SECONDS = 2.0
MEMORY_INTERVAL_SECONDS = 0.1

# Each call is one epoch, and gives each batch's images and labels.
Epochs = Callable[[], Iterable[tuple[Any, Any]]]


class Settings(NamedTuple):
    images: Path | None
    fashion_mnist: Path
    samples: int


class Contender(NamedTuple):
    name: str
    # Imported before the clock starts.
    modules: tuple[str, ...]
    # Opens the data, untimed, and returns the timed function that builds the loader.
    prepare: Callable[[Settings], Callable[[], Epochs]]

    def absence(self) -> str | None:
        missing = [name for name in self.modules if not is_installed(name)]
        return f"skipped: {missing[0]} is not installed (make peers)" if missing else None


class Workload(NamedTuple):
    name: str
    description: str
    # The first batch's float32 images must have this shape, so that all do the same job.
    shape: tuple[int, ...]
    absence: Callable[[Settings], str | None]
    # Feedline comes first; the others are compared with it.
    contenders: list[Contender]


class Measurement(NamedTuple):
    rate: float
    cpu_seconds_per_sample: float
    first_batch_seconds: float
    memory_bytes: float


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def measure(workload: Workload, contender: Contender, settings: Settings) -> Measurement:
    """A first epoch gives the start-up time and the memory; later ones give the speed."""
    for module in contender.modules:
        importlib.import_module(module)
    build = contender.prepare(settings)
    before = _memory()

    started = time.perf_counter()
    epochs = build()
    batches = iter(epochs())
    images, labels = next(batches)
    first_batch = time.perf_counter() - started
    found = tuple(images.shape), str(images.dtype).removeprefix("torch."), len(labels)
    if found != (workload.shape, "float32", workload.shape[0]):
        raise RuntimeError(f"its first batch is {found}")
    del images
    peak, checked = _memory(), time.perf_counter()
    for _ in batches:
        if time.perf_counter() - checked > MEMORY_INTERVAL_SECONDS:
            peak, checked = max(peak, _memory()), time.perf_counter()

    samples, cpu, started = 0, _cpu_seconds(), time.perf_counter()
    while (seconds := time.perf_counter() - started) < LEAST_SECONDS:
        for _, labels in epochs():
            samples += len(labels)
    cpu = _cpu_seconds() - cpu
    return Measurement(samples / seconds, cpu / samples, first_batch, max(peak - before, 0))


def _total(read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


def _cpu_seconds() -> float:
    return _total(lambda process: sum(process.cpu_times()[:4]))


def _memory() -> float:
    """Proportional set size, so that pages shared with worker processes count once."""
    return _total(lambda process: getattr(info := process.memory_full_info(), "pss", info.rss))


def describe_machine() -> str:
    cpu = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    versions = []
    for name in (
        "feedline",
        "numpy",
        "pillow",
        "torch",
        "torchvision",
        "spdl",
        "nvidia-dali-cuda120",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return f"{CORES} cores of {cpu}; Python {platform.python_version()}, {', '.join(versions)}"
