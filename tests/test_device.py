"""Batches on a device. Every test runs on the CPU, and on a GPU too if there is one."""

import collections
import itertools

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import ops
from feedline.torch import DataLoader
from support import MEAN, STD, noise, wait_until
from torch_support import LARGE, Numbers, Sharded, last_parts, plain

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


def on_cpu(batch, device):
    def back(value):
        if isinstance(value, list):
            return list(map(back, value))
        assert value.device.type == device
        assert value.is_contiguous()
        return plain(value.cpu())

    return {name: back(value) for name, value in batch.items()}, batch.indices.tolist()


def assert_same(dataset, device, **options):
    options |= {"shuffle": True, "output": "torch", "valid_field": "ok"}
    plain_loader = fl.Loader(dataset, 5, **options)
    loader = fl.Loader(dataset, 5, device=device, **options)
    for _ in range(2):
        assert [on_cpu(b, device) for b in loader] == [on_cpu(b, "cpu") for b in plain_loader]
    assert on_cpu(loader.batch_at(1), device) == on_cpu(plain_loader.batch_at(1), "cpu")
    return loader


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3)])
def test_normalize_on_the_device_gives_the_same_bits(device, dtype, layout, shape):
    images = noise(23, *shape)
    images[0] = np.arange(256).reshape(16, 16, *[1] * (len(shape) - 2))
    mean, std = (MEAN, STD) if len(shape) == 3 else (0.13, 0.31)
    normalize = ops.Normalize(mean, std, dtype=dtype, layout=layout)
    dataset = fl.from_arrays({"x": images, "y": np.arange(23)}).map(
        ops.RandomHorizontalFlip(), normalize
    )
    loader = assert_same(dataset.select(range(22)), device)
    assert "on the device: Normalize" in loader.explain()
    assert "Normalize" not in [stage["name"] for stage in loader.stats()["stages"]]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_ragged_images_and_images_from_callables(device, photos, executor):
    decoded = fl.open(photos).map(ops.DecodeImage())
    assert_same(decoded.map(ops.Normalize(MEAN, STD)), device)
    cropped = decoded.map(
        lambda sample: {"crop": sample["image"][:9, :9], "label": sample["label"]}
    )
    assert_same(cropped.map(ops.Normalize(MEAN, STD)), device, executor=executor)
    assert "; on the device" not in assert_same(decoded.map(ops.CenterCrop(9)), device).explain()


def test_a_callable_that_gives_no_pixels_is_an_error(device):
    dataset = fl.from_arrays({"n": np.arange(4)}).map(
        lambda _: {"image": np.ones((4, 4))}, ops.Normalize(0, 1)
    )
    with pytest.raises(fl.ArgumentError, match="Normalize needs one field of pixels"):
        list(fl.Loader(dataset, 2, output="torch", device=device))


@pytest.mark.parametrize(
    "resize", [ops.Resize((70, 50)), ops.Resize(24), ops.Resize(30, max_size=40)]
)
@pytest.mark.parametrize("mode", ["RGB", "GRAY"])
def test_a_resize_moves_to_the_device_only_where_asked(device, photos, resize, mode):
    dataset = fl.open(photos).map(ops.DecodeImage(mode=mode), resize, ops.Normalize(0, 1))
    loader = fl.Loader(dataset, 6, output="torch", device=device, device_resize=True)
    for ours, native in zip(loader, fl.Loader(dataset, 6, output="torch"), strict=True):
        assert type(ours["image"]) is type(native["image"])
        for a, b in zip(ours["image"], native["image"], strict=True):
            torch.testing.assert_close(a.cpu(), b, rtol=0, atol=2.01 / 255)
    assert "on the device: Resize > Normalize" in loader.explain()
    assert "on the device: Normalize" in assert_same(dataset, device).explain()


