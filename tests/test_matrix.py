"""Features in combination. Each seeded case is refused at construction, or keeps all promises.

`FEEDLINE_MATRIX=1000:2000` runs those cases in place of the usual ones.
"""

import collections
import contextlib
import dataclasses
import json
import logging
import os
import random
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers

import feedline as fl
from feedline import ops
from matrix_data import BAD, COUNT, NOT_IN_FILES, PAYLOADS, Sources, randomizing, value_of
from ray_support import ON_RAY
from support import frozen, wait_until

ROW = 16
MEMORY = 8 << 20
SHUFFLES = {
    "none": {},
    "auto": {"shuffle": True},
    "full": {"shuffle": "full"},
    "block": {"shuffle": fl.BlockShuffle(window=1)},
    "kept blocks": {"shuffle": fl.BlockShuffle(keep_blocks=True)},
    "weights": {},
    "balance": {"balance": "n"},
    "repeats": {"repeats": 2},
}
AXES = {
    "source": list(PAYLOADS),
    "store": ["local", "local", "http", "s3", "gcs", "azure"],
    "shuffle": list(SHUFFLES),
    "in_order": [True, False],
    "executor": ["none", "thread", "thread", "process"],
    "cache": ["none", "auto", "memory", "disk", "raw", "tiny"],
    "shape": ["plain", "plain", "mix", "concat", "filter", "zip", "packed rows", "buckets"],
    "has_callable": [True, False],
    "on_error": ["no errors", "raise", "replace"],
    "last": ["keep", "pad", "drop"],
    "ranks": [1, 2, 3],
    "resumed_ranks": ["same", "same", 1, 2, 4],
    "stop": ["start", "middle", "middle", "last step", "end"],
    "prefetch_next_epoch": [True, False],
}
Case = dataclasses.make_dataclass("Draw", ["seed", "payload", *AXES])


def chosen(seed, **fixed):
    rng = random.Random(seed)
    case = Case(seed + 1, None, **{name: rng.choice(own) for name, own in AXES.items()} | fixed)
    case.payload = rng.choice(PAYLOADS[case.source])
    if case.shape in ("packed rows", "buckets"):
        case.payload = "text"
        case.source = rng.choice([name for name in PAYLOADS if "text" in PAYLOADS[name]])
    if case.source in NOT_IN_FILES or (case.source, case.store) == ("folder", "http"):
        case.store = "local"
    if (case.source, case.on_error) == ("iterable", "raise"):
        case.on_error = "no errors"  # It cannot go on past a bad sample.
    return case


def refusal(case):
    """Words of the error, for a combination that docs/guarantees.md lists as refused."""
    is_stream = case.source == "iterable"
    in_buckets = case.shape == "buckets"
    causes = {
        "itera|streaming": is_stream
        and (
            case.shuffle != "none"
            or case.cache != "none"
            or case.shape != "plain"
            or case.on_error == "replace"
            or case.executor == "ray"
        ),
        "[Bb]uckets": in_buckets and (case.shuffle not in ("none", "auto", "full")),
        "in_order": in_buckets and not case.in_order,
        "SQL|query": case.source == "sql" and case.executor == "ray",
    }
    return "|".join(words for words, holds in causes.items() if holds)


def parameters():
    first, end = map(int, os.environ.get("FEEDLINE_MATRIX", "0:120").split(":"))
    cases = [chosen(seed) for seed in range(first, end)]
    # Chance alone seldom gives an iterable a combination that it can run.
    possible = {"shuffle": "none", "cache": "none", "shape": "plain", "on_error": "no errors"}
    cases += [chosen(seed, source="iterable", **possible) for seed in range(first, end, 20)]
    cases += [chosen(seed, executor="ray") for seed in range(first, end, 30)]
    for number, case in enumerate(cases):
        marks = ON_RAY if case.executor == "ray" else []
        # `make test` runs a fifth of the usual cases, and `make test-rest` the others.
        if number % 5 and "FEEDLINE_MATRIX" not in os.environ:
            marks = [*marks, pytest.mark.heavy]
        yield pytest.param(case, id=" ".join(map(str, dataclasses.astuple(case))), marks=marks)


