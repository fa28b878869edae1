"""Trains for a long time under faults: `make soak`.

Workers and trainers are killed, the store fails and goes down, samples and cache files are corrupt,
and jobs stop and resume at other world sizes. Each epoch must have each sound sample once, and the
process must not grow.
"""

import argparse
import collections
import contextlib
import gc
import itertools
import json
import logging
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
import servers
from feedline.torch import DataLoader
from shards import tar_bytes
from support import encode, photograph, wait_until, write_files

COUNT = 600
SHARDS = 6
SEED = 7
BAD = set(range(11, COUNT, 83))
SOUND = sorted(set(range(COUNT)) - BAD)
RECIPE = fl.recipes.imagenet_train(32)
MEMORY = "24MB"
totals = collections.Counter()


def write_data(root):
    files = [encode(photograph(90 + n % 40, 140 - n % 30, n), quality=92) for n in range(COUNT)]
    files = [file[:-200] if n in BAD else file for n, file in enumerate(files)]
    write_files(root / "data/photos", {f"all/{n:03}.jpg": file for n, file in enumerate(files)})
    (root / "data/tables").mkdir()
    for shard, own in enumerate(np.array_split(np.arange(COUNT), SHARDS)):
        members = [(f"{n:03}.jpg", files[n]) for n in own]
        write_files(root, {f"data/tars/{shard}.tar": tar_bytes(members)})
        table = pa.table({"jpg": [files[n] for n in own]})
        pq.write_table(table, root / f"data/tables/{shard}.parquet", row_group_size=20)


def serve(root):
    """One request in ten fails or is late, and for 3 s of each 45 all do."""

    def mischief(request):
        if time.monotonic() % 45 < 3:
            return "drop"
        action = random.choices([None, 503, 429, "drop", "cut", "late"], [90, 2, 1, 2, 2, 3])[0]
        time.sleep(0.2 if action == "late" else 0)
        return None if action == "late" else action

    with servers.Server(root) as server:
        server.mischief = mischief
        print(server.url, flush=True)
        sys.stdin.read()


def with_random_value(sample):
    return sample | {"random_value": fl.rng().random()}


class Job:
    """A training run, of which only `checkpoint` outlasts a stop."""

    def __init__(self, name, root, url, rng):
        self.name = name
        self.root = root
        self.url = url
        self.rng = rng
        self.checkpoint = {"states": None, "epoch": 0, "seen": []}
        self.kind = "tables" if "Parquet" in name else "photos" if "folder" in name else "tars"
        self.reference = fl.open(root / "data" / self.kind).map(RECIPE, with_random_value)

    def loaders(self):
        name = self.name
        world = self.rng.randint(1, 3)
        data = {
            "tars": lambda: fl.open(f"{self.url}/data/tars/{{0..{SHARDS - 1}}}.tar"),
            "tables": lambda: fl.open(
                "gs://data/tables", storage_options={"base_url": self.url, "anon": True}
            ),
            "photos": lambda: fl.open(self.root / "data/photos"),
        }[self.kind]().map(RECIPE, with_random_value)
        cache = fl.AutoCache(dir=self.root / "cache", disk="20MB") if "cache" in name else None
        options = {
            "batch_size": self.rng.randint(3, 16),
            "shuffle": "full" if self.kind == "photos" else fl.BlockShuffle(window="300kB"),
            "in_order": "out of order" not in name,
            "executor": "process" if "processes" in name else "thread",
            "workers": 2 if "processes" in name else "auto",
            "last": self.rng.choice(["keep", "pad"]),
        }
        options |= {"cache": cache, "on_error": "replace", "seed": SEED, "memory": MEMORY}
        loaders = [fl.Loader(data, rank=n, world_size=world, **options) for n in range(world)]
        if self.checkpoint["states"]:
            for loader in loaders:
                loader.load_state_dict(self.checkpoint["states"])
            totals["resumes"] += 1
        return loaders

    def note(self, batch):
        rows = np.flatnonzero(batch.valid)
        self.checkpoint["seen"] += batch.indices[rows].tolist()
        for row in rows[:1]:
            expected = self.reference.sample(batch.indices[row], SEED, self.checkpoint["epoch"])
            for name in ("image", "random_value"):
                assert np.array_equal(batch[name][row], expected[name]), f"{self.name}: {name}"

    def end_epoch(self):
        seen = collections.Counter(self.checkpoint["seen"])
        lost = collections.Counter(SOUND) - seen
        extra = seen - collections.Counter(SOUND)
        assert not lost + extra, f"{self.name}: lost {list(lost)}, repeated {list(extra)}"
        self.checkpoint |= {"epoch": self.checkpoint["epoch"] + 1, "seen": []}
        totals.update(epochs=1, samples=len(SOUND))

    def steps(self, loaders):
        """Goes on for ever, with a checkpoint after each step."""
        while True:
            for step in zip(*loaders, strict=True):
                for batch in step:
                    self.note(batch)
                if loaders[0].epoch > self.checkpoint["epoch"]:
                    self.end_epoch()
                states = [loader.state_dict() for loader in loaders]
                self.checkpoint["states"] = json.loads(json.dumps(states))
                if self.rng.random() < 0.02:
                    kill_a_worker(self.rng.choice(loaders), self.rng)
                yield

    def leg(self):
        """Some steps, and then a stop. Half of the time, the loaders are only dropped."""
        loaders = self.loaders()
        take(self.steps(loaders), self.rng.randint(0, 80))
        for loader in loaders:
            stats = loader.stats()
            totals.update(retries=stats["io"]["retries"], replaced=stats["errors"])
            totals.update(damaged_entries=(stats["cache"] or {}).get("damaged", 0))
            if self.rng.random() < 0.5:
                loader.close()


