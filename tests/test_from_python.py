"""Datasets made of Python objects."""

import collections
import pickle

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

import feedline as fl
from support import Items, frozen, keys, uneven

Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("item", "fields", "expected"),
    [
        ({"a": 1, "b": "text"}, None, {"a": 1, "b": "text"}),
        ((1, 2.5), None, {"0": 1, "1": 2.5}),
        ([1, 2.5], ["a", "b"], {"a": 1, "b": 2.5}),
        (Point(1, 2), None, {"x": 1, "y": 2}),
        ("text", None, {"value": "text"}),
        ([1, 2, 3], ["tokens"], {"tokens": [1, 2, 3]}),
        ([1], ["tokens"], {"tokens": [1]}),
        ((1,), ["a"], {"a": 1}),
    ],
)
def test_items_become_named_fields(item, fields, expected):
    assert fl.from_python([item], fields=fields)[0] == expected


def test_a_torch_dataset_gives_what_torchs_loader_gives():
    source = torch.utils.data.TensorDataset(torch.randn(10, 3), torch.arange(10))
    loader = fl.Loader(fl.from_python(source, fields=["x", "y"]), 4, output="torch")
    for ours, (x, y) in zip(loader, torch.utils.data.DataLoader(source, 4), strict=True):
        torch.testing.assert_close(dict(ours), {"x": x, "y": y}, rtol=0, atol=0)


def test_native_ops_follow(photos):
    transforms = [fl.ops.Resize((20, 24)), fl.ops.Normalize(0.5, 0.5)]
    ours = fl.from_python(ImageFolder(photos), fields=["image", "label"]).map(transforms)
    native = fl.open(photos).map(fl.ops.DecodeImage(), transforms)
    assert frozen(fl.Loader(ours, 8).batch_at(1)) == frozen(fl.Loader(native, 8).batch_at(1))


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda count: [0] * count])
def test_later_transforms_cannot_change_the_object(make):
    def add_one(sample):
        sample["x"][0] += 1
        return sample

    items = [{"x": make(2)} for _ in range(4)]
    for data in (fl.from_python(items).map(add_one), fl.from_python(items)):
        for batch in fl.Loader(data, 2):
            batch["x"][0][1] += 1
    assert [list(item["x"]) for item in items] == [[0, 0]] * 4


def test_random_items_are_reproducible():
    def random_values(**options):
        return [frozen(batch) for batch in fl.Loader(uneven(30), 4, **options)]

    assert random_values(workers=0) == random_values(workers=5) != random_values(seed=1)


def test_it_is_a_dataset_like_any_other():
    data = pickle.loads(pickle.dumps(fl.from_python(range(100, 110), sizes=range(10))[2::3]))
    assert (keys(data), [sample["value"] for sample in data]) == (["2", "5", "8"], [102, 105, 108])
    assert data.schema == {"value": fl.Field("array", "int64", ())}
    assert len(fl.concat([data, fl.from_python([])])) == 3


def test_an_error_names_the_item():
    with pytest.raises(
        fl.SampleError, match=r"Items\.__getitem__ failed on item 2 of Items"
    ) as caught:
        list(fl.Loader(fl.from_python(Items(4, lambda n: 1 / (n - 2))), 2))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    data = fl.from_python([(1, 2, 3)] * 4, fields=["a", "b"])
    with pytest.raises(fl.SampleError, match=r"3 parts, but fields names 2$"):
        list(fl.Loader(data, 2, on_error="replace"))


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("obj", "options", "message"),
    [
        (7, {}, "__len__ and __getitem__, or an iterable"),
        (Stream(), {"sizes": [1]}, "requires a map-style dataset"),
        ({"x": np.zeros(3)}, {}, "from_arrays"),
        ("folder", {}, "try open"),
        ([1], {"fields": "ab"}, "list of strings"),
        ([1], {"fields": ["a", "a"]}, "different names"),
        ([1], {"sizes": [1, 2]}, "each of the 1 items"),
        ([1], {"sizes": [-1]}, "at least 0"),
        ([1], {"sizes": ["large"]}, "must be numbers"),
    ],
)
def test_what_has_no_items_by_number_is_refused(obj, options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.from_python(obj, **options)