@pytest.fixture(scope="module")
def sources(request, tmp_path_factory):
    with Sources(tmp_path_factory.mktemp("matrix"), request.getfixturevalue) as own:
        yield own


def executor(case):
    if case.executor == "ray":
        return fl.ray.Workers(max=1)
    return ["process", "auto"][case.seed % 2] if case.executor == "process" else "thread"


class Run:
    """Makes the datasets and the loaders of a case."""

    def __init__(self, case, sources, folder):
        self.case = case
        self.sources = sources
        self.folder = folder
        self.bad = set() if case.on_error == "no errors" else BAD
        self.log = folder / "draws"
        self.made = contextlib.ExitStack()

    def dataset(self, is_plain):
        case = self.case
        cache = "none" if is_plain else self.case.cache
        data = self.sources.open(case.source, case.store, case.payload, self.bad)
        if case.shape == "filter":
            data = data.filter(lambda sample: sample["n"] % 4 != 3)
        if cache == "raw":
            data = data.cache(dir=self.folder / "cache")
        data = data.map(self.sources.first_steps(case.payload))
        if case.shape == "packed rows":
            method = ["concat", "best_fit"][case.seed % 2]
            data = data.pack_sequences(ROW, method, shift_labels=True, skip_bad=True)
        tiers = {"memory": {}, "disk": {"dir": self.folder / "cache"}, "tiny": {"memory": 30_000}}
        if cache in tiers:
            data = data.cache(**tiers[cache])
        if case.payload == "image":
            data = data.map(ops.RandomResizedCrop(8), ops.RandomHorizontalFlip())
            data = data.map(ops.Normalize(0.5, 0.25))
        if case.shape == "mix":
            data = fl.mix([data, data[:10]], [2, 1], COUNT + COUNT // 2)
        elif case.shape == "concat":
            data = fl.concat([data, data[:10]])
        elif case.shape == "zip":
            data = fl.zip([data, fl.from_arrays({"twin": np.arange(COUNT)})])
        return data.map(randomizing(self.log)) if case.has_callable else data

    def numbers(self):
        """The record that each sample of the dataset is, worked out without the loader."""
        everything = list(range(COUNT))
        return {
            "filter": [n for n in everything if n % 4 != 3],
            "concat": everything + everything[:10],
        }.get(self.case.shape, everything)

    def loaders(self, world, batch_size=4, is_plain=False, **changes):
        case = self.case
        data = self.dataset(is_plain)
        options = {"seed": case.seed, "last": case.last, "memory": MEMORY} | SHUFFLES[case.shuffle]
        options["on_error"] = "raise" if case.on_error == "no errors" else case.on_error
        if case.shuffle == "weights":
            size = COUNT if case.source == "iterable" else len(data)
            options["sample_weights"] = np.arange(size) % 3
        if case.shuffle == "balance" and case.shape == "packed rows":
            del options["balance"]
        if case.payload == "text" and case.shape != "packed rows":
            options["collate"] = "pad"
        if is_plain:
            options["workers"] = 0
        else:
            options |= {
                "in_order": case.in_order,
                "max_slip": 2,
                "prefetch_next_epoch": case.prefetch_next_epoch,
                "workers": {"none": 0, "ray": case.seed % 2}.get(case.executor, 2),
                "executor": executor(case),
                "cache": fl.AutoCache(dir=self.folder / "cache") if case.cache == "auto" else None,
            }
        size = fl.Buckets(tokens=60, buckets=3) if case.shape == "buckets" else batch_size
        options |= changes
        return [
            self.made.enter_context(fl.Loader(data, size, rank=rank, world_size=world, **options))
            for rank in range(world)
        ]

    def plain_epoch(self, epoch, world, batch_size=4, **changes):
        """From loaders with no workers and no cache, in order and never stopped."""
        loaders = self.loaders(world, batch_size, is_plain=True, **self.tolerance(), **changes)
        for loader in loaders:
            loader.set_epoch(epoch)
        return finish(loaders)

    def tolerance(self):
        return {"on_error": "replace"} if self.bad else {}


def rows(steps, valid=True):
    """The index and the bits of each row, without any padding."""
    found = collections.Counter()
    for batch in (batch for step in steps for batch in step):
        for row in np.flatnonzero(batch.valid == valid):
            fields = {name: values[row] for name, values in batch.items()}
            if (mask := fields.pop("attention_mask", None)) is not None:
                fields["input_ids"] = fields["input_ids"][mask == 1]
            bits = tuple((name, np.asarray(own).tobytes()) for name, own in fields.items())
            found[int(batch.indices[row]), bits] += 1
    return found


def field(steps, name, valid=True):
    return [own for step in steps for b in step for own in np.asarray(b[name])[b.valid == valid]]


def bits(steps):
    return [[frozen(batch) for batch in step] for step in steps]


def states(loaders):
    return json.loads(json.dumps([loader.state_dict() for loader in loaders]))


def finish(loaders):
    """The rest of the epoch, in equal steps."""
    return list(zip(*loaders, strict=True))


def workers():
    """The engine's worker threads, and the processes that were forked from this one."""
    me = psutil.Process()
    found = []
    for task in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            found += [task.parent.name] * bool(re.match(r"feedline-(\d|watch)", task.read_text()))
    for child in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child.pid] * (child.cmdline() == me.cmdline())
    return set(found)


