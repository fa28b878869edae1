"""A sample of each stored format: how it is written, and what a reader must get from it.

`python tests/stored_formats.py NAME` writes them to tests/golden/NAME. Do that when a format gets a
new version, and never change a folder that is there.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np

import feedline as fl
from coco_support import write_coco
from feedline import ops
from pack_support import FORMATS, spoil
from servers import Server
from shards import plain, samples, write_shards
from support import STD, Items, encode, keys, numbers, photograph, run, write_files

GOLDEN = Path(__file__).with_name("golden")
INDEXED = ["tar", "tfrecord.gz", "arrow", "feather", "jsonl", "csv", "txt"]
# An index's head and a prepared pass's tail name the source's version, which a copy loses.
INDEX_HEAD = 24
PASS_TAIL = 32


def feedline(*arguments, code=0):
    return json.loads(run([sys.executable, "-m", "feedline", *arguments, "--json"], code).stdout)


def save(path, value):
    write_files(path.parent, {path.name: json.dumps(value).encode() + b"\n"})


def load(path):
    return json.loads(path.read_text())


def as_released(sample, name, release):
    """Releases 1 and 2 rounded resizes otherwise. Their pixels replace ours, if those are close."""
    if release not in ("1", "2"):
        return sample
    with np.load(GOLDEN / "resized-1-and-2.npz") as earlier:
        level = 1 if earlier[name].dtype == np.uint8 else 1 / 255 / min(STD)
        np.testing.assert_allclose(sample["image"], earlier[name].astype(float), 0, 2.01 * level)
        return {**sample, "image": earlier[name]}


def digest(value):
    return hashlib.sha256(json.dumps(plain(value), default=bytes.hex).encode()).hexdigest()[:16]


def order(batches):
    return " ".join(str(n) for batch in batches for n in batch.indices[batch.valid])


@contextlib.contextmanager
def empty_cache_folder():
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(os.environ, FEEDLINE_CACHE_DIR=name),
    ):
        yield Path(name)


def write_data(root):
    for kind in [*INDEXED, "parquet"]:
        write_shards(root / "data" / kind, kind, [40])
    write_coco(root / "data/coco", 2)
    photos = {f"{n % 2}/{n}.jpg": photograph(72, 96, n % 3) for n in range(4)}
    write_files(root / "data/photos", {n: encode(own, quality=97) for n, own in photos.items()})
    lines = (json.dumps({"input_ids": list(range(1, 2 + n * 5 % 11))}) + "\n" for n in range(40))
    (root / "data/tokens.jsonl").write_text("".join(lines))


def loaders(root):
    """One for each kind of plan, given a rank and a world size."""
    table = fl.open(root / "data/parquet")
    tokens = fl.open(root / "data/tokens.jsonl")
    labelled = fl.from_arrays({"label": np.arange(40) % 3})
    kinds = {
        "unshuffled": (table, {}),
        "full": (fl.open(root / "data/tar"), {"shuffle": "full"}),
        "photos": (fl.open(root / "data/photos").select([0, 1, 2, 3] * 10), {"shuffle": True}),
        "block": (table, {"shuffle": fl.BlockShuffle(window=1, lanes=2)}),
        "kept blocks": (table, {"shuffle": fl.BlockShuffle(keep_blocks=True)}),
        "weights": (table, {"sample_weights": np.arange(40) % 4}),
        "balance": (labelled, {"balance": "label", "per_class": 2}),
        "repeats": (table, {"repeats": 3}),
        "mix": (fl.mix([table, table[:7]], [3, 1], 50, seed=1), {"shuffle": True}),
        "split": (table.split({"a": 0.7, "b": 0.3}, seed=2)["a"], {"shuffle": True}),
        "packed rows": (tokens.pack_sequences(8, "best_fit", shift_labels=True), {"shuffle": True}),
        "buckets": (tokens, {"batch_size": fl.Buckets(tokens=30, buckets=3), "shuffle": True}),
        "iterable": (fl.from_python(dict.fromkeys(range(40)).keys()), {}),
    }
    for name, (data, options) in kinds.items():

        def make(rank, seed=5, data=data, options=options):
            return fl.Loader(
                data, **{"batch_size": 4} | options, seed=seed, rank=rank, world_size=2
            )

        yield name, make


def read_orders(root, release):
    found = {}
    for (name, make), seed in itertools.product(loaders(root), [0, 1, 2**63]):
        loader = make(1, seed)
        found[f"{name}, seed {seed}"] = [order(loader), order(loader)]
    billion = fl.from_arrays({"nothing": np.zeros((10**9, 0))})
    found["a billion"] = order([fl.Loader(billion, 8, shuffle=True).batch_at(-1, 3)])
    photos = fl.open(root / "data/photos").map(fl.recipes.imagenet_train(8))
    randomized = photos.map(
        lambda sample: sample | {"draw": int(fl.rng().bit_generator.random_raw())}
    )
    drawn = [randomized.sample(n, seed=n, epoch=1) for n in range(4)]
    found["draws"] = [digest(as_released(drawn[n], f"draw{n}", release)) for n in range(4)]
    return found


def write_states(root):
    for name, make in loaders(root):
        loader = make(0)
        loader.set_epoch(3)
        list(itertools.islice(loader, 2))
        save(root / f"states/{name}.json", loader.state_dict())


def read_states(root):
    found = {}
    for name, make in loaders(root):
        loader = make(1)
        loader.load_state_dict(load(root / f"states/{name}.json"))
        found[name] = [loader.epoch, order(loader)]
    return found


def write_overtaking(root):
    states = []
    go = threading.Event()
    data = fl.from_python(Items(40, lambda n: n in (2, 5) and go.wait()))
    for rank in range(2):
        options = {"in_order": False, "workers": 4, "executor": "thread"}
        options["record"] = root / "records/{rank}.jsonl"
        (root / "records").mkdir(exist_ok=True)
        go.clear()
        batches = iter(loader := fl.Loader(data, 4, rank=rank, world_size=2, **options))
        list(itertools.islice(batches, 2))
        states.append(loader.state_dict())
        go.set()
        list(batches)
        loader.close()
    save(root / "states/out of order.json", states)
    loader = fl.Loader(data, 1)
    loader.load_state_dict(states)
    next(iter(loader))
    save(root / "states/resumed.json", loader.state_dict())


def read_overtaking(root):
    data = fl.from_python(Items(40, int))
    found = {}
    for name in ("out of order", "resumed"):
        loader = fl.Loader(data, 3)
        loader.load_state_dict(load(root / f"states/{name}.json"))
        found[name] = order(loader)
    replay = fl.Loader(data, 4, rank=1, world_size=2, replay=root / "records/{rank}.jsonl")
    return found | {"replay": order(replay)}


def watching(root):
    return fl.Loader(fl.open(root / "data/growing", watch=root / "listings"), 4, shuffle=True)


def write_listings(root):
    write_shards(root / "data/growing", "jsonl", [10, 5])
    next(iter(loader := watching(root)))
    save(root / "states/watched.json", loader.state_dict())
    shutil.copy(root / "data/growing/part-001.jsonl", root / "data/growing/later.jsonl")


def read_listings(root):
    loader = watching(root)
    loader.load_state_dict(load(root / "states/watched.json"))
    return [order(loader), order(loader)]


def torch_parts():
    import torch

    from feedline.torch import AdaptiveBatchSize, DataLoader

    weight = torch.zeros(1, requires_grad=True)
    loader = fl.Loader(numbers(400), 4, shuffle=True, output="torch")
    adaptive = AdaptiveBatchSize(loader, torch.optim.SGD([weight], 0.01), max_batch_size=8)
    drop_in = DataLoader(range(40), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    return torch, drop_in, adaptive, loader, weight


def write_torch_states(root):
    torch, drop_in, adaptive, loader, weight = torch_parts()
    list(drop_in)
    list(itertools.islice(drop_in, 3))
    for batch in itertools.islice(loader, 30):
        weight.grad = None
        (weight - batch["n"]).square().mean().backward()
        adaptive.step()
    states = {"drop-in": drop_in.state_dict(), "adaptive": adaptive.state_dict()}
    torch.save(states, root / "states/torch.pt")


def read_torch_states(root):
    torch, drop_in, adaptive, *_ = torch_parts()
    states = torch.load(root / "states/torch.pt")
    drop_in.load_state_dict(states["drop-in"])
    adaptive.load_state_dict(states["adaptive"])
    return [torch.cat(list(drop_in)).tolist(), adaptive.batch_size, f"{adaptive.noise_scale:.6g}"]


def derived(root):
    """For each kind of file that follows from a source, a function that makes or uses one."""
    for kind in INDEXED:
        yield f"indexes/{kind}", lambda kind=kind: samples(fl.open(root / "data" / kind))
    coco = root / "data/coco/annotations/instances_val.json"
    yield "indexes/coco", lambda: samples(fl.open(coco, masks=True))
    with Server(root / "data/parquet") as server:
        yield "indexes/remote parquet", lambda: samples(fl.open(f"{server.url}/part-000.parquet"))
    tokens = root / "data/tokens.jsonl"
    yield "prepared/tokens", lambda: samples(fl.open(tokens).pack_sequences(8, shift_labels=True))
    yield "prepared/lengths", lambda: order(fl.Loader(fl.open(tokens), fl.Buckets(tokens=30)))


def only_file(folder, name):
    (path,) = [own for own in (folder / Path(name).parent).iterdir() if own.suffix != ".lock"]
    return path


def write_derived(root):
    for name, use in derived(root):
        with empty_cache_folder() as folder:
            use()
            write_files(root, {name: only_file(folder, name).read_bytes()})


def read_derived(root, release):
    outdated = OUTDATED.get(release, ())
    found = {}
    for name, use in derived(root):
        with empty_cache_folder() as folder:
            if name in outdated:
                found[name] = digest(use())
                continue
            use()
            path = only_file(folder, name)
            old = bytearray((root / name).read_bytes())
            version = slice(INDEX_HEAD - 8, INDEX_HEAD)
            version = version if name.startswith("indexes") else slice(-PASS_TAIL, 8 - PASS_TAIL)
            old[version] = path.read_bytes()[version]
            path.write_bytes(old)
            os.utime(path, (0, 0))
            found[name] = digest(use())
            assert path.stat().st_mtime == 0, f"{name} was made again"
    return found


def cached_epochs(root, folder, release=None):
    files = [path.read_bytes() for path in sorted(root.glob("data/photos/*/*"))]
    data = fl.from_arrays({"image": files, "name": list("abcd")})
    small = data.map(ops.DecodeImage(), ops.Resize(16)).cache(dir=folder, version="golden")
    # A cache before the decoder keeps the JPEGs' indexes.
    crops = data.cache(dir=folder, version="golden").map(fl.recipes.imagenet_train(8))
    for name, own in {"small": small, "crops": crops}.items():
        with fl.Loader(own, 4, workers=1, prefetch_next_epoch=False) as loader:
            yield digest([as_released(batch, name, release) for batch in loader]), loader.stats()


def write_cache(root):
    with empty_cache_folder() as folder:
        list(cached_epochs(root, folder))
        shutil.copytree(next(folder.glob("samples-*")), root / "cache")


def read_cache(root, release):
    with empty_cache_folder() as folder:
        shutil.copytree(root / "cache", folder / f"samples-{os.getuid()}").chmod(0o700)
        (pixels, stats), (crops, crop_stats) = cached_epochs(root, folder, release)
    expected = (0, 4) if "cache" in OUTDATED.get(release, ()) else (4, 0)
    assert (stats["cache"]["hits"], stats["cache"]["misses"]) == expected
    return [pixels, crops, crop_stats["events"]["images_decoded_by_index"]]


def rows(first, end):
    span = range(first, end)
    columns = {"id": np.array(span), "kind": [f"k{n % 3}" for n in span]}
    columns |= {"grid": np.ones((len(span), 2, 2), "f2"), "blob": [bytes(n) for n in span]}
    return fl.from_arrays(columns | {"extra": [{"tags": [n, None]} for n in span]})


def write_packed(root):
    choices = [
        {"by": "size", "parity": 1},
        {"by": "range:id", "compression": "zstd"},
        {"by": "directory:kind", "column_groups": {"large": ["blob"]}},
        {"by": "hash", "compression": "gzip"},
    ]
    for kind, options in zip(FORMATS, choices, strict=True):
        fl.pack(rows(0, 12), root / "packed" / kind, kind, shards=2, key="id", **options)
    fl.pack(rows(12, 18), root / "packed/tar", append=True)


def read_packed(root):
    spoil(min(root.glob("packed/tar/shard-*")))
    assert fl.verify(root / "packed/tar", repair=True)["ok"]
    found = {"first revision": keys(fl.open(root / "packed/tar", revision=1))}
    for kind in FORMATS:
        data = fl.open(folder := root / "packed" / kind)
        assert fl.verify(folder)["ok"]
        some = fl.open(folder, where="id >= 7 and kind == 'k1'", columns=["id"])
        found[kind] = [keys(data), digest(samples(data)), int(data.get(7)["id"]), keys(some)]
        fl.pack(rows(20, 22), folder, append=True)
        fl.reshard(folder, 3)
        assert sorted(keys(fl.open(folder))) == sorted([*keys(data), "20", "21"])
    return found


def doctor(root, *more):
    options = ["--step-time", "1ms", "--duration", "200ms", "--batch-size", "4"]
    return [sys.executable, "-m", "feedline", "doctor", root / "data/jsonl", *options, *more]


def write_results(root):
    photos = fl.open(root / "data/photos")
    fl.dedup(photos, root / "duplicates")
    (root / "duplicates/report.html").unlink()
    (root / "statistics.json").write_text(photos.statistics().to_json())
    with fl.Loader(numbers(40), 4) as loader:
        list(loader)
        loader.report(root / "report.json")
    baseline = json.loads(run(doctor(root, "--json")).stdout.replace(str(root), "golden"))
    save(root / "doctor.json", baseline)


def read_results(root):
    photos = fl.open(root / "data/photos")
    stats = fl.Statistics((root / "statistics.json").read_text())
    command = doctor(root, "--baseline", root / "doctor.json", "--json")
    compared = json.loads(subprocess.run(command, capture_output=True).stdout)
    return {
        "selection": keys(photos.select(root / "duplicates")),
        "statistics": [
            stats["image"].mean,
            stats["image"].std,
            list(stats["label"].counts.items()),
        ],
        "report": feedline("report", root / "report.json")["loaders"][0]["samples_per_second"],
        "doctor": compared["baseline"]["earlier_samples_per_second"],
    }


# What could hide a misread, or has older rounding. It is made again, with the same samples.
OUTDATED = {
    "1": {"cache", "indexes/csv", "indexes/jsonl", "indexes/tar", "indexes/txt"},
    "2": {"cache"},
}
READERS = {
    name.removeprefix("read_"): own for name, own in globals().items() if name.startswith("read_")
}


def read(name, golden, scratch):
    """It works on a copy, which it may change."""
    options = {"release": golden.name} if name in ("cache", "derived", "orders") else {}
    found = READERS[name](shutil.copytree(golden, scratch / "golden"), **options)
    return json.loads(json.dumps(found))


def main(release):
    with empty_cache_folder(), tempfile.TemporaryDirectory() as name:
        root = Path(name, "golden")
        expected = {}
        for write in [own for key, own in globals().items() if key.startswith("write_")]:
            if write.__module__ == __name__:
                write(root)
        for reader in READERS:
            expected[reader] = read(reader, root, Path(name, reader))
        (root / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.copytree(root, GOLDEN / release)


if __name__ == "__main__":
    main(sys.argv[1])
