"""Sound binary files that cannot be read are named, and never called damaged."""

import base64
import io
import pickle
import tarfile
import zipfile

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

import feedline as fl
from shards import samples
from support import write_files

TABLE = pa.table({"n": [1, 2], "secret": ["a", "b"]})


def assert_named(path, problem, **options):
    with pytest.raises(fl.Error, match=problem) as caught:
        samples(fl.open(path, **options))
    message = str(caught.value).replace(str(path), "")
    assert not any(word in message for word in ("damaged", "cut short", "truncated"))


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a" * 2000)
    return file.getvalue()


OTHERS = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "a web page": b"\n<!DOCTYPE html><title>Sign in</title>",
    "a pickle": pickle.dumps(list(range(9)), 4),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(600),
}
NAMES = ["a.tar", "a.tfrecord", "a.parquet", "a.arrow", "a.npy", "a.npz", "a.nii", "a-idx3-ubyte"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("problem", OTHERS)
def test_another_format_is_named(tmp_path, name, problem):
    assert_named(write_files(tmp_path, {name: OTHERS[problem]}) / name, problem)


@pytest.mark.parametrize("name", ["a.tar", "a.tfrecord", "a.parquet", "a.arrow", "a.nii"])
def test_a_zip_under_another_name(tmp_path, name):
    assert_named(write_files(tmp_path, {name: zipped()}) / name, "a zip archive.*unpack it")


def test_tables_under_each_others_names(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.arrow")
    assert_named(tmp_path / "a.arrow", 'format="parquet"')
    pyarrow.feather.write_feather(TABLE, tmp_path / "a.parquet")
    assert_named(tmp_path / "a.parquet", 'format="arrow"')
    assert_named(
        write_files(tmp_path, {"a.feather": b"FEA1" + bytes(60)}) / "a.feather", "Feather 1"
    )


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, _):
        return base64.b64encode(key)

    def unwrap_key(self, wrapped, _):
        return base64.b64decode(wrapped)


@pytest.mark.parametrize("plain_footer", [False, True])
def test_encrypted_parquet(tmp_path, plain_footer):
    settings = encryption.EncryptionConfiguration(
        footer_key="f", column_keys={"c": ["secret"]}, plaintext_footer=plain_footer
    )
    properties = encryption.CryptoFactory(lambda _: PlainKeys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    pq.write_table(TABLE, tmp_path / "a.parquet", encryption_properties=properties)
    assert_named(tmp_path / "a.parquet", "encrypted.*decryption_properties")


def test_parquet_with_lzo(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a.parquet", compression="snappy")
    # In the footer, a column's codec follows its path: 1 is Snappy and 3 is LZO, zigzag-coded.
    assert path.read_bytes().count(b"secret\x15\x02") == 1
    path.write_bytes(path.read_bytes().replace(b"secret\x15\x02", b"secret\x15\x06"))
    assert_named(path, '"secret" is compressed with LZO')
    assert samples(fl.open(path, columns=["n"])) == [{"n": 1}, {"n": 2}]


def test_an_arrow_tensor(tmp_path):
    with pa.OSFile(str(path := tmp_path / "a.arrow"), "wb") as file:
        pa.ipc.write_tensor(pa.Tensor.from_numpy(np.eye(3)), file)
    assert_named(path, "Arrow tensor")


@pytest.mark.parametrize(
    ("dtype", "problem"),
    [("O", "pickled"), ("f4,i4", "structured"), ("U3", "not supported"), ("c8", "not supported")],
)
def test_arrays_that_are_no_plain_numbers(tmp_path, dtype, problem):
    np.save(tmp_path / "a.npy", np.zeros(3, dtype))
    assert_named(tmp_path / "a.npy", problem)


def test_nifti_pairs_and_complex_voxels(tmp_path):
    nibabel.save(nibabel.Nifti1Pair(np.zeros((2, 2, 2), "u1"), np.eye(4)), tmp_path / "a.hdr")
    assert_named((tmp_path / "a.hdr").rename(tmp_path / "a.nii"), r"\.hdr/\.img.*nibabel\.save")
    nibabel.save(nibabel.Nifti1Image(np.zeros((2, 2, 2), "c8"), np.eye(4)), tmp_path / "b.nii")
    assert_named(tmp_path / "b.nii", r"not supported \(complex\)")


@pytest.mark.parametrize("is_pax", [False, True])
def test_a_sparse_member(tmp_path, is_pax):
    info = tarfile.TarInfo("a.bin")
    if is_pax:
        info.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.name": "a.bin"}
        header = info.tobuf(tarfile.PAX_FORMAT)
    else:
        info.type = tarfile.GNUTYPE_SPARSE
        header = bytearray(info.tobuf(tarfile.GNU_FORMAT))
        header[483:495] = b"0" * 11 + b"\0"
        header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    write_files(tmp_path, {"a.tar": bytes(header) + bytes(1024)})
    assert_named(tmp_path / "a.tar", "a.bin is sparse")
