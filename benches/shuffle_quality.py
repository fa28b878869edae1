"""Trains the Fashion-MNIST example from shards that are sorted by class, under each shuffle."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import feedline as fl
from feedline import ops
from harness import FASHION_MNIST

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from fashion_mnist import GLOBAL_BATCH, accuracy, network

SHARDS = 30
GROUP_ROWS = 100
EPOCHS = 2
SEEDS = range(3)
# The default window would hold the whole dataset, and so be a full shuffle.
SHUFFLES = {
    "full": "full",
    "block, 12 MB window": fl.BlockShuffle(window="12MB"),
    "block, 5 MB window": fl.BlockShuffle(window="5MB"),
    "block, 1.5 MB window": fl.BlockShuffle(window="1.5MB"),
}


def write_shards(folder: Path) -> None:
    [everything] = fl.Loader(fl.open(Path(FASHION_MNIST, "train-images-idx3-ubyte.gz")), 60_000)
    for shard, rows in enumerate(np.split(np.argsort(everything["label"], kind="stable"), SHARDS)):
        images = pa.FixedShapeTensorArray.from_numpy_ndarray(everything["image"][rows])
        table = pa.table({"image": images, "label": everything["label"][rows]})
        pq.write_table(table, folder / f"{shard:02}.parquet", row_group_size=GROUP_ROWS)


def train(folder: Path, shuffle: object, seed: int) -> float:
    normalize = ops.Normalize(mean=0.286, std=0.353)
    data = fl.open(folder).map(ops.RandomHorizontalFlip(), normalize)
    loader = fl.Loader(data, GLOBAL_BATCH, shuffle=shuffle, seed=seed, output="torch")
    if seed == SEEDS[0]:
        print(*(line.strip() for line in loader.explain().splitlines() if " lanes" in line))
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW((model := network()).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, EPOCHS * len(loader))
    for batch in (batch for _ in range(EPOCHS) for batch in loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
        schedule.step()
    test_data = fl.open(Path(FASHION_MNIST, "t10k-images-idx3-ubyte.gz")).map(normalize)
    return round(100 * accuracy(model, fl.Loader(test_data, 500, output="torch")), 2)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_shards(Path(name))
        for title, shuffle in SHUFFLES.items():
            found = [train(Path(name), shuffle, seed) for seed in SEEDS]
            print(f"{title:22} mean {statistics.fmean(found):.2f}% of {found}", flush=True)


if __name__ == "__main__":
    main()
