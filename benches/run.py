"""Runs Feedline and the installed peers side by side, and prints how they compare.

Each contender runs in a fresh process once a round, so that drift in the machine's speed touches
all alike. Ratios are taken within a round, and the median over rounds is shown.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from harness import (
    FASHION_MNIST,
    Contender,
    Measurement,
    Settings,
    Workload,
    describe_machine,
    measure,
)
from workloads import WORKLOADS


def run_once(workload: Workload, contender: Contender) -> Measurement | str:
    """The measurement, or why there is none."""
    command = [sys.executable, __file__, *sys.argv[1:], "--child", workload.name, contender.name]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode != 0:
        last_line = (child.stderr.strip().splitlines() or [f"exit code {child.returncode}"])[-1]
        return f"failed: {last_line}"
    return Measurement(**json.loads(child.stdout.splitlines()[-1]))


def run_workload(workload: Workload, rounds: int) -> dict[str, list[Measurement] | str]:
    results = {contender.name: contender.absence() or [] for contender in workload.contenders}
    for number in range(rounds):
        print(f"{workload.name}: round {number + 1} of {rounds}", file=sys.stderr)
        for contender in workload.contenders:
            if isinstance(earlier := results[contender.name], list):
                result = run_once(workload, contender)
                results[contender.name] = result if isinstance(result, str) else [*earlier, result]
    return results


def print_table(workload: Workload, results: dict[str, list[Measurement] | str]) -> None:
    print(f"\n{workload.name}: {workload.description}\n")
    row = "{:22} {:>11} {:>24} {:>14} {:>15} {:>10}".format
    print(row("", "samples/s", "Feedline's lead (range)", "CPU us/sample", "first batch ms", "MB"))
    ours = next(iter(results.values()))
    for name, runs in results.items():
        if isinstance(runs, str):
            print(f"{name:22} {runs}")
            continue
        lead = ""
        if runs is not ours and not isinstance(ours, str):
            ratios = [a.rate / b.rate for a, b in zip(ours, runs, strict=True)]
            lead = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        rate, cpu, first, memory = map(statistics.median, zip(*runs, strict=True))
        cells = f"{cpu * 1e6:,.2f}", f"{first * 1e3:,.1f}", f"{memory / 1e6:,.0f}"
        print(row(name, f"{rate:,.0f}", lead, *cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an image folder")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="by default all")
    peers = [peer.name for workload in WORKLOADS.values() for peer in workload.contenders[1:]]
    parser.add_argument(
        "--peer", choices=dict.fromkeys(peers), action="append", help="by default all"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--samples", type=int, default=5000, help="images in an epoch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    settings = Settings(args.data, args.fashion_mnist, args.samples)
    if args.child:
        workload = WORKLOADS[args.child[0]]
        contender = next(each for each in workload.contenders if each.name == args.child[1])
        print(json.dumps(measure(workload, contender, settings)._asdict()))
        return

    print(describe_machine())
    everything = {}
    for name in args.workload or WORKLOADS:
        if reason := WORKLOADS[name].absence(settings):
            print(f"\n{name}: skipped, {reason}")
            continue
        ours, *others = WORKLOADS[name].contenders
        chosen = [ours, *(peer for peer in others if not args.peer or peer.name in args.peer)]
        everything[name] = run_workload(WORKLOADS[name]._replace(contenders=chosen), args.rounds)
        print_table(WORKLOADS[name], everything[name])
    if args.json:
        args.json.write_text(json.dumps({"columns": Measurement._fields, "runs": everything}))
    if not everything or any(isinstance(next(iter(r.values())), str) for r in everything.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
