"""Training, evaluating and resuming under the Hugging Face Trainer."""

import torch
from transformers import TrainingArguments

from feedline.transformers import Trainer
from ranks import Points, assert_each_once, join, rows

folder = join()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        self.seen = []

    def forward(self, n, x, return_loss=True):
        self.seen += rows({"n": n, "x": x})
        return {"loss": self.layer(x).square().mean(), "n": n}


def make(workers):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "use_cpu": True}
    options |= {"num_train_epochs": 2, "save_steps": 1, "report_to": [], "disable_tqdm": True}
    options |= {"dataloader_num_workers": workers, "ddp_backend": "gloo"}
    return Trainer(Model(), TrainingArguments(folder, **options), train_dataset=Points())


for workers in (0, 1):
    (trainer := make(workers)).train()
    whole = list(trainer.model.seen)
    weights = list(trainer.model.parameters())
    assert_each_once(whole[:24])
    assert_each_once(whole[24:])
    assert [n for n, _ in whole[:24]] != [n for n, _ in whole[24:]]
    assert trainer.callback_handler.train_dataloader.stats()["samples"] == 48
    assert trainer.predict(Points(45)).predictions.tolist() == list(range(45))
    assert "eval_loss" in trainer.evaluate(Points(45))
    for step in (5, 3, 1):
        (trainer := make(workers)).train(resume_from_checkpoint=str(folder / f"checkpoint-{step}"))
        assert trainer.model.seen == whole[8 * step :], step
        assert trainer.callback_handler.train_dataloader.stats()["samples"] == 48 - 8 * step
        assert all(map(torch.equal, weights, trainer.model.parameters()))

trainer.accelerator.save_state(own := folder / f"rank{trainer.args.process_index}")
assert (own / "dl_state_dict.bin").exists() == trainer.is_world_process_zero()


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"n": n, "x": torch.rand(4)} for n in torch.randperm(48).tolist())


trainer = make(1)
trainer.train_dataset = Shuffled()
trainer.args.max_steps = 6
trainer.args.dataloader_persistent_workers = True
trainer.train()
first = trainer.model.seen[:24]
second = trainer.model.seen[24:]
assert_each_once(first)
assert_each_once(second)
assert [n for n, _ in first] != [n for n, _ in second]
