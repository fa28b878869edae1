"""Writes a few sound inputs for each fuzzing target, with the libraries that users write them with.

An input's first byte chooses among its target's variants, as numbered in `src`.
"""

import gzip
import hashlib
import io
import json
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import feedline as fl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import shards
from coco_support import segmentation
from media_support import sound_file, voice, write_megatron
from support import encode, photograph

Seeds = Iterator[tuple[int, bytes | str]]
ROWS = [shards.record(n) for n in range(3)]


def jpeg(_: Path) -> Seeds:
    for number, sides in enumerate([(1, 1), (17, 33), (48, 40)]):
        image = photograph(*sides)
        yield number, encode(image.convert("L"), quality=100)
        for subsampling in range(3):
            yield number, encode(image, subsampling=subsampling, optimize=True)
            yield number + 3, encode(image, subsampling=subsampling, restart_marker_blocks=2)


def media(_: Path) -> Seeds:
    image, exif = photograph(9, 11), Image.Exif()
    exif[0x112] = 6
    files = [encode(image, exif=exif, progressive=own) for own in (False, True)]
    files += [encode(image.convert("CMYK")), encode(image, keep_rgb=True)]
    files += [encode(image, kind) for kind in ("WEBP", "BMP", "GIF", "PPM")]
    for mode in ("1", "L", "LA", "P", "RGBA", "I;16"):
        files += [encode(image.convert("L").convert(mode), kind) for kind in ("PNG", "TIFF")]
    files += [encode(image.convert(mode), "TIFF") for mode in ("CMYK", "YCbCr", "F", "PA")]
    yield from ((choice, file) for choice in range(4) for file in files)
    for kind in ("WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG"):
        yield from ((3 + own, sound_file(voice(300, own), format=kind)) for own in (1, 2))
    for subtype in ("PCM_U8", "PCM_24", "FLOAT", "ULAW", "IMA_ADPCM"):
        yield 4, sound_file(voice(50), subtype=subtype)


