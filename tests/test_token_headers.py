"""Token files that start with a header."""

import io

import numpy as np
import pytest

import feedline as fl
from shards import npy_bytes
from support import write_files

IDS = np.random.default_rng(0).integers(1, 50_000, 65)


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


def windows(place, **options):
    return fl.open(place, window=8, shift_labels=True, **options)


@pytest.mark.parametrize(
    ("contents", "dtype"),
    [
        (llmc(IDS), "uint16"),
        (llmc(IDS) + bytes(6), "uint16"),
        (llmc(IDS, 20240801, 7, "<u4"), "uint32"),
        (llmc(IDS, dtype="<u4"), "uint32"),
        (llmc(IDS, 20250211), "uint16"),
        (npy_bytes(IDS.astype("u2")), "uint16"),
        (npy_bytes(IDS[None]), "int64"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_a_header_is_never_read_as_tokens(tmp_path, web, contents, dtype):
    path = write_files(tmp_path, {"train.bin": contents}) / "train.bin"
    for data in (windows(path), windows(tmp_path, dtype=dtype), windows(f"{web.url}/train.bin")):
        [batch] = fl.Loader(data, 8)
        np.testing.assert_array_equal(batch["input_ids"].ravel(), IDS[:-1])
        np.testing.assert_array_equal(batch["labels"].ravel(), IDS[1:])
        np.testing.assert_array_equal(data[7]["labels"], IDS[-8:])
    with pytest.raises(fl.SourceError, match=f"its header says {dtype}, not int32"):
        windows(path, dtype="int32")


def archive():
    np.savez(file := io.BytesIO(), ids=IDS)
    return file.getvalue()


REFUSED = {
    r"shape \[5, 13\]": npy_bytes(IDS.reshape(5, 13)),
    "float32": npy_bytes(IDS.astype("f4")),
    "big-endian uint16": npy_bytes(IDS.astype(">u2")),
    "zip archive": archive(),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_other_headers_are_named(tmp_path, problem):
    write_files(tmp_path, {"train.bin": REFUSED[problem]})
    with pytest.raises(fl.SourceError, match=rf"train\.bin: .*{problem}"):
        windows(tmp_path, dtype="uint16")
