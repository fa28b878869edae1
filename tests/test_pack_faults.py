"""Packing under kills, full disks, rivals and bad keys, on a disk and on S3."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
import servers
from pack_support import FORMATS, all_files, by_key, ids, manifest, shard_files, table
from support import Items, keys, run, script, wait_until, write_files


def write_table(path, count, start=0, size=1000):
    rng = np.random.default_rng(start)
    columns = {
        "id": np.arange(start, start + count),
        "blob": [rng.bytes(size) for _ in range(count)],
    }
    pq.write_table(pa.table(columns), path, row_group_size=50)
    return path


def test_a_destination_with_other_data_is_refused(tmp_path, photos, web):
    write_files(tmp_path, {"mine/notes/a.txt": b"a", "file": b"b"})
    name = fl.pack(table(3), tmp_path / "packed")["files"][0]
    write_files(tmp_path, {f"copied/{name}": b"c"})
    before = all_files(tmp_path)
    for destination, options, message in [
        (tmp_path / "mine", {}, "holds other data, such as notes/a.txt"),
        (tmp_path / "mine", {"append": True}, "holds other data"),
        (tmp_path / "copied", {}, "holds other data"),
        (tmp_path / "file", {}, "is a file"),
        (tmp_path / "packed", {}, "holds a packed dataset; append"),
        (photos / "shards", {}, "lies within the source"),
        (f"{web.url}/new", {}, "cannot be written to"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.pack(photos, destination, **options)
    for job in (fl.gc, fl.verify, fl.reshard):
        with pytest.raises(fl.SourceError, match="no dataset that feedline pack has finished"):
            job(tmp_path / "copied")
    assert all_files(tmp_path) == before


@pytest.mark.parametrize("format", FORMATS)
def test_keys_that_escape_or_collide_are_refused(tmp_path, format):
    for key in ["../up", "a/../../up", "/etc/x", "..\\up", "", "a\0b", "x" * 5000]:
        with pytest.raises(fl.SourceError, match=r"(?s)the key .* of row 1"):
            fl.pack(fl.from_arrays({"k": ["fine", key]}), tmp_path, format, key="k")
    for source, key in [
        (fl.from_arrays({"k": ["a", "b", "a"]}), "k"),
        (table(3).select([0, 1, 0]), None),
    ]:
        with pytest.raises(fl.SourceError, match="keys collide"):
            fl.pack(source, tmp_path, format, key=key)
    assert list(tmp_path.iterdir()) == []
    odd = [
        "a.b",
        "a_b",
        "a%2Eb",
        "a/",
        "a//b",
        ".hidden/._x",
        "__x__",
        "Thumbs.db",
        "é\n",
        "a",
        "A",
        ".",
        "y" * 300,
    ]
    report = fl.pack(fl.from_arrays({"k": odd}), tmp_path, format, key="k")
    assert keys(fl.open(tmp_path)) == odd
    assert len(fl.open(tmp_path / report["files"][0])) == len(odd)
    with pytest.raises(fl.SourceError, match=r'"a_b" is that of row 1.*in the dataset.*key_prefix'):
        fl.pack(fl.from_arrays({"k": ["new", "a_b"]}), tmp_path, append=True, key="k")
    assert fl.open(tmp_path).revision == 1


DYING = """
import json, signal
def visit(sample):
    os.write(1, b".")
    if sample["id"] == int(os.environ["FATAL"]):
        os.kill(int(os.environ["JOB"]), signal.SIGKILL)
        time.sleep(60)
    return sample
