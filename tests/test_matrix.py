"""Features in combination. Each seeded draw is refused at construction, or keeps all promises.

`FEEDLINE_MATRIX=1000:2000` runs those draws in place of the usual ones.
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
from matrix_data import BAD, COUNT, NOT_IN_FILES, PAYLOADS, Sources, drawing, value_of
from ray_support import ON_RAY
from support import frozen, wait_until

ROW, MEMORY = 16, 8 << 20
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
Draw = dataclasses.make_dataclass("Draw", ["seed", "payload", *AXES])


def drawn(seed, **fixed):
    rng = random.Random(seed)
    draw = Draw(seed + 1, None, **{name: rng.choice(own) for name, own in AXES.items()} | fixed)
    draw.payload = rng.choice(PAYLOADS[draw.source])
    if draw.shape in ("packed rows", "buckets"):
        draw.payload = "text"
        draw.source = rng.choice([name for name in PAYLOADS if "text" in PAYLOADS[name]])
    if draw.source in NOT_IN_FILES or (draw.source, draw.store) == ("folder", "http"):
        draw.store = "local"
    if (draw.source, draw.on_error) == ("iterable", "raise"):
        draw.on_error = "no errors"  # It cannot go on past a bad sample.
    return draw


def refusal(draw):
    """Words of the error, for a combination that docs/guarantees.md lists as refused."""
    is_stream, in_buckets = draw.source == "iterable", draw.shape == "buckets"
    causes = {
        "itera": is_stream
        and (
            draw.shuffle != "none"
            or draw.cache != "none"
            or draw.shape != "plain"
            or draw.on_error == "replace"
            or draw.executor == "ray"
        ),
        "[Bb]uckets": in_buckets and (draw.shuffle not in ("none", "auto", "full")),
        "in_order": in_buckets and not draw.in_order,
        "SQL|query": draw.source == "sql" and draw.executor == "ray",
    }
    return "|".join(words for words, holds in causes.items() if holds)


def parameters():
    first, end = map(int, os.environ.get("FEEDLINE_MATRIX", "0:120").split(":"))
    draws = [drawn(seed) for seed in range(first, end)]
    # Chance alone seldom gives an iterable a combination that it can run.
    possible = {"shuffle": "none", "cache": "none", "shape": "plain", "on_error": "no errors"}
    draws += [drawn(seed, source="iterable", **possible) for seed in range(first, end, 20)]
    draws += [drawn(seed, executor="ray") for seed in range(first, end, 30)]
    for draw in draws:
        marks = ON_RAY if draw.executor == "ray" else []
        yield pytest.param(draw, id=" ".join(map(str, dataclasses.astuple(draw))), marks=marks)


@pytest.fixture(scope="module")
def sources(request, tmp_path_factory):
    with Sources(tmp_path_factory.mktemp("matrix"), request.getfixturevalue) as own:
        yield own


def executor(draw):
    if draw.executor == "ray":
        return fl.ray.Workers(max=1)
    return ["process", "auto"][draw.seed % 2] if draw.executor == "process" else "thread"


class Run:
    """Makes the datasets and the loaders of a draw."""

    def __init__(self, draw, sources, folder):
        self.draw, self.sources, self.folder = draw, sources, folder
        self.bad = set() if draw.on_error == "no errors" else BAD
        self.log, self.made = folder / "draws", contextlib.ExitStack()

    def dataset(self, is_plain):
        draw, cache = self.draw, "none" if is_plain else self.draw.cache
        data = self.sources.open(draw.source, draw.store, draw.payload, self.bad)
        if draw.shape == "filter":
            data = data.filter(lambda sample: sample["n"] % 4 != 3)
        if cache == "raw":
            data = data.cache(dir=self.folder / "cache")
        data = data.map(self.sources.first_steps(draw.payload))
        if draw.shape == "packed rows":
            method = ["concat", "best_fit"][draw.seed % 2]
            data = data.pack_sequences(ROW, method, shift_labels=True, skip_bad=True)
        tiers = {"memory": {}, "disk": {"dir": self.folder / "cache"}, "tiny": {"memory": 30_000}}
        if cache in tiers:
            data = data.cache(**tiers[cache])
        if draw.payload == "image":
            data = data.map(ops.RandomResizedCrop(8), ops.RandomHorizontalFlip())
            data = data.map(ops.Normalize(0.5, 0.25))
        if draw.shape == "mix":
            data = fl.mix([data, data[:10]], [2, 1], COUNT + COUNT // 2)
        elif draw.shape == "concat":
            data = fl.concat([data, data[:10]])
        elif draw.shape == "zip":
            data = fl.zip([data, fl.from_arrays({"twin": np.arange(COUNT)})])
        return data.map(drawing(self.log)) if draw.has_callable else data

    def numbers(self):
        """The record that each sample of the dataset is, worked out without the loader."""
        everything = list(range(COUNT))
        return {
            "filter": [n for n in everything if n % 4 != 3],
            "concat": everything + everything[:10],
        }.get(self.draw.shape, everything)

    def loaders(self, world, batch_size=4, is_plain=False, **changes):
        draw, data = self.draw, self.dataset(is_plain)
        options = {"seed": draw.seed, "last": draw.last, "memory": MEMORY} | SHUFFLES[draw.shuffle]
        options["on_error"] = "raise" if draw.on_error == "no errors" else draw.on_error
        if draw.shuffle == "weights":
            size = COUNT if draw.source == "iterable" else len(data)
            options["sample_weights"] = np.arange(size) % 3
        if draw.shuffle == "balance" and draw.shape == "packed rows":
            del options["balance"]
        if draw.payload == "text" and draw.shape != "packed rows":
            options["collate"] = "pad"
        if is_plain:
            options["workers"] = 0
        else:
            options |= {
                "in_order": draw.in_order,
                "max_slip": 2,
                "prefetch_next_epoch": draw.prefetch_next_epoch,
                "workers": {"none": 0, "ray": draw.seed % 2}.get(draw.executor, 2),
                "executor": executor(draw),
                "cache": fl.AutoCache(dir=self.folder / "cache") if draw.cache == "auto" else None,
            }
        size = fl.Buckets(tokens=60, buckets=3) if draw.shape == "buckets" else batch_size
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
    me, found = psutil.Process(), []
    for task in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            found += [task.parent.name] * bool(re.match(r"feedline-(\d|watch)", task.read_text()))
    for child in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child.pid] * (child.cmdline() == me.cmdline())
    return set(found)


def check_the_plan(run, epoch):
    """A plain loader's epoch, against what the records and the docs say that it must hold."""
    draw = run.draw
    assert len({len(step) for step in epoch}) == 1
    if draw.shape == "packed rows":
        tokenizer = tokenizers.Tokenizer.from_file(str(run.sources.tokenizer))
        texts = [value_of("text", n) for n in range(COUNT) if n not in run.bad]
        expected = collections.Counter(n for own in texts for n in tokenizer.encode(own).ids)
        pairs = zip(field(epoch, "input_ids"), field(epoch, "segment_ids"), strict=True)
        got = collections.Counter(int(n) for ids, segments in pairs for n in ids[segments > 0])
    else:
        expected = collections.Counter(n for n in run.numbers() if n not in run.bad)
        got = collections.Counter(map(int, field(epoch, "n")))
        assert not run.bad & set(field(epoch, "n", valid=False))
    if draw.shape == "zip":
        assert field(epoch, "twin") == field(epoch, "n")
    if draw.shape == "mix" or draw.shuffle in ("weights", "balance", "repeats"):
        assert set(got) <= set(expected)
    elif draw.last == "drop":
        assert got <= expected
    else:
        assert got == expected


