"""The values in `key=value` folders are fields, as in pyarrow."""

import datetime
import pickle

import pyarrow as pa
import pyarrow.dataset as pads
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
import servers
from cache_support import counts
from feedline import ops
from layout_support import column, lines, parquet, rows
from shards import record, shard_bytes
from support import examples, write_files

TABLE = pa.table(
    {
        "n": range(24),
        "year": [2019 + n % 3 for n in range(24)],
        "kind": [["a b", "c/d=e", "é+%", None][n % 4] for n in range(24)],
    }
)


def write(folder, table=TABLE, keys=("year", "kind"), format="parquet"):
    pads.write_dataset(
        table, folder, format=format, partitioning=list(keys), partitioning_flavor="hive"
    )
    return folder


def reference(folder, format="parquet", **options):
    table = pads.dataset(folder, format=format, partitioning="hive").to_table(**options)
    return by_number(table.to_pylist())


def by_number(samples):
    return sorted(samples, key=lambda sample: sample["n"])


def test_hive(tmp_path):
    write(tmp_path, pa.table({"text": list("abcd"), "label": [0, 1, 0, 1]}), ["label"])
    data = fl.open(tmp_path)
    assert list(data.schema) == ["text", "label"]
    assert rows(data) == pads.dataset(tmp_path, partitioning="hive").to_table().to_pylist()
    assert data.schema["label"].dtype == "int32"


@pytest.mark.parametrize("format", ["parquet", "csv", "arrow"])
def test_nested_encoded_and_missing_values(tmp_path, publish, format):
    open_table = publish(write(tmp_path, format=format))
    expected = reference(tmp_path, format)
    assert by_number(rows(open_table())) == expected
    assert by_number(rows(open_table(f"**/*.{format}"))) == expected
    assert by_number(rows(open_table("year=*/*/*"))) == expected
    assert list(open_table("year=2020").schema) == ["n", "kind"]
    for columns in (["kind", "n"], ["year"], ["n"], ["year", "n", "kind"]):
        whole = [[(name, row[name]) for name in columns] for row in rows(open_table())]
        assert [list(row.items()) for row in rows(open_table(columns=columns))] == whole


@pytest.mark.parametrize("kind", ["tar", "tfrecord", "npz", "jsonl", "txt", "jsonl.gz", "parquet"])
def test_every_table_format_has_them_in_samples_and_batches(tmp_path, kind):
    files = {
        f"part={part}/0.{kind}": shard_bytes(kind, [record(n) for n in range(5)]) for part in (3, 8)
    }
    write_files(tmp_path, files)
    format = "npy" if kind == "npz" else None
    plain = rows(fl.open(tmp_path / "part=3", format))
    expected = [row | {"part": part} for part in (3, 8) for row in plain]
    assert rows(fl.open(tmp_path, format)) == expected
    for columns in (None, ["part"]):
        data = fl.open(tmp_path, format, columns).map(ops.Cast("int64", field="part"))
        (batch,) = fl.Loader(data, 10)
        assert batch["part"].tolist() == [3] * 5 + [8] * 5


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["-2", "1"], [-2, 1]),
        (["007", "1"], ["007", "1"]),
        (["1.10", "2"], ["1.10", "2"]),
        (["1", "9007199254740993"], ["1", "9007199254740993"]),
        (["2020-01-01", "true"], ["2020-01-01", "true"]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["__HIVE_DEFAULT_PARTITION__"], [None]),
    ],
)
def test_types_lose_nothing(tmp_path, texts, values):
    write_files(tmp_path, {f"k={text}/0.parquet": parquet(n=[0]) for text in texts})
    assert column(fl.open(tmp_path), "k") == values
    (batch,) = fl.Loader(fl.open(tmp_path), len(values))
    assert list(batch["k"]) == values


def test_a_column_that_the_files_also_hold_keeps_its_place_and_type(tmp_path):
    day = datetime.date(2020, 1, 2)
    files = {
        f"k={k}/day={day}/0.parquet": parquet(k=[k], day=[day], n=[n])
        for n, k in enumerate([1, 2**40])
    }
    write_files(tmp_path, files)
    expected = [{"k": k, "day": "2020-01-02", "n": n} for n, k in enumerate([1, 2**40])]
    assert rows(fl.open(tmp_path)) == expected
    assert fl.open(tmp_path, columns=["n", "k"]).schema["k"].dtype == "int64"
    assert column(fl.open(tmp_path, columns=["n"], where=f"k == {2**40}"), "n") == [1]


