"""Shuffled scans with no decoding: 110 kB records from the page cache, and small rows."""

import functools
import io
import os
import random
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from harness import CORES, Column, Contender, Epochs, Figures, Settings, Workload, cpu_seconds
from harness import is_installed as has

BATCH = 64
RECORD_BYTES = 110_000
SHARDS = 20
GROUP_ROWS = 100
# About as many records as Feedline mixes at a time.
BUFFER = 1200
ROW_BATCH = 256
MIN_SECONDS = 3.0

COLUMNS = [Column("samples/s", "rate", ",.0f"), Column("CPU us/sample", "cpu_us", ",.2f")]


def records(settings: Settings) -> int:
    return 4 * settings.samples // SHARDS * SHARDS


def shards(settings: Settings) -> list[str]:
    return sorted(str(path) for path in (settings.scratch / "shards").iterdir())


def write_tar(path: Path, rows: Iterable[tuple[int, bytes]], extension: str = "bin") -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, blob in rows:
            for ending, contents in [(extension, blob), ("cls", b"%d" % number)]:
                info = tarfile.TarInfo(f"{number:08}.{ending}")
                info.size = len(contents)
                tar.addfile(info, io.BytesIO(contents))


def write_tfrecord(path: Path, rows: Iterable[tuple[int, bytes]]) -> None:
    tf = tensorflow()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, blob in rows:
            example = tf.train.Example()
            example.features.feature["bin"].bytes_list.value.append(blob)
            example.features.feature["cls"].int64_list.value.append(number)
            writer.write(example.SerializeToString())


def write_parquet(path: Path, rows: Iterable[tuple[int, bytes]]) -> None:
    """As Hugging Face stores images."""
    table = pa.Table.from_pylist([{"bin": blob, "cls": number} for number, blob in rows])
    pq.write_table(table, path, GROUP_ROWS, use_dictionary=False, compression={"bin": "none"})


def make_shards(extension: str, write: Callable[..., None], settings: Settings) -> None:
    (folder := settings.scratch / "shards").mkdir()
    rng = np.random.default_rng(0)
    each = records(settings) // SHARDS
    for shard in range(SHARDS):
        numbers = range(shard * each, (shard + 1) * each)
        write(folder / f"{shard:03}.{extension}", ((n, rng.bytes(RECORD_BYTES)) for n in numbers))
    os.sync()


def open_shards(settings: Settings) -> fl.Dataset:
    os.environ["FEEDLINE_CACHE_DIR"] = str(settings.scratch / "cache")
    return fl.open(settings.scratch / "shards")


def measure(count: Callable[[Settings], int], contender: Contender, settings: Settings) -> Figures:
    """Whole epochs, each with a new loader, so that none is served from the one before."""
    build = contender.prepare(settings)
    samples = 0
    cpu = cpu_seconds()
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < MIN_SECONDS * settings.time_scale:
        found = sum(len(labels) for _, labels in build()())
        if found != count(settings):
            raise RuntimeError(f"an epoch had {found} samples")
        samples += found
    return {"rate": samples / seconds, "cpu_us": 1e6 * (cpu_seconds() - cpu) / samples}


def feedline(settings: Settings, batch: int = BATCH) -> Callable[[], Epochs]:
    data = open_shards(settings)

    def epoch() -> Iterator[tuple[Any, Any]]:
        with fl.Loader(data, batch, shuffle=True, prefetch_next_epoch=False) as loader:
            yield from ((batch, batch["cls"]) for batch in loader)

    return lambda: epoch


def web_dataset(settings: Settings, workers: int) -> Callable[[], Epochs]:
    import webdataset

    data = webdataset.WebDataset(shards(settings), shardshuffle=SHARDS).shuffle(BUFFER)
    data = data.to_tuple("bin", "cls").map_tuple(None, int).batched(BATCH)
    return lambda: lambda: webdataset.WebLoader(data, batch_size=None, num_workers=workers)


def tensorflow() -> Any:
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow as tf

    return tf


def tf_data(settings: Settings) -> Callable[[], Epochs]:
    tf = tensorflow()
    features = {
        "bin": tf.io.FixedLenFeature([], tf.string),
        "cls": tf.io.FixedLenFeature([], tf.int64),
    }
    read = functools.partial(tf.data.TFRecordDataset, buffer_size=1 << 20)
    tuned = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    data = tf.data.Dataset.from_tensor_slices(shards(settings)).shuffle(SHARDS)
    data = data.interleave(read, cycle_length=8, **tuned).shuffle(BUFFER).batch(BATCH)
    data = data.map(lambda batch: tf.io.parse_example(batch, features), **tuned)
    data = data.prefetch(tf.data.AUTOTUNE)
    return lambda: lambda: ((batch["bin"], batch["cls"]) for batch in data)


