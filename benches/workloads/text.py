"""Tokenising and packing real text, and windows of a token file."""

import functools
import itertools
import json
import os
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
import throughput
from harness import CORES, Column, Contender, Epochs, Figures, Settings, Workload, cpu_seconds

END = "<|endoftext|>"
LENGTH = 1024
BATCH = 32


def library_definitions() -> Iterator[str]:
    """Python's library, cut between its top-level definitions."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts:
            yield from filter(None, path.read_text("utf-8", "replace").split("\n\n\n"))


def write_texts(settings: Settings) -> None:
    from tokenizers import ByteLevelBPETokenizer

    texts = list(itertools.islice(library_definitions(), 4 * settings.samples))
    with (settings.scratch / "texts.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    if settings.tokenizer:
        shutil.copy(settings.tokenizer, settings.scratch / "tokenizer.json")
        return
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 32_000, show_progress=False, special_tokens=[END])
    tokenizer.save(str(settings.scratch / "tokenizer.json"))


def pack_with_feedline(folder: Path, cache: str) -> Iterable[Any]:
    os.environ["FEEDLINE_CACHE_DIR"] = cache
    data = fl.open(folder / "texts.jsonl").map(fl.ops.Tokenize(folder, eos=END))
    rows = data.pack_sequences(LENGTH, shift_labels=True)
    return (batch["input_ids"] for batch in fl.Loader(rows, BATCH))


def pack_with_datasets(folder: Path, cache: str, processes: int | None) -> Iterable[Any]:
    """One batched `map` that tokenises without offsets, and cuts rows in NumPy."""
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes is None)
    import datasets
    import pyarrow as pa
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = [tokenizer.token_to_id(END)]

    def pack(batch: Any) -> Any:
        encodings = tokenizer.encode_batch_fast(batch["text"].to_pylist())
        parts = itertools.chain.from_iterable((own.ids, end) for own in encodings)
        ids = np.fromiter(itertools.chain.from_iterable(parts), np.int32)
        rows = pa.FixedSizeListArray.from_arrays(ids[: len(ids) // LENGTH * LENGTH], LENGTH)
        return pa.table({"input_ids": rows})

    datasets.disable_progress_bars()
    data = datasets.Dataset.from_json(str(folder / "texts.jsonl"), cache_dir=cache)
    # A fingerprint that is given saves hashing the tokenizer.
    options = {"num_proc": processes, "remove_columns": ["text"], "new_fingerprint": "packed"}
    data = data.with_format("arrow").map(pack, batched=True, **options)
    return (batch["input_ids"] for batch in data.with_format("numpy").iter(BATCH))


def measure_packing(contender: Contender, settings: Settings) -> Figures:
    with tempfile.TemporaryDirectory(dir=settings.scratch) as cache:
        cpu = cpu_seconds()
        start = time.perf_counter()
        tokens = sum(rows.size for rows in contender.prepare(settings)(settings.scratch, cache))
        seconds = time.perf_counter() - start
        cpu = cpu_seconds() - cpu
    return {"rate": tokens / seconds, "tokens": tokens, "cpu_us": 1e6 * cpu / tokens}


def write_tokens(settings: Settings) -> None:
    count = 20 * settings.samples * LENGTH + 1
    np.random.default_rng(0).integers(50_257, size=count, dtype=np.uint16).tofile(tokens(settings))


def tokens(settings: Settings) -> Path:
    return settings.scratch / "train.bin"


def windows(settings: Settings) -> Callable[[], Epochs]:
    data = fl.open(tokens(settings), window=LENGTH, dtype="uint16", shift_labels=True)

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, workers=CORES)
        return lambda: ((batch["input_ids"], batch["labels"]) for batch in loader)

    return build


def shuffled_batches(count: int) -> Iterator[Any]:
    order = np.random.default_rng().permutation(count)
    return (order[start : start + BATCH] for start in range(0, count, BATCH))


def memmap_loop(settings: Settings) -> Callable[[], Epochs]:
    """One slice for both fields, of a plain view, since slicing an `np.memmap` is slow."""
    data = np.asarray(np.memmap(tokens(settings), np.uint16, "r"))

    def epoch() -> Iterator[tuple[Any, Any]]:
        for rows in shuffled_batches(len(data) // LENGTH):
            both = np.stack([data[at : at + LENGTH + 1] for at in (rows * LENGTH).tolist()])
            yield both[:, :-1].astype(np.int64), both[:, 1:].astype(np.int64)

    return lambda: epoch


def memmap_gather(settings: Settings) -> Callable[[], Epochs]:
    """No loop over samples: one gather from a strided view, widened into reused buffers."""
    data = np.asarray(np.memmap(tokens(settings), np.uint16, "r"))
    view = np.lib.stride_tricks.sliding_window_view(data, LENGTH + 1)[::LENGTH]
    inputs, labels = np.empty((2, BATCH, LENGTH), np.int64)

    def epoch() -> Iterator[tuple[Any, Any]]:
        for rows in shuffled_batches(len(view)):
            both = view[rows]
            count = len(rows)
            inputs[:count] = both[:, :-1]
            labels[:count] = both[:, 1:]
            yield inputs[:count], labels[:count]

    return lambda: epoch


def usual_loop(settings: Settings) -> Callable[[], Epochs]:
    """The loop as it is usually written, on `np.memmap` itself."""
    data = np.memmap(tokens(settings), np.uint16, "r")

    def rows_at(starts: Any) -> Any:
        return np.stack([data[at : at + LENGTH].astype(np.int64) for at in starts])

    def epoch() -> Iterator[tuple[Any, Any]]:
        for rows in shuffled_batches(len(data) // LENGTH):
            yield rows_at(rows * LENGTH), rows_at(rows * LENGTH + 1)

    return lambda: epoch


def with_datasets(name: str, processes: int | None) -> Contender:
    pack = functools.partial(pack_with_datasets, processes=processes)
    return Contender(name, ("datasets", "tokenizers"), lambda _: pack)


WORKLOADS = [
    Workload(
        "tokenize",
        f"Python's library from JSON Lines to rows of {LENGTH} tokens, with empty caches",
        measure_packing,
        [
            Column("tokens/s", "rate", ",.0f"),
            Column("tokens", "tokens", ",.0f"),
            Column("CPU us/token", "cpu_us", ",.2f"),
        ],
        [
            Contender("Feedline", (), lambda _: pack_with_feedline),
            with_datasets("datasets, threads", None),
            with_datasets("datasets, processes", CORES),
        ],
        make_data=write_texts,
    ),
    Workload(
        "token-windows",
        f"shuffled windows of {LENGTH} uint16 tokens, to int64 inputs and labels; batch {BATCH}",
        functools.partial(throughput.measure, (BATCH, LENGTH), dtype="int64"),
        throughput.COLUMNS,
        [
            Contender("Feedline", (), windows),
            Contender("memmap loop", (), usual_loop),
            Contender("memmap loop, tuned", (), memmap_loop),
            Contender("memmap gather", (), memmap_gather),
        ],
        make_data=write_tokens,
    ),
]
