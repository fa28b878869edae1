"""What `workers="auto"` does on threads whose transforms block or compute, and with a slow loop."""

import hashlib
import itertools
import time
from collections.abc import Callable

import feedline as fl
from harness import CORES

SECONDS = 4.0
BLOCK = bytes(4 << 20)


def hold_the_gil() -> None:
    for _ in range(100_000):
        pass


def observe(name: str, work: Callable[[], object], step_seconds: float = 0.0) -> None:
    data = fl.from_python(range(10**6)).map(lambda sample: (work(), sample)[1])
    with fl.Loader(data, 8, executor="thread") as loader:
        batches = iter(loader)
        # The first pass lets the pool settle.
        for _ in range(2):
            started = time.perf_counter()
            cpu = time.process_time()
            steps = itertools.count()
            while (seconds := time.perf_counter() - started) < SECONDS:
                next(batches)
                next(steps)
                time.sleep(step_seconds)
        rate = 8 * next(steps) / seconds
        cores = (time.process_time() - cpu) / seconds
        stats = loader.stats()
    print(f"{name:34} {stats['workers']:7} {stats['peak_workers']:5} {rate:10,.0f} {cores:11.3f}")


def main() -> None:
    print(f"{f'{CORES} cores':34} workers  peak  samples/s  cores used")
    observe("20 ms asleep", lambda: time.sleep(0.02))
    observe("20 ms asleep, a 20 ms step", lambda: time.sleep(0.02), 0.02)
    observe("20 ms asleep, a 200 ms step", lambda: time.sleep(0.02), 0.2)
    observe("computing without the GIL", lambda: hashlib.sha256(BLOCK))
    observe("computing with the GIL", hold_the_gil)


if __name__ == "__main__":
    main()
