"""Regions of JPEGs against Pillow's whole image, with and without the index."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import ops
from support import apply, encode, examples, frozen, noise, photograph, pillow_pixels

DECODE = ops.DecodeImage()


def crops(image, transforms, count):
    """Every sample has the same file, so all but the first find its index."""
    data = fl.from_arrays({"image": [image] * count}).map(transforms)
    (batch,) = loader = fl.Loader(data, count, workers=0, prefetch_next_epoch=False)
    return batch["image"], loader.stats()["events"]


@examples(300)
@given(
    sides=st.tuples(*[st.integers(1, 6) | st.integers(1, 150)] * 2),
    shares=st.tuples(*[st.floats(0, 1)] * 2),
    kind=st.sampled_from(["photograph", "noise", "grey"]),
    subsampling=st.sampled_from([0, 1, 2]),
    quality=st.integers(1, 100),
    optimize=st.booleans(),
    progressive=st.booleans(),
    restart_marker_blocks=st.sampled_from([0, 0, 1, 3, 40]),
)
def test_a_region_is_pillows_bit_for_bit(sides, shares, kind, **options):
    image = Image.fromarray(noise(*sides, 3)) if kind == "noise" else photograph(*sides)
    # A comment makes any file large enough for an index.
    file = encode(image.convert("L" if kind == "grey" else "RGB"), comment=bytes(4096), **options)
    size = tuple(max(int(side * share), 1) for side, share in zip(sides, shares, strict=True))
    crop = ops.RandomHorizontalFlip(), ops.RandomCrop(size)
    found, events = crops(file, [DECODE, crop], 8)
    np.testing.assert_array_equal(found, crops(pillow_pixels(file), crop, 8)[0])
    partial = {"images_decoded_in_part": 1, "images_decoded_by_index": 7}
    partial = {"images_decoded_in_part": 8} if options["progressive"] else partial
    assert events == ({"images_decoded_whole": 8} if size == sides else partial)


@pytest.mark.heavy
def test_regions_of_real_photographs_are_pillows(public_data):
    for sample in fl.open(public_data / "imagenet-200"):
        pixels = pillow_pixels(sample["image"])
        crop = ops.RandomCrop([side * 2 // 5 for side in pixels.shape[:2]])
        found, events = crops(sample["image"], [DECODE, crop], 4)
        np.testing.assert_array_equal(found, crops(pixels, crop, 4)[0])
        assert "jpegs_decoded_by_library" not in events


def test_a_grey_file_with_adobes_segment_is_decoded_in_part():
    file = encode(photograph(60, 60).convert("L"))
    file = file[:2] + b"\xff\xee\0\x0eAdobe\0\x64" + bytes(5) + file[2:]
    found, events = crops(file, [DECODE, ops.CenterCrop(9)], 1)
    np.testing.assert_array_equal(found, crops(pillow_pixels(file), ops.CenterCrop(9), 1)[0])
    assert events == {"images_decoded_in_part": 1}


def test_a_file_whose_end_was_never_written_is_reported():
    file = encode(photograph(240, 320), quality=90)
    for length in (len(file) // 2, len(file) - 100, len(file) - 5):
        with pytest.raises(fl.SampleError, match="truncated"):
            apply(file[:length].ljust(len(file), b"\0"), DECODE, ops.CenterCrop(2))


def test_other_kinds_go_to_the_library_and_are_counted():
    file = encode(photograph(50, 50), keep_rgb=True)
    assert crops(file, [DECODE, ops.RandomCrop(9)], 3)[1] == {"jpegs_decoded_by_library": 3}


@pytest.mark.parametrize(
    "options", [{}, {"restart_marker_rows": 1}, {"subsampling": 0}, {"progressive": True}]
)
def test_damage_below_the_crop_is_reported_in_every_epoch_and_with_a_cache(options):
    file = encode(photograph(400, 100), **options)
    files = fl.from_arrays({"image": [file[:-900] + file[-2:], file]})
    data = files.map(DECODE, ops.CenterCrop(2), ops.RandomHorizontalFlip())
    for loader in (fl.Loader(data, 2, on_error="replace", cache=own) for own in (None, "auto")):
        assert [batch.valid.tolist() for _ in range(3) for batch in loader] == [[False, True]] * 3


def test_a_file_that_changes_gets_a_new_index(tmp_path):
    path = tmp_path / "a.jpg"
    crop = ops.CenterCrop(30)
    data = fl.from_arrays({"path": [str(path)]}).map(ops.ReadFile(), DECODE, crop)
    loader = fl.Loader(data, 1, prefetch_next_epoch=False)
    for seed in (0, 0, 1, 1):
        path.write_bytes(file := encode(photograph(200, 200, seed)))
        (batch,) = loader
        np.testing.assert_array_equal(batch["image"][0], apply(pillow_pixels(file), crop))
    assert loader.stats()["events"] == {"images_decoded_in_part": 2, "images_decoded_by_index": 2}


def test_indexes_stay_within_the_budget_and_change_no_batch():
    files = [encode(photograph(200, 200, seed), quality=95) for seed in range(60)]
    data = fl.from_arrays({"image": files}).map(DECODE, ops.RandomCrop(8))
    ample, tight = (fl.Loader(data, 2, memory=own) for own in ("1GB", 50_000))
    for _ in range(2):
        assert list(map(frozen, ample)) == list(map(frozen, tight))
    assert 0.02 < ample.stats()["memory"]["jpeg_indexes"] / sum(map(len, files)) < 0.04
    assert 20_000 < tight.stats()["memory"]["jpeg_indexes"] <= 25_000
    assert tight.stats()["events"]["images_decoded_by_index"] > 10


def unchanged(sample):
    return sample


def run_with_cache(folder, cache, **options):
    """The batches and the statistics of one epoch, with the files cached as they are."""
    data = fl.open(folder).cache(**cache) if cache else fl.open(folder)
    # Without a callable, no process would be started.
    data = data.map(DECODE, ops.RandomCrop(20), fl.pure(unchanged))
    with fl.Loader(data, 4, prefetch_next_epoch=False, **options) as loader:
        return list(map(frozen, loader)), loader.stats()


@pytest.fixture
def photographs(tmp_path):
    (folder := tmp_path / "photographs").mkdir()
    for seed in range(8):
        (folder / f"{seed}.jpg").write_bytes(encode(photograph(200, 200, seed), quality=95))
    return folder


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("tier", ["dir", "shared"])
def test_indexes_outlive_the_loader_in_a_caches_folder(photographs, tmp_path, tier, executor):
    cache = {tier: tmp_path / "cache"}
    (expected, _) = run_with_cache(photographs, None)
    for event, hits in [("images_decoded_in_part", 0), ("images_decoded_by_index", 8)]:
        batches, stats = run_with_cache(photographs, cache, executor=executor, workers=2)
        assert (batches, stats["events"]) == (expected, {event: 8})
        assert (stats["cache"]["hits"], stats["cache"]["misses"]) == (hits, 8 - hits)


def test_stored_indexes_that_are_damaged_or_outdated_are_made_again(photographs, tmp_path):
    cache = {"dir": tmp_path / "cache"}
    run_with_cache(photographs, cache)
    (photographs / "0.jpg").write_bytes(encode(photograph(200, 200, 99), quality=95))
    expected, _ = run_with_cache(photographs, None)
    batches, stats = run_with_cache(photographs, cache)
    assert batches == expected
    assert stats["events"] == {"images_decoded_in_part": 1, "images_decoded_by_index": 7}

    (about,) = (p for p in tmp_path.rglob("*.json") if "JPEG indexes" in p.read_text())
    for segment in about.parent.glob("*.segment"):
        stored = np.fromfile(segment, np.uint8)
        stored[100::128] ^= 1
        stored.tofile(segment)
    for event, damaged in [("images_decoded_in_part", 8), ("images_decoded_by_index", 0)]:
        batches, stats = run_with_cache(photographs, cache)
        assert (batches, stats["events"]) == (expected, {event: 8})
        assert stats["cache"]["damaged"] == damaged


def test_a_dataset_that_overflows_its_folder_spares_its_own_indexes(photographs, tmp_path):
    size = sum(path.stat().st_size for path in photographs.iterdir())
    cache = {"dir": tmp_path / "cache", "disk": size // 2}
    run_with_cache(photographs, cache, workers=0)
    data = fl.open(photographs).cache(**cache).map(DECODE, ops.RandomCrop(20))
    # The misses come first, and want room.
    for _ in range(2):
        with fl.Loader(data.select(range(7, -1, -1)), 8, workers=0) as loader:
            next(iter(loader))
            assert loader.stats()["events"]["images_decoded_by_index"] >= 3


def test_an_automatic_cache_with_no_room_for_pixels_keeps_the_indexes(photographs, tmp_path):
    data = fl.open(photographs).map(DECODE, ops.RandomCrop(20))
    cache = fl.AutoCache(dir=tmp_path / "cache", disk=30_000, memory=0)
    for event in ("images_decoded_in_part", "images_decoded_by_index"):
        with fl.Loader(data, 4, cache=cache, prefetch_next_epoch=False) as loader:
            assert len(list(loader)) == 2
            assert loader.stats()["events"] == {event: 8}
