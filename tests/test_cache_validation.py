"""The cache never freezes a random result of Python code, nor serves that of an earlier edit."""

import json
import os
import random
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import feedline as fl
from cache_support import counts, epoch
from feedline.torch import DataLoader
from support import numbers

EXECUTORS = pytest.mark.parametrize("executor", ["thread", "process"])


def values(data, **options):
    options = {"workers": 2, "prefetch_next_epoch": False} | options
    with fl.Loader(data, 10, **options) as loader:
        return [value for batch in loader for value in batch["x"].tolist()]


class Augmented:
    """Nothing about its attributes looks random."""

    def __init__(self, random_value, probability=1.0, count=100):
        self.tfm = random_value
        self.probability = probability
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        random_value = self.tfm()
        return {"x": index + random_value * (random_value < self.probability)}


RANDOM_SOURCES = {
    "python": lambda: random.random,
    "numpy": lambda: np.random.random,
    "torch": lambda: lambda: torch.rand(()).item(),
    "held": lambda: np.random.default_rng(0).random,
    "entropy": lambda: lambda: np.random.default_rng().random(),
}


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@EXECUTORS
@pytest.mark.parametrize("source", RANDOM_SOURCES)
def test_a_random_dataset_is_refused_in_its_first_epoch(source, executor):
    cached = fl.from_python(Augmented(RANDOM_SOURCES[source]())).cache()
    with pytest.raises(fl.SampleError, match=r"__getitem__ failed .* is random.*allow_random=True"):
        values(cached, executor=executor, on_error="replace")


@EXECUTORS
@pytest.mark.parametrize("count", [5, 100])
def test_a_transform_that_seldom_fires_is_found(executor, count):
    cached = fl.from_python(Augmented(random.Random(1).random, 0.1, count)).cache()
    with pytest.raises(fl.SampleError, match="is random"):
        values(cached, executor=executor)


def test_a_random_function_that_is_declared_pure_is_refused():
    transform = fl.pure(lambda sample: {"x": random.random()}, version=1)
    with pytest.raises(fl.SampleError, match="is random"):
        numbers(3).map(transform).cache()[0]


@EXECUTORS
def test_an_automatic_cache_steps_aside(executor, tmp_path, caplog):
    def slow_random():
        return sum(random.random() for _ in range(5000)) / 5000

    data = fl.from_python(Augmented(slow_random, count=30))
    cache = fl.AutoCache(dir=tmp_path, version=1)
    with fl.Loader(data, 30, cache=cache, executor=executor, workers=2) as loader:
        first, second, third = (np.concatenate([own["x"] for own in loader]) for _ in range(3))
        assert "two different results" in loader.explain()
    assert (first != second).all()
    assert (second != third).all()
    assert "nothing is cached" in caplog.text


@EXECUTORS
def test_random_values_that_do_not_change_the_result_are_cached(executor):
    """Transforms with a probability of 1 still use the generator."""
    cached = fl.from_python(Augmented(random.random, probability=0)).cache()
    assert [counts(cached, executor=executor, workers=2) for _ in "ab"] == [(0, 100), (100, 0)]


def test_a_transform_that_changes_its_input_in_place_is_not_taken_for_random():
    def extend(sample):
        sample["items"].append(1)
        return {"x": len(sample["items"])}

    lists = numbers(20).map(fl.pure(lambda sample: {"items": []}, 1)).cache()
    assert values(lists.map(fl.pure(extend, 1)).cache()) == [1] * 20


# Each changes one sample in 200, which recomputing a few would miss.
EDITS = {
    "global": "K = {k}\ndef step(s): return change(s, K)",
    "helper": "def helper(): return {k}\ndef step(s): return change(s, helper())",
    "memoised": "@functools.cache\ndef k(): return {k}\ndef step(s): return change(s, k())",
    "nested": "K = {k}\ndef step(s): return [change(s, K) for _ in 'a'][0]",
    "arguments": "args = argparse.Namespace(k={k})\ndef step(s): return change(s, args.k)",
    "module": "own = types.ModuleType('own')\nown.k = {k}\ndef step(s): return change(s, own.k)",
    "getattr": "class C: k = {k}\ndef step(s): return change(s, getattr(C, 'k', 0))",
    "getattr of a module": """
        own = types.ModuleType('own')
        own.G, NAME = {k}, 'G'
        def step(s): return change(s, getattr(own, NAME))
    """,
    "globals()": "K = {k}\ndef step(s): return change(s, globals()['K'])",
    "class attribute": """
        class Step:
            k = {k}
            def __call__(self, s): return change(s, self.k)
        step = Step()
    """,
    "property": """
        class Step:
            @property
            def k(self): return {k}
            def __call__(self, s): return change(s, self.k)
        step = Step()
    """,
    "base class": """
        class Base:
            def __call__(self, s): return change(s, {k})
        class Step(Base):
            def __call__(self, s): return super().__call__(s)
        step = Step()
    """,
    "static method": """
        class Tools:
            @staticmethod
            def k(): return {k}
        def step(s): return change(s, Tools.k())
    """,
}


