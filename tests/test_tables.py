"""CSV, JSON Lines, text and rows of arrays, as people really save them."""

import csv
import gzip
import io
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from servers import Server
from shards import epoch_numbers, npy_bytes, samples
from support import encode, keys, photograph, pillow_pixels, write_files

CLEAN = "id,name,price,count\n007,Zoë,1.5,3\n012,“Ann” €,2,\n100,Bo,1234.25,-4\n"
EXPECTED = [
    {"id": "007", "name": "Zoë", "price": 1.5, "count": 3},
    {"id": "012", "name": "“Ann” €", "price": 2.0, "count": None},
    {"id": "100", "name": "Bo", "price": 1234.25, "count": -4},
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no last line break": CLEAN.strip().encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 tabs, big-endian": ("\ufeff" + CLEAN.replace(",", "\t")).encode("utf-16-be"),
    "decimal commas": EUROPEAN.encode(),
    "thousands": EUROPEAN.replace("1234", "1.234").encode(),
    "quoted thousands": CLEAN.replace("1234.25", '"1,234.25"').encode(),
    "sep=": f"sep=;\n{EUROPEAN}".encode(),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,,\n \n")).encode(),
    "title": f"Prices, 2024\nBy Zoë\n\n{CLEAN}".encode(),
    "title without a gap": f"Prices\n{EUROPEAN}".encode(),
    "padded title": f"Prices,,,\nMade:,today,,\n,,,\n{CLEAN}".encode(),
    "comments": f"# one, two, three, four\n{CLEAN}".encode(),
    "trailing delimiters": CLEAN.replace("\n", ",\n").encode(),
    "spaces": CLEAN.replace(",", ", ").encode(),
    "header twice": CLEAN.replace("\n100", "\nid,name,price,count\n100").encode(),
    "gzip under a plain name": gzip.compress(EUROPEAN.encode("utf-16")),
}


def opened(folder, contents, name="a.csv", **options):
    contents = contents.encode() if isinstance(contents, str) else contents
    return fl.open(write_files(folder, {name: contents}) / name, **options)


@pytest.mark.parametrize("how", SAVED)
def test_a_table_gives_the_same_however_it_was_saved(tmp_path, how):
    data = opened(tmp_path, SAVED[how])
    assert samples(data) == EXPECTED
    assert [field.dtype for field in data.schema.values()] == [None, None, "float64", "int64"]
    assert keys(data) == ["a.csv:0", "a.csv:1", "a.csv:2"]


@given(
    rows=st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1),
            st.floats(allow_nan=False),
            st.text('ab ,;\t"\r\né'),
            st.booleans(),
        ),
        min_size=1,
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_writer_wrote_is_what_pyarrow_reads(
    tmp_path_factory, rows, delimiter, quoting
):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([["i", "f", "s", "b"], [0, 0.5, "text", True], *rows])
    parsing = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    expected = pyarrow.csv.read_csv(io.BytesIO(text.getvalue().encode()), parse_options=parsing)
    assert samples(opened(tmp_path_factory.mktemp("csv"), text.getvalue())) == expected.to_pylist()


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_integers_that_turn_into_floats_late_or_in_another_shard(tmp_path, kind):
    def lines(numbers):
        rows = [json.dumps({"x": n}) if kind == "jsonl" else str(n) for n in numbers]
        return "\n".join(["x"] * (kind == "csv") + rows).encode()

    write_files(tmp_path, {f"a.{kind}": lines([1, 2]), f"b.{kind}": lines([*range(200_000), 0.5])})
    data = fl.open(tmp_path)
    assert data.schema["x"].dtype == "float64"
    assert [(type(data[n]["x"]), data[n]["x"]) for n in (0, 5, -1)] == [
        (float, 1),
        (float, 3),
        (float, 0.5),
    ]


