"""What the tests of packed datasets share."""

import json

import numpy as np

import feedline as fl

FORMATS = ["tar", "parquet", "arrow", "tfrecord"]


def exactly(value):
    """A form in which two values are equal only if their types, shapes and bits are."""
    if isinstance(value, dict):
        return {name: exactly(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [exactly(item) for item in value]
    if isinstance(value, bytes | str | None):
        return value
    array = np.asarray(value)
    return array.dtype.name, array.shape, array.tobytes()


def by_key(data):
    found = {data.key(at): exactly(data.sample(at)) for at in range(len(data))}
    assert len(found) == len(data)
    return found


def manifest(folder, revision=None):
    paths = sorted((folder / "_feedline/revisions").glob("*.json"))
    return json.loads(paths[-1 if revision is None else revision - 1].read_text())


def shard_of_each(folder):
    """The entry of each key's shard."""
    data = fl.open(folder)
    shards = [shard for shard in manifest(folder)["shards"] for _ in range(shard["samples"])]
    return {data.key(at): shard for at, shard in enumerate(shards)}


def shard_files(folder):
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("shard-*") if path.suffix != ".bin"
    )


def all_files(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def table(count, start=0, size=200, seed=0):
    rng = np.random.default_rng(seed + start)
    return fl.from_arrays(
        {
            "id": np.arange(start, start + count),
            "year": rng.integers(1950, 2030, count),
            "kind": [f"k{min(own, 30)}" for own in rng.zipf(1.6, count)],
            "blob": [rng.bytes(size) for _ in range(count)],
        }
    )


def ids(data):
    return sorted(n for batch in fl.Loader(data, 64) for n in batch["id"].tolist())


def spoil(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 0x10
    path.write_bytes(data)
