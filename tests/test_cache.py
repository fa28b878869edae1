"""The cache's tiers and budgets, what it can hold, and what it refuses."""

import datetime
import gc
import os
import pickle
import time

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl
from cache_support import AUGMENT, blobs, counts, decoded, epoch, files_in, size_of
from feedline import ops
from support import Items, noise, numbers, photograph, run, script
from torch_support import plain

TIERS = {"memory": {"memory": "50MB"}, "disk": {"dir": "local"}, "shared": {"shared": "far"}}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("tier", TIERS)
def test_each_tier_gives_the_same_batches_with_fresh_random_values(photos, tier):
    plain = decoded(photos)
    cached = decoded(photos).cache(**TIERS[tier])
    loaders = [
        fl.Loader(data.map(AUGMENT), 24, prefetch_next_epoch=False) for data in (plain, cached)
    ]
    expected, found = ([next(iter(one))["image"].tobytes() for _ in range(3)] for one in loaders)
    assert found == expected
    assert len(set(found)) == 3
    stats = loaders[1].stats()
    assert (stats["cache"]["hits"], stats["cache"]["misses"]) == (48, 24)
    own = stats["cache"][tier]
    pixels = sum(sample["image"].size for sample in plain)
    assert (own["hits"], own["misses"]) == (48, 24)
    assert 0 < own["bytes_written"] <= own["bytes"] <= min(own["budget"], 1.1 * pixels)
    assert sum(count for name, count in stats["events"].items() if "decoded" in name) == 24
    assert loaders[0].stats()["cache"] is None
    assert f"{tier}: 48 hits, 24 misses" in loaders[1].explain()


def test_a_far_tier_fills_the_nearer_ones(photos):
    expected, _ = epoch(decoded(photos).cache(dir="one machine", shared="far"))
    other = decoded(photos).cache(memory="50MB", dir="another", shared="far")
    for data, tier in [(other, "shared"), (other, "memory"), (other.cache(), "memory")]:
        batches, stats = epoch(data)
        assert (batches, stats[tier]["hits"]) == (expected, 24)
    assert epoch(decoded(photos).cache(dir="another"))[1]["disk"]["hits"] == 24


@pytest.mark.parametrize(
    "budgets",
    [
        {"memory": 4_000_000},
        {"disk": 4_000_000, "version": 1},
        {"disk": 4_000_000},
        {"memory": 2_000_000, "disk": 2_000_000, "version": 1},
    ],
    ids=str,
)
def test_room_for_half_gives_half_the_hits_in_every_later_epoch(budgets, tmp_path):
    data = blobs(400).cache(**budgets, dir="local" if "disk" in budgets else None)
    for seed in range(4):
        _, stats = epoch(data, seed=seed)
        print(f"epoch {seed}: {stats['hits'] / 400:.1%} hits")
        assert stats["hits"] / 400 >= 0.48 if seed else stats["hits"] == 0
        assert stats["memory"]["bytes"] <= budgets.get("memory", 0)
        assert max(size_of(tmp_path), stats["disk"]["bytes"]) <= budgets.get("disk", 0)


def test_the_least_recently_used_dataset_goes_first(tmp_path):
    def hits(name):
        time.sleep(0.02)
        return counts(blobs(50).cache(dir="local", disk="2.5MB", version=name))[0]

    assert [hits(name) for name in "aba"] == [0, 0, 50]
    assert [hits(name) for name in "cca"] == [0, 50, 50]
    assert size_of(tmp_path) <= 2_500_000
    assert 10 < hits("b") < 25


def test_datasets_that_take_turns_do_not_evict_one_another():
    train, val = (blobs(n).cache(dir="local", disk="2MB", version=1) for n in (200, 20))
    rounds = [(counts(train)[0], counts(val)[0]) for _ in range(4)]
    assert rounds[1][0] > 60
    assert rounds[1][1] == 20
    assert rounds[1] <= rounds[2] == rounds[3]


def test_a_lowered_budget_holds(tmp_path):
    epoch(blobs(100).cache(dir="local", disk="4MB", version=1))
    assert counts(blobs(100).cache(dir="local", disk="1MB", version=1))[0] > 30
    assert size_of(tmp_path) <= 1_000_000


def test_later_runs_add_to_the_same_large_segment(tmp_path):
    for start in range(0, 50, 10):
        epoch(blobs(50).cache(dir="local", version=1)[start : start + 10], workers=0)
    assert len(files_in(tmp_path, "*.segment")) == 1
    assert counts(blobs(50).cache(dir="local", version=1)) == (50, 0)


def slow_mask(sample):
    time.sleep(0.004)
    mask = np.zeros((64, 64, 64), np.uint8)
    mask[sample["n"] :, 5:9] = 1
    return {"mask": mask, "noise": noise(10_000, seed=int(sample["n"]))}


