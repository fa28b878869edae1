"""What a cache knows a callable or a Python dataset by."""

import collections
import dataclasses
import functools
import os
import pickle
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import feedline as fl
from cache_support import counts
from support import numbers, run


def add(sample, amount):
    return {"n": sample["n"] + amount}


def test_a_callable_is_known_by_its_version_its_code_and_what_it_is_bound_to(tmp_path):
    def first(function, version=1):
        data = numbers(1).map(fl.pure(function, version)).cache(dir=tmp_path, version="data")
        return counts(data)[0], data[0]["n"]

    def adding(amount):
        return lambda sample: add(sample, amount)

    assert [first(adding(1)), first(adding(1)), first(adding(1), 2)] == [(0, 1), (1, 1), (0, 1)]
    assert first(adding(2)) == (0, 2)
    assert [first(functools.partial(add, amount=n)) for n in (3, 4, 3)] == [(0, 3), (0, 4), (1, 3)]
    assert [first(lambda s: add(s, 5)), first(lambda s: add(s, 6))] == [(0, 5), (0, 6)]


@dataclasses.dataclass
class RngOwner:
    held: object

    def __call__(self, sample):
        return sample

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {"n": index}


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


def closing_over(held):
    return lambda sample: sample if held is not sample else None


def linear(n):
    torch.manual_seed(n)
    return torch.nn.Linear(3, 3)


def looped(n):
    items = [n]
    items.append(items)
    return items


HELD = [
    lambda n: [1, [n]],
    lambda n: {"scale": n},
    lambda n: {"a", str(n)},
    lambda n: collections.OrderedDict(a=n),
    lambda n: np.arange(5000) == 777 + n,
    lambda n: np.full((600, 600), n).T,
    lambda n: np.array([str(n), None]),
    lambda n: np.dtype(f"i{n}"),
    lambda n: Path(str(n)),
    lambda n: re.compile("a" * n),
    lambda n: bytes(n),
    lambda n: (np.sin, np.cos)[n - 1],
    lambda n: RngOwner(n).__call__,
    lambda n: Slotted([threading.Lock(), n]),
    np.float32,
    closing_over,
    linear,
    looped,
]


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["closure", "instance", "dataset"])
def test_all_that_it_holds_counts(tmp_path, form):
    def hits(held):
        function = closing_over(held) if form == "closure" else RngOwner(held)
        data = numbers(1).map(fl.pure(function, 1))
        data = fl.from_python(function) if form == "dataset" else data
        return counts(data.cache(dir=tmp_path, ttl="1h"))[0]

    assert [[hits(make(n)) for n in (1, 2, 1)] for make in HELD] == [[0, 0, 1]] * len(HELD)


def test_what_it_writes_to_counts_as_it_is_when_the_cache_is_added(tmp_path):
    def hits(table):
        def transform(sample):
            return {"n": table.setdefault(int(sample["n"]), 0)}

        return counts(numbers(3).map(fl.pure(transform, 1)).cache(dir=tmp_path, version=1))[0]

    assert [hits({}), hits({}), hits({7: 1})] == [0, 3, 0]


def test_each_new_cache_looks_again_and_a_copy_does_not(tmp_path):
    settings = {"amount": 1}
    data = numbers(1).map(fl.pure(functools.partial(add_setting, settings), 1))
    assert data.cache(dir=tmp_path, version=1)[0]["n"] == 1
    settings["amount"] = 2
    cached = data.cache(dir=tmp_path, version=1)
    assert cached[0]["n"] == 2
    settings["unused"] = True
    assert counts(pickle.loads(pickle.dumps(cached))) == (1, 0)


def add_setting(settings, sample):
    return add(sample, settings["amount"])


def test_parts_of_one_dataset_never_share_the_results_of_callables(photos):
    def tagged(tag):
        unseen = iter(lambda: tag, None)
        return fl.open(photos)[:2].map(fl.pure(lambda sample: {"tag": next(unseen)}, 1))

    both = fl.concat([tagged(1), tagged(2)]).cache()
    assert [sample["tag"] for sample in [*both, *both]] == [1, 1, 2, 2] * 2


def test_it_is_the_same_in_every_run(tmp_path):
    (tmp_path / "job.py").write_text(
        "import logging, numpy as np, feedline as fl\n"
        "def make(names, log):\n"
        "    return lambda sample: {'known': log and 'a' in names and 'b' in {'b', 'c', 'd'}}\n"
        "step = fl.pure(make({*'abcdef'}, logging.getLogger('job')), 1)\n"
        "data = fl.from_arrays({'n': np.arange(2)}).map(step).cache(dir='cache', version=1)\n"
        "list(loader := fl.Loader(data, 2, prefetch_next_epoch=False))\n"
        "print(loader.stats()['cache']['hits'])\n"
    )
    runs = [
        run([sys.executable, "job.py"], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert [each.stdout for each in runs] == ["0\n", "2\n"]


def test_random_callables_are_told_apart_too(tmp_path):
    transforms = [lambda s: add(s, 1), lambda s: add(s, 2)]
    options = {"dir": tmp_path, "version": 1, "allow_random": True}
    assert [numbers(1).map(transform).cache(**options)[0]["n"] for transform in transforms] == [
        1,
        2,
    ]