def compiled(source):
    names = {"__name__": "__main__"}
    prelude = "import argparse, functools, types\n"
    prelude += "def change(s, k): return {'x': k * int(s['n'] == 137)}\n"
    exec(prelude + textwrap.dedent(source), names)
    return numbers(200).map(fl.pure(names["step"], version=1))


@pytest.mark.heavy
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_even_if_it_changes_one_sample(edit, tmp_path):
    def run(k):
        cached = compiled(EDITS[edit].format(k=k)).cache(dir=tmp_path, version=1)
        return counts(cached, batch_size=50)[0], cached[137]["x"]

    assert [run(1), run(2), run(1)] == [(0, 1), (0, 2), (200, 1)]


def test_arguments_that_the_code_does_not_read_do_not_count(tmp_path):
    source = "args = argparse.Namespace(k=1, rate={})\ndef step(s): return change(s, args.k)"
    runs = (compiled(source.format(rate)).cache(dir=tmp_path, version=1) for rate in (0.1, 0.2))
    assert [counts(cached, batch_size=50)[0] for cached in runs] == [0, 200]


def shifted(sample):
    """Its result depends on something that no hash of it shows."""
    return {"x": sample["n"] + int(os.environ["SHIFT"])}


@EXECUTORS
@pytest.mark.parametrize("how", ["memory", "disk", "twice", "auto"])
def test_a_hidden_change_between_epochs_is_seen_by_every_sample(
    how, executor, tmp_path, monkeypatch
):
    def slow(sample):
        return shifted(sample) | {"work": sum(range(30_000))}

    data = numbers(60).map(fl.pure(slow, 1))
    options = {"executor": executor}
    if how == "auto":
        options["cache"] = fl.AutoCache(dir=tmp_path, version=1)
    else:
        data = data.cache(**({"dir": tmp_path, "version": 1} if how == "disk" else {}))
    if how == "twice":
        data = data.map(fl.pure(dict, 1)).cache()
    for shift in (0, 0, 5, 0):
        monkeypatch.setenv("SHIFT", str(shift))
        assert values(data, **options) == list(range(shift, shift + 60))


class Partly:
    """Only a tenth of it, from `start` on, depends on `part`."""

    def __init__(self, part, start):
        self.part = part
        self.changing = range(start, start + 100)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return {"x": self.part() if index in self.changing else 0.0}


@EXECUTORS
@pytest.mark.parametrize("start", [430, 900])
def test_randomness_that_starts_late_is_refused_in_the_first_epoch(start, executor):
    with pytest.raises(fl.SampleError, match="is random"):
        values(fl.from_python(Partly(random.random, start)).cache(), executor=executor)


@EXECUTORS
@pytest.mark.parametrize("start", [430, 900])
def test_a_change_to_a_late_tenth_is_found_before_it_is_served(start, executor, monkeypatch):
    cached = fl.from_python(Partly(lambda: float(os.environ["SHIFT"]), start)).cache()
    for shift in (1, 2, 3):
        monkeypatch.setenv("SHIFT", str(shift))
        assert sum(values(cached, executor=executor)) == 100 * shift


