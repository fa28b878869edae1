"""Hundreds of caches fit a small limit on open files."""

import sys

import pytest

from support import run

SCRIPT = """
import multiprocessing, resource, sys
from pathlib import Path
import feedline as fl

def same(sample):
    return sample

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    folder, kind, start = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    parts = []
    for n in range(200):
        (path := folder / f"{n}.jsonl").write_text(f'{{"x": {n}}}\\n{{"x": {n + 200}}}\\n')
        data = fl.from_arrays({"x": [n, n + 200]}) if kind == "nameless" else fl.open(path)
        place = {"memory": None, "folders": folder / f"cache{n}"}.get(kind, folder / "cache")
        parts.append(data.map(fl.pure(same, 1)).cache(dir=place))
    if start != "thread":
        multiprocessing.set_start_method(start)
    options = {"executor": "thread" if start == "thread" else "process"}
    options |= {"workers": 2, "prefetch_next_epoch": False}
    with fl.Loader(fl.concat(parts), 50, shuffle=True, **options) as loader:
        for _ in range(2):
            assert sorted(x for batch in loader for x in batch["x"].tolist()) == list(range(400))
        print(loader.stats()["cache"]["hits"])
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "start"),
    [("folder", "thread"), ("folders", "fork"), ("memory", "spawn"), ("nameless", "spawn")],
)
def test_hundreds_of_cached_datasets_fit_the_limit(kind, start, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert run([sys.executable, tmp_path / "train.py", tmp_path, kind, start]).stdout == "400\n"
