"""The cache under damage, full disks, several processes and SIGKILL."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from cache_support import AUGMENT, blobs, counts, decoded, epoch, files_in, size_of
from support import ROOT, encode, examples, numbers, photograph, run, script, write_files

TESTS = {"cwd": ROOT / "tests"}


def damage(path, kind, place):
    data = bytearray(path.read_bytes())
    at = int(place * len(data))
    if kind == "delete":
        return path.unlink()
    if kind == "cut":
        del data[at:]
    elif kind == "flip":
        data[at : at + 1] = bytes(byte ^ 16 for byte in data[at : at + 1])
    elif kind == "zeros":
        data[at : at + 5000] = bytes(len(data[at : at + 5000]))
    else:
        data[at:] = data[: len(data) - at]
    with path.open("r+b") as file:
        file.truncate(file.write(data))


@examples(40)
@given(
    harms=st.lists(
        st.tuples(
            st.sampled_from(["*.segment", "*.segment", "*.index", "*.json", "ledger"]),
            st.sampled_from(["cut", "flip", "zeros", "shift", "delete"]),
            st.floats(0, 1, exclude_max=True),
        ),
        min_size=1,
        max_size=3,
    ),
    is_running=st.booleans(),
)
def test_damage_to_any_file_is_found_and_made_good(photos, harms, is_running):
    def cached():
        return decoded(photos).cache(dir=folder)

    with tempfile.TemporaryDirectory() as name:
        expected, _ = epoch(decoded(photos).map(AUGMENT))
        folder = Path(name)
        epoch(data := cached())
        for pattern, kind, place in harms:
            for path in files_in(folder, pattern):
                damage(path, kind, place)
        data = data if is_running else cached()
        assert epoch(data.map(AUGMENT))[0] == expected
        assert epoch(data)[0] == epoch(decoded(photos))[0]
        assert counts(data) == (24, 0)


def test_damage_is_counted_and_a_later_run_finds_the_mended_entry(tmp_path):
    def one_run():
        loader = fl.Loader(blobs(20).cache(dir=tmp_path, version=1), 20, prefetch_next_epoch=False)
        list(loader)
        return [loader.stats()["cache"][name] for name in ("hits", "misses", "damaged")], loader

    epoch(blobs(20).cache(dir=tmp_path, version=1), workers=0)
    [segment] = files_in(tmp_path, "*.segment")
    damage(segment, "flip", 0.52)
    found, loader = one_run()
    assert found == [19, 1, 1]
    assert "1 entries were damaged" in loader.explain()
    assert one_run()[0] == [20, 0, 0]


def test_the_folder_may_be_deleted_during_a_run(tmp_path, caplog):
    data = blobs(20).cache(dir=tmp_path / "cache", version=1)
    epoch(data)
    shutil.rmtree(tmp_path / "cache")
    assert [counts(data), counts(data)] == [(0, 20), (20, 0)]
    assert caplog.messages == []


def test_a_bad_sample_fails_every_time_and_is_never_kept(tmp_path):
    write_files(
        tmp_path / "data", {"a/1.jpg": encode(photograph(9, 9)), "a/2.jpg": b"\xff\xd8\xff"}
    )
    data = decoded(tmp_path / "data").cache(dir=tmp_path)
    for _ in range(2):
        with pytest.raises(fl.SampleError, match=r"DecodeImage failed on .*2\.jpg"):
            epoch(data)
    assert (
        epoch(data, on_error="replace")[0]
        == epoch(decoded(tmp_path / "data"), on_error="replace")[0]
    )


TRAINING = """
    import logging, resource
    from cache_support import blobs, epoch
    logging.basicConfig()
    {prepare}
    data = blobs(100).cache(dir=sys.argv[1], disk="1GB", {options})
    for _ in range(3):
        batches, stats = epoch(data, executor="{executor}", workers=2)
        assert batches == epoch(blobs(100), workers=0)[0]
    print(stats["hits"])
