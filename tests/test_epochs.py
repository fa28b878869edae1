"""What one pass leaves for the next: changes to the dataset, early ends, and lost batches."""

import itertools
import json
import os
import signal
import time

import numpy as np
import pytest

import feedline as fl
from feedline.torch import DataLoader
from support import Items, numbers, valid_numbers, wait_until


class Curriculum:
    epoch = None

    def __len__(self):
        return 64

    def __getitem__(self, n):
        return {"n": self.epoch}


@pytest.mark.parametrize("batches", [1, 3, None])
@pytest.mark.parametrize("options", [{}, {"executor": "thread"}, {"workers": 0}])
def test_every_sample_sees_what_was_changed_before_its_pass(options, batches):
    dataset = Curriculum()
    scale = {}
    data = fl.from_python(dataset).map(lambda sample: {"n": sample["n"] * scale["by"]})
    loader = fl.Loader(data, 4, **options)
    for epoch in range(1, 4):
        loader.set_epoch(epoch)
        dataset.epoch = epoch
        scale["by"] = 10 * epoch
        assert set(valid_numbers(itertools.islice(loader, batches))) == {10 * epoch**2}


def test_every_sample_sees_what_was_written_to_its_array():
    labels = np.zeros(64, np.int64)
    loader = fl.Loader(fl.from_arrays({"n": labels}), 4)
    for epoch in range(4):
        labels[:] = epoch
        assert set(valid_numbers(loader)) == {epoch}
        time.sleep(0.01)


def test_a_python_dataset_whose_length_has_changed_is_refused():
    loader = fl.Loader(fl.from_python(items := list(range(8))), 4)
    list(loader)
    items.append(8)
    with pytest.raises(fl.SourceError, match=r"had 8 items .* now has 9"):
        iter(loader)


def test_files_are_prefetched_across_epochs(photos):
    loader = fl.Loader(fl.open(photos), 4)
    list(loader)
    wait_until(lambda: loader.stats()["ready_batches"] > 0)


def test_explain_recommends_keeping_the_workers():
    for prefetch in ("auto", True):
        loader = fl.Loader(numbers(4).map(dict), 4, prefetch_next_epoch=prefetch)
        for _ in range(4):
            list(loader)
        assert ("pass prefetch_next_epoch=True" in loader.explain()) == (prefetch == "auto")


class Rotating:
    """An iterable with another order in each epoch."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"n": n} for n in np.random.default_rng(self.epoch).permutation(1000).tolist())


@pytest.fixture(params=["map-style", "iterable"])
def load(request):
    if request.param == "iterable":
        return lambda **options: fl.Loader(fl.from_python(Rotating()), 10, **options)
    return lambda **options: fl.Loader(numbers(1000), 10, shuffle=True, **options)


def start(loader, batches):
    return valid_numbers(itertools.islice(loader, batches))


def starts(load, epochs, batches):
    whole = load()
    return [valid_numbers(whole)[: 10 * batches] for _ in range(epochs)]


def test_a_pass_that_ends_early_is_followed_by_the_next_epoch(load):
    loader = load()
    assert [start(loader, 10) for _ in range(5)] == starts(load, 5, 10)


def test_only_a_first_peek_starts_again(load):
    loader = load()
    expected = starts(load, 4, 1)
    iter(loader)
    assert [start(loader, 1) for _ in range(5)] == [expected[0], *expected]


def test_a_peek_between_epochs_keeps_ranks_in_step(load):
    peeking = load()
    other = load()
    for _ in range(3):
        next(iter(peeking))
        assert valid_numbers(peeking) == valid_numbers(other)


def test_set_epoch_decides_after_a_short_pass(load):
    loader = load()
    expected = starts(load, 3, 4)
    found = []
    for epoch in (0, 1, 1, 2):
        loader.set_epoch(epoch)
        found.append(start(loader, 4))
    assert found == [expected[epoch] for epoch in (0, 1, 1, 2)]


def test_a_short_pass_over_a_watched_folder_is_followed_by_a_new_listing(tmp_path):
    (tmp_path / "0.jsonl").write_text('{"n": 0}\n' * 8)
    loader = fl.Loader(fl.open(tmp_path, watch=True), 2)
    start(loader, 2)
    (tmp_path / "1.jsonl").write_text('{"n": 1}\n' * 8)
    os.utime(tmp_path / "1.jsonl", (1, 1))
    assert len(valid_numbers(loader)) == 16


def failing(error, at):
    """A collate that fails once at each of some batches."""
    calls = itertools.count()

    def collate(samples):
        if next(calls) in at:
            raise error
        return {"n": np.array([sample["n"] for sample in samples])}

    return collate


def drain(loader, errors):
    """All numbers of a pass that is retried after each error, which must not move the state."""
    batches = iter(loader)
    found = []
    while True:
        state = loader.state_dict()
        try:
            found += next(batches)["n"].tolist()
        except StopIteration:
            return found
        except errors:
            assert loader.state_dict() == state


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, StopIteration])
def test_an_exception_in_collate_loses_no_batch(load, error):
    loader = load(collate=failing(error, {0, 7, 8, 102}))
    assert drain(loader, (ValueError, KeyboardInterrupt, RuntimeError)) == valid_numbers(load())
    assert loader.epoch == 1


@pytest.mark.parametrize("in_order", [True, False])
def test_a_batch_that_was_loaded_again_is_recorded_once(tmp_path, in_order):
    data = numbers(40).map(dict)
    path = tmp_path / "order"
    collate = failing(ValueError, {0, 4, 11})
    found = drain(fl.Loader(data, 4, collate=collate, record=path, in_order=in_order), ValueError)
    assert sorted(found) == list(range(40))
    assert valid_numbers(fl.Loader(data, 4, replay=path)) == found


def test_interrupts_at_any_moment_lose_no_batch():
    def interrupt(_, frame):
        # Only inside the loader: a batch that has reached this test is the test's to keep.
        if "feedline" in frame.f_globals["__name__"] and armed:
            armed.clear()
            raise KeyboardInterrupt

    batches = iter(fl.Loader(numbers(40_000), 2))
    found = []
    count = 0
    armed = []
    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-4)
    try:
        while len(found) < 20_000:
            armed.append(True)
            try:
                found.append(next(batches))
            except KeyboardInterrupt:
                count += 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
    assert count > 0
    assert valid_numbers(found) == list(range(40_000))


def test_an_interrupted_iterable_resumes_from_its_state():
    class Interrupted:
        is_first = True

        def __iter__(self):
            for n in range(20):
                if n == 9 and self.is_first:
                    self.is_first = False
                    raise KeyboardInterrupt
                yield {"n": n}

    batches = iter(loader := fl.Loader(fl.from_python(Interrupted()), 4))
    found = start(batches, 2)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(fl.SourceError, match="load_state_dict"):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert found + valid_numbers(loader) == list(range(20))


@pytest.mark.parametrize(
    ("workers", "error"), [(0, ValueError), (1, ValueError), (0, KeyboardInterrupt)]
)
def test_the_drop_in_resumes_at_the_batch_that_failed(workers, error):
    dataset = Items(20, lambda _: None)
    loader = DataLoader(dataset, 4, num_workers=workers, collate_fn=failing(error, {2}))
    batches = iter(loader)
    next(batches)
    next(batches)
    with pytest.raises(error):
        next(batches)
    resumed = DataLoader(dataset, 4)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [n for batch in resumed for n in batch["n"].tolist()] == list(range(8, 20))
    # As in torch, the loop goes on past an exception. An interrupt is no fault of the batch.
    assert next(batches)["n"][0] == (12 if error is ValueError else 8)
