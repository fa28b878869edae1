"""Metrics and diagnoses of planted bottlenecks. How well gains are predicted is a benchmark."""

import itertools
import json
import os
import re
import threading
import time

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader
from shards import tar_bytes
from support import Items, numbers, wait_until, write_files

pytestmark = pytest.mark.alone
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one core")


def train(loader, steps, step=0.0):
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        time.sleep(step)
    return loader.stats()["verdict"]


def sleeping(costs):
    def fetch(sample):
        time.sleep(sample["cost"])
        return {"x": np.zeros(10_000, np.float32)}

    return fl.from_arrays({"cost": np.asarray(costs)}).map(fetch)


def section(loader, title):
    return re.search(rf"^{title} +(.*)", loader.explain(), re.MULTILINE)[1]


def remote_records(folder, web, count, **options):
    members = [(f"{n}.bin", bytes(70_000)) for n in range(count)]
    write_files(folder, {"0.tar": tar_bytes(members)})
    return fl.open(f"{web.url}/0.tar", storage_options=options)


def test_a_slow_consumer_is_its_own_limit():
    loader = fl.Loader(numbers(1000), 10)
    assert loader.stats()["verdict"] is None
    diagnosis = train(loader, 12, 0.05)
    assert (diagnosis["bottleneck"], diagnosis["remedies"]) == ("loop", [])
    assert diagnosis["step_seconds"] >= 0.05
    assert section(loader, "Bottleneck:") == "the training loop (not data loading)"
    assert "Recommendation" not in loader.explain()


def test_slow_storage(tmp_path, web):
    data = remote_records(tmp_path, web, 300, requests=2)
    web.mischief = lambda _: time.sleep(0.05)
    loader = fl.Loader(data, 4, shuffle="full", workers=2)
    diagnosis = train(loader, 15, 0.005)
    assert (diagnosis["bottleneck"], diagnosis["stage"]) == ("storage", "read")
    changes = [recommendation["change"] for recommendation in diagnosis["remedies"]]
    assert {"cache": "auto"} in changes
    assert {"storage_options": {"requests": None}} in changes
    assert re.search(r"load latency is .*, with [\d.]+ concurrent loads", loader.explain())


def test_slow_decoding(large_photos):
    data = fl.open(large_photos).map(fl.ops.DecodeImage(), fl.ops.Resize([8, 8]))
    data = data.map(fl.ops.RandomHorizontalFlip()).select([0, 1] * 100)
    loader = fl.Loader(data, 2, workers=1)
    diagnosis = train(loader, 30)
    assert (diagnosis["bottleneck"], diagnosis["stage"]) == ("compute", "DecodeImage")
    assert diagnosis["remedies"][0]["change"] == {"cache": "auto"}
    assert diagnosis["cached_bytes_per_sample"] == 8 * 8 * 3 + 8
    assert re.search(r'cache="auto".*: about [\d.]+x', section(loader, "Recommendation:"))


@two_cores
def test_a_callable_that_holds_the_gil_is_named():
    def count_up(sample):
        return {"sum": sum(n * n for n in range(30_000))}

    loader = fl.Loader(numbers(10_000).map(count_up), 16, workers=4, executor="thread")
    diagnosis = train(loader, 40, 0.001)
    assert (diagnosis["bottleneck"], diagnosis["stage"]) == ("gil", "count_up"), loader.explain()
    assert section(loader, "Bottleneck:") == "the Python transform count_up (GIL-bound)"
    # Where other programs take the second core, processes would gain nothing.
    assert all(
        recommendation["change"]["executor"] == "process"
        for recommendation in diagnosis["remedies"]
    )


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_callable_that_sleeps_needs_workers_and_is_not_taken_for_the_gil(executor):
    loader = fl.Loader(sleeping([0.02] * 1000), 4, workers=2, executor=executor)
    diagnosis = train(loader, 25, 0.005)
    assert (diagnosis["bottleneck"], diagnosis["stage"]) == ("blocking", "fetch"), loader.explain()
    workers = diagnosis["remedies"][0]["change"]["workers"]
    assert workers == "auto" if executor == "thread" else workers > 2
    assert loader.stats()["stages"][1]["blocked"] > 0.5


