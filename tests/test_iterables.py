"""A Loader whose dataset is a Python iterable."""

import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from support import frozen, valid_numbers


class Counting:
    def __init__(self, count):
        self.count = count
        self.epochs = []

    def __iter__(self):
        reused = np.zeros((6, 6), np.uint8)
        for n in range(self.count):
            reused[:] = np.arange(36).reshape(6, 6) + n % 100
            yield {"n": n, "image": reused}

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


def pipeline(source):
    randomized = fl.from_python(source).map(
        lambda sample: sample | {"random_value": fl.rng().random()}
    )
    return randomized.map(ops.RandomCrop(3)).rename({"image": "crop"})


@pytest.mark.heavy
@given(
    count=st.integers(4, 50),
    batch_size=st.integers(1, 6),
    world_size=st.integers(1, 3),
    last=st.sampled_from(["keep", "pad"]),
    workers=st.sampled_from([(0, "thread"), (2, "thread"), (2, "process")]),
)
def test_valid_rows_and_steps_are_those_of_a_list(count, batch_size, world_size, last, workers):
    def rows(batch):
        return len(batch.valid), [
            value[batch.valid].tolist() for value in (batch.indices, *batch.values())
        ]

    listed = [{name: np.copy(value) for name, value in item.items()} for item in Counting(count)]
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "last": last, "seed": 3}
        expected = fl.Loader(pipeline(listed), batch_size, **options)
        options |= {"workers": workers[0], "executor": workers[1]}
        loader = fl.Loader(pipeline(Counting(count)), batch_size, **options)
        for _ in range(2):
            assert list(map(rows, loader)) == list(map(rows, expected))
    assert loader.epoch == 2


def test_drop_leaves_out_the_short_step_on_every_rank():
    loaders = [
        fl.Loader(fl.from_python(Counting(11)), 3, rank=n, world_size=2, last="drop")
        for n in (0, 1)
    ]
    assert list(map(valid_numbers, loaders)) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_resume_is_exact_at_another_world_size(executor):
    source = Counting(40)
    loader = fl.Loader(pipeline(source), 4, executor=executor)
    loader.set_epoch(3)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    state = loader.state_dict()
    assert state == {"iterable_version": 1, "seed": 0, "epoch": 3, "position": 12}
    expected = {random_value for batch in batches for random_value in batch["random_value"]}
    found = set()
    for rank in range(3):
        resumed = fl.Loader(pipeline(source), 5, rank=rank, world_size=3, executor=executor)
        resumed.load_state_dict([state, state])
        found |= {
            random_value for batch in resumed for random_value in batch["random_value"][batch.valid]
        }
    assert (found, source.epochs) == (expected, [3] * 4)
    for bad, message in [
        ({"seed": 1}, "seed=1"),
        ({"position": -1}, "not the state"),
        ({"iterable_version": 2}, "newer"),
    ]:
        with pytest.raises(fl.StateError, match=message):
            loader.load_state_dict(state | bad)


def test_an_endless_iterator_is_read_a_little_ahead_and_only_once():
    counter = itertools.count()
    loader = fl.Loader(fl.from_python(counter, fields=["n"]), 4)
    assert valid_numbers(itertools.islice(loader, 5)) == list(range(20))
    assert next(counter) <= 4 * (5 + 8)
    assert "one thread reads in order" in loader.explain()
    with pytest.raises(fl.SourceError, match="can be read only once"):
        iter(loader)


def test_a_peek_does_not_disturb_the_next_pass_of_an_iterable_with_one_cursor():
    class Cursor:
        def __iter__(self):
            self.n = -1
            while self.n < 63:
                time.sleep(0.001)
                self.n += 1
                yield {"n": self.n}

    loader = fl.Loader(fl.from_python(Cursor()), 4)
    next(iter(loader))
    assert valid_numbers(loader) == list(range(64))


def test_an_abandoned_pass_starts_again():
    loader = fl.Loader(pipeline(Counting(40)), 4)
    first = frozen(next(iter(loader)))
    assert frozen(next(iter(loader))) == first


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_errors_come_in_their_turn_and_the_position_stays(executor):
    def items():
        yield from range(9)
        raise OSError("the stream broke")

    broken = fl.from_python(items(), fields=["n"])
    bad_transform = fl.from_python(Counting(20)).map(
        lambda sample: {"n": sample["n"] + 0 // (sample["n"] - 9)}
    )
    for dataset, error in [(broken, OSError), (bad_transform, fl.SampleError)]:
        batches = iter(loader := fl.Loader(dataset, 4, executor=executor))
        assert valid_numbers([next(batches), next(batches)]) == list(range(8))
        for _ in range(2):
            with pytest.raises(error):
                next(batches)
        assert loader.state_dict()["position"] == 8


def test_items_that_cannot_reach_a_process_are_an_error():
    with pytest.raises(fl.ArgumentError, match="needs items that can be pickled"):
        list(fl.Loader(fl.from_python(iter([threading.Lock()])), 1, executor="process"))


def test_what_needs_samples_by_number_is_refused():
    dataset = pipeline(Counting(9))
    assert [sample["n"] for sample in dataset] == list(range(9))
    assert dataset.schema["crop"].shape == (3, 3)
    for use in [
        len,
        lambda d: d[0],
        lambda d: d.select([0]),
        lambda d: d.split({"a": 1}),
        lambda d: fl.concat([d, d]),
        lambda d: len(fl.Loader(d, 2)),
        lambda d: fl.Loader(d, 2).batch_at(0),
        lambda d: fl.Loader(d, 2, shuffle=True),
        lambda d: fl.Loader(d, 2, on_error="replace"),
        lambda d: fl.Loader(d, 2, timeout=1),
        lambda d: fl.from_python(Counting(1), sizes=[1]),
    ]:
        with pytest.raises(fl.ArgumentError, match=r"itera|streaming"):
            use(dataset)
