"""Bad samples, wrong arguments and impossible pipelines."""

import pickle
import shutil

import numpy as np
import pytest

import feedline as fl
from feedline import ops
from support import encode, noise, numbers, photograph, write_files

TRAIN = fl.recipes.imagenet_train(16)
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "empty": lambda path: path.write_bytes(b""),
    "an HTML page": lambda path: path.write_bytes(b"<html>404</html>"),
    "No such file": lambda path: path.unlink(),
}


@pytest.fixture
def root(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_bad_file_is_raised_or_replaced(root, reason, caplog):
    data = fl.open(root).map(TRAIN)
    path = root / "dog/04.jpg"
    DAMAGE[reason](path)
    op = "DecodeImage" if path.exists() else "read"
    with pytest.raises(fl.SampleError, match=f"{op} failed on {path} .*{reason}") as caught:
        list(fl.Loader(data, 4))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.key, error.index, error.op) == ("dog/04.jpg", 9, op)

    loader = fl.Loader(data, 24, on_error="replace")
    (batch,) = loader
    assert np.flatnonzero(~batch.valid).tolist() == [9]
    np.testing.assert_array_equal(batch["image"][9], batch["image"][batch.indices[9]])
    assert (loader.stats()["errors"], loader.stats()["recent_errors"]) == (1, [str(error)])
    assert str(error) in caplog.text


def test_a_broken_link_is_a_bad_sample(root, caplog):
    (root / "cat/zz.jpg").symlink_to("nowhere")
    with pytest.raises(fl.SampleError, match=r"read failed on .*zz\.jpg"):
        list(fl.Loader(fl.open(root), 4))
    assert "broken links: 1" in caplog.text


def test_after_an_error_nothing_is_lost(root):
    path = root / "dog/04.jpg"
    loader = fl.Loader(fl.open(root).map(TRAIN), 4)
    contents = path.read_bytes()
    path.write_bytes(b"")
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    for _ in range(2):
        with pytest.raises(fl.SampleError):
            next(batches)
        assert loader.state_dict()["position"] == 8
    path.write_bytes(contents)
    assert [index for batch in [*seen, *batches] for index in batch.indices] == list(range(24))


def test_max_errors_counts_within_an_epoch(root):
    for name in ("cat/00.jpg", "owl/23.jpg"):
        (root / name).write_bytes(b"")
    data = fl.open(root).map(TRAIN)
    loader = fl.Loader(data, 4, on_error="replace", max_errors=2)
    assert len([*loader, *loader]) == 12
    with pytest.raises(fl.SampleError, match=r"owl/23\.jpg.*max_errors=1"):
        list(fl.Loader(data, 4, on_error="replace", max_errors=1))


def test_a_dataset_with_no_good_sample_raises(tmp_path):
    data = fl.open(write_files(tmp_path, {f"a/{n}.jpg": b"x" for n in range(200)})).map(TRAIN)
    with pytest.raises(fl.SampleError, match="in its place failed too"):
        list(fl.Loader(data, 4, on_error="replace"))


def test_the_op_that_fails_is_named_within_a_fused_pass(photos):
    data = fl.open(photos).map(ops.DecodeImage(), ops.RandomCrop(50), ops.Normalize(0, 1))
    with pytest.raises(fl.SampleError, match=r"RandomCrop failed on .*00\.jpg.*pad_if_needed"):
        data[0]


def test_a_sliver_cannot_be_resized_into_a_monster():
    from PIL import Image

    data = fl.from_arrays({"image": [encode(Image.new("L", (60000, 1)), "PNG")]})
    with pytest.raises(fl.SampleError, match=r"Resize failed.*above the limit"):
        data.map(fl.recipes.imagenet_eval())[0]


