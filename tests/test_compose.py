"""Users' own image Datasets under the drop-in: the same bits with and without `native`."""

import io

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.torch import DataLoader
from support import MEAN, STD, Computed, encode, photograph

FILES = [
    encode(photograph(90, 120), quality=95),
    encode(photograph(150, 100, 1).convert("L"), progressive=True),
    encode(photograph(110, 110, 2), "PNG"),
    encode(photograph(100, 130, 3), "WEBP"),
    encode(photograph(12, 200, 4).convert("CMYK")),
    encode(photograph(100, 100, 5).convert("P"), "PNG"),
] * 3


def opened(index, mode="RGB"):
    return Image.open(io.BytesIO(FILES[index])).convert(mode)


def assert_same_bits(load, **options):
    """Returns the accelerated loader."""
    loaders = [
        DataLoader(
            Computed(len(FILES), load),
            6,
            num_workers=1,
            native=native,
            generator=torch.Generator().manual_seed(0),
            **options,
        )
        for native in (False, True)
    ]
    expected, found = map(list, loaders)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not loaders[0].stats()["events"]
    return loaders[1]


def to_floats():
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


TRANSFORMS = {
    "v1": [
        v1.RandomResizedCrop(32),
        v1.RandomHorizontalFlip(),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
    ],
    "v2": [
        v2.RandomResizedCrop((24, 40), interpolation=3),
        v2.RandomHorizontalFlip(0.3),
        *to_floats(),
        v2.Normalize(MEAN, STD),
    ],
    "no crop fits": [
        v1.RandomResizedCrop(32, (0.9, 1), (2, 3)),
        v1.PILToTensor(),
        v1.ConvertImageDtype(torch.float32),
    ],
    "evaluation": [
        v1.Resize(40, v1.InterpolationMode.LANCZOS),
        v1.CenterCrop(48),
        v1.ToTensor(),
        v1.Normalize([0.5], [0.25]),
    ],
    "colours": [
        v1.RandomResizedCrop(32),
        v1.ColorJitter(0.4, 0.4),
        v1.RandomRotation(20, v1.InterpolationMode.BILINEAR),
        v1.ToTensor(),
        v1.RandomErasing(1.0),
    ],
    "grey": [v2.Grayscale(), v2.RandomResizedCrop(32), v2.PILToTensor()],
    "uint8 first": [v2.ToImage(), v2.RandomResizedCrop(32), v2.ToDtype(torch.float16, scale=True)],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_compose_gives_the_same_bits_from_the_same_draws(name):
    transform = (
        v1 if type(TRANSFORMS[name][0]).__module__ == v1.Resize.__module__ else v2
    ).Compose(TRANSFORMS[name])
    # The last draw shows that the generator is left in the same state.
    loader = assert_same_bits(lambda index: (transform(opened(index)), torch.rand(1)))
    events = loader.stats()["events"]
    assert (events["tensors_fused"], events["pillow_files_deferred"]) == (18, 9)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("tail", [[v1.ToTensor()], [v2.PILToTensor()], to_floats()])
def test_a_fused_tensor_has_torchvisions_strides_and_class(mode, tail):
    transform = v2.Compose([v2.Resize((20, 30)), v2.RandomHorizontalFlip(), *tail])

    def load(index):
        tensor = transform(opened(index, mode))
        return tensor, tensor.stride(), len(type(tensor).__name__), torch.randn_like(tensor.float())

    assert assert_same_bits(load).stats()["events"]["tensors_fused"] == len(FILES)


def test_explain_says_what_was_accelerated_and_what_is_left_to_gain():
    transform = v1.Compose(TRANSFORMS["v1"])
    text = assert_same_bits(lambda _: transform(opened(0))).explain()
    assert "18 files were decoded, cropped and resized natively" in text
    assert "a pipeline of native ops would be up to" in text


def test_an_image_and_its_mask_that_are_seeded_alike_stay_aligned():
    lowered = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.PILToTensor()])

    def load(index):
        torch.manual_seed(index)
        image = lowered(opened(index))
        torch.manual_seed(index)
        mask = opened(index)
        for transform in lowered.transforms:
            mask = transform(mask)
        assert torch.equal(image, mask)
        return image

    assert_same_bits(load)


