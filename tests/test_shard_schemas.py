"""Shards whose columns differ, and integers that no float holds."""

import csv
import io
import json
import random
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from shards import _part, example, framed, npy_bytes, samples, tar_bytes
from support import write_files

BIG = 2**53 + 1
TABLES = {"parquet": pq.write_table, "arrow": pyarrow.feather.write_feather}
each_table = pytest.mark.parametrize("kind", TABLES)


def tables(folder, kind, *shards):
    folder.mkdir(exist_ok=True)
    for n, columns in enumerate(shards):
        TABLES[kind](pa.table(columns), folder / f"{n}.{kind}")
    return fl.open(folder)


def column(data, name="x"):
    return [sample[name] for sample in samples(data)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def test_jsonl_shards(tmp_path):
    files = {"a.jsonl": lines([{"t": "x"}] * 2), "b.jsonl": lines([{"t": "y", "note": "n"}] * 2)}
    data = fl.open(write_files(tmp_path, files))
    assert samples(data) == [{"t": "x", "note": None}] * 2 + [{"t": "y", "note": "n"}] * 2
    [batch] = fl.Loader(data, 4)
    assert list(batch["note"]) == [None, None, "n", "n"]


def test_a_key_that_first_appears_late_is_kept(tmp_path):
    files = {f"{n:03}.jsonl": lines([{"n": n}]) for n in range(499)}
    files["499.jsonl"] = lines([{"n": 0}] * 5000 + [{"n": 0, "late": 7}])
    data = fl.open(write_files(tmp_path, files))
    assert [data[n]["late"] for n in (0, 499, len(data) - 1)] == [None, None, 7]


def shard(kind, rows):
    file = io.BytesIO()
    if kind in TABLES:
        TABLES[kind](pa.Table.from_pylist(rows), file)
    elif kind == "csv":
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    elif kind == "tfrecord":
        return b"".join(framed(example(row)) for row in rows)
    elif kind == "tar":
        return tar_bytes(
            [(f"{row['id']}.{name}", b"%d" % value) for row in rows for name, value in row.items()]
        )
    return file.getvalue() or lines(rows)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "csv", "tfrecord", "tar"])
def test_columns_may_be_missing_or_in_any_order(tmp_path, kind):
    rng = random.Random(0)
    names = ["cls", "cls2", "index"]
    files = {}
    expected = []
    for n in range(8):
        own = ["id", *rng.sample(names, rng.randint(1, 3))]
        rng.shuffle(own)
        rows = [{name: rng.randrange(2**62) for name in own} for _ in range(3)]
        files[f"{n}.{kind}"] = shard(kind, rows)
        expected += [dict.fromkeys(names) | row for row in rows]
    data = fl.open(write_files(tmp_path / "in", files))
    assert samples(data) == expected
    for name in names:
        found = [value for batch in fl.Loader(data, 5) for value in batch[name]]
        assert found == [row[name] for row in expected]
        assert column(fl.open(tmp_path / "in", columns=[name]), name) == found
    fl.pack(data, tmp_path / "out")
    by_id = {row["id"]: row for row in samples(fl.open(tmp_path / "out"))}
    assert by_id == {row["id"]: row for row in expected}


def test_a_shard_with_no_column_in_common_is_refused(tmp_path):
    write_files(tmp_path, {"a.csv": b"name,kind\nx,y\n", "b.csv": b"p,q\nr,s\n"})
    with pytest.raises(fl.SourceError, match=r"a\.csv.*b\.csv.*no column in common"):
        fl.open(tmp_path)


@each_table
@pytest.mark.parametrize("nulls", [pa.null(), pa.float64(), pa.string(), pa.int32()])
@pytest.mark.parametrize("value", ["a", BIG, [1.5], {"a": 1}])
def test_a_column_of_nulls_takes_the_other_shards_type(tmp_path, kind, nulls, value):
    empty = {"x": pa.array([None], nulls)}
    data = tables(tmp_path, kind, empty, {"x": [value]}, empty)
    assert column(data) == [None, value, None]
    assert list(next(iter(fl.Loader(data, 3)))["x"])[::2] == [None, None]


@each_table
@pytest.mark.parametrize(
    ("types", "values", "dtype"),
    [
        (("int64", "float64"), (3, 0.5), "float64"),
        (("int8", "float32"), (-3, 0.5), "float64"),
        (("int32", "int64"), (-3, BIG), "int64"),
        (("uint8", "int16"), (255, -1), "int64"),
        (("uint64", "uint32"), (2**64 - 1, 2**32 - 1), "uint64"),
        (("float16", "float32"), (0.25, 0.5), "float32"),
    ],
)
def test_numbers_take_a_type_that_holds_them_all(tmp_path, kind, types, values, dtype):
    shards = []
    for own, value in zip(types, values, strict=True):
        flat = pa.array(np.full(2, value, own))
        ragged = pa.ListArray.from_arrays([0, 2], flat)
        shards.append({"x": flat[:1], "l": ragged, "f": pa.FixedSizeListArray.from_arrays(flat, 2)})
    data = tables(tmp_path, kind, *shards)
    assert samples(data) == [{"x": own, "l": [own] * 2, "f": [own] * 2} for own in values]
    [batch] = fl.Loader(data, 2)
    assert (batch["x"].dtype, batch["x"].tolist()) == (dtype, list(values))
    assert batch["f"].tolist() == [[own] * 2 for own in values]