def check_the_plan(run, epoch):
    """A plain loader's epoch, against what the records and the docs say that it must hold."""
    case = run.case
    assert len({len(step) for step in epoch}) == 1
    if case.shape == "packed rows":
        tokenizer = tokenizers.Tokenizer.from_file(str(run.sources.tokenizer))
        texts = [value_of("text", n) for n in range(COUNT) if n not in run.bad]
        expected = collections.Counter(n for own in texts for n in tokenizer.encode(own).ids)
        pairs = zip(field(epoch, "input_ids"), field(epoch, "segment_ids"), strict=True)
        got = collections.Counter(int(n) for ids, segments in pairs for n in ids[segments > 0])
    else:
        expected = collections.Counter(n for n in run.numbers() if n not in run.bad)
        got = collections.Counter(map(int, field(epoch, "n")))
        assert not run.bad & set(field(epoch, "n", valid=False))
    if case.shape == "zip":
        assert field(epoch, "twin") == field(epoch, "n")
    if case.shape == "mix" or case.shuffle in ("weights", "balance", "repeats"):
        assert set(got) <= set(expected)
    elif case.last == "drop":
        assert got <= expected
    else:
        assert got == expected


def run_until_the_stop(run, loaders, steps):
    """The steps that all ranks have had, and the states after them. An error is a stop too."""
    case = run.case
    taken = []
    stop = {"start": 0, "middle": 1 + case.seed % (steps - 1), "last step": steps - 1, "end": steps}
    passes = [iter(loader) for loader in loaders]
    saved = states(loaders)
    for _ in range(stop[case.stop]):
        step = []
        for loader, batches in zip(loaders, passes, strict=True):
            try:
                step.append(next(batches))
            except fl.SampleError as error:
                check_the_error(run, loader.dataset, error)
                assert states([loader]) == [saved[loader.rank]]
                return taken, saved
        taken.append(step)
        saved = states(loaders)
    return taken, saved


def check_the_error(run, dataset, error):
    assert run.case.on_error == "raise"
    assert error.op == ("DecodeImage" if run.case.payload == "image" else "Tokenize")
    assert error.op in str(error)
    assert error.key == dataset.key(error.index)
    if run.case.shape != "mix":
        assert run.numbers()[error.index] in run.bad


