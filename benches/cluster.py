"""A loader on a Ray cluster whose nodes all run on this machine.

`scaling` lets sleeping transforms stand for cores. `images` runs the image training recipe beside
Ray Data. `jobs` shows what it costs to send a job's tasks through Ray.
"""

import argparse
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import feedline as fl
import local_ray
from harness import CORES, Epochs, Settings, describe_machine
from workloads import cached_images, images
from workloads.images import BATCH, SIZE

STEP_SECONDS = 0.02
MAX_ACTORS = 8


def summary(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def rate_of(batches: Iterator[Any], seconds: float) -> float:
    samples = 0
    started = time.perf_counter()
    while (passed := time.perf_counter() - started) < seconds:
        samples += len(next(batches).indices)
    return samples / passed


def scaling(args: argparse.Namespace, scratch: Path) -> None:
    def transform(sample: dict[str, Any]) -> dict[str, Any]:
        time.sleep(STEP_SECONDS * (10 if (scratch / str(os.getpid())).exists() else 1))
        return sample

    def rates(actors: int) -> Iterator[float]:
        """With all actors alike, and then with one of them ten times slower."""
        data = fl.from_arrays({"n": np.arange(1_000_000)}).map(transform)
        workers = fl.ray.Workers(min=actors, max=actors)
        with fl.Loader(data, 16, shuffle=True, workers=0, executor=workers) as loader:
            batches = iter(loader)
            rate_of(batches, args.seconds / 5)
            yield rate_of(batches, args.seconds)
            (scratch / str(loader.stats()["remote"]["actors"][0]["pid"])).touch()
            yield rate_of(batches, args.seconds)

    with local_ray.cluster(MAX_ACTORS // 2, MAX_ACTORS // 2):
        rounds = [(next(rates(1)), *rates(MAX_ACTORS)) for _ in range(args.rounds)]
    one, many, hindered = map(list, zip(*rounds, strict=True))
    print(f"\nscaling: steps that sleep {1e3 * STEP_SECONDS:.0f} ms, and no local share")
    print(f"1 actor: {summary(one, '.1f')} samples/s")
    gains = [b / a for a, b in zip(one, many, strict=True)]
    print(f"{MAX_ACTORS} actors: {summary(many, '.1f')} samples/s, or {summary(gains, '.2f')}x")
    losses = [1 - b / a for a, b in zip(many, hindered, strict=True)]
    print(
        f"one of them ten times slower: {summary(hindered, '.1f')} samples/s, a loss of "
        f"{summary(losses, '.1%')}; its share is {1 / MAX_ACTORS:.1%}"
    )


def feedline(folder: Path) -> tuple[Epochs, Callable[[], None]]:
    data = fl.open(folder).map(fl.recipes.imagenet_train(SIZE))
    workers = fl.ray.Workers(min=CORES, max=CORES)
    options: dict[str, Any] = {"shuffle": True, "output": "torch", "prefetch_next_epoch": False}
    loader = fl.Loader(data, BATCH, workers=0, executor=workers, **options)
    return lambda: ((batch["image"], batch["label"]) for batch in loader), loader.close


def ray_data(folder: Path, block: int, in_actors: bool) -> tuple[Epochs, Callable[[], None]]:
    """It has tuned torch's kernels, shuffles only the paths, sends uint8, and keeps no order."""
    import ray
    import torch

    data = fl.open(folder)
    normalize = images.normalizing(buffers=2)
    rows = [(str(folder / key), int(Path(key).parts[0])) for key in map(data.key, range(len(data)))]

    def make(batch: dict[str, Any]) -> dict[str, Any]:
        torch.set_num_threads(1)
        load = images.uint8_loading()
        pixels = np.empty((len(batch["path"]), 3, SIZE, SIZE), "u1")
        for row, path in zip(pixels, batch["path"], strict=True):
            row[:] = load(path).numpy()
        return {"image": pixels, "label": batch["label"]}

    class Maker:
        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            return make(batch)

    def epoch() -> Iterator[tuple[Any, Any]]:
        import pyarrow as pa

        paths, labels = zip(*random.sample(rows, len(rows)), strict=True)
        table = pa.table({"path": paths, "label": labels})
        blocks = ray.data.from_arrow([table.slice(at, block) for at in range(0, len(rows), block)])
        how = (
            {"fn": Maker, "compute": ray.data.ActorPoolStrategy(size=CORES)}
            if in_actors
            else {"fn": make}
        )
        made = blocks.map_batches(**how, batch_size=None, num_cpus=1, zero_copy_batch=True)
        for batch in made.iter_batches(batch_size=BATCH, prefetch_batches=2):
            yield normalize(torch.from_numpy(batch["image"])), batch["label"]

    return epoch, lambda: None


def measure_epoch(epoch: Epochs, head: psutil.Process) -> dict[str, float]:
    """The clock starts after the first batches, so that no start of a process counts."""

    def clocks() -> np.ndarray:
        # Ray's processes come and go, so the whole machine is counted.
        machine = psutil.cpu_times()
        busy = machine.user + machine.nice + machine.system + getattr(machine, "softirq", 0)
        spent = [sum(own.cpu_times()[:2]) for own in (psutil.Process(), head)]
        return np.array([time.perf_counter(), *spent, busy])

    batches = iter(epoch())
    samples = 0
    for _ in range(2 * CORES):
        next(batches)
    before = clocks()
    for pixels, labels in batches:
        assert (tuple(pixels.shape[1:]), str(pixels.dtype)) == ((3, SIZE, SIZE), "torch.float32")
        samples += len(labels)
    seconds, own, store, everything = (clocks() - before) / samples
    return {
        "rate": 1 / seconds,
        "own": 1e6 * own,
        "store": 1e6 * store,
        "remote": 1e6 * (everything - own - store),
    }


def image_recipe(args: argparse.Namespace, scratch: Path) -> None:
    import logging
    import warnings

    contenders = {
        "Feedline": feedline,
        "Ray Data, tasks of 64": lambda folder: ray_data(folder, BATCH, False),
        "Ray Data, tasks of 256": lambda folder: ray_data(folder, 4 * BATCH, False),
        "Ray Data, actors": lambda folder: ray_data(folder, BATCH, True),
    }
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    # The trainer's node has no CPUs, so every sample crosses from another node's object store.
    with local_ray.cluster(0, *[1] * CORES, store_bytes=2 << 30) as cluster:
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        head = psutil.Process(cluster.head_node.all_processes["raylet"][0].process.pid)
        for _ in range(args.rounds):
            for name, build in contenders.items():
                epoch, close = build(scratch / "images")
                results[name].append([measure_epoch(epoch, head) for _ in range(2)])
                close()
    print(
        f"\nimages: the training recipe on {args.samples:,} distinct files, on {CORES} remote CPUs"
    )
    for number, title in enumerate(["first epoch", "second epoch"]):
        print(title)
        ours = [epochs[number]["rate"] for epochs in results["Feedline"]]
        for name, rounds in results.items():
            each = {
                figure: [epochs[number][figure] for epochs in rounds] for figure in rounds[0][0]
            }
            own, store, remote = (
                statistics.median(each[figure]) for figure in ("own", "store", "remote")
            )
            leads = [a / b for a, b in zip(ours, each["rate"], strict=True)]
            print(
                f"  {name:23} {summary(each['rate'], ',.0f')} samples/s, Feedline's lead "
                f"{summary(leads, '.2f')}x; CPU us/sample: trainer {own:.0f}, its node's store "
                f"{store:.0f}, all else {remote:.0f}"
            )


def jobs(args: argparse.Namespace, scratch: Path) -> None:
    data = fl.open(scratch / "images")
    out = scratch / "out"
    work: dict[str, Callable[..., Any]] = {
        "pack": lambda **executor: fl.pack(data, out, shards=8, **executor),
        "statistics": data.statistics,
        "dedup": lambda **executor: fl.dedup(data, out, **executor),
    }

    def rate(job: Callable[..., Any], **executor: Any) -> float:
        started = time.perf_counter()
        job(**executor)
        seconds = time.perf_counter() - started
        shutil.rmtree(out, ignore_errors=True)
        return len(data) / seconds

    print(f"\njobs: {len(data):,} photographs, with the start, in samples/s")
    with local_ray.cluster(0, *[1] * CORES):
        for name, job in work.items():
            rounds = [(rate(job), rate(job, executor=fl.ray.Workers())) for _ in range(args.rounds)]
            here, there = map(list, zip(*rounds, strict=True))
            print(f"{name}: {summary(here, ',.0f')} here, {summary(there, ',.0f')} through Ray")


PARTS = {"scaling": scaling, "images": image_recipe, "jobs": jobs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, help="an image folder; without one, only scaling"
    )
    parser.add_argument("--part", choices=PARTS, action="append", help="by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=8000, help="images in an epoch")
    parser.add_argument("--seconds", type=float, default=10, help="of each rate under scaling")
    args = parser.parse_args()
    parts = args.part or (list(PARTS) if args.data else ["scaling"])
    if args.data is None and parts != ["scaling"]:
        parser.error("images and jobs need an image folder")
    print(describe_machine())
    # Ray Data's workers import the peer's kernels from here.
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), *inherited])
    )
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        if parts != ["scaling"]:
            cached_images.make_data(Settings(args.data, Path(), args.samples, scratch=Path(folder)))
        for part in parts:
            PARTS[part](args, Path(folder))


if __name__ == "__main__":
    main()
