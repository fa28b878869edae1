"""Trains on Fashion-MNIST with Ray Train, stops in mid-epoch, and resumes with fewer workers.

    ray start --head
    python examples/ray_train.py

Each loader finds its rank from the process group that Ray has set up. The data and `--storage`
must be where all nodes see them.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

import feedline as fl
from feedline import ops

GLOBAL_BATCH = 256


def work(config: dict[str, Any]) -> None:
    """One rank's part of the epoch: up to `stop`, and from the checkpoint `start` if it has one."""
    data = config["data"]
    ranks = train.get_context().get_world_size()
    loader = fl.Loader(data, GLOBAL_BATCH // ranks, shuffle=True, output="torch")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    # How often each sample has come, which only serves to show that the resume is exact.
    before = torch.zeros(len(data))
    seen = torch.zeros(len(data))
    if config["start"] is not None:
        with config["start"].as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        before = saved["seen"]

    synced = prepare_model(model, move_to_device=False)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(synced(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        seen.index_add_(0, batch.indices, batch.valid.float())
        if step == config["stop"]:
            break

    torch.distributed.all_reduce(seen)
    seen += before
    metrics = {"loss": loss.item(), "once": int((seen == 1).sum()), "samples": len(data)}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if loader.rank == 0:  # In order, the loader's state is the same on every rank.
            parts = {"model": model, "optimizer": optimizer, "loader": loader}
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"seen": seen}, Path(folder, "state.pt"))
            checkpoint = train.Checkpoint.from_directory(folder)
        train.report(metrics, checkpoint=checkpoint)


def run(ranks: int, storage: str, **config: Any) -> Any:
    result = TorchTrainer(
        work,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=ranks),
        run_config=train.RunConfig(name=f"on-{ranks}", storage_path=storage),
    ).fit()
    loss, once, samples = (result.metrics[name] for name in ("loss", "once", "samples"))
    print(f"world size {ranks}: loss {loss:.2f}; {once:,} of {samples:,} samples have come once")
    return result.checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--address", default="auto", help="the cluster")
    parser.add_argument("--storage", help="a folder or URL for checkpoints, new for each run")
    parser.add_argument("--workers", type=int, nargs=2, default=[2, 1], metavar=("FIRST", "THEN"))
    args = parser.parse_args()
    ray.init(args.address, logging_level="ERROR")
    # A dataset is pickled as the way to open it, so each worker reads the files itself.
    data = fl.open(args.data / "train-images-idx3-ubyte.gz")
    data = data.map(ops.RandomHorizontalFlip(), ops.Normalize(0.286, 0.353))
    first, then = args.workers
    with tempfile.TemporaryDirectory() as scratch:
        storage = args.storage or scratch
        checkpoint = run(first, storage, data=data, start=None, stop=100)
        run(then, storage, data=data, start=checkpoint, stop=None)


if __name__ == "__main__":
    main()
