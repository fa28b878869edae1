"""A folder's labels are the same by its path, by a glob, in a bucket and under watch=."""

import os

import pytest
from torchvision.datasets import DatasetFolder

import feedline as fl
from support import encode, keys, photograph, write_files

JPEG = encode(photograph(8, 8))
CLASSES = ["10", "9", "Zebra", "a", "a b", "a-b", "a.b", "dog", "é", "猫"]


def folder_of(root, *names):
    return write_files(root, dict.fromkeys(names, JPEG))


def labels(data):
    return {key: int(sample["label"]) for key, sample in zip(keys(data), data, strict=True)}


def awkward(root, extension):
    """A folder with classes of all kinds, and torchvision's classes and labels for it."""
    data = folder_of(root / "data", *(f"{name}/1.{extension}" for name in CLASSES))
    folder_of(data, f"a/deep/2.{extension}", f"dog/deep-er/x/3.{extension}", f"loose.{extension}")
    folder_of(data, "b/notes.txt", "c/.keep")
    (data / "linked").symlink_to(folder_of(root / "elsewhere", f"4.{extension}"))
    theirs = DatasetFolder(data, str, (extension,), allow_empty=True)
    expected = {os.path.relpath(path, data): label for path, label in theirs.samples}
    folder_of(data, f".hidden/5.{extension}")
    return data, theirs.classes, expected


@pytest.mark.parametrize("extension", ["jpg", "wav", "mp4"])
def test_paths_and_globs_give_torchvisions_labels(tmp_path, extension):
    root, classes, expected = awkward(tmp_path, extension)
    for source in (root, root / f"**/*.{extension}"):
        assert list(labels(fl.open(source)).items()) == list(expected.items())
    globs = [f"*/*.{extension}", "d*/**/*", "{é,dog}/*.*", f"*/deep/*.{extension}"]
    for source in [*(root / glob for glob in globs), [root / "9/*", root / f"dog/1.{extension}"]]:
        data = fl.open(source)
        assert data.classes == classes
        assert labels(data).items() <= expected.items()
    assert fl.open(root / f"dog/*.{extension}").classes is None


@pytest.mark.parametrize("extension", ["jpg", "wav"])
def test_a_bucket_gives_torchvisions_labels(tmp_path, s3, extension):
    root, classes, expected = awkward(tmp_path, extension)
    url = s3.upload(root, f"classes/{extension}")
    s3.put(f"classes/{extension}/linked/4.{extension}", JPEG)
    data = fl.open(url, storage_options=s3.options())
    assert (data.classes, list(labels(data).items())) == (classes, list(expected.items()))
    some = fl.open(f"{url}/d*/*.{extension}", storage_options=s3.options())
    assert labels(some) == {f"dog/1.{extension}": classes.index("dog")}


def test_a_watched_folder_gives_torchvisions_labels(tmp_path):
    root, classes, expected = awkward(tmp_path, "jpg")
    data = fl.open(root, watch=True)
    assert (data.classes, labels(data)) == (classes, expected)
    folder_of(root, "b/1.jpg", "馬/notes.txt", "鳥/1.jpg")
    (batch,) = fl.Loader(data, 99)
    by_path = labels(fl.open(root))
    assert batch["label"].tolist() == [*expected.values(), by_path["b/1.jpg"], by_path["鳥/1.jpg"]]


def test_folders_of_frames(tmp_path):
    folder_of(tmp_path, "a/notes.txt", "run/v1/1.jpg", "run/v1/2.jpg", "sit/v2/1.jpg", "cover.jpg")
    assert labels(fl.open(tmp_path, "frame_folder")) == {"run/v1": 1, "sit/v2": 2}
    assert labels(fl.open(tmp_path / "s*/*/*.jpg", "frame_folder")) == {"sit/v2": 2}
    assert labels(fl.open(tmp_path, "frame_folder", classes=["sit", "x"])) == {"sit/v2": 0}


def test_a_list_of_folders_has_the_classes_within_them(tmp_path):
    folder_of(tmp_path, *(f"{part}/{name}/1.jpg" for part in "xy" for name in ("cat", "dog")))
    for source, options in [
        ([tmp_path / "x", tmp_path / "y"], {}),
        ([tmp_path / "x", tmp_path / "y"], {"watch": True}),
        (tmp_path / "{x,y}/*/*.jpg", {}),
        (tmp_path / "{x,y}/*/*.jpg", {"classes": ["cat", "dog"]}),
    ]:
        data = fl.open(source, **options)
        assert (data.classes, [own["label"] for own in data]) == (["cat", "dog"], [0, 1, 0, 1])
    folder_of(tmp_path, "y/ant/1.jpg")
    with pytest.raises(fl.ArgumentError, match="different classes"):
        fl.open(tmp_path / "{x,y}/*/*.jpg")


def test_a_glob_reads_a_name_that_is_not_utf8(tmp_path):
    folder_of(tmp_path, os.fsdecode(b"caf\xe9/\xff.jpg"), "cafe/1.jpg")
    assert labels(fl.open(tmp_path / "*/*.jpg")) == labels(fl.open(tmp_path))
