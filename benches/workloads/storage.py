"""`feedline bench storage` beside torch's DataLoader and fio, on the files that it writes."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness import Column, Contender, Figures, Settings, Workload

# Each workload's batch size, and the bytes of its records.
SHAPES = {"unet3d": (7, 146_600_628), "resnet50": (400, 114_660), "cosmoflow": (1, 2_828_486)}
BYTES_A_SAMPLE = 1_000_000
# Its jobs, the reads that each has in flight, and their size.
FIO = [(2, 2, "1m"), (4, 4, "512k"), (4, 16, "1m")]


def command(name: str, settings: Settings) -> dict[str, Any]:
    """`--samples` sets the size of the data, at a megabyte each."""
    batch, record = SHAPES[name]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    scale = settings.samples * BYTES_A_SAMPLE / max(500 * batch * record, 5 * memory)
    options = ["--workload", name, "--scale", str(scale), "--epochs", "1", "--json"]
    bench = [sys.executable, "-m", "feedline", "bench", "storage", settings.scratch]
    return json.loads(subprocess.check_output([*bench, *options]))


def paths(settings: Settings) -> list[Path]:
    return sorted(settings.scratch.glob("feedline-bench-*/[0-9]*"))


def drop_from_page_cache(settings: Settings) -> None:
    for path in paths(settings):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(contender: Contender, settings: Settings) -> Figures:
    drop_from_page_cache(settings)
    return {"rate": contender.prepare(settings)() / 1e9}


def records(path: Path) -> Iterator[Any]:
    """Neither parsed nor checked, which Feedline's are."""
    if path.suffix == ".npz":
        yield np.load(path)["x"]
        return
    with path.open("rb", buffering=1 << 20) as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little") + 4)


def torch_loader(settings: Settings, name: str, workers: int) -> Callable[[], float]:
    """As in MLPerf's own reader, the workers return nothing of what they have read."""
    from torch.utils import data

    files = list(np.random.default_rng(settings.seed).permutation(paths(settings)))

    class Sizes(data.IterableDataset):
        def __iter__(self) -> Iterator[int]:
            own = files[data.get_worker_info().id :: workers]
            return (len(record) for path in own for record in records(path))

    loader = data.DataLoader(Sizes(), SHAPES[name][0], num_workers=workers, persistent_workers=True)

    def read_all() -> float:
        # The first epoch starts the workers.
        for _ in range(2):
            drop_from_page_cache(settings)
            started = time.perf_counter()
            size = sum(int(batch.sum()) for batch in loader)
        return size / (time.perf_counter() - started)

    return read_all


def fio(settings: Settings, jobs: int, options: str) -> Callable[[], float]:
    common = "--readonly --output-format=json --group_reporting --rw=read --direct=1"
    common += f" --ioengine=libaio --file_service_type=sequential --openfiles=8 {options}"
    run = ["fio", *common.split()]
    files = paths(settings)
    for job in range(jobs):
        # One option holds at most 4,096 characters.
        run += [f"--name={job}", *(f"--filename={path.name}" for path in files[job::jobs])]

    def read_all() -> float:
        text = subprocess.check_output(run, text=True, cwd=files[0].parent)
        return json.loads(text[text.index("{") :])["jobs"][0]["read"]["bw_bytes"]

    return read_all


def workload(name: str) -> Workload:
    def feedline(settings: Settings) -> Callable[[], float]:
        return lambda: command(name, settings)["most_bytes_per_second"]

    def with_torch(workers: int) -> Contender:
        prepare = functools.partial(torch_loader, name=name, workers=workers)
        return Contender(f"torch, {workers} workers", ("torch",), prepare)

    def with_fio(jobs: int, depth: int, size: str) -> Contender:
        prepare = functools.partial(fio, jobs=jobs, options=f"--iodepth={depth} --bs={size}")
        return Contender(f"fio, {jobs} x {depth} x {size}", (), prepare)

    return Workload(
        f"storage-{name}",
        f"MLPerf Storage's {name} files, from the disk, with no steps to wait for",
        measure,
        [Column("GB/s", "rate", ".2f")],
        [
            Contender("Feedline", (), feedline),
            *map(with_torch, (2, 4, 16)),
            *(with_fio(*setup) for setup in FIO if shutil.which("fio")),
        ],
        make_data=lambda settings: command(name, settings) and None,
    )


WORKLOADS = [workload(name) for name in SHAPES]
