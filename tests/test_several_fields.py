"""`field=[a, b]`, and the refusal of ops that would leave a per-pixel field behind."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import ops
from support import encode, frozen, noise, photograph

HEIGHT = 40
WIDTH = 56
PHOTO = np.asarray(photograph(HEIGHT, WIDTH))
CLASSES = noise(HEIGHT, WIDTH) % 4 * 7
BOXES = np.array([[4, 6, 30, 20], [20, 10, 56, 40]], np.float32)
OPS = [
    ops.Resize(33),
    ops.CenterCrop(30),
    ops.RandomCrop(30, padding=4, pad_if_needed=True),
    ops.RandomResizedCrop(24),
    ops.RandomHorizontalFlip(),
    ops.RandomVerticalFlip(),
    ops.RandomRotation(40, "bilinear", expand=True),
    ops.RandomAffine(20, (0.2, 0.2)),
    ops.RandomShortestSize([20, 50]),
    ops.ScaleJitter(50, (0.5, 2)),
    ops.RandomIoUCrop(),
    ops.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ops.Grayscale(3),
    ops.GaussianBlur(3),
    ops.RandomSolarize(128),
    ops.RandAugment(),
    ops.TrivialAugmentWide(),
    ops.AutoAugment(),
    ops.RandomErasing(value="random"),
    ops.RandomApply([ops.CenterCrop(25), ops.RandomHorizontalFlip()]),
    ops.RandomChoice([ops.RandomErasing(1), ops.RandomRotation(90)]),
]


def on(field, op):
    if hasattr(op, "transforms"):
        return dataclasses.replace(op, transforms=[on(field, own) for own in op.transforms])
    return dataclasses.replace(op, field=field)


def dataset(count=1, **fields):
    return fl.from_arrays({name: [value] * count for name, value in fields.items()})


def palette_png(numbers):
    image = Image.fromarray(numbers).convert("P")
    image.putpalette(noise(3 * 32).tobytes())
    return encode(image, "PNG")


def table(folder, **files):
    """A Parquet file with image columns as Hugging Face stores them."""
    columns = {name: [{"bytes": file, "path": "a.png"}] * 8 for name, file in files.items()}
    features = {"info": {"features": {name: {"_type": "Image"} for name in files}}}
    pq.write_table(
        pa.table(columns, metadata={"huggingface": json.dumps(features)}), folder / "train.parquet"
    )
    return fl.open(folder / "train.parquet")


@given(st.lists(st.sampled_from(OPS), min_size=1, max_size=4), st.integers(0, 1000))
def test_each_listed_field_gets_what_it_would_get_alone(transforms, seed):
    transforms = [*transforms, ops.Normalize(0.5, 0.25)]
    other = PHOTO[::-1].copy()
    data = dataset(a=PHOTO, b=other, label=CLASSES, boxes=BOXES)
    found = data.map([on(["a", "label", "b"], op) for op in transforms]).sample(0, seed)
    for name, pixels in [("a", PHOTO), ("b", other)]:
        alone = dataset(image=pixels, mask=CLASSES, boxes=BOXES).map(transforms).sample(0, seed)
        np.testing.assert_array_equal(found[name], alone["image"], strict=True)
        np.testing.assert_array_equal(found["label"], alone["mask"], strict=True)
        np.testing.assert_array_equal(found["boxes"], alone["boxes"])


@pytest.mark.parametrize("before", [[], [dict]], ids=["native", "after a callable"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("seg", "u1"), ("annotation", "i4"), ("target", "u1"), ("y", "i8")]
)
def test_a_listed_mask_is_resized_as_pillow_does_and_keeps_its_values(name, dtype, before):
    transforms = ops.Resize((23, 90)), ops.ColorJitter(0.5), ops.Normalize(0, 1)
    data = dataset(2, image=PHOTO, **{name: CLASSES.astype(dtype)})
    (batch,) = fl.Loader(data.map(before, [on(["image", name], op) for op in transforms]), 2)
    expected = np.asarray(Image.fromarray(CLASSES).resize((90, 23), Image.NEAREST))
    np.testing.assert_array_equal(batch[name][1], expected.astype(dtype), strict=True)
    assert batch["image"].shape == (2, 3, 23, 90)


def test_a_listed_depth_map_moves_and_keeps_its_values():
    depth = np.full((HEIGHT, WIDTH), 4001, np.uint16)
    transforms = ops.RandAugment(4, 30), ops.ColorJitter(0.9)
    data = dataset(30, image=PHOTO, depth=depth).map(
        [on(["image", "depth"], op) for op in transforms]
    )
    assert np.unique([sample["depth"] for sample in data]).tolist() == [0, 4001]


def test_a_flow_is_only_cropped():
    data = dataset(image=PHOTO, flow=np.ones((HEIGHT, WIDTH, 2), np.float32))
    assert data.map(ops.RandomCrop(9, field=["image", "flow"]))[0]["flow"].shape == (9, 9, 2)
    with pytest.raises(fl.ArgumentError, match='values of "flow" would have to change'):
        data.map(ops.RandomHorizontalFlip(field=["image", "flow"]))


@pytest.mark.parametrize(
    ("name", "small"), [("b", PHOTO[::2, ::2].copy()), ("label", CLASSES[::2, ::2].copy())]
)
def test_fields_of_two_sizes_are_a_bad_sample_unless_a_resize_joins_them(name, small):
    data = dataset(a=PHOTO, **{name: small})
    both = ["a", name]
    with pytest.raises(fl.SampleError, match=r"20 high and 28 wide.*40 high and 56 wide"):
        data.map(ops.RandomCrop(8, field=both))[0]
    transforms = ops.Resize((40, 56), interpolation="nearest"), ops.RandomVerticalFlip(1)
    found = data.map([on(both, op) for op in transforms])[0]
    np.testing.assert_array_equal(found[name], small.repeat(2, 0).repeat(2, 1)[::-1])


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
@pytest.mark.parametrize("name", ["label", "annotation", "seg", "depth", "target", "gt_mask", "y"])
def test_a_per_pixel_field_is_never_left_behind(name, dtype):
    data = dataset(image=PHOTO, **{name: CLASSES.astype(dtype)})
    for field in [None, "image", name][: 1 if name == "y" else 3]:
        with pytest.raises(fl.ArgumentError, match=r"field=\["):
            data.map(ops.RandomHorizontalFlip(field=field))
        with pytest.raises(fl.SampleError, match=r"field=\["):
            data.map(dict, ops.RandomCrop(8, field=field))[0]
    alone = data.map(ops.RandomHorizontalFlip(1, field=["image"]))[0]
    np.testing.assert_array_equal(alone[name], CLASSES)


def test_one_op_for_each_field_is_refused_and_lists_of_one_give_independent_views():
    data = dataset(40, a=PHOTO, b=PHOTO)
    flip = ops.RandomHorizontalFlip()
    gated = ops.RandomApply([ops.RandomVerticalFlip(1)])
    for op, between in [(flip, []), (flip, [dict]), (gated, [])]:
        with pytest.raises(fl.ArgumentError, match=r'one op with field=\["a", "b"\]'):
            data.map(on("a", op), between).map(on("b", op))
    views = data.map(on(["a"], flip), on(["b"], flip))
    assert {np.array_equal(sample["a"], sample["b"]) for sample in views} == {True, False}
    shared = ops.RandomApply([ops.RandomVerticalFlip(1, field=name) for name in "ab"])
    assert all(np.array_equal(sample["a"], sample["b"]) for sample in data.map(shared))


def test_a_mask_is_not_moved_twice():
    with pytest.raises(fl.ArgumentError, match='"mask" moves with "image"'):
        dataset(image=PHOTO, mask=CLASSES).map(
            ops.CenterCrop(20, field="image"), ops.CenterCrop(20, field="mask")
        )


def test_annotations_of_one_among_several_images_must_be_listed():
    data = dataset(left=PHOTO, right=PHOTO, mask=CLASSES)
    with pytest.raises(fl.ArgumentError, match=r'field=\["left", "mask"\]'):
        data.map(ops.RandomVerticalFlip(1, field="left"))
    for field in (["left", "mask"], ["left", "right"]):
        found = data.map(ops.RandomVerticalFlip(1, field=field))[0]
        np.testing.assert_array_equal(found["mask"], CLASSES[::-1])


def test_a_mask_alone_is_resampled_as_a_mask():
    data = dataset(png=palette_png(CLASSES)).map(ops.DecodeImage("INDEX"))
    expected = np.asarray(Image.fromarray(CLASSES).resize((90, 23), Image.NEAREST))
    found = data.map(ops.Resize((23, 90)), ops.RandomCrop((25, 92), 1, fill=255))[0]["image"]
    np.testing.assert_array_equal(found, np.pad(expected, 1, constant_values=255))


@pytest.mark.parametrize("name", ["mask", "annotation"])
def test_a_table_of_images_and_masks_is_right_or_refused(tmp_path, name):
    photo = encode(Image.fromarray(np.dstack([CLASSES] * 3)), "PNG")
    data = table(tmp_path, image=photo, **{name: palette_png(CLASSES)})
    image = ops.DecodeImage()
    mask = ops.DecodeImage("INDEX", field=name)
    moves = [ops.RandomResizedCrop(32, interpolation="nearest"), ops.RandomHorizontalFlip()]
    together = ops.DecodeImage(field=["image", name])
    for decode in (
        [image, mask],
        [mask, image],
        [together],
        [image, mask, ops.Cast("int64", field=name)],
    ):
        for sample in data.map(decode, moves):
            np.testing.assert_array_equal(sample[name], sample["image"][..., 0])
    with pytest.raises(fl.ArgumentError, match=rf'DecodeImage\("INDEX", field="{name}"\)'):
        data.map(image, moves)
    with pytest.raises((fl.ArgumentError, fl.SampleError), match="still an image file"):
        data.map(dict, image, moves)[0]
    with pytest.raises(fl.SampleError, match='mode="INDEX" gives its class numbers'):
        data.map(image, ops.DecodeImage("GRAY", field=name))[0]
    recipe = data.map(fl.recipes.imagenet_train(16, field=["image", name]))
    assert "crop is pushed into the JPEG decoder" in fl.Loader(recipe, 4).explain()
    assert set(np.unique(recipe[0][name])) <= {0, 7, 14, 21}
    plain = fl.Loader(recipe, 4)
    cached = fl.Loader(recipe, 4, cache="auto")
    for _ in range(3):
        assert list(map(frozen, cached)) == list(map(frozen, plain))


def test_a_mask_of_colours_gets_no_new_colours():
    colours = Image.fromarray(np.dstack([CLASSES, 9 * CLASSES, 255 - CLASSES]))
    data = dataset(image=encode(photograph(HEIGHT, WIDTH)), mask=encode(colours, "PNG"))
    found = data.map(ops.DecodeImage(), ops.DecodeImage(field="mask"), ops.Resize((23, 90)))[0]
    np.testing.assert_array_equal(found["mask"], colours.resize((90, 23), Image.NEAREST))
    with pytest.raises(fl.SampleError, match="give it its own op"):
        data.map(ops.DecodeImage(field=["image", "mask"]))[0]


def test_a_mask_that_is_still_a_path_is_refused():
    with pytest.raises(fl.SampleError, match="still a path"):
        dataset(image=PHOTO, seg="masks/1.png").map(ops.RandomHorizontalFlip())[0]


@pytest.mark.parametrize("field", [[], ["a", "a"], ["a", 1]])
def test_a_list_must_be_of_different_names(field):
    with pytest.raises(fl.ArgumentError, match="Resize: field must list"):
        ops.Resize(8, field=field)


def test_a_device_gives_the_same_for_listed_fields():
    data = dataset(2, a=PHOTO, b=PHOTO, label=CLASSES)
    data = data.map(ops.Resize(20, field=["a", "b", "label"]))
    for transforms in (
        [ops.Normalize(0.5, 0.2, field=["a", "b"])],
        [ops.Normalize(0, 1, field="a")],
    ):
        (found,) = fl.Loader(data.map(transforms), 2, output="torch", device="cpu")
        (expected,) = fl.Loader(data.map(transforms), 2)
        for name in expected:
            np.testing.assert_array_equal(found[name].numpy(), expected[name], strict=True)
    with pytest.raises(fl.ArgumentError, match="device_resize would leave"):
        fl.Loader(data, 2, output="torch", device="cpu", device_resize=True)


QUARTERS = np.kron(np.uint8([[0, 7], [26, 0]]), np.ones((8, 8), np.uint8))


@pytest.mark.parametrize("file", [palette_png(QUARTERS), encode(Image.fromarray(QUARTERS), "PNG")])
def test_a_target_that_may_be_a_mask_is_not_blended(tmp_path, file):
    data = table(tmp_path, image=encode(photograph(16, 16)), target=file)
    with pytest.raises(fl.SampleError, match=r'may be a mask.*rename it to "mask"'):
        data.map(ops.DecodeImage(field=["image", "target"]))[0]
    both = ["image", "mask"]
    transforms = [ops.DecodeImage(field=both), ops.Resize((23, 23), field=both)]
    assert set(data.rename({"target": "mask"}).map(transforms)[0]["mask"].flat) == {0, 7, 26}
    assert data.map(ops.DecodeImage(field="target"))[0]["target"].shape == (16, 16, 3)


def test_a_mask_is_not_decoded_to_its_palettes_colours_unasked(tmp_path):
    data = table(tmp_path, mask=palette_png(QUARTERS))
    with pytest.raises(fl.SampleError, match=r'has a palette.*"INDEX"'):
        data.map(ops.DecodeImage(field="mask"))[0]
    assert data.map(ops.DecodeImage("UNCHANGED", field="mask"))[0]["mask"].shape == (16, 16, 3)


@pytest.mark.parametrize("hidden", [0, 255])
def test_a_masks_transparency_is_its_background(tmp_path, hidden):
    pixels = np.where(QUARTERS[..., None] > 0, 255, [hidden] * 3 + [0]).astype(np.uint8)
    data = table(tmp_path, mask=encode(Image.fromarray(pixels), "PNG"))
    found = data.map(ops.DecodeImage("GRAY", field="mask"))[0]["mask"]
    np.testing.assert_array_equal(found, pixels[..., 3])


def test_pairs_of_two_scales_are_flipped_together():
    small = noise(4, 6, 3)
    data = dataset(8, lr=small, hr=small.repeat(2, 0).repeat(2, 1))
    flipped = data.map(ops.RandomHorizontalFlip(field=["lr", "hr"]))
    pairs = [flipped.sample(n) for n in range(8)]
    assert len({pair["lr"].tobytes() for pair in pairs}) == 2
    for pair in pairs:
        np.testing.assert_array_equal(pair["hr"][::2, ::2], pair["lr"])
