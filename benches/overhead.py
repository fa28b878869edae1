"""What measuring costs: a loader with and one without take short turns, so that drift cancels."""

import argparse
import os
import statistics
import time
from pathlib import Path

from harness import CORES, FASHION_MNIST, Epochs, Settings
from workloads import images, small_samples

# A new pair every so many turns, since a loader's threads and buffers may be lucky for good.
PAIRS, TURNS, TURN_SECONDS = 10, 12, 0.25


def rate(epochs: Epochs) -> float:
    samples, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < TURN_SECONDS:
        samples += sum(len(labels) for _, labels in epochs())
    # What the loader prefetches meanwhile must not fall into the other's turn.
    time.sleep(0.2 if seconds / samples > 1e-4 else 0.005)
    return samples / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an image folder")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    args = parser.parse_args()
    settings = Settings(args.data, args.fashion_mnist, samples=800)
    for module in (images, small_samples):
        if reason := module.WORKLOAD.absence(settings):
            print(f"{module.WORKLOAD.name}: skipped, {reason}")
            continue
        costs = []
        for pair in range(PAIRS):
            loaders = {}
            for switch in ("01", "10")[pair % 2]:
                os.environ["FEEDLINE_MEASURE"] = switch
                rate(loaders.setdefault(switch, module.feedline(settings, CORES)()))
            for turn in range(TURNS):
                rates = {switch: rate(loaders[switch]) for switch in ("01", "10")[turn % 2]}
                costs.append(1 - rates["1"] / rates["0"])
        low, median, high = statistics.quantiles(costs)
        error = (high - low) / len(costs) ** 0.5
        print(f"{module.WORKLOAD.name}: measuring costs {median:.1%}, give or take {error:.1%}")


if __name__ == "__main__":
    main()
