"""Parsers are tested in Rust. This checks that `fl.open` passes their options on."""

import tarfile

import feedline as fl


def test_csv_options_reach_the_parser(tmp_path):
    text = "exported today\n007|1,5|'é|x'\n8|2,25|y\n"
    (tmp_path / "a.csv").write_text(text, "cp1252")
    data = fl.open(
        tmp_path / "a.csv",
        encoding="cp1252",
        skip_rows=1,
        header=["id", "price", "name"],
        delimiter="|",
        quote="'",
        decimal=",",
        types={"id": str, "price": "float64"},
    )
    assert list(data) == [
        {"id": "007", "price": 1.5, "name": "é|x"},
        {"id": "8", "price": 2.25, "name": "y"},
    ]


def test_split_at_last_dot_reaches_the_parser(tmp_path):
    (tmp_path / "text").write_text("hello")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ["v1.0.txt", "v1.1.txt"]:
            archive.add(tmp_path / "text", name)
    data = fl.open(tmp_path / "a.tar", split_at_last_dot=True)
    assert [sample["txt"] for sample in data] == ["hello", "hello"]