def tar(_: Path) -> Seeds:
    members = [("a.cls", b"3"), ("a.txt", b"word"), ("a.npy", shards.npy_bytes(np.eye(2)))]
    members += [("b.seg.json", b'{"a": [1, 2.5]}'), ("long/" * 22 + "c.jpg", b"\xff\xd8")]
    for kind in range(3):
        # The padding is of no interest.
        file = shards.tar_bytes(members, kind)
        yield kind, file[: (len(file.rstrip(b"\0")) // 512 + 3) * 512]
    yield from ((0, shards.shard_bytes(kind, ROWS)) for kind in ("tar.gz", "tar.zst"))


def tfrecord(_: Path) -> Seeds:
    yield from ((0, shards.shard_bytes(kind, ROWS)) for kind in ("tfrecord", "tfrecord.gz"))
    yield 1, b"#|".join(map(shards.example, ROWS))
    floats = b"\x12\x0a\x0a\x08" + struct.pack("<2f", 1, 2)
    steps = b"\x0a\x01s\x12\x1c" + 2 * (b"\x0a\x0c" + floats)
    yield 1, shards.example(ROWS[0]) + b"\x12\x23\x0a\x21" + steps


def tables(_: Path) -> Seeds:
    for choice, kind in enumerate(["csv", "tsv", "jsonl", "txt"]):
        file = shards.shard_bytes(kind, ROWS)
        yield from ((choice + 4 * option, file) for option in range(7))
        yield choice, file.decode().encode("utf-16")
        yield from ((choice, shards.shard_bytes(f"{kind}.{own}", ROWS)) for own in ("gz", "zst"))
    yield from ((28, shards.shard_bytes(own, ROWS)) for own in ("jsonl.gz", "tfrecord", "parquet"))
    yield 29, '{"_data_files": [{"filename": "rows"}]}'
    yield 0, '\ufeffsep=;\r\n# note\r\nid;text;x;ok\r\n007;"a ""b""\r\nc";1,5;true\r\n8;;NA;false'
    yield 2, '{"a": [[1, 2], [3, 4.5]], "b": {"c": null}}\n\n{"a": NaN, "d": ["\\ud83d", 1e400]}'


def arrays(folder: Path) -> Seeds:
    cube = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    for array in (cube, cube.T, cube.astype(">f4"), cube > 3, np.array(["ab", "c"])):
        yield from ((choice, shards.npy_bytes(array)) for choice in (0, 3))
    for save in (np.savez, np.savez_compressed):
        save(file := io.BytesIO(), image=cube, label=cube > 3)
        yield from ((choice, file.getvalue()) for choice in (1, 4))
    idx = b"\0\0\x08\x03" + struct.pack(">3I", *cube.shape) + bytes(cube.size)
    yield from ((2, idx), (2, gzip.compress(idx)))
    for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        for array in (cube, cube[..., None].astype(np.float32)):
            volume = kind(array, np.diag([1, -2, 3, 1])).to_bytes()
            yield from ((5, volume), (6, gzip.compress(volume)))
    stem = write_megatron(folder / "tokens", [[[1] * 3, [1] * 4], [[1] * 5]])
    yield from ((choice, stem.with_suffix(".idx").read_bytes()) for choice in (7, 15))


def coco(_: Path) -> Seeds:
    rng = np.random.default_rng(0)
    for choice in range(12):
        image = {"id": 7, "file_name": "0.jpg", "height": 12, "width": 15}
        thing = {"id": 1, "image_id": 7, "bbox": [1, 2.5, 3, 4], "category_id": 3, "iscrowd": 0}
        things = [thing | {"segmentation": segmentation(rng, 12, 15)}]
        kinds = [{"id": 3, "name": "dog"}]
        yield choice, json.dumps({"images": [image], "annotations": things, "categories": kinds})


def arrow(_: Path) -> Seeds:
    columns = [
        pa.array([1, None, 3], pa.int16()),
        pa.array(["a", "bc", "a"]).dictionary_encode(),
        pa.array(["a", None, "a long string, in a view"], pa.string_view()),
        pa.array([[1.5], [], None]),
        pa.array([[[1, 2]], [[3, 4]], [[5, 6]]], pa.list_(pa.list_(pa.uint8(), 2), 1)),
        pa.array([{"bytes": b"x", "path": "a.jpg"}] * 3),
        pa.array([[("k", True)]] * 3, pa.map_(pa.string(), pa.bool_())),
        pa.array([1, 2, 3], pa.decimal128(20, 1)),
        pa.array([1, 2, 3], pa.timestamp("ms")),
    ]
    for column in columns:
        table = pa.table({"own": column})
        for codec, version in [("none", "1.0"), ("zstd", "2.0")]:
            options = {"compression": codec, "data_page_version": version}
            pq.write_table(table, file := io.BytesIO(), 2, write_page_index=True, **options)
            yield 0, file.getvalue()
        for new, codec in [(pa.ipc.new_stream, None), (pa.ipc.new_file, "lz4")]:
            options = pa.ipc.IpcWriteOptions(compression=codec)
            with new(file := io.BytesIO(), table.schema, options=options) as writer:
                writer.write_table(table, max_chunksize=2)
            yield 1, file.getvalue()


def stored(_: Path) -> Seeds:
    yield from ((choice, bytes([choice, 5, 0, 40, 1])) for choice in range(14))


def settings(folder: Path) -> Seeds:
    yield from ((0, text) for text in ("1.5 GiB", "30 days", "range:year"))
    yield 1, "n >= 2.5 and `n` in ('a\\u00e9', \"b\", 3,)"
    yield 2, "[profile default]\nregion = a\ns3 =\n  endpoint_url = b"
    yield 2, "https://user:secret@[::1]:80/a-{08..10}{b,c}.tar?signature=x"
    yield 10, "postgresql+psycopg://a:b@c:5/d?sslmode=disable&connect_timeout=3"
    yield from ((4, text) for text in ("bytes 0-9/10", "status code: 403 <Code>Denied</Code>"))
    yield 4, '<!DOCTYPE html><script type="application/json" id="measurements">{}</script>'
    yield 3, struct.pack(">Hiq", 20, 8, 7)
    yield 3, struct.pack(">Hi", 3802, 7) + b'{"a":1}'
    yield from ((3, struct.pack(">H8i", oid, 28, 1, 0, 23, 1, 1, 4, 9)) for oid in (1007, 1009))
    yield 4, "GET /healthz?max_wait=5s HTTP/1.1\r\nHost: a\r\n\r\n"
    numbers = fl.from_arrays({"n": np.arange(20)})
    for in_order in (False, True):
        record = folder / f"{in_order}.jsonl"
        with fl.Loader(numbers, 4, shuffle=True, in_order=in_order, record=record) as loader:
            states = [loader.state_dict() for _ in loader]
        yield from ((5 + 8 * in_order, json.dumps(own)) for own in (states[1], [states[2]] * 2))
        yield 6 + 8 * in_order, record.read_bytes()
    fl.dedup(numbers, folder / "found", method="exact")
    yield 7, (folder / "found/selection.json").read_bytes()


def main() -> None:
    for target in (jpeg, media, tar, tfrecord, tables, arrays, coco, arrow, stored, settings):
        corpus = Path(__file__).parent / "corpus" / target.__name__
        corpus.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            for choice, seed in target(Path(folder)):
                whole = bytes([choice]) + (seed.encode() if isinstance(seed, str) else seed)
                (corpus / hashlib.sha1(whole).hexdigest()).write_bytes(whole)


if __name__ == "__main__":
    main()
