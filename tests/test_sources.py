"""Image folders, IDX files and arrays."""

import gzip
import os
import struct

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

import feedline as fl
from feedline import ops
from support import encode, frozen, keys, noise, photograph, write_files

JPEG = encode(photograph(8, 8))


def folder_of(root, *names):
    return write_files(root, dict.fromkeys(names, JPEG))


def test_order_and_labels_are_torchvisions(tmp_path):
    root = folder_of(
        tmp_path / "data",
        *["b/2.jpg", "b/10.JPG", "b/Z.Jpeg", "B/x.png", "a b/x.jpg", "a/x.webp", "10/x.tif"],
        *["a/deep/er/x.jpg", "a/deep-2/x.jpg", "a/deep/z.jpg", "猫/é 😀.jpg", "é/x.bmp"],
    )
    elsewhere = folder_of(tmp_path / "elsewhere", "1.jpg")
    (root / "linked").symlink_to(elsewhere)
    (root / "b/more").symlink_to(elsewhere)
    (root / "b/link.jpg").symlink_to(elsewhere / "1.jpg")
    ours = fl.open(root)
    theirs = ImageFolder(root)
    assert ours.classes == theirs.classes
    found = [
        (str(root / key), sample["label"]) for key, sample in zip(keys(ours), ours, strict=True)
    ]
    assert found == theirs.samples
    assert ours[-1]["image"] == JPEG
    assert ours.schema == {
        "image": fl.Field("encoded_image", None, None),
        "label": fl.Field("array", "int64", ()),
    }


def test_what_is_skipped_is_told(tmp_path, caplog):
    folder_of(tmp_path, "a/1.jpg", "a/notes.txt", "a/2.xml", "stray.jpg", "c/1.jpg")
    (tmp_path / "b").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "a/pipe.jpg")
    data = fl.open(tmp_path)
    assert [sample["label"] for sample in data] == [0, 2]
    for told in (
        "extension were skipped: 3, the first being a/2.xml",
        "outside any class folder were skipped: 1, the first being stray.jpg",
        "keep their number: 1, the first being b",
        "contains them were skipped: 1, the first being a/loop",
    ):
        assert told in caplog.text
        assert told in fl.Loader(data, 1).explain()


def test_the_content_decides_the_format(tmp_path):
    image = photograph(8, 9)
    data = fl.open(write_files(tmp_path, {"a/1.JPEG": encode(image, "PNG")})).map(ops.DecodeImage())
    np.testing.assert_array_equal(data[0]["image"], image)


def test_a_name_that_is_not_utf8(tmp_path):
    data = fl.open(folder_of(tmp_path, os.fsdecode(b"caf\xe9/\xff.jpg")))
    assert (data.key(0), data[0]["image"]) == (r"caf\xe9/\xff.jpg", JPEG)


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, "data/a/1.jpg"))
    data = fl.open("data")
    monkeypatch.chdir("/")
    assert data[0]["image"] == JPEG


def test_a_list_of_paths(tmp_path):
    folder_of(tmp_path, "x/a/1.jpg", "y/a/2.jpg")
    assert keys(fl.open([tmp_path / "x", tmp_path / "y"])) == ["a/1.jpg", "a/2.jpg"]


def test_missing_and_empty_folders_fail_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist") as caught:
        fl.open(tmp_path / "nowhere")
    assert isinstance(caught.value, fl.SourceError)
    with pytest.raises(fl.SourceError, match="holds no images; expected files such as"):
        fl.open(tmp_path)
    with pytest.raises(fl.SourceError, match=r"such as a/1\.avif.*extensions="):
        fl.open(folder_of(tmp_path, "a/1.avif"))
    with pytest.raises(fl.SourceError, match=r"such as b/1\.dat.*extensions="):
        fl.open(folder_of(tmp_path / "other", "b/1.dat"))
    with pytest.raises(fl.SourceError, match="for images, open their folder"):
        fl.open(tmp_path / "other/b/1.dat")
    with pytest.raises(fl.SourceError, match="matches no file"):
        fl.open(tmp_path / "*/*.jpg")
    with pytest.raises(fl.ArgumentError, match="the scheme must be s3, gs"):
        fl.open("nonsense://bucket/train")


