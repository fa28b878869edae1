"""The feedline command."""

import json
import sys
from pathlib import Path

import feedline as fl
from support import run, write_files

FEEDLINE = Path(sys.executable).with_name("feedline")


def test_inspect_an_image_folder(photos):
    size = sum(path.stat().st_size for path in photos.glob("*/*"))
    report = json.loads(run([FEEDLINE, "inspect", photos, "--json"]).stdout)
    assert (report["format"], report["samples"], report["bytes"]) == ("image_folder", 24, size)
    assert report["schema"][1] == {"name": "label", "kind": "array", "dtype": "int64", "shape": []}
    assert report["classes"][2] == {"label": 2, "name": "owl", "samples": 8}
    done = run([sys.executable, "-m", "feedline", "inspect", photos])
    for line in ("samples  24", "image: encoded image", "classes  3, each of size 8", "1 dog: 8"):
        assert line in done.stdout
    assert done.stderr == ""


def test_inspect_fashion_mnist(fashion_mnist):
    text = run([FEEDLINE, "inspect", fashion_mnist / "t10k-images-idx3-ubyte.gz"]).stdout
    for line in ("format   idx", "image: uint8[28, 28]", "classes  10, each of size 1000"):
        assert line in text


def test_problems_in_the_data_exit_with_1(tmp_path):
    write_files(tmp_path, {"a/1.jpg": b"", "a/notes.txt": b""})
    text = run([FEEDLINE, "inspect", tmp_path], code=1).stdout
    assert "problem  files are empty, or are broken links: 1, the first being a/1.jpg" in text
    assert "notes.txt" in text


def test_a_command_that_cannot_run_exits_with_2(tmp_path):
    done = run([FEEDLINE, "inspect", tmp_path / "nowhere", "--json"], code=2)
    assert "does not exist" in done.stderr
    assert "does not exist" in json.loads(done.stdout)["error"]
    assert "Usage: feedline" in run([FEEDLINE, "look"], code=2).stderr


def test_version():
    assert run([FEEDLINE, "--version"]).stdout == f"feedline {fl.__version__}\n"
