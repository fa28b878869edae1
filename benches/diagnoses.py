"""Plants bottlenecks, applies each diagnosis's first recommendation, and compares the gains.

It also tries the doctor's plan for two cores from a run on one, and its baseline.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import distant
import feedline as fl
from harness import FASHION_MNIST, Settings, describe_machine
from utilisation import Accelerator
from workloads import remote_images

SECONDS = 4.0
NAMES = f"{{000..{remote_images.SHARDS - 1:03}}}.tar"
CROPS = range(224, 640, 32)


class Plant(NamedTuple):
    expected: str
    # Takes the storage options.
    data: Callable[[dict[str, Any]], fl.Dataset]
    options: dict[str, Any]
    step: float
    storage: dict[str, Any] | None = None


def count_up(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"sum": sum(n * n for n in range(30_000))}


def sleep(sample: dict[str, Any]) -> dict[str, Any]:
    time.sleep(sample["cost"])
    return sample | {"features": np.zeros(25_000, np.float32)}


def plants(shards: Path, narrow: str, far: str) -> dict[str, Plant]:
    def images(root: object) -> Callable[[dict[str, Any]], fl.Dataset]:
        recipe = fl.recipes.imagenet_train(224)
        return lambda storage: fl.open(f"{root}/{NAMES}", storage_options=storage).map(recipe)

    def costing(costs: Any, transform: Any = sleep) -> Callable[[dict[str, Any]], fl.Dataset]:
        return lambda _: fl.from_arrays({"cost": costs}).map(transform)

    even = np.full(100_000, 0.01)
    uneven = np.where(np.random.default_rng(0).random(100_000) < 0.004, 2.0, 0.002)
    # With a small window, a short run is not all spent on what was read ahead at its start.
    batches = {"batch_size": 64, "shuffle": fl.BlockShuffle(window="40MB")}
    return {
        "slow storage": Plant("storage", images(narrow), batches, 0.01),
        "slow storage, 4 requests": Plant("storage", images(far), batches, 0.06, {"requests": 4}),
        "slow decode": Plant("compute", images(shards), batches, 0.005),
        "GIL-bound callable": Plant("gil", costing(even, count_up), {"batch_size": 32}, 0.01),
        "a few slow samples": Plant("slow_samples", costing(uneven), {"batch_size": 16}, 0.01),
        "too little memory": Plant(
            "memory", costing(even), {"batch_size": 8, "memory": "1MB"}, 0.004
        ),
        "slow consumer": Plant("loop", images(shards), batches, 0.1),
    }


def train(plant: Plant, change: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """The rate by this script's own clock after a third of the run, and the diagnosis."""
    storage = (plant.storage or {}) | change.get("storage_options", {})
    options = {"executor": "thread"} | plant.options
    options |= {k: v for k, v in change.items() if k != "storage_options"}
    data = plant.data({name: value for name, value in storage.items() if value is not None})
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEEDLINE_CACHE_DIR"] = cache
        with fl.Loader(data, **options) as loader:
            if "cache" in change:
                all(True for _ in loader)
            read_before = psutil.Process().io_counters().read_bytes
            accelerator = Accelerator(plant.step)
            progress = []
            seconds = SECONDS * {"slow_samples": 3, "storage": 2}.get(plant.expected, 1)
            if "cache" in change:
                # The disk is still writing the first epoch when the second begins.
                seconds = 3 * SECONDS
            while not progress or progress[-1][0] < seconds:
                for batch in loader:
                    progress.append((time.perf_counter() - accelerator.started, len(batch.indices)))
                    if progress[-1][0] >= seconds:
                        break
                    accelerator.train([(None, batch.indices)])
            later = [point for point in progress if point[0] > seconds / 3]
            rate = sum(rows for _, rows in later[1:]) / (later[-1][0] - later[0][0])
            if "cache" in change:
                read = (psutil.Process().io_counters().read_bytes - read_before) / 1e6
                print(f"    the cached epochs read {read:,.0f} MB from the disk", file=sys.stderr)
            return rate, loader.stats()["verdict"]


