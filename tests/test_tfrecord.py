import struct
import sys
import zlib

import pytest

import feedline as fl
from shards import example, framed, masked_crc, samples
from support import ROOT, encode, photograph, run, write_files

RECORDS = [framed(example({"n": n, "text": f"t{n}"})) for n in range(4)]
WHOLE = b"".join(RECORDS)
EXPECTED = [{"n": n, "text": b"t%d" % n} for n in range(4)]


@pytest.mark.heavy
@pytest.mark.parametrize("script", ["with_tensorflow.py", "with_datasets.py"])
def test_values_agree_with_the_library_that_wrote_them(tmp_path, script):
    from conftest import PUBLIC_DATA

    run([sys.executable, ROOT / "tests/scripts" / script, tmp_path, PUBLIC_DATA])


@pytest.mark.parametrize(
    "name", ["a.tfrecord", "a.tfrec", "train-00000-of-00001", "a.tfrecord-00000-of-00001", "plain"]
)
def test_names(tmp_path, name):
    write_files(tmp_path, {name: WHOLE})
    assert samples(fl.open(tmp_path / name)) == EXPECTED
    if name != "plain":
        write_files(tmp_path, {"dataset_info.json": b"{}", "label.labels.txt": b"cat"})
        assert samples(fl.open(tmp_path)) == EXPECTED


def test_zlib_images_missing_features_and_records_that_are_no_examples(tmp_path):
    picture = encode(photograph(9, 9))
    mixed = framed(example({"image/encoded": picture, "n": -1})) + framed(
        example({"image/encoded": picture})
    )
    write_files(
        tmp_path,
        {"z.tfrecord": zlib.compress(WHOLE), "m.tfrecord": mixed, "r.tfrecord": framed(b"raw!")},
    )
    assert samples(fl.open(tmp_path / "z.tfrecord")) == EXPECTED
    data = fl.open(tmp_path / "m.tfrecord")
    assert ([sample["n"] for sample in data], data.schema["image/encoded"].kind) == (
        [-1, None],
        "encoded_image",
    )
    assert samples(fl.open(tmp_path / "r.tfrecord")) == [{"record": b"raw!"}]


def test_every_flipped_byte_and_every_cut_within_a_record_is_found(tmp_path):
    path = tmp_path / "a.tfrecord"
    size = len(RECORDS[0])
    for at in range(size, 2 * size):
        path.write_bytes(WHOLE[:at] + bytes([WHOLE[at] ^ 1]) + WHOLE[at + 1 :])
        kind = fl.SourceError if at < size + 12 else fl.SampleError
        with pytest.raises(kind, match=r"(?=.*record 1)(?=.*a\.tfrecord).*checksum"):
            samples(fl.open(path))
        path.write_bytes(WHOLE[: at + 1 - size + (at + 1 == 2 * size)])
        with pytest.raises(fl.SourceError, match=r"a\.tfrecord: it is cut short"):
            fl.open(path)


def test_an_absurd_length_is_refused(tmp_path):
    length = struct.pack("<Q", 1 << 60)
    with pytest.raises(fl.SourceError, match=r"record 4 has .* above the limit of 2\.0 GB"):
        fl.open(write_files(tmp_path, {"a.tfrecord": WHOLE + length + masked_crc(length)}))
