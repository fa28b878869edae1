import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import webdataset

import feedline as fl
from feedline import ops
from shards import epoch_numbers, npy_bytes, plain, samples, tar_bytes, write_shards
from support import encode, keys, photograph, pillow_pixels, write_files

PICTURE = encode(photograph(20, 30))


def opened(folder, members, **options):
    return fl.open(write_files(folder, {"a.tar": tar_bytes(members)}) / "a.tar", **options)


def by_webdataset(path):
    with path.open("rb") as file:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        return list(webdataset.tariterators.group_by_keys(files))


def test_values_are_those_that_webdataset_wrote_and_reads(tmp_path):
    with webdataset.TarWriter(str(path := tmp_path / "a.tar")) as tar:
        for n in range(6):
            array = np.arange(6, dtype=">f4" if n else "<f4").reshape(2, 3, order="CF"[n % 2]) * n
            about = {"n": n, "boxes": [[1, 2.5]], "name": None, "ok": True}
            fields = {"jpg": PICTURE, "cls": n, "txt": "é" * n, "json": about, "seg.npy": array}
            tar.write({"__key__": f"a.b/{n}", **fields, "bin": bytes(5000 * n)})
    data = fl.open(path)
    decode = webdataset.autodecode.Decoder([], partial=True)
    expected = [decode(sample) for sample in by_webdataset(path)]
    assert keys(data) == [sample["__key__"] for sample in expected]
    assert samples(data) == [
        {name: plain(sample[name]) for name in data.schema} for sample in expected
    ]
    kinds = {name: field.kind for name, field in data.schema.items()}
    assert kinds == {
        "bin": "bytes",
        "cls": "array",
        "jpg": "encoded_image",
        "json": "object",
        "seg.npy": "array",
        "txt": "text",
    }
    batch = next(iter(fl.Loader(data.map(ops.DecodeImage()), 6)))
    assert (batch["image"][5] == pillow_pixels(PICTURE)).all()
    assert (batch["cls"].tolist(), batch["seg.npy"].shape) == (list(range(6)), (6, 2, 3))


@pytest.mark.parametrize("name", ["sample.tgz", "mpdata.tar", "compressed.tar"])
def test_public_shards(public_data, name):
    path = public_data / "formats/webdataset" / name
    data = fl.open(path)
    expected = by_webdataset(path)
    decoders = {
        "cls": int,
        "txt.gz": lambda data: gzip.decompress(data).decode(),
        "json": json.loads,
    }
    assert keys(data) == [sample["__key__"].removeprefix("./") for sample in expected]
    for ours, theirs in zip(data, expected, strict=True):
        fields = {name: value for name, value in theirs.items() if not name.startswith("__")}
        assert ours == {name: decoders.get(name, bytes)(value) for name, value in fields.items()}


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_and_litter(tmp_path, format, caplog):
    long = "folder.v2/" * 20 + "ü"
    members = [("./._a.cls", b"junk"), (f"{long}.cls", b"1"), (f"{long}.TXT", b"x")]
    members += [
        ("__MACOSX/b.cls", b"junk"),
        ("README", b""),
        ("./b.cls", b" 2\n"),
        ("./._b.txt", b""),
        ("./b.txt", b"y"),
    ]
    data = fl.open(write_files(tmp_path, {"a.tar": tar_bytes(members, format)}))
    assert (keys(data), samples(data)) == (
        [long, "b"],
        [{"cls": 1, "txt": "x"}, {"cls": 2, "txt": "y"}],
    )
    assert "were skipped: 1, the first being README" in caplog.text


def test_columns_choose_among_extensions_and_may_ask_for_the_key(tmp_path):
    png = encode(photograph(8, 8), "PNG")
    members = [("a.jpg", PICTURE), ("a.cls", b"0"), ("b.png", png), ("b.cls", b"1")]
    assert opened(tmp_path, members)[1] == {"image": png, "cls": 1}
    with pytest.raises(fl.SampleError, match=r'sample "b" of .*a\.tar.*"image" has no value'):
        opened(tmp_path, members, columns=["jpg"]).map(ops.DecodeImage())[1]
    data = opened(tmp_path, members, columns=["__key__", "jpg;png"])
    assert samples(data) == [{"__key__": "a", "jpg": PICTURE}, {"__key__": "b", "jpg": png}]
    assert not data.schema["jpg"].nullable


@pytest.mark.parametrize(
    ("member", "problem"),
    [
        (("1.cls", b"one"), '"one" is not an integer'),
        (("1.json", b"{"), "not valid JSON"),
        (("1.txt", b"\xff"), "not UTF-8"),
        (("1.npy", npy_bytes(np.zeros(9))[:-8]), "shorter than its header says"),
        (("1.npy", npy_bytes(np.array([{}], object))), "never unpickles"),
    ],
)
def test_a_bad_member_is_its_samples_error(tmp_path, member, problem):
    good = {"cls": b"1", "json": b"{}", "txt": b"", "npy": npy_bytes(np.zeros(9))}
    members = {
        f"{n}.{extension}": contents for n in range(3) for extension, contents in good.items()
    }
    data = opened(tmp_path, (members | dict([member])).items())
    with pytest.raises(fl.SampleError, match=f'sample "1" of .*a.tar.*{problem}') as error:
        data[1]
    assert error.value.key == "1"
    [batch] = fl.Loader(data, 3, on_error="replace")
    assert batch.valid.tolist() == [True, False, True]


def test_a_shard_that_is_replaced_while_it_is_read_is_named(tmp_path):
    data = fl.open(write_shards(tmp_path, "tar", [5, 5]))
    assert epoch_numbers(data) == list(range(10))
    with (tmp_path / "part-001.tar").open("r+b") as file:
        file.seek(0, io.SEEK_END)
        file.write(bytes(512))
    with pytest.raises(fl.SampleError, match=r"part-001\.tar.*replaced, changed or deleted"):
        epoch_numbers(data, on_error="replace")
    assert epoch_numbers(fl.open(tmp_path)) == list(range(10))