def check_the_same(case, transforms, expected):
    assert len(transforms) == len(expected)
    if case.in_order:
        assert bits(transforms) == bits(expected)
    else:
        for own, planned in zip(
            zip(*transforms, strict=True), zip(*expected, strict=True), strict=True
        ):
            assert rows([own]) == rows([planned])
            assert [len(batch.valid) for batch in own] == [len(batch.valid) for batch in planned]


def check_a_whole_epoch(run, loaders, caplog):
    case = run.case
    expected = run.plain_epoch(0, len(loaders))
    check_the_plan(run, expected)
    caplog.clear()
    epoch = finish(loaders)
    check_the_same(case, epoch, expected)
    if case.source != "iterable":
        assert {len(loader) for loader in loaders} == {len(epoch)}
    errors = sum(loader.stats()["errors"] for loader in loaders)
    told = [own for own in caplog.records if own.levelno == logging.WARNING]
    assert errors == sum(record.getMessage().startswith("replaced") for record in told)
    replacements = sum(rows(epoch, valid=False).values())
    if case.last == "drop":
        assert errors == replacements
    elif case.shape != "buckets":
        assert 0 <= replacements - errors < 4 * len(loaders)
    return epoch


def check_the_resume(run, taken, saved):
    case = run.case
    is_same = run.case.resumed_ranks == "same"
    shape = (case.ranks, 4) if is_same else (case.resumed_ranks, 3)
    # A balanced epoch is laid out for the sizes that it begins with.
    planned = rows(run.plain_epoch(1, *((case.ranks, 4) if taken else shape), last="keep"))
    unbroken = run.plain_epoch(1, case.ranks)
    following = run.plain_epoch(2, *shape)
    run.log = run.folder / "draws after the resume"
    loaders = run.loaders(*shape, **run.tolerance())
    if case.in_order:
        assert saved == saved[:1] * len(saved)
    for loader in loaders:
        loader.load_state_dict(saved[-1] if case.in_order else saved)
    rest = finish(loaders) if loaders[0].epoch == 1 else []
    delivered = rows(taken + rest)
    if is_same and case.in_order:
        check_the_same(case, taken + rest, unbroken)
    if case.last != "drop":
        assert delivered == planned
    else:
        assert delivered <= planned
        stride = max(4 * case.ranks, shape[0] * shape[1])
        assert case.shape == "buckets" or (planned - delivered).total() < stride
    if case.has_callable and rest:
        made_again = set(map(int, run.log.read_text().split())) & set(field(taken, "random_value"))
        assert made_again <= set(field(rest, "random_value", valid=False))
    check_the_same(case, finish(loaders), following)
    return loaders


@pytest.mark.filterwarnings(
    "ignore:this epoch's blocks are divided", "ignore:.* cannot be read, so"
)
@pytest.mark.parametrize("case", list(parameters()))
def test_a_combination_keeps_every_promise_or_is_refused(case, sources, tmp_path, caplog, request):
    if case.executor == "ray":
        request.getfixturevalue("ray_cluster")
    run = Run(case, sources, tmp_path)
    others = workers()
    with run.made:
        if words := refusal(case):
            with pytest.raises(fl.ArgumentError, match=words):
                run.loaders(case.ranks)
            return
        try:
            loaders = run.loaders(case.ranks)
        except fl.SampleError as error:
            check_the_error(run, run.dataset(is_plain=True), error)
            assert case.shape == "buckets" or case.shuffle == "balance"
            loaders = run.loaders(case.ranks, **run.tolerance())
        held = []
        if case.on_error == "raise":
            for loader in loaders:
                loader.set_epoch(1)
        else:
            held = check_a_whole_epoch(run, loaders, caplog)
        as_yielded = bits(held)
        taken, saved = run_until_the_stop(run, loaders, len(held) or len(loaders[0]))
        for loader in loaders:
            assert loader.stats()["memory"]["peak"] <= MEMORY
            loader.close()
        for loader in check_the_resume(run, taken, saved):
            assert loader.stats()["memory"]["peak"] <= MEMORY
    assert bits(held) == as_yielded
    wait_until(lambda: workers() <= others)
