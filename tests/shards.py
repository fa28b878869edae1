"""The same records, written in every format by the libraries that users write them with."""

import csv
import gzip
import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

import feedline as fl


def record(n):
    return {"n": n, "text": f"naïve {n} " + "x" * (n * 7 % 23)}


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its contents."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, contents in members:
            info = tarfile.TarInfo(name)
            info.size = len(contents)
            tar.addfile(info, io.BytesIO(contents))
    return file.getvalue()


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(data):
    length = struct.pack("<Q", len(data))
    return length + masked_crc(length) + data + masked_crc(data)


def _varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _part(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def example(features):
    """An Example of integers and byte strings. The tests with TensorFlow use its own writer."""

    def feature(value):
        if isinstance(value, int):
            return _part(3, _part(1, _varint(value)))
        return _part(1, _part(1, value.encode() if isinstance(value, str) else value))

    entries = (_part(1, name.encode()) + _part(2, feature(v)) for name, v in features.items())
    return _part(1, b"".join(_part(1, entry) for entry in entries))


def _webdataset(file, rows):
    with webdataset.TarWriter(file) as tar:
        for row in rows:
            tar.write({"__key__": f"s{row['n']:06}", "cls": row["n"], "txt": row["text"]})


def _table(rows):
    return pa.Table.from_pylist(rows, pa.schema([("n", pa.int64()), ("text", pa.string())]))


def _arrow(new, **options):
    def write(file, rows):
        table = _table(rows)
        with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=7)

    return write


def _csv(delimiter):
    def write(file, rows):
        writer = csv.DictWriter(text := io.StringIO(), ["n", "text"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
        file.write(text.getvalue().encode())

    return write


def _lines(line):
    return lambda file, rows: file.write("".join(f"{line(row)}\n" for row in rows).encode())


def _numbers(rows):
    return np.array([row["n"] for row in rows], np.int64)


WRITERS = {
    "tar": _webdataset,
    "tfrecord": lambda file, rows: file.writelines(framed(example(row)) for row in rows),
    "parquet": lambda file, rows: pq.write_table(_table(rows), file, row_group_size=9),
    "arrow": _arrow(pa.ipc.new_stream),
    "feather": _arrow(pa.ipc.new_file, compression="zstd"),
    "jsonl": _lines(json.dumps),
    "csv": _csv(","),
    "tsv": _csv("\t"),
    "txt": _lines(lambda row: row["text"]),
    "npy": lambda file, rows: np.save(file, _numbers(rows)),
    "npz": lambda file, rows: np.savez_compressed(file, n=_numbers(rows), half=_numbers(rows) / 2),
}


class _Kept(io.BytesIO):
    def close(self):
        pass


def shard_bytes(kind, rows):
    """`kind` is an extension, which may end in .gz or .zst."""
    plain, _, packing = kind.partition(".")
    WRITERS[plain](file := _Kept(), rows)
    if packing == "zst":
        return pa.compress(file.getvalue(), "zstd", asbytes=True)
    return gzip.compress(file.getvalue()) if packing else file.getvalue()


def write_shards(folder, kind, counts, make=record):
    """Shards of `counts` records each, numbered from 0 through all of them."""
    folder.mkdir(parents=True, exist_ok=True)
    first = 0
    for number, count in enumerate(counts):
        rows = [make(n) for n in range(first, first + count)]
        (folder / f"part-{number:03}.{kind}").write_bytes(shard_bytes(kind, rows))
        first += count
    return folder


def number_of(sample):
    """The `n` of a sample from any of these formats."""
    for name in ("n", "cls", "data"):
        if name in sample:
            return int(sample[name])
    return int(sample["text"].split()[1])


def batch_numbers(batch):
    rows = [
        {name: values[row] for name, values in batch.items()} for row in range(len(batch.valid))
    ]
    return [number_of(row) for row, valid in zip(rows, batch.valid, strict=True) if valid]


def epoch_numbers(data, batch_size=8, **options):
    with fl.Loader(data, batch_size, **options) as loader:
        return [n for batch in loader for n in batch_numbers(batch)]


def plain(value):
    """`value` in Python's own types."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def samples(data):
    return [plain(sample) for sample in data]