def test_it_compresses_only_where_that_pays(tmp_path):
    data = numbers(30).map(fl.pure(slow_mask, version=1))
    crop = ops.RandomVolumeCrop(20)
    for name, budget in {"roomy": "100MB", "tight": "2MB"}.items():
        cached = data.cache(dir=name, disk=budget, version=1).map(crop)
        epoch(cached)
        batches, stats = epoch(cached)
        assert (batches, stats["hits"]) == (epoch(data.map(crop))[0], 30)
    assert size_of(tmp_path / "roomy") > 30 * 64**3
    assert 30 * 10_000 < size_of(tmp_path / "tight") < 30 * 15_000


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_crops_read_only_their_part(tier, tmp_path):
    (tmp_path / "scans").mkdir()
    for n in range(3):
        np.save(f"scans/{n}_x.npy", noise(1, 100, 90, 110, seed=n).astype("f4"))
        np.save(f"scans/{n}_y.npy", (noise(1, 100, 90, 110, seed=n) > 254).astype("u1"))
    volumes = fl.open("scans").map(ops.ClipIntensity(10, 200))
    images = fl.from_arrays({"image": noise(3, 1500, 400, 3)}).map(ops.Resize((1400, 400)))
    crops = [ops.RandomVolumeCrop(8, foreground=0), ops.RandomCrop(30)]
    for data, crop in zip([volumes, images], crops, strict=True):
        cached = data.cache(**TIERS[tier], version=1).map(crop)
        written = epoch(cached)[1][tier]["bytes_written"]
        batches, stats = epoch(cached, seed=1)
        assert batches == epoch(data.map(crop), seed=1)[0]
        assert 0 < stats[tier]["bytes_read"] < written / 5
    recipe = fl.recipes.unet3d_train(32)
    cached = volumes.cache(**TIERS[tier]).map(recipe)
    for seed in range(4):
        assert epoch(cached, seed=seed)[0] == epoch(volumes.map(recipe), seed=seed)[0]


def everything(sample):
    n = int(sample["n"])
    return {
        "numbers": (n, n / 3, True, np.float32(n), np.arange(6).reshape(2, 3).T),
        "nested": {"none": None, "texts": ["é", b"\0"], 3: [()]},
        "tensor": torch.arange(6000.0).reshape(60, 100).T + n,
        "picture": photograph(9, 11, n),
        "array": noise(70, 80, seed=n),
        "empty": np.zeros((0, 3)),
        "bytes": bytes(5000),
    }


def described(sample):
    return {
        "text": repr(
            [
                (type(v), v.tobytes() if isinstance(v, Image.Image) else plain(v))
                for v in sample.values()
            ]
        )
    }


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_callable_after_it_gets_what_it_would_without(tier):
    data = numbers(6).map(fl.pure(everything, version=1))
    cached = data.cache(**TIERS[tier], version=1)
    for hits in (0, 6):
        batches, stats = epoch(cached.map(described))
        assert (batches, stats["hits"]) == (epoch(data.map(described))[0], hits)
    assert [plain(sample) for sample in cached] == [plain(sample) for sample in data]
    assert epoch(cached.map(described))[0] == epoch(data.map(described))[0]


def test_what_is_handed_out_can_be_changed_without_harm():
    def spoil(sample):
        sample["blob"][:] = 0
        return sample

    data = blobs(3).cache()
    for _ in range(2):
        epoch(data.map(spoil))
        data[0]["blob"][:] = 0
    assert epoch(data)[0] == epoch(blobs(3))[0]


def test_objects_are_never_pickled(caplog):
    data = numbers(4).map(fl.pure(lambda sample: {"odd": {sample["n"]}}, version=1))
    cached = data.cache(dir="local", version=1)
    for _ in range(2):
        batches, stats = epoch(cached)
        assert (batches, stats["hits"], stats["unstorable"]) == (epoch(data)[0], 0, 4)
    [warning] = caplog.messages
    assert 'the field "odd" holds a value of type set' in warning


def test_caches_in_a_row_in_a_concat_and_in_a_zip(photos):
    def build(cache):
        small = cache(cache(decoded(photos)).map(ops.Resize(20))).map(ops.RandomCrop(16))
        twin = cache(decoded(photos).map(ops.CenterCrop(8))).rename({"image": "b", "label": "c"})
        fixed = cache(fl.zip([twin, decoded(photos)]))
        return [fl.concat([small, small]), fl.zip([small, twin]), fixed, fl.mix([twin], length=30)]

    for cached, data in zip(
        build(lambda data: data.cache()), build(lambda data: data), strict=True
    ):
        epoch(cached)
        batches, stats = epoch(cached)
        assert (batches, stats["misses"]) == (epoch(data)[0], 0)


