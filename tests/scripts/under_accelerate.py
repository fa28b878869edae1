"""Training under Accelerate: sharding, gradient syncs, metrics and checkpoints."""

from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from torch.utils import data

import feedline as fl
from feedline.accelerate import prepare, skip_first_batches
from feedline.torch import DataLoader
from ranks import Points, assert_each_once, join, of_all_ranks, rows

folder = join()


def start(make, seedable=False):
    config = DataLoaderConfiguration(
        use_seedable_sampler=seedable, data_seed=1 if seedable else None
    )
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, dataloader_config=config)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return accelerator, *prepare(accelerator, model, optimizer, make())


def save(accelerator, path):
    """Ranks that write one file together can tear it, so one alone must."""
    with mock.patch("torch.save", wraps=torch.save) as saving:
        accelerator.save_state(path)
    written = of_all_ranks([call.args[1].name for call in saving.call_args_list])
    assert written.count("dl_state_dict.bin") == 1, written


def train(accelerator, model, optimizer, loader, epochs, saves=()):
    seen = []
    syncs = []
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).square().mean())
                syncs.append(accelerator.sync_gradients)
                optimizer.step()
                optimizer.zero_grad()
            seen += rows(batch)
            if len(syncs) in saves:
                save(accelerator, folder / str(len(syncs)))
    return seen, syncs


def shuffled():
    return DataLoader(Points(), 4, True, num_workers=1)


def sharded():
    return DataLoader(Points(), 4, sampler=data.DistributedSampler(Points()))


def native():
    points = fl.from_arrays({"n": np.arange(48)})
    randomized = points.map(lambda sample: sample | {"x": fl.rng().random(4, np.float32)})
    return fl.Loader(randomized, 4, shuffle=True, output="torch")


for make, seedable in [(shuffled, False), (shuffled, True), (sharded, False), (native, False)]:
    torch.manual_seed(0)
    *parts, loader = start(make, seedable)
    whole, syncs = train(*parts, loader, 3, saves=(2, 6, 9))
    for epoch in range(3):
        assert_each_once(whole[24 * epoch :][:24])
    assert [n for n, _ in whole[:24]] != [n for n, _ in whole[24:48]]
    assert syncs == [False, False, False, True, False, True] * 3
    assert loader.stats()["samples"] == 72
    for step in (2, 6, 9):
        torch.manual_seed(step)
        *parts, loader = start(make, seedable)
        parts[0].load_state(folder / str(step))
        assert train(*parts, loader, 3 - step // 6)[0] == whole[4 * step :], (make, seedable, step)

# A rank that has left the saving to another still loads, and the main one can save alone.
for make in (sharded, native):
    accelerator, *parts, loader = start(make)
    whole, _ = train(accelerator, *parts, loader, 2, saves=(2,))
    accelerator.load_state(folder / "2")
    assert [n for n, _ in train(accelerator, *parts, loader, 1)[0]] == [n for n, _ in whole[8:24]]
    if accelerator.is_main_process:
        accelerator.save_state(folder / make.__name__)
    accelerator.wait_for_everyone()
    assert (folder / make.__name__ / "dl_state_dict.bin").exists()

# Here each rank passes for the first of a node with its own disk.
accelerator.project_configuration.save_on_each_node = True
with mock.patch.object(Accelerator, "is_local_main_process", True):
    accelerator.save_state(own := folder / f"node{accelerator.process_index}")
assert (own / "dl_state_dict.bin").exists()

runs = []
for skipped in (0, 4):
    torch.manual_seed(0)
    *parts, loader = start(shuffled)
    rest = skip_first_batches(loader, skipped)
    assert len(rest) == 6 - skipped
    runs.append(train(*parts, rest, 1)[0] + train(*parts, loader, 1)[0])
assert runs[1] == runs[0][16:]

accelerator, _, _, loader = start(lambda: DataLoader(Points(45), 4))
assert [n for batch in loader for n in accelerator.gather_for_metrics(batch["n"])] == list(
    range(45)
)

# The last step is uneven, leaves a rank empty, or is padded.
for count, last in [(45, "keep"), (41, "keep"), (45, "pad")]:
    points = fl.from_arrays({"n": np.arange(count)})
    tensors = []
    objects = []
    for batch in prepare(accelerator, fl.Loader(points, 4, last=last, output="torch")):
        found = accelerator.gather_for_metrics({"n": batch["n"], "loss": torch.tensor(1.0)})
        assert found["loss"].tolist() == [1.0, 1.0]
        tensors += found["n"].tolist()
        objects += accelerator.gather_for_metrics(batch["n"].tolist())
    assert sorted(tensors) == sorted(objects) == list(range(count))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(48))


accelerator, _, _, loader = start(lambda: DataLoader(Stream(), 4, num_workers=1))
assert sorted(of_all_ranks([n for batch in loader for n in batch.tolist()])) == list(range(48))
assert loader.stats()["samples"] == (48 if accelerator.is_main_process else 0)

with pytest.warns(UserWarning, match="replaces this DataLoader with torch's"):
    accelerator.prepare(shuffled())
with pytest.raises(fl.ArgumentError, match="would shard this DataLoader again"):
    accelerator.prepare(sharded())
with pytest.raises(fl.ArgumentError, match="2 processes cannot cover"):
    prepare(accelerator, fl.Loader(native().dataset, 4, rank=0, world_size=4))
# Accelerate's own prepare leaves a feedline.Loader to shard itself.
assert_each_once([row for batch in accelerator.prepare(native()) for row in rows(batch)])

mesh = ParallelismConfig(tp_size=2).get_device_mesh("cpu")
seen = [row for batch in prepare(accelerator, native()) for row in rows(batch)]
assert of_all_ranks([seen]) == [seen, seen]
assert sorted(n for n, _ in seen) == list(range(48))