def test_each_pass_checks_other_samples():
    seen = []
    cached = numbers(1000).map(fl.pure(lambda own: seen.append(int(own["n"])) or own, 1)).cache()
    passes = []
    for _ in range(4):
        seen.clear()
        epoch(cached, 100, shuffle=False, executor="thread")
        passes.append(frozenset(seen))
    assert len(set(passes[1:])) > 1
    assert all({n // 100 for n in rows} == set(range(10)) for rows in passes)


def test_late_rows_of_a_table_are_checked_too(tmp_path, monkeypatch):
    def late(sample):
        return {"input_ids": np.full(1, int(os.environ["SHIFT"]) * (sample["n"] >= 360))}

    def late_random(sample):
        return {"input_ids": np.full(1, random.randrange(99) * (sample["n"] >= 360))}

    pq.write_table(pa.table({"n": np.arange(400)}), tmp_path / "a.parquet", row_group_size=20)
    table = fl.open(tmp_path / "a.parquet")
    data = table.map(fl.pure(late, 1))
    cached = data.cache()
    for shift in (1, 2):
        monkeypatch.setenv("SHIFT", str(shift))
        for rows in (cached, data.pack_sequences(8, shift_labels=False)):
            assert sum(row["input_ids"].sum() for row in rows) == 40 * shift
    with pytest.raises(fl.ArgumentError, match="are random"):
        table.map(late_random).pack_sequences(8, shift_labels=False)


def test_every_way_to_begin_a_pass_looks_again(monkeypatch):
    cached = numbers(30).map(fl.pure(shifted, 1)).cache()
    drop_in = DataLoader(cached, 30)
    for read in (lambda: [own["x"] for own in cached], lambda: next(iter(drop_in))["x"].tolist()):
        for shift in (0, 0, 5):
            monkeypatch.setenv("SHIFT", str(shift))
            assert read() == list(range(shift, shift + 30))


def test_a_short_run_leaves_no_outdated_entries_for_the_next(tmp_path, monkeypatch):
    def cached(shift):
        monkeypatch.setenv("SHIFT", str(shift))
        return numbers(60).map(fl.pure(shifted, 1)).cache(dir=tmp_path, version=1)

    values(cached(0))
    assert values(cached(5)[:30]) == list(range(5, 35))
    assert values(cached(5)) == list(range(5, 65))
    assert counts(cached(5)) == (60, 0)


def test_a_changed_file_costs_only_its_own_sample(tmp_path):
    for n in range(5):
        (tmp_path / f"{n}.bin").write_bytes(b"old")
    (tmp_path / "a.csv").write_text("path\n" + "".join(f"{n}.bin\n" for n in range(5)))
    files = fl.open(tmp_path / "a.csv").map(fl.ops.ReadFile(field="path"))
    cached = files.map(fl.pure(dict, 1)).cache()
    epoch(cached)
    (tmp_path / "0.bin").write_bytes(b"newer")
    assert counts(cached) == (4, 1)


def test_checks_cost_a_few_samples_a_pass(tmp_path):
    def logged(sample):
        with (tmp_path / "log").open("a") as log:
            log.write(".")
        return sample

    cached = numbers(1000).map(fl.pure(logged, 1)).cache()
    calls = []
    for _ in range(2):
        epoch(cached, 100, executor="process", workers=2)
        calls.append(len((tmp_path / "log").read_text()) - sum(calls))
    assert 1064 <= calls[0] < 1100
    assert 8 <= calls[1] < 50


@pytest.fixture
def lines(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"n": n}) + "\n" for n in range(40))
    )
    return fl.open(path)


def tokens(sample):
    shift = int(os.environ["SHIFT"])
    return {"input_ids": np.full(1 + shift, sample["n"] + shift)}


def test_prepared_tokens_and_lengths_follow_a_hidden_change(lines, monkeypatch):
    for shift in (1, 3):
        monkeypatch.setenv("SHIFT", str(shift))
        data = lines.map(fl.pure(tokens, 1))
        assert data.pack_sequences(8, shift_labels=False)[0]["input_ids"][0] == shift
        with fl.Loader(data, fl.Buckets(tokens=16)) as loader:
            assert max(batch["input_ids"].size for batch in loader) == 16


def test_packing_refuses_to_keep_one_random_result_of_the_tokens(lines):
    def dropping(sample):
        return {"input_ids": np.arange(3 + (fl.rng().random() < 0.1)), "noise": random.random()}

    with pytest.raises(fl.ArgumentError, match=r"are random.*allow_random=True"):
        lines.map(dropping).pack_sequences(8, shift_labels=False)
    assert len(lines.map(dropping).cache(allow_random=True).pack_sequences(8, shift_labels=False))
    steady = lines.map(dropping, lambda sample: sample | {"input_ids": np.arange(4)})
    assert len(steady.pack_sequences(8, shift_labels=False)) == 20


def failing_late(sample):
    if sample["n"] == int(os.environ["FATAL"]):
        raise MemoryError
    return shifted(sample)


@pytest.mark.parametrize("job", ["statistics", "pack"])
def test_an_interrupted_job_does_not_go_on_after_a_hidden_change(job, tmp_path, monkeypatch):
    def mean(shift, fatal):
        monkeypatch.setenv("SHIFT", str(shift))
        monkeypatch.setenv("FATAL", str(fatal))
        data = fl.open(tmp_path / "a.parquet").map(fl.pure(failing_late, 1))
        if job == "pack":
            fl.pack(data, tmp_path / "out")
            data = fl.open(tmp_path / "out")
        return data.statistics()["x"].mean

    pq.write_table(pa.table({"n": np.arange(400)}), tmp_path / "a.parquet", row_group_size=20)
    with pytest.raises(fl.SampleError):
        mean(0, fatal=399)
    assert mean(1000, fatal=-1) == [1199.5]
