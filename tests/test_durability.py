"""Damage to packed data is found, read around through mirrors, and repaired."""

import hashlib
import itertools
import random
import shutil

import numpy as np
import pytest

import feedline as fl
import servers
from pack_support import FORMATS, all_files, by_key, ids, manifest, spoil, table
from shards import epoch_numbers, write_shards
from support import frozen


def paths_of(shard):
    return [file["path"] for file in [*shard["files"], shard["index"]]]


@pytest.mark.parametrize("parity", [1, 2, 3])
def test_any_k_lost_shards_are_rebuilt_to_the_byte(tmp_path, parity):
    fl.pack(table(40), tmp_path, shards=5, by="hash", parity=parity, column_groups=[["blob"]])
    found = manifest(tmp_path)
    whole = all_files(tmp_path)
    [group] = found["parity_groups"]
    units = [paths_of(own) for own in found["shards"]] + [[own["path"]] for own in group["files"]]
    assert len(units) == 5 + parity
    for lost in itertools.combinations(units, parity):
        for path in itertools.chain(*lost):
            (tmp_path / path).unlink()
        report = fl.verify(tmp_path, repair=True)
        assert report["ok"]
        assert {own["path"] for own in report["damaged"]} == set(itertools.chain(*lost))
        assert all_files(tmp_path) == whole
    for unit in units[: parity + 1]:
        spoil(tmp_path / unit[0])
    spoilt = all_files(tmp_path)
    report = fl.verify(tmp_path, repair=True)
    assert (report["ok"], [own["repaired_from"] for own in report["damaged"]]) == (
        False,
        [None] * (parity + 1),
    )
    assert all_files(tmp_path) == spoilt


def test_each_group_of_large_uneven_shards_has_its_own_parity(tmp_path):
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(n) for n in [3_000_001, 2 << 20, *rng.integers(1, 99_999, 18)]]
    fl.pack(fl.from_arrays({"blob": blobs}), tmp_path, "tfrecord", shards=20, parity=2)
    found = manifest(tmp_path)
    whole = all_files(tmp_path)
    assert [len(own["shards"]) for own in found["parity_groups"]] == [10, 10]
    a, b, c, d = (tmp_path / found["shards"][at]["files"][0]["path"] for at in (0, 1, 12, 19))
    spoil(a, -1)
    b.write_bytes(b.read_bytes()[:-1])
    c.unlink()
    d.write_bytes(b"")
    spoil(tmp_path / found["key_directory"]["path"])
    report = fl.verify(tmp_path)
    problems = [" ".join(own["problem"].split()[:3]) for own in report["damaged"]]
    assert (report["ok"], problems[0], problems[2:]) == (
        False,
        "it has a",
        ["it is missing", "it has 0", "it has a"],
    )
    assert fl.verify(tmp_path, repair=True)["ok"]
    assert all_files(tmp_path) == whole


def test_the_stored_bytes_are_pinned(tmp_path):
    """Parity that was written once must still fit the code, and indexes their reader."""
    fl.pack(fl.from_arrays({"text": ["a", "bb", "ccc"]}), tmp_path, shards=3, parity=2)
    found = manifest(tmp_path)
    files = [found["shards"][0]["files"][0], found["key_directory"]]
    digests = [hashlib.md5((tmp_path / own["path"]).read_bytes()).hexdigest()[:8] for own in files]
    parity = [
        (tmp_path / own["path"]).read_bytes()[:2048] for own in found["parity_groups"][0]["files"]
    ]
    assert [*digests, hashlib.md5(b"".join(parity)).hexdigest()[:8]] == [
        "9c3d10f8",
        "c2d8399b",
        "9fe289e7",
    ]


def test_damage_is_not_baked_into_new_shards_or_parity(tmp_path):
    [first, _] = fl.pack(table(50), tmp_path, shards=2, key="id")["files"]
    spoil(tmp_path / first)
    with pytest.raises(fl.SampleError, match="wrong checksum"):
        fl.reshard(tmp_path, 1)
    with pytest.raises(fl.SourceError, match="wrong checksum"):
        fl.pack(table(25, start=50), tmp_path, append=True, key="id", parity=1)
    assert fl.open(tmp_path).revision == 1


@pytest.mark.parametrize(
    ("format", "compression"), [*((own, None) for own in FORMATS), ("tar", "gzip")]
)
def test_no_flipped_bit_goes_unseen_and_a_mirror_serves_instead(tmp_path, format, compression):
    source = table(60, size=3000)
    main = tmp_path / "main"
    rng = random.Random(0)
    fl.pack(source, main, format, shards=2, compression=compression)
    mirror = shutil.copytree(main, tmp_path / "mirror")
    whole = all_files(main)
    expected = by_key(source)
    failures = 0
    for name in [*whole] * 4:
        spoil(main / name, rng.randrange(len(whole[name])))
        try:
            assert by_key(fl.open(main)) == expected
            assert fl.open(main).get("7")["id"] == 7
        except fl.Error:
            failures += 1
        assert by_key(fl.open(main, mirrors=[mirror])) == expected
        assert fl.open(main, mirrors=[mirror]).get("7")["id"] == 7
        report = fl.verify(main, repair=True, mirrors=[tmp_path / "none", mirror])
        assert [(own["path"], own["repaired_from"]) for own in report["damaged"]] == [
            (name, str(mirror))
        ]
        assert all_files(main) == whole
    assert failures >= 12