"""


def train(folder, prepare="", options="version=1", executor="thread", before=()):
    command = script(TRAINING.format(prepare=prepare, options=options, executor=executor))
    done = run([*before, *command, folder], **TESTS)
    return int(done.stdout), done.stderr.splitlines()


def mounted(how, folder):
    mount = ["unshare", "-rm", "sh", "-c", f'{how} && exec "$@"', folder]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this machine allows no mounts of one's own")
    return mount


@pytest.mark.parametrize(
    ("options", "executor"), [("version=1", "thread"), ("version=1", "process"), ("", "thread")]
)
def test_a_full_disk_gives_one_warning(tmp_path, options, executor):
    small = mounted('mount -t tmpfs -o size=600k tmpfs "$0"', tmp_path)
    hits, [warning] = train(tmp_path, options=options, executor=executor, before=small)
    assert 20 < hits < 31
    assert f"cannot write to the cache in {tmp_path}: No space left" in warning


def test_a_limit_on_file_sizes_gives_one_warning(tmp_path):
    hits, [warning] = train(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))")
    assert 0 < hits < 30
    assert "File too large" in warning


def test_a_read_only_cache_still_serves(tmp_path):
    epoch(blobs(100).cache(dir=tmp_path, version=1)[:60])
    read_only = mounted('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', tmp_path)
    hits, [warning] = train(tmp_path, before=read_only)
    assert hits == 60
    assert "cannot write to the cache" in warning


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    hits, [warning] = train(tmp_path / "file/cache")
    assert hits == 0
    assert "Not a directory" in warning


def test_the_files_are_private_and_carry_their_version(tmp_path, caplog):
    epoch(blobs(3).cache(dir=tmp_path, version=1))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert json.loads(files_in(tmp_path, "*.json")[0].read_text())["feedline_cache"] == 1
    assert files_in(tmp_path, "*.segment")[0].read_bytes().startswith(b"feedline segment 1\n")
    for index in files_in(tmp_path, "*.index"):
        index.write_bytes(index.read_bytes().replace(b"index 1\n", b"index 2\n"))
    assert counts(blobs(3).cache(dir=tmp_path, version=1)) == (0, 3)

    [own] = tmp_path.iterdir()
    own.symlink_to(own.rename(tmp_path / "planted"))
    assert counts(blobs(3).cache(dir=tmp_path, version=1)) == (0, 3)
    assert "is not a folder that this user owns" in caplog.text


def test_ranks_and_jobs_never_do_the_work_twice(tmp_path):
    source = f"""
        def work(sample):
            time.sleep(0.003)
            os.write(1, b"%d\\n" % sample["n"])
            return sample
        data = fl.from_arrays({{"n": np.arange(200)}}).map(fl.pure(work, version=1))
        # With allow_random, no sample is recomputed as a check.
        data = data.cache(dir="{tmp_path}", version=1, allow_random=True)
        loader = fl.Loader(data, 10, shuffle=True)
        print("ready", file=sys.stderr, flush=True)
        sys.stdin.read()
        assert sorted(n for batch in loader for n in batch["n"]) == list(range(200))
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    jobs = [subprocess.Popen(script(source), text=True, **pipes) for _ in range(3)]
    assert [job.stderr.readline() for job in jobs] == ["ready\n"] * 3
    for job in jobs:
        job.stdin.close()
    made = []
    for job in jobs:
        with job:
            made += map(int, job.stdout)
        assert job.returncode == 0
    assert sorted(made) == list(range(200))


def test_no_lock_outlives_its_owner_even_in_a_forked_child(tmp_path):
    """Were the lock still held, the lookup would wait for it, and no claim would be given."""
    source = f"""
        from test_cache_faults import stuck_if_told
        os.environ["STICK"] = "1"
        stuck_if_told("{tmp_path}")[0]
    """
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, **TESTS) as owner:
        child = int(owner.stdout.readline())
        owner.kill()
    try:
        data = stuck_if_told(tmp_path)
        assert [counts(data), counts(data)] == [(0, 1), (1, 0)]
    finally:
        os.kill(child, signal.SIGKILL)


def stuck_if_told(folder):
    def transform(sample):
        if os.environ.get("STICK"):
            if os.fork() == 0:
                print(os.getpid(), flush=True)
            threading.Event().wait()
        return sample

    return numbers(1).map(fl.pure(transform, version=1)).cache(dir=folder, version=1)


KILLED = """
    import hashlib, random, signal
    from cache_support import noise

    def make(sample):
        size = 100 + 997 * (sample["n"] % 70)
        return sample | {"blob": noise(size, seed=int(sample["n"]))}

    def work(seed):
        # Short lives for entries, and a tight budget, keep all of them writing and evicting.
        options = {"dir": sys.argv[1], "disk": "6MB", "ttl": 0.25, "version": 1}
        loader = fl.Loader(plain.cache(**options), 4, shuffle=True, seed=seed, workers=2)
        while True:
            for batch in loader:
                for n, blob in zip(batch["n"], batch["blob"]):
                    if blob.tobytes() != expected[n]:
                        os._exit(3)
                stats = loader.stats()["cache"]
                counts[seed] = stats["hits"], stats["misses"], stats["damaged"]

    def start(seed):
        if (pid := os.fork()) == 0:
            try:
                work(seed)
            finally:
                os._exit(4)
        return pid

    import mmap
    counts = np.frombuffer(mmap.mmap(-1, 204 * 24), np.int64).reshape(204, 3)
    plain = fl.from_arrays({"n": np.arange(200)}).map(fl.pure(make, version=1))
    expected = [make({"n": n})["blob"].tobytes() for n in range(200)]
    rng, pids = random.Random(0), [start(seed) for seed in range(4)]
    try:
        for seed in range(4, 204):
            time.sleep(rng.uniform(0, 0.03))
            victim = pids.pop(rng.randrange(4))
            os.kill(victim, signal.SIGKILL)
            assert os.waitpid(victim, 0)[1] == signal.SIGKILL, "it served a wrong byte, or failed"
            pids.append(start(seed))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [signal.SIGKILL] * 4
    last = plain.cache(dir=sys.argv[1], disk="6MB", version=1)
    assert [sample["blob"].tobytes() for sample in last] == expected
    print(*counts.sum(axis=0))
"""


@pytest.mark.heavy
def test_four_processes_killed_200_times_never_serve_a_wrong_byte(tmp_path):
    done = run([*script(KILLED), tmp_path], **TESTS)
    hits, misses, damaged = map(int, done.stdout.split())
    assert min(hits, misses) > 200
    assert (damaged, done.stderr) == (0, "")
    assert size_of(tmp_path) <= 6_000_000
