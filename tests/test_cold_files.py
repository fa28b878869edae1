"""Files that are not in the page cache are asked for before their turn."""

import os
import sys

import psutil
import pytest

import feedline as fl
from cache_support import AUGMENT
from feedline import ops
from support import frozen, photograph, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is given hints")

SIZE = 64 << 10


def bytes_read_by(work, root):
    for path in filter(os.path.isfile, root.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    work()
    return psutil.Process().io_counters().read_bytes - before


def write_folder(root, extension):
    write_files(root, {f"a/{number:03}.{extension}": bytes(SIZE) for number in range(200)})
    if bytes_read_by((root / f"a/000.{extension}").read_bytes, root) < SIZE:
        pytest.skip("this file system keeps its files in memory")
    return root


def files_read_for(steps, dataset, root):
    def take():
        batches = iter(fl.Loader(dataset, 4, shuffle=True, workers=0))
        for _ in range(steps):
            next(batches)

    take()  # The code that it runs may have to be read too.
    return bytes_read_by(take, root) // SIZE


@pytest.mark.parametrize("extension", ["jpg", "wav"])
def test_later_files_are_read_ahead(tmp_path, extension):
    data = fl.open(write_folder(tmp_path, extension))
    # The lead of one worker is 16 files. It lasts for longer than warm files keep readahead on.
    assert files_read_for(30, data, tmp_path) == 30 * 4 + 16


def test_files_that_are_not_needed_are_not_read(tmp_path):
    root = write_folder(tmp_path / "data", "jpg")
    cached = fl.open(root).cache()
    list(cached)
    assert files_read_for(10, cached, root) == 0
    assert (
        files_read_for(10, fl.open(write_folder(root, "wav"), "audio_folder", ["label"]), root) == 0
    )


@pytest.mark.parametrize("is_packed", [False, True])
def test_files_on_the_disk_of_an_automatic_cache_are_not_copied(tmp_path, is_packed):
    data = fl.open(write_folder(tmp_path / "data", "jpg"))
    if is_packed:
        fl.pack(data, tmp_path / "packed")
        data = fl.open(tmp_path / "packed")
    loader = fl.Loader(data, 4, cache=fl.AutoCache(dir=tmp_path / "cache"))
    bytes_read_by(lambda: list(loader), tmp_path)
    assert "auto: nothing" in loader.explain()


def test_a_cold_automatic_cache_gives_the_same_batches_from_either_side(tmp_path):
    photograph(400, 500, 0).save(tmp_path / "photo.jpg", quality=95)
    photo = (tmp_path / "photo.jpg").read_bytes()
    root = tmp_path / "data"
    write_files(root, {f"a/{number:03}.jpg": photo + b"%d" % number for number in range(120)})
    data = fl.open(root).map(ops.DecodeImage(), *AUGMENT)
    options = {"shuffle": True, "workers": 1, "prefetch_next_epoch": False}
    plain = fl.Loader(data, 5, **options)
    cached = fl.Loader(data, 5, cache=fl.AutoCache(dir=tmp_path / "cache"), **options)

    def compare():
        assert [*map(frozen, cached)] == [*map(frozen, plain)]

    compare()
    filled = cached.stats()
    assert "samples after DecodeImage" in cached.explain()
    for _ in range(2):
        bytes_read_by(compare, tmp_path)
    stats = cached.stats()
    hits = stats["cache"]["hits"] - filled["cache"]["hits"]
    assert hits + stats["cache"]["bypassed"] == 240
    # Filling has left the indexes, so what is made again takes only its crop.
    assert filled["memory"]["jpeg_indexes"] > 0
    assert stats["events"].get("images_decoded_in_part", 0) <= 8