def pyarrow(settings: Settings, as_bytes: bool) -> Callable[[], Epochs]:
    """Shuffled row groups, read by a pool a window ahead, and then the rows of each window."""
    files = [pq.ParquetFile(path, memory_map=True) for path in shards(settings)]
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]
    width = BUFFER // GROUP_ROWS

    def read(window: list[tuple[Any, int]]) -> Any:
        table = pa.concat_tables(file.read_row_group(at, use_threads=False) for file, at in window)
        return table.take(np.random.permutation(len(table)))

    def epoch() -> Iterator[tuple[Any, Any]]:
        random.shuffle(groups)
        windows = [groups[first : first + width] for first in range(0, len(groups), width)]
        with ThreadPoolExecutor(CORES) as pool:
            ahead = [pool.submit(read, window) for window in windows[:CORES]]
            for window in windows[CORES:] + [[]] * len(ahead):
                table = ahead.pop(0).result()
                ahead += [pool.submit(read, window)] if window else []
                for batch in table.to_batches(BATCH):
                    blobs = (
                        batch["bin"].to_numpy(zero_copy_only=False) if as_bytes else batch["bin"]
                    )
                    yield blobs, batch["cls"].to_numpy()

    return lambda: epoch


def rows(settings: Settings) -> int:
    return 100 * settings.samples


def make_rows(settings: Settings) -> None:
    (folder := settings.scratch / "shards").mkdir()
    rng = np.random.default_rng(0)
    each = rows(settings) // 4
    for shard in range(4):
        columns = {f"x{at}": rng.normal(size=each).astype(np.float32) for at in range(4)}
        columns["cls"] = rng.integers(0, 10, each)
        columns["text"] = [
            f"a sentence of some words about {n}" for n in rng.integers(1e9, size=each)
        ]
        pq.write_table(pa.table(columns), folder / f"{shard}.parquet", row_group_size=100_000)


def hugging_face(settings: Settings, gathers: bool) -> Callable[[], Epochs]:
    """Its conversion to an Arrow cache is not timed."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    cache = str(settings.scratch / "datasets")
    data = datasets.Dataset.from_parquet(shards(settings), cache_dir=cache, keep_in_memory=True)
    data = data.with_format("numpy")

    def epoch() -> Iterator[tuple[Any, Any]]:
        order = np.random.permutation(len(data))
        if gathers:
            batches = (data[order[at : at + ROW_BATCH]] for at in range(0, len(data), ROW_BATCH))
        else:
            batches = data.select(order).flatten_indices(keep_in_memory=True).iter(ROW_BATCH)
        return ((batch, batch["cls"]) for batch in batches)

    return lambda: epoch


def scan(name: str, write: Callable[..., None], *peers: Contender) -> Workload:
    return Workload(
        f"scan-{name}",
        f"{RECORD_BYTES // 1000} kB records in {SHARDS} shards, shuffled; batch {BATCH}",
        functools.partial(measure, records),
        COLUMNS,
        [Contender("Feedline", (), feedline), *peers],
        lambda _: None if name != "tfrecord" or has("tensorflow") else "TensorFlow writes its data",
        functools.partial(make_shards, name, write),
    )


WORKLOADS = [
    scan(
        "tar",
        write_tar,
        Contender("webdataset", ("webdataset",), functools.partial(web_dataset, workers=0)),
        Contender(
            "webdataset, workers", ("webdataset",), functools.partial(web_dataset, workers=CORES)
        ),
    ),
    scan("tfrecord", write_tfrecord, Contender("tf.data", (), tf_data)),
    scan(
        "parquet",
        write_parquet,
        Contender("pyarrow", (), functools.partial(pyarrow, as_bytes=True)),
        Contender("pyarrow, left in Arrow", (), functools.partial(pyarrow, as_bytes=False)),
    ),
    Workload(
        "small-rows",
        f"Parquet rows of five numbers and a string, shuffled; batch {ROW_BATCH}",
        functools.partial(measure, rows),
        COLUMNS,
        [
            Contender("Feedline", (), functools.partial(feedline, batch=ROW_BATCH)),
            Contender("datasets", ("datasets",), functools.partial(hugging_face, gathers=True)),
            Contender(
                "datasets, flattened", ("datasets",), functools.partial(hugging_face, gathers=False)
            ),
        ],
        make_data=make_rows,
    ),
]
