"""Random generators that user code holds are seeded for each sample."""

import functools
import random

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader
from support import numbers

COUNT = 48
MODULE_RNG = np.random.default_rng(0)


class Holding:
    def __init__(self, random_value):
        self.transforms = [{"random_value": random_value}]

    def __len__(self):
        return COUNT

    def __getitem__(self, n):
        return {"n": n, "random_value": float(self.transforms[0]["random_value"]())}


class OnTheClass:
    R = np.random.RandomState(0)

    def __call__(self):
        return self.R.rand()


class Shadowing(OnTheClass):
    """As a transform of MONAI is after `set_random_state`."""

    def __init__(self):
        self.R = np.random.RandomState(1)


class InASlot:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random()

    def __call__(self):
        return self.rng.random()


class OnFirstUse:
    rng = None

    def __call__(self):
        self.rng = self.rng or np.random.default_rng()
        return self.rng.random()


def in_a_closure():
    rng = np.random.default_rng()
    return lambda: rng.random()


def deep_in_a_long_list():
    parts = [random.Random(n) for n in range(300)]
    return lambda: parts[-1].random()


RNG_OWNERS = {
    "python": lambda: random.Random(0).random,
    "numpy": lambda: np.random.default_rng(0).random,
    "philox": lambda: np.random.Generator(np.random.Philox(0)).random,
    "legacy": lambda: np.random.RandomState(0).rand,
    "legacy pcg": lambda: np.random.RandomState(np.random.PCG64(0)).rand,
    "torch": lambda: functools.partial(
        torch.rand, (), generator=torch.Generator(), dtype=torch.float64
    ),
    "module": lambda: lambda: MODULE_RNG.random(),
    "class": OnTheClass,
    "shadowing": Shadowing,
    "slot": InASlot,
    "first use": OnFirstUse,
    "closure": in_a_closure,
    "long list": deep_in_a_long_list,
}


def epochs(loader, field="random_value"):
    return [value for _ in range(2) for batch in loader for value in batch[field].tolist()]


def drop_in(dataset, workers):
    return DataLoader(dataset, 4, num_workers=workers, generator=torch.Generator().manual_seed(0))


def native(dataset, workers):
    return fl.Loader(fl.from_python(dataset), 4, workers=workers)


@pytest.mark.heavy
@pytest.mark.parametrize("load", [native, drop_in])
@pytest.mark.parametrize("owner", RNG_OWNERS.values(), ids=RNG_OWNERS)
def test_random_values_never_repeat_and_do_not_depend_on_the_workers(owner, load):
    randomized = epochs(load(Holding(owner()), 2))
    assert len(set(randomized)) == 2 * COUNT
    assert epochs(load(Holding(owner()), 0)) == randomized


def test_generators_that_were_seeded_alike_stay_alike_and_others_apart():
    image, mask, other = (np.random.default_rng(seed) for seed in (1, 1, 2))
    transform = lambda _: {"image": image.random(), "mask": mask.random(), "other": other.random()}  # noqa: E731
    for workers in (2, 0):
        (batch,) = fl.Loader(numbers(COUNT).map(transform), COUNT, workers=workers)
        assert batch["image"].tolist() == batch["mask"].tolist()
        assert len({*batch["image"], *batch["other"]}) == 2 * COUNT
    assert image.random() == np.random.default_rng(1).random()


def test_a_generator_from_worker_init_fn_is_seeded():
    def begin(_):
        torch.utils.data.get_worker_info().dataset.transforms[0]["random_value"] = random.Random(
            0
        ).random

    loader = DataLoader(Holding(None), 4, num_workers=2, worker_init_fn=begin)
    assert len(set(epochs(loader))) == 2 * COUNT


@pytest.mark.parametrize("load", [native, drop_in])
def test_the_initial_seed_fits_an_int64(load):
    seeds = epochs(load(Holding(lambda: torch.tensor(torch.initial_seed())), 1))
    assert len(set(seeds)) == 2 * COUNT


def test_collate_is_seeded_for_each_batch():
    held = random.Random()

    def collate(samples):
        randomized = [fl.rng().random(), torch.rand(()).item(), np.random.rand(), held.random()]
        return {"random_value": np.array(randomized)}

    def load(**options):
        return fl.Loader(numbers(COUNT), 4, collate=collate, **options)

    randomized = epochs(load())
    assert len(set(randomized)) == 2 * COUNT
    assert epochs(load(workers=0)) == randomized != epochs(load(seed=1))
    assert load().batch_at(1, epoch=1)["random_value"].tolist() == randomized[COUNT + 4 : COUNT + 8]
    assert not set(epochs(load(rank=0, world_size=2))) & set(epochs(load(rank=1, world_size=2)))


@pytest.mark.parametrize("executor", ["auto", "thread"])
@pytest.mark.parametrize("source", [list, iter])
def test_collate_gets_samples_whose_fields_differ(source, executor):
    items = [{"x": np.full(3, n)} | ({"box": [n]} if n % 7 == 6 else {}) for n in range(40)]
    loader = fl.Loader(fl.from_python(source(items)), 4, collate=list, executor=executor)
    np.testing.assert_equal([sample for batch in loader for sample in batch], items)


@pytest.mark.heavy
@pytest.mark.parametrize("load", [native, drop_in])
@pytest.mark.filterwarnings("ignore")
def test_monai_and_albumentations(load, monkeypatch):
    monkeypatch.setattr(torch.jit, "interface", lambda kind: kind, raising=False)
    import albumentations
    from monai import transforms
    from monai.data import ArrayDataset

    picture = np.arange(1 << 18, dtype=np.float32).reshape(1, 512, 512)
    keys = ["image", "mask"]
    monai = transforms.Compose([transforms.RandSpatialCropd(keys, 4), transforms.RandFlipd(keys)])
    crop = albumentations.Compose([albumentations.RandomCrop(4, 4)])

    def corner(transform):
        result = transform()
        assert np.array_equal(result["image"], result["mask"])
        return result["image"].min()

    pair = [transforms.Compose([transforms.RandSpatialCrop(4)]) for _ in keys]
    arrays = ArrayDataset([picture], pair[0], [picture], pair[1])
    for transform in (
        lambda: dict(zip(keys, arrays[0], strict=True)),
        lambda: monai(dict.fromkeys(keys, picture)),
        lambda: crop(image=picture[0], mask=picture[0]),
    ):
        dataset = Holding(functools.partial(corner, transform))
        randomized = epochs(load(dataset, 2))
        assert len(set(randomized)) == 2 * COUNT
        assert epochs(load(dataset, 0)) == randomized
