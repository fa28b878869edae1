"""What measuring costs: a loader with and one without take short turns, so that drift cancels."""

import argparse
import os
import statistics
import time
from pathlib import Path

import feedline as fl
from harness import CORES, FASHION_MNIST, Epochs, Settings
from workloads import images, small_samples

# A new pair every so many turns, since a loader's threads and buffers may be lucky for good.
PAIRS = 10
TURNS = {"images": 12, "small": 80}


def rate(epochs: Epochs) -> float:
    """Of one epoch."""
    started = time.perf_counter()
    samples = sum(len(labels) for _, labels in epochs())
    return samples / (time.perf_counter() - started)


def build(name: str, settings: Settings) -> Epochs:
    """Neither loader works during the other's turn."""
    if name == "images":
        data = images.repeated(settings).map(fl.recipes.imagenet_train(images.SIZE))
        size = images.BATCH
    else:
        normalize = fl.ops.Normalize(small_samples.MEAN, small_samples.STD)
        data = fl.open(small_samples.images_file(settings)).map(normalize)
        size = small_samples.BATCH
    loader = fl.Loader(data, size, shuffle=True, workers=CORES, prefetch_next_epoch=False)
    return lambda: ((batch["image"], batch.indices) for batch in loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an image folder")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    args = parser.parse_args()
    settings = Settings(args.data, args.fashion_mnist, samples=400)
    for module in (images, small_samples):
        if reason := module.WORKLOAD.absence(settings):
            print(f"{module.WORKLOAD.name}: skipped, {reason}")
            continue
        costs = []
        for pair in range(PAIRS):
            loaders = {}
            for switch in ("01", "10")[pair % 2]:
                os.environ["_FEEDLINE_MEASURE"] = switch
                rate(loaders.setdefault(switch, build(module.WORKLOAD.name, settings)))
            for turn in range(TURNS[module.WORKLOAD.name]):
                rates = {switch: rate(loaders[switch]) for switch in ("01", "10")[turn % 2]}
                costs.append(1 - rates["1"] / rates["0"])
        low, median, high = statistics.quantiles(costs)
        error = (high - low) / len(costs) ** 0.5
        print(f"{module.WORKLOAD.name}: measuring costs {median:.1%}, give or take {error:.1%}")


if __name__ == "__main__":
    main()
