"""No name in the data can control the terminal."""

import json
import sys

import pytest

import feedline as fl
from feedline import ops
from support import encode, photograph, run, write_files

# It clears the screen in two ways, returns to the line's start, and reverses what follows.
NAME = "x\x1b[2J\x9b2J\r\u202ey"


def is_safe(text):
    return not set(text) & set("\x1b\x9b\r\u202e")


@pytest.fixture
def folder(tmp_path):
    image = encode(photograph(20, 20))
    files = {
        f"{NAME}/{NAME}.jpg": b"junk",
        f"{NAME}/a.jpg": image,
        f"{NAME}/empty.jpg": b"",
        "b/a.jpg": image,
    }
    return write_files(tmp_path / NAME, files)


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({NAME: NAME}) + "\n")
    return path


def test_the_commands(folder, table, tmp_path):
    def output(code, *arguments):
        done = run([sys.executable, "-m", "feedline", *arguments], code)
        return done.stdout + done.stderr

    outputs = [
        output(1, "inspect", folder),
        output(1, "check", folder),
        output(0, "statistics", table),
        output(1, "dedup", folder, "--destination", tmp_path / "out"),
        output(1, "cache", "warm", folder, "--op", "DecodeImage", "--dir", tmp_path / "cache"),
        output(0, "cache", "ls", "--dir", tmp_path / "cache"),
        output(2, "verify", folder / "absent"),
        output(2, "gc", table, folder),
        as_json := output(0, "statistics", table, "--json"),
    ]
    assert [own for own in outputs if not is_safe(own) or "u009b" not in own] == []
    assert json.loads(as_json)["fields"][0]["name"] == NAME


def refuse(sample):
    raise ValueError(sample[NAME])


def test_errors_logs_and_descriptions(folder, table, caplog):
    data = fl.open(folder).map(ops.DecodeImage())
    with pytest.raises(fl.SampleError) as bad:
        list(data)
    with pytest.raises(FileNotFoundError) as absent:
        fl.verify(folder / "absent")
    with pytest.raises(fl.SampleError) as raised:
        fl.open(table).map(refuse)[0]
    with fl.Loader(data.map(ops.Resize((4, 4))), 2, on_error="replace") as loader:
        list(loader)
        texts = [loader.explain(), repr(loader)]
    rows = fl.open(table)
    texts += [repr(rows), repr(rows.statistics()), repr(fl.Loader(rows, 1)), *caplog.messages]
    texts += [str(own.value) for own in (bad, absent, raised)]
    assert caplog.messages
    assert [own for own in texts if not is_safe(own)] == []
    assert NAME in bad.value.key
    assert NAME in data.classes
