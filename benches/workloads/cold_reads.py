"""Large records that are not in the page cache, beside what fio gets from the same files."""

import functools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable

import numpy as np

import feedline as fl
from harness import Column, Contender, Figures, Settings, Workload, bytes_read
from workloads import scans

# The size of MLPerf Storage's CosmoFlow records.
RECORD_BYTES = 2_828_486
BATCH = 4
SHARDS = 16
FIO = {
    "fio, direct, 64 x 1 MB": "--direct=1 --ioengine=io_uring --iodepth=64 --bs=1m",
    "fio, direct, 32 x 512 kB": "--direct=1 --ioengine=libaio --iodepth=32 --bs=512k",
    "fio, direct, 64 x 2 MB": "--direct=1 --ioengine=libaio --iodepth=64 --bs=2m",
    "fio, page cache": "--ioengine=io_uring --iodepth=64 --bs=2m",
}


def make_data(settings: Settings) -> None:
    (folder := settings.scratch / "shards").mkdir()
    rng = np.random.default_rng(0)
    each = max(settings.samples // 50, 1)
    for shard in range(SHARDS):
        numbers = range(shard * each, (shard + 1) * each)
        scans.write_tar(folder / f"{shard:03}.tar", ((n, rng.bytes(RECORD_BYTES)) for n in numbers))
    os.sync()


def measure(contender: Contender, settings: Settings) -> Figures:
    read_all = contender.prepare(settings)
    paths = scans.shards(settings)
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    size = sum(map(os.path.getsize, paths))
    before = bytes_read()
    rate = read_all()
    return {"rate": rate / 1e9, "share": (bytes_read() - before) / size}


def feedline(settings: Settings) -> Callable[[], float]:
    data = scans.open_shards(settings)

    def read_all() -> float:
        started = time.perf_counter()
        loader = fl.Loader(data, BATCH, shuffle=True, prefetch_next_epoch=False)
        size = sum(len(blob) for batch in loader for blob in batch["bin"])
        return size / (time.perf_counter() - started)

    return read_all


def fio(settings: Settings, options: str) -> Callable[[], float]:
    command = ["fio", "--name=read", "--readonly", "--output-format=json", "--rw=randread"]
    command += [f"--filename={':'.join(scans.shards(settings))}", *options.split()]
    return lambda: json.loads(subprocess.check_output(command))["jobs"][0]["read"]["bw_bytes"]


WORKLOAD = Workload(
    "cold-reads",
    f"{RECORD_BYTES / 1e6:.1f} MB records in tar shards, shuffled, with the page cache dropped",
    measure,
    [Column("GB/s", "rate", ".2f"), Column("read from disk", "share", ".0%")],
    [
        Contender("Feedline", (), feedline),
        *(Contender(name, (), functools.partial(fio, options=how)) for name, how in FIO.items()),
    ],
    lambda _: None if shutil.which("fio") else "fio is not installed",
    make_data,
)
