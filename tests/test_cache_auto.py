"""cache="auto", under the loader and under the drop-in DataLoader."""

import functools
import os
import time

import numpy as np
import pytest
import torch
from torchvision import datasets
from torchvision.transforms import v2

import feedline as fl
from cache_support import epoch, files_in
from feedline import ops
from feedline.torch import DataLoader
from support import Items, frozen, noise, numbers, photograph, write_files
from torch_support import epochs


def stage(size, seconds):
    """A transform that takes `seconds`, and leaves `size` bytes."""

    def transform(sample):
        time.sleep(seconds)
        return {"n": sample["n"], "data": noise(size, seed=int(sample["n"]))}

    transform.__name__ = f"to_{size}"
    return fl.pure(transform, version=1)


def choice(data, cache, **options):
    with fl.Loader(data, 10, cache=cache, prefetch_next_epoch=False, **options) as loader:
        assert [frozen(batch) for batch in loader] == epoch(data, 10, shuffle=False)[0]
        return loader.explain().partition("auto: ")[2].splitlines()[0].partition(";")[0]


@pytest.mark.heavy
def test_it_takes_the_place_that_saves_most_within_the_budget():
    data = numbers(40).map(stage(5000, 0.01), stage(100_000, 0.01), stage(400_000, 0.01))
    assert choice(data, fl.AutoCache(memory="100MB", disk=0)) == "samples after to_400000"
    assert choice(data, fl.AutoCache(memory="5MB", disk=0)) == "samples after to_100000"
    assert choice(data, fl.AutoCache(memory="400kB", disk=0)) == "samples after to_5000"


def test_it_stops_at_the_first_transform_that_may_be_random():
    first = stage(10, 0.004)
    later = stage(20, 0.01)
    for obstacle, why in [
        (lambda sample: sample | {"random_value": fl.rng().random()}, "<lambda> is not an fl.pure"),
        (fl.pure(dict), "dict is not an fl.pure with a version"),
    ]:
        data = numbers(10).map(first, obstacle, later)
        assert choice(data, "auto") == "samples after to_10"
        assert why in fl.Loader(data, 1, cache="auto").explain()
    items = fl.from_python(Items(10, lambda n: time.sleep(0.004)))
    assert choice(items, "auto") == "nothing"
    assert choice(items, fl.AutoCache(version=1)) == "samples after Items.__getitem__"


def test_it_leaves_alone_what_it_cannot_speed_up(tmp_path):
    small = fl.from_arrays({"image": noise(50, 8, 8)})
    for data in (small, small.map(ops.Cast("float32")), small.map(ops.RandomCrop(4))):
        assert choice(data, fl.AutoCache(dir=tmp_path)).startswith("nothing")
    assert files_in(tmp_path, "*.segment") == []


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_no_sample_misses_twice_not_even_those_that_were_measured(executor, tmp_path):
    def logged(sample):
        time.sleep(0.003)
        with (tmp_path / "log").open("a") as log:
            print(sample["n"], file=log)
        return sample

    data = numbers(60).map(fl.pure(logged, version=1))[10:40]
    misses = []
    for _ in range(2):
        cache = fl.AutoCache(dir=tmp_path, version=1)
        with fl.Loader(data, 5, shuffle=True, cache=cache, executor=executor, workers=2) as loader:
            assert len([*loader, *loader]) == 12
            misses.append(loader.stats()["cache"]["misses"])
    # The trial's samples are no misses, and it takes at least one.
    assert misses[0] < 30
    assert misses[1] == 0
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(10, 40))


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    """Decoding them takes far longer than any crop."""
    root = tmp_path_factory.mktemp("large")
    for number in range(12):
        (root / "ab"[number % 2]).mkdir(exist_ok=True)
        photograph(400, 500, number).save(root / "ab"[number % 2] / f"{number}.jpg", quality=95)
    return root


def test_the_training_recipe_keeps_its_pixels_for_later_runs(large_photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path))
    data = fl.open(large_photos).map(fl.recipes.imagenet_train(32))
    assert choice(data, "auto") == "samples after DecodeImage"
    assert "samples after DecodeImage" in fl.Loader(data, 1, cache="auto").explain()
    options = {"output": "torch", "device": "cpu", "prefetch_next_epoch": False}
    list(loader := fl.Loader(data, 4, cache="auto", **options))
    assert loader.stats()["cache"]["disk"]["hits"] == 12
    assert epoch(data, cache="auto", seed=1)[0] == epoch(data, seed=1)[0]


def test_a_dataset_with_a_cache_of_its_own_keeps_that(large_photos):
    data = fl.open(large_photos).cache().map(ops.DecodeImage())
    assert "auto:" not in fl.Loader(data, 1, cache="auto").explain()


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ([], {"num_workers": 2}),
        ([v2.ColorJitter(0.2)], {"num_workers": 2}),
        ([v2.ColorJitter(0.2)], {"num_workers": 0}),
    ],
    ids=["native", "workers", "inline"],
)
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_the_drop_in_gives_the_same_batches(large_photos, tmp_path, extra, options, tier):
    def loader(cache):
        torch.manual_seed(0)
        return DataLoader(dataset, 4, shuffle=True, cache=cache, **options)

    transforms = v2.Compose([v2.RandomResizedCrop(16), *extra, v2.PILToTensor()])
    dataset = datasets.ImageFolder(large_photos, transforms)
    expected = epochs(loader(None), 3)
    cached = loader(fl.AutoCache(dir=tmp_path) if tier == "disk" else fl.AutoCache(disk=0))
    assert epochs(cached, 3) == expected
    assert cached.stats()["cache"][tier]["hits"] >= 24
    assert f"{tier}: " in cached.explain()


def test_the_drop_in_says_when_it_cannot_cache(caplog):
    loader = DataLoader(np.arange(4), cache="auto")
    assert len([*loader, *loader]) == 8
    [warning] = caplog.messages
    assert "nothing is cached" in warning
    assert warning in loader.explain()
    for wrong in (True, "disk"):
        with pytest.raises(fl.ArgumentError, match="cache must be"):
            DataLoader([1], cache=wrong)


def fatal_first(sample, how):
    time.sleep(0.03)
    if sample["n"] == 0:
        os._exit(1) if how == "crash" else time.sleep(1.5)
    return sample


@pytest.mark.parametrize(
    ("how", "options"), [("crash", {"executor": "process"}), ("hang", {"timeout": 0.7})]
)
def test_a_fatal_sample_among_those_tried_costs_only_itself(how, options):
    data = numbers(12).map(fl.pure(functools.partial(fatal_first, how=how), version=1))
    options = {"on_error": "replace", "workers": 2, "shuffle": True, **options}
    with fl.Loader(data, 4, cache="auto", **options) as loader:
        assert sorted(n for batch in loader for n in batch["n"][batch.valid]) == [*range(1, 12)]
        assert "samples after fatal_first" in loader.explain()


def test_files_from_a_server_are_kept_even_if_that_saves_no_time(web, tmp_path):
    write_files(tmp_path, {"paths.txt": f"{web.url}/a.bin\n".encode() * 10, "a.bin": b"tiny"})
    data = fl.open(tmp_path / "paths.txt").map(ops.ReadFile(allow=web.url))
    assert choice(data, fl.AutoCache(dir=tmp_path, disk=1)) == "samples after ReadFile"
