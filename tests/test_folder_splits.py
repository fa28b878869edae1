"""`split=` and `config=` choose within a folder, whose splits are never merged."""

import json
import pickle
import re
import shutil
import sys

import numpy as np
import pytest

import feedline as fl
from cache_support import counts
from feedline import ops
from layout_support import column, lines, pictures, rows
from media_support import sound_file, voice
from shards import record, shard_bytes
from support import ROOT, keys, run, write_files

CARD = """\
---
license: mit
configs:
- config_name: 2020
  data_files: old.jsonl
- config_name: parts
  data_files: [b/*.jsonl, ./a/1.jsonl]
- config_name: main
  default: true
  data_files:
  - split: train
    path: ["a/**", "b/1.jsonl"]
  - split: held_out
    path: "b/[2-9].jsonl"
  - split: lost
    path: lost.jsonl
- config_name: nested
  data_dir: c
---
# A dataset
"""


def tables(folder, *names):
    """Each file has one row, which holds its name."""
    return write_files(folder, {name: lines({"file": name}) for name in names})


def labels(data):
    return [data.classes[label] for label in column(data, "label")]


@pytest.mark.heavy
def test_layouts_agree_with_datasets(tmp_path):
    run([sys.executable, ROOT / "tests/scripts/layouts_with_datasets.py", tmp_path])


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train.jsonl"], "test": ["test.jsonl"]},
        {"train": ["my_train_file.jsonl"], "validation": ["dev0.jsonl", "dev1.jsonl"]},
        {"train": ["d/Training/0.jsonl"], "validation": ["d/val/test_tube.jsonl"]},
        {"train": ["train/0.jsonl"], "test": ["test.jsonl"], "train_val": ["train_val.jsonl"]},
        {"test": ["test.jsonl"], "eval": ["eval.jsonl"]},
        {
            "train": ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
            "random": ["data/random-00000-of-00001-8a7f.jsonl"],
        },
    ],
    ids=lambda splits: next(iter(splits.values()))[0],
)
def test_the_usual_names(tmp_path, publish, splits):
    open_folder = publish(tables(tmp_path, *(name for own in splits.values() for name in own)))
    for error, options in [(fl.SourceError, {}), (fl.ArgumentError, {"split": "other"})]:
        with pytest.raises(error) as raised:
            open_folder(**options)
        assert set(json.loads(re.search(r"\[.*\]", str(raised.value))[0])) == set(splits)
    for split, files in splits.items():
        assert column(open_folder(split=split), "file") == files
    assert len(open_folder("**/*.jsonl")) == sum(map(len, splits.values()))


@pytest.mark.parametrize("kind", ["tar", "tfrecord", "parquet", "arrow", "npz", "csv", "txt"])
def test_every_format_has_splits(tmp_path, kind):
    sizes = {"train": 5, "val": 2}
    for split, size in sizes.items():
        contents = shard_bytes(kind, [record(n) for n in range(size)])
        write_files(tmp_path, {f"{split}.{kind}": contents})
    with pytest.raises(fl.SourceError, match="split="):
        fl.open(tmp_path)
    assert {split: len(fl.open(tmp_path, split=split)) for split in sizes} == sizes


def test_data_with_one_split_or_none_opens_whole(tmp_path):
    folder = tables(tmp_path / "a", "0.jsonl", "1.jsonl")
    assert len(fl.open(folder)) == len(fl.open(folder, split="train", config="default")) == 2
    with pytest.raises(fl.ArgumentError, match='only split is "train"'):
        fl.open(folder, split="test")
    with pytest.raises(fl.ArgumentError, match="no config"):
        fl.open(folder, config="en")
    for path in (folder / "*.jsonl", folder / "0.jsonl"):
        with pytest.raises(fl.ArgumentError, match="open the dataset's folder"):
            fl.open(path, split="train")
    words = ["train_station", "test_tube", "bus", "car", "owl"]
    assert len(fl.open(tables(tmp_path / "b", *(f"{word}.jsonl" for word in words)))) == 5
    folder = tables(tmp_path / "c", "split=train/0.jsonl", "split=test/0.jsonl")
    assert column(fl.open(folder), "split") == ["test", "train"]
    assert column(fl.open(folder, split="train"), "split") == ["train"]


