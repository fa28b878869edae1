"""Exceptions, dying workers and dying parents under the drop-in DataLoader."""

import gc
import logging
import os
import re
import signal
import subprocess
import threading
import time
import traceback
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader
from support import run, script, wait_until
from torch_support import (
    LARGE,
    Killer,
    Numbers,
    RandomItems,
    Sharded,
    die,
    epochs,
    last_parts,
    plain,
)

TESTS = {"cwd": Path(__file__).parent}


class Odd(Exception):
    def __init__(self, code, *, hint):
        super().__init__(f"code {code}")
        self.code = code
        self.hint = hint
        self.lock = threading.Lock()


class Raising(Numbers):
    def __init__(self, error, **options):
        super().__init__(**options)
        self.error = error

    def __getitem__(self, index):
        if index == 9:
            self.deep_inside()
        return super().__getitem__(index)

    def deep_inside(self):
        raise self.error()


def local_error():
    class Local(ValueError):
        pass

    return Local


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [3, LARGE])
@pytest.mark.parametrize(
    "error",
    [
        lambda: ValueError("bad"),
        lambda: KeyError("name"),
        lambda: FileNotFoundError(2, "gone", "a.jpg"),
        lambda: Odd(7, hint="try"),
        local_error(),
    ],
)
def test_an_exception_keeps_its_type_and_traceback_and_gains_the_index(workers, width, error):
    batches = iter(DataLoader(Raising(error, width=width), 4, num_workers=workers))
    assert last_parts([next(batches), next(batches)]) == list(range(8))
    with pytest.raises(Exception, match="at dataset index 9") as caught:
        next(batches)
    assert type(caught.value) is type(error())
    assert "in deep_inside" in "".join(traceback.format_exception(caught.value))
    assert caught.value.dataset_index == 9
    assert all(getattr(caught.value, n, 0) == getattr(error(), n, 0) for n in ("code", "filename"))
    assert last_parts(batches) == list(range(12, 23))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_stop_iteration_does_not_end_the_epoch_silently(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(Raising(StopIteration), 4, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("odd", "kind", "cause"),
    [
        (
            {"x": torch.ones(3)},
            RuntimeError,
            r"sample\['x'\] is of shape \(2,\) at index 0, but of shape \(3,\) at index 2",
        ),
        ({"x": None}, (TypeError, AttributeError), r"sample\['x'\] is .* but None at index 2"),
        (
            {"y": torch.ones(2)},
            KeyError,
            r"sample is a dict of \['x'\] at index 0, but a dict of \['y'\]",
        ),
    ],
)
def test_samples_that_cannot_be_collated_are_named(workers, odd, kind, cause):
    samples = [{"x": torch.ones(2)}, {"x": torch.ones(2)}, odd]
    with pytest.raises(kind, match=cause):
        list(DataLoader(samples, 3, num_workers=workers))


def test_a_workers_system_exit_is_no_success():
    with pytest.raises(RuntimeError, match="raised SystemExit"):
        list(DataLoader(Raising(SystemExit), 4, num_workers=1))


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="while pickling what collate_fn returned"):
        list(DataLoader(Numbers(), 4, num_workers=1, collate_fn=lambda _: threading.Lock()))


@pytest.mark.parametrize("dataset", [Numbers(), Sharded()])
def test_an_exception_in_worker_init_fn_is_raised(dataset):
    with pytest.raises(ZeroDivisionError, match="in the worker_init_fn of worker 0"):
        list(DataLoader(dataset, 4, num_workers=1, worker_init_fn=lambda number: 1 / number))


def test_an_iterables_exception_comes_in_its_turn_and_the_other_workers_go_on():
    class Breaking(data.IterableDataset):
        def __iter__(self):
            yield from (number := data.get_worker_info().id, number)
            yield 1 // number

    batches = iter(DataLoader(Breaking(), None, num_workers=2))
    assert [next(batches) for _ in range(4)] == [0, 1, 0, 1]
    with pytest.raises(ZeroDivisionError, match="in worker 0"):
        next(batches)
    assert list(batches) == [1]


