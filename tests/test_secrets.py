"""Passwords, tokens and headers reach only the server that they are for."""

import json
import logging
import pickle
import sys
from pathlib import Path

import pytest

import feedline as fl
from cache_support import counts
from feedline import ops
from servers import KEY, Server, _Handler, azure_options, google_options
from support import run, write_files

SECRET = "hunter2-5e1f"
FEEDLINE = [sys.executable, "-m", "feedline"]


def texts_in(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path.read_bytes().decode("latin-1") for path in files]


def assert_hidden(texts):
    assert [text[:500] for text in texts if SECRET in text] == []


@pytest.mark.parametrize("form", ["http://me:{secret}@{host}/set", "http://{host}/set?t={secret}"])
def test_a_root_s_secret_is_sent_and_never_shown(tmp_path, web, caplog, monkeypatch, form):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(kept := tmp_path / "kept"))
    write_files(tmp_path, {"set/a.bin": b"a", "a.csv": b"path\na.bin\ngone.bin\n../a.csv\n"})
    root = form.format(secret=SECRET, host=web.url.removeprefix("http://"))
    requests = []
    web.mischief = lambda request: requests.append((request.path, request.headers))
    op = ops.ReadFile(root=root)
    assert_hidden([repr(op)])
    read = fl.open(tmp_path / "a.csv").map(op)
    texts = [repr(ops.ReadFile(allow=[root])), repr(read)]
    for index in (1, 2):
        with pytest.raises(fl.SampleError) as error:
            read[index]
        texts.append(str(error.value))

    data = read.select([0]).cache()
    assert pickle.loads(pickle.dumps(data))[0] == {"path": b"a"}
    path, headers = requests[-1]
    assert path == f"/set/a.bin?t={SECRET}" or headers["Authorization"].startswith("Basic ")
    assert [counts(read.select([0]).cache(dir=kept))[0] for _ in range(2)] == [0, 1]
    with fl.Loader(data, 1) as loader:
        list(loader)
        loader.report(kept / "report.html")
        loader.trace(kept / "trace.json")
        texts += [repr(loader), loader.explain(), json.dumps([loader.stats(), loader.state_dict()])]
    fl.pack(data, kept / "packed", format="parquet")
    texts.append(run([*FEEDLINE, "cache", "ls", "--json"]).stdout)
    assert "ReadFile" in texts[-1]
    assert_hidden([*texts, caplog.text, *texts_in(kept)])


def test_the_command_line_does_not_repeat_a_root_s_secret(tmp_path, web):
    write_files(tmp_path, {"a.bin": b"a", "a.csv": b"path\n" + b"a.bin\n" * 4})
    root = web.url.replace("//", f"//me:{SECRET}@")
    doctor = [*FEEDLINE, "doctor", tmp_path / "a.csv", "--json", "--duration=0.2s", "--op"]
    done = run(
        [*doctor, f"ReadFile:{json.dumps({'root': root})}", "--batch-size=2", "--step-time=1ms"]
    )
    wrong = run([*doctor, f"ReadFile:{json.dumps({'rot': root})}"], 2)
    assert "unknown field" in wrong.stderr
    assert_hidden([done.stdout, done.stderr, wrong.stderr])


def test_a_signed_url_in_a_row_stays_out_of_the_cache(tmp_path, web):
    def cached(**options):
        data = fl.open(tmp_path / "a.csv").map(ops.ReadFile(root=web.url))
        return data.cache(dir=tmp_path / "cache", **options)

    rows = f"path\n{web.url}/a.bin?t={SECRET}\n{web.url}/a.bin?u={SECRET}\n"
    write_files(tmp_path, {"a.bin": b"a", "a.csv": rows.encode()})
    assert list(cached()) == [{"path": b"a"}] * 2
    assert [counts(cached(version=1))[0] for _ in range(2)] == [0, 2]
    assert_hidden(texts_in(tmp_path / "cache"))


def test_roots_that_differ_in_their_query_share_no_cache_entry(tmp_path, web):
    write_files(tmp_path, {"a.bin": b"a", "a.csv": b"path\na.bin\n"})
    table = fl.open(tmp_path / "a.csv")
    each = [table.map(ops.ReadFile(root=f"{web.url}?v={number}")) for number in (1, 1, 2)]
    assert [counts(data.cache(dir=tmp_path, version=1))[0] for data in each] == [0, 1, 0]


