"""Small samples: seeding only where a dataset draws, quick collation, and `__getitems__`."""

import random
import time

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import _draws
from feedline.torch import DataLoader
from support import Computed

DRAWS = {
    "nothing": lambda: 0.0,
    "python": lambda: random.gauss(0, 1),
    "numpy": np.random.standard_normal,
    "torch": lambda: torch.rand(1).item(),
    "rng": lambda: fl.rng().random(),
}


def states():
    return repr((random.getstate(), np.random.get_state(False), torch.get_rng_state().tolist()))


def values(dataset, **options):
    loader = DataLoader(dataset, 4, generator=torch.Generator().manual_seed(1), **options)
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("always", DRAWS)
@pytest.mark.parametrize("late", DRAWS)
def test_batches_are_as_if_all_were_seeded_and_the_loops_generators_stay(always, late, monkeypatch):
    dataset = Computed(
        60, lambda index: DRAWS[always]() + (DRAWS[late]() if index in (22, 41) else 0)
    )
    # Each now keeps a second variate for its next call.
    random.gauss(0, 1)
    np.random.standard_normal()
    before = states()
    found = values(dataset)
    assert states() == before
    assert found == values(dataset, native=False)
    # As if the draws were within a library, whose code is not searched.
    monkeypatch.setattr(_draws, "mentioned", lambda *_: set())
    before = states()
    assert (values(dataset), states()) == (found, before)


def test_a_dataset_that_never_draws_is_seeded_for_one_batch_and_loaded_once():
    seen = []
    own_seed = (seed := torch.default_generator.initial_seed)()

    def load(index):
        seen.append(index)
        return index > 0 and seed() != own_seed

    assert np.flatnonzero(values(Computed(40, load))).tolist() == [1, 2, 3]
    assert seen == list(range(40))


@pytest.mark.parametrize(
    "draw",
    [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(1), random.random],
)
def test_a_rare_draw_in_the_datasets_code_loads_no_sample_twice(draw):
    seen = []

    def load(index):
        seen.append(index)
        return float(draw()) if index == 42 else 0.0

    values(Computed(60, load))
    assert seen == list(range(60))


def test_from_python_yields_each_items_first_fetch():
    counts = np.zeros(2000, int)

    def count(index, _):
        counts[index] += 1
        return counts[index]

    assert all(
        (batch["n"] == 1).all() for batch in fl.Loader(fl.from_python(Table(count)), 50, workers=1)
    )


def test_a_dataset_that_reads_the_seed_or_gains_a_generator_is_still_seeded():
    class Lazy(Computed):
        def __getitem__(self, index):
            if index >= 8 and not hasattr(self, "rng"):
                self.rng = np.random.default_rng()
            return self.rng.random() if index >= 8 else 0.0

    reader = Computed(40, lambda _: torch.initial_seed())
    assert values(reader) == values(reader, native=False)
    assert values(Lazy(300, None))[16:] == values(Lazy(300, None), native=False)[16:]


def test_an_error_in_an_unseeded_batch_names_its_index():
    with pytest.raises(ZeroDivisionError, match="at dataset index 21"):
        values(Computed(40, lambda index: 1 / (index - 21)))


@pytest.mark.parametrize(
    "rows",
    [
        [(torch.ones(2), 1), (torch.zeros(2), -(2**63))],
        [(1, True, 0.5, "a", {"x": 1}), (True, False, 2, "b", {"x": 2})],
        [(1,), (2.5,)],
        [(1,), (torch.tensor(2),)],
        [(1,), (2**70,)],
        [(1, 2), (3,)],
        [(torch.ones(2),), (torch.ones(3),)],
        [(torch.ones(2).to_sparse(),)] * 2,
        [(), ()],
    ],
)
def test_collation_gives_torchs_result_or_error(rows):
    def outcome(kind):
        try:
            return repr(list(kind(rows, 2)))
        except Exception as error:
            return type(error)

    assert outcome(DataLoader) == outcome(torch.utils.data.DataLoader)


class Table:
    def __init__(self, row=lambda index, indices: index):
        self.row = row

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return {"n": self.row(index, [index])}

    def __getitems__(self, indices):
        fl._native.count_event("batches")
        return [{"n": self.row(index, indices)} for index in indices]


class Doubled(Table):
    def __getitem__(self, index):
        return {"n": 2 * index}


@pytest.mark.parametrize(
    ("table", "is_batched"),
    [
        (Table(), True),
        (torch.utils.data.Subset(Table(), range(1999, 0, -1)), True),
        (Table(lambda index, indices: max(indices)), False),
        (Table(lambda index, indices: index + (index > 500) * random.random()), None),
        (Doubled(), False),
    ],
)
def test_from_python_uses_getitems_where_that_changes_nothing(table, is_batched):
    def numbers(loader):
        return np.concatenate([batch["n"] for batch in loader]).tolist()

    loader = fl.Loader(fl.from_python(table), 50, workers=1)
    assert numbers(loader) == numbers(fl.Loader(fl.from_python(table), 50, workers=0))
    assert is_batched in (None, loader.stats()["events"].get("batches", 0) > 5)


def test_from_python_blames_the_right_item_of_a_batch():
    with pytest.raises(fl.SampleError) as raised:
        list(fl.Loader(fl.from_python(Table(lambda index, _: 1 // (index - 777))), 50, workers=1))
    assert raised.value.index == 777


def test_a_batch_from_getitems_counts_as_that_many_samples():
    loader = DataLoader(
        Table(lambda *_: time.sleep(0.002) or 0), 50, sampler=range(200), num_workers=1
    )
    list(loader)
    stats = loader.stats()
    stage = max(stats["stages"], key=lambda stage: stage["seconds"])
    assert stage["microseconds_per_sample"] == pytest.approx(1e6 * stage["seconds"] / 200)
    assert 0.002 <= stats["sample_seconds"]["p50"] < stage["seconds"] / 20
