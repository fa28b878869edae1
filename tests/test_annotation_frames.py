"""An image with an orientation tag and its annotations end up in one frame, against Pillow."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import feedline as fl
from feedline import ops
from support import encode, write_files

QUARTER_TURNS = [5, 6, 7, 8]


def tagged(orientation, format="PNG"):
    """A file 61 high and 80 wide that is black but for one white rectangle."""
    pixels = np.zeros((61, 80, 3), np.uint8)
    pixels[8:24, 16:48] = 255
    exif = Image.Exif()
    exif[274] = orientation
    return encode(Image.fromarray(pixels), format, exif=exif)


def white(file, is_upright):
    image = Image.open(io.BytesIO(file))
    return (np.asarray(ImageOps.exif_transpose(image) if is_upright else image)[..., 0] > 127) * 1


def box_of(mask):
    return list(Image.fromarray(mask.astype(np.uint8)).getbbox())


def write_coco(folder, file, mask, size=None):
    left, top, right, bottom = box_of(mask)
    height, width = size or mask.shape
    polygon = [left, top, right, top, right, bottom, left, bottom]
    thing = {"image_id": 1, "category_id": 1, "segmentation": [polygon]}
    contents = {
        "images": [{"id": 1, "file_name": "a", "height": height, "width": width}],
        "annotations": [thing | {"bbox": [left, top, right - left, bottom - top]}],
    }
    write_files(folder, {"images/a": file, "instances_train.json": json.dumps(contents).encode()})
    return folder / "instances_train.json"


def table(folder, file, **fields):
    row = {"image": {"bytes": file, "path": "a"}} | fields
    pq.write_table(pa.Table.from_pylist([row]), folder / "train.parquet")
    return fl.open(folder / "train.parquet")


def test_coco_exif_inside(tmp_path):
    file = tagged(6, "JPEG")
    sample = fl.open(write_coco(tmp_path, file, white(file, True))).map(ops.DecodeImage())[0]
    left, top, right, bottom = sample["boxes"][0].astype(int)
    assert sample["image"].shape == (80, 61, 3)
    assert sample["image"][top:bottom, left:right].min() > 200


@pytest.mark.parametrize("applies", [True, False])
@pytest.mark.parametrize("drawn_upright", [True, False])
@pytest.mark.parametrize("orientation", QUARTER_TURNS)
class TestEitherFrame:
    def test_coco(self, tmp_path, orientation, drawn_upright, applies):
        file = tagged(orientation, "JPEG")
        data = fl.open(write_coco(tmp_path, file, white(file, drawn_upright)), masks=True)
        decoded = data.map(ops.DecodeImage("RGB", applies))
        expected = white(file, applies)
        assert data[0]["boxes"].tolist() == [box_of(white(file, True))]
        for own, mask in [
            (decoded, expected),
            (decoded.map(ops.RandomVerticalFlip(1)), expected[::-1]),
        ]:
            np.testing.assert_array_equal(own[0]["image"][..., 0] > 127, mask)
            np.testing.assert_array_equal(own[0]["masks"], [mask])
            assert own[0]["boxes"].tolist() == [box_of(mask)]

    def test_a_mask_file_without_a_tag(self, tmp_path, orientation, drawn_upright, applies):
        file = tagged(orientation)
        numbers = Image.fromarray(white(file, drawn_upright).astype(np.uint8)).convert("P")
        data = table(tmp_path, file, annotation={"bytes": encode(numbers, "PNG"), "path": "b"})
        image = ops.DecodeImage("RGB", applies)
        mask = ops.DecodeImage("INDEX", field="annotation")
        together = ops.DecodeImage("RGB", applies, field=["annotation", "image"])
        for transforms in ([image, mask], [mask, image], [together], [image, dict, mask]):
            np.testing.assert_array_equal(
                data.map(transforms)[0]["annotation"], white(file, applies)
            )

    def test_a_table_with_a_width_and_a_height(self, tmp_path, orientation, drawn_upright, applies):
        file = tagged(orientation)
        drawn = white(file, drawn_upright)
        expected = white(file, applies)
        box = box_of(drawn)
        size = dict(zip(["height", "width"], drawn.shape, strict=True))
        data = table(tmp_path, file, boxes=[box], points=[box[:2]], **size)
        found = data.map(ops.DecodeImage("RGB", applies))[0]
        assert np.asarray(found["boxes"]).tolist() == [box_of(expected)]
        assert (found["height"], found["width"]) == expected.shape
        assert expected[tuple(found["points"][0][::-1])] == 1


def test_any_other_size_is_a_bad_sample_that_names_both(tmp_path):
    file = tagged(6)
    sizes = "30 high and 40 wide, but the image is 80 high and 61 wide"
    with pytest.raises(fl.SampleError, match=sizes):
        fl.open(write_coco(tmp_path, file, white(file, True), (30, 40)))[0]
    for fields in ({"boxes": [[1, 2, 9, 9]]}, {"objects": {"bbox": [[1, 2, 9, 9]]}}):
        with pytest.raises(fl.SampleError, match=sizes):
            table(tmp_path, file, height=30, width=40, **fields).map(ops.DecodeImage())[0]
    data = table(
        tmp_path, file, mask={"bytes": encode(Image.new("L", (40, 30)), "PNG"), "path": ""}
    )
    transforms = [ops.DecodeImage(), ops.DecodeImage("INDEX", field="mask")]
    for own in (transforms, transforms[::-1], ops.DecodeImage(field=["image", "mask"])):
        with pytest.raises(fl.SampleError, match=sizes):
            data.map(own)[0]


def test_annotations_that_cannot_be_turned_are_a_bad_sample(tmp_path):
    file = tagged(6)
    data = table(tmp_path, file, height=61, width=80, objects={"bbox": [[1, 2, 9, 9]]})
    with pytest.raises(fl.SampleError, match=r'"objects\.bbox" cannot be rotated'):
        data.map(ops.DecodeImage())[0]
    with pytest.raises(fl.SampleError, match="fit it only when it is 61 high and 80 wide"):
        table(tmp_path, file, boxes=[[60, 2, 79, 9]]).map(ops.DecodeImage())[0]
