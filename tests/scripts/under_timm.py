"""A small model trained from timm's create_loader, with its prefetcher and its mixup."""

import sys

import timm
import torch
from timm.data import FastCollateMixup, ImageDataset, create_loader

import feedline.torch

model = timm.create_model("test_resnet", num_classes=24)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
dataset = ImageDataset(sys.argv[2])
dataset.reader.samples = [(path, n) for n, (path, _) in enumerate(dataset.reader.samples)]
mixup = FastCollateMixup(mixup_alpha=5.0, label_smoothing=0.0, num_classes=24)
options = {"device": torch.device("cpu"), "num_workers": 2, "persistent_workers": False}

with feedline.torch.patch():
    loader = create_loader(
        dataset, 128, 6, True, auto_augment="rand-m9", collate_fn=mixup, **options
    )
for mixes in (True, False):
    loader.mixup_enabled = mixes
    total = torch.zeros(24)
    for images, targets in loader:
        torch.nn.functional.cross_entropy(model(images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert (targets.max() < 1) == mixes
        total += targets.sum(0)
    torch.testing.assert_close(total, torch.ones(24))
assert loader.loader.stats()["samples"] == 48

baseline = create_loader(dataset, 128, 5, **options)
with feedline.torch.patch():
    ours = create_loader(dataset, 128, 5, **options)
torch.testing.assert_close(list(ours), list(baseline), rtol=0, atol=0)
assert ours.loader.stats()["samples"] == 24