def test_the_batch_that_is_ahead_is_not_counted_and_never_stale(device):
    dataset = fl.from_arrays({"n": np.arange(40)})
    loader = fl.Loader(dataset, 4, shuffle=True, output="torch", device=device)
    for epoch, stop in [(0, 3), (5, 10), (6, 2), (6, 1), (2, 10)]:
        loader.set_epoch(epoch)
        for step, batch in enumerate(itertools.islice(loader, stop), 1):
            assert batch["n"].tolist() == batch.indices.tolist()
            assert loader.state_dict()["position"] == 4 * step % 40
            wait_until(lambda: loader.stats()["ready_batches"] > 1 or step > 7)  # noqa: B023
        assert loader._prefetcher._ahead is not None or stop in (1, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "device needs output='torch' or 'jax'"),
        ({"device": "nowhere", "output": "torch"}, "device='nowhere' cannot be used"),
        ({"device": "cuda:99", "output": "torch"}, "cannot be used"),
        ({"device_resize": True, "output": "torch"}, "needs output='torch' and a device"),
        ({"device": "cpu", "output": "torch", "device_resize": True}, "needs a Resize"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Loader(fl.from_arrays({"n": np.arange(4)}), 2, **options)


Parts = collections.namedtuple("Parts", "tensors other")


class Movable:
    def to(self, device):
        return torch.ones(1, device=device)


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_drop_in_moves_every_tensor(where):
    def collate(samples):
        return {"parts": Parts([tensor for tensor, _ in samples], Movable()), "name": "x"}

    batch = next(iter(DataLoader(Numbers(), 2, num_workers=1, collate_fn=collate, device=where)))
    assert [each.device.type for each in (*batch["parts"].tensors, batch["parts"].other)] == [
        where
    ] * 3
    assert batch["name"] == "x"


@pytest.mark.parametrize("workers", [0, 2])
def test_the_drop_in_resumes_from_what_was_yielded(device, workers):
    for dataset, part in [(Numbers(40, LARGE), -1), (Sharded(), 0)]:
        loader = DataLoader(dataset, 4, num_workers=workers, device=device)
        whole = [batch[part].tolist() for batch in loader]
        first = [batch[part].tolist() for batch in itertools.islice(loader, 3)]
        loader.load_state_dict(loader.state_dict())
        assert first + [batch[part].tolist() for batch in loader] == whole


def test_the_drop_in_keeps_its_buffer_full_while_a_batch_is_ahead(device):
    pulled = []
    sampler = (pulled.append(n) or n for n in range(30))
    loader = DataLoader(Numbers(30), None, sampler=sampler, num_workers=2, device=device)
    for step, _ in enumerate(itertools.islice(loader, 20), 1):
        assert len(pulled) == step + 4
        wait_until(lambda: loader.stats()["ready_batches"] > 0)


def test_a_subclass_may_have_a_device_of_its_own():
    class Own(DataLoader):
        def __init__(self):
            self.device = "meta"
            super().__init__(Numbers(), collate_fn=lambda rows: (rows[0][0], InPlace()))

    tensor, other = next(iter(loader := Own()))
    assert (loader.device, tensor.device.type) == ("meta", "cpu")
    other = next(iter(DataLoader(Numbers(), collate_fn=loader.collate_fn, device="meta")))[1]
    assert other.device.type == "meta"


class InPlace:
    def to(self, device):
        self.device = device


@NEEDS_GPU
def test_pin_memory_pins():
    batches = list(DataLoader(Numbers(40, LARGE), 4, num_workers=2, pin_memory=True))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    assert last_parts(batches) == list(range(40))


@NEEDS_GPU
def test_a_busy_stream_never_sees_a_batch_change():
    images = np.arange(200, dtype=np.uint8)[:, None, None] * np.ones((256, 256), np.uint8)
    dataset = fl.from_arrays({"image": images}).map(ops.Normalize(0, 1))
    work = torch.rand(4096, 4096, device="cuda")
    means = []
    for batch in fl.Loader(dataset, 4, output="torch", device="cuda"):
        work @ work
        means.append(batch["image"].mean((1, 2, 3)))
    assert (torch.cat(means) * 255).round().tolist() == list(range(200))
