"""Deduplicating five million documents within a limit on memory, and a million images."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from workloads.duplicates import EVERY, write_documents

# The whole process counts, with Python and the index of the source.
COMMAND = """
import os, re, sys
from feedline.__main__ import main
os.environ["FEEDLINE_CACHE_DIR"] = sys.argv[1]
sys.argv[:2] = ["feedline", "dedup", "--json"]
try:
    main()
except SystemExit as end:
    assert end.code == 1, "it found no duplicates, or could not run"
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
"""


def write_pictures(path: Path, count: int) -> None:
    """32 x 32 greys with a photograph's spectrum. Each tenth is an earlier one with noise."""
    rng = np.random.default_rng(0)
    waves = np.arange(32)
    cosines = np.cos(np.pi * (waves[:, None] + 0.5) * waves / 32).astype(np.float32)
    strengths = (25 / (1 + np.hypot(waves[:, None], waves)) ** 1.2).astype(np.float32)
    pictures = np.lib.format.open_memmap(path, "w+", np.uint8, (count, 32, 32))
    for start in range(0, count, 10_000):
        shape = (min(10_000, count - start), 32, 32)
        some = 128 + cosines @ (strengths * rng.standard_normal(shape, np.float32)) @ cosines.T
        copies = some[EVERY - 1 :: EVERY]
        copies[:] = some[::EVERY] + rng.normal(0, 2, copies.shape)
        pictures[start : start + len(some)] = some.clip(0, 255)


def run(path: Path, count: int, *options: str) -> None:
    start = time.perf_counter()
    out = path.with_suffix(".out")
    command = [
        sys.executable,
        "-c",
        COMMAND,
        path.parent / "cache",
        path,
        "--destination",
        out,
        *options,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    dropped = json.loads((out / "selection.json").read_text())["dropped"]
    right = sum(n % EVERY == EVERY - 1 for n in dropped)
    peak = int(done.stderr.split()[-1]) * 1024
    print(
        f"{count:,} {path.stem}: {seconds:.1f} s, at most {peak / 1e6:.0f} MB; "
        f"{right / (count // EVERY):.2%} of the copies found, {len(dropped) - right} wrong"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=5_000_000)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--memory", default="512MB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_documents(path := Path(folder, "documents.jsonl"), args.documents)
        run(path, args.documents, "--memory", args.memory)
        write_pictures(path := Path(folder, "images.npy"), args.images)
        run(path, args.images, "--format", "npy", "--method", "image")


if __name__ == "__main__":
    main()
