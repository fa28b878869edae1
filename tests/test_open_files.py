"""All datasets of a process share one budget of file descriptors."""

import psutil
import pytest

import feedline as fl
from support import run, script, write_files


def limited(limit, source):
    setup = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))"
    return script(f"\n        {setup}{source}")


def write_sets(root, sets, shards):
    numbers = range(sets * shards)
    write_files(root, {f"{n // shards}/{n % shards}.txt": b"%d\n" % n for n in numbers})


@pytest.mark.parametrize(("limit", "sets", "shards"), [(1024, 4, 300), (128, 40, 10)])
def test_a_mix_of_many_shards_stays_within_the_limit(tmp_path, limit, sets, shards):
    write_sets(tmp_path, sets, shards)
    source = f"""
        data = fl.mix([fl.open(str(n)) for n in range({sets})], weights=[1] * {sets})
        seen = [int(text) for batch in fl.Loader(data, 8, shuffle=True) for text in batch["text"]]
        assert sorted(seen) == list(range({sets * shards}))
        own = [open(os.devnull) for _ in range({limit // 2})]
    """
    assert run(limited(limit, source), cwd=tmp_path).stderr == ""


def test_the_connections_of_many_remote_datasets_stay_within_the_limit(tmp_path, web):
    write_sets(tmp_path, 70, 2)
    source = f"""
        options = {{"retry_seconds": 0}}
        urls = [f"{web.url}/{{n}}/{{{{0..1}}}}.txt" for n in range(70)]
        data = fl.concat([fl.open(url, storage_options=options) for url in urls])
        seen = [int(text) for batch in fl.Loader(data, 8) for text in batch["text"]]
        assert seen == list(range(140))
    """
    assert run(limited(64, source), cwd=tmp_path).stderr == ""


def test_a_dataset_s_files_are_closed_with_it(tmp_path):
    def count():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    write_sets(tmp_path, 2, 5)
    first = fl.open(tmp_path / "0")
    second = fl.open(tmp_path / "1")
    assert (len([*first, *second]), count()) == (10, 10)
    del first
    assert count() == 5
