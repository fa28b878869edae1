"""Feedline deletes and overwrites only what it wrote, and never the last sound copy of that."""

import fcntl
import json
import os
import shutil
import sys
import time

import pytest

import feedline as fl
from cache_support import blobs, counts, size_of
from pack_support import all_files, ids, spoil, table
from support import numbers, run, write_files

LONG_AGO = (time.time() - 90 * 86_400,) * 2


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "home"))
    return tmp_path / "home"


def cache(*arguments):
    return json.loads(run([sys.executable, "-m", "feedline", "cache", *arguments, "--json"]).stdout)


def stop_late(sample):
    if sample["n"] == 199:
        raise MemoryError
    return sample


def leave_one_of_each(folder):
    """Samples, an index, prepared tokens, a listing and the journal of a job that failed."""
    lines = (json.dumps({"n": n, "input_ids": [n, 1, 2]}) + "\n" for n in range(200))
    write_files(folder, {"data/a.jsonl": "".join(lines).encode()})
    fl.open(folder / "data", watch=True)
    data = fl.open(folder / "data")
    data.pack_sequences(8, shift_labels=False)
    counts(blobs(3).cache(disk="1GB", version=1))
    with pytest.raises(fl.SampleError):
        data.map(fl.pure(stop_late, 1)).statistics()


OTHERS = {
    "indexes/notes.index": b"mine",
    "indexes/0123456789abcdef.index": b"mine, and longer than any mark",
    "prepared/0123456789abcdef": b"mine, and longer than any mark",
    "prepared/0123456789abcdef.lock": b"mine",
    "prepared/0123456789abcdef.part": b"mine",
    "listings/0123456789abcdef.listing": b"{}",
    "jobs/sweep/lock": b"",
    "jobs/sweep/model.pt": b"mine",
    "jobs/0123456789abcdef/lock": b"4711",
    "jobs/0123456789abcdef/model.pt": b"mine",
}


@pytest.mark.parametrize(
    "command", [["clear"], ["prune", "--max-size=0"], ["prune", "--older-than=30d"]]
)
def test_the_cache_commands_cover_all_that_is_kept_and_nothing_else(command, home, tmp_path):
    leave_one_of_each(tmp_path)
    whole = size_of(home)
    write_files(home, OTHERS)
    listing = cache("ls")
    assert [own["id"] for own in listing["derived"]] == ["indexes", "prepared", "jobs", "listings"]
    assert 0 <= whole - listing["bytes"] < 100
    for path in home.rglob("*"):
        os.utime(path, LONG_AGO)
    assert cache(*command)["removed"] == {"datasets": 1, "bytes": listing["bytes"], "bytes_left": 0}
    assert {name: own for name, own in all_files(home).items() if "ledger" not in name} == OTHERS


def test_prune_takes_the_least_recently_used_of_any_kind_and_listings_last(home, tmp_path):
    def kinds():
        listing = cache("ls")
        return [own["id"] for own in listing["derived"]], listing["bytes"]

    leave_one_of_each(tmp_path)
    for path in [*home.glob("prepared/*"), *home.glob("listings/*")]:
        os.utime(path, LONG_AGO)
    cache("prune", f"--max-size={kinds()[1] - 100}")
    assert kinds()[0] == ["indexes", "jobs", "listings"]
    assert counts(blobs(3).cache(disk="1GB", version=1)) == (3, 0)
    [lock] = home.glob("jobs/*/lock")
    with lock.open() as running:
        fcntl.flock(running, fcntl.LOCK_EX)
        cache("clear", "jobs", "indexes")
    assert kinds()[0] == ["jobs", "listings"]


def test_jobs_sweep_only_their_own_abandoned_folders(home, tmp_path):
    leave_one_of_each(tmp_path)
    [abandoned] = home.glob("jobs/*")
    write_files(home, OTHERS)
    copy = shutil.copytree(abandoned, home / "jobs/backup")
    for folder in home.glob("jobs/*"):
        os.utime(folder, LONG_AGO)
    fl.open(tmp_path / "data").statistics()
    assert (abandoned.exists(), copy.exists()) == (False, True)
    assert OTHERS.items() <= all_files(home).items()


@pytest.mark.parametrize("name", ["report.html", "selection.json", "clusters.jsonl"])
def test_dedup_replaces_its_own_results_and_no_namesake(name, tmp_path):
    data = fl.from_arrays({"text": ["a", "a", "b"]})
    assert [fl.dedup(data, tmp_path)["duplicates"] for _ in "ab"] == [1, 1]
    (tmp_path / name).write_text('<!DOCTYPE html>{"version":1}')
    before = all_files(tmp_path)
    with pytest.raises(fl.ArgumentError, match=f"holds other data, such as {name}"):
        fl.dedup(data, tmp_path)
    assert all_files(tmp_path) == before


@pytest.mark.parametrize(
    ("method", "name"), [("report", "a.html"), ("report", "a.json"), ("trace", "a.json")]
)
def test_reports_replace_only_reports(method, name, tmp_path, caplog):
    with fl.Loader(numbers(8), 4) as loader:
        list(loader)
        write = getattr(loader, method)
        path = tmp_path / name
        assert [write(path), write(path)] == [path, path]
        path.write_text('{"learning_rate": 0.1}')
        assert write(path) is None
    assert path.read_text() == '{"learning_rate": 0.1}'
    assert "a file that Feedline did not write" in caplog.text


@pytest.mark.parametrize("change", ["reshard", "append"])
def test_gc_keeps_the_only_sound_revision(change, tmp_path):
    first = fl.pack(table(20), tmp_path, shards=2, key="id")["files"]
    if change == "reshard":
        fl.reshard(tmp_path, 1)
    else:
        fl.pack(table(20, 20), tmp_path, append=True)
    shard = next(own for own in tmp_path.glob("shard-*") if own.name not in first)
    spoil(shard)
    before = all_files(tmp_path)
    with pytest.raises(fl.SourceError, match=r"is damaged.*nothing was removed"):
        fl.gc(tmp_path)
    assert all_files(tmp_path) == before
    assert ids(fl.open(tmp_path, revision=1)) == list(range(20))
    spoil(shard)
    assert fl.gc(tmp_path)["removed"] == [1]


@pytest.mark.parametrize("unfinished", [False, True])
@pytest.mark.parametrize("history", ["one revision", "two revisions", "after a gc"])
def test_gc_removes_nothing_while_a_manifest_is_lost(history, unfinished, tmp_path):
    for start in [0] if history == "one revision" else [0, 5]:
        fl.pack(table(5, start), tmp_path, append=True, key="id")
    if history == "after a gc":
        fl.gc(tmp_path)
    max(tmp_path.glob("_feedline/revisions/*")).unlink()
    before = all_files(tmp_path)
    with pytest.raises(fl.ArgumentError, match="whose manifest is missing") as refusal:
        fl.gc(tmp_path, unfinished=unfinished)
    assert "--unfinished" not in str(refusal.value)
    assert all_files(tmp_path) == before


def test_a_pattern_does_not_read_two_revisions_of_a_packed_dataset(tmp_path):
    fl.pack(numbers(40), tmp_path, format="parquet", shards=4)
    assert len(fl.open(tmp_path / "*.parquet")) == 40
    fl.reshard(tmp_path, 1)
    with pytest.raises(fl.SourceError, match="several revisions"):
        fl.open(tmp_path / "*.parquet")
    fl.gc(tmp_path)
    assert len(fl.open(tmp_path / "*.parquet")) == 40