def test_no_cache_is_offered_that_would_keep_nothing():
    data = fl.from_python(Items(500, lambda _: time.sleep(0.02)))
    recommendations = train(fl.Loader(data, 4, workers=2), 15, 0.005)["remedies"]
    assert {"executor": "thread", "workers": "auto"} in [
        recommendation["change"] for recommendation in recommendations
    ]
    loader = fl.Loader(data, 4, workers=2, executor="thread")
    assert [
        recommendation["change"] for recommendation in train(loader, 15, 0.005)["remedies"]
    ] == [{"workers": "auto"}]


def test_a_few_slow_samples_are_named_by_key():
    costs = np.full(2000, 0.001)
    costs[[150, 550, 950]] = 0.7, 0.9, 0.8
    loader = fl.Loader(sleeping(costs), 20, workers=16)
    diagnosis = train(loader, 50, 0.02)
    stats = loader.stats()
    assert diagnosis["bottleneck"] == "slow_samples", loader.explain()
    assert diagnosis["remedies"][0]["change"]["in_order"] is False
    slowest = stats["slowest_samples"][:3]
    assert {(each["key"], each["stage"]) for each in slowest} == {
        (key, "fetch") for key in ("150", "550", "950")
    }
    assert stats["sample_seconds"]["max"] >= 0.9 > 0.1 > stats["sample_seconds"]["p50"]


def test_too_little_memory_and_the_recommendation_that_it_offers():
    data = sleeping([0.04] * 5000)
    diagnosis = train(fl.Loader(data, 2, memory="100kB", workers=16), 25, 0.005)
    assert diagnosis["bottleneck"] == "memory"
    mended = fl.Loader(data, 2, workers=16, **diagnosis["remedies"][0]["change"])
    assert train(mended, 100, 0.005)["bottleneck"] != "memory"


def test_too_little_memory_for_reading_ahead(tmp_path, web):
    data = remote_records(tmp_path, web, 300)
    web.mischief = lambda _: time.sleep(0.08)
    loader = fl.Loader(data, 2, shuffle="full", memory="600kB", workers=2)
    assert train(loader, 30, 0.002)["bottleneck"] == "memory", loader.explain()
    assert "for prefetching" in loader.explain()


def test_a_slow_iterable():
    def items():
        for n in itertools.count():
            time.sleep(0.01)
            yield {"n": n}

    loader = fl.Loader(fl.from_python(items()), 4)
    assert train(loader, 15)["bottleneck"] == "source"
    assert "the iterable" in section(loader, "Bottleneck:")
    assert loader.stats()["wait_seconds"] > 0.5


def test_a_followed_source_that_grows_slowly(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"n": 0}\n')
    loader = fl.Loader(fl.open(path, follow=True), 1)
    batches = iter(loader)
    next(batches)
    with path.open("ab", buffering=0) as file:
        threading.Timer(0.5, file.write, [b'{"n": 1}\n']).start()
        next(batches)
    assert "the followed source" in section(loader, "Bottleneck:")


@pytest.mark.parametrize(("workers", "bottleneck"), [(0, "source"), (1, "blocking")])
def test_the_drop_in_is_told_its_own_arguments(workers, bottleneck):
    loader = DataLoader(Items(1000, lambda _: time.sleep(0.02)), 2, num_workers=workers)
    diagnosis = train(loader, 25, 0.005)
    assert diagnosis["bottleneck"] == bottleneck, loader.explain()
    assert diagnosis["remedies"][0]["change"]["num_workers"] > 1
    assert "pass num_workers=" in section(loader, "Recommendation:")


@pytest.mark.parametrize("front", [fl.Loader, DataLoader])
def test_the_copy_to_the_device_is_a_stage_of_its_own(front, monkeypatch):
    from feedline._device import TorchTransfer

    start = TorchTransfer.start
    monkeypatch.setattr(TorchTransfer, "start", lambda *args: time.sleep(0.02) or start(*args))
    if front is DataLoader:
        loader = front(torch.utils.data.TensorDataset(torch.zeros(500)), 4, device="cpu")
    else:
        loader = front(numbers(500), 4, output="torch", device="cpu")
    assert train(loader, 20)["bottleneck"] == "transfer"
    assert loader.stats()["transfer"]["latency"]["p50"] >= 0.0199


