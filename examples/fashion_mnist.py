"""Trains a small convolutional network on Fashion-MNIST, alone or as several gloo ranks.

    python examples/fashion_mnist.py
    python examples/fashion_mnist.py --ranks 2
    python examples/fashion_mnist.py --slow-class 6 --out-of-order

The data is the four IDX files, which Debian's dataset-fashion-mnist package installs.
"""

import argparse
import functools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl
from feedline import ops

GLOBAL_BATCH = 128
SLOW_SECONDS = 0.02


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(block(1, 16), block(16, 32), *head).to(memory_format=torch.channels_last)


def accuracy(model: nn.Module, loader: fl.Loader) -> float:
    """Padding keeps the ranks in step, and `valid` keeps it out of the count."""
    counts = torch.zeros(2, dtype=torch.int64)
    with torch.no_grad():
        for batch in loader:
            right = model(batch["image"]).argmax(1) == batch["label"]
            counts += torch.stack([right[batch.valid].sum(), batch.valid.sum()])
    if dist.is_initialized():
        dist.all_reduce(counts)
    return float(counts[0] / counts[1])


def delay(slow_class: int, sample: dict[str, Any]) -> dict[str, Any]:
    """Stands for a class whose files are large or far away."""
    if sample["label"] == slow_class:
        time.sleep(SLOW_SECONDS)
    return sample


def train(args: argparse.Namespace) -> None:
    folder = args.data
    epochs = args.epochs
    ranks = args.ranks
    normalize = ops.Normalize(mean=0.286, std=0.353)
    train_data = fl.open(folder / "train-images-idx3-ubyte.gz")
    train_data = train_data.map(ops.RandomHorizontalFlip(), normalize)
    if args.slow_class is not None:
        train_data = train_data.map(fl.pure(functools.partial(delay, args.slow_class)))
    test_data = fl.open(folder / "t10k-images-idx3-ubyte.gz").map(normalize)
    # Each loader finds its rank from torch.distributed.
    order = {"shuffle": True, "seed": args.seed, "in_order": not args.out_of_order}
    # The only Python code is `delay`, which is thread-safe, and threads are added while it waits.
    options = {"output": "torch", "executor": "thread", **order}
    loader = fl.Loader(train_data, GLOBAL_BATCH // ranks, **options)
    test_loader = fl.Loader(test_data, 500, output="torch")

    torch.manual_seed(args.seed)
    model = network()
    synced = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(loader))
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(synced(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
        result = accuracy(model, test_loader)
        if loader.rank == 0:
            overtaken = loader.stats()["slow"]["overtaken"]
            note = f", {overtaken:,} samples overtaken so far" if args.out_of_order else ""
            print(f"epoch {epoch + 1}: test accuracy {result:.2%}{note}", flush=True)


def train_as_rank(rank: int, args: argparse.Namespace, meeting_point: Path) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = str(args.ranks)  # As torchrun does: ranks share the machine.
    torch.set_num_threads(max(torch.get_num_threads() // args.ranks, 1))
    dist.init_process_group("gloo", meeting_point.as_uri(), rank=rank, world_size=args.ranks)
    train(args)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slow-class", type=int, help="a label whose samples take 20 ms each")
    parser.add_argument("--out-of-order", action="store_true", help="let other samples overtake")
    args = parser.parse_args()
    if args.ranks == 1:
        train(args)
        return
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train_as_rank, (args, Path(scratch, "ranks")), args.ranks)


if __name__ == "__main__":
    main()
