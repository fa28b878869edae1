"""The start of a run on large datasets, each beside one of a tenth of its size.

It writes about 3 GB, and a million links. Each figure is from a fresh process.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from harness import describe_machine

START = """
import json, resource, sys, time
import numpy, psutil, feedline as fl
size, now = lambda: psutil.Process().memory_info().rss, time.perf_counter
kind, shuffle = ("npy", "block") if sys.argv[2] == "photo-rows" else (None, True)
before, started = size(), now()
data = fl.open(sys.argv[1], kind)
opened, index = now(), size() - before
loader = fl.Loader(data, 256, shuffle=shuffle, rank=3, world_size=8)
next(iter(loader))
first, state = now(), loader.state_dict()
loader.close()
loader = fl.Loader(data, 256, shuffle=shuffle, rank=3, world_size=8)
loader.load_state_dict(state | {"position": len(data) * 9 // 10 // 2048 * 2048})
next(iter(loader))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
peak *= 1 if sys.platform == "darwin" else 1024
print(json.dumps([opened - started, first - opened, now() - first, index, peak - before]))
"""
SHARD_RECORDS = 100
FILE_ROWS = 1_000_000


def files(root: Path, count: int) -> None:
    """Names like ImageNet's. Each class's files are links to one."""
    for label in range(count // 1000):
        (folder := root / f"n{label:08}").mkdir()
        (first := folder / f"{folder.name}_0.JPEG").write_bytes(b"x")
        for number in range(1, 1000):
            os.link(first, folder / f"{folder.name}_{number}.JPEG")


def tars(root: Path, count: int) -> None:
    for shard in range(count):
        with tarfile.open(root / f"{shard:05}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(shard * SHARD_RECORDS, (shard + 1) * SHARD_RECORDS):
                info = tarfile.TarInfo(f"{number:08}.txt")
                info.size = 400
                tar.addfile(info, io.BytesIO(b"x" * 400))


def packed(root: Path, count: int) -> None:
    fl.pack(fl.from_arrays({"n": np.arange(count * SHARD_RECORDS)}), root, shards=count)


def copies(root: Path, rows: int, suffix: str, write: Callable[[Path], object]) -> None:
    write(first := root / f"000{suffix}")
    for number in range(1, rows // FILE_ROWS):
        os.link(first, root / f"{number:03}{suffix}")


def parquet(root: Path, rows: int) -> None:
    table = pa.table({"n": np.arange(FILE_ROWS), "x": np.random.default_rng(0).random(FILE_ROWS)})
    copies(root, rows, ".parquet", lambda path: pq.write_table(table, path, row_group_size=100_000))


def lines(root: Path, rows: int) -> None:
    text = "".join(f'{{"n": {n}, "text": "some words"}}\n' for n in range(FILE_ROWS))
    copies(root, rows, ".jsonl", lambda path: path.write_text(text))


def photos(root: Path, rows: int) -> None:
    """Rows as large as photographs, in a sparse file, for a block shuffle of many terabytes."""
    shape = (FILE_ROWS, 110_000)
    copies(root, rows, ".npy", lambda path: np.lib.format.open_memmap(path, "w+", "u1", shape))


CASES: dict[str, tuple[Callable[[Path, int], None], int]] = {
    "files": (files, 10**6),
    "tars": (tars, 10**4),
    "packed-shards": (packed, 10**4),
    "parquet-rows": (parquet, 10**8),
    "jsonl-rows": (lines, 10**8),
    "photo-rows": (photos, 10**8),
}


def start(root: Path, name: str) -> list[float]:
    environment = os.environ | {"FEEDLINE_CACHE_DIR": str(root / "cache")}
    command = [sys.executable, "-c", START, str(root / "data"), name]
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="by default all")
    args = parser.parse_args()
    print(describe_machine())
    titles = ["first open", "open", "first batch", "resume at 90%", "opened", "peak"]
    print(f"{'':26}{''.join(f'{title:>15}' for title in titles)}")
    for name in args.case or CASES:
        write, maximum = CASES[name]
        for count in (maximum // 10, maximum):
            with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
                (Path(folder) / "data").mkdir()
                write(Path(folder) / "data", count)
                first_open = start(Path(folder), name)[0]
                *seconds, index, peak = start(Path(folder), name)
            cells = [f"{own:.3f} s" for own in (first_open, *seconds)]
            cells += [f"{own / 1e6:.0f} MB" for own in (index, peak)]
            print(f"{count:11,} {name:14}{''.join(f'{cell:>15}' for cell in cells)}", flush=True)


if __name__ == "__main__":
    main()
