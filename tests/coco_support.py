"""A small dataset in COCO's layout."""

import json

import numpy as np
from pycocotools import mask as rle

from support import photograph


def segmentation(rng, height, width):
    """Polygons, or runs that are packed or plain."""
    if (kind := rng.integers(4)) < 2:
        sizes = rng.integers(3, 9, kind + 1)
        return [(rng.random((n, 2)) * (width, height)).round(2).ravel().tolist() for n in sizes]
    if kind == 2:
        blobs = np.asarray(photograph(height, width, rng.integers(99)))[..., 0] > 150
        counts = rle.encode(np.asfortranarray(blobs, np.uint8))["counts"].decode()
    else:
        turns = np.sort(rng.integers(height * width, size=9))
        counts = np.diff(turns, prepend=0, append=height * width).tolist()
    return {"size": [height, width], "counts": counts}


def write_coco(root, count):
    """Gives the annotations' path. Some images have no object, and ids are in no order."""
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    (root / "val").mkdir(parents=True)
    (root / "annotations").mkdir()
    for number in rng.permutation(count).tolist():
        height, width = rng.integers(50, 80, 2).tolist()
        photograph(height, width, number).save(root / f"val/{number}.jpg")
        image = {"id": 7 * number, "file_name": f"{number}.jpg", "height": height, "width": width}
        images.append(image)
        for _ in range(number % 5):
            shape = segmentation(rng, height, width)
            box = rng.uniform(2, 25, 4).round(2).tolist()
            thing = {"id": len(annotations), "image_id": 7 * number, "bbox": box}
            thing |= {"category_id": int(rng.choice([1, 3])), "segmentation": shape}
            annotations.append(thing | {"iscrowd": int(rng.random() < 0.2)})
    categories = [{"id": 3, "name": "dog"}, {"id": 1, "name": "cat"}]
    path = root / "annotations/instances_val.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path
