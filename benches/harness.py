"""What a workload is, and what its measurements read of the process."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"

# Each call is one epoch, and gives each batch's images and labels.
Epochs = Callable[[], Iterable[tuple[Any, Any]]]
Figures = dict[str, float]


class Settings(NamedTuple):
    images: Path | None
    fashion_mnist: Path
    samples: int
    kits19: Path | None = None
    scratch: Path = Path()
    # The round, which seeds the workloads that are random.
    seed: int = 0
    # Shortens the workloads that sleep, to try the harness.
    time_scale: float = 1.0
    tokenizer: Path | None = None


class Contender(NamedTuple):
    name: str
    # Imported before the clock starts.
    modules: tuple[str, ...]
    # Opens the data, untimed, and returns the timed function that builds the loader.
    prepare: Callable[[Any], Callable[[], Epochs]]

    def absence(self) -> str | None:
        missing = [name for name in self.modules if not is_installed(name)]
        return f"skipped: {missing[0]} is not installed (make peers)" if missing else None


class Column(NamedTuple):
    title: str
    figure: str
    format: str
    summary: Callable[[Iterable[float]], float] = statistics.median
    # Whether Feedline's lead follows it, as it always follows the first column.
    has_lead: bool = False


class Workload(NamedTuple):
    name: str
    description: str
    measure: Callable[[Contender, Settings], Figures]
    # The first is the headline, by which Feedline's lead is reckoned.
    columns: list[Column]
    # Feedline comes first; the others are compared with it.
    contenders: list[Contender]
    absence: Callable[[Settings], str | None] = lambda _: None
    # Writes what data the workload needs into the scratch folder, before the first round.
    make_data: Callable[[Settings], None] = lambda _: None


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _total(read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


def cpu_seconds() -> float:
    return _total(lambda process: sum(process.cpu_times()[:4]))


def memory() -> float:
    """Proportional set size, so that pages shared with worker processes count once."""
    return _total(lambda process: getattr(info := process.memory_full_info(), "pss", info.rss))


def bytes_read() -> float:
    """From storage, not from the page cache."""
    return _total(lambda process: process.io_counters().read_bytes)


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
        "torchdata",
        "spdl",
        "nvidia-dali-cuda120",
        "pyarrow",
        "webdataset",
        "datasets",
        "datasketch",
        "rensa",
        "tokenizers",
        "transformers",
        "tensorflow-cpu",
        "grain",
        "ray",
        "opencv-python-headless",
        "timm",
        "open_clip_torch",
        "albumentations",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return f"{CORES} cores of {cpu}; Python {platform.python_version()}, {', '.join(versions)}"
