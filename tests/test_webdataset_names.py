"""Which members of a tar make a sample, and which extensions make a field."""

import io

import numpy as np
import pytest
import soundfile

import feedline as fl
from feedline import ops
from shards import samples, tar_bytes
from support import encode, keys, photograph, pillow_pixels, write_files

FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "JPG": "JPEG", "png": "PNG", "webp": "WEBP"}


def picture(extension, n=0):
    return encode(photograph(20 + n, 30), FORMATS[extension])


def opened(folder, *shards, **options):
    files = {f"{n}.tar": tar_bytes(members) for n, members in enumerate(shards)}
    return fl.open(write_files(folder, files), **options)


def named(names):
    return [(name, b"1") for name in names.split()]


@pytest.mark.parametrize(
    "shards",
    [
        [["jpg", "jpg"], ["png", "png"]],
        [["png", "webp", "JPG", "jpeg"]],
        [["webp"], ["jpg", "png"], ["jpeg"]],
    ],
)
def test_tar_mixed_extensions(tmp_path, shards):
    members = []
    pictures = []
    for extensions in shards:
        members.append([])
        for extension in extensions:
            n = len(pictures)
            pictures.append(picture(extension, n))
            members[-1] += [(f"{n}.{extension}", pictures[n]), (f"{n}.txt", b"caption %d" % n)]
    data = opened(tmp_path / "shards", *members)
    expected = [{"image": own, "txt": f"caption {n}"} for n, own in enumerate(pictures)]
    assert samples(data) == expected
    assert not data.schema["image"].nullable
    for sample, own in zip(data.map(ops.DecodeImage()), pictures, strict=True):
        np.testing.assert_allclose(sample["image"], pillow_pixels(own), atol=2)
    [batch] = fl.Loader(data.map(fl.recipes.imagenet_eval(8)), 4)
    assert batch["image"].shape == (4, 3, 8, 8)
    assert samples(fl.open(tmp_path / "shards", columns=["txt", "image"])) == expected
    for format in ("tar", "parquet"):
        fl.pack(data, tmp_path / format, format)
        assert sorted(samples(fl.open(tmp_path / format)), key=lambda own: own["txt"]) == expected
    bare = fl.open(f"{tmp_path}/tar/*.tar")
    assert sorted(sample["image"] for sample in bare) == sorted(pictures)


def test_mixed_audio_is_one_field(tmp_path):
    def sound(extension):
        soundfile.write(file := io.BytesIO(), np.linspace(-0.5, 0.5, 800), 8000, format=extension)
        return file.getvalue()

    data = opened(tmp_path, [("a.wav", sound("wav"))], [("b.FLAC", sound("flac"))])
    assert list(data.schema) == ["audio"]
    for raw, sample in zip(data, data.map(ops.DecodeAudio()), strict=True):
        expected, _ = soundfile.read(io.BytesIO(raw["audio"]), dtype="float32")
        np.testing.assert_array_equal(sample["audio"], expected)


@pytest.mark.parametrize(
    "names",
    [
        "a.jpg a.seg.png b.jpg b.seg.png",
        "a.png a.mask.png b.png c.png d.png e.png e.mask.png",
        "a.jpg a.cls b.jpg b.cls b.seg.png c.jpg c.cls",
        "a.0.jpg a.1.jpg",
        "a.0.jpg a.1.jpg b.0.jpg b.1.jpg b.2.jpg",
        "a.json a.0.jpg a.0.txt a.1.jpg a.1.txt b.json b.0.jpg b.0.txt",
        "a.left.jpg a.right.jpg",
        "a.l.jpg a.l.txt a.r.jpg a.r.txt b.l.jpg b.l.txt b.r.jpg b.r.txt",
        "a.256.jpg a.512.jpg b.256.jpg b.512.jpg",
        "a.jpg a.jpg.json b.jpg b.jpg.json",
    ],
)
def test_extensions_of_several_parts_are_fields(tmp_path, names):
    data = opened(tmp_path / "shards", named(names))
    found = [
        f"{key}.{field}"
        for key, sample in zip(keys(data), data, strict=True)
        for field, value in sample.items()
        if value is not None
    ]
    assert sorted(found) == sorted(names.split())
    fl.pack(data, tmp_path / "packed")
    packed = fl.open(tmp_path / "packed")
    assert dict(zip(keys(packed), packed, strict=True)) == dict(zip(keys(data), data, strict=True))


def test_keys_with_dots_survive_packing(tmp_path):
    data = opened(tmp_path / "in", named("a.1.cls a.2.cls"), split_at_last_dot=True)
    fl.pack(data, tmp_path / "out")
    assert sorted(keys(fl.open(tmp_path / "out"))) == ["a.1", "a.2"]
    assert len(fl.open(f"{tmp_path}/out/*.tar")) == 2