os.environ["JOB"] = str(os.getpid())
data = fl.open(sys.argv[1]).map(fl.pure(visit, version=1))
options = {"storage_options": json.loads(sys.argv[3]), "append": True}
report = fl.pack(data, sys.argv[2], shards=4, by="hash", key="id", **options)
print(report["resumed_tasks"])
"""


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_killed_pack_goes_on_where_it_was(tmp_path, store, request):
    options = request.getfixturevalue("s3").options() if store == "s3" else None
    destination = "s3://data/killed" if options else tmp_path / "out"
    source = write_table(tmp_path / "a.parquet", 1000)

    def attempt(fatal, code):
        command = [*script(DYING), source, destination, json.dumps(options)]
        return run(command, code, env=os.environ | {"FATAL": str(fatal)}).stdout

    attempt(800, -9)
    with pytest.raises(fl.SourceError, match="no dataset that feedline pack has finished"):
        fl.open(destination, storage_options=options)
    output = attempt(-1, 0)
    assert int(output.strip(".")) >= 10
    assert 0 < output.count(".") <= 500
    assert ids(fl.open(destination, storage_options=options)) == list(range(1000))
    # Work on a source that has changed since is not taken over.
    write_table(source, 500, start=1000)
    attempt(1400, -9)
    assert fl.gc(destination, storage_options=options)["unfinished_bytes"] > 0
    write_table(source, 500, start=2000)
    # 16 samples show whether the transform has changed.
    assert attempt(-1, 0) == "." * 516 + "0\n"
    assert ids(fl.open(destination, storage_options=options)) == [*range(1000), *range(2000, 2500)]
    write_table(source, 500, start=3000)
    attempt(3400, -9)
    assert fl.gc(destination, unfinished=True, storage_options=options)["files"] > 5
    assert fl.gc(destination, storage_options=options)["unfinished_bytes"] == 0
    assert fl.verify(destination, storage_options=options)["ok"]


def killed_after_some_tasks(command, out, delay):
    def done():
        with contextlib.suppress(FileNotFoundError):
            return len(list(out.glob("_feedline/jobs/*/*.done")))
        return 0

    before = done()
    command = [sys.executable, "-m", "feedline", *command]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        wait_until(lambda: job.poll() is not None or done() >= before + 4)
        time.sleep(delay)
        job.kill()
    return job.returncode


@pytest.mark.heavy
def test_kills_at_any_moment_leave_a_whole_revision(tmp_path):
    out = tmp_path / "out"
    rng = random.Random(0)
    expected = list(range(2000))
    fl.pack(write_table(tmp_path / "0.parquet", 2000), out, shards=8, parity=1, key="id")
    commands = [
        ["pack", write_table(tmp_path / "1.parquet", 3000, 2000), out, "--append", "--key", "id"]
    ]
    commands += [["reshard", out, "--shards", "40"], ["reshard", out, "--shards", "7"]]
    kills = 0
    for revision, command in enumerate(commands, 2):
        while fl.open(out).revision < revision:
            assert ids(fl.open(out)) == expected
            code = killed_after_some_tasks(command, out, rng.random() / 100)
            assert code in (0, -9)
            kills += code == -9
        expected = list(range(5000))
    assert kills >= 3
    fl.gc(out)
    assert ids(fl.open(out)) == expected
    assert fl.verify(out)["ok"]
    assert shard_files(out) == sorted(own["files"][0]["path"] for own in manifest(out)["shards"])
    assert not (out / "_feedline/jobs").exists()


FULL = """
data, out = fl.open(sys.argv[1]), sys.argv[2]
fl.pack(data[:100], out, sys.argv[3], key="id")
with open(f"{out}/../ballast", "wb") as file:
    file.write(bytes(2_500_000))
try:
    fl.pack(data[100:], out, append=True, key="id", shards=4)
except fl.Error as error:
    print(error)