DECODE = ops.DecodeImage()
NORMALIZE = ops.Normalize(0, 1)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([ops.Resize(8)], r"Resize: .*put DecodeImage\(\) before it"),
        ([ops.Cast("float32")], r"Cast: .*put DecodeImage\(\) before it"),
        ([DECODE, DECODE], "DecodeImage: .*leave it out"),
        ([DECODE, NORMALIZE, ops.CenterCrop(8)], "CenterCrop: .*put it before Normalize"),
        ([DECODE, ops.Cast("float32"), NORMALIZE], "Normalize: .*start from uint8"),
        ([dict, NORMALIZE, ops.Resize(8)], "Resize: .*put it before Normalize"),
        ([DECODE, ops.Normalize((0, 0), 1)], "mean has 2 values"),
        ([DECODE, ops.RandomCrop(8, fill=(1, 2))], "fill has 2 values"),
        ([DECODE, ops.Resize(8, field="img")], 'no field "img"; the fields are .*label'),
        ([DECODE, ops.Resize(8, field="label")], "name an image with field="),
        ([ops.DecodeImage], r"write DecodeImage\(\.\.\.\)"),
        ([fl.recipes.imagenet_train], r"write imagenet_train\(\)"),
        (["decode"], "map takes ops, callables and lists"),
    ],
)
def test_an_impossible_pipeline_fails_at_once(photos, transforms, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.open(photos).map(*transforms)


def images(*shape, **more):
    return fl.from_arrays({"image": noise(2, *shape), **more})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Resize(0), "Resize: size must be a positive integer"),
        (lambda: ops.Resize(-1), "size: .*not negative"),
        (lambda: ops.Resize(2.5), "size: .*expected an integer"),
        (lambda: ops.Resize((1, 2, 3)), r"\(height, width\)"),
        (lambda: ops.Resize(10**6), "above the limit"),
        (lambda: ops.Resize(8, max_size=4), "max_size=4"),
        (lambda: ops.Resize(object()), "pass a number"),
        (lambda: ops.RandomCrop(8, padding=(1, 2, 3)), "1, 2 or 4 integers"),
        (lambda: ops.RandomCrop(8, fill=300), "from 0 to 255"),
        (lambda: ops.RandomCrop(8, padding_mode="wrap"), "padding_mode: .*`reflect`"),
        (lambda: ops.RandomResizedCrop(8, scale=(1, 0.5)), "low <= high"),
        (lambda: ops.RandomResizedCrop(8, ratio=(0, 1)), "ratio must be"),
        (lambda: ops.RandomHorizontalFlip(2), "from 0 to 1"),
        (lambda: ops.Normalize(0, 0), "std must be above 0"),
        (lambda: ops.Normalize(np.nan, 1), "must be finite"),
        (lambda: ops.Normalize((123.7, 116.3, 103.5), 58.0), "divide them by 255"),
        (lambda: ops.Normalize(0, 1, dtype="int8"), "dtype: .*`bfloat16`"),
        (lambda: fl.recipes.imagenet_train(0), "size must be"),
        (lambda: images(4, 4).map(ops.RandomCrop(8)), "too small for a crop"),
        (lambda: images(3, 8, 8).map(NORMALIZE), "height × width × channels"),
        (lambda: images(4, 4).map(TRAIN), "leave it out"),
        (lambda: images(4, 4, depth=noise(2, 4, 4)).map(NORMALIZE), "several images"),
        (lambda: numbers(2).map(NORMALIZE), "there is no image"),
        (lambda: fl.open(3), "source must be a path"),
        (lambda: fl.open(""), "source must be a path"),
        (lambda: fl.open(".", "zip"), "format must be one of"),
        (lambda: fl.open(".", labels="y"), "labels= is an option of the idx format"),
        (lambda: fl.open(".", classes="cat"), "list of strings"),
        (lambda: fl.open(".", classes=["a", "a"]), "twice"),
        (lambda: fl.open(".", classes=["no such class"]), "names no subfolder"),
        (lambda: fl.from_arrays(np.zeros(3)), "needs a dict"),
        (lambda: fl.from_arrays({}), "at least one array"),
        (lambda: fl.from_arrays({"a": 1}), "a value per sample"),
        (lambda: fl.from_arrays({"a": np.float32(1)}), "a value per sample"),
        (lambda: fl.from_arrays({"a": [1], "b": [1, 2]}), '"a" has 1 rows and "b" has 2'),
        (lambda: fl.concat([]), "at least one"),
        (lambda: fl.concat(numbers(2)), "a list of Feedline datasets"),
        (lambda: fl.concat([numbers(2), images(4, 4)]), "same fields and types"),
        (lambda: fl.concat([numbers(2), fl.from_arrays({"n": [0.5]})]), "same fields and types"),
        (lambda: numbers(2).select([0.5]), "list of integers"),
        (lambda: numbers(2).select([True]), "mask of 2 booleans"),
        (lambda: numbers(2)["n"], "index must be an integer"),
        (lambda: numbers(2).split([0.5, 0.5]), "needs a dict"),
        (lambda: numbers(2).split({"a": 80, "b": 20}), "add up to 1"),
        (lambda: numbers(2).split({"a": 1}, stratify="y"), 'stratify: there is no field "y"'),
        (lambda: numbers(2).split({"a": 1}, group=[1]), "group: 1 values for 2 samples"),
        (lambda: numbers(2).rename({"m": "k"}), 'no field "m"'),
        (lambda: images(4, 4, n=[1, 2]).rename({"n": "image"}), "two fields"),
        (lambda: fl.Loader([1, 2], 1), "needs a dataset"),
        (lambda: fl.Loader(numbers(0), 1), "the dataset is empty"),
        (lambda: fl.Loader(numbers(2), 0), "batch_size must be at least 1"),
        (lambda: fl.Loader(numbers(2), 1.5), "Buckets or a whole number"),
        (lambda: fl.Loader(numbers(2), 2**40, last="pad"), "lower batch_size"),
        (lambda: fl.Loader(numbers(2), 3, last="drop"), "would drop all 2 samples"),
        (lambda: fl.Loader(numbers(2), 1, last=True), "last must be one of"),
        (lambda: fl.Loader(numbers(2), 1, shuffle="yes"), "shuffle must be"),
        (lambda: fl.Loader(numbers(2), 1, seed=-1), "seed must be"),
        (lambda: fl.Loader(numbers(2), 1, rank=2, world_size=2), "rank must be below"),
        (lambda: fl.Loader(numbers(2), 1, world_size=2), "pass rank="),
        (lambda: fl.Loader(numbers(2), 1, workers=-1), "workers must be 'auto' or"),
        (lambda: fl.Loader(numbers(2), 1, workers=10**6), "at most 1024"),
        (lambda: fl.Loader(numbers(2), 1, memory="lots"), "memory: .*not a size"),
        (lambda: fl.Loader(numbers(2), 2, memory=15), "raise memory or lower batch_size"),
        (lambda: fl.Loader(numbers(2), 1, on_error="skip"), "on_error must be one of"),
        (lambda: fl.Loader(numbers(2), 1, max_errors=1), "no effect unless"),
        (lambda: fl.Loader(numbers(2), 1, output="list"), "output must be one of"),
        (lambda: fl.Loader(numbers(2), 1, valid_field="n"), "choose another"),
        (lambda: fl.Loader(numbers(2), 1).set_epoch(-1), "epoch must be"),
    ],
)
def test_a_wrong_argument_says_what_to_change(call, message, photos, monkeypatch):
    monkeypatch.chdir(photos)
    with pytest.raises(fl.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("field", ["image", "jpg"])
@pytest.mark.parametrize("source", ["arrays", "python"])
def test_a_missing_value_is_a_bad_sample_wherever_it_comes_from(source, field):
    files = [encode(photograph(9, 9)), None, encode(photograph(9, 9, 1))]
    data = {
        "arrays": fl.from_arrays({field: files, "note": [None, None, "a"]}),
        "python": fl.from_python([{"note": None, field: file} for file in files]),
    }[source]
    assert data[1][field] is None
    decoded = data.map(ops.DecodeImage())
    with pytest.raises(fl.SampleError, match=r"DecodeImage failed on .* 1 .* has no value"):
        decoded[1]
    (batch,) = fl.Loader(decoded, 3, on_error="replace")
    assert batch.valid.tolist() == [True, False, True]


def test_a_missing_value_elsewhere_hides_no_mistake():
    data = fl.from_python([{"note": None, "image": 1.5}]).map(ops.DecodeImage())
    with pytest.raises(fl.SampleError, match="does not fit what follows"):
        list(fl.Loader(data, 1, on_error="replace"))
