"""Loaders whose samples are made by actors, on a cluster of two or more nodes."""

import collections
import itertools
import os
import re
import signal
import time
from urllib.request import urlopen

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline import ops
from feedline.ray import Workers
from ray_support import ON_RAY, endless, epochs, extra_node, remote, sleeping, until
from servers import google_options, program
from shards import tar_bytes
from support import MEAN, STD, frozen, numbers, run, wait_until, write_files

pytestmark = [*ON_RAY, pytest.mark.usefixtures("ray_cluster")]

ONE = Workers(min=1, max=1)
TWO = Workers(min=2, max=2)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_images_are_the_local_ones_and_travel_as_uint8(photos, tmp_path):
    transforms = [*fl.recipes.imagenet_train(64), ops.RandomErasing(), ops.MixUp(num_classes=3)]
    data = fl.open(photos).select(np.arange(480) % 24).map(transforms)
    local = fl.Loader(data, 16, shuffle=True)
    expected = epochs(local, 2)
    with fl.Loader(data, 16, shuffle=True, workers=1, executor=TWO, metrics_port=0) as loader:
        assert epochs(loader, 2) == expected
        stats = loader.stats()
        actors = stats["remote"]["actors"]
        assert len(actors) == 2
        assert all(actor["samples"] > 0 for actor in actors)
        assert stats["remote"]["local_samples"] > 0
        assert stats["remote"]["local_share"] == pytest.approx(1 / 3, abs=0.1)
        sent = stats["remote"]["samples"] + stats["remote"]["reissued"]
        assert stats["remote"]["received_bytes"] / sent < 2 * 64 * 64 * 3
        # The actors' work is in the loader's own figures.
        assert sum(n for name, n in stats["events"].items() if "decoded" in name) >= 960
        assert "Normalize > RandomErasing runs here, on arrival" in loader.explain()
        assert actors[0]["node"][:8] in loader.report(tmp_path / "report.html").read_text()
        assert '"actor 1"' in loader.trace(tmp_path / "trace.json").read_text()
        with urlopen(f"http://127.0.0.1:{loader.metrics_port}/metrics") as page:
            metrics = page.read().decode()
        assert re.search(r"^feedline_actors{.*} 2$", metrics, re.MULTILINE)
        assert run([program("promtool"), "check", "metrics"], input=metrics).stderr == ""

        # A state is the same with and without actors, and so is going on from it.
        for own in (local, loader):
            own.set_epoch(1)
            collections.deque(itertools.islice(own, 7))
        assert loader.state_dict() == local.state_dict()
        loader.load_state_dict(local.state_dict())
        assert epochs(loader) == expected[37:]
        assert frozen(loader.batch_at(3, epoch=0)) == expected[3]
    wait_until(lambda: all(is_gone(actor["pid"]) for actor in actors))


