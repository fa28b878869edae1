"""CSV, JSON Lines, text and rows of arrays, as people really save them."""

import csv
import io
import json

import numpy as np
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from servers import Server
from shards import epoch_numbers, npy_bytes, samples
from support import encode, photograph, pillow_pixels, write_files


def opened(folder, contents, name="a.csv", **options):
    contents = contents.encode() if isinstance(contents, str) else contents
    return fl.open(write_files(folder, {name: contents}) / name, **options)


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
        opened(tmp_path, contents, name)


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


@pytest.mark.heavy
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