@pytest.mark.parametrize(
    ("text", "problem", "options", "expected"),
    [
        (
            "a;b\n1;1,234\n",
            r'"b" is ambiguous: line 2 has "1,234".*decimal=',
            {"decimal": ","},
            [1, 1.234],
        ),
        ("a;b\n1;1.234\n", r'line 2 has "1.234".*decimal=', {"decimal": ","}, [1, 1234]),
        ('a,b\n1,"1,2"\n', r'line 2 has "1,2".*types=', {"types": {"b": str}}, [1, "1,2"]),
        (
            "x.jpg,3\ny.jpg,4\n",
            r"line 1 could be a header or data.*header=",
            {"header": False},
            ["x.jpg", 3],
        ),
        ("x.jpg,3\ny.jpg,4\n", "header=", {"header": ["path", "label"]}, ["x.jpg", 3]),
        ("x.jpg,NA\ny.jpg,1\n", "could be a header", {"header": False}, ["x.jpg", None]),
        ("text\na|b\nc|d\n", "not clear where.*delimiter=", {"delimiter": ","}, ["a|b"]),
        ('a\tb\n"Hi\t1\nit is 5" long\t2\n', "after its closing quote", {"quote": ""}, ['"Hi', 1]),
        ("name,2020\nx,4\n", "header=", {"header": True}, ["x", 4]),
        (
            "a,b\nx,y,1\nz,w,2\n",
            r"not clear where the table starts.*skip_rows=",
            {"skip_rows": 1, "header": False},
            ["x", "y", 1],
        ),
        (
            'a\tb\n1\t"x\n2\ty\n',
            r"line 2: a quote opens and is never closed.*quote=",
            {"quote": ""},
            [1, '"x'],
        ),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(
    tmp_path, text, problem, options, expected
):
    with pytest.raises(fl.SourceError, match=rf"a\.csv: .*{problem}"):
        opened(tmp_path, text)
    assert list(opened(tmp_path, text, **options)[0].values()) == expected


def test_odd_columns(tmp_path, caplog):
    text = ",id,id,ip,n\n0,123456789012345678901,NA,10.100.100.100,1\n"
    text += "1,2,3,10.100.100.101,2\n2,3,4,1.100.100.102,many\n"
    data = opened(tmp_path, text)
    assert data[0] == {
        "Unnamed: 0": 0,
        "id": "123456789012345678901",
        "id.1": None,
        "ip": "10.100.100.100",
        "n": "1",
    }
    assert '"n" is mostly numbers, but is read as text since line 4' in caplog.text
    typed = opened(tmp_path, text, types={"n": "int64"}, columns=["n"])
    assert typed[1] == {"n": 2}
    with pytest.raises(fl.SampleError, match=r'line 4 of .*"many" is not int64'):
        typed[2]


def test_other_encodings_are_named_and_one_bad_byte_spoils_one_record(tmp_path):
    assert opened(tmp_path, "名前\n猫\n".encode("shift_jis"), encoding="shift_jis")[0] == {
        "名前": "猫"
    }
    with pytest.raises(fl.SourceError, match=r"line 2: it is not UTF-8.*encoding="):
        opened(tmp_path, "name\nZoë\n".encode("cp1252"))
    data = opened(tmp_path, "Zoë\n".encode() + b"\xe9\n", "a.txt")
    assert data[0] == {"text": "Zoë"}
    with pytest.raises(fl.SampleError, match=r"line 2 of .*a\.txt.*not UTF-8"):
        data[1]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.csv", 'n,t\n0,"a\nb"\n1,b,c\n2,c\n', "line 4 of .*it has 3 cells, and the table has 2"),
        ("a.jsonl", '{"n": 0}\n\n\n{"n": 1,}\n{"n": 2}\n', "line 4 of .*not valid JSON"),
        ("a.jsonl", '{"n": 0}\n[1]\n{"n": 2}\n', "line 2 of .*not a JSON object"),
    ],
)
def test_a_bad_row_is_told_at_once_and_is_its_own_samples_error(
    tmp_path, caplog, name, text, problem
):
    data = opened(tmp_path, text, name)
    assert "bad records: 1, the first being line" in caplog.text
    with pytest.raises(fl.SampleError, match=problem):
        epoch_numbers(data)
    assert epoch_numbers(data, on_error="replace") == [0, 2]