def test_callables_objects_and_bad_samples_fare_as_they_do_here(photos):
    class Note:
        def __init__(self, number):
            self.number = number

        def __eq__(self, other):
            return self.number == other.number

    def transform(sample):
        if (random_value := int(fl.rng().integers(40))) == 0:
            raise KeyError("unlucky")
        extras = {
            "note": Note(random_value),
            "ragged": np.arange(100 * random_value),
            "text": str(random_value),
        }
        return sample | extras | {"mask": sample["image"][..., 0] // 64}

    data = fl.open(photos).select(np.arange(240) % 24).map(ops.DecodeImage(), transform)
    data = data.map(ops.RandomResizedCrop(48), ops.Normalize(MEAN, STD))
    options = {"shuffle": True, "on_error": "replace", "rank": 1, "world_size": 2}
    local = fl.Loader(data, 7, **options)
    with fl.Loader(data, 7, workers=0, executor=Workers(cpus=2, max=1), **options) as loader:
        assert epochs(loader, 2) == epochs(local, 2)
        assert loader.stats()["errors"] == local.stats()["errors"] > 0
        assert remote(loader)["failed"] > 0
        assert remote(loader)["samples"] > 0
    with fl.Loader(data, 7, workers=0, executor=ONE) as loader:
        with pytest.raises(fl.SampleError) as raised:
            epochs(loader)
        with pytest.raises(fl.SampleError) as expected:
            epochs(fl.Loader(data, 7))
    assert str(raised.value) == str(expected.value)
    assert isinstance(raised.value.__cause__, KeyError)


def test_actors_see_what_is_changed_between_passes():
    class Data:
        epoch = 0

        def __len__(self):
            return 64

        def __getitem__(self, index):
            return {"epoch": self.epoch}

    data = Data()
    options = {"workers": 0, "prefetch_next_epoch": False}
    with fl.Loader(fl.from_python(data), 8, executor=ONE, **options) as loader:
        data.epoch = 1
        assert {n for batch in loader for n in batch["epoch"]} == {1}
        for data.epoch in (1, 2):
            made = remote(loader)["samples"]
            batches = endless(loader)
            got = until(lambda made=made: remote(loader)["samples"] > made + 128, batches)
            assert {n for batch in got for n in batch["epoch"]} == {data.epoch}
            loader.set_epoch(loader.epoch + 1)
        assert remote(loader)["added"] == 3


def test_blocks_in_little_memory_another_batch_size_and_a_fork(tmp_path, caplog):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    table = pa.table({"n": range(400), "blob": [rng.bytes(20_000) for _ in range(400)]})
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=10)
    data = fl.open(tmp_path / "data.parquet").map(sleeping(0))
    options = {"memory": "16MB"}
    options["prefetch_next_epoch"] = True
    local = fl.Loader(data, 100, shuffle=True, **options)
    with fl.Loader(data, 100, shuffle=True, workers=0, executor=ONE, **options) as loader:
        assert epochs(loader) == epochs(local)
        for own in (local, loader):
            own.set_batch_size(4)
        assert epochs(loader) == epochs(local)
        assert remote(loader)["samples"] >= 400
        assert remote(loader)["waiting_bytes"] <= remote(loader)["budget"]
        # Batches that were still charged for 100 rows would leave no room to work ahead.
        wait_until(lambda: loader.stats()["queues"]["open_batches"] > 2)
        expected = epochs(local)
        if (pid := os.fork()) == 0:
            os._exit(0 if epochs(loader) == expected and "forked process" in caplog.text else 1)
        assert os.waitpid(pid, 0)[1] == 0
        assert epochs(loader) == expected


def test_batches_stay_the_same_when_actors_and_nodes_come_and_go(ray_cluster, caplog):
    data = numbers(4000).map(sleeping(0.005))
    got = []

    def go_on_until(condition):
        got.extend(map(frozen, until(lambda: condition(remote(loader)), batches)))

    def works_on(node, stats):
        return any(actor["node"] == node and actor["samples"] for actor in stats["actors"])

    # The fifth actor has no room until a node joins.
    workers = Workers(min=4, max=5)
    with fl.Loader(data, 20, shuffle=True, workers=1, executor=workers) as loader:
        batches = endless(loader)
        go_on_until(lambda stats: stats["starting"] == 1)
        assert len({actor["node"] for actor in remote(loader)["actors"]}) == 2
        os.kill(remote(loader)["actors"][0]["pid"], signal.SIGKILL)
        go_on_until(lambda stats: stats["lost"] == 1)
        assert remote(loader)["redone"] + remote(loader)["reissued"] > 0
        with extra_node(ray_cluster) as node:
            go_on_until(lambda stats: works_on(node.node_id, stats))
            ray_cluster.remove_node(node, allow_graceful=False)
            go_on_until(lambda stats: stats["lost"] == 2)
            got.extend(map(frozen, itertools.islice(batches, 50)))
    local = fl.Loader(numbers(4000).map(sleeping(0)), 20, shuffle=True)
    assert got == list(map(frozen, itertools.islice(endless(local), len(got))))
    assert f"({node.node_id[:8]}) was lost" in caplog.text


def test_with_no_actor_left_the_loader_goes_on_and_says_so(caplog):
    with fl.Loader(numbers(600).map(sleeping(0.001)), 10, workers=0, executor=ONE) as loader:
        # However far ahead the actor is, it cannot have made all of these.
        batches = itertools.islice(endless(loader), 180)
        first = [frozen(next(batches)) for _ in range(5)]
        os.kill(remote(loader)["actors"][0]["pid"], signal.SIGKILL)
        assert first + list(map(frozen, batches)) == epochs(fl.Loader(loader.dataset, 10), 3)
        assert remote(loader)["local_samples"] > 0
        collections.deque(until(lambda: remote(loader)["actors"], endless(loader)), 0)
    assert "No actor is left, so the loader continues locally" in caplog.text


def test_actors_are_added_under_a_fast_loop_and_released_under_a_slow_one():
    data = numbers(100_000).map(sleeping(0.02))
    workers = Workers(min=0, max=3, idle=1)
    with fl.Loader(data, 4, workers=1, executor=workers) as loader:
        batches = iter(loader)
        got = list(until(lambda: len(remote(loader)["actors"]) == 3, batches))
        pids = [actor["pid"] for actor in remote(loader)["actors"]]
        for batch in until(lambda: not remote(loader)["actors"], batches):
            got.append(batch)
            time.sleep(0.3)
        assert (remote(loader)["released"], remote(loader)["lost"]) == (3, 0)
        wait_until(lambda: all(map(is_gone, pids)))
        got.extend(itertools.islice(batches, 5))
    assert [n for batch in got for n in batch["n"]] == list(range(4 * len(got)))