class DropIn(Job):
    """A map-style dataset under torch's interface, whose own code sees to bad samples."""

    def leg(self):
        loader = DataLoader(SOUND, 8, shuffle=True, num_workers=2)
        if self.checkpoint["states"]:
            loader.load_state_dict(self.checkpoint["states"])
            totals["resumes"] += 1
        for batch in itertools.islice(loader, self.rng.randint(1, 80)):
            self.checkpoint["seen"] += batch.tolist()
            if len(self.checkpoint["seen"]) >= len(SOUND):
                self.end_epoch()
            if self.rng.random() < 0.02:
                kill_a_worker(loader, self.rng)
        self.checkpoint["states"] = loader.state_dict()


def take(steps, count):
    collections.deque(itertools.islice(steps, count), 0)


def kill_a_worker(loader, rng):
    if pids := (loader.stats()["processes"] or {}).get("pids"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(rng.choice(pids), signal.SIGKILL)
            totals["killed_workers"] += 1


def train_until_killed(root, url):
    job = Job("tar, processes, cache, out of order", root, url, random.Random())
    saved = root / "checkpoint.json"
    if saved.exists():
        job.checkpoint = json.loads(saved.read_text())
    for step, _ in enumerate(job.steps(job.loaders())):
        saved.with_suffix(".draft").write_text(json.dumps(job.checkpoint))
        saved.with_suffix(".draft").replace(saved)
        if step == 0:
            print("training", flush=True)


def role(name, *arguments, **options):
    command = [sys.executable, __file__, "--role", name, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def kill_a_trainer(root, url, rng):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    with role("trainer", root, url) as trainer:
        trainer.stdout.readline()
        time.sleep(rng.uniform(0, 2))
        assert trainer.poll() is None, "the trainer failed by itself"
        workers = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    wait_until(lambda: not any(map(is_alive, workers)))
    totals["killed_trainers"] += 1


def damage_the_cache(root, rng):
    if files := [path for path in root.glob("cache/*/*/*.segment") if path.stat().st_size > 999]:
        with contextlib.suppress(FileNotFoundError), rng.choice(files).open("r+b") as file:
            file.seek(rng.randrange(os.fstat(file.fileno()).st_size))
            file.write(b"damage")


def footprint():
    gc.collect()
    time.sleep(0.1)  # Closing does not wait for the workers.
    me = psutil.Process()
    return {
        "memory, MB": me.memory_info().rss / 1e6,
        "threads": me.num_threads(),
        "descriptors": me.num_fds(),
        "processes": len(me.children(recursive=True)),
        "memory maps": len(me.memory_maps(grouped=False)),
    }


def is_flat(history):
    """The first quarter warms up. The second is held against the last."""
    quarter = len(history) // 4
    diagnoses = []
    for name in history[0]:
        parts = history[quarter : 2 * quarter], history[-quarter:]
        early, late = (statistics.median(own[name] for own in part) for part in parts)
        diagnoses.append(late <= max(1.02 * early, early + 3))
        print(f"{name}: {early:.0f} early, {late:.0f} late{'' if diagnoses[-1] else ': IT GROWS'}")
    return all(diagnoses)


def soak(root, url, minutes, rng):
    names = [
        "tar, processes, cache, out of order",
        "tar, threads",
        "Parquet, threads, out of order",
        "Parquet, processes",
        "folder, processes, cache",
    ]
    jobs = [Job(name, root, url, rng) for name in names] + [DropIn("drop-in", root, url, rng)]
    # These loaders are never stopped, so that what grows within one shows.
    long_lived = [Job(name, root, url, rng) for name in ("tar, processes", "Parquet, out of order")]
    long_lived = [job.steps(job.loaders()) for job in long_lived]
    history = []
    started = time.monotonic()
    while (passed := (time.monotonic() - started) / 60) < minutes or len(history) < 4:
        for job in jobs:
            job.leg()
        for steps in long_lived:
            take(steps, 60)
        damage_the_cache(root, rng)
        if len(history) % 8 == 0:
            kill_a_trainer(root, url, rng)
        history.append(footprint())
        if len(history) % 8 == 0:
            figures = ", ".join(f"{name} {value:.0f}" for name, value in history[-1].items())
            print(f"{passed:4.1f} min, {totals['epochs']} epochs: {figures}", flush=True)
    totals["epochs of killed trainers"] = json.loads((root / "checkpoint.json").read_text())[
        "epoch"
    ]
    print(", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in totals.items()))
    return is_flat(history)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--role", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.getLogger("feedline").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "this epoch's blocks are divided into")
    if args.role:
        name, root, *rest = args.role
        return {"server": serve, "trainer": train_until_killed}[name](Path(root), *rest)
    with tempfile.TemporaryDirectory(prefix="feedline-soak-") as name:
        os.environ["FEEDLINE_CACHE_DIR"] = f"{name}/indexes"
        write_data(root := Path(name))
        with role("server", root, stdin=subprocess.PIPE) as server:
            try:
                url = server.stdout.readline().strip()
                return not soak(root, url, args.minutes, random.Random(args.seed))
            finally:
                server.kill()


if __name__ == "__main__":
    sys.exit(main())
