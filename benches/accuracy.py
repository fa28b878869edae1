"""Trains the Fashion-MNIST example with one class made slow, in order and out of order."""

import re
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/fashion_mnist.py"
SHIRTS = "6"
SEEDS = "012"


def accuracy(*options: str) -> float:
    command = [sys.executable, EXAMPLE, "--slow-class", SHIRTS, *options, *sys.argv[1:]]
    return float(re.findall(r"([\d.]+)%", subprocess.check_output(command, text=True))[-1])


def main() -> None:
    for name, order in {"in order": [], "out of order": ["--out-of-order"]}.items():
        found = [accuracy("--seed", seed, *order) for seed in SEEDS]
        print(f"{name:12} mean {statistics.fmean(found):.2f}% of {found}", flush=True)


if __name__ == "__main__":
    main()
