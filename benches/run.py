"""Runs Feedline and the installed peers side by side, and prints how they compare.

Each contender runs in a fresh process once a round, so that drift in the machine's speed touches
all alike. Ratios are taken within a round, and the median over rounds is shown.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import FASHION_MNIST, Contender, Figures, Settings, Workload, describe_machine
from workloads import WORKLOADS

Results = dict[str, list[Figures] | str]
LEAD = "Feedline's lead (range)"


def run_once(workload: Workload, contender: Contender, settings: Settings) -> Figures | str:
    """The measurement, or why there is none."""
    task = [workload.name, contender.name, str(settings.seed), settings.scratch]
    command = [sys.executable, __file__, *sys.argv[1:], "--child", *task]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode != 0:
        last_line = (child.stderr.strip().splitlines() or [f"exit code {child.returncode}"])[-1]
        return f"failed: {last_line}"
    return json.loads(child.stdout.splitlines()[-1])


def run_as_child(task: list[str], settings: Settings) -> None:
    workload = WORKLOADS[task[0]]
    contender = next(each for each in workload.contenders if each.name == task[1])
    os.environ["NO_GCE_CHECK"] = "true"  # Or TensorFlow may look for Google's metadata service.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or it asks PyPI for its latest version.
    for module in contender.modules:
        importlib.import_module(module)
    settings = settings._replace(seed=int(task[2]), scratch=Path(task[3]))
    print(json.dumps(workload.measure(contender, settings)))


def run_workload(workload: Workload, settings: Settings, rounds: int) -> Results:
    results = {contender.name: contender.absence() or [] for contender in workload.contenders}
    workload.make_data(settings)
    for number in range(rounds):
        print(f"{workload.name}: round {number + 1} of {rounds}", file=sys.stderr)
        for contender in workload.contenders:
            if isinstance(earlier := results[contender.name], list):
                result = run_once(workload, contender, settings._replace(seed=number))
                results[contender.name] = result if isinstance(result, str) else [*earlier, result]
    return results


def print_table(workload: Workload, results: Results) -> None:
    print(f"\n{workload.name}: {workload.description}\n")
    columns = [workload.columns[0]._replace(has_lead=True), *workload.columns[1:]]
    titles = [title for own in columns for title in [own.title] + own.has_lead * [LEAD]]

    def print_row(name: str, cells: list[str]) -> None:
        padded = (cell.rjust(max(len(title), 9)) for cell, title in zip(cells, titles, strict=True))
        print(name.ljust(max(map(len, results))), *padded, sep="  ", flush=True)

    print_row("", titles)
    ours = next(iter(results.values()))

    def lead(runs: list[Figures], figure: str) -> str:
        if runs is ours or isinstance(ours, str):
            return ""
        ratios = [a[figure] / b[figure] for a, b in zip(ours, runs, strict=True)]
        return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"

    for name, runs in results.items():
        if isinstance(runs, str):
            print(f"{name}  {runs}")
            continue
        cells = []
        for column in columns:
            cells += [format(column.summary([run[column.figure] for run in runs]), column.format)]
            cells += [lead(runs, column.figure)] if column.has_lead else []
        print_row(name, cells)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    peers = [peer.name for workload in WORKLOADS.values() for peer in workload.contenders[1:]]
    add("data", nargs="?", type=Path, help="an image folder")
    add("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    add("--kits19", type=Path, metavar="FOLDER", help="label volumes; by default beside the images")
    add(
        "--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json; by default one is trained"
    )
    add("--scratch", type=Path, metavar="FOLDER", help="where to write data for a while; on a disk")
    add("--workload", choices=WORKLOADS, action="append", help="by default all")
    add("--peer", choices=dict.fromkeys(peers), action="append", help="by default all")
    add("--rounds", type=int, default=5)
    add("--samples", type=int, default=5000, help="images in an epoch")
    add("--time-scale", type=float, default=1.0, help="shortens timed workloads, for a try")
    add("--json", type=Path, metavar="FILE", help="also write every run here")
    add("--child", nargs=4, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    kits19 = args.kits19 or (args.data and args.data.parent / "kits19")
    settings = Settings(args.data, args.fashion_mnist, args.samples, kits19)
    settings = settings._replace(time_scale=args.time_scale, tokenizer=args.tokenizer)
    if args.child:
        run_as_child(args.child, settings)
        return

    print(describe_machine())
    everything = {}
    for name in args.workload or WORKLOADS:
        if reason := WORKLOADS[name].absence(settings):
            print(f"\n{name}: skipped, {reason}")
            continue
        ours, *others = WORKLOADS[name].contenders
        chosen = [ours, *(peer for peer in others if not args.peer or peer.name in args.peer)]
        workload = WORKLOADS[name]._replace(contenders=chosen)
        with tempfile.TemporaryDirectory(prefix="feedline-bench-", dir=args.scratch) as scratch:
            own = settings._replace(scratch=Path(scratch))
            everything[name] = run_workload(workload, own, args.rounds)
        print_table(workload, everything[name])
    if args.json:
        args.json.write_text(json.dumps(everything))
    if not everything or any(isinstance(next(iter(r.values())), str) for r in everything.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
