"""Code that is right under torch's DataLoader is right by default, wherever it is called."""

import dataclasses
import multiprocessing
import os
import random
import signal
import sqlite3
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import feedline as fl
from feedline import ops
from feedline.torch import DataLoader
from support import frozen, numbers, run, script, wait_until

COUNT = 200


class Paired:
    """Seeds the global generators once for the image and once for the mask."""

    def __len__(self):
        return COUNT

    def __getitem__(self, n):
        seed = np.random.randint(1 << 31)
        random_values = []
        for _ in ("image", "mask"):
            random.seed(seed)
            torch.manual_seed(seed)
            time.sleep(1e-4)
            random_values.append(random.random() + torch.rand(()).item())
        return {"n": n, "is_right": int(random_values[0] == random_values[1])}


class KeepsItsRandomValue(Paired):
    """Stores its random parameters, as MONAI's transforms do."""

    def __getitem__(self, n):
        self.last_seen = n
        time.sleep(1e-4)
        return {"n": n, "is_right": int(self.last_seen == n)}


class OneOpenFile(Paired):
    def __init__(self, file):
        self.file = file

    def __getitem__(self, n):
        self.file.seek(4 * n)
        time.sleep(1e-4)
        return {"n": n, "is_right": int(self.file.read(4) == b"%04d" % n)}


class OneConnection(Paired):
    """sqlite refuses every thread but the one that has connected."""

    def __init__(self, connection):
        self.connection = connection

    def __getitem__(self, n):
        return {"n": n, "is_right": self.connection.execute("select ? = ?", (n, n)).fetchone()[0]}


@pytest.fixture(params=["paired", "stateful", "file", "sqlite"])
def unsafe(request, tmp_path):
    """A dataset that is not thread-safe."""
    (tmp_path / "rows").write_bytes(b"".join(b"%04d" % n for n in range(COUNT)))
    connection = sqlite3.connect(":memory:")
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        kinds = {"paired": Paired(), "stateful": KeepsItsRandomValue(), "file": OneOpenFile(file)}
        yield kinds.get(request.param) or OneConnection(connection)
        assert file.tell() == 0
    connection.close()


def generator_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def by_loader(data, _):
    return sum(batch["is_right"].sum() for batch in fl.Loader(data, 8, workers=4))


def by_pack(data, folder):
    fl.pack(data, folder / "packed", shards=4)
    return sum(sample["is_right"] for sample in fl.open(folder / "packed"))


def by_statistics(data, _):
    return round(COUNT * float(np.ravel(data.statistics()["is_right"].mean)[0]))


def by_filter(data, _):
    return len(data.filter(lambda sample: sample["is_right"]))


def with_tokens(data):
    return data.map(lambda sample: {"input_ids": np.ones(5 - 4 * sample["is_right"], np.int64)})


def by_lengths(data, _):
    loader = fl.Loader(with_tokens(data), fl.Buckets(tokens=COUNT), collate="pad")
    return COUNT // len(loader)


def by_pack_sequences(data, _):
    return 2 * COUNT - 2 * len(with_tokens(data).pack_sequences(2, shift_labels=False))


def by_balance(data, _):
    return COUNT * ("1 classes take turns" in fl.Loader(data, 8, balance="is_right").explain())


@pytest.mark.parametrize(
    "count_right",
    [by_loader, by_pack, by_statistics, by_filter, by_lengths, by_pack_sequences, by_balance],
)
def test_code_that_is_not_thread_safe(unsafe, count_right, tmp_path):
    before = generator_states()
    children = set(psutil.Process().children(recursive=True))
    assert count_right(fl.from_python(unsafe), tmp_path) == COUNT
    assert generator_states() == before
    wait_until(lambda: set(psutil.Process().children(recursive=True)) <= children)


@pytest.mark.parametrize("executor", ["auto", "process"])
def test_a_predicate_that_is_not_thread_safe(executor):
    dataset = Paired()
    before = generator_states()
    kept = numbers(5000).select(range(0, 5000, 25))
    assert len(kept.filter(lambda _: dataset[0]["is_right"], executor=executor)) == COUNT
    assert generator_states() == before


def test_a_predicate_keeps_its_effects_and_its_random_values_are_reproducible():
    seen = set()
    distinct = numbers(5000).filter(lambda s: s["n"] % 7 not in seen and not seen.add(s["n"] % 7))
    assert (len(distinct), len(seen)) == (7, 7)
    halves = [numbers(300).filter(lambda _: random.random() < 0.5) for _ in range(2)]
    assert list(halves[0]) == list(halves[1])
    assert 100 < len(halves[0]) < 200


def test_the_drop_in_gives_each_worker_its_own_offset(unsafe):
    loader = DataLoader(unsafe, 8, num_workers=4)
    assert sum(batch["is_right"].sum() for batch in loader) == COUNT


@pytest.mark.parametrize("count_right", [by_loader, by_statistics])
def test_a_held_file_that_is_open_for_updating(count_right, tmp_path):
    with tempfile.TemporaryFile() as file:
        file.write(b"".join(b"%04d" % n for n in range(COUNT)))
        file.flush()
        with open(file.fileno(), "r+b", buffering=0, closefd=False) as unbuffered:
            assert count_right(fl.from_python(OneOpenFile(unbuffered)), tmp_path) == COUNT


def test_workers_add_to_one_log(tmp_path):
    with open(tmp_path / "log", "w+", buffering=1) as log:
        list(fl.Loader(numbers(40).map(lambda s: print(s["n"], file=log) or s), 4, workers=4))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(40))