def test_a_signed_url_with_a_bucket_s_scheme_is_not_repeated(tmp_path, web):
    (tmp_path / "data").mkdir()
    with pytest.raises(fl.SourceError) as error:
        fl.open(f"az://data/a.csv?sv=1&sig={SECRET}", storage_options=azure_options(web))
    with pytest.raises(fl.ArgumentError, match="must be a path") as mistyped:
        fl.open({f"{web.url}/a.csv?t={SECRET}"})
    assert_hidden([str(error.value), str(mistyped.value)])


class Redirecting(_Handler):
    """Sends a request for /moved/PATH to /data/PATH here, and that to `server.target`."""

    def served(self, body):
        self.server.seen.append(f"{self.path} {self.headers}")
        if self.path.startswith("/moved/"):
            return 302, {"location": self.path.replace("/moved/", "/data/")}, b""
        return 307, {"location": self.server.target + self.path.split("?")[0]}, b""


@pytest.mark.parametrize("store", ["web", "gs", "s3"])
def test_headers_follow_a_redirect_only_within_their_origin(tmp_path, web, store):
    write_files(tmp_path, {"data/a.txt": b"one\ntwo\n"})
    seen = []
    web.mischief = lambda request: seen.append(f"{request.path} {request.headers}")
    with Server() as first:
        first.RequestHandlerClass = Redirecting
        first.target = web.url
        first.seen = []
        amazon = {"endpoint_url": first.url, "key": KEY, "secret": "other", "token": SECRET}
        url, options = {
            "web": (f"{first.url}/moved/a.txt?signature={SECRET}", {}),
            "gs": ("gs://moved/a.txt", google_options(first)),
            "s3": ("s3://moved/a.txt", amazon),
        }[store]
        data = fl.open(url, storage_options=options | {"headers": {"X-Api-Key": SECRET}})
        assert [sample["text"] for sample in data] == ["one", "two"]
    assert any(request.startswith("/data/") for request in first.seen)
    assert all(f"x-api-key: {SECRET}" in request for request in first.seen)
    assert any("range: bytes=" in request for request in seen)
    assert_hidden(seen)


def test_endless_redirects_are_an_error():
    with Server() as server:
        server.RequestHandlerClass = Redirecting
        server.target = server.url
        server.seen = []
        with pytest.raises(fl.SourceError, match="307"):
            fl.open(f"{server.url}/data/a.txt")


URL = f"http://me:{SECRET}@127.0.0.1:9/set"


@pytest.mark.parametrize(
    "url", [Path(URL), Path(URL).absolute(), f" {URL}", f" {URL}".replace("http", "htp")]
)
def test_a_mistyped_url_is_refused_without_its_password(url, tmp_path):
    write_files(tmp_path, {"a.csv": b"path\na.bin\n"})
    calls = [
        lambda: fl.open(url),
        lambda: fl.open(tmp_path / "a.csv").map(ops.ReadFile(root=url)),
        lambda: fl.open(tmp_path / "a.csv", mirrors=[url]),
        lambda: fl.verify(url),
    ]
    for call in calls:
        with pytest.raises(fl.ArgumentError, match="URL") as error:
            call()
        assert_hidden([str(error.value)])


@pytest.mark.parametrize(
    "arguments",
    [["verify", "a", URL], ["verify", "a", f"--revision={URL}"], ["inspect", str(Path(URL))]],
)
def test_a_mistaken_command_does_not_echo_a_password(arguments):
    message = run([*FEEDLINE, *arguments], code=2).stderr
    assert "127.0.0.1" in message
    assert_hidden([message])


@pytest.mark.parametrize("password", ["a*b", "a{b,c}"])
def test_a_password_is_no_pattern(tmp_path, web, password):
    write_files(tmp_path, {"a.txt": b"one\n", "b.txt": b"two\n"})
    root = web.url.replace("://", f"://me:{password}@")
    assert len(fl.open(f"{root}/a.txt")) == 1
    assert len(fl.open(f"{root}/{{a,b}}.txt")) == 2


def test_a_local_folder_may_be_named_like_a_scheme(tmp_path):
    write_files(tmp_path, {"http:/host/a.txt": b"one\n"})
    assert len(fl.open(tmp_path / "http:/host/*.txt")) == 1