def run_until_the_stop(run, loaders, steps):
    """The steps that all ranks have had, and the states after them. An error is a stop too."""
    draw, taken = run.draw, []
    stop = {"start": 0, "middle": 1 + draw.seed % (steps - 1), "last step": steps - 1, "end": steps}
    passes, saved = [iter(loader) for loader in loaders], states(loaders)
    for _ in range(stop[draw.stop]):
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
    assert run.draw.on_error == "raise"
    assert error.op == ("DecodeImage" if run.draw.payload == "image" else "Tokenize")
    assert error.op in str(error)
    assert error.key == dataset.key(error.index)
    if run.draw.shape != "mix":
        assert run.numbers()[error.index] in run.bad


def check_the_same(draw, steps, expected):
    assert len(steps) == len(expected)
    if draw.in_order:
        assert bits(steps) == bits(expected)
    else:
        for own, planned in zip(zip(*steps, strict=True), zip(*expected, strict=True), strict=True):
            assert rows([own]) == rows([planned])
            assert [len(batch.valid) for batch in own] == [len(batch.valid) for batch in planned]


def check_a_whole_epoch(run, loaders, caplog):
    draw, expected = run.draw, run.plain_epoch(0, len(loaders))
    check_the_plan(run, expected)
    caplog.clear()
    epoch = finish(loaders)
    check_the_same(draw, epoch, expected)
    if draw.source != "iterable":
        assert {len(loader) for loader in loaders} == {len(epoch)}
    errors = sum(loader.stats()["errors"] for loader in loaders)
    told = [own for own in caplog.records if own.levelno == logging.WARNING]
    assert errors == sum(record.getMessage().startswith("replaced") for record in told)
    stand_ins = sum(rows(epoch, valid=False).values())
    if draw.last == "drop":
        assert errors == stand_ins
    elif draw.shape != "buckets":
        assert 0 <= stand_ins - errors < 4 * len(loaders)
    return epoch


