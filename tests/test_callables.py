"""Python callables in map."""

import errno
import functools
import threading
import traceback

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl
from feedline import ops
from support import noise, numbers, on_threads


def test_callables_and_ops_mix(photos):
    def invert(sample):
        return {**sample, "image": 255 - sample["image"][::-1]}

    decoded = fl.open(photos).map(ops.DecodeImage(), ops.CenterCrop(20))
    mixed = decoded.map(invert, ops.RandomVerticalFlip(1), ops.Normalize(0, 1, layout="HWC"))
    for plain, batch in zip(fl.Loader(decoded, 5), fl.Loader(mixed, 5), strict=True):
        np.testing.assert_allclose(batch["image"], 1 - plain["image"] / 255, atol=1e-6)
    assert mixed.schema["image"] == fl.Field("array", "float32", (20, 20, 3))
    assert mixed.classes == ["cat", "dog", "owl"]


def test_a_callable_may_come_before_decoding(photos):
    data = fl.open(photos).map(lambda sample: {"file": sample["image"]}, ops.DecodeImage())
    assert data[0]["image"].shape == (40, 300, 3)


def test_callables_run_on_several_threads_at_once():
    barrier = threading.Barrier(3, timeout=60)
    data = numbers(3).map(lambda sample: {"place": barrier.wait()})
    (batch,) = on_threads(data, 3, workers=3)
    assert sorted(batch["place"]) == [0, 1, 2]


def test_without_workers_callables_run_on_the_calling_thread():
    data = numbers(3).map(lambda sample: {"thread": str(threading.get_ident())})
    (batch,) = fl.Loader(data, 3, workers=0)
    assert set(batch["thread"]) == {str(threading.get_ident())}


def test_thread_locals_last_across_samples_and_epochs():
    local = threading.local()

    def count(sample):
        local.calls = getattr(local, "calls", 0) + 1
        return {"calls": local.calls}

    loader = on_threads(numbers(3).map(count), 3, workers=1, prefetch_next_epoch=False)
    assert [sorted(batch["calls"]) for batch in [*loader, *loader]] == [[1, 2, 3], [4, 5, 6]]


def test_every_kind_of_result_is_collated():
    def make(sample):
        n = sample["n"]
        return {
            "int": n,
            "float": n / 2,
            "bool": n > 0,
            "scalar": np.float16(n),
            "tensor": torch.full((2, 3), n, dtype=torch.bfloat16).T,
            "picture": Image.new("L", (3, 2), n),
            "text": str(n),
            "bytes": bytes([n]),
            "list": [n],
            "huge": 2**70 + n,
            "ragged": np.zeros(n),
            "optional": n or None,
        }

    (batch,) = fl.Loader(numbers(2).map(make), 2, output="torch")
    stacked = {name: (v.dtype, *v.shape) for name, v in batch.items() if torch.is_tensor(v)}
    assert stacked == {
        "int": (torch.int64, 2),
        "float": (torch.float64, 2),
        "bool": (torch.bool, 2),
        "scalar": (torch.float16, 2),
        "tensor": (torch.bfloat16, 2, 3, 2),
        "picture": (torch.uint8, 2, 2, 3),
    }
    assert all((batch[name][1] != 0).all() and (batch[name][0] == 0).all() for name in stacked)
    assert [batch[name][1] for name in ("text", "bytes", "list", "huge")] == [
        "1",
        b"\1",
        [1],
        2**70 + 1,
    ]
    assert ([len(row) for row in batch["ragged"]], batch["optional"]) == ([0, 1], [None, 1])


def test_stacking_depends_only_on_the_batch_itself():
    lengths = [2, 2, 2, 2, 2, 3, 3, 3, 2, 2]
    data = numbers(10).map(lambda sample: {"x": np.full(lengths[sample["n"]], sample["n"])})
    batches = [batch["x"] for batch in fl.Loader(data, 2, workers=0)]
    assert [isinstance(x, list) for x in batches] == [False, False, True, False, False]
    assert [row.tolist() for x in batches for row in x] == [[n] * k for n, k in enumerate(lengths)]


def test_objects_pass_unchanged_from_one_callable_to_the_next():
    data = fl.from_arrays({"image": noise(1, 4, 6)}).map(
        lambda sample: {"picture": Image.fromarray(sample["image"])}
    )
    data = data.rename({"picture": "p"}).map(lambda s: {"image": s["p"].rotate(90, expand=True)})
    assert data[0]["image"].shape == (6, 4)


# Arrays of megabytes are copied without the GIL.
SMALL_AND_LARGE = pytest.mark.parametrize("length", [3, 1 << 20])


