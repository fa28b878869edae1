"""torchvision's datasets and transforms, run natively by the drop-in DataLoader."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, UnidentifiedImageError
from scipy import stats
from torch.utils import data
from torch.utils.data import default_collate
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline import ops
from feedline.torch import DataLoader
from feedline.torch._lowering import lower
from support import MEAN, STD, noise, photograph
from torch_support import epochs

ONE_LEVEL = 1 / 255 / min(STD) + 1e-5
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def folder(root, *transforms, **options):
    return datasets.ImageFolder(root, v2.Compose(transforms), **options)


def in_memory(kind, images, *transforms):
    """The dataset as its constructor leaves it, without the files."""
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, transform=v1.Compose(transforms))
    labels = np.arange(len(images)) % 10
    is_mnist = issubclass(kind, datasets.MNIST)
    dataset.data = torch.from_numpy(images) if is_mnist else images
    dataset.targets = torch.from_numpy(labels) if is_mnist else labels.tolist()
    return dataset


def compare(dataset, extent, tolerance, **options):
    """Feedline's batches against torch's. Returns the loader."""
    options = {"batch_size": 5, "shuffle": True} | options
    torch.manual_seed(0)
    expected = list(data.DataLoader(dataset, **options))
    torch.manual_seed(0)
    found = list(loader := DataLoader(dataset, **options))
    assert loader.stats()["native"] == extent, loader.explain()
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert [type(ours), *map(type, ours)] == [type(theirs), *map(type, theirs)]
        assert ours[0].is_contiguous()
        torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=tolerance)
        torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)
    return loader


DETERMINISTIC = {
    "v1": (
        [v1.Resize(36), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD)],
        2 * ONE_LEVEL,
    ),
    "v1 crop": ([v1.CenterCrop((50, 61)), v1.RandomHorizontalFlip(1), v1.ToTensor()], 1e-6),
    "v1 uint8": ([v1.CenterCrop(33), v1.RandomVerticalFlip(1), v1.PILToTensor()], 0),
    "v1 convert": (
        [v1.PILToTensor(), v1.Resize((20, 30)), v1.ConvertImageDtype(torch.float32)],
        2.01 / 255,
    ),
    "v1 floats": ([v1.ToTensor(), v1.Resize(30, max_size=40), v1.CenterCrop(24)], 2.01 / 255),
    "v2": ([v2.Resize(36), v2.CenterCrop(32), *TO_FLOAT, v2.Normalize(MEAN, STD)], 2 * ONE_LEVEL),
    "v2 tensor": ([v2.ToImage(), v2.Resize((30, 20)), *TO_FLOAT, v2.ToPureTensor()], 2.01 / 255),
    "nested": (
        [v1.Compose([torch.nn.Sequential(v2.CenterCrop(9), torch.nn.Identity())]), *TO_FLOAT],
        1e-6,
    ),
}
for number, crop in enumerate(
    kind.RandomCrop(size, padding, **options)
    for kind in (v1, v2)
    for size, padding, options in [
        ((16, 14), (1, 2, 3, 4), {"fill": (9, 8, 7)}),
        ((14, 12), (1, 2), {"padding_mode": "reflect"}),
    ]
):
    DETERMINISTIC[f"padding {number}"] = [v1.CenterCrop(10), crop, v1.PILToTensor()], 0
for kind in (v1, v2):
    for name, step, levels in [
        ("bicubic", kind.Resize(30, v1.InterpolationMode.BICUBIC), 2),
        ("nearest", kind.Resize(30, v1.InterpolationMode.NEAREST), 0),
        ("rotation", kind.RandomRotation((30, 30), expand=True, fill=(1, 2, 3)), 0),
        ("affine", kind.RandomAffine((9, 9), None, (0.9, 0.9), (4, 4), Image.BILINEAR), 1),
        ("jitter", kind.ColorJitter(contrast=(1.3, 1.3)), 0),
        ("grey", kind.Grayscale(), 0),
        ("blur", kind.GaussianBlur((3, 7), 1.5), 1),
        ("posterize", kind.RandomPosterize(3, 1), 0),
        ("solarize", kind.RandomSolarize(99, 1), 0),
        ("autocontrast", kind.RandomAutocontrast(1), 0),
        ("equalize", kind.RandomEqualize(1), 0),
        ("sharpness", kind.RandomAdjustSharpness(2, 1), 0),
        ("apply", kind.RandomApply([kind.RandomInvert(1), kind.RandomGrayscale(1)], 1), 0),
        ("choice", kind.RandomChoice([kind.RandomInvert(0), kind.RandomInvert(1)], [0, 1]), 0),
    ]:
        steps = [v1.CenterCrop(40), step, v1.PILToTensor()]
        DETERMINISTIC[f"{kind.__name__} {name}"] = steps, levels


@pytest.mark.parametrize("name", DETERMINISTIC)
@pytest.mark.parametrize("workers", [0, 2])
def test_deterministic_pipelines_give_torchvisions_pixels(photos, name, workers):
    transforms, tolerance = DETERMINISTIC[name]
    loader = compare(folder(photos, *transforms), "whole", tolerance, num_workers=workers)
    assert (loader.stats()["processes"], loader.stats()["python_fallbacks"]) == (None, 0)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (datasets.FashionMNIST, (28, 28)),
        (datasets.MNIST, (28, 28)),
        (datasets.CIFAR100, (32, 32, 3)),
    ],
)
def test_datasets_in_memory_are_lowered(kind, shape):
    images = noise(23, *shape)
    compare(in_memory(kind, images, v1.ToTensor(), v1.Normalize((0.3,), (0.4,))), "whole", 1e-6)
    compare(in_memory(kind, images, v1.PILToTensor()), "whole", 0, num_workers=2)
    compare(in_memory(kind, images, v1.CenterCrop(9), v1.Pad(1), v1.ToTensor()), "prefix", 0)


def test_real_fashion_mnist(fashion_mnist, tmp_path):
    (raw := tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for file in fashion_mnist.glob("*.gz"):
        datasets.utils.extract_archive(file, raw)
    dataset = datasets.FashionMNIST(tmp_path, train=False, transform=v1.ToTensor())
    compare(dataset, "whole", 1e-6, batch_size=512, num_workers=2)


def test_subsets_odd_indices_and_changed_lists(photos):
    dataset = folder(photos, v1.CenterCrop(9), v1.PILToTensor())
    compare(data.Subset(data.random_split(dataset, [20, 4])[0], np.arange(3, 17)), "whole", 0)
    compare(dataset, "whole", 0, shuffle=False, sampler=[-1, np.int64(3), torch.tensor(4), 0])
    with pytest.raises(IndexError, match="at dataset index 24"):
        list(DataLoader(dataset, 2, sampler=[1, 24], num_workers=1))
    loader = DataLoader(dataset, 50, num_workers=1)
    assert next(iter(loader))[0].shape == (24, 3, 9, 9)
    dataset.samples[:] = [(path, 7) for path, _ in dataset.samples[:3]]
    assert next(iter(loader))[1].tolist() == [7, 7, 7]
    dataset.transform = v1.Compose([v1.CenterCrop(4), v1.ToTensor()])
    assert next(iter(loader))[0].shape == (3, 3, 4, 4)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [v1, v2])
def test_random_pipelines_have_torchvisions_distribution(tmp_path, kind):
    """Red is the column and green the row, so a result's corners tell its crop and its flips."""
    rows, columns = np.mgrid[:120, :160]
    (tmp_path / "a").mkdir()
    Image.fromarray(np.dstack([columns, rows, rows]).astype("u1")).save(tmp_path / "a/ramp.png")
    flips = [kind.RandomHorizontalFlip(0.3), kind.RandomVerticalFlip(0.6), kind.PILToTensor()]
    for crop in (
        kind.RandomResizedCrop(16, (0.2, 0.9), (0.5, 1.5)),
        kind.RandomCrop(100, 8, padding_mode="edge"),
    ):
        measures = []
        for loader_class in (data.DataLoader, DataLoader):
            torch.manual_seed(0)
            loader = loader_class(folder(tmp_path, crop, *flips), 1500, sampler=[0] * 1500)
            images = next(iter(loader))[0].int()
            first = images[:, :2, 0, 0]
            last = images[:, :2, -1, -1]
            measures.append(torch.cat([first, last, last - first], 1).T)
        assert loader.stats()["native"] == "whole"
        for theirs, ours in zip(*measures, strict=True):
            assert stats.ks_2samp(theirs, ours).pvalue > 0.001