def idx(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


@pytest.mark.parametrize("images_name", ["t-images-idx3-ubyte", "t-images-idx3-ubyte.gz"])
@pytest.mark.parametrize("labels_name", ["t-labels-idx1-ubyte", "t-labels-idx1-ubyte.gz"])
def test_idx_images_find_their_labels(tmp_path, images_name, labels_name):
    images = noise(7, 5, 4)
    labels = noise(7)
    for name, array in [(images_name, images), (labels_name, labels)]:
        write_files(tmp_path, {name: gzip.compress(idx(array)) if ".gz" in name else idx(array)})
    (batch,) = fl.Loader(fl.open(tmp_path / images_name), 7)
    np.testing.assert_array_equal(batch["image"], images, strict=True)
    np.testing.assert_array_equal(batch["label"], labels.astype(np.int64), strict=True)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4", "f8"])
def test_idx_types_are_big_endian(tmp_path, dtype):
    values = (np.arange(12).reshape(4, 3) * 9.5 - 20).astype(dtype)
    (batch,) = fl.Loader(fl.open(write_files(tmp_path, {"x": idx(values)}) / "x"), 4)
    np.testing.assert_array_equal(batch["data"], values, strict=True)


def test_fashion_mnist(fashion_mnist):
    path = fashion_mnist / "t10k-images-idx3-ubyte.gz"
    (batch,) = fl.Loader(fl.open(path), 10_000)
    assert batch["image"].shape == (10_000, 28, 28)
    assert batch["image"].tobytes() == gzip.decompress(path.read_bytes())[16:]
    assert np.bincount(batch["label"]).tolist() == [1000] * 10


def test_arrays_of_any_layout(tmp_path):
    values = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
    np.save(tmp_path / "x.npy", values)
    arrays = {
        "strided": values[:, ::2, ::-1],
        "fortran": np.asfortranarray(values),
        "big_endian": values.astype(">i2"),
        "unaligned": np.frombuffer(b"x" + values.tobytes(), np.float32, offset=1).reshape(5, 12),
        "mapped": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "tensor": torch.from_numpy(values),
        "nested": values.tolist(),
        "flags": values[:, 0, 0] > 20,
        "nothing": np.zeros((5, 0)),
        "range": range(5),
    }
    (batch,) = fl.Loader(fl.from_arrays(arrays), 5, shuffle=True)
    for name, array in arrays.items():
        np.testing.assert_array_equal(batch[name], np.asarray(array)[batch.indices], name)


def test_values_that_do_not_stack_arrive_as_lists():
    columns = {
        "text": ["a", "é"],
        "bytes": [b"x\0", b""],
        "dicts": [{"a": 1}, None],
        "complex": [1j, 2j],
    }
    ragged = [noise(2, 3), noise(4, 3)]
    data = fl.from_arrays({**columns, "names": np.array(["p", "qq"]), "ragged": ragged})
    (batch,) = fl.Loader(data, 2)
    assert {name: batch[name] for name in columns} == columns
    assert batch["names"] == ["p", "qq"]
    assert [row.tolist() for row in batch["ragged"]] == [row.tolist() for row in ragged]
    assert data.schema["ragged"] == fl.Field("image", "uint8", (None, 3))
    assert fl.Loader(data.map(ops.Resize((2, 2))), 2).batch_at(0)["ragged"].shape == (2, 2, 2)


def test_no_write_reaches_the_dataset():
    def overwrite(sample):
        sample["x"][:] = 0
        return sample

    original = noise(4, 3)
    data = fl.from_arrays({"x": original})
    before = frozen(fl.Loader(data, 4).batch_at(0))
    overwrite(data[0])
    overwrite(fl.Loader(data, 4).batch_at(0))
    list(fl.Loader(data.map(overwrite), 4))
    assert frozen(fl.Loader(data, 4).batch_at(0)) == before
    np.testing.assert_array_equal(original, noise(4, 3))


def test_no_change_to_a_container_reaches_the_dataset():
    data = fl.from_arrays({"ids": [[1, 2], [3]], "meta": [{"tags": ["a"]}, {}]})
    data[0]["ids"].append(0)
    fl.Loader(data, 2).batch_at(0)["meta"][0]["tags"].clear()
    assert data[0] == {"ids": [1, 2], "meta": {"tags": ["a"]}}


def test_a_tensor_may_move_its_memory_afterwards():
    whole = torch.full((50, 784), 7, dtype=torch.uint8)
    row = torch.full((999,), 7)
    data = fl.from_arrays({"x": whole, "ragged": [row] * 49 + [row[:5]]})
    for tensor in (whole, row):
        tensor.zero_().share_memory_()
    assert all((values == 7).all() for values in data[0].values())


def test_nothing_is_rounded_or_unmasked():
    columns = {"unsigned": [1, 2**63 + 1], "wide": [-1, 2**63 + 1]}
    masked = np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]])
    (batch,) = fl.Loader(fl.from_arrays({**columns, "masked": masked}), 2)
    assert {name: list(map(int, batch[name])) for name in columns} == columns
    assert batch["masked"][0].tolist() == [1, None]