@SMALL_AND_LARGE
def test_a_callable_may_reuse_a_buffer_on_one_thread(length):
    buffer = np.zeros(length)

    def fill(sample):
        buffer[:] = sample["n"]
        return {"x": buffer}

    rows = fl.Loader(numbers(3).map(fill), 3, workers=1).batch_at(0)["x"]
    assert rows.min(axis=1).tolist() == rows.max(axis=1).tolist() == [0, 1, 2]


@SMALL_AND_LARGE
def test_a_callable_may_write_to_the_array_that_it_is_given(length):
    source = np.arange(4.0 * length).reshape(4, length)

    def negate(sample):
        return {"x": np.negative(sample["x"], out=sample["x"])}

    (batch,) = fl.Loader(fl.from_arrays({"x": source}).map(negate), 4, workers=3)
    assert np.array_equal(source.ravel(), np.arange(4.0 * length))
    assert np.array_equal(batch["x"], -source)


def random_value(sample, name="a"):
    return {**sample, name: fl.rng().random(), name + "2": fl.rng().random()}


def test_rng_differs_by_sample_transform_call_and_epoch():
    data = numbers(5).map(random_value, functools.partial(random_value, name="b"))
    loader = fl.Loader(data, 5)
    randomized = [batch[name] for batch in [*loader, *loader] for name in ("a", "a2", "b", "b2")]
    assert len(set(np.concatenate(randomized))) == 40
    assert data.sample(3, epoch=1)["b2"] == randomized[-1][3]


def test_a_pure_callable_leaves_later_random_values_alone():
    expected = numbers(1).map(random_value).sample(0)
    assert numbers(1).map(fl.pure(dict, version="1"), random_value).sample(0) == expected
    assert numbers(1).map(dict, random_value).sample(0) != expected


def test_rng_survives_reading_another_dataset():
    inner = numbers(1).map(random_value)
    nested = numbers(1).map(lambda sample: inner[0] and random_value(sample))
    assert nested.sample(0) == inner.sample(0)


def test_rng_is_refused_where_it_has_no_sample():
    with pytest.raises(fl.Error, match="only inside a callable"):
        fl.rng()
    with pytest.raises(fl.SampleError, match=r"not under fl\.pure"):
        numbers(1).map(fl.pure(random_value))[0]


def invert(sample):
    return {"x": 1 / (sample["n"] - 2)}


def test_an_exception_names_its_sample_and_keeps_its_traceback():
    with pytest.raises(
        fl.SampleError, match=r"invert failed on row 2.*ZeroDivisionError"
    ) as caught:
        list(on_threads(numbers(5).map(invert), 2))
    error = caught.value
    assert (error.key, error.index, error.op) == ("2", 2, "invert")
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "invert"
    (batch,) = on_threads(numbers(5).map(invert), 5, on_error="replace")
    assert batch.valid.tolist() == [True, True, False, True, True]


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([lambda s: None if s["n"] else s], "must return a dict of fields, but returned NoneType"),
        ([lambda s: {f"field {s['n']}": 0}], "give every sample the same fields"),
        ([lambda s: {s["n"]: 0}], "names must be strings"),
        ([lambda s: {"image": np.zeros((4, 4))}, ops.Resize(2)], "not support float64 pixels"),
    ],
)
def test_mistakes_in_the_program_are_not_replaced(transforms, message):
    with pytest.raises(fl.SampleError, match=message):
        list(fl.Loader(numbers(4).map(transforms), 4, on_error="replace"))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupt_in_a_callable_is_not_a_bad_sample(workers):
    calls = []

    def interrupted(sample):
        calls.append(sample["n"])
        if sample["n"] == 0:
            raise KeyboardInterrupt
        return sample

    with pytest.raises(KeyboardInterrupt):
        list(fl.Loader(numbers(256).map(interrupted), 256, workers=workers, on_error="replace"))
    assert workers or calls == [0]


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EIO, "disk"), OSError(errno.EMFILE, "files"), MemoryError(), NameError()],
)
def test_failures_of_the_machine_or_the_program_are_not_replaced(error):
    def failing(sample):
        if sample["n"] == 1:
            raise error
        return sample

    with pytest.raises(fl.SampleError) as caught:
        list(on_threads(numbers(4).map(failing), 4, on_error="replace"))
    assert caught.value.__cause__ is error
    with pytest.raises(fl.SampleError) as caught:
        list(fl.Loader(numbers(4).map(failing), 4, on_error="replace"))
    assert repr(caught.value.__cause__) == repr(error)


def test_ints_among_floats_become_floats():
    (batch,) = fl.Loader(numbers(3).map(lambda sample: {"x": sample["n"] and sample["n"] / 2}), 3)
    np.testing.assert_array_equal(batch["x"], np.array([0, 0.5, 1]), strict=True)
