"""Remote stores: finding files, recovering from errors, credentials, and the index cache."""

import itertools
import json
import logging
import os
import random
import shutil
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
import servers
from servers import KEY, SECRET, Server
from shards import epoch_numbers, record, shard_bytes, write_shards
from support import frozen, keys, run, script, write_files


def padded(n):
    return {"n": n, "text": random.Random(n).randbytes(10_000).hex()}


@pytest.fixture
def proxy(s3):
    with Server(behind=s3.port) as server:
        yield server


@pytest.fixture(scope="module")
def large(s3, tmp_path_factory):
    """The URL of 400 records of 20 kB in each of three formats."""
    folder = tmp_path_factory.mktemp("large")
    for kind in ("tar", "parquet", "jsonl.zst"):
        write_shards(folder / kind, kind, [100] * 4, padded)
    return s3.upload(folder, "large")


def batches(data, **options):
    with fl.Loader(data, 20, prefetch_next_epoch=False, **{"shuffle": True} | options) as loader:
        return [frozen(batch) for batch in loader], loader.stats()["io"]


def test_folders_globs_braces_and_lists(tmp_path, s3):
    names = [
        "a/1.txt",
        "a/b/2.txt",
        "a/b/c/3 & é.txt",
        "a10.txt",
        "a9.txt",
        "a/.hidden.txt",
        "a/README.txt",
    ]
    write_files(tmp_path, dict.fromkeys(names, b"line"))
    for root, options in [
        (tmp_path, None),
        (f"file://{tmp_path}", None),
        (s3.upload(tmp_path, "find"), s3.options()),
    ]:
        for source, expected in [
            ("a", ["1.txt", "b/2.txt", "b/c/3 & é.txt"]),
            ("a?.txt", ["a9.txt"]),
            ("a/*/*.txt", ["b/2.txt"]),
            ("**/[23]*", ["a/b/2.txt", "a/b/c/3 & é.txt"]),
            ("a{9..10}.txt", ["a9.txt", "a10.txt"]),
            ("{a9,a/b/*}.txt", ["a9.txt", "a/b/2.txt"]),
            (["a/b/2.txt", "a9.txt"], ["a/b/2.txt", "a9.txt"]),
        ]:
            paths = [f"{root}/{path}" for path in ([source] if isinstance(source, str) else source)]
            assert keys(fl.open(paths, storage_options=options)) == [
                f"{name}:0" for name in expected
            ]
        for source, problem in [
            ("a{9..11}.txt", r"a11\.txt does not exist"),
            ("*.tar", "matches no file"),
        ]:
            with pytest.raises(FileNotFoundError, match=problem):
                fl.open(f"{root}/{source}", storage_options=options)


def test_a_remote_image_folder_is_the_local_one(photos, s3):
    here = fl.open(photos)
    there = fl.open(s3.upload(photos, "photos"), storage_options=s3.options())
    assert (keys(here), here.classes) == (keys(there), there.classes)
    assert keys(fl.open(f"{photos}/*/*.jpg")) == keys(here)
    recipe = fl.recipes.imagenet_train(32)
    assert batches(here.map(recipe))[0] == batches(there.map(recipe))[0]
    fl.Loader(there, 4).load_state_dict(fl.Loader(here, 4).state_dict())
    assert list(fl.open(photos, columns=["label"])[0]) == ["label"]


@pytest.mark.parametrize("kind", ["tar", "parquet", "jsonl.zst"])
def test_batches_are_unchanged_when_a_tenth_of_the_requests_fail_or_are_cut(s3, proxy, large, kind):
    expected, _ = batches(fl.open(f"{large}/{kind}", storage_options=s3.options()))
    faults = itertools.cycle(["cut", 503, "drop", 500, "cut", 429])
    count = itertools.count()
    proxy.mischief = lambda request: next(faults) if next(count) % 10 == 0 else None
    data = fl.open(f"{large}/{kind}", storage_options=s3.options(proxy.port))
    retries = 0
    for _ in range(4):
        found, io = batches(data)
        assert found == expected
        retries += io["retries"]
    assert retries > 0


def test_batches_are_unchanged_across_an_outage_of_five_seconds(s3, proxy, large):
    data = fl.open(f"{large}/tar", storage_options=s3.options(proxy.port))
    options = {"shuffle": "full", "memory": "2MB"}
    expected = batches(data, **options)[0]
    found = []
    loader = fl.Loader(data, 20, **options)
    for step, batch in enumerate(loader):
        found.append(frozen(batch))
        if step == 2:
            end = time.monotonic() + 5
            proxy.mischief = lambda request, end=end: "drop" if time.monotonic() < end else None
    assert found == expected
    assert time.monotonic() > end
    assert loader.stats()["io"]["retries"] > 5