def test_failovers_are_told_and_counted(tmp_path, caplog):
    main = tmp_path / "main"
    files = fl.pack(table(90), main, shards=3)["files"]
    expected = [frozen(own) for own in fl.Loader(fl.open(main), 16, shuffle=True)]
    mirror = shutil.copytree(main, tmp_path / "mirror")
    (main / files[0]).unlink()
    spoil(main / files[1])
    spoil(mirror / files[2])
    loader = fl.Loader(fl.open(main, mirrors=[mirror]), 16, shuffle=True)
    assert [frozen(own) for own in loader] == expected
    assert loader.stats()["io"]["failovers"] >= 2
    assert caplog.text.count(f"{mirror} is read in place of {main}") == 1
    (mirror / files[0]).unlink()
    with pytest.raises(
        fl.SampleError, match=f"no copy could be read: at {main}.*missing; at {mirror}"
    ):
        ids(fl.open(main, mirrors=[mirror]))


def test_a_lost_copy_is_read_from_its_mirror_and_made_again(tmp_path, web, caplog):
    for start in (0, 20, 40):
        fl.pack(table(20, start), tmp_path / "mirror", append=True, key="id", parity=1)
    lost = tmp_path / "lost"
    mirrors = [f"{web.url}/mirror"]
    assert ids(fl.open(lost, mirrors=mirrors)) == list(range(60))
    assert "the manifest is that of revision 3" in caplog.text
    assert fl.verify(lost, repair=True, mirrors=mirrors)["ok"]
    assert ids(fl.open(lost)) == ids(fl.open(f"{web.url}/lost")) == list(range(60))


def randomizing(sample):
    return sample | {"random_value": fl.rng().random()}


def retrying(batches):
    """Batches that were prefetched during an outage may each fail once."""
    for _ in range(100):
        try:
            yield from batches
            return
        except fl.SampleError:
            continue


def test_a_lost_index_never_changes_a_random_value_or_a_split(tmp_path):
    fl.pack(table(20), tmp_path, "parquet")
    spoil(tmp_path / manifest(tmp_path)["shards"][0]["index"]["path"], 30)
    with pytest.raises(fl.SampleError, match="is damaged"):
        fl.open(tmp_path).map(randomizing)[0]
    with pytest.raises(fl.SourceError, match="is damaged"):
        fl.open(tmp_path).split({"a": 0.5, "b": 0.5})


@pytest.mark.parametrize("cache", [None, fl.AutoCache(disk=0)], ids=["no cache", "cache"])
def test_an_outage_before_an_index_has_come_blocks_nothing_and_loses_nothing(tmp_path, web, cache):
    fl.pack(table(40), tmp_path / "data", shards=4)
    options = {"batch_size": 4, "shuffle": "full", "cache": cache}
    expected = list(map(frozen, fl.Loader(fl.open(tmp_path / "data").map(randomizing), **options)))
    data = fl.open(f"{web.url}/data", storage_options={"retry_seconds": 0.5})
    answered = []

    def fail(request):
        # It would wait for ever if the request were made under the engine's lock.
        answered.append(loader.stats()["batches"])
        return 503

    with fl.Loader(data.map(randomizing), **options) as loader:
        web.mischief = fail
        with pytest.raises(fl.Error, match="503"):
            next(batches := iter(loader))
        web.mischief = lambda request: None
        assert list(map(frozen, retrying(batches))) == expected
    assert set(answered) == {0}


@pytest.mark.parametrize("kind", ["packed", "tar", "parquet"])
def test_a_store_that_goes_down_fails_over_to_its_mirror(tmp_path, s3, kind):
    folder = write_shards(tmp_path / "data", "tar" if kind == "tar" else "parquet", [40] * 4)
    if kind == "packed":
        folder = tmp_path / "packed"
        fl.pack(tmp_path / "data", folder, shards=4)
    mirror = (s3.upload(folder, f"mirror-{kind}"), s3.options())
    with servers.Server(tmp_path) as server:
        options = servers.google_options(server) | {"retry_seconds": 0.3}
        data = fl.open(f"gs://{folder.name}", storage_options=options, mirrors=[mirror])
        server.mischief = lambda request: 503
        assert sorted(epoch_numbers(data, shuffle=True)) == list(range(160))
        late = fl.open(f"gs://{folder.name}", storage_options=options, mirrors=[mirror])
        assert sorted(epoch_numbers(late)) == list(range(160))


def test_image_folders_and_patterns_have_mirrors_too(tmp_path, photos):
    main = shutil.copytree(photos, tmp_path / "main")
    data = fl.open(main, mirrors=[photos])
    shutil.rmtree(main / "dog")
    assert by_key(data) == by_key(fl.open(photos))
    for name in "ab":
        write_shards(tmp_path / name, "jsonl", [5, 5])
    (tmp_path / "a/part-001.jsonl").unlink()
    a, b = (f"{tmp_path}/{name}/part-{{000..001}}.jsonl" for name in "ab")
    assert epoch_numbers(fl.open(a, mirrors=[b])) == list(range(10))
    for options, message in [
        ({"mirrors": b}, "must be a list"),
        ({"mirrors": [b], "watch": True}, "neither"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.open(a, **options)
