"""An integer is never rounded silently."""

import json

import pytest

import feedline as fl
from shards import plain, samples
from support import write_files

LARGE = 2**53 + 1


def write_json(folder, name, values):
    rows = [{"x": value} for value in values]
    text = json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows))
    return write_files(folder, {name: text.encode()})


def column(data):
    return [row["x"] for row in samples(data)]


@pytest.mark.parametrize("kind", ["json", "jsonl"])
@pytest.mark.parametrize(
    "values",
    [
        [LARGE, 0.5],
        [0.5, None, -LARGE],
        [LARGE, None],
        [2**64 - 1, 0.5, -1],
        [[LARGE, 0.5], [1, 2]],
        [[LARGE], [0.5]],
        [[[LARGE, 0.5]], {"a": [2**63, 1e30]}],
    ],
    ids=str,
)
def test_json_within_a_file_and_across_files(tmp_path, kind, values):
    one = write_json(tmp_path / "one", f"a.{kind}", values)
    for number, value in enumerate(values):
        many = write_json(tmp_path / "many", f"{number}.{kind}", [value])
    for data in (fl.open(one), fl.open(many)):
        assert column(data) == values
        for size in (1, len(values)):
            assert [x for batch in fl.Loader(data, size) for x in plain(batch["x"])] == values
    fl.pack(fl.open(one), tmp_path / "packed", "parquet")
    assert column(fl.open(tmp_path / "packed")) == values


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([LARGE, "", "NA"], [LARGE, None, None]),
        ([2**53, 0.5], [2**53, 0.5]),
        ([2**63, 0.5], [str(2**63), "0.5"]),
        ([f"{2**64 + 1:,}", 1], [f"{2**64 + 1:,}", "1"]),
    ],
    ids=str,
)
def test_csv_keeps_the_digits(tmp_path, cells, expected):
    text = "n\tx\n" + "".join(f"1\t{cell}\n" for cell in cells)
    data = fl.open(write_files(tmp_path, {"a.tsv": text.encode()}))
    assert column(data) == expected
    assert plain(next(iter(fl.Loader(data, len(cells))))["x"]) == expected


@pytest.mark.parametrize("key", ["n", None])
@pytest.mark.parametrize(
    ("literals", "expected"),
    [
        ([f"{LARGE}::numeric", "NULL", "1"], [LARGE, None, 1]),
        ([f"{LARGE}::numeric", "0.5"], [str(LARGE), "0.5"]),
        ([f"{2**64 + 1}::numeric"], [str(2**64 + 1)]),
        ([f"{2**53}::numeric", "0.5"], [2.0**53, 0.5]),
        ([f"ARRAY[{LARGE}, 1]::numeric[]", "NULL"], [[LARGE, 1], None]),
        ([f"'[{LARGE}, 0.5, {2**64}]'::jsonb"], [[LARGE, 0.5, str(2**64)]]),
    ],
    ids=["int64", "with a fraction", "65 bits", "float64", "array", "jsonb"],
)
def test_sql(postgres, key, literals, expected):
    rows = ", ".join(f"({n}, {literal})" for n, literal in enumerate(literals))
    data = fl.from_sql(postgres.url, f"SELECT * FROM (VALUES {rows}) t(n, x)", key)
    assert repr(column(data)) == repr(expected)
