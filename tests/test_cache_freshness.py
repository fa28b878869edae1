"""A cache never serves what is stale, and makes again only what has changed."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from cache_support import AUGMENT, blob, blobs, counts, decoded, epoch
from feedline import ops
from servers import Server
from shards import samples, tar_bytes, write_shards
from support import Items, encode, examples, noise, numbers, photograph, write_files

NAMES = st.tuples(st.sampled_from("abc"), st.integers(0, 2))
CHANGES = st.one_of(
    st.tuples(st.just("write"), NAMES, st.integers(0, 99)),
    st.tuples(st.just("delete"), NAMES),
    st.tuples(st.just("rename"), NAMES, NAMES),
    st.tuples(st.just("size"), st.integers(20, 22)),
    st.tuples(st.just("mode"), st.sampled_from(["RGB", "GRAY"])),
)
CACHES = [
    {"dir": "cache"},
    {"dir": "cache", "disk": "12kB"},
    {"dir": "cache", "memory": "6kB", "shared": "far"},
    "auto",
]


def write(folder, layout, name, seed):
    """Every version of a file has the same size and modification time."""
    image = encode(photograph(30, 40, seed), "BMP")
    path = folder / name[0] / f"{name[1]}.{'tar' if layout == 'shards' else 'bmp'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    members = [(f"{name[0]}{name[1]}{n}.bmp", image) for n in range(2)]
    path.write_bytes(tar_bytes(members) if layout == "shards" else image)
    os.utime(path, (1e9, 1e9))
    return path


def opened(folder, layout):
    if layout == "paths":
        paths = "\n".join(sorted(map(str, folder.glob("*/*"))))
        # The list changes only with the names, so that an edit shows in no file but its own.
        if not (listed := folder.parent / "paths.txt").exists() or listed.read_text() != paths:
            listed.write_text(paths)
        return fl.open(listed).map(ops.ReadFile())
    return fl.open(folder / "*/*.tar" if layout == "shards" else folder)


@pytest.mark.parametrize("layout", ["folder", "shards", "paths"])
@examples(25)
@given(
    runs=st.lists(
        st.tuples(st.lists(CHANGES, max_size=3), st.sampled_from(CACHES)), min_size=3, max_size=6
    )
)
def test_batches_are_the_same_with_and_without_whatever_changes(layout, runs):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        arguments = {"size": 20, "mode": "RGB"}
        folder = root / "data"
        paths = {key: write(folder, layout, key, 100) for key in [("b", 0), ("c", 1), ("z", 0)]}
        for seed, (changes, cache) in enumerate(runs):
            for change, what, *more in changes:
                if change == "write":
                    paths[what] = write(folder, layout, what, *more)
                elif change == "delete" and what in paths:
                    paths.pop(what).unlink()
                elif change == "rename" and what in paths and what != more[0]:
                    paths[more[0]] = paths.pop(what).replace(write(folder, layout, more[0], 0))
                elif change in arguments:
                    arguments[change] = what
            transforms = [ops.DecodeImage(mode=arguments["mode"]), ops.Resize(arguments["size"])]
            data = opened(folder, layout).map(transforms)
            expected, _ = epoch(data.map(AUGMENT), seed=seed)
            if cache == "auto":
                options = {"cache": fl.AutoCache(dir=root / "cache")}
            else:
                places = {key: root / cache[key] for key in ("dir", "shared") if key in cache}
                data = data.cache(**cache | places)
                options = {}
            for _ in range(2):
                assert epoch(data.map(AUGMENT), seed=seed, **options)[0] == expected


@pytest.mark.parametrize("tier", ["memory", "dir"])
def test_a_file_that_is_edited_during_a_run_is_made_again(photos, tmp_path, tier):
    folder = shutil.copytree(photos, tmp_path / "photos")
    data = decoded(folder).cache(**{"memory": "50MB"} if tier == "memory" else {"dir": tmp_path})
    epoch(data)
    photograph(300, 300).save(folder / "cat/00.jpg")
    photograph(10, 10).save(folder / "cat/03.jpg")
    batches, stats = epoch(data)
    assert (batches, stats["stale"], stats["misses"]) == (epoch(decoded(folder))[0], 2, 2)
    assert counts(data) == (24, 0)
    (folder / "cat/06.jpg").unlink()
    with pytest.raises(fl.SampleError, match=r"06\.jpg"):
        epoch(data)


def test_a_new_class_renumbers_the_labels_and_costs_only_itself(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    with_label = fl.pure(lambda sample: {"twice": 2 * sample["label"]}, version=1)
    for hits in (0, 24):
        batches, stats = epoch(decoded(folder).cache(dir=tmp_path))
        assert (batches, stats["hits"]) == (epoch(decoded(folder))[0], hits)
        doubled = fl.open(folder).map(with_label)
        assert epoch(doubled.cache(dir=tmp_path))[0] == epoch(doubled)[0]
        write_files(folder, {"ant/1.jpg": encode(photograph(20, 20))})


@pytest.mark.parametrize("kind", ["tar", "parquet", "jsonl.gz"])
def test_only_new_and_changed_shards_are_made_again(tmp_path, kind):
    def cached(pattern):
        data = fl.open(f"{folder}/{pattern}").map(fl.pure(dict, version=1))
        return data.cache(dir=tmp_path / "cache")

    folder = write_shards(tmp_path / "data", kind, [10, 10, 5])
    before = cached(f"part-{{000..001}}.{kind}")
    assert counts(before) == (0, 20)
    assert counts(cached(f"part-{{000..002}}.{kind}")) == (20, 5)
    write_shards(folder, kind, [7])
    assert counts(cached("*")) == (15, 7)
    with pytest.raises(fl.SampleError, match="replaced, changed or deleted"):
        epoch(before)


def test_the_options_of_a_format_and_its_columns_count(tmp_path):
    write_files(tmp_path, {"a.csv": "x,y\nä,1\n".encode()})
    for options in [{}, {"encoding": "cp1252"}, {"columns": ["y"]}, {"types": {"y": "float64"}}]:
        data = fl.open(tmp_path / "a.csv", **options)
        assert repr(samples(data.cache(dir=tmp_path / "cache"))) == repr(samples(data))


def test_a_watched_folder_keeps_its_cache(tmp_path):
    folder = write_shards(tmp_path / "data", "tar", [10])
    data = fl.open(folder, watch=True).map(fl.pure(dict, version=1)).cache()
    loader = fl.Loader(data, 5)
    assert len(list(loader)) == 2
    os.rename(write_shards(tmp_path / "new", "tar", [10, 5]) / "part-001.tar", folder / "z.tar")
    os.utime(folder / "z.tar", (1e9, 1e9))
    assert len(list(loader)) == 3
    assert loader.stats()["cache"]["misses"] == 15


def test_arrays_and_objects_persist_only_under_a_version_or_a_ttl(tmp_path):
    for make in (lambda: blobs(5), lambda: fl.from_python(Items(5, id))):
        options = [
            {},
            {},
            {"version": 1},
            {"version": 1},
            {"version": 2},
            {"ttl": 99},
            {"ttl": "1h"},
        ]
        hits = [counts(make().cache(dir=tmp_path, **more))[0] for more in options]
        assert hits == [0, 0, 0, 5, 0, 0, 5]
    other = fl.from_arrays({"n": np.arange(1, 6)}).map(fl.pure(blob, version=1))
    assert counts(other.cache(dir=tmp_path, version=1)) == (0, 5)
    assert "only for this run" in fl.Loader(blobs(5).cache(dir=tmp_path), 1).explain()


def test_sql_persists_by_key_and_only_under_a_version(postgres, tmp_path):
    def cached(**options):
        data = fl.from_sql(postgres.url, "SELECT * FROM kept", key="n")
        assert samples(data.cache(dir=tmp_path / "other", **options)) == samples(data)
        return counts(data.cache(dir=tmp_path, **options))

    postgres.run("CREATE TABLE kept AS SELECT n, n AS value FROM generate_series(1, 9) n")
    assert [cached(), cached(version=1)] == [(0, 9), (0, 9)]
    postgres.run("INSERT INTO kept VALUES (0, 0)")
    assert cached(version=1) == (9, 1)
    postgres.run("UPDATE kept SET value = -1")
    assert [cached(), cached(version=2)] == [(0, 10), (0, 10)]


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_what_is_older_than_the_ttl_is_made_again_in_the_same_room(tmp_path, tier):
    options = {"memory": "500kB"} if tier == "memory" else {"dir": tmp_path, "disk": "500kB"}
    calls = []

    def counted(sample):
        calls.append(time.time())
        return {"made": calls[-1], "blob": noise(20_000, seed=len(calls))}

    data = numbers(20).map(fl.pure(counted, version=1)).cache(ttl=0.3, allow_random=True, **options)
    for _ in range(3):
        started = time.time()
        assert min(sample["made"] for sample in data) >= started - 0.3
        assert (
            epoch(data, executor="thread")[1][tier]["bytes_written"] == 0
            or time.time() > started + 0.3
        )
        assert len(calls) < 25 or time.time() > started + 0.3
        calls.clear()
        time.sleep(0.35)


@pytest.mark.parametrize("kind", ["tar", "parquet", "tar.gz", "images", "paths"])
@pytest.mark.parametrize("how", ["raw", "decoded", "auto"])
def test_a_second_run_over_s3_fetches_no_sample_data(s3, photos, tmp_path, kind, how):
    def put(version):
        files = {str(path.relative_to(photos)): path.read_bytes() for path in paths}
        files[f"owl/{paths[-1].name}"] = encode(photograph(50, 50, version))
        for shard in (0, 1) if version == 0 else (1,):
            own = list(files.items())[12 * shard :][:12]
            if kind == "parquet":
                pq.write_table(pa.table({"jpg": [data for _, data in own]}), tmp_path / "table", 4)
                s3.put(f"{prefix}/{shard}.parquet", (tmp_path / "table").read_bytes())
            elif kind.startswith("tar"):
                data = tar_bytes(own)
                s3.put(
                    f"{prefix}/{shard}.{kind}",
                    data if kind == "tar" else pa.compress(data, "gzip", asbytes=True),
                )
            else:
                for name, data in own:
                    s3.put(f"{prefix}/{name}", data)

    def one_run(seed, cached=True):
        data = fl.open(source, storage_options=s3.options(proxy.port))
        data = data.map([ops.ReadFile(allow="s3://data")] * (kind == "paths"))
        data = data.cache(dir=cache) if how == "raw" and cached else data
        data = data.map(ops.DecodeImage())
        data = data.cache(dir=cache) if how == "decoded" and cached else data
        auto = fl.AutoCache(dir=cache) if how == "auto" and cached else None
        proxy.sent.clear()
        return epoch(data.map(AUGMENT), seed=seed, cache=auto)[0], proxy.bytes_sent()

    prefix = f"cached/{kind}-{how}"
    paths = sorted(photos.glob("*/*"))
    cache = tmp_path / "cache"
    source = f"s3://data/{prefix}"
    if kind == "paths":
        urls = [f"{source}/{path.relative_to(photos)}" for path in paths]
        source = write_files(tmp_path, {"paths.txt": "\n".join(urls).encode()}) / "paths.txt"
    put(0)
    with Server(behind=s3.port) as proxy:
        _, whole = one_run(0)
        assert one_run(1) == (one_run(1, cached=False)[0], 0)
        put(1)
        batches, fetched = one_run(2)
        assert batches == one_run(2, cached=False)[0]
        assert 0 < fetched < 0.8 * whole


def test_a_server_that_gives_no_versions_is_cached_only_for_the_run(tmp_path):
    write_shards(tmp_path / "data", "tar", [10])
    with Server(tmp_path / "data", sends_etags=False) as server:
        for options, hits in [({}, 0), ({}, 0), ({"version": 1}, 0), ({"version": 1}, 1)]:
            data = fl.open(f"{server.url}/part-000.tar").cache(dir=tmp_path, **options)
            assert counts(data, batch_size=10, shuffle=False)[0] == hits


def test_what_was_vouched_for_is_checked_once_it_no_longer_is(web, tmp_path):
    def first(**options):
        data = fl.open(tmp_path / "a.csv").map(ops.ReadFile(field="path", allow=web.url))
        return bytes(*data.cache(dir=tmp_path / "cache", **options)[0].values())

    write_files(tmp_path, {"a.csv": f"path\n{web.url}/a.bin\n".encode(), "a.bin": b"old"})
    assert first(ttl="1h") == b"old"
    (tmp_path / "a.bin").write_bytes(b"newer")
    assert (first(ttl="1h"), first()) == (b"old", b"newer")


@pytest.mark.parametrize("join", [lambda data: data, lambda data: fl.zip([data])])
def test_an_earlier_cache_s_version_and_ttl_hold_for_a_later_one(photos, tmp_path, join):
    def chain(**inner):
        small = decoded(photos).cache(dir=tmp_path, **inner).map(ops.Resize(5))
        return join(small).cache(dir=tmp_path)

    assert [counts(chain(version=n))[1] for n in (1, 1, 2)] == [48, 0, 48]
    data = chain(version=2, ttl=0.2)
    time.sleep(0.25)
    assert counts(data) == (0, 48)


def test_an_entry_expires_with_the_one_that_it_was_made_from():
    stamped = numbers(1).map(fl.pure(lambda _: {"made": time.time()}, 1))
    inner = stamped.cache(ttl=0.4, allow_random=True)
    inner[0]
    time.sleep(0.25)
    outer = inner.map(fl.pure(dict, 1)).cache(allow_random=True)
    outer[0]
    time.sleep(0.2)
    assert time.time() - 0.4 <= outer[0]["made"]


def test_files_that_a_zipped_part_reads_are_cached_before_the_zip(tmp_path):
    write_files(tmp_path, {"a.csv": b"path\na.bin\n", "a.bin": b"old"})
    both = fl.zip([numbers(1), fl.open(tmp_path / "a.csv").map(ops.ReadFile(field="path"))])
    with pytest.raises(fl.ArgumentError, match="cache that part before the zip"):
        both.cache()
    assert "before the zip" in fl.Loader(both, 1, cache="auto").explain()
