"""pack, reshard, verify, statistics and dedup on a cluster give what they give on one machine."""

import gzip
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline.ray import Workers
from pack_support import by_key, manifest, table
from ray_support import ON_RAY, extra_node
from support import ROOT, numbers, run

pytestmark = [*ON_RAY, pytest.mark.usefixtures("ray_cluster")]

RAY = Workers(max=2)
FEEDLINE = Path(sys.executable).with_name("feedline")


def contents(folder):
    """The hash of every file, in the manifest's order. Their names differ from run to run."""
    own = manifest(folder)
    shards = [[*shard["files"], shard["index"]] for shard in own["shards"]]
    files = [*shards, *(group["files"] for group in own["parity_groups"]), [own["key_directory"]]]
    return [[file["xxh3"] for file in group] for group in files]


def without(report, *names):
    return {name: value for name, value in report.items() if name not in names}


def witnessed(folder):
    """A transform that leaves a file for each process that runs it."""

    def witness(sample):
        (folder / f"{os.getpid()}.pid").touch()
        return sample

    return fl.pure(witness)


def others(folder):
    return {int(path.stem) for path in folder.glob("*.pid")} - {os.getpid()}


@pytest.mark.parametrize(
    "options",
    [
        {"format": "tar", "shards": 5, "parity": 1},
        {"format": "parquet", "by": "hash:id", "shards": 5, "compression": "zstd"},
    ],
)
def test_pack_reshard_and_verify_give_the_local_results(tmp_path, options):
    here = tmp_path / "here"
    there = tmp_path / "there"
    data = table(600).map(witnessed(tmp_path))
    for job in [
        lambda path, **executor: fl.pack(data, path, **options, **executor),
        lambda path, **executor: fl.reshard(path, 17, **executor),
        fl.verify,
    ]:
        ours = job(here)
        theirs = job(there, executor=RAY)
        assert without(ours, "path", "files") == without(theirs, "path", "files")
        assert contents(here) == contents(there)
    assert others(tmp_path)
    assert by_key(fl.open(there)) == by_key(data)

    damaged = manifest(there)["shards"][2]["files"][0]["path"]
    (there / damaged).write_bytes(b"x" + (there / damaged).read_bytes()[1:])
    report = fl.verify(there, repair=True, executor=RAY)
    assert [own["path"] for own in report["damaged"]] == [damaged]
    assert report["ok"] == ("parity" in options)


def test_a_pack_to_a_store_outlasts_the_death_of_a_worker(s3, tmp_path):
    driver = os.getpid()

    def die_once(sample):
        if sample["id"] == 150 and os.getpid() != driver and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    data = table(300).map(fl.pure(die_once))
    url = "s3://data/ray/packed"
    fl.pack(data, url, shards=3, storage_options=s3.options(), executor=RAY)
    assert (tmp_path / "died").exists()
    assert by_key(fl.open(url, storage_options=s3.options())) == by_key(data)


def test_statistics_are_the_local_ones_to_the_bit(photos, tmp_path):
    data = fl.open(photos).map(witnessed(tmp_path))
    assert data.statistics(executor=RAY) == data.statistics()
    assert others(tmp_path)


def test_a_long_compressed_stream_is_warned_of(tmp_path, caplog):
    rows = (json.dumps({"n": n, "text": "a" * 400_000}) + "\n" for n in range(100))
    (tmp_path / "data.jsonl.gz").write_bytes(gzip.compress("".join(rows).encode(), 1))
    data = fl.open(tmp_path / "data.jsonl.gz")
    assert data.statistics(executor=RAY) == data.statistics()
    assert "each worker must decode a compressed stream from its start" in caplog.text


def test_tasks_leave_the_environment_of_rays_workers_as_it_was():
    import ray

    numbers(500).statistics(executor=Workers())
    look = ray.remote(lambda: os.environ.get("LOCAL_WORLD_SIZE"))
    assert set(ray.get([look.remote() for _ in range(40)])) == {None}


def test_a_bad_sample_is_named_with_its_node_or_skipped():
    def transform(sample):
        return {"n": 100 // (sample["n"] - 50)}

    data = numbers(200).map(fl.pure(transform))
    with pytest.raises(fl.SampleError, match=r"sample 50.*on node 127\.0\.0\.1") as raised:
        fl.statistics(data, executor=RAY)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert data.statistics(skip_bad=True, executor=RAY) == data.statistics(skip_bad=True)


def documents(count, seed):
    rng = np.random.default_rng(seed)
    texts = [
        " ".join(map(str, np.random.default_rng(n).integers(999, size=60))) for n in range(150)
    ]
    return [f"{texts[rng.integers(150)]} {n}" for n in range(count)]


def results(report):
    figures = without(report, "clusters_file", "selection", "page")
    return figures, [Path(report[name]).read_text() for name in ("clusters_file", "selection")]


@pytest.mark.parametrize("against", [None, fl.from_arrays({"body": documents(40, 1)})])
def test_dedup_finds_what_it_finds_here(tmp_path, against):
    data = fl.from_arrays({"text": documents(300, 0)})
    ours = fl.dedup(data, tmp_path / "here", against=against)
    assert ours["duplicates"] > 50
    assert results(fl.dedup(data, tmp_path / "there", against=against, executor=RAY)) == results(
        ours
    )


def test_jobs_know_which_folders_a_node_must_see(ray_cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(ROOT)
    workers = Workers(options={"resources": {"extra": 1}})
    with extra_node(ray_cluster) as node:
        # This path leads elsewhere for a process with another working directory.
        monkeypatch.chdir(tmp_path)
        unseen = Path("/proc/self/cwd")
        name = rf"\({node.node_id[:8]}\) cannot see"
        with pytest.raises(fl.ArgumentError, match=name):
            fl.pack(table(20), unseen / "packed", executor=workers)
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
        fl.pack(table(20), tmp_path / "packed")
        with pytest.raises(fl.ArgumentError, match=name):
            fl.verify(unseen / "packed", executor=workers)
        with pytest.raises(fl.SourceError, match=name):
            fl.statistics(unseen / "packed", executor=workers)
        data = fl.from_arrays({"text": documents(200, 0)})
        theirs = fl.dedup(data, unseen / "there", executor=workers)
        assert results(theirs) == results(fl.dedup(data, tmp_path / "here"))
    assert "so the hashes are matched on this machine" in caplog.text


def test_the_command_line_runs_its_jobs_there(ray_cluster, photos, tmp_path):
    def feedline(*arguments, ray):
        flags = ["--json", *(["--ray", ray_cluster.address] if ray else [])]
        return json.loads(run([FEEDLINE, *arguments, *flags], cwd=tmp_path).stdout)

    (tmp_path / "photos").symlink_to(photos)
    transforms = ["--op", "DecodeImage", "--op", 'Resize:{"size": 16}', "--shards", "3"]
    for name in ("here", "there"):
        feedline("pack", "photos", name, *transforms, ray=name == "there")
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
    assert feedline("verify", "there", ray=True)["ok"]


def test_ray_train_resumes_with_fewer_workers(ray_cluster, fashion_mnist):
    example = [sys.executable, ROOT / "examples/ray_train.py", "--data", fashion_mnist]
    output = run([*example, "--address", ray_cluster.address]).stdout
    assert "25,600 of 60,000 samples have come once" in output
    assert "60,000 of 60,000 samples have come once" in output
