"""The promises, as seeded properties over sizes, batch sizes, world sizes, workers and stops."""

import itertools
import json
import logging

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from support import encode, frozen, noise, numbers, on_threads, photograph, run, script, wait_until

counts = st.integers(1, 90)
batch_sizes = st.integers(1, 12)
world_sizes = st.integers(1, 5)
worker_counts = st.integers(0, 5)
seeds = st.integers(0, 2**64 - 1)
lasts = st.sampled_from(["keep", "pad", "drop"])

FILES = [encode(photograph(20 + n % 7, 30 - n % 5, n)) for n in range(90)]


def jitter(sample):
    return {**sample, "extra": fl.rng().random(fl.rng().integers(1, 3))}


def columns(count):
    transforms = ops.RandomCrop(6, padding=2), ops.RandomHorizontalFlip(), ops.Normalize(0.5, 0.2)
    return fl.from_arrays({"image": noise(count, 6, 6), "n": np.arange(count)}).map(transforms)


def files(count, contents=FILES):
    data = fl.from_arrays({"image": contents[:count], "n": np.arange(count)})
    return data.map(fl.recipes.imagenet_train(8))


# One for each way through the engine: by column, by sample, and through Python with ragged results.
pipelines = st.sampled_from([columns, files, lambda count: files(count).map(jitter)])


