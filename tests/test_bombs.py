"""Small files that unpack to much are refused before they take the memory."""

import gzip
import struct

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from shards import _varint, masked_crc, tar_bytes
from support import run, script, write_files

MIB = 1 << 20


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def repeated(piece, mebibytes, before=b"", after=b""):
    """Frames that unpack to `piece` over and over. The whole is never in memory."""
    return zstd(before) + zstd(piece * (MIB // len(piece))) * mebibytes + zstd(after)


def refusal(folder, files):
    """What opening and reading `files` raises in a process with 3 GB of memory."""
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        try:
            fl.open(sys.argv[1])[0]
        except fl.Error as error:
            print(error)
    """
    return run([*script(source), write_files(folder, files)]).stdout


def test_eight_kilobytes_of_newlines(tmp_path):
    message = refusal(tmp_path, {"a.txt.zst": zstd(b"\n" * (255 * MIB))})
    assert "the index of its records would take over" in message
    assert "max_expansion" in message


@pytest.mark.parametrize(
    ("name", "sound", "endless"),
    [
        ("txt.gz", b"a\n", lambda: gzip.compress(b"\n" * MIB)),
        ("csv.zst", b"a\nb\n", lambda: repeated(b"a\n\n", 1)),
        ("jsonl.zst", b"{}\n", lambda: repeated(b"{}\n\n", 1)),
        ("tar.zst", tar_bytes([]), lambda: zstd(tar_bytes([("a" * 4 * MIB + ".txt", b"")]))),
    ],
    ids=["text", "csv", "jsonl", "tar"],
)
def test_the_files_of_a_dataset_share_what_is_permitted(tmp_path, name, sound, endless):
    files = {f"{number}.{name}": sound for number in range(1, 100)}
    write_files(tmp_path, files | {f"0.{name}": endless()})
    with pytest.raises(fl.SourceError, match="the index of its records would take over"):
        fl.open(tmp_path)


def tfrecord_header(length):
    header = struct.pack("<Q", length)
    return header + masked_crc(header)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "count", "contents"),
    [
        ("txt.zst", 16, lambda: repeated(b"a", 250)),
        ("csv.zst", 16, lambda: repeated(b"a", 250, b"name\nfirst\n")),
        ("jsonl.zst", 1, lambda: repeated(b"0,", 120, b'{"a":[', b"0]}\n")),
        ("tfrecord.zst", 1, lambda: repeated(b"\0", 250, tfrecord_header(250 * MIB - 4))),
    ],
)
def test_huge_records(tmp_path, name, count, contents):
    files = dict.fromkeys((f"{number}.{name}" for number in range(count)), contents())
    assert "one record would take over" in refusal(tmp_path, files)


def test_a_tar_member_with_endless_json(tmp_path):
    shard = tar_bytes([("a.json.zst", repeated(b"0,", 120, b"[", b"0]"))])
    assert "its JSON, once parsed, has" in refusal(tmp_path, {"a.tar": shard})


def test_a_parquet_footer_that_claims_endless_rows(tmp_path):
    pq.write_table(pa.table({"n": [0] * 12345}), path := tmp_path / "a.parquet")
    file = path.read_bytes()
    (length,) = struct.unpack("<I", file[-8:-4])
    # Thrift writes twice the number.
    footer = file[-8 - length : -8].replace(_varint(2 * 12345), _varint(2 << 32))
    path.write_bytes(file[: -8 - length] + footer + struct.pack("<I", len(footer)) + b"PAR1")
    with pytest.raises(fl.SourceError, match="claims 4294967296 rows"):
        fl.open(path)


def test_an_idx_file_is_held_to_max_expansion(tmp_path):
    header = gzip.compress(struct.pack(">4B2I", 0, 0, 8, 2, 4000, MIB))
    write_files(tmp_path, {"a-ubyte.gz": header + gzip.compress(bytes(MIB)) * 300})
    with pytest.raises(fl.SourceError, match="max_expansion"):
        fl.open(tmp_path / "a-ubyte.gz")


def test_honest_files_that_compress_well_open_and_max_expansion_admits_more(tmp_path):
    write_files(tmp_path, {"labels.txt.zst": repeated(b"0\n", 2)})
    assert len(fl.open(tmp_path / "labels.txt.zst")) == MIB
    files = {f"many/{number}.txt": b"line\n" for number in range(1, 64)}
    write_files(tmp_path, files | {"many/0.txt.zst": repeated(b"0\n", 2)})
    with pytest.raises(fl.SourceError, match=r"0\.txt\.zst.*max_expansion"):
        fl.open(tmp_path / "many")
    assert len(fl.open(tmp_path / "many", max_expansion=10**6)) == MIB + 63


def copies(value, count, kind=None):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, "int32"), pa.array([value], kind))


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


def table_file(column, format):
    sink = pa.BufferOutputStream()
    table = pa.table({"x": column})
    if format == "arrow":
        pa.feather.write_feather(table, sink, compression="zstd")
    else:
        options = {"dictionary_pagesize_limit": 64 * MIB, "write_statistics": False}
        pq.write_table(table, sink, compression="zstd", store_schema=format == "typed", **options)
    return {f"a.{'arrow' if format == 'arrow' else 'parquet'}": sink.getvalue().to_pybytes()}


REPEATS = {
    "list": lambda: one_list(copies("a" * MIB, 20_000)),
    "structs": lambda: one_list(pa.StructArray.from_arrays([copies(b"a" * MIB, 20_000)], ["y"])),
    "rows": lambda: copies("a" * (16 * MIB), 1000),
}


@pytest.mark.parametrize("format", ["parquet", "typed", "arrow"])
@pytest.mark.parametrize("shape", REPEATS)
def test_copies_of_a_dictionary_s_value(tmp_path, shape, format):
    assert "max_expansion" in refusal(tmp_path, table_file(REPEATS[shape](), format))


def test_copies_of_a_list_in_an_arrow_dictionary(tmp_path):
    files = table_file(one_list(copies([0] * 100_000, 20_000)), "arrow")
    assert "max_expansion" in refusal(tmp_path, files)


def test_copies_of_a_fixed_size_value(tmp_path):
    files = table_file(one_list(copies(b"a" * MIB, 300, pa.binary(MIB))), "parquet")
    assert "max_expansion" in refusal(tmp_path, files)


@pytest.mark.parametrize("format", ["parquet", "typed", "arrow"])
def test_one_prompt_in_every_row_is_no_bomb(tmp_path, format):
    prompt = "Answer briefly. " * 1000
    data = fl.open(write_files(tmp_path / "a", table_file(copies(prompt, 60_000), format)))
    assert data[59_999] == {"x": prompt}
    large = write_files(tmp_path / "b", table_file(copies("a" * (5 * MIB), 64), format))
    assert len(fl.open(large, max_expansion=10**7)[0]["x"]) == 5 * MIB