@each_table
@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: [own]])
def test_an_integer_that_would_be_rounded_is_its_samples_error(tmp_path, kind, wrap):
    data = tables(tmp_path, kind, {"x": [wrap(1), wrap(BIG), wrap(2**60)]}, {"x": [wrap(0.5)]})
    assert column(data[2:]) == [wrap(2**60), wrap(0.5)]
    for read in (lambda: data[1], lambda: list(fl.Loader(data, 4))):
        with pytest.raises(fl.SampleError, match=f"the integer {BIG} does not fit float64"):
            read()
    [batch] = fl.Loader(data, 4, on_error="replace")
    assert batch.valid.tolist() == [True, False, True, True]


@each_table
def test_structs_may_differ_in_their_keys_and_numbers(tmp_path, kind):
    values = [{"a": BIG}, {"b": "x", "a": 0.5}]
    assert column(tables(tmp_path, kind, *({"x": [value]} for value in values))) == values


@each_table
def test_whole_decimals_are_exact_or_refused(tmp_path, kind):
    ids = pa.array([Decimal(BIG), None, Decimal(-BIG), Decimal(10**30 + 1)], pa.decimal128(38, 0))
    data = tables(tmp_path / "ids", kind, {"x": ids})
    assert column(data[:3]) == [BIG, None, -BIG]
    with pytest.raises(fl.SampleError, match=f"{10**30 + 1} does not fit int64"):
        data[3]
    money = pa.array([Decimal("0.1"), Decimal(2**60), Decimal(BIG)], pa.decimal128(38, 9))
    data = tables(tmp_path / "money", kind, {"x": money})
    assert column(data[:2]) == [0.1, 2**60]
    with pytest.raises(fl.SampleError, match=f"{BIG} does not fit float64"):
        data[2]


@pytest.mark.parametrize("format", ["tar", "parquet", "arrow", "tfrecord"])
def test_large_integers_stay_exact_in_batches_and_packs(tmp_path, format):
    maximum = 2**64 - 1
    table = pa.table(
        {
            "n": [0, 1],
            "nullable": [BIG, None],
            "unsigned": pa.array([maximum, BIG], pa.uint64()),
            "list": [[BIG, None], [BIG]],
            "struct": pa.array([{"a": maximum}, {"a": None}], pa.struct({"a": pa.uint64()})),
        }
    )
    data = tables(tmp_path / "in", "parquet", table)
    fl.pack(data, tmp_path / "out", format)
    for own in (data, fl.open(tmp_path / "out")):
        assert sorted(samples(own), key=lambda row: row["n"]) == table.to_pylist()
        [batch] = fl.Loader(own, 2)
        assert set(batch["nullable"]) == {BIG, None}
        assert set(batch["unsigned"].tolist()) == {maximum, BIG}


def test_a_tfrecord_feature_may_be_integers_and_floats(tmp_path):
    floats = _part(2, _part(1, struct.pack("<f", 0.5)))
    record = _part(1, _part(1, _part(1, b"x") + _part(2, floats)))
    files = {"a.tfrecord": shard("tfrecord", [{"x": BIG}, {"x": 2**24 + 1}])}
    data = fl.open(write_files(tmp_path, files | {"b.tfrecord": framed(record)}))
    assert next(iter(fl.Loader(data[1:], 2)))["x"].tolist() == [2**24 + 1, 0.5]
    with pytest.raises(fl.SampleError, match=f"{BIG} does not fit float64"):
        data[0]


def test_arrays_in_tars_keep_their_own_types(tmp_path):
    values = [[BIG], [0.5]]
    files = {f"{n}.tar": tar_bytes([(f"{n}.npy", npy_bytes(own))]) for n, own in enumerate(values)}
    assert column(fl.open(write_files(tmp_path, files)), "npy") == values


@pytest.mark.parametrize(("other", "problem"), [({}, "missing"), ({"x": [0.5]}, "float64")])
def test_archives_of_rows_must_agree(tmp_path, other, problem):
    np.savez(tmp_path / "a.npz", n=[1], x=[1])
    np.savez(tmp_path / "b.npz", n=[2], **other)
    with pytest.raises(fl.SourceError, match=rf'"x" is int64 .*a\.npz, but {problem} .*b\.npz'):
        fl.open(f"{tmp_path}/*.npz")