@pytest.mark.parametrize(
    ("name", "contents", "problem"),
    [
        ("a.csv", b"a,b,c\n1,2,3\n4,5,6\n7,8", "cut short, in the middle of line 4"),
        ("a.jsonl", b'{"a": 1}\n{"a":', "cut short, in the middle of line 2"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 99)[:-9], "cut short"),
        ("a.json", b"[1, 2]", "array of scalars"),
        ("a.csv", b"a,b" + bytes(99), "not text"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("a.txt.xz", b"\xfd7zXZ\0\0", "compressed with xz"),
        ("a.npy", npy_bytes(np.zeros((9, 9)))[:-1], "shorter than its header says"),
        (
            "a.npy",
            npy_bytes(np.zeros((9, 9))).replace(b"(9, 9), }" + b" " * 9, b"(9, 4000000000), }"),
            "shorter than",
        ),
        ("a.npy", npy_bytes(np.array([{}], object)), "never unpickles"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_files_that_cannot_be_read_are_named(tmp_path, name, contents, problem):
    with pytest.raises(fl.SourceError, match=f"{name}: .*({problem})"):
        opened(tmp_path, contents, name, format="text" if name.endswith("xz") else None)


def test_bombs_and_endless_lines_are_refused_at_their_limits(tmp_path):
    lines = pa.compress((b"a" * (1 << 20) + b"\n") * 260, "zstd", asbytes=True)
    with pytest.raises(fl.SourceError, match=r"a\.txt\.zst: .*limit of 500 times.*max_expansion"):
        opened(tmp_path, lines, "a.txt.zst")
    assert len(opened(tmp_path, lines, "a.txt.zst", max_expansion=10**6)) == 260
    line = pa.compress(b"a" * (260 << 20), "zstd", asbytes=True)
    with pytest.raises(fl.SourceError, match=r"line 1: a line is above the limit of 268"):
        opened(tmp_path, line, "a.txt.zst", max_expansion=10**6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_of_text_and_of_json(tmp_path, encoding, end):
    lines = ["Zoë", "", " b\x0c ", "c"]
    options = {"encoding": encoding} if encoding == "cp1252" else {}
    assert samples(opened(tmp_path, end.join(lines).encode(encoding), "a.txt", **options)) == [
        {"text": t} for t in lines
    ]
    rows = [
        {"t": "Zoë", "ids": [1, 2], "more": {"a": [1, None]}, "any": 1, "x": -math.inf},
        {"t": "NaN\n", "ids": [], "more": None, "any": "one", "x": 2, "late": True},
    ]
    text = "".join(json.dumps(row, ensure_ascii=False) + end + end for row in rows)
    data = opened(tmp_path, text.encode(encoding), "a.jsonl", **options)
    assert samples(data) == [{"late": None} | row for row in rows]
    assert (data[1]["ids"].dtype, data.schema["late"].nullable) == ("int64", True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_rows_of_arrays_are_numpys(tmp_path, web, save):
    rng = np.random.default_rng(0)
    arrays = {
        "small": rng.integers(0, 256, (50, 3, 2), np.uint8),
        "swapped": rng.normal(size=(50, 4)).astype(">f4"),
        "fortran": np.asfortranarray(rng.normal(size=(50, 3, 2))),
        "large": rng.integers(0, 9, (50, 15_000), np.int16),
        "flag": rng.random(50) < 0.5,
    }
    save(tmp_path / "all.npz", **arrays, other=np.zeros(3))
    with pytest.raises(fl.SourceError, match=r"equally many rows.*other \[3\].*columns="):
        fl.open(tmp_path / "all.npz")
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
        for root in (tmp_path, web.url):
            pair = fl.open(f"{root}/all.npz", columns=[name, *{"flag", "small"} - {name}])
            for data, field in [(fl.open(f"{root}/{name}.npy"), "data"), (pair, name)]:
                assert (
                    (data[49][field] == array[49]).all()
                    if array.ndim > 1
                    else data[49][field] == array[49]
                )
                for batch in fl.Loader(data, 16, shuffle=True):
                    assert batch[field].dtype == array.dtype.newbyteorder("=")
                    assert (batch[field] == array[batch.indices]).all()


def test_a_mapped_file_that_is_rewritten_is_an_error_and_no_crash(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(100_000))
    data = fl.open(path)
    assert data[99_999] == {"data": 99_999}
    np.save(path, np.arange(5))
    with pytest.raises(fl.SampleError, match=r"a\.npy.*replaced, changed or deleted"):
        epoch_numbers(data, 1000, shuffle=True)


def test_a_column_of_paths_is_loaded_as_files(tmp_path, web):
    pictures = [encode(photograph(9, 9, seed)) for seed in range(3)]
    write_files(tmp_path, {f"set/images/{n}.jpg": picture for n, picture in enumerate(pictures)})
    paths = [
        "images/0.jpg",
        tmp_path / "set/images/1.jpg",
        f"{web.url}/set/images/2.jpg",
        "gone.jpg",
    ]
    table = opened(
        tmp_path, "file_name,kind\n" + "".join(f"{path},cat\n" for path in paths), "set/a.csv"
    )
    for data in (table, fl.open(f"{web.url}/set/a.csv"), table.map(dict)):
        read = ops.ReadFile(field="file_name", allow=[web.url, tmp_path])
        data = data.map(read, ops.DecodeImage(field="file_name"))
        assert all((data[n]["file_name"] == pillow_pixels(pictures[n])).all() for n in range(3))
        with pytest.raises(fl.SampleError, match=r"ReadFile failed on line 5 of .*set/gone\.jpg"):
            data[3]
        assert next(iter(fl.Loader(data, 4, on_error="replace"))).valid.tolist() == [True] * 3 + [
            False
        ]
    assert list(table.map(ops.ReadFile(), ops.DecodeImage()).schema) == ["image", "kind"]
    named = fl.from_arrays({"name": ["1.jpg"]}).map(ops.ReadFile(root=str(tmp_path / "set/images")))
    assert named[0] == {"name": pictures[1]}


def test_what_pandas_writes_for_an_index_and_for_missing_values(tmp_path, caplog):
    assert opened(tmp_path, ",0,1\n0,0.5,1.5\n")[0] == {"Unnamed: 0": 0, "0": 0.5, "1": 1.5}
    assert [row["score"] for row in opened(tmp_path, 'score\n1.0\n""\n3.0\n')] == [1, None, 3]
    assert len(opened(tmp_path, "a,b\nx,1\n,\ny,2\nTotal,3\n")) == 3
    assert "1 rows of empty cells were skipped" in caplog.text
    assert "line 5 looks like a row of totals" in caplog.text


def test_a_folder_keeps_files_whose_names_only_resemble_notes_or_drafts(tmp_path):
    names = ["license_plates.txt", "readme_data.txt", "sensor.temp.2024.txt", "x.part.1.txt"]
    write_files(tmp_path, dict.fromkeys([*names, "LICENSE.txt", "y.txt.part"], b"line"))
    assert keys(fl.open(tmp_path)) == [f"{name}:0" for name in names]


def test_servers_that_a_row_names_get_no_headers_and_spoil_only_that_row(tmp_path, web):
    write_files(tmp_path, {"one": b"1"})
    with Server(tmp_path) as other:
        tokens = []
        for server in (web, other):
            server.mischief = lambda request: (
                tokens.append(request.headers["Token"]) or {"/no": 403}.get(request.path)
            )
        write_files(
            tmp_path, {"a.csv": f"url\n{web.url}/one\n{other.url}/one\n{other.url}/no\n".encode()}
        )
        data = fl.open(f"{web.url}/a.csv", storage_options={"headers": {"Token": "mine"}}).map(
            ops.ReadFile(allow=[other.url])
        )
        assert ((data[0], tokens[-1]), (data[1], tokens[-1])) == (
            ({"url": b"1"}, "mine"),
            ({"url": b"1"}, None),
        )
        assert next(iter(fl.Loader(data, 3, on_error="replace"))).valid.tolist() == [
            True,
            True,
            False,
        ]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_table_may_be_as_wide_as_the_limit_and_no_wider(kind, tmp_path):
    def table(width):
        row = {f"c{n}": n for n in range(width)}
        lines = [",".join(row), ",".join(map(str, row.values()))]
        (path := tmp_path / f"{width}.{kind}").write_text(
            "\n".join(lines if kind == "csv" else [json.dumps(row)]) + "\n"
        )
        return fl.open(path)

    widest = table(100_000)
    assert widest[0]["c99999"] == next(iter(fl.Loader(widest, 1)))["c99999"] == 99_999
    with pytest.raises(fl.SourceError, match="limit of 100000 columns"):
        table(100_001)
