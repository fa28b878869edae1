"""COCO against pycocotools, and boxes and masks against torchvision."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import feedline as fl
from coco_support import write_coco
from feedline import ops
from support import MEAN, STD, encode, frozen, keys, noise, photograph

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
HEIGHT = 40
WIDTH = 56
BOXES = np.array([[4, 6, 30, 20], [20, 10, 56, 40], [0, 30, 8, 38]], np.float32)


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"), 40)


def changed(coco, folder, change):
    contents = json.loads(coco.read_text())
    change(contents)
    (path := folder / "instances_changed.json").write_text(json.dumps(contents))
    return path, coco.parents[1] / "val"


def test_coco_gives_pycocotools_boxes_labels_and_masks(coco):
    data = fl.open(coco, masks=True)
    theirs = COCO(coco)
    assert keys(data) == [theirs.imgs[own]["file_name"] for own in sorted(theirs.imgs)]
    assert data.classes == ["", "cat", "", "dog"]
    for sample, key in zip(data, keys(data), strict=True):
        objects = theirs.imgToAnns[int(sample["image_id"])]
        assert sample["image"] == (coco.parents[1] / "val" / key).read_bytes()
        assert sample["labels"].tolist() == [own["category_id"] for own in objects]
        assert sample["iscrowd"].tolist() == [own["iscrowd"] for own in objects]
        boxes = np.array([own["bbox"] for own in objects], np.float32).reshape(-1, 4)
        np.testing.assert_array_equal(
            sample["boxes"], boxes + np.pad(boxes[:, :2], [(0, 0), (2, 0)])
        )
        for mask, own in zip(sample["masks"], objects, strict=True):
            np.testing.assert_array_equal(mask, theirs.annToMask(own))


def test_coco_is_read_from_a_server(web, tmp_path):
    local = fl.open(write_coco(tmp_path, 4))
    remote = fl.open(f"{web.url}/annotations/instances_val.json")
    assert list(map(frozen, fl.Loader(remote, 2))) == list(map(frozen, fl.Loader(local, 2)))


def test_ids_may_be_floats_or_strings(coco, tmp_path):
    def respell(file):
        for own in file["annotations"]:
            own.update(image_id=str(own["image_id"]), category_id=own["category_id"] / 1)
            own["iscrowd"] /= 1

    path, images = changed(coco, tmp_path, respell)
    found, expected = (fl.Loader(fl.open(own, images=images), 40) for own in (path, coco))
    assert list(map(frozen, found)) == list(map(frozen, expected))


def test_faults_of_a_coco_file_are_named(coco, tmp_path, caplog):
    for change, problem in [
        (lambda file: file["images"].append(file["images"][0]), "two images have the id"),
        (lambda file: file["annotations"][0].pop("bbox"), "missing field `bbox`"),
        (lambda file: file["images"][0].update(id="a1"), 'the id "a1" is not an integer'),
        (lambda file: file["images"].clear(), "lists no images"),
    ]:
        path, images = changed(coco, tmp_path, change)
        with pytest.raises(fl.SourceError, match=problem):
            fl.open(path, images=images)
    path, images = changed(coco, tmp_path, lambda file: file["annotations"][0].update(image_id=-1))
    with pytest.raises(fl.SourceError, match="pass images="):
        fl.open(path)
    fl.open(path, images=images)
    assert "were left out: 1" in caplog.text


@pytest.mark.parametrize(
    ("segmentation", "problem"),
    [
        ({"size": [3, 3], "counts": [9]}, "does not cover"),
        ({"size": [3, 3], "counts": "~~"}, "damaged counts"),
        (None, "is missing"),
    ],
)
def test_a_bad_mask_is_a_bad_sample(coco, tmp_path, segmentation, problem):
    path, images = changed(
        coco, tmp_path, lambda file: file["annotations"][0].update(segmentation=segmentation)
    )
    with pytest.raises(fl.SampleError, match=problem):
        list(fl.open(path, images=images, masks=True))
    assert len(list(fl.open(path, images=images))) == 40


def scene(boxes=BOXES):
    """Red is the column and green the row, so a result tells where it came from."""
    rows, columns = np.mgrid[:HEIGHT, :WIDTH].astype(np.uint8)
    masks = np.zeros((len(boxes), HEIGHT, WIDTH), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.clip(0).astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    image = np.dstack([columns + 1, rows + 1, noise(HEIGHT, WIDTH)])
    return {"image": image, "boxes": boxes, "masks": masks, "labels": np.arange(len(boxes))}


def ours(sample, *transforms, count=1):
    return fl.from_arrays({name: [value] * count for name, value in sample.items()}).map(
        *transforms
    )


def theirs(sample, transform):
    return transform(
        {
            "image": Image.fromarray(sample["image"]),
            "boxes": tv_tensors.BoundingBoxes(
                sample["boxes"], format="XYXY", canvas_size=(HEIGHT, WIDTH)
            ),
            "masks": tv_tensors.Mask(sample["masks"]),
            "labels": torch.from_numpy(sample["labels"]),
        }
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Resize", [(23, 90)]),
        ("Resize", [61]),
        ("CenterCrop", [(20, 30)]),
        ("CenterCrop", [(60, 70)]),
        ("RandomCrop", [(46, 60), (2, 3)]),
        ("RandomResizedCrop", [(80, 80), (1, 1), (1.4, 1.4)]),
        ("RandomHorizontalFlip", [1]),
        ("RandomVerticalFlip", [1]),
        ("RandomRotation", [(25, 25)]),
        ("RandomAffine", [(10, 10), None, (0.8, 0.8), (5, 5)]),
        ("RandomShortestSize", [[30], 1000]),
        ("RandomShortestSize", [[300], 100]),
        ("ScaleJitter", [(100, 50), (1.5, 1.5)]),
    ],
)
def test_boxes_and_masks_move_as_in_torchvision(name, arguments):
    found = ours(scene(), getattr(ops, name)(*arguments))[0]
    expected = theirs(scene(), getattr(v2, name)(*arguments))
    assert found["image"].shape == np.asarray(expected["image"]).shape
    np.testing.assert_allclose(found["boxes"], expected["boxes"].numpy(), atol=1e-3)
    # Pillow's resize keeps a mask on its image. torchvision's own lags by half a pixel.
    exact = getattr(v2, name)(*arguments)
    exact.interpolation = InterpolationMode.NEAREST
    for mask, before in zip(found["masks"], scene()["masks"], strict=True):
        np.testing.assert_array_equal(mask, exact(Image.fromarray(before)))


NEAREST = {"interpolation": "nearest"}
MOVES = [
    ops.RandomResizedCrop((30, 44), **NEAREST),
    ops.RandomCrop(36, padding=5, pad_if_needed=True),
    ops.RandomCrop(30, padding=3, pad_if_needed=True, padding_mode="edge"),
    ops.RandomHorizontalFlip(),
    ops.RandomVerticalFlip(),
    ops.RandomRotation(60, expand=True),
    ops.RandomAffine(20, (0.2, 0.2), (0.7, 1.3), 10),
    ops.ScaleJitter(50, (0.5, 2), **NEAREST),
    ops.RandomShortestSize([20, 70], **NEAREST),
    ops.RandomIoUCrop(),
    ops.RandomApply([ops.CenterCrop(25), ops.RandomHorizontalFlip()]),
]


@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=4), st.integers(0, 1000))
def test_masks_stay_on_their_pixels_through_any_moves(moves, seed):
    sample = scene() | {"mask": scene()["image"][..., 2].astype(np.int64)}
    found = ours(sample, *moves).sample(0, seed)
    columns, rows, shades = found["image"].transpose(2, 0, 1)
    np.testing.assert_array_equal(found["mask"], shades)
    padded = np.pad(sample["masks"], [(0, 0), (1, 0), (1, 0)])
    np.testing.assert_array_equal(found["masks"], padded[:, rows, columns])
    assert ((found["boxes"] >= 0) & (found["boxes"] <= rows.shape[::-1] * 2)).all()


def test_policies_move_boxes_and_leave_the_values_of_masks():
    for sample in ours(scene(), ops.RandAugment(), count=200):
        assert sample["masks"].max() <= 1
        for mask, (left, top, right, bottom) in zip(sample["masks"], sample["boxes"], strict=True):
            rows, columns = np.nonzero(mask)
            assert ((left - 2 <= columns) & (columns <= right + 1)).all()
            assert ((top - 2 <= rows) & (rows <= bottom + 1)).all()


def test_what_lies_beyond_a_mask_can_be_marked():
    sample = {"image": noise(4, 4, 3), "mask": np.ones((4, 4), np.uint8)}
    found = ours(sample, ops.RandomCrop(6, padding=1, mask_fill=255))[0]
    np.testing.assert_array_equal(found["mask"], np.pad(sample["mask"], 1, constant_values=255))
    for op in (ops.CenterCrop(6, mask_fill=255), ops.RandAugment(9, 30, mask_fill=255)):
        assert np.unique([own["mask"] for own in ours(sample, op, count=20)]).tolist() == [1, 255]


@pytest.mark.parametrize("classes", [2, 4, 16, 200])
def test_a_mask_file_gives_its_class_numbers(classes):
    numbers = noise(9, 13) % classes
    (palette := Image.fromarray(numbers).convert("P")).putpalette(noise(3 * classes).tobytes())
    transforms = (
        ops.DecodeImage(),
        ops.DecodeImage("INDEX", field="mask"),
        ops.RandomVerticalFlip(1),
    )
    image = encode(photograph(9, 13))
    grey = Image.fromarray(numbers)
    for file in (encode(palette, "PNG"), encode(grey, "PNG"), encode(grey, "TIFF")):
        np.testing.assert_array_equal(
            ours({"image": image, "mask": file}, transforms)[0]["mask"], numbers[::-1]
        )
    for file in (encode(grey), encode(photograph(9, 13), "PNG")):
        with pytest.raises(fl.SampleError, match="needs a PNG with a palette"):
            ours({"image": image, "mask": file}, transforms)[0]


def test_boxes_follow_the_only_image_by_any_name_and_no_second_one(coco):
    transforms = ops.DecodeImage(field="img"), ops.Resize((9, 9), field="img")
    data = fl.open(coco).rename({"image": "img", "labels": "class_labels"}).map(transforms)
    assert 0 < data[4]["boxes"].max() <= 9
    assert len(data.map(ops.SanitizeBoundingBoxes(99))[4]["class_labels"]) == 0
    found = ours(scene() | {"depth": noise(HEIGHT, WIDTH)}, ops.Resize(9, field="depth"))[0]
    np.testing.assert_array_equal(found["boxes"], BOXES)
    with pytest.raises(fl.SampleError, match="away from its boxes"):
        list(fl.Loader(data, 2, collate=fl.Pad(side="left")))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomIoUCrop", []),
        ("ScaleJitter", [(64, 48)]),
        ("RandomShortestSize", [[20, 30, 50], 60]),
    ],
)
def test_random_sizes_and_crops_have_torchvisions_distribution(name, arguments):
    def traits(sample):
        image = np.asarray(sample["image"])
        corner = image[0, 0, :2] if name == "RandomIoUCrop" else []
        return [
            *image.shape[:2],
            *corner,
            len(sample["labels"]),
            round(float(sample["boxes"].sum())),
        ]

    found = ours(scene(), getattr(ops, name)(*arguments), ops.SanitizeBoundingBoxes(), count=500)
    transform = v2.Compose([getattr(v2, name)(*arguments), v2.SanitizeBoundingBoxes()])
    torch.manual_seed(0)
    expected = np.array([traits(theirs(scene(), transform)) for _ in range(500)])
    for pair in zip(np.array(list(map(traits, found))).T, expected.T, strict=True):
        assert stats.ks_2samp(*pair, method="asymp").pvalue > 1e-4


def test_boxes_outside_the_image_are_cut_by_a_move_or_dropped_and_counted():
    odd = [[-5, 2, 10, 10], [50, 30, 70, 50], [9, 9, 3, 3], [80, 80, 90, 90], [1, 1, 1.5, 9]]
    sample = scene(np.concatenate([BOXES, odd], dtype=np.float32))
    loader = fl.Loader(ours(sample, ops.SanitizeBoundingBoxes()), 1, prefetch_next_epoch=False)
    (batch,) = loader
    expected = theirs(sample, v2.SanitizeBoundingBoxes())
    for name in ("boxes", "labels", "masks"):
        np.testing.assert_array_equal(batch[name][0], expected[name].numpy())
    assert loader.stats()["events"]["boxes_dropped"] == 5
    flipped = ours(sample, ops.RandomVerticalFlip(1), ops.SanitizeBoundingBoxes())[0]
    assert flipped["boxes"][3:].tolist() == [[0, 30, 10, 38], [50, 0, 56, 10]]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"boxes": np.full((3, 4), np.nan)}, "box 0 is"),
        ({"boxes": np.zeros((3, 5))}, "N × 4"),
        ({"masks": np.zeros((3, 9, 9), np.uint8)}, "must end in the image's 40 × 56"),
        ({"labels": np.arange(2)}, "an entry for each of the 3 boxes"),
    ],
)
def test_annotations_that_do_not_fit_are_an_error(fault, problem):
    with pytest.raises(fl.SampleError, match=problem):
        ours(scene() | fault, ops.Resize(20), ops.SanitizeBoundingBoxes())[0]


def test_the_recipe_gives_ragged_or_padded_batches(coco):
    data = fl.open(coco, masks=True).map(fl.recipes.detection_train(100))
    pad = fl.Pad(multiple_of=32, sizes=["image", "boxes"])
    for ragged, padded in zip(fl.Loader(data, 4), fl.Loader(data, 4, collate=pad), strict=True):
        assert [side % 32 for side in padded["image"].shape[2:]] == [0, 0]
        assert padded["masks"].shape == padded["labels"].shape + padded["image"].shape[2:]
        for row, (_, height, width) in enumerate(padded["image_size"]):
            count = padded["boxes_size"][row, 0]
            assert 60 <= min(height, width) + 1 <= 101
            assert not ragged["iscrowd"][row].any()
            np.testing.assert_array_equal(
                padded["image"][row, :, :height, :width], ragged["image"][row]
            )
            np.testing.assert_array_equal(padded["boxes"][row, :count], ragged["boxes"][row])
            assert padded["masks"][row].sum() == ragged["masks"][row].sum()
            assert (padded["labels"][row, count:] == -100).all()


def test_a_cache_changes_no_detection_batch(coco):
    transforms = ops.DecodeImage(), ops.RandomIoUCrop(), ops.Resize(48), ops.Normalize(MEAN, STD)
    data = fl.open(coco, masks=True).map(transforms, ops.SanitizeBoundingBoxes())
    plain = fl.Loader(data, 4)
    cached = fl.Loader(data, 4, cache="auto")
    for _ in range(3):
        assert list(map(frozen, cached)) == list(map(frozen, plain))


@given(st.lists(st.floats(-20, 70, width=32), min_size=6, max_size=24))
def test_any_polygon_has_pycocotools_pixels(coco, tmp_path_factory, flat):
    polygon = flat[: len(flat) // 2 * 2]
    image = {"id": 1, "file_name": "none.jpg", "height": HEIGHT, "width": WIDTH}
    thing = {"image_id": 1, "category_id": 1, "bbox": [0] * 4, "segmentation": [polygon]}
    path = tmp_path_factory.mktemp("polygon") / "_annotations.coco.json"
    path.write_text(json.dumps({"images": [image], "annotations": [thing]}))
    (found,) = fl.open(path, images=path.parent, masks=True, columns=["masks"])[0]["masks"]
    np.testing.assert_array_equal(
        found, rle.decode(rle.frPyObjects([polygon], HEIGHT, WIDTH))[..., 0]
    )