def test_a_store_that_stays_down_raises_even_when_errors_are_replaced(tmp_path, web):
    write_shards(tmp_path, "tar", [9])
    data = fl.open(f"{web.url}/part-000.tar", storage_options={"retry_seconds": 0.1})
    web.mischief = lambda request: 503
    loader = fl.Loader(data, 4, on_error="replace")
    steps = iter(loader)
    with pytest.raises(
        fl.SampleError, match=r"part-000\.tar.*could not be reached.*503.*retry_seconds"
    ):
        next(steps)
    web.mischief = lambda request: None
    assert [n for batch in steps for n in batch["cls"].tolist()] == list(range(9))


@pytest.mark.parametrize("sends_etags", [True, False])
def test_a_cut_body_is_resumed_where_it_ended(tmp_path, sends_etags):
    write_shards(tmp_path, "txt", [40], padded)
    with Server(tmp_path, sends_etags=sends_etags) as server:
        data = fl.open(f"{server.url}/part-000.txt")
        count = itertools.count()
        server.sent.clear()
        server.mischief = lambda request: "cut" if next(count) < 5 else None
        loader = fl.Loader(data, 40, prefetch_next_epoch=False)
        assert next(iter(loader))["text"] == [padded(n)["text"] for n in range(40)]
        assert (len(server.sent), server.bytes_sent()) == (
            6,
            (tmp_path / "part-000.txt").stat().st_size,
        )


def test_requests_overlap_and_neighbours_are_merged(tmp_path, web):
    write_shards(tmp_path, "tar", [10] * 12)
    data = fl.open(f"{web.url}/part-{{000..011}}.tar")
    together = threading.Barrier(12)
    web.mischief = lambda request: str(together.wait(60))
    _, io = batches(data, workers=1)
    assert (io["requests"] - io["hedges"], io["retries"], io["unplanned_loads"]) == (12, 0, 0)


def test_a_limit_on_requests_holds_for_any_number_of_workers(tmp_path, web):
    write_shards(tmp_path, "tar", [2] * 24)
    data = fl.open(f"{web.url}/part-{{000..023}}.tar", storage_options={"requests": 2})
    inside = []
    crowds = []

    def linger(request):
        inside.append(request)
        crowds.append(len(inside))
        time.sleep(0.02)
        inside.remove(request)

    web.mischief = linger
    _, io = batches(data, workers=16)
    assert len(crowds) >= 24
    # The server goes on with a request that has lost a race.
    assert max(crowds) <= 2 + io["hedges"]


def test_a_request_that_hangs_is_hedged(tmp_path, web):
    write_shards(tmp_path, "tar", [2] * 30)
    data = fl.open(f"{web.url}/part-{{000..029}}.tar", storage_options={"timeout": 500})
    over = threading.Event()
    count = itertools.count()
    web.mischief = lambda request: over.wait(500) and None if next(count) == 20 else None
    _, io = batches(data)
    over.set()
    assert io["hedges"] >= 1
    assert io["retries"] == 0


def test_a_server_without_ranges_sends_each_file_once(tmp_path, caplog):
    write_shards(tmp_path, "parquet", [50, 50], padded)
    with Server(tmp_path, takes_ranges=False) as server:
        data = fl.open(f"{server.url}/part-{{000..001}}.parquet")
        assert sorted(epoch_numbers(data, shuffle=True)) == list(range(100))
        # One more request for each asked for its size.
        assert len(server.sent) == 4
    assert "takes no ranges" in caplog.text


def test_an_object_that_is_replaced_is_named_and_indexed_again(s3):
    s3.put("replaced/a.jsonl", shard_bytes("jsonl", [{"n": 1}, {"n": 2}]))
    data = fl.open("s3://data/replaced", storage_options=s3.options())
    s3.put("replaced/a.jsonl", b'{"n": 3}\n'.ljust(18))
    with pytest.raises(fl.SampleError, match=r"s3://data/replaced/a\.jsonl.*was replaced"):
        epoch_numbers(data, on_error="replace")
    assert epoch_numbers(fl.open("s3://data/replaced", storage_options=s3.options())) == [3]


