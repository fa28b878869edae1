"""The matrix's datasets: the same records in each source and store, and what is made of them."""

import contextlib
import functools
import json
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
import servers
from feedline import ops
from media_support import write_tokenizer
from shards import example, framed, tar_bytes
from support import encode, photograph, write_files

SHARDS = [23, 1, 31, 12]
COUNT = sum(SHARDS)
BAD = {5, 24, 66}
# What each source can hold.
PAYLOADS = dict.fromkeys(["arrays", "python", "iterable", "sql"], ("image", "text"))
PAYLOADS |= dict.fromkeys(["tar", "tar.gz", "parquet", "arrow"], ("image", "text"))
PAYLOADS |= dict.fromkeys(["packed tar", "packed parquet"], ("image", "text"))
PAYLOADS |= dict.fromkeys(["folder", "tfrecord"], ("image",))
PAYLOADS |= dict.fromkeys(["jsonl", "jsonl.zst"], ("text",))
NOT_IN_FILES = ("arrays", "python", "iterable", "sql")


@functools.cache
def value_of(payload, n, is_bad=False):
    if payload == "text":
        return None if is_bad else " ".join(f"word {n + at}" for at in range(1 + n * 5 % 7))
    file = encode(photograph(24 + n % 7, 40 - n % 5, n))
    return file[:-60] if is_bad else file


def records(payload, bad):
    return [{"n": n, payload: value_of(payload, n, n in bad)} for n in range(COUNT)]


def _table_bytes(kind, rows, payload):
    types = [("n", pa.int64()), (payload, pa.binary() if payload == "image" else pa.string())]
    table = pa.Table.from_pylist(rows, pa.schema(types))
    sink = pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=4)
    else:
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=5)
    return sink.getvalue().to_pybytes()


def _shard_bytes(kind, rows, payload):
    plain, _, packing = kind.partition(".")
    if plain == "tar":
        name = {"image": "jpg", "text": "txt"}[payload]
        members = []
        for row in rows:
            members.append((f"{row['n']:03}.cls", b"%d" % row["n"]))
            if (value := row[payload]) is not None:
                members.append(
                    (f"{row['n']:03}.{name}", value.encode() if name == "txt" else value)
                )
        data = tar_bytes(members)
    elif plain == "tfrecord":
        data = b"".join(framed(example(row)) for row in rows)
    elif plain == "jsonl":
        data = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    else:
        data = _table_bytes(plain, rows, payload)
    return pa.compress(data, {"gz": "gzip", "zst": "zstd"}[packing], True) if packing else data


def _from_arrays(rows):
    return fl.from_arrays({name: [row[name] for row in rows] for name in rows[0]})


def _write(source, rows, payload, folder):
    if source == "folder":
        # The label is the number.
        write_files(folder, {f"{row['n']:03}/photo.jpg": row["image"] for row in rows})
    elif source.startswith("packed"):
        fl.pack(_from_arrays(rows), folder, source.split()[1], shards=len(SHARDS), by="range:n")
    else:
        ends = np.cumsum(SHARDS)
        parts = [rows[end - count : end] for count, end in zip(SHARDS, ends, strict=True)]
        shards = [_shard_bytes(source, part, payload) for part in parts]
        write_files(folder, {f"part-{at}.{source}": own for at, own in enumerate(shards)})


class Sources(contextlib.ExitStack):
    """Writes each source once, and serves it."""

    def __init__(self, root, fixture):
        super().__init__()
        self.root = root
        self._fixture = fixture
        self._ready = set()
        self.server = self.enter_context(servers.Server(root))
        self.tokenizer = write_tokenizer(root)

    def _is_new(self, *what):
        is_new = what not in self._ready
        self._ready.add(what)
        return is_new

    def open(self, source, store, payload, bad):
        """A dataset with the fields `n` and `payload`, of which those of `bad` cannot be used."""
        rows = records(payload, bad)
        name = "_".join([source, payload, str(len(bad))]).replace(" ", "_").replace(".", "_")
        if source == "sql":
            return self._query(name, rows, payload)
        if source in NOT_IN_FILES:
            make = {"python": fl.from_python, "iterable": lambda rows: fl.from_python(Rows(rows))}
            return make.get(source, _from_arrays)(rows)
        folder = self.root / "data" / name
        if self._is_new(name):
            _write(source, rows, payload, folder)
        if store == "s3" and self._is_new(name, store):
            self._fixture("s3").upload(folder, f"matrix/{name}")
        files = "" if source.startswith("packed") else f"/part-{{0..{len(SHARDS) - 1}}}.{source}"
        place, options = {
            "local": lambda: (folder, None),
            "http": lambda: (f"{self.server.url}/data/{name}{files}", None),
            "s3": lambda: (f"s3://data/matrix/{name}", self._fixture("s3").options()),
            "gcs": lambda: (f"gs://data/{name}", servers.google_options(self.server)),
            "azure": lambda: (f"az://data/{name}", servers.azure_options(self.server)),
        }[store]()
        data = fl.open(place, storage_options=options)
        names = {"label": "n", "cls": "n", "jpg": "image", "txt": "text"}
        return data.rename({old: new for old, new in names.items() if old in data.schema})

    def _query(self, table, rows, payload):
        database = self._fixture("postgres")
        if self._is_new(table):

            def literal(value):
                if isinstance(value, bytes):
                    return f"decode('{value.hex()}', 'hex')"
                return "NULL" if value is None else f"'{value}'"

            database.run(f"DROP TABLE IF EXISTS {table}")
            for at in range(0, COUNT, 20):
                values = ", ".join(f"({r['n']}, {literal(r[payload])})" for r in rows[at : at + 20])
                start = f"INSERT INTO {table}" if at else f"CREATE TABLE {table} (n, {payload}) AS"
                database.run(f"{start} VALUES {values}")
        return fl.from_sql(database.url, f"SELECT * FROM {table}", "n")

    def first_steps(self, payload):
        return [ops.DecodeImage()] if payload == "image" else [ops.Tokenize(self.tokenizer)]


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def randomizing(log):
    """A transform that adds a random value, notes it in the file `log`, and is sometimes slow."""

    def random_value(sample):
        number = int(fl.rng().integers(1 << 62))
        time.sleep(0.003 if number % 11 == 0 else 0)
        file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, b"%d\n" % number)
        os.close(file)
        return sample | {"random_value": number}

    return random_value
