"""Samples that hang, and the pool that sizes itself."""

import logging
import signal
import subprocess
import threading
import time

import pytest

import feedline as fl
from support import (
    Items,
    encode,
    numbers,
    on_threads,
    photograph,
    run,
    script,
    valid_numbers,
    wait_until,
)


@pytest.fixture
def go():
    """Lets stuck samples return."""
    event = threading.Event()
    yield event
    event.set()


def stuck_on(numbers, go):
    def fetch_remote(sample):
        return (sample["n"] not in numbers or go.wait()) and sample

    return fetch_remote


@pytest.mark.parametrize("waiting", [list, lambda loader: [loader.batch_at(0)]])
def test_a_straggler_is_reported_while_it_runs(go, caplog, waiting):
    loader = on_threads(numbers(8).map(dict, stuck_on({5}, go)), 8, workers=2)
    running = []

    def on_report(record):
        running.extend(loader.stats()["slow"]["running_stragglers"])
        go.set()
        return True

    logging.getLogger("feedline").addFilter(on_report)
    try:
        assert valid_numbers(waiting(loader)) == list(range(8))
    finally:
        logging.getLogger("feedline").removeFilter(on_report)
    assert 'fetch_remote is still running on row 5 of the arrays (sample 5, key "5")' in caplog.text
    assert waiting is not list or (running[0]["key"], running[0]["stage"]) == ("5", "fetch_remote")


@pytest.mark.parametrize("in_order", [True, False])
def test_a_time_out_raises_and_the_pass_can_go_on(go, in_order):
    data = numbers(12).map(stuck_on({5}, go))
    loader = on_threads(data, 2, timeout=1, workers=1, in_order=in_order)
    seen = []
    batches = iter(loader)
    with pytest.raises(fl.SampleError, match="still running after timeout=1 s") as caught:
        seen.extend(batches)
    assert (caught.value.key, caught.value.op) == ("5", "fetch_remote")
    go.set()
    assert sorted(valid_numbers([*seen, *batches])) == list(range(12))
    wait_until(lambda: loader.stats()["slow"]["stuck_threads"] == 0)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_time_out_is_replaced_and_its_late_result_is_not_used(go, caplog, in_order):
    data = numbers(20).map(stuck_on({3, 4, 17}, go))
    options = {"timeout": 1, "on_error": "replace", "prefetch_next_epoch": False}
    loader = on_threads(data, 4, workers=2, in_order=in_order, **options)
    batches = list(loader)
    assert loader.stats()["errors"] == 3 <= loader.stats()["slow"]["stuck_threads"]
    assert caplog.text.count("replaced: fetch_remote failed") == 3
    go.set()
    wait_until(lambda: loader.stats()["slow"]["stuck_threads"] == 0)
    assert sorted(valid_numbers(batches)) == [n for n in range(20) if n not in (3, 4, 17)]
    assert all((batch["n"] == batch.indices).all() for batch in batches)
    assert sorted(valid_numbers(loader)) == list(range(20))


def test_a_sample_that_always_hangs_does_not_take_a_thread_every_epoch(go):
    options = {"timeout": "500ms", "on_error": "replace", "prefetch_next_epoch": False}
    loader = on_threads(numbers(4).map(stuck_on({2}, go)), 4, workers=2, **options)
    for _ in range(6):
        assert valid_numbers(loader) == [0, 1, 3]
    assert (loader.stats()["errors"], loader.stats()["slow"]["stuck_threads"]) == (6, 2)


def test_a_pause_of_the_whole_process_is_no_time_out():
    source = """
        def pause(sample):
            print(flush=True)
            sys.stdin.readline()
            time.sleep(0.2)
            return sample
        loader = fl.Loader(fl.from_python([1]).map(pause), 1, timeout=2, executor='thread')
        list(loader)
    """
    with subprocess.Popen(script(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        child.send_signal(signal.SIGCONT)
        child.communicate(b"\n")
    assert child.returncode == 0


def test_a_read_that_hangs_times_out(tmp_path, web):
    for name in "abc":
        (tmp_path / f"{name}.jpg").write_bytes(encode(photograph(16, 16)))
    data = fl.open(f"{web.url}/{{a,b,c}}.jpg").map(fl.ops.DecodeImage())
    released = threading.Event()

    def hang(request):
        if "b.jpg" in request.path:
            released.wait()

    web.mischief = hang
    with pytest.raises(fl.SampleError, match=r"read failed on .*b\.jpg.*timeout"):
        list(fl.Loader(data, 3, timeout=1))
    released.set()


@pytest.mark.heavy
@pytest.mark.parametrize("executor", ["auto", "thread"])
@pytest.mark.parametrize("hang", ["threading.Event().wait()", "spin()"])
def test_the_process_exits_with_a_sample_still_stuck(hang, executor):
    source = f"""
        def spin():
            while True: pass
        data = fl.from_arrays({{"n": [0, 1, 2]}}).map(lambda s: {hang} if s["n"] == 1 else s)
        loader = fl.Loader(data, 3, timeout=1, on_error="replace", executor={executor!r})
        print(next(iter(loader)).valid.tolist())
    """
    assert run(script(source)).stdout == "[True, False, True]\n"


def test_the_pool_grows_while_transforms_block_and_shrinks_when_idle():
    # No sample can finish until so many are under way.
    cores = on_threads(numbers(1), 1).stats()["workers"]
    crowd = threading.Barrier(cores + 6)
    loader = on_threads(
        fl.from_python(Items(crowd.parties, lambda _: crowd.wait())), 1, prefetch_next_epoch=False
    )
    assert valid_numbers(loader) == list(range(crowd.parties))
    assert loader.stats()["peak_workers"] >= crowd.parties
    wait_until(lambda: loader.stats()["workers"] == cores)


def test_a_given_number_of_workers_is_never_exceeded():
    inside = set()
    maximum = [0]

    def visit(n):
        inside.add(n)
        time.sleep(0.1 if n % 10 < 4 else 0.001)
        maximum[0] = max(maximum[0], len(inside))
        inside.remove(n)

    list(on_threads(fl.from_python(Items(30, visit)), 2, workers=3, in_order=False))
    assert maximum[0] <= 3


def test_an_idle_loader_wakes_no_thread():
    source = """
        import psutil
        def switches():
            tasks = [psutil.Process(t.id) for t in psutil.Process().threads()]
            return [sum(t.num_ctx_switches()) for t in tasks if t.name().startswith("feedline")]
        batches = iter(fl.Loader(fl.from_python(range(10**6)), 4, timeout=60))
        next(batches)
        while (before := switches(), time.sleep(0.5))[0] != switches():
            pass
        print(len(before))
    """
    assert int(run(script(source)).stdout) >= 2