@pytest.mark.parametrize("group", [50, 4000])
def test_four_ranks_each_fetch_little_more_than_their_share(s3, proxy, tmp_path, group):
    rng = random.Random(0)
    for shard in range(7):
        table = pa.table(
            {
                "n": range(shard * 4000, shard * 4000 + 4000),
                "x": [rng.randbytes(4200) for _ in range(4000)],
            }
        )
        pq.write_table(
            table,
            tmp_path / f"{shard}.parquet",
            row_group_size=group,
            write_statistics=["n"],
            use_dictionary=False,
        )
    url = s3.upload(tmp_path, f"shares{group}")
    seen = []
    share = sum(path.stat().st_size for path in tmp_path.iterdir()) / 4
    for rank in range(4):
        proxy.sent.clear()
        data = fl.open(url, storage_options=s3.options(proxy.port))
        seen += epoch_numbers(
            data, 100, shuffle=True, rank=rank, world_size=4, prefetch_next_epoch=False
        )
        print(f"rank {rank} fetched {proxy.bytes_sent() / share:.2f} of its share")
        assert proxy.bytes_sent() <= 1.3 * share
    assert sorted(seen) == list(range(28_000))


def test_ranks_that_keep_their_blocks_read_only_their_own_shards(tmp_path, web):
    write_shards(tmp_path, "tar", [10] * 8)
    data = fl.open(f"{web.url}/part-{{000..007}}.tar")
    for rank in range(4):
        web.sent.clear()
        shuffle = fl.BlockShuffle(keep_blocks=True)
        loader = fl.Loader(
            data, 5, shuffle=shuffle, rank=rank, world_size=4, prefetch_next_epoch=False
        )
        first, second = ([n for batch in loader for n in batch["cls"].tolist()] for _ in range(2))
        assert first != second
        assert sorted(first) == sorted(second) == list(range(20 * rank, 20 * rank + 20))
        assert {path for path, _ in web.sent} == {f"/part-{2 * rank + n:03}.tar" for n in range(2)}


def test_profiles_and_credentials_that_are_refreshed(s3, proxy, tmp_path, monkeypatch):
    s3.put("profiles/a.txt", b"one")
    printed = {
        "Version": 1,
        "AccessKeyId": KEY,
        "SecretAccessKey": SECRET,
        "Expiration": "2000-01-01T00:00:00Z",
    }
    endpoint = f"endpoint_url = {proxy.url}\n"
    config = f"[default]\n{endpoint}[profile made]\n{endpoint}"
    config += f"credential_process = echo >> {tmp_path}/calls; cat {tmp_path}/printed\n"

    def rotate(secret):
        text = f"# mine\r\n[default]\r\naws_access_key_id={KEY}\r\n"
        text += f"aws_secret_access_key = {secret}\r\n"
        write_files(tmp_path, {"credentials": text.encode()})

    write_files(tmp_path, {"config": config.encode(), "printed": json.dumps(printed).encode()})
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    # The first request is refused, and by the second a tool has written new keys.
    rotate("expired")
    proxy.mischief = lambda request: rotate(SECRET)
    assert fl.open("s3://data/profiles/a.txt")[0] == {"text": "one"}
    monkeypatch.setenv("AWS_PROFILE", "made")
    data = fl.open("s3://data/profiles/a.txt")
    calls = len((tmp_path / "calls").read_text())
    assert data[0] == {"text": "one"}
    assert len((tmp_path / "calls").read_text()) > calls
    with pytest.raises(fl.ArgumentError, match='no AWS profile "other"'):
        fl.open("s3://data/profiles/a.txt", storage_options={"profile": "other"})


def test_without_credentials_no_metadata_service_is_asked_if_that_is_disabled(web):
    options = {"endpoint_url": web.url, "metadata_endpoint": web.url}
    with pytest.raises(fl.ArgumentError, match=r"no AWS credentials were found.*anon"):
        fl.open("s3://data/a.txt", storage_options=options)
    assert web.sent == []


