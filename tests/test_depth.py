"""Images of 16 bits, floats or many channels, through the image ops."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from feedline import ops
from support import MEAN, STD, apply, encode, noise, photograph, write_files

FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
DTYPES = [np.uint16, np.int16, np.uint32, np.int32, np.float16, np.float32]


def deep(shape, dtype, seed=0):
    """Noise over the whole range of an integer type, or from 0 to 1."""
    rng = np.random.default_rng(seed)
    if np.issubdtype(dtype, np.floating):
        return rng.random(shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scan(seed=0):
    """12 bits in 16."""
    return deep((24, 32), np.uint16, seed) >> 4


def copying_ops():
    return st.lists(
        st.sampled_from(
            [
                ops.RandomHorizontalFlip(),
                ops.RandomVerticalFlip(),
                ops.CenterCrop((9, 30)),
                ops.RandomCrop(12, padding=3, pad_if_needed=True, padding_mode="reflect"),
                ops.RandomCrop(14, padding=4, pad_if_needed=True),
                ops.Resize((19, 17), interpolation="nearest"),
                ops.RandomResizedCrop(15, interpolation="nearest"),
                ops.RandomRotation(40),
            ]
        ),
        min_size=1,
        max_size=4,
    )


@given(
    copying_ops(),
    st.sampled_from(DTYPES),
    st.sampled_from([(), (1,), (3,), (7,)]),
    st.integers(0, 99),
)
def test_moves_that_copy_pixels_change_no_value(transforms, dtype, channels, seed):
    image = deep((15, 16, *channels), dtype, seed)
    # The same moves on an 8-bit image of pixel numbers say where each pixel comes from.
    origins = apply(np.arange(1, 241, dtype=np.uint8).reshape(15, 16), *transforms, seed=seed)
    pixels = np.concatenate([np.zeros((1, *channels), dtype), image.reshape(240, *channels)])
    np.testing.assert_array_equal(
        apply(image, *transforms, seed=seed), pixels[origins], strict=True
    )


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(11, 13), (50, 41)])
def test_interpolation_gives_pillows_floats(name, size):
    image = scan()
    expected = np.asarray(
        Image.fromarray(image.astype(np.float32)).resize(size[::-1], FILTERS[name])
    )
    resize = ops.Resize(size, interpolation=name)
    np.testing.assert_allclose(apply(image.astype(np.float32), resize), expected, atol=0.01)
    ours = apply(image, resize)
    assert ours.dtype == np.uint16
    np.testing.assert_allclose(ours, expected.clip(0), atol=0.51)


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_rotation_gives_pillows_floats(name):
    image = scan().astype(np.float32) - 2000
    expected = np.asarray(Image.fromarray(image).rotate(25, FILTERS[name]))
    ours = apply(image, ops.RandomRotation((25, 25), interpolation=name))
    np.testing.assert_allclose(ours, expected, atol=0.02)


def test_a_fill_is_the_same_colour_at_every_depth():
    pad = ops.RandomCrop(12, padding=2, fill=(255, 51, 0))
    assert apply(deep((8, 8, 3), np.uint16), pad)[0, 0].tolist() == [65535, 13107, 0]
    assert apply(deep((8, 8, 3), np.float32), pad)[0, 0].tolist() == pytest.approx([1, 0.2, 0])


TONES = [
    (ops.ColorJitter(brightness=(1.3, 1.3)), lambda x: tv.adjust_brightness(x, 1.3)),
    (ops.ColorJitter(contrast=(0.6, 0.6)), lambda x: tv.adjust_contrast(x, 0.6)),
    (ops.ColorJitter(saturation=(1.5, 1.5)), lambda x: tv.adjust_saturation(x, 1.5)),
    (ops.ColorJitter(hue=(0.2, 0.2)), lambda x: tv.adjust_hue(x, 0.2)),
    (ops.RandomAdjustSharpness(2, p=1), lambda x: tv.adjust_sharpness(x, 2)),
    (ops.Grayscale(3), lambda x: tv.rgb_to_grayscale(x, 3)),
    (ops.RandomInvert(p=1), tv.invert),
    (ops.RandomSolarize(102, p=1), lambda x: tv.solarize(x, 0.4)),
    (ops.RandomPosterize(3, p=1), lambda x: tv.posterize(x, 3)),
    (ops.RandomAutocontrast(p=1), tv.autocontrast),
    (ops.GaussianBlur((3, 5), sigma=1.5), lambda x: tv.gaussian_blur(x, [3, 5], [1.5, 1.5])),
]


@pytest.mark.parametrize(("op", "reference"), TONES)
@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.float32, 1)])
def test_colour_ops_follow_torchvisions_floats(op, reference, dtype, white):
    image = deep((13, 17, 3), dtype)
    floats = torch.from_numpy(image.astype(np.float32) / white).permute(2, 0, 1)
    ours = apply(image, op)
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours / white, reference(floats).permute(1, 2, 0), atol=2e-4)


def test_equalizing_a_scan_keeps_its_levels_apart():
    image = scan()
    ours = apply(image, ops.RandomEqualize(p=1))
    darker = np.searchsorted(np.sort(image, None), image)
    np.testing.assert_allclose(ours, darker / darker.max() * 65535, atol=0.51)


def test_a_colour_op_does_not_clip_a_depth_map():
    metres = deep((8, 8), np.float32) * 80
    with pytest.raises(fl.SampleError, match=r"colour ops clip float32 pixels .* scale it first"):
        apply(metres, ops.ColorJitter(brightness=0.1))
    assert apply(metres, ops.GaussianBlur(3)).mean() == pytest.approx(metres.mean(), rel=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [3, 6])
def test_normalize_scales_as_torchvision_does(dtype, channels):
    image = deep((9, 11, channels), dtype)
    mean = np.linspace(0.2, 0.6, channels)
    std = np.linspace(0.5, 0.3, channels)
    white = 1 if np.issubdtype(dtype, np.floating) else np.iinfo(dtype).max
    expected = (image[:, ::-1].astype(float) / white - mean) / std
    flip = ops.RandomHorizontalFlip(p=1)
    last = apply(image, flip, ops.Normalize(mean, std, layout="HWC"))
    np.testing.assert_allclose(last, expected, atol=1e-5)
    first = apply(image, flip, ops.Normalize(mean, std, dtype="float16"))
    np.testing.assert_array_equal(first, last.transpose(2, 0, 1).astype(np.float16), strict=True)


def test_max_value_sets_the_scale():
    image = scan()
    scaled = apply(image, ops.Normalize(0, 1, max_value=4095))
    np.testing.assert_allclose(scaled[0], image / 4095, rtol=1e-6)
    raw = apply(image, ops.Normalize(2000, 500, max_value=1))
    np.testing.assert_allclose(raw[0], (image - 2000.0) / 500, atol=1e-5)
    cast = apply(noise(8, 8, 3), ops.Cast("float32"), ops.Normalize(MEAN, STD, max_value=255))
    np.testing.assert_array_equal(cast, apply(noise(8, 8, 3), ops.Normalize(MEAN, STD)))


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (deep((3, 16, 16), np.float32), fl.ArgumentError, "give height × width"),
        (deep((16, 16, 3), np.float64), fl.SampleError, r'put Cast\("float32"\) before'),
    ],
)
def test_other_arrays_are_refused(image, error, message):
    with pytest.raises(error, match=message):
        apply(image, ops.Resize(8))


@pytest.fixture
def scans(tmp_path):
    write_files(tmp_path, {f"{n}.png": encode(Image.fromarray(scan(n)), "PNG") for n in range(6)})
    return fl.open(tmp_path)


@pytest.fixture
def mixed(tmp_path):
    """8-bit photographs, and a 16-bit copy of the first."""
    grey = [photograph(24, 32, seed).convert("L") for seed in range(3)]
    grey.append(Image.fromarray(np.asarray(grey[0]).astype(np.uint16) * 257))
    write_files(tmp_path, {f"{n}.png": encode(image, "PNG") for n, image in enumerate(grey)})
    return fl.open(tmp_path)


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("mode", ["RGB", "GRAY", "UNCHANGED"])
def test_a_12_bit_scan_keeps_its_levels_in_a_batch(scans, mode, executor):
    data = scans.map(ops.DecodeImage(mode=mode), ops.CenterCrop((20, 20)))
    assert data.schema["image"].dtype == "uint16"
    expected = np.stack([scan(n)[2:22, 6:26] for n in range(6)])
    if mode == "RGB":
        expected = np.stack([expected] * 3, -1)
    images = np.concatenate([b["image"] for b in fl.Loader(data, 2, executor=executor)])
    np.testing.assert_array_equal(images, expected, strict=True)


def test_fusing_changes_nothing(scans):
    first = scans.map(ops.DecodeImage(), ops.Resize(20, interpolation="bicubic"))
    randomized = [ops.RandomResizedCrop(16), ops.RandAugment(), ops.Normalize(MEAN, STD)]
    fixed = [ops.CenterCrop(16), ops.GaussianBlur(3, sigma=1), ops.Normalize(MEAN, STD)]
    for apart, then in [(first.cache(), randomized), (first.map(dict), fixed)]:
        expected = [first.map(then).sample(n)["image"] for n in range(6)]
        for _ in range(2):
            found = [apart.map(then).sample(n)["image"] for n in range(6)]
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_normalize_brings_8_and_16_bits_to_one_scale(mixed, device):
    data = mixed.map(ops.DecodeImage(), ops.CenterCrop(20), ops.Normalize(MEAN, STD))
    (batch,) = fl.Loader(data, 4, output="torch", device=device)
    np.testing.assert_allclose(batch["image"][3], batch["image"][0], atol=1e-6)
    np.testing.assert_array_equal(batch["image"][3], data[3]["image"])


def test_a_batch_never_mixes_scales(mixed):
    with pytest.raises(fl.SampleError, match=r'3\.png.*is uint16, but .* has uint8.*dtype="uint8"'):
        list(fl.Loader(mixed.map(ops.DecodeImage()), 4))
    (batch,) = fl.Loader(mixed.map(ops.DecodeImage(dtype="uint8")), 4)
    np.testing.assert_array_equal(batch["image"][3], batch["image"][0], strict=True)


def test_statistics_fit_normalize_at_any_depth(scans):
    floats = fl.from_arrays({"image": deep((5, 12, 12, 2), np.float32) * 80})
    for data in (scans.map(ops.DecodeImage()), floats):
        images = np.stack([s["image"] for s in data.map(ops.Normalize(fl.statistics(data)))])
        np.testing.assert_allclose(images.mean((0, 2, 3)), 0, atol=1e-4)
        np.testing.assert_allclose(images.std((0, 2, 3)), 1, atol=1e-4)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0]])
def test_statistics_of_mixed_depths_are_on_one_scale(mixed, order):
    data = mixed.select(order)
    found = fl.statistics(data.map(ops.DecodeImage()))["image"]
    pixels = np.stack([s["image"] for s in data.map(ops.DecodeImage(dtype="uint8"))]) / 255
    np.testing.assert_allclose(found.mean, pixels.mean((0, 1, 2)))
    np.testing.assert_allclose(found.std, pixels.std((0, 1, 2)))