@pytest.mark.parametrize("kind", [v1, v2])
def test_policies_and_erasing_are_lowered_with_their_arguments(photos, kind):
    options = {"interpolation": v1.InterpolationMode.BILINEAR, "fill": 7}
    transforms = [
        kind.RandAugment(3, 5, **options),
        kind.TrivialAugmentWide(11),
        kind.AutoAugment(v1.AutoAugmentPolicy.SVHN),
        kind.ColorJitter(0.5, hue=0.1),
        v1.ToTensor(),
        kind.Normalize(MEAN, STD),
        kind.RandomErasing(0.3, value="random"),
    ]
    lowering = lower(folder(photos, *transforms))
    assert lowering.fallback_reason is None
    pillow = {"round_blends": True, "integer_autocontrast": True}
    assert lowering.ops[1:] == [
        ops.RandAugment(3, 5, interpolation="bilinear", fill=7, **pillow),
        ops.TrivialAugmentWide(11, **pillow),
        ops.AutoAugment("svhn", **pillow),
        ops.ColorJitter((0.5, 1.5), hue=(-0.1, 0.1), round_blends=True),
        ops.Normalize(MEAN, STD, scaling="divide"),
        ops.RandomErasing(0.3, value="random"),
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_torchvisions_way_of_mixing_in_collate_fn_is_lowered(photos, workers):
    mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
    dataset = folder(photos, v2.RandomResizedCrop(16), *TO_FLOAT, v2.ToPureTensor())

    def usual(batch):
        return mix(*data.default_collate(batch))

    def named(batch):
        return mix(*default_collate(batch))

    def reversed_first(batch):
        return mix(*default_collate(batch[::-1]))

    expected = next(iter(data.DataLoader(dataset, 8, collate_fn=named)))
    for collate, extent in [(usual, "whole"), (named, "whole"), (reversed_first, "prefix")]:
        batches = list(
            loader := DataLoader(dataset, 8, True, num_workers=workers, collate_fn=collate)
        )
        assert loader.stats()["native"] == extent
        assert type(batches[0]) is type(expected)
        assert [(own.dtype, own.shape) for own in batches[0]] == [
            (own.dtype, own.shape) for own in expected
        ]
        assert any((labels.max(1).values < 1).any() for _, labels in batches)


def test_lowered_random_values_do_not_depend_on_who_runs_them(photos):
    transforms = [
        v1.RandomResizedCrop(20),
        v1.RandomHorizontalFlip(),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
    ]

    def run(**options):
        torch.manual_seed(0)
        return epochs(DataLoader(folder(photos, *transforms), 5, True, **options))

    first = run()
    assert first[0] != first[1]
    assert run(num_workers=3) == run(num_workers=2, worker_init_fn=abs) == first
    assert run(num_workers=2, device="cpu") == first


def assert_tagged(image):
    assert type(image) is tv_tensors.Image
    return image


class Mirror(v1.RandomHorizontalFlip):
    def forward(self, image):
        return image.rotate(180)


def hooked():
    crop = v1.CenterCrop(8)
    crop.register_forward_hook(lambda module, inputs, image: image.rotate(90))
    return crop


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ([v1.Pad(1), v1.ToTensor()], "Pad: it has no native equivalent"),
        (
            [v1.Resize(8, v1.InterpolationMode.HAMMING), v1.ToTensor()],
            "hamming interpolation is not",
        ),
        ([v1.RandomApply([v1.Grayscale()], 1), v1.ToTensor()], "differ in their channels"),
        ([v1.RandomApply([v1.Pad(1)], 1), v1.ToTensor()], "Pad within it has no"),
        ([v1.ToTensor(), v1.Resize(8, antialias=False)], "always antialiases"),
        ([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(20)], "after Normalize"),
        ([v1.ToTensor(), v1.Normalize(120, 60)], "divide them by 255"),
        ([v2.ToImage(), v2.ToDtype(torch.float32)], "only scaling to float32"),
        ([v2.ToImage(), assert_tagged], "assert_tagged: it has no"),
        ([Mirror(), v1.ToTensor()], "Mirror: it is a subclass"),
        ([hooked(), v1.ToTensor()], "has been changed"),
    ],
)
def test_a_prefix_runs_natively_and_explain_says_what_stopped_it(photos, workers, rest, reason):
    loader = compare(folder(photos, v1.CenterCrop(16), *rest), "prefix", 1e-6, num_workers=workers)
    assert "native: decoding > CenterCrop" in loader.explain()
    assert "Python: " in loader.explain()
    assert reason in loader.explain()