def test_refusals_name_the_object_and_nothing_shows_a_secret(s3, tmp_path, web, caplog):
    caplog.set_level(logging.DEBUG)
    write_shards(tmp_path / "data", "jsonl", [3])
    secret = "wrong-Secret-42"
    texts = []
    requests = []
    with pytest.raises(fl.SourceError, match=r"s3://data/ready: access was refused") as error:
        fl.open("s3://data/ready", "text", storage_options=s3.options(secret=secret))
    texts.append(str(error.value))
    host = web.url.removeprefix("http://")
    name = "data/part-000.jsonl"
    for url, options in [
        (f"http://me:{secret}@{host}/{name}?signature={secret}", None),
        (f"{web.url}/{name}", {"headers": {"Authorization": f"Bearer {secret}"}}),
        (f"gs://{name}", servers.google_options(web) | {"bearer_token": secret}),
        (f"az://{name}", {"account_name": "me", "endpoint": web.url, "sas_token": f"sig={secret}"}),
        (f"s3://{name}", {"endpoint_url": web.url, "key": KEY, "secret": SECRET, "token": secret}),
    ]:
        web.mischief = lambda request: requests.append(f"{request.path} {request.headers}")
        data = fl.open(url, storage_options=(options or {}) | {"retry_seconds": 0})
        loader = fl.Loader(data, 2, shuffle=True, prefetch_next_epoch=False)
        list(loader)
        assert secret in requests[-1]
        texts += [repr(data), repr(loader), loader.explain(), *keys(data)]
        texts += [json.dumps([loader.state_dict(), loader.stats()])]
        loader.close()
        # The loader's threads may still hold the first dataset's rows.
        data = fl.open(url, storage_options=(options or {}) | {"retry_seconds": 0})
        for fault in (403, 500, 400, "drop"):
            web.mischief = lambda request, fault=fault: fault
            with pytest.raises(fl.SampleError, match=r"data/part-000\.jsonl") as error:
                data[0]
            texts.append(str(error.value))
    for url, options in [
        (f"s3://me:{secret}@data/a", None),
        (f"s3://me:{secret}/more@data/a", None),
        ("az://data/a", {"account_name": "me", "account_key": f"!{secret}"}),
        ("s3://data/a", {"secrit": secret}),
        ("s3://data/a", {"secret": [secret]}),
    ]:
        with pytest.raises(fl.ArgumentError) as error:
            fl.open(url, storage_options=options)
        texts.append(str(error.value))
    kept = [
        path.read_bytes().decode("latin-1")
        for path in Path(os.environ["FEEDLINE_CACHE_DIR"]).rglob("*.index")
    ]
    assert [text for text in [*texts, caplog.text, *kept] if secret in text] == []


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("FEEDLINE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg/feedline/indexes"


def test_an_index_is_kept_and_built_again_when_it_or_its_file_changes(tmp_path, web, cache):
    folder = write_shards(tmp_path / "data", "tar", [30, 30])
    url = f"{web.url}/data/part-{{000..001}}.tar"

    def indexed():
        web.sent.clear()
        return len(fl.open(url)), {path[-7:-4] for path, length in web.sent if length > 1}

    assert (indexed(), indexed()) == ((60, {"000", "001"}), (60, set()))
    assert sorted(path.name for path in folder.iterdir()) == ["part-000.tar", "part-001.tar"]
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}
    (folder / "part-001.tar").write_bytes(shard_bytes("tar", [record(99)]))
    assert (indexed(), len(list(cache.iterdir()))) == ((31, {"001"}), 2)
    for damage in (
        lambda data: data[:-1],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ):
        for path in cache.iterdir():
            path.write_bytes(damage(path.read_bytes()))
        assert indexed() == (31, {"000", "001"})


def test_a_cache_that_cannot_be_written_is_told(tmp_path, cache, caplog):
    (tmp_path / "xdg").write_text("a file")
    assert len(fl.open(write_shards(tmp_path / "data", "csv", [3]))) == 3
    assert "its indexes cannot be kept" in caplog.text


def test_ranks_that_open_together_index_each_shard_once(tmp_path, web, cache):
    write_shards(tmp_path / "data", "tfrecord", [5] * 6)
    url = f"{web.url}/data/part-{{000..005}}.tfrecord"
    arrived = threading.Barrier(18)
    web.mischief = lambda request: (
        str(arrived.wait(60)) if request.headers["Range"] == "bytes=0-0" else None
    )
    ranks = [subprocess.Popen(script(f"assert len(fl.open({url!r})) == 30")) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0] * 3
    together = [sent for sent in web.sent if sent[1] > 1]
    web.mischief = lambda request: None
    web.sent.clear()
    shutil.rmtree(cache)
    fl.open(url)
    assert sorted(together) == sorted(sent for sent in web.sent if sent[1] > 1)


def test_a_forked_child_reads_with_connections_of_its_own(tmp_path, web):
    write_shards(tmp_path, "parquet", [50])
    source = f"""
        data = fl.open("{web.url}/part-000.parquet")
        assert data[0]["n"] == 0
        if (child := os.fork()) == 0:
            os._exit(sum(len(batch["n"]) for batch in fl.Loader(data, 8, shuffle=True)))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 50
        assert data[49]["n"] == 49
    """
    run(script(source))


def test_https_checks_the_certificate(tmp_path, monkeypatch):
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for name in ("own", "other"):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*make, *files], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "own.crt", tmp_path / "own.key")
    with Server(write_shards(tmp_path, "parquet", [9]), tls=tls) as server:
        url = f"https://127.0.0.1:{server.port}/part-000.parquet"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.crt"))
        with pytest.raises(fl.SourceError, match="invalid peer certificate"):
            fl.open(url, storage_options={"retry_seconds": 0})
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.crt"))
        assert epoch_numbers(fl.open(url)) == list(range(9))