assert fl.verify(out)["ok"] and len(fl.open(out)) == 100
os.remove(f"{out}/../ballast")
print(fl.pack(data[100:], out, append=True, key="id", shards=4)["samples"])
"""


@pytest.mark.parametrize("format", ["tfrecord", "parquet", "arrow"])
def test_a_full_disk_leaves_the_previous_revision(tmp_path, format):
    (tmp_path / "small").mkdir()
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"',
        tmp_path / "small",
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("no small file system can be mounted here")
    source = write_table(tmp_path / "a.parquet", 2500)
    error, samples = run(
        [*mount, *script(FULL), source, tmp_path / "small/out", format]
    ).stdout.splitlines()
    assert "No space left on device" in error
    assert error.endswith("make room and run it again")
    assert samples == "2500"


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_of_writers_at_once_only_one_commits(tmp_path, store, request):
    options = {"storage_options": request.getfixturevalue("s3").options()} if store == "s3" else {}
    out = "s3://data/rivals" if options else tmp_path
    expected = []
    for round in range(5):
        started = threading.Barrier(4)

        def write(number, started=started, round=round):
            # None goes on until all have read the same revision.
            source = fl.from_python(Items(1, lambda _: started.wait(60)))
            source = source.map(fl.pure(lambda _: {"id": 4 * round + number}))
            try:
                return fl.pack(source, out, append=True, key="id", executor="thread", **options)[
                    "revision"
                ]
            except fl.SourceError as error:
                return str(error)

        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(write, range(4)))
        assert results.count(round + 1) == 1, results
        assert sum("another writer has committed" in str(own) for own in results) == 3, results
        expected.append(4 * round + results.index(round + 1))
        assert ids(fl.open(out, **options)) == expected
    assert fl.gc(out, keep=9, dry_run=True, **options)["files"] == 0


def test_a_writer_that_gc_has_overtaken_cannot_commit(tmp_path):
    fl.pack(fl.from_arrays({"n": [100]}), tmp_path, key="n")

    def meanwhile(_):
        for n in (101, 102):
            fl.pack(fl.from_arrays({"n": [n]}), tmp_path, append=True, key="n")
        fl.gc(tmp_path)

    with pytest.raises(fl.SourceError, match="another writer has committed revision 2"):
        fl.pack(fl.from_python(Items(1, meanwhile)), tmp_path, append=True)
    assert keys(fl.open(tmp_path)) == ["100", "101", "102"]


def test_gc_spares_a_job_that_is_running(tmp_path):
    fl.pack(fl.from_arrays({"n": [1000]}), tmp_path, key="n")
    source = fl.from_python(Items(300, lambda n: n == 299 and fl.gc(tmp_path, unfinished=True)))
    assert fl.pack(source, tmp_path, append=True)["samples"] == 301
    assert fl.verify(tmp_path)["ok"]


@pytest.mark.parametrize("format", FORMATS)
def test_every_job_works_from_s3_to_s3_while_requests_fail(tmp_path, s3, format):
    source = write_table(tmp_path / "a.parquet", 360, size=50_000)
    url = s3.upload(tmp_path, f"raw-{format}")
    out = f"s3://data/packed.{format}"
    rng = random.Random(1)
    with servers.Server(behind=s3.port) as proxy:
        proxy.mischief = lambda request: rng.choice([503, "drop", *[None] * 18])
        options = {"storage_options": s3.options(proxy.port)}
        # The one shard is uploaded in parts.
        fl.pack(url, out, format, by="range:id", parity=1, **options)
        report = fl.reshard(out, 4, **options)
        assert fl.gc(out, **options)["bytes"] > 2 * report["bytes"] * 0.9
        lost = fl.pack(fl.open(source)[:0], out, append=True, **options)["files"][1]
        s3.files.delete_file(f"data/packed.{format}/{lost}")
        [damage] = fl.verify(out, repair=True, **options)["damaged"]
        assert (damage["path"], damage["repaired_from"]) == (lost, "parity")
        packed = fl.open(out, **options)
        assert [own for batch in fl.Loader(packed, 60) for own in batch["blob"]] == pq.read_table(
            source
        )["blob"].to_pylist()
        assert by_key(fl.open(out, where="id == 7", **options)) == by_key(fl.open(source)[7:8])


def test_no_job_removes_a_file_that_is_not_its_datasets(tmp_path):
    outer = tmp_path / "outer"
    [name] = fl.pack(table(5), outer, key="id")["files"]
    with pytest.raises(fl.ArgumentError, match="within the packed dataset"):
        fl.pack(table(5), outer / "val")
    for start in (0, 5):
        fl.pack(table(5, start), tmp_path / "val", append=True, key="id")
    (tmp_path / "val").rename(outer / "val")
    write_files(outer, {f"backup/{name}": b"mine", f"{name}.idx": b"mine"})
    before = all_files(outer)
    fl.pack(table(5, start=5), outer, append=True)
    fl.reshard(outer, 1)
    fl.gc(outer, unfinished=True)
    gone = before.keys() - all_files(outer).keys()
    assert {path.partition("/")[0] for path in gone} == {name, "_feedline"}


def test_a_lost_manifest_or_shard_makes_no_garbage_of_the_rest(tmp_path):
    main = tmp_path / "main"
    for start in (0, 5):
        report = fl.pack(table(5, start), main, append=True, key="id")
    mirror = shutil.copytree(main, tmp_path / "mirror")
    for revision in (2, 1):
        (main / f"_feedline/revisions/{revision:06}.json").unlink()
        before = all_files(main)
        with pytest.raises(fl.ArgumentError, match="whose manifest is missing"):
            fl.pack(table(5, start=50), main, append=True, key="id")
        with pytest.raises(fl.ArgumentError, match="whose manifest is missing"):
            fl.gc(main)
        assert all_files(main) == before
    shutil.copy(mirror / "_feedline/revisions/000001.json", main / "_feedline/revisions")
    assert not fl.verify(main)["ok"]
    assert fl.verify(main, repair=True, mirrors=[mirror])["revision"] == 2
    assert ids(fl.open(main)) == list(range(10))
    (main / report["files"][1]).unlink()
    with pytest.raises(fl.SourceError, match="nothing was removed"):
        fl.gc(main)
    assert len(fl.open(main, revision=1)) == 5


def test_two_runs_of_one_job_on_s3_never_mix(tmp_path, s3):
    def unsteady(sample):
        if sample["id"] < 8:  # These samples identify the job.
            return sample | {"blob": b""}
        return sample | {"blob": os.urandom(random.randrange(500, 1500))}

    data = fl.open(write_table(tmp_path / "a.parquet", 400)).map(fl.pure(unsteady, version=1))
    options = {"storage_options": s3.options()}

    def write(out, delay):
        time.sleep(delay)
        with contextlib.suppress(fl.Error):
            return fl.pack(data, out, shards=6, **options)["revision"]

    for round in range(4):
        out = f"s3://data/twins-{round}"
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(write, [out, out], [0, round / 20])).count(1) == 1
        assert fl.verify(out, **options)["ok"]
        assert ids(fl.open(out, **options)) == list(range(400))