def try_recommendations(name: str, plant: Plant, rounds: int) -> None:
    right = 0
    predicted = []
    measured = []
    action = "none"
    for _ in range(rounds):
        before, diagnosis = train(plant, {})
        right += diagnosis["bottleneck"] == plant.expected
        if diagnosis["remedies"] and (recommendation := diagnosis["remedies"][0])["change"]:
            action = recommendation["action"]
            predicted.append(recommendation["gain"])
            measured.append(train(plant, recommendation["change"])[0] / before)
    print(
        f"{name}: {diagnosis['summary']!r}, right in {right} of {rounds}; recommendation: {action}"
    )
    if errors := [100 * (a / b - 1) for a, b in zip(predicted, measured, strict=True)]:
        gains = f"predicted {statistics.median(predicted):.2f}x"
        gains += f", measured {statistics.median(measured):.2f}x"
        print(f"    {gains}; off by {', '.join(f'{error:+.0f}%' for error in errors)}", flush=True)


def doctor(*arguments: object, cores: int | None = None) -> dict[str, Any]:
    command = [sys.executable, "-m", "feedline", "doctor", "--json", "--step-time", "10ms"]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        stdout=subprocess.PIPE,
        check=False,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    return json.loads(done.stdout)


def try_plan(shards: Path, rounds: int) -> None:
    errors = []
    run = [shards, "--recipe", "imagenet_train"]
    for _ in range(rounds):
        plan = doctor(*run, "--gpus", 1, "--cores", 2, cores=1)["plan"]["machine"]
        real = doctor(*run, cores=2)["verdict"]
        errors.append(f"{plan['samples_per_second'] / real['samples_per_second'] - 1:+.1%}")
    print(f"the plan for two cores, from one: off by {', '.join(errors)}", flush=True)


def try_baseline(name: str, runs: list[list[object]], saved: Path, rounds: int) -> None:
    """`runs` has the arguments of the baseline's run, and of the slower one."""
    results: dict[str, list[str]] = {"unchanged": [], "slower": []}
    for _ in range(rounds):
        saved.write_text(json.dumps(doctor(*runs[0])))
        for outcomes, run in zip(results.values(), runs, strict=True):
            found = doctor(*run, "--baseline", saved)["baseline"]
            outcome = "fails" if found["has_regressed"] else "passes"
            outcomes.append(f"{outcome} ({found['change']:+.0%} of {found['tolerance']:.0%})")
    for kind, outcomes in results.items():
        print(f"--baseline, {name}, {kind}: {', '.join(outcomes)}", flush=True)


def slower_crop(shards: Path) -> tuple[int, float]:
    """The size that comes nearest to a fifth fewer samples a second, and how many fewer."""
    data = fl.open(shards).select(range(512))
    loaders = [
        fl.Loader(data.map(fl.recipes.imagenet_train(size)), 64, prefetch_next_epoch=False)
        for size in CROPS
    ]
    times = np.array(
        [
            [timeit.timeit(lambda one=one: sum(1 for _ in one), number=1) for one in loaders]
            for _ in range(9)
        ]
    )
    losses = 1 - np.median(times[:, :1] / times, axis=0)
    return min(zip(CROPS, losses, strict=True), key=lambda crop: abs(crop[1] - 0.2))


def try_baselines(shards: Path, saved: Path, rounds: int) -> None:
    larger, loss = slower_crop(shards)
    crops = [[shards, "--recipe", f"imagenet_train:{size}"] for size in (CROPS[0], larger)]
    try_baseline(f"a crop of {larger}, which costs {loss:.0%}", crops, saved, rounds)
    with distant.store(shards, 0.01, 100e6) as link, distant.store(shards, 0.01, 80e6) as narrower:
        links = [[f"{url}/{NAMES}", "--memory", "48MB"] for url in (link, narrower)]
        try_baseline("a link that carries a fifth less", links, saved, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an image folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", help="a part of a plant's name, or 'plan' or 'baseline'")
    args = parser.parse_args()
    logging.disable()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as name:
        scratch = Path(name)
        shards = Path(name, "shards")
        remote_images.make_data(Settings(args.data, Path(FASHION_MNIST), 3000, scratch=scratch))
        os.environ["FEEDLINE_CACHE_DIR"] = str(scratch / "cache")
        if args.only in (None, "plan"):
            try_plan(shards, args.rounds)
        if args.only in (None, "baseline"):
            try_baselines(shards, scratch / "run.json", args.rounds)
        with distant.store(shards, 0.01, 60e6) as narrow, distant.store(shards, 0.15) as far:
            for title, plant in plants(shards, narrow, far).items():
                if (args.only or "") in title:
                    try_recommendations(title, plant, args.rounds)


if __name__ == "__main__":
    main()