def ranks(data, batch_size, world_size, **options):
    return [
        fl.Loader(data, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def rows(batches):
    """Each valid row's number and pixels."""
    return [
        (int(batch["n"][row]), batch["image"][row].tobytes())
        for batch in batches
        for row in np.flatnonzero(batch.valid)
    ]


@given(pipelines, counts, batch_sizes, world_sizes, worker_counts, lasts, st.booleans())
def test_each_sample_once_in_equal_steps(make, count, batch_size, world, workers, last, shuffle):
    stride = batch_size * world
    assume(last != "drop" or count >= stride)
    loaders = ranks(make(count), batch_size, world, workers=workers, last=last, shuffle=shuffle)
    steps = count // stride if last == "drop" else -(-count // stride)
    for _ in range(2):
        epochs = [list(loader) for loader in loaders]
        assert {len(batches) for batches in epochs} == {len(each) for each in loaders} == {steps}
        delivered = [n for batches in epochs for n, _ in rows(batches)]
        assert len(set(delivered)) == len(delivered) == min(count, steps * stride)
        for batch in itertools.chain(*epochs):
            assert batch["n"].tolist() == batch.indices.tolist()
            assert len(batch["image"]) == len(batch.valid) >= (1 if last == "keep" else batch_size)
            assert last != "keep" or batch.valid.all() or len(batch.valid) == 1


@given(pipelines, counts, batch_sizes, worker_counts, seeds, st.integers(0, 9))
def test_batches_are_bit_identical_however_they_are_made(
    make, count, batch_size, workers, seed, epoch
):
    data = make(count)
    one, many = (
        fl.Loader(data, batch_size, shuffle=True, seed=seed, workers=each) for each in (1, workers)
    )
    for loader in (one, many):
        loader.set_epoch(epoch)
    expected = list(one)
    assert list(map(frozen, many)) == list(map(frozen, expected))
    step = seed % len(one)
    assert frozen(many.batch_at(step, epoch)) == frozen(expected[step])
    alone = data.sample(expected[step].indices[0], seed, epoch)
    assert alone["image"].tobytes() == expected[step]["image"][0].tobytes()


@given(pipelines, counts, batch_sizes, world_sizes, worker_counts, lasts, st.integers(0, 200))
def test_resume_gives_the_very_same_batches(make, count, batch_size, world, workers, last, stop):
    assume(last != "drop" or count >= batch_size * world)
    options = {"shuffle": True, "last": last, "rank": stop % world, "world_size": world}
    first = fl.Loader(make(count), batch_size, **options)
    states = [first.state_dict()]
    batches = []
    for batch in itertools.chain(first, first):
        batches.append(frozen(batch))
        states.append(first.state_dict())
    for at in {0, stop % len(batches), len(first) - 1, len(first)}:
        second = fl.Loader(make(count), batch_size, workers=workers, **options)
        second.load_state_dict(json.loads(json.dumps(states[at])))
        rest = []
        for epoch in range(second.epoch, 2):
            second.set_epoch(epoch)
            rest += map(frozen, second)
        assert rest == batches[at:]


@given(pipelines, counts, st.lists(st.tuples(batch_sizes, world_sizes, st.integers(0, 4))))
def test_resume_at_other_world_sizes_completes_the_epoch(make, count, legs):
    data = make(count)
    delivered = []
    state = fl.Loader(data, 1, shuffle=True).state_dict()
    for batch_size, world, steps in [*legs, (3, 2, None)]:
        loaders = ranks(data, batch_size, world, shuffle=True)
        for loader in loaders:
            loader.load_state_dict(state)
            delivered += rows(itertools.islice(loader, steps))
        state = [loader.state_dict() for loader in loaders]
        assert state == state[:1] * world
        if state[0]["epoch"] == 1:
            break
    assert sorted(delivered) == sorted(rows(fl.Loader(data, 7, shuffle=True)))


@given(counts, batch_sizes, st.integers(0, 90), worker_counts)
def test_resume_reads_nothing_that_was_consumed(count, batch_size, stop, workers):
    first = on_threads(numbers(count), batch_size, shuffle=True)
    read = []
    consumed = [n for batch in itertools.islice(first, stop % len(first)) for n in batch["n"]]
    watched = numbers(count).map(lambda sample: read.append(sample["n"]) or sample)
    second = on_threads(
        watched, batch_size, shuffle=True, workers=workers, prefetch_next_epoch=False
    )
    second.load_state_dict(first.state_dict())
    list(second)
    assert sorted(read + consumed) == list(range(count))


@given(st.sampled_from([columns, files]), counts, batch_sizes, worker_counts, st.floats(1, 6))
def test_buffers_stay_within_the_budget(make, count, batch_size, workers, batches_of_room):
    data = make(count)
    batch_bytes = sum(array.nbytes for array in fl.Loader(data, batch_size).batch_at(0).values())
    budget = int(batch_bytes * batches_of_room)
    loader = fl.Loader(data, batch_size, workers=workers, memory=budget)
    for _ in loader:
        memory = loader.stats()["memory"]
        assert memory["prefetched"] + memory["idle"] + memory["jpeg_indexes"] <= budget
    assert batch_bytes <= loader.stats()["memory"]["peak"] <= budget


@pytest.mark.parametrize("ragged", [False, True])
def test_the_budget_holds_back_callables(ragged):
    made = []

    def make(sample):
        made.append(sample["n"])
        return {"x": np.zeros(1000 - ragged * (sample["n"] % 2), np.uint8)}

    # Samples of the next epoch that seemed slow in this one would start early, and take room.
    options = {"workers": 3, "memory": 3 * 4000, "prefetch_next_epoch": False}
    loader = on_threads(numbers(400).map(make), 4, **options)
    for taken, _ in enumerate(loader, start=1):
        wait_until(lambda taken=taken: len(made) >= min(4 * (taken + 3), 400))
        assert len(made) <= 4 * (taken + 3)
    assert loader.stats()["memory"]["peak"] <= 3 * 4000


def test_the_process_really_stays_small():
    source = """
        import resource
        data = fl.from_arrays({"image": np.zeros((1, 1000, 1000), "u1")}).select([0] * 400)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for batch in fl.Loader(data.map(fl.ops.Normalize(0.5, 1)), 2, workers=16, memory="17MB"):
            time.sleep(0.002)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(grown * (1 if sys.platform == "darwin" else 1024))
    """
    # The budget, two batches in the loop's hands, and slack; unbounded, it would be 270 MB.
    assert int(run(script(source)).stdout) < 17e6 + 2 * 8e6 + 30e6


@given(pipelines, counts, batch_sizes, worker_counts, st.integers(1, 4))
def test_what_the_user_holds_never_changes(make, count, batch_size, workers, every):
    loader = fl.Loader(make(count), batch_size, shuffle=True, workers=workers)
    held = []
    for step, batch in enumerate(itertools.chain(loader, loader, loader)):
        if step % every == 0:
            view = batch["image"][-1, 0]
            held.append((view, view.tobytes()))
    loader.close()
    assert all(view.tobytes() == original for view, original in held)


@given(st.data(), st.integers(2, 60), batch_sizes, world_sizes, worker_counts, st.booleans())
def test_no_bad_sample_passes_in_silence(caplog, choices, count, batch_size, world, workers, pad):
    bad = choices.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=count - 1))
    data = files(count, [file[:-50] if n in bad else file for n, file in enumerate(FILES)])
    with pytest.raises(fl.SampleError, match=f"DecodeImage failed on row {min(bad)} of"):
        list(fl.Loader(data, batch_size, workers=workers))

    caplog.clear()
    options = {"shuffle": True, "on_error": "replace", "last": "pad" if pad else "keep"}
    loaders = ranks(data, batch_size, world, workers=workers, **options)
    epochs = [list(loader) for loader in loaders]
    assert sorted(n for each in epochs for n, _ in rows(each)) == sorted(set(range(count)) - bad)
    assert not bad & {n for batch in itertools.chain(*epochs) for n in batch["n"]}
    assert sum(loader.stats()["errors"] for loader in loaders) == len(bad)
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert sorted(int(message.split(" row ")[1].split()[0]) for message in logged) == sorted(bad)
    again = ranks(data, batch_size, world, workers=1, **options)[0]
    assert list(map(frozen, again)) == list(map(frozen, epochs[0]))


def test_a_billion_samples_need_no_memory_each():
    source = """
        import resource
        data = fl.from_arrays({"nothing": np.zeros((10**9, 0))})
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        loader = fl.Loader(data, 256, shuffle=True, rank=3, world_size=8)
        first, final = next(iter(loader)), loader.batch_at(-2)
        assert len(loader) == 488282 and len({*first.indices, *final.indices}) == 512
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(grown * (1 if sys.platform == "darwin" else 1024))
    """
    assert int(run(script(source)).stdout) < 20e6
