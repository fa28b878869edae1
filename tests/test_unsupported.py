"""Files of a sound format that is not supported are named, and are never left out silently."""

import io
import pickle
import sqlite3
import zipfile

import pytest
import soundfile
import torch

import feedline as fl
from media_support import voice
from support import encode, keys, noise, photograph, write_files

JPEG = encode(photograph(8, 8))


def test_avif(tmp_path):
    files = {f"{name}/1.jpg": JPEG for name in "ab"}
    files |= {f"{name}/2.avif": encode(photograph(8, 8), "AVIF") for name in "ab"}
    write_files(tmp_path, files)
    for source, options in [(tmp_path, {}), (tmp_path / "*/*", {}), (tmp_path, {"watch": True})]:
        with pytest.raises(fl.SourceError, match=r'AVIF files, such as a/2\.avif.*=\["jpg"\] to'):
            fl.open(source, **options)
    assert len(fl.open(tmp_path, extensions=["jpg"])) == len(fl.open(tmp_path / "*/*.jpg")) == 2
    data = fl.open(tmp_path, extensions=["avif", "jpg"])
    assert dict(zip(keys(data), (own["image"] for own in data), strict=True)) == files


def test_opus(tmp_path):
    soundfile.write(tmp_path / "a.opus", voice(8000), 16000, "OPUS", format="OGG")
    for source in (tmp_path, tmp_path / "a.opus"):
        with pytest.raises(fl.SourceError, match=r"Opus files, such as a\.opus.*not supported"):
            fl.open(source)
    (sample,) = fl.open(tmp_path, extensions=["opus"])
    assert len(soundfile.read(io.BytesIO(sample["audio"]))[0]) == 8000


@pytest.mark.parametrize(
    ("usual", "other", "name"),
    [
        ("jpg", "HEIC", "HEIC"),
        ("png", "jxl", "JPEG XL"),
        ("png", "jp2", "JPEG 2000"),
        ("wav", "m4a", "AAC"),
        ("mp3", "aac", "AAC"),
    ],
)
def test_one_unsupported_file_among_many_is_named(tmp_path, usual, other, name):
    write_files(tmp_path, {f"a/{n}.{usual}": b"?" for n in range(99)} | {f"a/x.{other}": b"?"})
    with pytest.raises(fl.SourceError, match=rf"{name}.* files, such as a/x\.{other}"):
        fl.open(tmp_path)


@pytest.mark.parametrize(
    ("field", "extensions"),
    [
        ("image", ["JFIF", "JPG", "jpe", "pnm"]),
        ("audio", ["AIFF", "WAV", "aif", "rf64", "sph", "w64"]),
        ("video", ["MP4", "flv", "wmv"]),
    ],
)
def test_usual_extensions_are_samples(tmp_path, field, extensions):
    write_files(tmp_path, {f"1.{extension}": b"?" for extension in extensions})
    for data in (fl.open(tmp_path), fl.open(tmp_path / "*")):
        assert (list(data.schema), keys(data)) == ([field], [f"1.{own}" for own in extensions])


def containers():
    archive = io.BytesIO()
    tensors = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.jpg", JPEG)
    torch.save(torch.zeros(3), tensors)
    database = sqlite3.connect(":memory:")
    database.execute("create table t (x)")
    sqlite = database.serialize()
    database.close()
    other = noise(600).tobytes()
    dicom = bytes(128) + b"DICM" + bytes(400)
    return [
        ("HDF5.*h5py.*from_python", {"a.h5": b"\x89HDF\r\n\x1a\n" + other, "meta.json": b"{}"}),
        ("LMDB.*from_python", {"data.mdb": other, "lock.mdb": other}),
        ("Zarr.*from_python", {".zarray": b"{}", "0.0": other}),
        ("Zarr.*from_python", {"zarr.json": b'{"zarr_format": 3}', "c/0/0": other}),
        ("Zarr.*from_python", {"a.zarr/x/0": other, "a.zarr/x/1": other}),
        ("DICOM.*pydicom", {f"p/{n}.dcm": dicom for n in range(9)} | {"t.csv": b"a\n1\n"}),
        ("DICOM", {"IM0001": dicom}),
        ("Avro.*from_python", {"a.avro": b"Obj\x01" + other}),
        ("ORC.*from_python", {"a.orc": b"ORC" + other}),
        ("SQLite.*from_python", {"a.sqlite": sqlite}),
        ("SQLite", {"a.db": sqlite}),
        ("pickle.*from_python", {"a.pkl": pickle.dumps([1])}),
        ("pickle", {"data_batch_1": pickle.dumps({"data": 1}, 2)}),
        (r"\.pt.*torch\.load", {"a.pt": tensors.getvalue()}),
        ("safetensors.*from_python", {"a.safetensors": other}),
        (r"\.xlsx.*read_excel", {"a.xlsx": archive.getvalue()}),
        ("MDS.*from_python", {"index.json": b'{"shards": []}', "shard.00000.mds.zstd": other}),
        ("zip.*unpack", {"a.zip": archive.getvalue()}),
        (r"\.hdr/\.img.*nibabel", {"a.hdr": other, "a.img": other}),
    ]


@pytest.mark.parametrize("number", range(len(containers())))
def test_an_unsupported_container_is_named(tmp_path, number):
    problem, files = containers()[number]
    write_files(tmp_path, files)
    sources = [tmp_path, tmp_path / "**/*"] + [tmp_path / min(files)] * (len(files) == 1)
    for source in sources:
        with pytest.raises(fl.SourceError, match=problem) as caught:
            fl.open(source)
        assert "damaged" not in str(caught.value)


def test_an_unsupported_file_beside_the_data_is_no_obstacle(tmp_path):
    others = {"model.pt": b"?", "all.zip": b"?", "logo.svg": b"?"}
    table = write_files(tmp_path / "table", others | {"t.csv": b"x\n1\n"})
    images = write_files(tmp_path / "images", others | {"a/1.jpg": JPEG})
    assert (fl.open(table)[0], keys(fl.open(images))) == ({"x": 1}, ["a/1.jpg"])
