"""Ctrl-C, dropping, exiting and forking. A hang shows as a time-out."""

import gc
import signal
import subprocess
import threading
import weakref

import psutil
import pytest

import feedline as fl
from support import numbers, on_threads, run, script, wait_until

STUCK = """
    def stuck(sample):
        os.write(1, b"waiting\\n")
        threading.Event().wait()
    data = fl.from_arrays({"n": [1]}).map(stuck)
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "waiting",
    [
        "next(iter(fl.Loader(data, 1)))",
        "next(iter(fl.Loader(data, 1, workers=0, on_error='replace')))",
        "next(iter(fl.Loader(data, 1, executor='thread')))",
        "fl.Loader(data, 1).batch_at(0)",
        "data.split({'all': 1}, group='n')",
        "import socket; silent = socket.create_server(('127.0.0.1', 0)); "
        "print('waiting', flush=True); fl.open('http://%s:%d/a.txt' % silent.getsockname())",
    ],
)
def test_ctrl_c_ends_any_wait(waiting, tmp_path):
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = script(f"{STUCK}    {handler}; {waiting}")
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, cwd=tmp_path) as child:
        try:
            assert child.stdout.readline() == "waiting\n"
            wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
        finally:
            child.kill()


def test_a_pass_goes_on_after_ctrl_c():
    proceed = threading.Event()

    def interrupt(sample):
        signal.raise_signal(signal.SIGINT)
        proceed.wait()
        return sample

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        data = fl.concat([numbers(1).map(interrupt), numbers(2)])
        loader = on_threads(data, 1, workers=1, prefetch_next_epoch=False)
        batches = []
        with pytest.raises(KeyboardInterrupt):
            batches.append(iter(loader)) or next(batches[0])
    finally:
        signal.signal(signal.SIGINT, before)
        proceed.set()
    assert [int(batch.indices[0]) for batch in (batches or [loader])[0]] == [0, 1, 2]


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize("transforms", [[], [dict]])
def test_dropping_a_loader_mid_epoch_ends_its_threads(photos, transforms):
    before = thread_ids()
    loader = fl.Loader(fl.open(photos).map(fl.recipes.imagenet_train(), transforms), 2, workers=4)
    batch = next(iter(loader))
    assert len(thread_ids() - before) >= 4
    del loader
    wait_until(lambda: thread_ids() <= before)
    assert batch["image"].std() > 0


def test_dropping_a_loader_does_not_wait_for_a_stuck_callable():
    inside = threading.Event()
    proceed = threading.Event()
    loader = on_threads(numbers(4).map(lambda s: inside.set() or (proceed.wait() and s)), 1)
    iter(loader)
    inside.wait()
    alive = weakref.ref(loader)
    del loader
    assert alive() is None
    proceed.set()


def test_a_callable_that_leads_back_to_its_loader_is_collected():
    class Trainer:
        def __init__(self):
            self.loader = fl.Loader(numbers(4).map(self.prepare), 2)

        def prepare(self, sample):
            return sample

    trainer = Trainer()
    list(trainer.loader)
    alive = weakref.ref(trainer)
    del trainer
    wait_until(lambda: gc.collect() is not None and alive() is None)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "transform",
    [
        "fl.ops.Resize(999)",
        "dict",
        "lambda s: s['n'] and threading.Event().wait() or s",
        "lambda s: s['n'] and any(iter(lambda: time.sleep(0.0001), 1)) or s",
        "lambda s: s['n'] and [0 for _ in iter(int, 1) if False] or s",
        "lambda s, x=__import__('torch').eye(99): "
        "s['n'] and any(x @ x is x for _ in iter(int, 1)) or s",
    ],
    ids=["native", "quick", "blocked", "sleeping", "spinning", "torch"],
)
@pytest.mark.parametrize("executor", ["auto", "thread"])
def test_exiting_with_a_loader_at_work(transform, executor):
    source = f"""
        class SlowShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        sys.keep = SlowShutdown()
        data = fl.from_arrays({{"image": np.zeros((9999, 9, 9), "u1"), "n": range(9999)}})
        batches = iter(fl.Loader(data.map({transform}), 1, workers=4, executor={executor!r}))
        batch = next(batches)
        sys.exit(7)
    """
    assert run(script(source), code=7).stderr == ""


def test_a_callable_that_will_not_end_cannot_abort_the_exit():
    source = """
        class SlowShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        sys.keep, inside = SlowShutdown(), threading.Event()
        def stubborn(sample):
            inside.set()
            while True:
                try:
                    time.sleep(0.001)
                except BaseException:
                    pass
        batches = iter(fl.Loader(fl.from_arrays({"n": [1]}).map(stubborn), 1, executor='thread'))
        inside.wait()
    """
    assert run(script(source)).stderr == ""


def test_a_daemon_thread_ends_quietly():
    source = """
        data = fl.from_arrays({"n": range(9999)}).map(lambda s: time.sleep(0.01) or s)
        loader = fl.Loader(data, 1)
        threading.Thread(target=list, args=[iter(loader)], daemon=True).start()
        time.sleep(0.05)
    """
    assert run(script(source)).stderr == ""


def test_a_thread_may_train_on_after_the_main_thread_ends():
    source = """
        loader = fl.Loader(fl.from_arrays({"n": range(50)}).map(dict), 1)
        def train():
            threading.main_thread().join()
            print(len(list(loader)))
        threading.Thread(target=train).start()
    """
    assert run(script(source)).stdout == "50\n"


@pytest.mark.heavy
@pytest.mark.parametrize("steps", ["[]", "[dict]"])
def test_forking_mid_epoch(steps):
    source = f"""
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        data = fl.from_arrays({{"image": np.zeros((300, 40, 40), "u1")}})
        loader = fl.Loader(data.map(fl.ops.Resize((64, 64)), {steps}), 5, shuffle=True, workers=3)
        order = [batch.indices.tolist() for batch in loader]
        loader.set_epoch(0)
        batches = iter(loader)
        for step, batch in enumerate(batches):
            assert batch.indices.tolist() == order[step]
            if os.fork() == 0:
                del batch
                if step % 3 == 0:
                    assert [batch.indices.tolist() for batch in batches] == order[step + 1 :]
                elif step % 3 == 1:
                    assert loader.stats()["batches"] == 0 and loader.explain() and data[0]
                    del loader, batches
                sys.exit(0)
            assert os.wait()[1] == 0
        print(step)
    """
    assert run(script(source)).stdout == "59\n"


@pytest.mark.heavy
def test_a_dataset_works_in_torchs_worker_processes(photos):
    source = f"""
        from torch.utils.data import DataLoader
        data = fl.open({str(photos)!r}).map(fl.recipes.imagenet_train(16))
        for method in ("fork", "spawn"):
            loader = DataLoader(data, 8, num_workers=1, multiprocessing_context=method)
            print(sum(len(batch["image"]) for batch in loader))
    """
    assert run(script(source)).stdout == "24\n24\n"