def test_what_spawn_cannot_pickle_is_named():
    dataset = Numbers()
    dataset.steps = [abs, lambda x: x]
    with pytest.raises(
        fl.ArgumentError, match=r"dataset.steps\[1\] \(.*lambda>\) cannot be pickled"
    ):
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    options = {"multiprocessing_context": "spawn", "collate_fn": lambda batch: batch}
    with pytest.raises(fl.ArgumentError, match=r"^collate_fn .* the start method 'spawn'"):
        iter(DataLoader(Numbers(), num_workers=1, **options))


@pytest.mark.parametrize("dataset", [Numbers(), Sharded()])
def test_workers_that_cannot_start_are_an_error(dataset):
    loader = DataLoader(dataset, 4, num_workers=1, worker_init_fn=lambda _: os._exit(3))
    with pytest.raises(RuntimeError, match="died while they started; the last exited with code 3"):
        list(loader)


def seeded(dataset, **options):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(dataset, 4, generator=generator, num_workers=2, **options)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (RandomItems(200, LARGE, delay=0.002), {"shuffle": True}),
        (RandomItems(200, 3), {"persistent_workers": True}),
        (RandomItems(200, LARGE, delay=0.002), {"multiprocessing_context": "spawn"}),
        (Sharded(200, LARGE), {}),
    ],
)
def test_killing_workers_changes_no_batch(dataset, options, caplog):
    expected = epochs(seeded(dataset, **options | {"multiprocessing_context": "fork"}), 1)[0]
    loader = seeded(dataset, **options)
    found = []
    for step, batch in enumerate(loader):
        found.append(plain(batch))
        # A spawned worker takes seconds to start, and three deaths meanwhile would be an error.
        if step in (2, 20):
            for pid in loader.stats()["processes"]["pids"][: 1 + (step == 20)]:
                os.kill(pid, signal.SIGKILL)
    assert found == expected
    assert loader.stats()["processes"]["deaths"] >= 1
    assert "was killed by SIGKILL" in caplog.text


@pytest.mark.parametrize("width", [3, LARGE])
def test_a_death_within_a_sample_or_within_collate_fn_changes_no_batch(tmp_path, width):
    def collate(samples):
        samples[0][0].add_(1)
        if samples[0][-1] == 40 and dataset.victims:
            die(tmp_path / "collate")
        return data.default_collate(samples)

    dataset = Killer([], tmp_path, count=80, width=width, delay=0.001)
    expected = epochs(seeded(dataset, collate_fn=collate), 1)
    dataset.victims = [0, 17, 18, 79]
    assert epochs(loader := seeded(dataset, collate_fn=collate), 1) == expected
    assert loader.stats()["processes"]["deaths"] == 5


@pytest.mark.parametrize("width", [3, LARGE])
@pytest.mark.parametrize("sampler", [range(400), torch.arange(400)])
def test_a_sample_that_keeps_killing_workers_is_reported_by_index(width, sampler):
    batches = iter(
        DataLoader(Killer([302], count=400, width=width), 4, sampler=sampler, num_workers=2)
    )
    assert last_parts(next(batches) for _ in range(75)) == list(range(300))
    with pytest.raises(
        RuntimeError, match=r"index \D*302\D*: it killed 3 worker processes"
    ) as caught:
        next(batches)
    assert isinstance(caught.value, fl.SampleError)
    assert caught.value.index == 302
    assert last_parts(batches) == list(range(304, 400))


def test_workers_that_fork_the_others_can_die_too(caplog):
    def make():
        options = {"generator": torch.Generator().manual_seed(0), "num_workers": 6}
        return DataLoader(RandomItems(600, LARGE, delay=0.002), 4, **options)

    loader = make()
    found = []
    family = set()
    for step, batch in enumerate(loader):
        found.append(plain(batch))
        if step in (10, 40, 70):
            wait_until(lambda: len(loader.stats()["processes"]["pids"]) == 6)
            family.update(pids := loader.stats()["processes"]["pids"])
            os.kill(pids[{10: 0, 40: 5, 70: 1}[step]], signal.SIGKILL)
    assert found == epochs(make(), 1)[0]
    assert loader.stats()["processes"]["deaths"] == 3
    assert re.search(r"worker process 0 \(pid \d+\) was killed by SIGKILL", caplog.text)
    wait_until(lambda: all(map(is_gone, family)))