def test_a_worker_goes_on_from_where_the_file_stood(tmp_path):
    (tmp_path / "rows").write_bytes(b"header" + b"x" * 100)
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        file.read(6)
        batches = iter(fl.Loader(numbers(8).map(lambda _: {"byte": file.read(1)}), 8, workers=4))
        assert file.read() == b"x" * 100
        assert next(batches)["byte"] == [b"x"] * 8


def random_values(sample):
    return sample | {"random_value": random.random() + np.random.rand() + torch.rand(()).item()}


class Randomizing:
    """An iterable that shuffles itself with a global generator."""

    def __iter__(self):
        return ({"n": n + torch.rand(()).item() / 2} for n in torch.randperm(40).tolist())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "data", [numbers(40), fl.from_python(Randomizing())], ids=["map", "iterable"]
)
def test_the_training_loop_keeps_its_own_random_values(data, workers):
    def loop(batches):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        return [random_values({}) for _ in batches]

    collate = lambda samples: random_values({})  # noqa: E731
    assert loop(fl.Loader(data.map(random_values), 4, workers=workers, collate=collate)) == loop(
        range(10)
    )


def test_ranks_share_out_an_iterable_that_shuffles_itself():
    def epochs(rank):
        torch.manual_seed(rank)
        loader = fl.Loader(fl.from_python(Randomizing()), 4, rank=rank, world_size=2)
        return [[int(n) for batch in loader for n in batch["n"]] for _ in range(2)]

    first, second = (a + b for a, b in zip(epochs(0), epochs(1), strict=True))
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second


def test_an_iterable_with_data_of_its_own_follows_the_programs_seed():
    def epoch(seed):
        torch.manual_seed(seed)
        return [b["n"].tolist() for b in fl.Loader(fl.from_python(Randomizing()), 4, world_size=1)]

    assert epoch(0) == epoch(0) != epoch(1)


@pytest.mark.heavy
def test_a_loader_may_fork_after_an_epoch_of_another():
    source = """
        import torch
        guard = threading.Lock()

        class Locked(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, n):
                with guard:
                    time.sleep(0.002)
                return n

        for executor in ("auto", "thread"):
            train = fl.Loader(fl.from_python(Locked()), 2, executor=executor)
            for _ in range(3):
                list(train)
                val = torch.utils.data.DataLoader(Locked(), 4, num_workers=1, timeout=20)
                print(len(list(val)))
    """
    assert run(script(source)).stdout.split() == ["4"] * 6


def check_after(started, uses_it):
    source = f"""
        import multiprocessing, warnings
        {started}
        warnings.simplefilter("error")
        data, scale = fl.from_arrays({{"n": np.arange(12)}}), 3
        for method in (None, "spawn"):
            multiprocessing.set_start_method(method, force=True)
            loader = fl.Loader(data.map(lambda s: {{"n": s["n"] * scale, "pid": os.getpid()}}), 12)
            (batch,) = loader
            assert batch["n"].sum() == 198 and os.getpid() not in batch["pid"]
            using = data.map(lambda s: {{"n": int({uses_it})}})
            loader = fl.Loader(using, 12)
            assert [batch["n"].sum() for batch in loader] == [198]
            assert "does not work in a forked process" in loader.explain()
            assert len(using.filter(lambda s: s["n"] % 2)) == 6
    """
    assert "pass executor='thread'" in run(script(source)).stderr


def test_lambdas_work_after_jax_has_started():
    check_after("import jax.numpy as jnp; jnp.ones(3).sum().item()", 'jnp.full(3, s["n"]).sum()')


@pytest.mark.heavy
def test_lambdas_work_after_tensorflow_has_started():
    check_after("import tensorflow as tf; tf.ones(3) + 1", 'tf.reduce_sum(tf.fill([3], s["n"]))')


def count_in_a_loader(_):
    return sum(len(batch["n"]) for batch in fl.Loader(numbers(10).map(dict), 4))


def test_a_daemon_process_may_have_workers():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(count_in_a_loader, [0]) == [10]


def test_native_ops_stay_on_threads_and_threads_can_be_chosen(photos):
    def threads(data, **options):
        return fl.Loader(data, 4, **options).stats()["processes"] is None

    native = fl.open(photos).map(ops.DecodeImage())
    assert threads(native)
    assert threads(fl.from_python(iter([1])))
    assert threads(native.map(dict), executor="thread")
    assert not threads(native.map(dict))


def test_a_job_names_what_cannot_leave_its_process_and_threads_take_it():
    data = numbers(4).map(lambda s: s | {"guard": threading.Lock()}, lambda s: {"n": s["n"]})
    with pytest.raises(fl.SampleError, match=r"must be picklable.*executor='thread'"):
        data.statistics(skip_bad=True)
    assert data.statistics(executor="thread").samples == 4


def test_objects_of_a_local_class_leave_their_worker():
    @dataclasses.dataclass
    class Note:
        number: int

    data = numbers(4).map(lambda sample: {"note": Note(sample["n"])})
    assert next(iter(fl.Loader(data, 4)))["note"] == [Note(n) for n in range(4)]
    assert len(data.filter(lambda sample: sample["note"] == Note(2))) == 1


def test_a_job_reports_a_worker_that_dies():
    data = numbers(4).map(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(fl.SampleError, match="its worker process has died"):
        data.statistics(skip_bad=True)


def test_a_sample_is_the_same_wherever_it_is_loaded():
    data = numbers(12).map(random_values)
    expected = list(map(frozen, fl.Loader(data, 4)))
    here = fl.Loader(data, 4, workers=0)
    assert list(map(frozen, here)) == expected
    assert frozen(here.batch_at(1, 0)) == expected[1]
    assert [data.sample(n)["random_value"] for n in range(4)] == here.batch_at(0, 0)[
        "random_value"
    ].tolist()
