"""Trains ResNet-50 and a 3D-UNet on a GPU, fed by Feedline, torch's DataLoader and DALI in turn.

GPU use is the rate of steps with a loader, over the rate on one batch that stays on the GPU. The
aim is 90%. With `--device cpu --steps 2 --batch 2`, it only tries the code.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

import feedline as fl
from feedline.torch import DataLoader
from harness import CORES, Settings, describe_machine, is_installed
from workloads import drop_in, images, unet3d

Batches = Iterator[tuple[Any, Any]]
AIM = 0.9


class UNet3D(nn.Module):
    """Of the shape of MLPerf's: five halvings, with instance norm."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            def layer(inputs: int, stride: int) -> list[nn.Module]:
                convolution = nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False)
                return [convolution, nn.InstanceNorm3d(outputs, affine=True), nn.ReLU(True)]

            return nn.Sequential(*layer(inputs, stride), *layer(outputs, 1))

        pairs = list(itertools.pairwise(widths))
        self.first = block(1, widths[0])
        self.last = nn.Conv3d(widths[0], 3, 1)
        self.downs = nn.ModuleList(block(a, b, 2) for a, b in pairs)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.joins = nn.ModuleList(block(2 * a, a) for a, _ in pairs[::-1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.first(x)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, join in zip(self.ups, self.joins, strict=True):
            x = join(torch.cat([up(x), skips.pop()], 1))
        return self.last(x)


def from_feedline(data: fl.Dataset, batch: int, device: str) -> Batches:
    options = {"shuffle": True, "last": "drop", "in_order": False, "output": "torch"}
    with fl.Loader(data, batch, device=device, **options) as loader:
        while True:
            yield from ((each["image"], each["label"]) for each in loader)


def from_data_loader(kind: Any, dataset: Any, batch: int, device: str, **options: Any) -> Batches:
    options |= {"device": device} if kind is DataLoader else {"pin_memory": device != "cpu"}
    options |= {"num_workers": CORES, "persistent_workers": True, "drop_last": True}
    loader = kind(dataset, batch, True, multiprocessing_context="fork", **options)
    while True:
        yield from ([part.to(device, non_blocking=True) for part in each] for each in loader)


def from_dali(recipe: Callable[[Any, bool], Any], batch: int, device: str) -> Batches:
    from nvidia.dali import fn, pipeline_def

    on_gpu = device != "cpu"
    number = torch.empty(0, device=device).device.index if on_gpu else None
    options = {"batch_size": batch, "num_threads": CORES, "device_id": number, "exec_dynamic": True}
    pipeline = pipeline_def(lambda: recipe(fn, on_gpu), **options)()
    pipeline.build()
    while True:
        yield [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]


def dali_images(settings: Settings, fn: Any, on_gpu: bool) -> Any:
    paths, labels = map(list, zip(*images.files(settings), strict=True))
    encoded, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
    crop = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3]}
    image = fn.decoders.image_random_crop(encoded, device="mixed" if on_gpu else "cpu", **crop)
    image = fn.resize(image, size=[images.SIZE] * 2, antialias=True)
    mean, std = ([255 * value for value in values] for values in (images.MEAN, images.STD))
    image = fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=fn.random.coin_flip())
    return image, label.gpu() if on_gpu else label


def dali_volumes(folder: Path, fn: Any, on_gpu: bool) -> Any:
    """The crop is found on the CPU, with cached boxes, and the rest is done on the GPU."""
    from nvidia.dali import types

    image, label = (
        fn.readers.numpy(
            files=sorted(map(str, folder.glob(f"*_{part}.npy"))), shuffle_after_epoch=True
        )
        for part in "xy"
    )
    boxes = {"foreground_prob": 0.4, "k_largest": 2, "cache_objects": True, "format": "start_end"}
    start, end = fn.segmentation.random_object_bbox(label, background=0, **boxes)
    shape = [1, *[unet3d.SIZE] * 3]
    place = {"roi_start": start, "roi_end": end, "crop_shape": shape}
    anchor = fn.cast(fn.roi_random_crop(label, **place), dtype=types.INT32)
    flips = {
        axis: fn.random.coin_flip(probability=1 / 3)
        for axis in ("depthwise", "vertical", "horizontal")
    }

    def crop(volume: Any) -> Any:
        volume = fn.slice(
            volume, start=anchor, shape=shape, axes=[0, 1, 2, 3], out_of_bounds_policy="pad"
        )
        return fn.flip(fn.reshape(volume.gpu() if on_gpu else volume, layout="CDHW"), **flips)

    def sometimes(low: float, high: float) -> Any:
        return fn.random.coin_flip(probability=0.1) * fn.random.uniform(range=[low, high])

    image = crop(image) * (1 + sometimes(0.7, 1.3))
    return fn.noise.gaussian(image, stddev=sometimes(0, 0.1)), crop(label)