def test_look_alike_parts_are_kept_apart():
    class Shifted:
        def __init__(self, shift):
            self.shift = shift

        def __len__(self):
            return 3

        def __getitem__(self, n):
            return n + self.shift

    both = fl.concat([fl.from_python(Shifted(0)), fl.from_python(Shifted(3))])
    for cached in (both.cache(), both.cache(dir="local", version=1)):
        assert [sample["value"] for sample in [*cached, *cached]] == [*range(6)] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("options", ["", "dir='local'"])
def test_worker_processes_share_one_cache_that_outlives_them(method, options, tmp_path):
    source = f"""
        import multiprocessing
        from cache_support import blobs, epoch
        multiprocessing.set_start_method({method!r})
        data = blobs(30).cache({options})
        for hits in (0, 30):
            batches, stats = epoch(data, executor="process", workers=2)
            assert (batches, stats["hits"]) == (epoch(blobs(30))[0], hits), stats
    """
    run(script(source), env=os.environ | {"PYTHONPATH": os.path.dirname(__file__)})
    assert size_of(tmp_path) == 0


def test_a_pickle_that_outlives_its_process_starts_afresh(photos):
    source = f"import pickle; sys.stdout.write(pickle.dumps(fl.open('{photos}').cache()).hex())"
    data = pickle.loads(bytes.fromhex(run(script(source)).stdout))
    assert [counts(data), counts(pickle.loads(pickle.dumps(data)))] == [(0, 24), (24, 0)]


def test_a_state_fits_with_and_without_a_cache(photos):
    first = fl.Loader(decoded(photos), 5, shuffle=True)
    second = fl.Loader(decoded(photos).cache(), 5, shuffle=True)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert [b.indices.tolist() for b in second] == [b.indices.tolist() for b in batches]


def test_random_transforms_are_refused_unless_their_random_values_may_stay(photos):
    random = decoded(photos).map(ops.RandomCrop(9))
    for data, message in [
        (random, "RandomCrop is random.*allow_random=True"),
        (random.map(ops.Resize(5)), "RandomCrop is random"),
        (numbers(3).map(dict), r"dict counts as random.*fl\.pure\(dict, version=1\)"),
        (numbers(3).map(fl.pure(dict)), "dict needs a version"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            data.cache()
    expected = [random.sample(n)["image"].tobytes() for n in range(24)]
    for memory in ("1MB", "2kB"):
        fixed = random.cache(memory=memory, allow_random=True)
        for seed in (4, 5):
            assert [fixed.sample(n, seed)["image"].tobytes() for n in range(24)] == expected
    assert (
        fixed.map(ops.RandomCrop(4)).sample(0, 1)["image"].tobytes()
        != fixed.map(ops.RandomCrop(4)).sample(0, 2)["image"].tobytes()
    )


def test_a_python_dataset_that_is_random_is_refused():
    randomizing = fl.from_python(Items(3, lambda n: fl.rng().random()))
    with pytest.raises(fl.SampleError, match="its items cannot be cached"):
        epoch(randomizing.cache(), on_error="replace")
    assert counts(randomizing.cache(allow_random=True)) == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "memory: .* is not a size"),
        ({"disk": -1}, "disk must be"),
        ({"memory": 0}, "nothing could be stored"),
        ({"ttl": 0}, "ttl must be"),
        ({"ttl": "0s"}, "ttl must be above 0"),
        ({"ttl": datetime.timedelta(-1)}, "ttl must be"),
        ({"ttl": "a while"}, "ttl: .* is not a duration"),
        ({"version": 1.5}, "version must be"),
        ({"dir": 3}, "dir must be a path"),
        ({"shared": "s3://bucket/cache"}, "must be folders"),
        ({"shared_size": 5}, "requires shared="),
        ({"dir": "a", "shared": "a"}, "the same folder"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        blobs(1).cache(**options)


def test_an_iterable_cannot_be_cached():
    with pytest.raises(fl.Error, match=r"requires a map-style dataset.*can only be iterated"):
        fl.from_python(iter([1])).cache()
    with pytest.raises(fl.ArgumentError, match="cache= requires a map-style dataset"):
        fl.Loader(fl.from_python(iter([1])), 1, cache="auto")


def test_two_caches_at_one_place_keep_one_copy(photos):
    data = fl.concat([decoded(photos).cache(dir="local"), decoded(photos)]).cache(dir="local")
    assert (counts(data), counts(data)) == ((24, 24), (48, 0))


def test_default_budgets_are_for_all_caches_of_a_rank(monkeypatch):
    whole = epoch(blobs(1).cache())[1]["memory"]["budget"]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(whole // 1_000_000))
    gc.collect()
    data = fl.concat([blobs(40, version=n).cache() for n in range(3)])
    assert 900_000 < epoch(data)[1]["memory"]["bytes"] < 1_100_000
    spilled = blobs(40).cache(dir="local", disk=whole // 2)
    assert epoch(spilled)[1]["disk"]["budget"] == pytest.approx(500_000, rel=0.01)
