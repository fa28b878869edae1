"""One suite for every source: each format, in each store, must keep every promise."""

import json
import pickle
import shutil

import pytest

import feedline as fl
import servers
from shards import batch_numbers, epoch_numbers, number_of, record, write_shards
from support import frozen, keys

COUNTS = [31, 0, 1, 44, 25]
TOTAL = sum(COUNTS)
FORMATS = ["tar", "tfrecord", "parquet", "arrow", "feather", "jsonl", "csv", "tsv", "txt", "npy"]
FORMATS += ["npz", "tar.gz", "tar.zst", "tfrecord.gz", "jsonl.zst", "csv.gz", "txt.gz", "npy.gz"]
SOURCES = [("local", kind) for kind in FORMATS] + [("s3", kind) for kind in FORMATS[:12]]
SOURCES += [
    (store, kind) for store in ("http", "no ranges", "gcs", "azure") for kind in ("tar", "parquet")
]
SOURCES += [
    ("sql", "key"),
    ("sql", "no key"),
    ("zip", "parquet"),
    ("mix", "tar"),
    ("filter", "csv.gz"),
]
SOURCES += [("packed", kind) for kind in ("tar", "parquet", "arrow", "tfrecord")]
SOURCES += [("packed, no ranges", "tar"), ("packed, azure", "parquet")]


def remote(store, kind, folder, request):
    if store == "s3":
        s3 = request.getfixturevalue("s3")
        return f"{s3.upload(folder, f'conformance/{kind}')}/*.{kind}", s3.options()
    server = servers.Server(folder.parent, takes_ranges=store != "no ranges")
    request.addfinalizer(server.__exit__)
    return {
        "gcs": ("gs://data", servers.google_options(server)),
        "azure": (f"az://data/part-*.{kind}", servers.azure_options(server)),
    }.get(store, (f"{server.url}/data/part-{{000..004}}.{kind}", None))


def packed(store, kind, root, request):
    source = write_shards(root / "source", "parquet", COUNTS)
    fl.pack(source, root / "data", kind, shards=3, column_groups=[["n"]])
    server = servers.Server(root, takes_ranges=store != "no ranges")
    request.addfinalizer(server.__exit__)
    place, options = {
        "azure": ("az://data", servers.azure_options(server)),
        "no ranges": (f"{server.url}/data", None),
    }.get(store, (root / "data", None))
    moved = shutil.copytree(root / "data", root / "moved")
    return fl.open(place, storage_options=options), fl.open(moved)


@pytest.fixture(scope="module", params=SOURCES, ids=" ".join)
def opened(request, tmp_path_factory):
    """The dataset, and a copy of it in another place if there can be one."""
    store, kind = request.param
    if store == "sql":
        database = request.getfixturevalue("postgres")
        table = kind.replace(" ", "_") + "s"
        rows = ", ".join(f"({n}, '{record(n)['text']}')" for n in reversed(range(TOTAL)))
        database.run(f"CREATE TABLE {table} AS SELECT * FROM (VALUES {rows}) AS t (n, text)")
        arguments = (database.url, f"SELECT * FROM {table}", "n" if kind == "key" else None)
        return fl.from_sql(*arguments), fl.from_sql(*arguments)
    if store.startswith("packed"):
        return packed(store.removeprefix("packed, "), kind, tmp_path_factory.mktemp("p"), request)
    counts = [*COUNTS, 20] if store == "filter" else COUNTS
    folder = write_shards(tmp_path_factory.mktemp("conformance") / "data", kind, counts)
    moved = shutil.copytree(folder, folder.with_name("moved"))
    here = fl.open(f"{folder}/*")
    there = fl.open(f"{moved}/*")
    combine = {
        "local": lambda data: data,
        "zip": lambda data: fl.zip([data, data.rename({"n": "m", "text": "again"})]),
        "mix": lambda data: fl.mix([data], exhausted="continue"),
        "filter": lambda data: data.filter(below_total),
    }
    if store in combine:
        return combine[store](here), combine[store](there)
    url, options = remote(store, kind, folder, request)
    return fl.open(url, storage_options=options), here


