"""Folders and Parquet files that Hugging Face's datasets wrote give the values that it reads."""

import sys
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

import feedline as fl
from feedline import ops

folder = Path(sys.argv[1])
rng = np.random.default_rng(0)
pictures = [Image.fromarray(rng.integers(0, 256, (9 + n, 12, 3), np.uint8)) for n in range(9)]
columns = {
    "image": pictures,
    "label": [n % 2 for n in range(9)],
    "ids": [[7] * n for n in range(9)],
}
features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
features = datasets.Features(features | {"ids": datasets.List(datasets.Value("int32"))})
theirs = datasets.Dataset.from_dict(columns, features)
theirs.to_parquet(folder / "train.parquet")
datasets.DatasetDict({"train": theirs}).save_to_disk(folder / "saved", num_shards={"train": 3})
# This leaves a cache file of other rows in the folder.
datasets.load_from_disk(folder / "saved/train").map(lambda row: {"label": 0})
assert list(folder.glob("saved/train/cache-*.arrow"))

for path in ("train.parquet", "saved/train", "saved"):
    data = fl.open(folder / path)
    assert (data.classes, data.schema["image"].kind) == (["cat", "dog"], "encoded_image")
    for ours, row in zip(data.map(ops.DecodeImage()), theirs, strict=True):
        assert (ours["image"] == np.asarray(row["image"])).all()
        assert (ours["label"], ours["ids"].tolist()) == (row["label"], row["ids"])
