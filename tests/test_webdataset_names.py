"""Which members of a tar make a sample, and which extensions make a field."""

import io
import random
import tarfile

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


def test_a_photo_and_its_mask_stay_apart(tmp_path):
    jpg, png, webp = (picture(extension) for extension in ("jpg", "png", "webp"))
    first = [("a.jpg", jpg), ("a.png", png)]
    assert samples(opened(tmp_path / "1", first)) == [{"jpg": jpg, "png": png}]
    data = opened(tmp_path / "2", first, [("b.png", png), ("b.webp", webp)], [("c.png", png)])
    assert samples(data) == [{"image": own, "png": png} for own in (jpg, webp, None)]
    views = [("a.left.jpg", jpg), ("a.seg.png", png), ("b.left.webp", webp), ("b.seg.png", png)]
    assert samples(opened(tmp_path / "3", views)) == [
        {"left": own, "seg.png": png} for own in (jpg, webp)
    ]


def test_uniform_shards_keep_their_extension_and_answer_to_image(tmp_path):
    members = [("a.jpg", jpg := picture("jpg"))]
    assert samples(opened(tmp_path, members)) == [{"jpg": jpg}]
    assert samples(opened(tmp_path, members, columns=["image"])) == [{"image": jpg}]


def test_mixed_audio_is_one_field(tmp_path):
    def sound(extension):
        soundfile.write(file := io.BytesIO(), np.linspace(-0.5, 0.5, 800), 8000, format=extension)
        return file.getvalue()

    data = opened(tmp_path, [("a.wav", sound("wav"))], [("b.FLAC", sound("flac"))])
    assert list(data.schema) == ["audio"]
    for raw, sample in zip(data, data.map(ops.DecodeAudio()), strict=True):
        expected, _ = soundfile.read(io.BytesIO(raw["audio"]), dtype="float32")
        np.testing.assert_array_equal(sample["audio"], expected)


PLAIN = [f"{n}" for n in range(20)]


@pytest.mark.parametrize("extensions", [["txt", "cls"], ["txt"]])
@pytest.mark.parametrize(
    "shards",
    [
        [["img_0.05", "img_0.15", "img_0.25"]],
        [["img_0.05"], ["img_0.15"]],
        [PLAIN, ["20", "photo.v2", "21"]],
        [[*PLAIN, "photo", "photo.v2"]],
        [[*PLAIN, "photo", "photo.1"]],
        [["a", "b", "photo", "photo.final"]],
        [["v1.0", "v1.5", "v2.0"]],
        [[f"{animal}.{n}" for animal in ("cat", "dog") for n in range(9)]],
        [["cat.1", "dog.2", "cat.3"]],
        [[f"{n}_jpg.rf.{n * 7919:x}" for n in range(5)]],
        [["2023.01.05", "2023.01.06"]],
        [[f"example.com_{n}" for n in range(9)]],
    ],
)
def test_tar_dots(tmp_path, shards, extensions):
    members = [
        [(f"{stem}.{extension}", b"1") for stem in stems for extension in extensions]
        for stems in shards
    ]
    with pytest.raises(fl.SourceError, match="split_at_last_dot=True"):
        opened(tmp_path, *members)
    data = opened(tmp_path, *members, split_at_last_dot=True)
    assert keys(data) == [stem for stems in shards for stem in stems]
    assert list(data.schema) == extensions


@pytest.mark.parametrize(
    "names",
    [
        "x.05.jpg x.15.png",
        "x.0.jpg x.0.txt x.1.png x.1.txt",
        "a.jpg a.txt a.cls a.b.jpg a.b.txt b.jpg b.txt",
    ],
)
def test_dots_are_found_among_samples_that_differ(tmp_path, names):
    with pytest.raises(fl.SourceError, match="split_at_last_dot=True"):
        opened(tmp_path, named(names))


def test_a_dotted_name_is_found_wherever_it_is(tmp_path):
    rng = random.Random(0)
    for trial in range(30):
        stems = [f"s{n:02}" for n in range(24)]
        stems[rng.randrange(1, 24)] = rng.choice(["s00.1", "s00.b", "x.5", "a.b.c"])
        stems.sort()
        members = [(f"{stem}.{extension}", b"1") for stem in stems for extension in ("cls", "txt")]
        with pytest.raises(fl.SourceError, match="split_at_last_dot=True"):
            opened(tmp_path / str(trial), members[:16], members[16:])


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


def test_columns_confirm_that_numbered_members_are_fields(tmp_path):
    members = named("a.0.cls a.0.txt a.1.cls a.1.txt b.0.cls b.0.txt b.1.cls b.1.txt")
    with pytest.raises(fl.SourceError, match=r'split_at_last_dot=True.*columns=\["0.cls"'):
        opened(tmp_path, members)
    data = opened(tmp_path, members, columns=["0.cls", "1.txt"])
    assert samples(data) == [{"0.cls": 1, "1.txt": "1"}] * 2


def test_keys_with_dots_survive_packing(tmp_path):
    data = opened(tmp_path / "in", named("a.1.cls a.2.cls"), split_at_last_dot=True)
    fl.pack(data, tmp_path / "out")
    assert sorted(keys(fl.open(tmp_path / "out"))) == ["a.1", "a.2"]
    assert len(fl.open(f"{tmp_path}/out/*.tar")) == 2


def test_the_files_of_a_sample_must_be_neighbours(tmp_path):
    with pytest.raises(fl.SourceError, match=r'sample "a" are not neighbours.*--sort=name'):
        opened(tmp_path, named("a.cls b.cls a.txt b.txt"))
    assert len(opened(tmp_path, named("a.cls b.cls a.cls"))) == 3


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_is_its_samples_error(tmp_path, kind):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("a.cls", "a.txt", "b.cls"):
            info = tarfile.TarInfo(name)
            info.size = 1
            tar.addfile(info, io.BytesIO(b"1"))
        link = tarfile.TarInfo("b.txt")
        link.type = kind
        link.linkname = "a.txt"
        tar.addfile(link)
    data = fl.open(tmp_path)
    assert data[0] == {"cls": 1, "txt": "1"}
    with pytest.raises(fl.SampleError, match=r"its \.txt is a link.*--hard-dereference"):
        data[1]
    assert samples(fl.open(tmp_path, columns=["cls"])) == [{"cls": 1}] * 2
