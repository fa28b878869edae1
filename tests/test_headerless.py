"""A list without a header keeps its first row or is refused."""

import csv

import pytest

import feedline as fl
from shards import samples
from support import write_files

LISTS = {
    "numbers": [["a.jpg", "0"], ["b.jpg", "1"], ["c.jpg", "1"]],
    "classes": [["a.JPEG", "cat"], ["b.png", "dog"], ["c.png", "eel"]],
    "one row": [["a.wav", "yes"]],
    "rare extension": [["a.sph", "yes"], ["b.sph", "no"]],
    "no extension": [["train/cat/a", "cat"], ["train/dog/b", "dog"]],
    "URLs": [["https://a.test/x", "cat"], ["https://b.test/y", "dog"]],
    "ids": [["LJ001-0001", "Printing", "printing"], ["LJ001-0002", "In", "in"]],
    "hashes": [["9f86d081", "cat"], ["2c26b46b", "dog"], ["fcde2b2e", "eel"]],
    "labels first": [["ham", "Hello"], ["spam", "Win"], ["ham", "Bye"]],
    "zero and one": [["0", "1"], ["1", "0"], ["2", "1"]],
}


def saved(folder, name, text):
    return write_files(folder, {name: text.encode()}) / name


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("delimiter", ",\t| ")
def test_the_first_row_is_never_taken_for_a_header(tmp_path, kind, delimiter):
    lines = [delimiter.join(row) for row in LISTS[kind]]
    text = "\n".join(lines) + "\n"
    assert [sample["text"] for sample in fl.open(saved(tmp_path, "a.txt", text))] == lines
    for name in ("a.csv", "a.tsv"):
        with pytest.raises(fl.SourceError, match=r"line 1 could be a header or data.*header=False"):
            fl.open(path := saved(tmp_path, name, text))
        data = fl.open(path, header=False, delimiter=delimiter)
        rows = [[str(value) for value in sample.values()] for sample in data]
        assert rows == list(csv.reader(lines, delimiter=delimiter))


@pytest.mark.parametrize(
    "text",
    [
        "path,class\na.jpg,cat\nb.jpg,dog\n",
        "image.path,user.name\na.jpg,a.b\nb.jpg,c.d\n",
        "sentence1,sentence2\nIt is 1.,So.\nIt is 2.,No.\n",
        "city/state,What do you think?\nAustin/TX,It is fine.\nReno/NV,I like it.\n",
        "0,1\na.jpg,cat\nb.jpg,dog\n",
    ],
)
def test_a_header_above_text_needs_no_option(tmp_path, text):
    data = fl.open(saved(tmp_path, "a.csv", text))
    assert samples(data) == list(csv.DictReader(text.splitlines()))