@pytest.mark.parametrize("in_order", [True, False])
def test_the_work_of_an_actor_that_stands_still_is_issued_again(in_order):
    data = numbers(1500).map(sleeping(0.002))
    with fl.Loader(data, 10, workers=0, in_order=in_order, executor=TWO) as loader:
        batches = iter(loader)
        got = list(until(lambda: all(own["samples"] for own in remote(loader)["actors"]), batches))
        os.kill(remote(loader)["actors"][0]["pid"], signal.SIGSTOP)
        try:
            got.extend(batches)
            assert (remote(loader)["reissued"] > 0, remote(loader)["lost"]) == (True, 0)
        finally:
            os.kill(remote(loader)["actors"][0]["pid"], signal.SIGCONT)
    assert (list if in_order else sorted)(n for own in got for n in own["n"]) == list(range(1500))


def test_a_sample_that_hangs_everywhere_times_out(tmp_path):
    def hang(sample):
        while sample["n"] == 17 and not (tmp_path / "over").exists():
            time.sleep(0.05)
        return sample

    options = {"timeout": 1, "on_error": "replace", "workers": 0, "prefetch_next_epoch": False}
    with fl.Loader(numbers(200).map(hang), 10, executor=TWO, **options) as loader:
        valid = [n for batch in loader for n in batch["n"][batch.valid]]
        (tmp_path / "over").touch()
    assert valid == [n for n in range(200) if n != 17]


def test_a_node_on_which_sound_samples_fail_is_named_and_left(ray_cluster, caplog):
    def transform(sample):
        if "BROKEN" in os.environ:
            raise OSError("no such codec")
        return sample

    workers = Workers(max=1, options={"resources": {"extra": 1}})
    with (
        extra_node(ray_cluster, env_vars={"BROKEN": "1"}) as node,
        fl.Loader(
            numbers(500).map(transform), 10, workers=0, executor=workers, prefetch_next_epoch=True
        ) as loader,
    ):
        assert [n for batch in loader for n in batch["n"]] == list(range(500))
        assert remote(loader)["lost"] == 1
    assert f"({node.node_id[:8]}) failed on a sample that could be loaded here" in caplog.text
    assert "no such codec" in caplog.text
    assert "its node is no longer used" in caplog.text


@pytest.mark.parametrize("layout", ["shards", "files"])
def test_a_second_epoch_fetches_next_to_nothing_again(web, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(web.RequestHandlerClass, "page", 1000)
    rng = np.random.default_rng(0)
    files = {f"data/{n:04}.jpg": rng.bytes(60_000) for n in range(600)}
    if layout == "shards":
        members = list(files.items())
        files = {f"data/{n}.tar": tar_bytes(members[n::8]) for n in range(8)}
    write_files(tmp_path, files)
    data = fl.open("gs://data", storage_options=google_options(web)).map(sleeping(0.01))
    # The window is too small for the blocks that are read ahead to stand in for the cache.
    shuffle = fl.BlockShuffle(window="3MB") if layout == "shards" else True
    options = {"shuffle": shuffle, "prefetch_next_epoch": False}
    expected = epochs(fl.Loader(data, 20, workers=32, executor="thread", **options), 2)
    cache = fl.AutoCache(memory="100MB", disk=0)
    workers = Workers(min=3, max=3)
    with fl.Loader(data, 20, cache=cache, workers=0, executor=workers, **options) as loader:
        got = epochs(loader)
        first = remote(loader)
        sent = web.bytes_sent()
        first_hits = loader.stats()["cache"]["hits"]
        got = got + epochs(loader)
        second = loader.stats()
    assert got == expected
    size = 600 * 60_000
    again = web.bytes_sent() - sent
    print(f"{first['fetched_bytes'] / size:.1%} fetched at first, and {again / size:.1%} again")
    assert again < 0.05 * size
    # Each has fetched its own part, and nobody else's.
    assert 0.9 * size < first["fetched_bytes"] < 1.5 * size
    assert all(0.1 * size < actor["fetched_bytes"] < 0.7 * size for actor in first["actors"])
    assert second["io"]["bytes"] >= second["remote"]["fetched_bytes"]
    assert second["cache"]["hits"] > first_hits
