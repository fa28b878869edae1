"""A quote that encloses no cell never joins rows, and one that does still works."""

import csv
import io
import random

import pytest

import feedline as fl
from shards import samples
from support import write_files


def saved(folder, text, name="a.tsv"):
    return write_files(folder, {name: text.encode()}) / name


def texts(data):
    return [{name: str(value) for name, value in row.items()} for row in samples(data)]


def reference(text, delimiter, quoting):
    lines = io.StringIO(text, newline="")
    return list(csv.DictReader(lines, delimiter=delimiter, quoting=quoting))


def test_tsv_quotes(tmp_path):
    sentences = [
        "Good morning.",
        '"It began',
        "We went home.",
        "Nobody spoke.",
        'and ended."',
        "Hi",
    ]
    text = "path\tsentence\tvotes\n"
    text += "".join(f"c{n}.mp3\t{sentence}\t{n}\n" for n, sentence in enumerate(sentences))
    with pytest.raises(fl.SourceError, match=r'line 3: a quote opens .* line 6.*quote=""'):
        fl.open(path := saved(tmp_path, text))
    assert texts(fl.open(path, quote="")) == reference(text, "\t", csv.QUOTE_NONE)
    assert texts(fl.open(path, quote='"')) == reference(text, "\t", csv.QUOTE_MINIMAL)


@pytest.mark.parametrize("seed", range(60))
def test_two_stray_quotes_anywhere(tmp_path, seed):
    rng = random.Random(seed)
    delimiter = rng.choice(",;\t|")
    end = rng.choice(["\n", "\r\n"])
    width = rng.randint(2, 4)
    count = rng.choice([3, 20, 600])
    rows = [[rng.choice(["a b", "cat", "the end"]) for _ in range(width)] for _ in range(count)]
    rows.insert(0, ["first", "second", "third", "fourth"][:width])
    opens = rng.randrange(count)
    closes = min(count, opens + rng.choice([1, 2, 300]))
    rows[opens][rng.randrange(width)] = '"Well'
    rows[closes][rng.randrange(width)] = 'done"'
    if seed % 2:
        rows = [[*row, str(n) if n else "votes"] for n, row in enumerate(rows)]
    text = "".join(delimiter.join(row) + end for row in rows)
    path = saved(tmp_path, text, "a.csv")
    with pytest.raises(fl.SourceError, match="quote="):
        fl.open(path)
    assert texts(fl.open(path, quote="")) == reference(text, delimiter, csv.QUOTE_NONE)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("columns", [["text", "n"], ["n", "text"], ["text", "kind"]], ids=" ".join)
@pytest.mark.parametrize(
    "cells",
    [
        ["Hello, world\nbye, you"],
        ["Dear Bo,\n\nyes; no\r\nAnn", 'A "quote"\nor two'],
        ["It costs 1,000\nreally", "one\ntwo", "three\nfour"],
    ],
    ids=["commas", "letter", "a row by chance"],
)
def test_quoted_line_breaks_are_part_of_their_cell(tmp_path, delimiter, columns, cells):
    file = io.StringIO()
    writer = csv.DictWriter(file, columns, delimiter=delimiter, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({"text": cell, "n": 7, "kind": "good"} for cell in ["plain", *cells])
    data = fl.open(saved(tmp_path, file.getvalue(), "a.csv"))
    assert texts(data) == reference(file.getvalue(), delimiter, csv.QUOTE_MINIMAL)


def test_one_column_of_documents_and_inches_among_quoted_cells(tmp_path):
    for text in ['text\n"one\ntwo"\nthree\n', 'item,n\n"a, b",1\n5" nail,2\n']:
        data = fl.open(saved(tmp_path, text, "a.csv"))
        assert texts(data) == reference(text, ",", csv.QUOTE_MINIMAL)