def test_percentiles_agree_with_the_times_that_a_transform_takes_itself():
    times = []

    def nap(sample):
        started = time.perf_counter()
        time.sleep(0.005 * (1 + sample["n"] % 10))
        times.append(time.perf_counter() - started)
        return sample

    loader = fl.Loader(numbers(50).map(nap), 5, workers=0, prefetch_next_epoch=False)
    list(loader)
    stats = json.loads(json.dumps(loader.stats(), allow_nan=False))
    stage = stats["stages"][1]
    assert [each["kind"] for each in stats["stages"]] == ["read", "callable", "collate"]
    # The engine's clock runs around the transform's own, so it can only be longer.
    for name, share in {"p50": 50, "p90": 90, "max": 100}.items():
        assert stage["latency"][name] >= np.percentile(times, share, method="inverted_cdf")
    assert stage["latency"]["p50"] < np.percentile(times, 85)
    assert sum(times) <= stage["seconds"] <= stats["wait_seconds"] <= stats["seconds"]
    assert stats["utilisation"] == pytest.approx(1 - stats["wait_seconds"] / stats["seconds"])
    assert stats["wait"]["max"] >= stats["wait"]["p50"] >= 0.075


def test_queues_memory_and_cache_rates():
    def double(sample):
        return {"n": 2 * sample["n"]}

    data = numbers(64).map(fl.pure(double, version=1)).cache(memory="1MB")
    loader = fl.Loader(data, 4, workers=2, prefetch_next_epoch=False)
    list(loader)
    next(iter(loader))
    wait_until(lambda: loader.stats()["ready_batches"] == 15)
    wait_until(lambda: loader.stats()["queues"]["busy_workers"] == 0)
    stats = loader.stats()
    assert (stats["queues"]["open_batches"], stats["cache_hit_rate"]) == (15, 0.5)
    assert stats["tuning"]["prefetch_batches"] >= 15
    assert stats["machine"]["resident_bytes"] > 10e6


def test_the_tuner_raises_the_requests_and_changes_no_batch(tmp_path, web):
    members = [(f"{n}.bin", n.to_bytes(4, "little") * 17_000) for n in range(1500)]
    data = fl.open(write_files(tmp_path, {"0.tar": tar_bytes(members)}) / "0.tar")
    remote = fl.open(f"{web.url}/0.tar")
    lock = threading.Lock()
    now = 0
    maximum = 0

    def count(_):
        nonlocal now, maximum
        with lock:
            maximum = max(maximum, now := now + 1)
        time.sleep(0.4)
        with lock:
            now -= 1

    web.mischief = count
    options = {"shuffle": "full", "workers": 2, "prefetch_next_epoch": False}
    expected = [batch["bin"] for batch in fl.Loader(data, 50, **options)]
    assert [batch["bin"] for batch in fl.Loader(remote, 50, **options)] == expected
    assert maximum > 100


@pytest.mark.parametrize(("chunk", "depth"), [(1, 1), (7, 50)])
def test_fixed_chunks_and_depths_change_no_batch(chunk, depth, monkeypatch):
    data = numbers(200).map(lambda sample: {"random_value": fl.rng().random()})
    expected = [batch["random_value"].tolist() for batch in fl.Loader(data, 16, shuffle=True)]
    monkeypatch.setenv("_FEEDLINE_CHUNK_ROWS", str(chunk))
    monkeypatch.setenv("_FEEDLINE_PREFETCH_BATCHES", str(depth))
    loader = fl.Loader(data, 16, shuffle=True)
    assert [batch["random_value"].tolist() for batch in loader] == expected
    tuning = {"requests": None, "chunk_rows": chunk, "prefetch_batches": depth}
    assert loader.stats()["tuning"] == tuning
