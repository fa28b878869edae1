"""Which shard a sample goes to, what is read of them, and resharding."""

import collections

import numpy as np
import pytest

import feedline as fl
from pack_support import FORMATS, all_files, by_key, ids, manifest, shard_of_each, table
from shards import write_shards
from support import keys


def sizes(folder):
    return [sum(file["bytes"] for file in own["files"]) for own in manifest(folder)["shards"]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("order", ["mixed", "sorted"])
def test_zipf_sizes_give_even_shards(tmp_path, format, order):
    rng = np.random.default_rng(0)
    lengths = 2_000_000 // np.arange(1, 4001)
    lengths = rng.permutation(lengths) if order == "mixed" else lengths
    fl.pack(fl.from_arrays({"blob": [rng.bytes(n) for n in lengths]}), tmp_path, format, shards=8)
    print(f"the largest shard is {max(sizes(tmp_path)) / min(sizes(tmp_path)):.4f} of the smallest")
    assert max(sizes(tmp_path)) <= 1.05 * min(sizes(tmp_path))
    assert len(sizes(tmp_path)) == 8


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_one_more_hash_shard_moves_a_seventeenth(tmp_path, format):
    source = table(10_000, size=4)
    fl.pack(source, tmp_path / "grown", format, shards=16, by="hash")
    before = shard_of_each(tmp_path / "grown")
    files = all_files(tmp_path)
    planned = fl.reshard(tmp_path / "grown", 17, dry_run=True)
    assert all_files(tmp_path) == files
    assert fl.reshard(tmp_path / "grown", 17) == planned | {"revision": 2, "committed": True}
    after = shard_of_each(tmp_path / "grown")
    moved = [key for key in before if before[key]["partition"] != after[key]["partition"]]
    print(f"{len(moved) / 100:.2f}% of the records moved")
    assert 500 < len(moved) == planned["moved_samples"] <= 700
    assert {after[key]["partition"] for key in moved} == {16}
    assert planned["after"]["ratio"] < 1.15
    fl.pack(source, tmp_path / "fresh", format, shards=17, by="hash")
    assert all(
        after[key]["partition"] == own["partition"]
        for key, own in shard_of_each(tmp_path / "fresh").items()
    )


def test_hash_partitions_are_pinned_and_keep_a_value_together(tmp_path):
    fl.pack(table(300), tmp_path / "field", shards=5, by="hash:year")
    data = fl.open(tmp_path / "field")
    places = shard_of_each(tmp_path / "field")
    pairs = {(int(data[at]["year"]), places[key]["partition"]) for at, key in enumerate(keys(data))}
    assert len(pairs) == len(dict(pairs))
    assert [own for _, own in sorted(pairs)[:8]] == [3, 2, 0, 2, 0, 2, 2, 0]
    fl.pack(table(8), tmp_path / "key", shards=100, by="hash")
    assert [own["partition"] for _, own in sorted(shard_of_each(tmp_path / "key").items())] == [
        55,
        36,
        49,
        68,
        46,
        88,
        83,
        56,
    ]


def test_ranges_are_even_and_apart(tmp_path):
    scores = np.random.default_rng(0).lognormal(size=20_000)
    scores[::1000] = np.nan
    fl.pack(fl.from_arrays({"score": scores}), tmp_path, "arrow", shards=10, by="range:score")
    shards = manifest(tmp_path)["shards"]
    bounds = [bound for own in shards for bound in own["range"]]
    assert (bounds[0], bounds[1:]) == (None, sorted(bounds[1:]))
    assert [abs(own["samples"] - 2000) < 150 for own in shards] == [True] * 10


def test_a_directory_splits_only_the_hot_values(tmp_path):
    source = table(4000, size=4)
    fl.pack(source, tmp_path, "parquet", shards=10, by="directory:kind")
    found = manifest(tmp_path)
    counts = collections.Counter(own["kind"] for own in source)
    directory = dict(found["directory"])
    assert directory.keys() == counts.keys()
    assert len(directory["k1"]) >= 4
    assert all(len(directory[kind]) == 1 for kind, count in counts.items() if count < 400)
    places = shard_of_each(tmp_path)
    for key, sample in zip(keys(source), source, strict=True):
        assert found["shards"].index(places[key]) in directory[sample["kind"]]
    assert len(found["shards"]) == 10
    assert max(own["samples"] for own in found["shards"]) < 1.5 * 400


CONDITIONS = [
    "year >= 2000 and year < 2010",
    "year == 1999",
    "year in (1950, 2029, 7) and kind != 'k1'",
    "kind == 'k2' and id <= 100.5",
    "kind > 'k3'",
    "year > 3000",
]


@pytest.mark.parametrize(
    "by",
    ["size", "hash", "hash:year", "range:year", "range:kind", "directory:year", "directory:kind"],
)
def test_where_keeps_just_the_rows_that_hold(tmp_path, by):
    source = table(600, size=1)
    fl.pack(source[:400], tmp_path, "parquet", shards=5, by=by)
    fl.pack(source[400:], tmp_path, append=True)
    for condition in CONDITIONS:
        wanted = [int(own["id"]) for own in source if eval(condition, dict(own))]
        data = fl.open(tmp_path, where=condition, columns=["id"])
        assert sorted(int(own["id"]) for own in data) == wanted
        assert [n for n in range(0, 600, 7) if data.get(n, None)] == [
            n for n in wanted if n % 7 == 0
        ]


def test_where_on_data_that_is_not_packed(tmp_path, photos):
    data = fl.open(write_shards(tmp_path, "csv", [20, 20]), columns=["text"], where="n >= 35")
    assert (len(data), list(data.schema)) == (5, ["text"])
    assert {key[:3] for key in keys(fl.open(photos, where="label in [0, 2]"))} == {"cat", "owl"}
    for condition, message in [
        ("n >= 35 or n < 2", "is not understood"),
        ("m > 1", 'where: there is no column "m"'),
        ("n == '3'", '"n" is int64, and cannot be compared with "3"'),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.open(tmp_path, where=condition)


def fetched(web, **options):
    web.sent.clear()
    for _ in fl.Loader(fl.open(f"{web.url}/data", **options), 32, prefetch_next_epoch=False):
        pass
    return web.bytes_sent(), {path for path, _ in web.sent if "_feedline" not in path}


@pytest.mark.parametrize("format", FORMATS)
def test_ranges_and_columns_skip_the_other_bytes(tmp_path, web, format):
    options = {"by": "range:year", "column_groups": {"heavy": ["blob"]}, "shards": 8}
    total = fl.pack(table(800, size=40_000), tmp_path / "data", format, **options)["bytes"]
    assert len(fl.open(f"{web.url}/data")) == 800
    assert [path for path, _ in web.sent if "revisions" not in path] == []
    everything, paths = fetched(web)
    assert (len(paths), everything > 0.99 * total) == (16, True)
    some, paths = fetched(web, where="year >= 1985 and year < 1995")
    labels, label_paths = fetched(web, columns=["id", "year"])
    print(f"{format}: an eighth of the years reads {some / total:.1%}, labels {labels / total:.1%}")
    assert (len(paths), some < 0.27 * total) == (4, True)
    assert all("/rest/" in path for path in label_paths)
    assert labels < 0.08 * total
    web.sent.clear()
    assert fl.open(f"{web.url}/data").get("77")["id"] == 77
    assert web.bytes_sent() < (0.14 * total if format in ("parquet", "arrow") else 100_000)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_table_needs_no_groups_to_skip_columns(tmp_path, web, format):
    total = fl.pack(table(400, size=40_000), tmp_path / "data", format)["bytes"]
    assert fetched(web, columns=["id"])[0] < 0.01 * total


@pytest.mark.heavy
@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize("by", ["size", "hash", "range:id", "directory:year"])
def test_resharding_to_any_count_loses_nothing(tmp_path, format, by):
    source = table(1200, size=20)
    fl.pack(source, tmp_path, format, shards=4, by=by, column_groups=[["blob"]], parity=1)
    for count in (5, 17, 16, 3, 1, 6):
        report = fl.reshard(tmp_path, count)
        shards = manifest(tmp_path)["shards"]
        assert len(shards) == report["after"]["count"] == count
        assert max(own["data_bytes"] for own in shards) == report["after"]["largest"]
        assert report["after"]["ratio"] < 1.45
        assert not fl.reshard(tmp_path, count, max_skew=3)["committed"]
        if by == "range:id":
            bounds = [bound for own in shards for bound in own["range"]]
            assert bounds == sorted(bounds)
    fl.gc(tmp_path)
    assert by_key(fl.open(tmp_path)) == by_key(source)
    assert fl.verify(tmp_path)["ok"]


@pytest.mark.parametrize("by", ["size", "range:id"])
def test_resharding_splits_the_large_merges_the_small_and_keeps_the_rest(tmp_path, by):
    start = 0
    for count, shards in [(400, 4), (300, 1), (50, 1), (50, 1)]:
        fl.pack(
            table(count, start), tmp_path, by=by, shards=shards, key="id", append=True, max_skew=100
        )
        start += count
    old = manifest(tmp_path)["shards"]
    report = fl.reshard(tmp_path, 8)
    assert manifest(tmp_path)["shards"][:4] == old[:4]
    assert [own["samples"] for own in manifest(tmp_path)["shards"]] == pytest.approx(
        [100] * 8, abs=2
    )
    assert (report["kept_shards"], report["written_bytes"]) == (4, report["bytes"] // 2)
    assert report["moved_samples"] == pytest.approx(250, abs=3)
    assert (report["before"]["ratio"], report["after"]["ratio"]) == pytest.approx(
        (2.625, 1), abs=0.03
    )
    assert keys(fl.open(tmp_path)) == [str(n) for n in range(800)]


def test_resharding_parts_ranges_that_appends_have_overlapped(tmp_path):
    for start in (0, 500):
        fl.pack(
            table(500, start), tmp_path, "arrow", by="range:year", shards=4, key="id", append=True
        )
    fl.reshard(tmp_path)
    bounds = [bound for own in manifest(tmp_path)["shards"] for bound in own["range"]]
    assert (len(bounds), bounds) == (16, sorted(bounds))
    assert ids(fl.open(tmp_path)) == list(range(1000))


@pytest.mark.parametrize("by", ["size", "hash:text", "range:x", "directory:half"])
def test_where_takes_constants_as_python_writes_them(tmp_path, by):
    texts = ["a\nb", "anb", "it's \\ \x00", "long" * 200, "long" * 201]
    x = np.arange(1, 6) / 10
    data = fl.from_arrays({"text": texts, "x": x.astype("f4"), "half": x.astype("f2")})
    fl.pack(data, tmp_path, by=by, shards=2)
    for at, own in enumerate(data):
        exact = float(own["x"])
        for where in [
            f"text == {texts[at]!r}",
            f"x == {x[at]}",
            f"x <= {exact} and x >= {exact}",
            f"half in [{x[at]}]",
        ]:
            assert keys(fl.open(tmp_path, where=where)) == [str(at)], where


def test_long_values_are_not_kept(tmp_path):
    data = table(50, size=5000)
    fl.pack(data, tmp_path / "hash", by="hash:blob", shards=2)
    assert all(own["index"]["bytes"] < 2000 for own in manifest(tmp_path / "hash")["shards"])
    with pytest.raises(fl.ArgumentError, match="of up to 1024 bytes"):
        fl.pack(data, tmp_path / "range", by="directory:blob")
