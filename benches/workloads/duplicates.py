"""Near-duplicate texts, from a JSON Lines file to the numbers of the documents to drop."""

import itertools
import json
import multiprocessing
import os
import string
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from harness import CORES, Column, Contender, Figures, Settings, Workload, cpu_seconds

WORDS = 100
VOCABULARY = 50_000
EVERY = 10
CHUNK = 2000
THRESHOLD = 0.8
HASHES = 128
BANDS = 16
NO_PUNCTUATION = str.maketrans(string.punctuation, " " * len(string.punctuation))


def write_documents(path: Path, count: int) -> None:
    """Each tenth document is an earlier one with a word changed, so its similarity is over 0.9."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list(string.ascii_lowercase), (VOCABULARY, 9))
    words = ["".join(own[: rng.integers(2, 9)]) for own in letters]
    words = np.array(
        [word.title() + "," if n % 12 == 5 else word for n, word in enumerate(words)], object
    )
    odds = 1 / np.arange(1, VOCABULARY + 1)
    with path.open("w") as file:
        for start in range(0, count, 10 * CHUNK):
            rows = words[
                rng.choice(VOCABULARY, (min(10 * CHUNK, count - start), WORDS), p=odds / odds.sum())
            ]
            for copy in range(EVERY - 1, len(rows), EVERY):
                rows[copy] = rows[copy - 1 - EVERY * rng.integers(copy // EVERY + 1)]
                rows[copy, rng.integers(WORDS)] = "changed"
            file.writelines(f'{{"text": "{" ".join(row)}"}}\n' for row in rows.tolist())


def feedline(path: Path) -> Iterable[int]:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # So that the file is indexed again.
        os.environ["FEEDLINE_CACHE_DIR"] = f"{folder}/cache"
        return json.loads(Path(fl.dedup(path, f"{folder}/out")["selection"]).read_text())["dropped"]


def grams(line: str) -> list[str]:
    words = json.loads(line)["text"].lower().translate(NO_PUNCTUATION).split()
    return list(map(" ".join, zip(words, words[1:], words[2:], words[3:], words[4:], strict=False)))


def chunks(path: Path) -> Iterator[list[str]]:
    with path.open() as file:
        while lines := list(itertools.islice(file, CHUNK)):
            yield lines


def with_index(path: Path, sign: Callable[[list[str]], list[Any]], index: Any) -> Iterable[int]:
    """A process on each core signs, and this one verifies the candidates by their signatures."""
    kept = {}
    dropped = []
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        for number, own in enumerate(itertools.chain.from_iterable(pool.imap(sign, chunks(path)))):
            if any(own.jaccard(kept[other]) >= THRESHOLD for other in index.query(own)):
                dropped.append(number)
            else:
                index.insert(number, kept.setdefault(number, own))
    return dropped


def rensa_signatures(lines: list[str]) -> list[Any]:
    from rensa import RMinHash

    return RMinHash.from_token_sets(map(grams, lines), HASHES, 1)


def rensa(path: Path) -> Iterable[int]:
    from rensa import RMinHashLSH

    return with_index(path, rensa_signatures, RMinHashLSH(THRESHOLD, HASHES, BANDS))


def rensa_rho(path: Path) -> Iterable[int]:
    """Its quickest way, which samples the grams. It flags both of a pair, so only recall counts."""
    from rensa import RMinHash, RMinHashLSH

    with path.open() as file:
        matrix = RMinHash.digest_matrix_from_token_sets_rho(map(grams, file), HASHES, 1)
    flags = RMinHashLSH(THRESHOLD, HASHES, BANDS).query_duplicate_flags_matrix_one_shot(matrix)
    return [number for number in range(EVERY - 1, len(flags), EVERY) if flags[number]]


def datasketch_signatures(lines: list[str]) -> list[Any]:
    from datasketch import LeanMinHash, MinHash

    encoded = ([gram.encode() for gram in grams(line)] for line in lines)
    return [LeanMinHash(own) for own in MinHash.generator(encoded, num_perm=HASHES)]


def datasketch(path: Path) -> Iterable[int]:
    from datasketch import MinHashLSH

    index = MinHashLSH(num_perm=HASHES, params=(BANDS, HASHES // BANDS))
    return with_index(path, datasketch_signatures, index)


def documents(settings: Settings) -> int:
    return 40 * settings.samples


def measure(contender: Contender, settings: Settings) -> Figures:
    find = contender.prepare(settings)
    count = documents(settings)
    cpu = cpu_seconds()
    start = time.perf_counter()
    dropped = list(find(settings.scratch / "documents.jsonl"))
    seconds = time.perf_counter() - start
    cpu = cpu_seconds() - cpu
    right = sum(number % EVERY == EVERY - 1 for number in dropped)
    found = {"recall": right / (count // EVERY), "wrong": len(dropped) - right}
    return found | {"rate": count / seconds, "cpu_us": cpu / count * 1e6}


WORKLOAD = Workload(
    "dedup",
    "documents of 100 words, a tenth of them near copies; 128 hashes of word 5-grams in 16 bands",
    measure,
    [
        Column("documents/s", "rate", ",.0f"),
        Column("found", "recall", ".1%"),
        Column("wrong", "wrong", ".0f", max),
        Column("CPU us/document", "cpu_us", ",.1f"),
    ],
    [
        Contender("Feedline", (), lambda _: feedline),
        Contender("rensa", ("rensa",), lambda _: rensa),
        Contender("rensa, rho", ("rensa",), lambda _: rensa_rho),
        Contender("datasketch", ("datasketch",), lambda _: datasketch),
    ],
    make_data=lambda own: write_documents(own.scratch / "documents.jsonl", documents(own)),
)