def steps_a_second(model: nn.Module, batches: Batches, args: argparse.Namespace) -> float:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    on_gpu = args.device != "cpu"

    def run(steps: int) -> float:
        for inputs, targets in itertools.islice(batches, steps):
            with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
                outputs = model(inputs)
            targets = targets.reshape(len(outputs), *outputs.shape[2:]).long()
            nn.functional.cross_entropy(outputs.float(), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize(args.device)
        return time.perf_counter()

    started = run(args.steps // 2)  # Long enough to use up what was prefetched at the start.
    return args.steps / (run(args.steps) - started)


def compare(
    name: str, model: nn.Module, loaders: dict[str, Callable[[], Batches]], args: Any
) -> None:
    if not is_installed("nvidia.dali"):
        del loaders["DALI"]
    model = model.to(args.device)
    shares = {title: [] for title in loaders}
    resident = next(loaders["Feedline"]())
    for _ in range(args.rounds):
        ceiling = steps_a_second(model, itertools.repeat(resident), args)
        for title, make in loaders.items():
            shares[title].append(steps_a_second(model, make(), args) / ceiling)
    print(f"\n{name}: {ceiling * len(resident[0]):,.0f} samples/s with no loader\n")
    for title, found in shares.items():
        share = statistics.median(found)
        print(f"{title:20}{share:7.1%} GPU use{'' if share >= AIM else f', below {AIM:.0%}'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an image folder, for ResNet-50")
    parser.add_argument("--kits19", type=Path, help="label volumes, for the 3D-UNet")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=256, help="of images")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.data or args.kits19):
        parser.error("give an image folder, --kits19, or both")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu --steps 2 --batch 2 tries the code")
    torch.backends.cudnn.benchmark = True
    print(
        describe_machine(), torch.cuda.get_device_name(args.device) if args.device != "cpu" else ""
    )
    settings = Settings(args.data, Path(), 100 * args.batch, args.kits19)
    baseline = torch.utils.data.DataLoader
    if args.data:
        native = images.repeated(settings).map(fl.recipes.imagenet_train(images.SIZE))
        folder = drop_in.image_folder(settings)
        place = (args.batch, args.device)
        loaders = {
            "Feedline": lambda: from_feedline(native, *place),
            "Feedline, drop-in": lambda: from_data_loader(DataLoader, folder, *place),
            "torch": lambda: from_data_loader(baseline, folder, *place),
            "DALI": lambda: from_dali(functools.partial(dali_images, settings), *place),
        }
        model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
        compare("ResNet-50", model, loaders, args)
    if args.kits19:
        with tempfile.TemporaryDirectory(prefix="feedline-bench-") as name:
            unet3d.make_data(settings._replace(scratch=(scratch := Path(name))))
            volumes = fl.open(scratch)
            place = (unet3d.BATCH, args.device)
            native = volumes.select(list(range(len(volumes))) * unet3d.REPEATS).map(
                fl.recipes.unet3d_train()
            )
            reference = unet3d.Reference(scratch, unet3d.REPEATS, has_boxes=True)
            loaders = {
                "Feedline": lambda: from_feedline(native, *place),
                "torch, given boxes": lambda: from_data_loader(
                    baseline, reference, *place, in_order=False
                ),
                "DALI": lambda: from_dali(functools.partial(dali_volumes, scratch), *place),
            }
            widths = (1, 2) if args.device == "cpu" else (32, 64, 128, 256, 320, 320)
            compare("3D-UNet", UNet3D(widths), loaders, args)


if __name__ == "__main__":
    main()
