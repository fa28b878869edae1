"""Packing an image folder into tars, from its listing to the last byte."""

import functools
import itertools
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import feedline as fl
from harness import CORES, Column, Contender, Figures, Settings, Workload, cpu_seconds

SHARD_BYTES = 256_000_000
Packer = Callable[[Path, Path], None]


def make_folder(settings: Settings) -> None:
    originals = sorted(path for path in settings.images.glob("*/*") if path.is_file())
    for number, path in zip(range(4 * settings.samples), itertools.cycle(originals)):
        (folder := settings.scratch / "images" / path.parent.name).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copyfile(path, folder / f"{number:07}{path.suffix}")
    os.sync()


def listing(source: Path) -> list[tuple[str, int]]:
    classes = enumerate(sorted(os.listdir(source)))
    return [(f"{name}/{own}", n) for n, name in classes for own in os.listdir(source / name)]


def feedline(source: Path, out: Path) -> None:
    fl.pack(source, out, "tar", shard_size=SHARD_BYTES)


def write_shards(source: Path, pattern: str, files: list[tuple[str, int]]) -> None:
    import webdataset

    with webdataset.ShardWriter(pattern, maxsize=SHARD_BYTES, verbose=0) as writer:
        for name, label in files:
            with open(f"{source}/{name}", "rb") as file:
                writer.write({"__key__": name.split(".")[0], "jpg": file.read(), "cls": label})


def shard_writer(source: Path, out: Path, processes: int = 1, syncs: bool = False) -> None:
    """It copies the files' bytes, with no decoding."""
    files = listing(source)
    parts = [(source, f"{out}/{n}-%05d.tar", files[n::processes]) for n in range(processes)]
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        pool.starmap(write_shards, parts)
    if syncs:
        os.sync()


def disk(source: Path, out: Path) -> None:
    """As many bytes, from one buffer, with nothing to read or to frame."""
    share = sum(path.stat().st_size for path in source.glob("*/*")) // CORES
    block = memoryview(os.urandom(4 << 20))

    def write(number: int) -> None:
        with open(out / str(number), "wb", buffering=0) as file:
            for start in range(0, share, len(block)):
                file.write(block[: share - start])
                # This starts the writing, and does not wait for it.
                os.posix_fadvise(file.fileno(), start, len(block), os.POSIX_FADV_DONTNEED)
            os.fsync(file.fileno())

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write, range(CORES)))


def measure(contender: Contender, settings: Settings) -> Figures:
    (out := settings.scratch / "out").mkdir()
    pack = contender.prepare(settings)
    source = settings.scratch / "images"
    cpu = cpu_seconds()
    start = time.perf_counter()
    pack(source, out)
    seconds = time.perf_counter() - start
    cpu = cpu_seconds() - cpu
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    shutil.rmtree(out)
    os.sync()
    count = 4 * settings.samples
    return {"rate": count / seconds, "speed": written / seconds / 1e6, "cpu_us": cpu / count * 1e6}


def contender(name: str, modules: tuple[str, ...], pack: Packer, **options: int) -> Contender:
    return Contender(name, modules, lambda _: functools.partial(pack, **options))


WDS = ("webdataset",)
WORKLOAD = Workload(
    "pack",
    "an image folder into tars. Feedline and the disk wait until the bytes are stored",
    measure,
    [
        Column("images/s", "rate", ",.0f"),
        Column("MB/s", "speed", ",.0f"),
        Column("CPU us/image", "cpu_us", ",.0f"),
    ],
    [
        contender("Feedline", (), feedline),
        contender("ShardWriter", WDS, shard_writer),
        contender("ShardWriter, synced", WDS, shard_writer, syncs=True),
        contender("ShardWriter on each core", WDS, shard_writer, processes=CORES),
        contender(
            "ShardWriter on each core, synced", WDS, shard_writer, processes=CORES, syncs=True
        ),
        contender("the disk", (), disk),
    ],
    lambda settings: None if settings.images else "it needs an image folder",
    make_folder,
)