def test_the_folder_overrules_the_file_and_keys_may_be_missing_or_swapped(tmp_path):
    files = {
        "a=1/b=x/0.parquet": parquet(n=[0], b=["stale"]),
        "b=y/a=2/0.parquet": parquet(n=[1], b=["y"]),
        "b=z/more/0.parquet": parquet(n=[2], b=["z"]),
    }
    assert rows(fl.open(write_files(tmp_path, files))) == reference(tmp_path)


def test_contradictory_keys_are_refused(tmp_path):
    write_files(tmp_path, {"a/k=1/k=2/0.parquet": parquet(n=[0])})
    with pytest.raises(fl.SourceError, match='two partitions of "k"'):
        fl.open(tmp_path / "a")
    write_files(tmp_path, {"b/image=raw/0.parquet": parquet(image=[b"1"])})
    with pytest.raises(fl.SourceError, match="both a partition key and a column"):
        fl.open(tmp_path / "b")


@pytest.fixture(scope="module")
def table_folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hive"))


@examples(25)
@given(
    st.sampled_from(["==", "!=", "<", ">="]),
    st.integers(2018, 2022),
    st.sampled_from(["a b", "c/d=e", "other"]),
    st.integers(0, 24),
)
def test_where_agrees_with_pyarrow(table_folder, sign, year, kind, minimum):
    method = {"==": "__eq__", "!=": "__ne__", "<": "__lt__", ">=": "__ge__"}[sign]
    theirs = getattr(pads.field("year"), method)(year) & (pads.field("kind") != kind)
    ours = f"year {sign} {year} and kind != {kind!r}"
    if minimum:
        theirs &= pads.field("n") >= minimum
        ours += f" and n >= {minimum}"
    data = fl.open(table_folder, where=ours)
    assert by_number(rows(data)) == reference(table_folder, filter=theirs)
    assert rows(pickle.loads(pickle.dumps(data))) == rows(data)


def test_where_never_touches_other_partitions(tmp_path, web):
    files = {f"bucket/t/year={year}/0.parquet": parquet(n=[1, 2]) for year in (2020, 2021)}
    write_files(tmp_path, files | {"bucket/t/year=2019/0.parquet": b"not Parquet"})
    requests = []
    web.mischief = lambda request: requests.append(request.path)
    for place in (tmp_path / "bucket/t", "gs://bucket/t"):
        options = {"storage_options": servers.google_options(web), "columns": ["n"]}
        assert rows(fl.open(place, where="year > 2020 and n == 2", **options)) == [{"n": 2}]
    reads = [path for path in requests if "?" not in path and "parquet" in path]
    assert reads
    assert all("2021" in path for path in reads)
    with pytest.raises(fl.ArgumentError, match='"year" is int32'):
        fl.open(tmp_path / "bucket/t/year=202*/*", where="year == '2020'")


def test_packing_caching_and_watching(tmp_path):
    folder = write(tmp_path / "table")
    fl.pack(fl.open(folder), tmp_path / "packed", by="directory:year")
    assert by_number(rows(fl.open(tmp_path / "packed"))) == reference(folder)

    def cached(**options):
        data = fl.open(folder, **options).map(ops.Cast("float32", field="year"))
        return data.cache(dir=tmp_path / "cache", memory=0)

    assert counts(cached()) == (0, 24)
    assert column(cached(where="year == 2021"), "year") == [2021.0] * 8

    write_files(tmp_path, {"live/day=5/0.jsonl": lines({"n": 0})})
    loader = fl.Loader(fl.open(tmp_path / "live", watch=True), 8)
    assert [batch["day"].tolist() for batch in loader] == [[5]]
    write_files(tmp_path, {"live/day=10/0.jsonl": lines({"n": 1})})
    assert [batch["day"].tolist() for batch in loader] == [[5, 10]]
