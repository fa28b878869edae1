"""The seconds of training until 88% on Fashion-MNIST, with fixed batch sizes and an adaptive one.

Each fixed size has its best of several learning rates, found on another seed. The adaptive one
starts from the smallest size, with that size's rate. Testing is not timed.
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

import feedline as fl
from feedline import ops
from feedline.torch import AdaptiveBatchSize
from harness import FASHION_MNIST, describe_machine

SIZES = (32, 64, 128, 256, 512, 1024, 2048)
RATES = (0.0005, 0.001, 0.002, 0.004)
TARGET = 0.88
TEST_EVERY = 8192
MAX_SECONDS = 20.0


def network() -> nn.Module:
    hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def train(
    folder: Path, size: int, rate: float, adapts: bool, seed: int, limit: float = MAX_SECONDS
) -> tuple[float, int]:
    """The seconds, which are infinite if it takes too long, and the last batch size."""
    normalize = ops.Normalize(mean=0.286, std=0.353)
    data = fl.open(folder / "train-images-idx3-ubyte.gz").map(normalize)
    test_data = fl.open(folder / "t10k-images-idx3-ubyte.gz").map(normalize)
    test = next(iter(fl.Loader(test_data, len(test_data), output="torch")))
    loader = fl.Loader(data, size, shuffle=True, seed=seed, last="drop", output="torch")
    torch.manual_seed(seed)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    stepper = AdaptiveBatchSize(loader, optimizer, SIZES[-1]) if adapts else optimizer
    seconds = 0.0
    untested = 0
    started = time.perf_counter()
    while seconds < min(limit, MAX_SECONDS):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            stepper.step()
            if (untested := untested + len(batch.indices)) >= TEST_EVERY:
                seconds = seconds + time.perf_counter() - started
                untested = 0
                with torch.no_grad():
                    right = model(test["image"]).argmax(1) == test["label"]
                if right.float().mean() >= TARGET:
                    return seconds, loader.batch_size
                started = time.perf_counter()
    return math.inf, loader.batch_size


def best_rate(folder: Path, size: int) -> float:
    times: dict[float, float] = {}
    for rate in RATES:
        limit = min(times.values(), default=MAX_SECONDS)
        times[rate] = train(folder, size, rate, False, 99, limit)[0]
    print(size, {rate: round(time, 1) for rate, time in times.items()}, file=sys.stderr)
    return min(times, key=times.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs=len(SIZES), help="in place of the search")
    args = parser.parse_args()
    folder = args.fashion_mnist
    print(describe_machine())
    # Values so small that a CPU handles them slowly pile up in Adam's averages.
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    rates = args.rates or [best_rate(folder, size) for size in SIZES]
    runs = [(size, rate, False) for size, rate in zip(SIZES, rates, strict=True)]
    runs.append((SIZES[0], rates[0], True))
    rounds = [[train(folder, *run, seed) for run in runs] for seed in range(args.seeds)]
    for (size, rate, adapts), results in zip(runs, zip(*rounds, strict=True), strict=True):
        times = sorted(time for time, _ in results)
        sizes = sorted(size for _, size in results)
        name = f"adaptive, from {size} to {sizes[0]}-{sizes[-1]}" if adapts else size
        spread = f"{statistics.median(times):.1f} s ({times[0]:.1f}-{times[-1]:.1f})"
        print(f"{name}, at a learning rate of {rate}: {spread}")


if __name__ == "__main__":
    main()
