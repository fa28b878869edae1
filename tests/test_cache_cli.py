"""feedline cache."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from cache_support import blobs, counts, decoded, epoch, files_in, size_of
from feedline import ops
from shards import write_shards
from support import run

FEEDLINE = Path(sys.executable).with_name("feedline")


def cache(folder, *arguments, code=0):
    return json.loads(run([FEEDLINE, "cache", *arguments, "--dir", folder, "--json"], code).stdout)


def test_what_is_warmed_is_found_and_listed(photos, tmp_path):
    assert cache(tmp_path / "none", "ls")["datasets"] == []
    assert list(tmp_path.iterdir()) == []
    assert cache(tmp_path, "warm", photos, "--recipe", "imagenet_train")["cache"]["misses"] == 24
    assert cache(tmp_path, "warm", photos, "--op", "DecodeImage")["cache"]["hits"] == 24
    assert counts(decoded(photos).cache(dir=tmp_path)) == (24, 0)
    transforms = ["--op", "DecodeImage", "--op", 'Resize:{"size": 9}', "--data-version", "2"]
    cache(tmp_path, "warm", photos, *transforms)
    assert counts(decoded(photos).map(ops.Resize(9)).cache(dir=tmp_path, version=2)) == (24, 0)

    small, large = cache(tmp_path, "ls")["datasets"]
    decode, resize = small["steps"]
    assert (small["source"], decode[:11], resize[:7]) == (str(photos), "DecodeImage", "Resize(")
    assert "size=9" in resize
    assert (small["entries"], small["version"], large["version"]) == (24, "2", None)
    assert 0 <= size_of(tmp_path) - small["bytes"] - large["bytes"] < 100
    text = run([FEEDLINE, "cache", "ls"], env=os.environ | {"FEEDLINE_CACHE_DIR": str(tmp_path)})
    assert f"{photos} > {decode} > {resize} (version 2)" in text.stdout


def test_warmed_remote_shards_serve_an_automatic_cache(web, tmp_path):
    write_shards(tmp_path, "tar", [20, 20])
    cache(tmp_path / "cache", "warm", url := f"{web.url}/part-{{000..001}}.tar")
    data = fl.open(url).map(fl.pure(lambda sample: time.sleep(0.002) or sample, version=1))
    web.sent.clear()
    assert counts(data, cache=fl.AutoCache(dir=tmp_path / "cache"))[1] == web.bytes_sent() == 0


def test_warming_says_why_a_table_of_paths_needs_a_version(photos, tmp_path):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    shutil.copy(photos / "cat/00.jpg", tmp_path)
    table = pa.table({"image": pa.array([{"bytes": None, "path": "00.jpg"}], kind)})
    features = json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})
    pq.write_table(table.replace_schema_metadata({"huggingface": features}), tmp_path / "a.parquet")
    warm = (tmp_path / "cache", "warm", tmp_path / "a.parquet", "--op", "DecodeImage")
    assert "its rows name other files" in cache(*warm, code=2)["error"]
    assert cache(*warm, "--data-version", "1")["samples"] == 1


def test_warming_tells_of_bad_samples_and_of_what_stops_it(photos, tmp_path):
    (shutil.copytree(photos, tmp_path / "data") / "cat/00.jpg").write_bytes(b"junk")
    report = cache(
        tmp_path, "warm", tmp_path / "data", "--op", "DecodeImage", "--disk", "200kB", code=1
    )
    assert (len(report["bad"]), report["is_full"]) == (1, True)
    assert (
        "is random"
        in cache(tmp_path, "warm", photos, "--op=DecodeImage", "--op=RandomHorizontalFlip", code=2)[
            "error"
        ]
    )
    assert "cannot write" in cache(photos / "cat/00.jpg", "warm", photos, code=2)["error"]
    for wrong in (
        ["warm", photos, "--recipe", "soup"],
        ["prune"],
        ["prune", "--older-than", "old"],
    ):
        assert "error" in run([FEEDLINE, "cache", *wrong], code=2).stderr


def test_clear_deletes_only_what_feedline_wrote(tmp_path):
    running = blobs(5).cache(dir=tmp_path, version="a")
    assert counts(running) == counts(blobs(5).cache(dir=tmp_path, version="b")) == (0, 5)
    b, a = (next(tmp_path.glob(f"*/{each['id']}")) for each in cache(tmp_path, "ls")["datasets"])
    (tmp_path / "outside").mkdir()
    others = [tmp_path / "outside/00000001.segment", a / "notes.txt", a.parent / "1.segment"]
    for path in others:
        path.write_text("mine")
    (a / "00000002.segment").symlink_to(others[0])
    (a.parent / ("f" * 32)).symlink_to(tmp_path / "outside")

    assert "no dataset in" in cache(tmp_path, "clear", "xyz", code=2)["error"]
    assert cache(tmp_path, "clear", b.name[:12])["removed"]["datasets"] == 1
    assert (b.exists(), counts(running)) == (False, (5, 0))
    assert cache(tmp_path, "clear")["removed"]["bytes_left"] == 0
    left = {*others, a / "00000002.segment", a.parent / "ledger"}
    assert set(files_in(tmp_path)) == left
    assert [counts(running), counts(running)] == [(0, 5), (5, 0)]


def test_prune_goes_by_age_and_then_by_size(tmp_path):
    def sizes():
        return {each["version"]: each["bytes"] for each in cache(tmp_path, "ls")["datasets"]}

    for version, days in {"old": 40, "middle": 20, "new": 0}.items():
        before = files_in(tmp_path)
        counts(blobs(50).cache(dir=tmp_path, disk="4MB", version=version))
        for path in set(files_in(tmp_path)) - set(before):
            os.utime(path, (time.time() - days * 86_400,) * 2)
    whole = sizes()
    cache(tmp_path, "prune", "--older-than", "30d")
    assert list(sizes()) == ["new", "middle"]
    cache(tmp_path, "prune", "--max-size", "1.6MB")
    assert size_of(tmp_path) <= 1_600_000
    assert sizes()["new"] == whole["new"]
    assert 10 < counts(blobs(50).cache(dir=tmp_path, version="middle"))[0] < 30


def test_prune_keeps_the_part_of_a_file_that_fits(tmp_path):
    counts(blobs(50).cache(dir=tmp_path, version=1), workers=1)
    running = blobs(50).cache(dir=tmp_path, version=1)
    assert counts(running) == (50, 0)
    assert cache(tmp_path, "prune", "--max-size", "500kB")["removed"]["datasets"] == 0
    assert 470_000 < size_of(tmp_path) <= 500_000
    batches, stats = epoch(running)
    assert (batches, stats["hits"]) == (epoch(blobs(50))[0], 24)
    assert counts(blobs(50).cache(dir=tmp_path, version=1)) == (50, 0)