def test_the_configs_of_a_readme(tmp_path, publish):
    names = ["old", "a/1", "a/x/2", "b/1", "b/2", "c/train", "c/test"]
    tables(tmp_path, *(f"{name}.jsonl" for name in names))
    open_folder = publish(write_files(tmp_path, {"README.md": CARD.encode()}))

    def files(**options):
        return [name.removesuffix(".jsonl") for name in column(open_folder(**options), "file")]

    assert files(split="train") == ["a/1", "a/x/2", "b/1"]
    assert files(split="held_out", config="main") == ["b/2"]
    assert files(config="2020") == ["old"]
    assert files(config="parts") == ["b/1", "b/2", "a/1"]
    assert files(config="nested", split="test") == ["c/test"]
    with pytest.raises(fl.SourceError, match=r'\["train", "held_out", "lost"\]'):
        open_folder()
    with pytest.raises(FileNotFoundError, match=r"lost\.jsonl"):
        open_folder(split="lost")
    with pytest.raises(fl.ArgumentError, match=r'\["2020", "parts", "main", "nested"\]'):
        open_folder(config="fr")


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (CARD.replace("  default: true\n", ""), "choose one with config="),
        ("---\nconfigs:\n- config_name: a\n  data_files: 3: [\n---\n", "cannot be read"),
        ("---\nconfigs:\n- config_name: a\n  data_files: ../x.jsonl\n---\n", "has no file"),
        ("---\nconfigs:\n- config_name: a\n  column_names: [a]\n---\n", "header="),
        ("---\nconfigs:\n- en\n- fr\n---\n", None),
        ("---\ntags: [\n---\n", None),
    ],
    ids=range(6),
)
def test_other_readmes(tmp_path, card, message):
    tables(tmp_path, "x.jsonl", "set/0.jsonl")
    write_files(tmp_path, {"set/README.md": card.encode()})
    if message is None:
        assert len(fl.open(tmp_path / "set")) == 1
    else:
        with pytest.raises((fl.SourceError, FileNotFoundError), match=message):
            fl.open(tmp_path / "set")


def test_a_saved_dataset_dict(tmp_path, publish):
    state = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}).encode()
    files = {"dataset_dict.json": b'{"splits": ["seen", "unseen"]}'}
    for size, split in enumerate(["seen", "unseen"], 2):
        shard = shard_bytes("arrow", [record(n) for n in range(size)])
        files[f"{split}/state.json"] = state
        files[f"{split}/data-00000-of-00001.arrow"] = files[f"{split}/cache-1a.arrow"] = shard
    open_folder = publish(write_files(tmp_path, files))
    with pytest.raises(fl.SourceError, match=r'\["seen", "unseen"\].*split='):
        open_folder()
    assert rows(open_folder(split="unseen")) == rows(open_folder("unseen"))
    assert len(open_folder(["seen", "unseen"])) == 5


@pytest.mark.parametrize(
    "layout",
    [
        "{split}/{name}/0.png",
        "data/{split}2017/{name}/0.png",
        "seg_{split}/seg_{split}/{name}/0.png",
        "{name}/{split}/0.png",
        "{name}/{split}_0.png",
    ],
)
def test_classes_agree_across_the_splits_of_images(tmp_path, publish, layout):
    present = {"train": ["ant", "cat", "train"], "test": ["cat", "dog"]}
    if layout.startswith("{name}"):
        present["train"].remove("train")
    paths = {
        split: [layout.format(split=split, name=name) for name in names]
        for split, names in present.items()
    }
    files = pictures(*paths["train"], *paths["test"])
    open_folder = publish(write_files(tmp_path, files))
    with pytest.raises(fl.SourceError, match=r'\["train", "test"\]'):
        open_folder()
    for split, names in present.items():
        data = open_folder(split=split)
        assert data.classes == sorted({*present["train"], *present["test"]})
        assert labels(data) == names
        assert column(data, "image") == [files[path] for path in paths[split]]


def test_splits_of_audio_and_unlabelled_splits(tmp_path, publish):
    sound = sound_file(voice(100))
    names = ["train/no/0.wav", "train/yes/0.wav", "val/yes/0.wav", "test/audio/0.wav"]
    open_folder = publish(write_files(tmp_path, dict.fromkeys(names, sound)))
    assert column(open_folder(split="val"), "label") == [1]
    assert open_folder(split="train").classes == ["no", "yes"]
    assert list(open_folder(split="test").schema) == ["audio"]


def test_class_numbers_do_not_depend_on_how_a_split_is_opened(tmp_path):
    write_files(tmp_path, pictures("train/b/0.png", "train/c/0.png", "val/c/0.png", "val/d/0.png"))
    write_files(tmp_path, {"train/a/.keep": b""})
    (tmp_path / "train/a_empty").mkdir()
    for options in ({}, {"watch": True}):
        assert fl.open(tmp_path, split="val", **options).classes == ["a", "b", "c", "d"]


