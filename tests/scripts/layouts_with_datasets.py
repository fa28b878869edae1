"""Each layout gives the splits, the rows and the classes that `datasets.load_dataset` gives."""

import os
import sys
from pathlib import Path

folder = Path(sys.argv[1])
os.environ |= {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import datasets  # noqa: E402

import feedline as fl  # noqa: E402
from layout_support import lines, parquet, pictures, rows  # noqa: E402
from support import write_files  # noqa: E402

CARD = b"""\
---
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [en/b*, en/a.jsonl]
  - split: held_out
    path: en/c/**
- config_name: fr
  data_dir: fr
---
"""


def tables(*names):
    return {name: lines({"file": name}) for name in names}


def described(name, *files):
    return {name: lines(*({"text": file, "file_name": file, "box": [1.5, 2]} for file in files))}


SHARDS = ["train-00000-of-00002", "train-00001-of-00002", "random-00000-of-00001"]
LAYOUTS = {
    "files": tables("my_train_file.jsonl", "my_train2.jsonl", "valid.jsonl", "a-testing.jsonl"),
    "folders": tables("x/train/0.jsonl", "x/dev_1/0.jsonl", "x/dev_2/0.jsonl", "x/other.jsonl"),
    "shards": {f"data/{name}.parquet": parquet(file=[name]) for name in SHARDS},
    "card": {"README.md": CARD}
    | tables("en/a.jsonl", "en/b.jsonl", "en/c/d/0.jsonl", "fr/train.jsonl", "fr/test.jsonl"),
    "classes": pictures("train/ant/0.png", "train/cat/0.png", "test/cat/0.png", "test/dog/0.png"),
    "jsonl": pictures("train/a.png", "train/x/b.png", "train/extra.png", "test/c.png")
    | described("train/metadata.jsonl", "x/b.png", "a.png", "a.png")
    | described("test/metadata.jsonl", "c.png"),
    "csv": pictures("a.png", "b.png")
    | {"metadata.csv": b"in_file_name,n,out_file_name\nb.png,1,a.png\na.png,2,b.png\n"},
}


def expected(split):
    """Its rows, with each image as its file's bytes."""
    images = [name for name, kind in split.features.items() if isinstance(kind, datasets.Image)]
    for row in split.data.to_pylist():
        yield row | {name: Path(row[name]["path"]).read_bytes() for name in images}


for name, files in LAYOUTS.items():
    root = write_files(folder / name, files)
    for config in [None, "fr"] if name == "card" else [None]:
        for split, theirs in datasets.load_dataset(str(root), config).items():
            ours = fl.open(root, split=split, config=config)
            assert list(ours.schema) == theirs.column_names, (name, split)
            assert rows(ours) == list(expected(theirs)), (name, split)
            if "label" in theirs.features:
                assert ours.classes == theirs.features["label"].names
