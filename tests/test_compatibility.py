"""What every later release must keep: the public names, the stored formats, and the order."""

import json
import sys

import pytest

import stored_formats
from support import ROOT, run

RELEASES = sorted(path.parent for path in stored_formats.GOLDEN.glob("*/expected.json"))


@pytest.mark.heavy
def test_the_public_surface_is_that_of_the_snapshot(tmp_path):
    """After changing it, run `make generate`. A documented name that goes needs an upgrade step."""
    run([sys.executable, ROOT / "tools/surface.py", tmp_path / "surface.txt"])
    now, kept = (folder / "surface.txt" for folder in (tmp_path, stored_formats.GOLDEN))
    assert now.read_text("utf-8").splitlines() == kept.read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    ("release", "name"),
    [(own, name) for own in RELEASES for name in json.loads((own / "expected.json").read_text())],
    ids=lambda own: getattr(own, "name", own),
)
def test_what_a_release_has_stored_is_read_as_it_was(release, name, tmp_path):
    expected = json.loads((release / "expected.json").read_text())[name]
    assert stored_formats.read(name, release, tmp_path) == expected


def test_the_latest_release_has_a_sample_of_every_format():
    assert list(json.loads((RELEASES[-1] / "expected.json").read_text())) == [
        *stored_formats.READERS
    ]