def check_the_resume(run, taken, saved):
    draw, is_same = run.draw, run.draw.resumed_ranks == "same"
    shape = (draw.ranks, 4) if is_same else (draw.resumed_ranks, 3)
    # A balanced epoch is laid out for the sizes that it begins with.
    planned = rows(run.plain_epoch(1, *((draw.ranks, 4) if taken else shape), last="keep"))
    unbroken, following = run.plain_epoch(1, draw.ranks), run.plain_epoch(2, *shape)
    run.log = run.folder / "draws after the resume"
    loaders = run.loaders(*shape, **run.tolerance())
    if draw.in_order:
        assert saved == saved[:1] * len(saved)
    for loader in loaders:
        loader.load_state_dict(saved[-1] if draw.in_order else saved)
    rest = finish(loaders) if loaders[0].epoch == 1 else []
    delivered = rows(taken + rest)
    if is_same and draw.in_order:
        check_the_same(draw, taken + rest, unbroken)
    if draw.last != "drop":
        assert delivered == planned
    else:
        assert delivered <= planned
        stride = max(4 * draw.ranks, shape[0] * shape[1])
        assert draw.shape == "buckets" or (planned - delivered).total() < stride
    if draw.has_callable and rest:
        made_again = set(map(int, run.log.read_text().split())) & set(field(taken, "draw"))
        assert made_again <= set(field(rest, "draw", valid=False))
    check_the_same(draw, finish(loaders), following)
    return loaders


@pytest.mark.filterwarnings("ignore:this epoch's blocks are dealt", "ignore:.* cannot be read, so")
@pytest.mark.parametrize("draw", list(parameters()))
def test_a_combination_keeps_every_promise_or_is_refused(draw, sources, tmp_path, caplog, request):
    if draw.executor == "ray":
        request.getfixturevalue("ray_cluster")
    run, others = Run(draw, sources, tmp_path), workers()
    with run.made:
        if words := refusal(draw):
            with pytest.raises(fl.ArgumentError, match=words):
                run.loaders(draw.ranks)
            return
        try:
            loaders = run.loaders(draw.ranks)
        except fl.SampleError as error:
            check_the_error(run, run.dataset(is_plain=True), error)
            assert draw.shape == "buckets" or draw.shuffle == "balance"
            loaders = run.loaders(draw.ranks, **run.tolerance())
        held = []
        if draw.on_error == "raise":
            for loader in loaders:
                loader.set_epoch(1)
        else:
            held = check_a_whole_epoch(run, loaders, caplog)
        as_handed_over = bits(held)
        taken, saved = run_until_the_stop(run, loaders, len(held) or len(loaders[0]))
        for loader in loaders:
            assert loader.stats()["memory"]["peak"] <= MEMORY
            loader.close()
        for loader in check_the_resume(run, taken, saved):
            assert loader.stats()["memory"]["peak"] <= MEMORY
    assert bits(held) == as_handed_over
    wait_until(lambda: workers() <= others)
