"""Measures what must not grow with the data: the start of a plan, and the answer to Ctrl-C."""

import argparse
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

import feedline as fl
import scale


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def plan_start(samples: int) -> None:
    data = fl.from_arrays({"nothing": np.zeros((samples, 0))})
    before = resident_bytes()
    started = time.perf_counter()
    loader = fl.Loader(data, 256, shuffle=True, rank=3, world_size=8)
    next(iter(loader))
    seconds = time.perf_counter() - started
    grown = resident_bytes() - before
    print(f"{samples:>13,} samples: first batch in {seconds * 1e3:.2f} ms, {grown / 1e6:+.1f} MB")


def ctrl_c(name: str, wait: Callable[[], object]) -> None:
    delays = []
    sent = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    for attempt in range(20):
        try:
            threading.Timer(0.02 + 0.003 * attempt, interrupt).start()
            while True:
                wait()
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - sent[-1])
    print(f"Ctrl-C while {name}: answered within {max(delays) * 1e3:.0f} ms, at worst of 20")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10**6)
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for samples in (10**6, 10**9, 10**12):
        plan_start(samples)
    with tempfile.TemporaryDirectory() as root:
        scale.files(Path(root), args.files)
        ctrl_c("opening a large folder", lambda: fl.open(root))

    images = fl.from_arrays({"image": np.zeros((1, 3000, 3000, 3), np.uint8)}).select([0] * 4096)
    busy = images.map(fl.ops.Resize((8, 8)))
    stuck = images.map(lambda sample: time.sleep(1) or sample)
    ctrl_c("workers are busy", lambda: list(fl.Loader(busy, 4096)))
    slow = images.map(fl.ops.CenterCrop(8), lambda sample: time.sleep(0.02) or sample)
    ctrl_c("working without workers", lambda: list(fl.Loader(slow, 256, workers=0)))
    ctrl_c("callables are blocked", lambda: list(fl.Loader(stuck, 1)))


if __name__ == "__main__":
    main()
