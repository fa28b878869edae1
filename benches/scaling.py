"""Compares two worker threads with one, in short turns so that the machine's drift cancels out.

Two unrelated one-thread loaders, run at once, show how much the machine itself allows.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import FASHION_MNIST, Epochs, Settings
from workloads import images, small_samples

TURNS = 25
TURN_SECONDS = 0.5


def rate(epochs: Epochs) -> float:
    # An untimed epoch uses up what was prefetched, and lets the other loaders finish prefetching.
    for _ in epochs():
        pass
    samples = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < TURN_SECONDS:
        samples += sum(len(labels) for _, labels in epochs())
    return samples / seconds


def compare(name: str, one: Epochs, another: Epochs, two: Epochs) -> None:
    threads = []
    unrelated = []
    with ThreadPoolExecutor(2) as pool:
        list(map(rate, [one, another, two]))
        for _ in range(TURNS):
            alone = rate(one)
            threads.append(rate(two) / alone)
            unrelated.append(sum(pool.map(rate, [one, another])) / alone)
    low, median, high = statistics.quantiles(threads)
    print(
        f"{name}: two threads give {median:.2f}x one (quartiles {low:.2f} and {high:.2f}); "
        f"two unrelated loaders give {statistics.median(unrelated):.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an image folder")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    args = parser.parse_args()
    settings = Settings(args.data, args.fashion_mnist, samples=800)
    for module in (images, small_samples):
        if reason := module.WORKLOAD.absence(settings):
            print(f"{module.WORKLOAD.name}: skipped, {reason}")
        else:
            compare(module.WORKLOAD.name, *(module.feedline(settings, n)() for n in (1, 1, 2)))


if __name__ == "__main__":
    main()