def halve_labels(_):
    data.get_worker_info().dataset.target_transform = lambda label: label / 2


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"collate_fn": lambda rows: data.default_collate(rows[::-1])}, "collate_fn"),
        ({"worker_init_fn": halve_labels}, "worker_init_fn"),
        ({"multiprocessing_context": "spawn", "worker_init_fn": abs}, "worker_init_fn"),
    ],
)
def test_the_loaders_own_functions_are_still_called(photos, options, reason):
    dataset = folder(photos, v1.CenterCrop(16), v1.ToTensor())
    assert reason in compare(dataset, "prefix", 1e-6, num_workers=1, **options).explain()


def test_unusual_labels_go_through_python(photos):
    transforms = v1.CenterCrop(16), v1.ToTensor()
    compare(folder(photos, *transforms, target_transform=lambda label: label * 2.5), "prefix", 1e-6)
    dataset = folder(photos, *transforms)
    dataset.samples = [(path, label == 1) for path, label in dataset.samples]
    assert "not plain integers" in compare(dataset, "prefix", 1e-6).explain()


class Shifted(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + 1


class Shorter(datasets.ImageFolder):
    def __len__(self):
        return 7


class Described(datasets.ImageFolder):
    title = "photographs"

    def __init__(self, root, transform):
        super().__init__(root, transform)

    def describe(self):
        return self.title


def test_what_overrides_behaviour_is_never_lowered(photos):
    transform = v1.Compose([v1.Resize((9, 9)), v1.ToTensor()])
    assert (
        "Shifted overrides __getitem__" in compare(Shifted(photos, transform), "none", 0).explain()
    )
    assert "Shorter overrides __len__" in compare(Shorter(photos, transform), "none", 0).explain()
    grey = datasets.ImageFolder(
        photos, transform, loader=lambda path: Image.open(path).convert("L")
    )
    assert "a loader of its own" in compare(grey, "none", 0).explain()
    compare(Described(photos, transform), "whole", 2.01 / 255)


def test_native_false_gives_torchvisions_very_bits(photos):
    dataset = folder(photos, v1.Resize((9, 9)), v1.ToTensor())
    loader = DataLoader(dataset, 5, num_workers=2, native=False)
    assert "not native: native=False" in loader.explain()
    assert epochs(loader) == epochs(data.DataLoader(dataset, 5))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "worker_init_fn": abs}]
)
def test_damaged_files_behave_as_under_torchvision(photos, tmp_path, monkeypatch, options):
    root = shutil.copytree(photos, tmp_path / "photos")
    photograph(90, 90).save(path := root / "cat/00.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    dataset = folder(root, v1.CenterCrop(80), v1.ToTensor())
    with pytest.raises(OSError, match=r"truncated.*at dataset index 0"):
        list(DataLoader(dataset, 5, **options))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    loader = compare(dataset, "prefix" if len(options) == 2 else "whole", 1e-6, **options)
    assert loader.stats()["python_fallbacks"] == (len(options) < 2)
    path.write_bytes(b"no image")
    with pytest.raises(UnidentifiedImageError):
        list(DataLoader(dataset, 5, **options))


def test_images_of_different_sizes_fail_as_in_torch(photos):
    with pytest.raises(RuntimeError, match=r"equal size.*sample\[0\] is of shape"):
        list(DataLoader(folder(photos, v1.ToTensor()), 5, num_workers=2))