def test_transforms_that_are_changed_hooked_or_subclassed_are_respected():
    class Never(v1.RandomHorizontalFlip):
        def forward(self, image):
            return image

    normalize = v1.Normalize([0.0], [1.0])
    hooked = v1.RandomResizedCrop(20)
    hooked.register_forward_hook(lambda module, inputs, output: output.rotate(90))
    transform = v1.Compose([hooked, Never(1.0), v1.ToTensor(), normalize])

    def load(index):
        normalize.mean[0] = index / 10
        return transform(opened(index))

    assert_same_bits(load)


def test_many_views_and_tiles_of_one_image_decode_it_at_most_twice():
    def load(index):
        image = opened(0).resize((64, 64))
        return np.stack([image.crop((at, at, at + 8, at + 8)) for at in range(20)])

    events = assert_same_bits(load).stats()["events"]
    assert sum(count for name, count in events.items() if name.startswith("images_")) <= 2 * len(
        FILES
    )


def test_an_error_of_a_transform_is_torchvisions():
    transform = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    with pytest.raises(RuntimeError, match="broadcast shape"):
        list(DataLoader(Computed(2, lambda index: transform(opened(index, "L"))), num_workers=1))


@pytest.mark.parametrize("tail", [[v1.ToTensor()], to_floats()])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_lowered_image_folder_has_torchvisions_bits(photos, tail, device):
    transform = v2.Compose([v2.Resize(40), v2.CenterCrop(32), *tail, v2.Normalize(MEAN, STD)])
    folder = torchvision.datasets.ImageFolder(photos, transform)
    loader = DataLoader(folder, 4, num_workers=1, device=device)
    torch.testing.assert_close(
        list(loader), list(torch.utils.data.DataLoader(folder, 4)), rtol=0, atol=0
    )
    assert loader.stats()["native"] == "whole"


@pytest.mark.heavy
@pytest.mark.parametrize("library", ["timm", "open_clip"])
@pytest.mark.parametrize("is_training", [True, False])
def test_the_transforms_of_timm_and_open_clip(library, is_training):
    module = pytest.importorskip(library)
    if library == "timm":
        policy = {"auto_augment": "rand-m9-n6", "re_prob": 0.5, "re_mode": "pixel"}
        transform = module.data.create_transform(48, is_training, interpolation="bicubic", **policy)
    else:
        transform = module.image_transform(48, is_training)
    events = assert_same_bits(lambda index: transform(opened(index))).stats()["events"]
    assert events["tensors_fused"] == len(FILES)
    assert ("pillow_warps_native" in events) == (library == "timm" and is_training)


@pytest.mark.heavy
def test_opencv_reads_the_same_bytes_and_keeps_its_rules(tmp_path):
    cv2 = pytest.importorskip("cv2")
    exif = Image.Exif()
    exif[274] = 6
    files = [*FILES[:6], encode(photograph(40, 60), exif=exif), FILES[0][:-500]]
    for index, file in enumerate(files):
        (tmp_path / str(index)).write_bytes(file)

    def load(index):
        path = str(tmp_path / str(index % len(files)))
        images = [
            cv2.imread(path),
            cv2.imread(path, cv2.IMREAD_COLOR_RGB),
            cv2.imread(path, cv2.IMREAD_GRAYSCALE),
        ]
        images.append(
            cv2.imdecode(np.frombuffer(files[index % len(files)], np.uint8), cv2.IMREAD_COLOR)
        )
        return [np.zeros(1) if image is None else image for image in images]

    loader = assert_same_bits(load, collate_fn=list)
    assert loader.stats()["events"]["opencv_files_native"] == 6 * 3