def test_an_iterable_that_keeps_killing_its_worker_is_reported():
    class Deadly(data.IterableDataset):
        def __iter__(self):
            yield from range(3)
            die()

    batches = iter(DataLoader(Deadly(), None, num_workers=1))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(RuntimeError, match="batch 3 of worker 0: it killed 3 worker processes"):
        next(batches)


class Stuck(Numbers):
    def __getitem__(self, index):
        time.sleep(1000 * (index == 8))
        return super().__getitem__(index)


def test_timeout_is_torchs_and_the_watchdog_names_the_sample(caplog):
    batches = iter(DataLoader(Stuck(), 4, num_workers=2, timeout=0.5))
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(RuntimeError, match=r"timed out after 0\.5"),
    ):
        list(batches)

    def is_reported():
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
        return "Stuck.__getitem__ is still running on item 8" in caplog.text

    wait_until(is_reported)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.heavy
@pytest.mark.parametrize("dataset", [Numbers(400), Stuck(400), Sharded(400)])
@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_a_loader_frees_its_processes_threads_and_descriptors(dataset, persistent):
    gc.collect()
    process = psutil.Process()
    before = process.num_fds(), process.num_threads()
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    next(batches)
    pids = loader.stats()["processes"]["pids"]
    del loader, batches
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    wait_until(lambda: process.num_fds() <= before[0] and process.num_threads() <= before[1])


def test_workers_end_with_their_epoch_unless_they_are_persistent():
    for persistent in (False, True):
        loader = DataLoader(Numbers(), 4, num_workers=2, persistent_workers=persistent)
        batches = iter(loader)
        pids = loader.stats()["processes"]["pids"]
        list(batches)
        assert list(map(psutil.pid_exists, pids)) == [persistent] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_killing_the_parent_leaves_no_process_and_no_shared_memory(method, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import re, sys, time, torch
from feedline.torch import DataLoader

class Data:
    def __len__(self): return 1000
    def __getitem__(self, index):
        if index == 9:
            re.match("(a*)*b", "a" * 99)  # It never ends, and holds the GIL.
        return torch.ones(100_000)

if __name__ == "__main__":
    batches = iter(DataLoader(Data(), 4, num_workers=3, multiprocessing_context={method!r}))
    batch = next(batches)
    print("ready", flush=True)
    time.sleep(1000)
""")
    command = [script("")[0], tmp_path / "train.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "ready\n"
        try:
            wait_until(lambda: len(psutil.Process(parent.pid).children(recursive=True)) >= 3)
            family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
            maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in [parent.pid, *family])
        finally:
            parent.kill()
    assert "memfd:feedline" in maps
    assert "/dev/shm" not in maps
    wait_until(lambda: all(map(is_gone, family)))


LARGE_BATCHES = """
import torch
from torch.utils import data
from feedline.torch import DataLoader
from torch_support import Numbers, Sharded

def collate(samples):
    return data.default_collate(samples)

assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize == 64 << 20
images, stream = Numbers(512, 150528), Sharded(521, 150528)
for dataset, fn in [(images, None), (images, collate), (stream, None)]:
    batches = list(DataLoader(dataset, 128, num_workers=2, collate_fn=fn))
    assert sum(len(batch[0]) for batch in batches) >= 512
    assert os.listdir("/dev/shm") == []
"""


@pytest.mark.heavy
def test_batches_larger_than_a_64_mb_dev_shm():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if subprocess.run([*private, "true"], capture_output=True, check=False).returncode:
        pytest.skip("no mount namespace can be made here")
    run([*private, *script(LARGE_BATCHES)], **TESTS)


def test_ctrl_c_and_exit_in_the_middle_of_a_pass_are_quiet():
    done = run(
        script("""
        import signal
        from feedline.torch import DataLoader
        from torch_support import RandomItems, Sharded, last_parts

        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        streams = iter(DataLoader(Sharded(), num_workers=1))
        loader = DataLoader(RandomItems(40, delay=0.05), 4, num_workers=2)
        seen = [next(batches := iter(loader))]
        next(streams)
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(100)
        except KeyboardInterrupt:
            seen += batches
        assert last_parts(seen) == list(range(40))
        assert loader.stats()["processes"]["deaths"] == 0
        next(batches := iter(loader))
        """),
        **TESTS,
    )
    assert done.stderr == ""
