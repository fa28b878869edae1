"""What the tests of folder layouts share."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from support import encode, photograph


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def pictures(*names):
    """A different image for each name."""
    return {name: encode(photograph(8, 8, seed), "PNG") for seed, name in enumerate(names)}


def rows(dataset):
    """The samples, with Python's own numbers and lists."""

    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else value

    return [{name: plain(value) for name, value in sample.items()} for sample in dataset]


def column(dataset, name):
    return [row[name] for row in rows(dataset)]
