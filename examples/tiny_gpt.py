"""Trains a tiny GPT on a weighted mix of Python's library and its documentation.

It trains twice: once without a break, and once on two ranks that stop halfway, after which one
rank resumes with the same global batch. Every step of both runs has the same tokens.

    python examples/tiny_gpt.py

It needs torch and tokenizers.
"""

import argparse
import hashlib
import itertools
import json
import os
import pydoc_data.topics
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn

import feedline as fl

END = "<|endoftext|>"
VOCABULARY = 512
LENGTH = 64
WIDTH = 64
HEADS = 4
GLOBAL_BATCH = 16
WEIGHTS = {"code": 0.7, "prose": 0.3}

# A digest of each row of tokens, and the loss.
Step = tuple[list[str], float]


def write_corpora(folder: Path) -> None:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    code = [part for path in modules for part in path.read_text("utf-8").split("\n\n\n")]
    prose = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    for name, texts in {"code": code, "prose": prose}.items():
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        code + prose, VOCABULARY, show_progress=False, special_tokens=[END]
    )
    tokenizer.save(str(folder / "tokenizer.json"))


def mixed_rows(folder: Path) -> fl.Dataset:
    tokenize = fl.ops.Tokenize(folder / "tokenizer.json", eos=END)
    corpora = [fl.open(folder / f"{name}.jsonl").map(tokenize) for name in WEIGHTS]
    packed = [corpus.pack_sequences(LENGTH, "best_fit", shift_labels=True) for corpus in corpora]
    return fl.mix(packed, weights=list(WEIGHTS.values()), length=10_000)


class TinyGPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(
        self, input_ids: Tensor, labels: Tensor, position_ids: Tensor, segment_ids: Tensor
    ) -> Tensor:
        """The loss. A token attends only to the earlier ones of its own document."""
        visible = (segment_ids[:, :, None] == segment_ids[:, None]).tril()
        state = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            state = block(state, ~visible.repeat_interleave(HEADS, 0))
        # A fixed divisor makes the gradient the same on any number of ranks.
        total = nn.functional.cross_entropy(self.head(state).mT, labels, reduction="sum")
        return total / labels.numel()


def of_all_ranks(batch: fl.Batch, loss: Tensor) -> Step:
    own = [hashlib.sha256(row.numpy()).hexdigest() for row in batch["input_ids"]], loss.item()
    parts = [own]
    if dist.is_initialized():
        dist.all_gather_object(parts := parts * dist.get_world_size(), own)
    rows, losses = zip(*parts, strict=True)
    # The ranks take the rows of a global batch in turn.
    return list(itertools.chain(*zip(*rows, strict=True))), sum(losses) / len(losses)


def train(folder: Path, name: str, until: int, ranks: int = 1) -> list[Step]:
    """Resumes from the checkpoint `name`, if there is one. Returns all steps so far."""
    loader = fl.Loader(mixed_rows(folder), GLOBAL_BATCH // ranks, shuffle=True, output="torch")
    torch.manual_seed(0)
    model = TinyGPT()
    checkpoint = folder / f"{name}.pt"
    steps = []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        steps = saved["steps"]
        for key, part in parts.items():
            part.load_state_dict(saved[key])
    synced = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(batches, until - len(steps)):
        optimizer.zero_grad()
        (loss := synced(**batch)).backward()
        optimizer.step()
        steps.append(of_all_ranks(batch, loss))
    if loader.rank == 0:
        torch.save(
            {key: part.state_dict() for key, part in parts.items()} | {"steps": steps}, checkpoint
        )
        print(
            f"{name}, world size {ranks}: loss "
            f"{steps[0][1]:.3f} at first, {steps[-1][1]:.3f} at step {until}"
        )
    return steps


def train_as_rank(rank: int, folder: Path, until: int) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = "2"  # As torchrun does: ranks share the machine.
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    dist.init_process_group("gloo", (folder / "ranks").as_uri(), rank=rank, world_size=2)
    train(folder, "resumed", until, ranks=2)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    steps = max(parser.parse_args().steps, 2)
    with tempfile.TemporaryDirectory() as scratch:
        # The corpora last only for this run, and so should their indexes and tokens.
        os.environ["FEEDLINE_CACHE_DIR"] = f"{scratch}/cache"
        write_corpora(folder := Path(scratch))
        unbroken = train(folder, "unbroken", steps)
        torch.multiprocessing.spawn(train_as_rank, (folder, steps // 2), 2)
        resumed = train(folder, "resumed", steps)
    same = sum(a[0] == b[0] for a, b in zip(unbroken, resumed, strict=True))
    print(f"{same} of {steps} steps had the same tokens")
    sys.exit(same != steps)


if __name__ == "__main__":
    main()
