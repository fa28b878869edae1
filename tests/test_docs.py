"""The manual: each guide starts with a script, all its Python runs, and no link is broken."""

import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coco_support import write_coco
from media_support import (
    sound_file,
    video_file,
    voice,
    write_frames,
    write_scans,
    write_tokenizer,
    write_whisper_tokenizer,
)
from ray_support import on_ray
from shards import tar_bytes
from support import ROOT, write_files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
RAY = ROOT / "docs/ray.md"
FRAMEWORKS = ROOT / "docs/frameworks.md"
NOT_GUIDES = {
    "architecture",
    "contributing",
    "guarantees",
    "performance",
    "scaling",
    "stored-formats",
}
GUIDES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.stem not in NOT_GUIDES]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def write_data(root, page, photos):
    shutil.copytree(photos, root / "imagenet/train")
    paths = sorted(photos.glob("*/*"))
    labels = "".join(f"train/{path.relative_to(photos)},{path.parent.name}\n" for path in paths)
    files = {
        f"shards/train-{n:03}.tar": tar_bytes([(f"{n}.jpg", paths[n].read_bytes())])
        for n in range(4)
    }
    write_files(root, files | {"imagenet/labels.csv": f"path,label\n{labels}".encode()})
    (root / "tables").mkdir()
    table = pa.table({"id": range(20), "text": ["words"] * 20, "label": [0, 1] * 10})
    pq.write_table(table, root / "tables/0.parquet")
    if page.stem == "volumes":
        write_scans(root / "kits19/data")
    elif page.stem == "vision":
        write_coco(root / "coco", 4)
        write_frames(root / "frames", {"run/a": 9})
        write_files(root, {f"videos/run/{name}.mp4": video_file(20) for name in "ab"})
    elif page.stem == "text":
        write_tokenizer(root)
        corpus = b'{"text": "some words"}\n' * 99
        write_files(root, {"corpus.jsonl": corpus, "train.bin": bytes(2000)})
    elif page.stem == "speech":
        write_files(root, {f"speech/{n}.wav": sound_file(voice(9000 + n), 8000) for n in range(4)})
        write_whisper_tokenizer(root)
        write_files(root, {"transcripts.csv": b"path,text\nspeech/0.wav,one\nspeech/1.wav,two\n"})


@pytest.fixture
def execute(photos, tmp_path, monkeypatch):
    """Runs a page's blocks as one script, beside the data that they name."""

    def execute(page):
        write_data(tmp_path, page, photos)
        monkeypatch.chdir(tmp_path)
        names = {"train_step": lambda *arguments: None}
        exec(compile(python_in(page), page, "exec"), names)
        names.clear()

    return execute


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_in(page) and page not in (RAY, FRAMEWORKS)],
    ids=lambda page: page.stem,
)
def test_the_python_runs(page, execute):
    execute(page)


@on_ray
def test_the_python_about_ray_runs(execute, capsys):
    execute(RAY)
    assert "'seconds_per_sample'" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_python_about_frameworks_runs(photos, tmp_path):
    # Lightning changes signal handlers and logging, so it gets a process of its own.
    write_data(tmp_path, FRAMEWORKS, photos)
    subprocess.run([sys.executable, "-c", python_in(FRAMEWORKS)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_each_guide_starts_with_a_script(page):
    assert re.match(r"(#+ .*\n\n)+```python\n", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_every_page_is_linked():
    linked = set()
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text("utf-8")):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert set(PAGES[1:]) <= linked
