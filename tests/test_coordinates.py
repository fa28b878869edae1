"""Keypoints, polygons, areas and boxes by other names either move with the image or are refused."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import feedline as fl
from coco_support import write_coco
from feedline import ops
from support import encode, noise, photograph

HEIGHT = 40
WIDTH = 56
PHOTO = noise(HEIGHT, WIDTH, 3)
BOXES = np.array([[4, 6, 30, 20], [20, 10, 56, 40]], np.float32)
MOVING = [
    ops.Resize(20),
    ops.CenterCrop(20),
    ops.RandomVerticalFlip(),
    ops.RandAugment(),
    ops.RandomApply([ops.RandomRotation(9)]),
    ops.RandomCrop(9, field=["image"]),
]


def dataset(count=1, **fields):
    return fl.from_arrays({name: [value] * count for name, value in fields.items()})


def table(folder, **fields):
    row = {"image": {"bytes": encode(Image.fromarray(PHOTO), "PNG"), "path": "a.png"}} | fields
    pq.write_table(pa.Table.from_pylist([row] * 2), folder / "train.parquet")
    return fl.open(folder / "train.parquet").map(ops.DecodeImage())


@pytest.mark.parametrize("op", MOVING, ids=repr)
@pytest.mark.parametrize("name", ["bbox", "bboxes", "gt_boxes", "boxes_xywh"])
def test_boxes_of_an_unknown_layout_are_refused(name, op):
    data = dataset(image=PHOTO, **{name: BOXES})
    with pytest.raises(fl.ArgumentError, match=f'"{name}" would no longer fit.*"boxes"'):
        data.map(op)
    kept = data.map(ops.ColorJitter(0.5)).rename({name: f"original_{name}"}).map(op)[0]
    np.testing.assert_array_equal(kept[f"original_{name}"], BOXES)


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"objects": {"bbox": BOXES.tolist(), "category": [1, 2]}}, "objects.bbox"),
        ({"faces": [{"id": 1, "landmarks": [{"x": 3, "y": 4}]}]}, "faces.landmarks"),
        ({"json": {"a": {"segmentation": [[1.0, 2, 3, 4, 5, 6]]}}}, "json.a.segmentation"),
        ({"annotation": {"object": [{"xmin": 3}]}}, "annotation.object.xmin"),
        ({"label": "0 0.5 0.5 0.2 0.1\n"}, "label"),
        ({"bbox": "[4, 6, 30, 20]"}, "bbox"),
    ],
)
def test_nested_and_written_coordinates_are_refused(tmp_path, fields, path):
    data = table(tmp_path, **fields)
    assert data.map(ops.Normalize(0, 1))[0].keys() == {"image", *fields}
    for op in MOVING:
        with pytest.raises(fl.SampleError, match=f'"{path}" would no longer fit'):
            list(fl.Loader(data.map(op), 2, on_error="replace"))


def test_a_python_object_that_may_hold_boxes_is_refused():
    data = dataset(image=PHOTO).map(lambda sample: sample | {"target": {"boxes": BOXES}})
    with pytest.raises(fl.SampleError, match='"target" would no longer fit'):
        data.map(ops.Resize(20))[0]


def test_fields_that_only_sound_like_coordinates_stay(tmp_path):
    metadata = {"face_bboxes": [[0.1, 0.1, 0.2, 0.2]], "width": 999, "tags": ["box"]}
    fields = {"json": metadata, "points": 3, "label": "BMW 3 series", "labels": [1, 2], "width": 9}
    data = table(tmp_path, **fields, height=9, attention_mask=[[1, 1], [1, 0]])
    transforms = ops.RandomResizedCrop(8), ops.Normalize(0, 1), ops.RandomErasing()
    assert data.map(transforms)[0]["label"] == "BMW 3 series"
    fused = "DecodeImage > RandomResizedCrop > Normalize > RandomErasing"
    assert fused in fl.Loader(data.map(transforms), 2).explain()


def test_duplicates_are_found_beside_any_annotations(tmp_path):
    file = encode(photograph(HEIGHT, WIDTH))
    data = dataset(2, image=file, mask=file, bbox=BOXES)
    report = fl.dedup(data, tmp_path, method="image", field="image")
    assert report["duplicates"] == 1


EXACT = [
    ops.RandomCrop(36, padding=5, pad_if_needed=True),
    ops.CenterCrop(30),
    ops.RandomHorizontalFlip(),
    ops.RandomVerticalFlip(),
    ops.RandomRotation((90, 90), expand=True),
    ops.RandomAffine(0, (0.2, 0.2)),
    ops.RandomApply([ops.CenterCrop(25), ops.RandomHorizontalFlip()]),
]


@given(st.lists(st.sampled_from(EXACT), min_size=1, max_size=4), st.integers(0, 1000))
def test_points_stay_on_their_pixels(moves, seed):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    places = np.dstack([columns, rows]).reshape(-1, 2)
    image = np.dstack([columns + 1, rows + 1, rows]).astype(np.uint8)
    data = dataset(image=image, points=places, polygons=(places + 0.5).astype(np.float32))
    found = data.map(moves).sample(0, seed)
    y, x = np.nonzero(found["image"][..., 0])
    origins = found["image"][y, x].astype(int) - 1
    shown = origins[:, 1] * WIDTH + origins[:, 0]
    np.testing.assert_array_equal(found["points"][shown], np.stack([x, y], 1), strict=True)
    np.testing.assert_allclose(found["polygons"], found["points"] + 0.5, atol=1e-4)


def test_lists_of_points_keep_their_structure(tmp_path):
    polygons = [[[2.0, 4], [8, 4], [8, 10]], [[20, 20], [30, 30]]]
    found = table(tmp_path, polygons=polygons).map(ops.Resize((20, 112)))[0]["polygons"]
    for own, before in zip(found, polygons, strict=True):
        np.testing.assert_array_equal(own, np.multiply(before, (2, 0.5)))


def test_keypoints_lose_their_visibility_outside_and_are_not_flipped():
    keypoints = np.array([[[28, 20, 2], [1, 1, 1], [0, 0, 0]]], np.float32)
    data = dataset(image=PHOTO, keypoints=keypoints)
    found = data.map(ops.CenterCrop(20), ops.Resize(40))[0]["keypoints"]
    assert found.tolist() == [[[20, 20, 2], [0, 0, 0], [0, 0, 0]]]
    with pytest.raises(fl.ArgumentError, match="swap the left and right"):
        data.map(ops.RandomApply([ops.RandomHorizontalFlip()]))
    for odd in (keypoints.ravel(), keypoints + 0.5):
        with pytest.raises(fl.SampleError, match=r"last axis of \(x, y\)"):
            dataset(image=PHOTO, keypoints=odd).map(ops.Resize(9))[0]


@pytest.mark.parametrize("op", [ops.Resize(20), ops.RandomIoUCrop(), ops.SanitizeBoundingBoxes()])
def test_normalised_boxes_are_named(op):
    with pytest.raises(fl.SampleError, match="normalised, but they must be in pixels"):
        dataset(image=PHOTO, boxes=BOXES / (WIDTH, HEIGHT, WIDTH, HEIGHT)).map(op)[0]


def test_other_wrong_layouts_are_named():
    with pytest.raises(fl.SampleError, match="normalised"):
        dataset(image=PHOTO, points=np.array([[0.2, 0.7]])).map(ops.Resize(9))[0]
    with pytest.raises(fl.SampleError, match=r"convert \(x, y, width, height\)"):
        dataset(image=PHOTO, boxes=np.array([[30, 9, 5, 5], [9, 30, 9, 5]])).map(ops.Resize(9))[0]


def test_a_sliver_that_a_crop_leaves_is_not_taken_for_normalised():
    data = dataset(image=PHOTO, boxes=np.array([[5, 5, 18.5, 10.5]]))
    assert len(data.map(ops.CenterCrop(20), ops.SanitizeBoundingBoxes())[0]["boxes"]) == 0


def test_areas_follow_their_boxes():
    def areas(boxes):
        return (boxes[:, 2:] - boxes[:, :2]).prod(1)

    data = dataset(20, image=PHOTO, boxes=BOXES, area=areas(BOXES))
    for sample in data.map(ops.RandomResizedCrop(64), ops.RandomHorizontalFlip()):
        np.testing.assert_allclose(sample["area"], areas(sample["boxes"]), rtol=1e-4, atol=1e-3)


def test_coco_keypoints_are_read_moved_and_dropped_with_their_boxes(tmp_path):
    contents = json.loads(write_coco(tmp_path, 5).read_text())
    for number, own in enumerate(contents["annotations"]):
        own["keypoints"] = [number + 2, 7, 2, 0, 0, 0]
    path = tmp_path / "annotations/person_keypoints_val.json"
    path.write_text(json.dumps(contents))
    data = fl.open(path)
    theirs = COCO(path)
    transforms = (
        ops.DecodeImage(),
        ops.Resize((100, 100)),
        ops.SanitizeBoundingBoxes(drop_crowds=True),
    )
    for sample in data.map(transforms):
        image = theirs.imgs[int(sample["image_id"])]
        kept = [own["keypoints"] for own in theirs.imgToAnns[image["id"]] if not own["iscrowd"]]
        scale = (100 / image["width"], 100 / image["height"], 1)
        np.testing.assert_allclose(sample["keypoints"], np.reshape(kept, (-1, 2, 3)) * scale, 1e-6)


def test_a_coco_file_with_normalised_boxes_is_refused(tmp_path):
    contents = json.loads((path := write_coco(tmp_path, 5)).read_text())
    for own in contents["annotations"]:
        own["bbox"] = [side / 50 for side in own["bbox"]]
    path.write_text(json.dumps(contents))
    with pytest.raises(fl.SourceError, match="normalised"):
        fl.open(path)


@pytest.mark.parametrize(
    "fields",
    [{"bboxes": BOXES}, {"keypoints": BOXES[:, :2].copy()}, {"objects": {"bbox": [1, 2, 3, 4]}}],
    ids=" ".join,
)
def test_batch_ops_padding_and_devices_leave_no_coordinates_behind(fields):
    data = dataset(2, image=PHOTO, label=np.array(1), **fields)
    with pytest.raises(fl.ArgumentError, match="would leave the boxes"):
        data.map(ops.CutMix(num_classes=2))
    with pytest.raises(fl.SampleError, match="would leave the boxes"):
        list(fl.Loader(data.map(dict, ops.CutMix(num_classes=2)), 2))
    with pytest.raises(fl.SampleError, match="would move the image away"):
        list(fl.Loader(data, 2, collate=fl.Pad(side="left")))
    with pytest.raises(fl.ArgumentError, match=r"would leave the boxes|no longer fit"):
        fl.Loader(data.map(ops.Resize(9)), 2, output="torch", device="cpu", device_resize=True)


@pytest.mark.parametrize("field", [None, ["image", "label"]])
def test_a_table_of_yolo_labels_is_not_taken_for_a_mask(field):
    data = dataset(image=PHOTO, label=np.full((2, 5), 0.5, np.float32))
    with pytest.raises(fl.ArgumentError, match=r'"label" would no longer fit.*"boxes"'):
        data.map(ops.RandomHorizontalFlip(field=field))
