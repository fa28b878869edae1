"""Compares the defaults with the best of a grid of fixed settings.

Each rate is that from the fifth to the seventh second of a new loader. The grid is searched with
shorter runs, and its best three then take turns with the defaults.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import distant
import feedline as fl
from harness import CORES, FASHION_MNIST, Settings, describe_machine
from utilisation import Accelerator
from workloads import images, scans

VARIABLES = {"chunk": "_FEEDLINE_CHUNK_ROWS", "depth": "FEEDLINE_PREFETCH_BATCHES"}
SEARCH = (0.7, 2.0)
FINAL = (5.0, 7.0)


class Case(NamedTuple):
    # Takes the storage options.
    data: Callable[[dict[str, int]], fl.Dataset]
    batch: int
    step: float
    grid: dict[str, list[int]]


def rate(case: Case, setting: dict[str, int], window: tuple[float, float]) -> float:
    for name, variable in VARIABLES.items():
        os.environ[variable] = str(setting.get(name, ""))
    data = case.data({"requests": setting["requests"]} if "requests" in setting else {})
    options = {"workers": setting.get("workers", "auto"), "executor": "thread"}
    with fl.Loader(data, case.batch, shuffle="full", prefetch_next_epoch=True, **options) as one:
        accelerator = Accelerator(case.step)
        batches = 0
        for batch in itertools.chain.from_iterable(itertools.repeat(one)):
            if (now := time.perf_counter() - accelerator.started) >= window[1]:
                return batches * case.batch / (window[1] - window[0])
            batches += now >= window[0]
            if case.step:
                accelerator.train([(None, batch.indices)])
    raise AssertionError("the epochs never end")


def sleep(sample: dict[str, Any]) -> dict[str, Any]:
    time.sleep(sample["cost"])
    return sample


def cases(settings: Settings, url: str) -> dict[str, Case]:
    rng = np.random.default_rng(0)
    count = 200_000
    tail = np.where(rng.random(count) < 0.01, 0.5, rng.lognormal(np.log(0.005), 0.5, count))
    recipe = fl.recipes.imagenet_train(images.SIZE)
    cores = [CORES, 2 * CORES, 4 * CORES]
    return {
        "CPU-bound": Case(
            lambda _: images.repeated(settings).map(recipe),
            16,
            0.0,
            {"workers": [1, *cores], "chunk": [1, 8], "depth": [2, 4, 16]},
        ),
        "latency-bound": Case(
            lambda storage: fl.open(f"{url}/0.tar", storage_options=storage),
            32,
            0.01,
            {"workers": [CORES, 16, 64], "requests": [32, 128, 256, 512, 1024], "depth": [4, 64]},
        ),
        "heavy-tailed": Case(
            lambda _: fl.from_arrays({"cost": tail}).map(sleep),
            24,
            0.008,
            {"workers": [16, 32, 64, 128, 256], "chunk": [1, 4], "depth": [16, 64, 256]},
        ),
    }


def compare(name: str, case: Case, rounds: int) -> None:
    grid = [dict(zip(case.grid, v, strict=True)) for v in itertools.product(*case.grid.values())]
    finalists = [{}, *sorted(grid, key=lambda setting: -rate(case, setting, SEARCH))[:3]]
    turns = [[rate(case, setting, FINAL) for setting in finalists] for _ in range(rounds)]
    own, *others = map(statistics.median, zip(*turns, strict=True))
    best = others.index(max(others)) + 1
    shares = ", ".join(f"{turn[0] / turn[best]:.0%}" for turn in turns)
    print(f"{name}: the defaults give {own:,.0f} samples/s, {own / max(others):.1%} of the best")
    print(f"    of {len(grid)} settings, {finalists[best]}; by round {shares}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an image folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", help="a part of a workload's name")
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as name:
        (shards := Path(name, "shards")).mkdir()
        os.environ["FEEDLINE_CACHE_DIR"] = f"{name}/cache"
        scans.write_tar(shards / "0.tar", ((n, bytes(40_000)) for n in range(40_000)))
        with distant.store(shards, delay=0.1) as url:
            for title, case in cases(Settings(args.data, Path(FASHION_MNIST), 5000), url).items():
                if (args.only or "") in title:
                    compare(title, case, args.rounds)


if __name__ == "__main__":
    main()
