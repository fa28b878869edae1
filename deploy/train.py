"""The training script that the manifests here run. Put your own in its place.

It runs alone or under torchrun, and goes on from its checkpoint when it is started again.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch import nn

import feedline as fl

SAVE_EVERY = 500


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="labelled images: a folder or a URL, packed or not")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file that all ranks see")
    parser.add_argument("--actors", type=int, default=0, help="the most Ray actors for each rank")
    parser.add_argument("--actor-cpus", type=int, default=4)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group()

    loader = fl.Loader(
        fl.open(args.data).map(fl.recipes.imagenet_train(args.size)),
        args.batch_size,
        # Each rank keeps its part of the data, so that its machine's cache has it next time.
        shuffle=fl.BlockShuffle(keep_blocks=True),
        cache="auto",
        executor=fl.ray.Workers(max=args.actors, cpus=args.actor_cpus) if args.actors else "thread",
        last="drop",
        output="torch",
        device=device,
    )
    model = torchvision.models.resnet18(num_classes=args.classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, device).items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if loader.rank == 0:
            draft = args.checkpoint.with_suffix(".draft")
            torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(args.checkpoint)

    synced = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for epoch in range(loader.epoch, args.epochs):
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(synced(batch["image"]), batch["label"]).backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                save()
        save()
        if loader.rank == 0:
            stats = loader.stats()
            actors = len(stats["remote"]["actors"]) if stats["remote"] else 0
            limit = stats["verdict"]["summary"]
            print(f"epoch {epoch + 1}: {actors} actors; the limit is {limit}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