def test_a_readme_chooses_among_images(tmp_path, publish):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: [cat/*, dog/*]\n---\n"
    files = pictures("assets/banner.png", "cat/0.png", "dog/0.png") | {"README.md": card}
    data = publish(write_files(tmp_path, files))()
    assert data.classes == labels(data) == ["cat", "dog"]


def test_a_lone_split_is_no_class(tmp_path, publish):
    open_folder = publish(write_files(tmp_path, pictures("train/cat/0.png", "train/dog/0.png")))
    assert labels(open_folder()) == labels(open_folder(split="train")) == ["cat", "dog"]


@pytest.mark.parametrize(
    "names",
    [
        ["bus/0.png", "car/0.png", "train/0.png"],
        ["bullet_train/0.png", "test_tube/0.png"],
        ["lab/test_tube.png", "rail/train_station.png"],
        ["a/0.png", "b/0.png", "c/0.png", "test/0.png", "train/0.png"],
    ],
    ids=lambda names: names[0],
)
def test_classes_that_merely_have_such_a_word(tmp_path, publish, names):
    data = publish(write_files(tmp_path, pictures(*names)))()
    assert labels(data) == [name.split("/")[0] for name in names]


def test_classes_may_be_named_like_splits(tmp_path, publish):
    open_folder = publish(write_files(tmp_path, pictures("train/0.png", "test/0.png")))
    assert labels(open_folder(classes=["train", "test"])) == ["train", "test"]
    assert list(open_folder(split="test").schema) == ["image"]


def test_volumes_and_patterns_within_a_split(tmp_path):
    for value, split in enumerate(["train", "test"]):
        (tmp_path / split).mkdir()
        np.save(tmp_path / split / "a_ct.npy", np.full((2, 2, 2), value, np.float32))
    with pytest.raises(fl.SourceError, match="split="):
        fl.open(tmp_path)
    assert [scan["image"].max() for scan in fl.open(tmp_path, split="test")] == [1]
    paired = fl.open(tmp_path, split="test", patterns={"scan": "*_ct.npy"})
    assert [sample["scan"].max() for sample in paired] == [1]


def test_watched_splits_may_share_a_location(tmp_path):
    folder = tables(tmp_path / "data", "train-0.jsonl", "test-0.jsonl")
    loaders = {
        split: fl.Loader(fl.open(folder, split=split, watch=tmp_path / "listings"), 8)
        for split in ("train", "test")
    }
    for count in (1, 2):
        for split, loader in loaders.items():
            expected = [f"{split}-{n}.jsonl" for n in range(count)]
            assert [batch["file"] for batch in loader] == [expected]
        tables(folder, f"train-{count}.jsonl", f"test-{count}.jsonl")


def test_pickles_mirrors_and_caches_keep_the_split(tmp_path):
    files = pictures("train/a/0.png", "train/b/0.png", "test/b/0.png")
    folder = write_files(tmp_path / "data", files)

    def cached(split):
        data = fl.open(folder, split=split).map(ops.DecodeImage())
        return data.cache(dir=tmp_path / "cache", memory=0)

    assert [counts(cached(split)) for split in ("train", "test", "test")] == [
        (0, 2),
        (0, 1),
        (1, 0),
    ]
    expected = [{"image": files["test/b/0.png"], "label": 1}]
    assert rows(pickle.loads(pickle.dumps(fl.open(folder, split="test")))) == expected
    mirrored = fl.open(folder, split="test", mirrors=[shutil.copytree(folder, tmp_path / "copy")])
    shutil.rmtree(folder)
    assert rows(mirrored) == expected


def test_packed_splits_and_the_command_line(tmp_path):
    folder = tables(tmp_path / "data", "train.jsonl", "test.jsonl")
    command = [sys.executable, "-m", "feedline"]
    assert "--split" in run([*command, "check", folder], code=2).stderr
    run([*command, "pack", folder, tmp_path / "packed/test", "--split", "test"])
    data = fl.open(tmp_path / "packed", split="test")
    assert column(data, "file") == ["test.jsonl"]
    assert keys(pickle.loads(pickle.dumps(data))) == keys(data)
    with pytest.raises(fl.ArgumentError, match="packed dataset, which has no splits"):
        fl.open(tmp_path / "packed/test", split="train")
