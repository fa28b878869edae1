"""Two epochs under Lightning's Trainer and Fabric, and the same again from checkpoints."""

import os

import lightning
import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies.model_parallel import _setup_device_mesh

import feedline as fl
from feedline.torch import DataLoader
from ranks import Points, assert_each_once, join, of_all_ranks, rows

folder = join()
ranks = dist.get_world_size() if dist.is_initialized() else 1
steps = 48 // 4 // ranks


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.seen = []

    def training_step(self, batch, _):
        self.seen += rows(batch)
        return self.layer(batch["x"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def placement():
    if ranks == 1:
        return {"accelerator": "cpu"}
    return {
        "accelerator": "cpu",
        "devices": ranks,
        "strategy": "ddp",
        "plugins": [LightningEnvironment()],
    }


def fit(make, checkpoint=None):
    options = {"dirpath": folder, "filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1}
    saving = (
        []
        if checkpoint
        else [lightning.pytorch.callbacks.ModelCheckpoint(**options, enable_version_counter=False)]
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(saving)}
    trainer = lightning.Trainer(max_epochs=2, callbacks=saving, **quiet, **placement())
    trainer.fit(model := Model(), make(), ckpt_path=checkpoint)
    return model.seen, trainer.train_dataloader, list(model.parameters())


def drop_in(**options):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(Points(), 4, shuffle=True, generator=generator, native=False, **options)


def native():
    points = fl.from_arrays({"n": np.arange(48)})
    randomized = points.map(lambda sample: sample | {"x": fl.rng().random(4, np.float32)})
    return fl.Loader(randomized, 4, shuffle=True, output="torch")


for make in (lambda: drop_in(num_workers=1, persistent_workers=True), drop_in, native):
    lightning.seed_everything(0)
    whole, loader, weights = fit(make)
    half = len(whole) // 2
    assert_each_once(whole[:half])
    assert_each_once(whole[half:])
    assert [n for n, _ in whole[:half]] != [n for n, _ in whole[half:]]
    assert loader.stats()["samples"] == len(whole)
    assert getattr(loader, "native", False) is False
    for step in (2, steps, steps + 3):
        rest, _, resumed = fit(make, folder / f"step={step}.ckpt")
        assert rest == whole[4 * step :], step
        assert all(map(torch.equal, weights, resumed))


def by_epoch(make, checkpoint=None, **options):
    """The rows of a run that saves at the end of each epoch."""

    class Reloading(Model):
        def train_dataloader(self):
            return make()

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{epoch}", save_top_k=-1, enable_version_counter=False
    )
    options |= {"logger": False, "enable_progress_bar": False}
    options["enable_checkpointing"] = not checkpoint
    trainer = lightning.Trainer(
        max_epochs=3, callbacks=[] if checkpoint else [saving], **options, **placement()
    )
    trainer.fit(model := Reloading(), ckpt_path=checkpoint)
    return model.seen


for make, limit in [(native, 1.0), (native, 1), (drop_in, 1.0), (drop_in, 2)]:
    whole = by_epoch(make, limit_train_batches=limit)
    first = whole[: len(whole) // 3]
    second = whole[len(whole) // 3 :]
    assert first != second[: len(first)]
    assert by_epoch(make, folder / "epoch=0.ckpt", limit_train_batches=limit) == second
assert by_epoch(native, reload_dataloaders_every_n_epochs=1) == by_epoch(native)


class Unsized(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"n": n, "x": torch.full([4], n / 48)} for n in range(4 * steps))


class Sized(Unsized):
    def __len__(self):
        return 4 * steps


for make in (
    lambda: DataLoader(Unsized(), 4),
    lambda: DataLoader(Unsized(), 4, num_workers=1),
    lambda: DataLoader(Sized(), 4, num_workers=1),
    lambda: fl.Loader(fl.from_python(Unsized()), 4, world_size=1, output="torch"),
):
    whole = fit(make)[0]
    assert [n for n, _ in whole] == list(range(4 * steps)) * 2
    for step in (2, steps - 1, steps, steps + 3):
        assert fit(make, folder / f"step={step}.ckpt")[0] == whole[4 * step :], step

fabric = lightning.Fabric(**placement())
fabric.launch()
loader = fabric.setup_dataloaders(drop_in(num_workers=1))
for _ in range(2):
    assert_each_once([row for batch in loader for row in rows(batch)])

# After a restart, Fabric counts epochs from 0 again.
if ranks > 1:
    batches = map(rows, loader)
    next(batches)
    state = loader._dataloader.state_dict()
    expected = [list(batches), [batch["n"].tolist() for batch in loader]]
    loader = fabric.setup_dataloaders(drop_in(num_workers=1))
    loader._dataloader.load_state_dict(state)
    assert [list(map(rows, loader)), [batch["n"].tolist() for batch in loader]] == expected

    # Lightning's own launchers do not say how many ranks share the machine.
    shared = native().stats()["memory"]["budget"]
    del os.environ["LOCAL_WORLD_SIZE"]
    assert native().stats()["memory"]["budget"] == shared

    mesh = _setup_device_mesh(1, ranks, ranks, torch.device("cpu"))
    seen = [row for batch in native() for row in rows(batch)]
    assert of_all_ranks([seen]) == [seen] * ranks
    assert len(seen) == 48