def below_total(sample):
    return sample["n"] < TOTAL


def with_random_value(sample):
    return sample | {"random_value": fl.rng().random()}


def test_every_sample_can_be_had_by_number(opened):
    data, _ = opened
    assert len(data) == TOTAL
    for n in [*range(TOTAL - 1, -1, -7), *range(TOTAL)]:
        sample = data[n]
        assert number_of(sample) == n
        assert list(sample) == list(data.schema)
        text = sample.get("text", sample.get("txt"))
        assert text in (None, record(n)["text"], record(n)["text"].encode())


def test_keys_are_distinct_and_survive_moving_and_pickling(opened):
    data, moved = opened
    assert len(set(keys(data))) == TOTAL
    assert keys(data) == keys(moved) == keys(pickle.loads(pickle.dumps(data)))


@pytest.mark.parametrize("shuffle", [False, "full", "block", fl.BlockShuffle(window=1)], ids=str)
def test_each_sample_comes_once_in_equal_steps(opened, shuffle):
    loaders = [
        fl.Loader(opened[0], 4, shuffle=shuffle, rank=rank, world_size=3) for rank in range(3)
    ]
    orders = []
    for _ in range(2):
        batches = [list(loader) for loader in loaders]
        assert {len(own) for own in batches} == {len(loaders[0])}
        orders.append([n for own in batches for batch in own for n in batch_numbers(batch)])
        assert sorted(orders[-1]) == list(range(TOTAL))
        assert orders[-1] == [int(i) for own in batches for b in own for i in b.indices[b.valid]]
    assert (orders[0] != orders[1]) == bool(shuffle)


def test_batches_do_not_depend_on_the_workers_or_the_place(opened):
    def run(data, **options):
        with fl.Loader(
            data.map(with_random_value), 8, shuffle="block", seed=3, **options
        ) as loader:
            return [frozen(batch) for batch in loader]

    data, moved = opened
    assert run(data, workers=0) == run(data, workers=3) == run(moved)
    assert sorted(epoch_numbers(data.map(with_random_value), shuffle=True, in_order=False)) == list(
        range(TOTAL)
    )


@pytest.mark.filterwarnings("ignore:this epoch's blocks are divided into 2 lanes")
def test_a_resume_is_exact_at_another_world_size_and_place(opened):
    data, moved = opened
    loaders = [fl.Loader(data, 5, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    seen = [
        n
        for loader in loaders
        for _, b in zip(range(4), loader, strict=False)
        for n in batch_numbers(b)
    ]
    state = json.loads(json.dumps(loaders[0].state_dict()))
    for rank in range(3):
        loader = fl.Loader(moved, 7, shuffle=True, rank=rank, world_size=3)
        loader.load_state_dict(state)
        seen += [n for batch in loader for n in batch_numbers(batch)]
    assert sorted(seen) == list(range(TOTAL))


@pytest.mark.heavy
@pytest.mark.parametrize("transforms", [[], [fl.pure(dict, version=1)]], ids=["raw", "mapped"])
def test_a_cache_gives_the_same_and_spares_the_store(opened, transforms, tmp_path):
    def run(data, **options):
        options |= {"shuffle": True, "prefetch_next_epoch": False}
        with fl.Loader(data.map(with_random_value), 8, **options) as loader:
            return [frozen(batch) for batch in loader], loader.stats()

    # A source that has been read by number may still have its blocks.
    data = pickle.loads(pickle.dumps(opened[0])).map(transforms)
    cached = data.cache(dir=tmp_path)
    (expected, _) = run(data)
    assert run(cached)[0] == expected
    batches, stats = run(cached, executor="process", workers=2)
    assert batches == expected
    assert stats["io"]["bytes"] == stats["cache"]["misses"] == 0 < stats["cache"]["hits"]


@pytest.mark.heavy
def test_worker_processes_give_the_same(opened):
    data = opened[0].map(with_random_value)
    loaders = [
        fl.Loader(data, 16, shuffle=True, workers=2, executor=e) for e in ("thread", "process")
    ]
    threads, processes = ([frozen(batch) for batch in loader] for loader in loaders)
    assert threads == processes
