"""Every kind of gzip and zstd is read, and other compressions and archives are named."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile
import zlib

import pyarrow as pa
import pytest

import feedline as fl
from shards import epoch_numbers
from support import run, script, write_files

LINES = b"".join(b'{"n": %d}\n' % n for n in range(100))
PIECES = [LINES[start : start + 97] for start in range(0, len(LINES), 97)]
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def long_frame(*blocks):
    """A frame with a window of 2 GiB, as `zstd --long=31` writes from a pipe.

    Each block is bytes, or a byte and how often it repeats.
    """
    frame = [ZSTD_MAGIC, bytes([0, (31 - 10) << 3])]
    for number, block in enumerate(blocks, 1):
        data, size, kind = (block, len(block), 0) if isinstance(block, bytes) else (*block, 1)
        frame += [(size << 3 | kind << 1 | (number == len(blocks))).to_bytes(3, "little"), data]
    return b"".join(frame)


def pzstd_frame(data):
    frame = pa.compress(data, "zstd", asbytes=True)
    return struct.pack("<3I", 0x184D2A50, 4, len(frame)) + frame


def bgzf_block(data):
    body = zlib.compress(data, wbits=-15)
    header = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(body) + 25)
    return header + body + struct.pack("<2I", zlib.crc32(data), len(data))


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, LINES)
    return file.getvalue()


def test_zstd_long(tmp_path, web):
    write_files(tmp_path, {"a.jsonl.zst": long_frame(LINES)})
    for root in (tmp_path, web.url):
        assert epoch_numbers(fl.open(f"{root}/a.jsonl.zst")) == list(range(100))


@pytest.mark.parametrize(
    ("ending", "pack"),
    [("zst", long_frame), ("zst", pzstd_frame), ("gz", gzip.compress), ("bgz", bgzf_block)],
)
def test_many_frames_or_members(tmp_path, ending, pack):
    contents = b"".join(pack(piece) for piece in [*PIECES, b""])
    data = fl.open(write_files(tmp_path, {f"a.jsonl.{ending}": contents}))
    assert epoch_numbers(data) == list(range(100))


def test_gzip_may_be_padded_with_zeros_but_not_followed_by_junk(tmp_path):
    padded = gzip.compress(LINES).ljust(10240, b"\0")
    assert gzip.decompress(padded) == LINES
    write_files(tmp_path, {"a.jsonl.gz": padded, "b.jsonl.gz": padded + b"junk" * 9})
    assert epoch_numbers(fl.open(tmp_path / "a.jsonl.gz")) == list(range(100))
    with pytest.raises(fl.SourceError, match="damaged"):
        fl.open(tmp_path / "b.jsonl.gz")


def test_files_with_long_windows_do_not_take_their_memory_at_once(tmp_path):
    frame = long_frame(*[(b"a", 1 << 17), b"\n"] * 80)
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        print(len(fl.open(sys.argv[1])))
    """
    write_files(tmp_path, {f"{n}.txt.zst": frame for n in range(8)})
    assert run([*script(source), tmp_path]).stdout == "640\n"


@pytest.mark.parametrize(
    ("name", "contents", "problem"),
    [
        ("a.jsonl.xz", lzma.compress(LINES), "xz.*xz -d"),
        ("a.jsonl.lzma", lzma.compress(LINES, lzma.FORMAT_ALONE), "LZMA.*xz -d"),
        ("a.jsonl.bz2", bz2.compress(LINES), "bzip2.*bzip2 -d"),
        ("a.jsonl.lz4", pa.compress(LINES, "lz4", asbytes=True), "lz4.*lz4 -d"),
        ("a.zip", zipped("a.jsonl"), "zip .*unpack it"),
        ("a.xlsx", zipped("[Content_Types].xml", "xl/workbook.xml"), r"\.xlsx.*read_excel"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), r"\.xls.*read_excel"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0\x04" + bytes(99), "7z .*unpack it"),
        ("a.jsonl.zst", ZSTD_MAGIC + b"\x01\0\x07\x09\0\0a", "zstd dictionary.*zstd -d -D"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_what_is_unsupported_is_named_under_any_name(tmp_path, name, contents, problem):
    write_files(tmp_path, {f"set/{name}": contents, "a.csv": contents})
    for path in (f"set/{name}", "a.csv"):
        with pytest.raises(fl.SourceError, match=problem) as error:
            fl.open(tmp_path / path)
        assert "is not supported" in str(error.value)
