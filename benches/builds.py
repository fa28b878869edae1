"""Compares two wheels of Feedline on the same workloads, to find small changes in speed.

A shared machine's speed drifts by far more than that from one second to the next. So both builds
stay loaded, each in a process of its own, and take turns at an epoch or a tenth of a second.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

from harness import FASHION_MNIST, Settings, describe_machine
from workloads import WORKLOADS

MIN_TURN_SECONDS = 0.1
WARM_UP_TURNS = 2


def serve_turns(name: str, settings: Settings) -> None:
    """Prints a figure for each line of input. Higher is better."""
    workload = WORKLOADS[name]
    ours = workload.contenders[0]
    is_throughput = workload.columns[0].figure == "rate"
    epochs = ours.prepare(settings)() if is_throughput else None
    for turn, _ in enumerate(sys.stdin):
        if epochs is None:
            figure = workload.measure(ours, settings._replace(seed=turn))[
                workload.columns[0].figure
            ]
        else:
            samples = 0
            started = time.perf_counter()
            while (seconds := time.perf_counter() - started) < MIN_TURN_SECONDS:
                samples += sum(len(labels) for _, labels in epochs())
            figure = samples / seconds
        # A loader that prefetches the next epoch must be done before the other build's turn.
        time.sleep(MIN_TURN_SECONDS)
        print(figure, flush=True)


def compare(builds: list[Path], name: str, scratch: Path, turns: int) -> float:
    """The second build's figure over the first one's, in one pair of processes."""
    command = [sys.executable, __file__, *sys.argv[1:], "--child", name, scratch]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    totals = dict.fromkeys(builds, 0.0)
    with contextlib.ExitStack() as stack:
        children = {
            build: stack.enter_context(
                subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(build)}, **pipes)
            )
            for build in builds
        }
        warm_up = WARM_UP_TURNS * (WORKLOADS[name].columns[0].figure == "rate")
        for turn in range(warm_up + turns):
            for build in builds[:: 1 if turn % 2 else -1]:
                print(file=children[build].stdin, flush=True)
                totals[build] += float(children[build].stdout.readline()) * (turn >= warm_up)
    return totals[builds[1]] / totals[builds[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a wheel")
    parser.add_argument("new", type=Path, help="a wheel")
    parser.add_argument("data", nargs="?", type=Path, help="an image folder")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", required=True)
    parser.add_argument("--rounds", type=int, default=5, help="pairs of processes")
    parser.add_argument("--turns", type=int, default=8, help="turns of each process")
    parser.add_argument("--samples", type=int, default=2000, help="images in an epoch")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    settings = Settings(args.data, Path(FASHION_MNIST), args.samples)
    if args.child:
        serve_turns(args.child[0], settings._replace(scratch=Path(args.child[1])))
        return

    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        builds = [Path(folder, "old"), Path(folder, "new")]
        for wheel, build in zip((args.old, args.new), builds, strict=True):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(build)
        for name in args.workload:
            (scratch := Path(folder, name)).mkdir()
            WORKLOADS[name].make_data(settings._replace(scratch=scratch))
            ratios = [compare(builds, name, scratch, args.turns) for _ in range(args.rounds)]
            spread = f"{min(ratios):.3f}-{max(ratios):.3f}"
            print(f"{name}: new / old is {statistics.median(ratios):.3f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
