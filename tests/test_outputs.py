"""The page, the trace, served metrics, the environment's switches, NVML, and `feedline report`."""

import base64
import contextlib
import html.parser
import http.client
import io
import json
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl
from feedline.torch import DataLoader
from servers import free_ports, program
from shards import tar_bytes
from support import (
    Items,
    encode,
    numbers,
    on_threads,
    photograph,
    run,
    script,
    wait_until,
    write_files,
)

FEEDLINE = Path(sys.executable).with_name("feedline")
NASTY = '<img src=x onerror="document.title=1">\'&amp;\\ \n<!--<script>.png'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]

    def pictures(self):
        files = (base64.b64decode(each["src"].partition(",")[2]) for each in self.all("img"))
        return [np.asarray(Image.open(io.BytesIO(file))) for file in files]


@pytest.fixture
def nasty(tmp_path):
    """A loader that has run, and whose slowest sample and transform have hostile names."""
    files = {f"a/{n}.png": encode(photograph(40, 50, n), "PNG") for n in range(7)}
    data = fl.open(write_files(tmp_path / "data", files | {f"b/{NASTY}": files["a/0.png"]}))

    def transform(sample):
        time.sleep(1.0 if sample["label"] else 0.002)
        return sample

    transform.__name__ = '</script><b>"step\\'
    data = data.map(fl.ops.DecodeImage(), transform, fl.ops.Normalize(mean=0.5, std=0.2))
    with fl.Loader(data, 8, metrics_port=0, prefetch_next_epoch=False) as loader:
        list(loader)
        yield loader


def get(port, path, method="GET", host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as link:
        link.request(method, path)
        answer = link.getresponse()
        return answer.status, answer.read().decode()


def metric(port, name):
    lines = re.findall(rf"^feedline_{name}{{(.*)}} (\S+)$", get(port, "/metrics")[1], re.MULTILINE)
    return {labels: float(value) for labels, value in lines}


def test_the_page_is_self_contained_escaped_and_shows_the_real_samples(nasty, tmp_path):
    path = nasty.report(tmp_path / "new/report.html")
    page = Page(path.read_text("utf-8"))
    assert [each["type"] for each in page.all("script")] == ["application/json"]
    links = [v for _, each in page.elements for k, v in each.items() if k in ("src", "href")]
    assert all(link.startswith("data:image/png") for link in links)
    assert f"b/{NASTY}" in page.texts
    assert '</script><b>"step\\' in page.texts
    assert len(pictures := page.pictures()) == 8
    assert np.abs(pictures[3] - np.asarray(photograph(40, 50, 3)).astype(int)).max() <= 1
    figures = json.loads(page.texts[-2])
    assert figures["stats"]["slowest_samples"][0]["key"] == f"b/{NASTY}"
    assert json.loads(nasty.report(tmp_path / "r.json").read_text()).keys() == figures.keys()


@pytest.mark.heavy
def test_the_page_in_chromium(nasty, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --enable-logging=stderr"
    flags += " --window-size=1200,1500" + " --no-sandbox" * (os.geteuid() == 0)
    command = [program("chromium"), *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path}/profile", f"--screenshot={tmp_path}/page.png"]
    done = run([*command, "--dump-dom", nasty.report(tmp_path / "report.html").as_uri()])
    assert "CONSOLE" not in done.stderr
    page = Page(done.stdout)
    assert "Feedline report" in page.texts
    assert {"diagnosis", "timeline", "stages", "latency", "samples"} <= {
        each.get("id") for _, each in page.elements
    }
    assert len(page.all("img")) == 8
    shot = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    for colour in [(0x35, 0x72, 0xE0), (0xEE, 0x8B, 0x3A)]:
        assert (shot == colour).all(2).sum() > 1000
    assert len(np.unique(shot.reshape(-1, 3), axis=0)) > 10_000


@pytest.mark.parametrize(
    ("array", "shown"),
    [
        (np.ones((20, 28, 28), "u1"), (28, 28)),
        (np.ones((20, 1, 9, 300, 200), "f2"), (100, 67)),
        (np.full((20, 3, 16, 16), np.nan), (16, 16, 3)),
        (np.ones((20, 300)), None),
        (np.ones((20, 0, 16, 16)), None),
    ],
)
def test_the_gallery_takes_what_looks_like_images(array, shown, tmp_path):
    loader = fl.Loader(fl.from_arrays({"x": array}), 20)
    assert "No batch has been yielded yet" in loader.report(tmp_path / "r.html").read_text("utf-8")
    list(loader)
    text = loader.report(tmp_path / "r.html").read_text("utf-8")
    assert [each.shape for each in Page(text).pictures()] == ([shown] * 16 if shown else [])
    assert not re.search(r"\b(NaN|inf)\b", re.sub(r'base64,[^"]*', "", text))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_drop_in_has_every_output(workers, tmp_path):
    data = [(torch.rand(3, 12, 12), n) for n in range(40)]
    [port] = free_ports(1)
    loader = DataLoader(data, 8, num_workers=workers, metrics_port=port)
    list(loader)
    assert len(Page(loader.report(tmp_path / "r.html").read_text("utf-8")).pictures()) == 8
    events = json.loads(loader.trace(tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "wait" for event in events) == 5
    assert list(metric(port, "samples_total").values()) == [40]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_the_trace_nests_stages_in_samples_on_each_workers_track(executor, tmp_path):
    def nap(sample):
        time.sleep(0.005)
        return sample

    options = {"workers": 3, "executor": executor, "prefetch_next_epoch": False}
    loader = fl.Loader(numbers(30).map(nap), 5, **options)
    list(loader)
    events = json.loads(loader.trace(tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    samples = [span for span in spans if span["name"] == "sample"]
    assert sorted(int(span["args"]["key"]) for span in samples) == list(range(30))
    assert all(tracks[span["tid"]].startswith("worker") for span in samples)
    assert [s["args"]["batch"] for s in spans if s["name"] == "wait"] == list(range(6))
    assert sum(span["dur"] >= 5000 for span in spans if span["name"] == "nap") == 30
    # Perfetto drops a span that overlaps another of its track only in part.
    for track in tracks:
        ends = []
        own = [(s["ts"], s["ts"] + s["dur"]) for s in spans if s["tid"] == track]
        for start, end in sorted(own, key=lambda span: (span[0], -span[1])):
            ends = [outer for outer in ends if outer > start + 1e-4]
            assert all(end <= outer + 1e-4 for outer in ends)
            ends.append(end)


def test_a_trace_keeps_only_the_latest_spans(tmp_path):
    loader = fl.Loader(numbers(60_000), 1, workers=0)
    list(loader)
    events = json.loads(loader.trace(tmp_path / "trace.json").read_text())["traceEvents"]
    batches = [event["args"]["batch"] for event in events if event["name"] == "wait"]
    assert 4096 < batches[0] < 59_900 < batches[-1]
    assert batches == sorted(batches)
    assert sum(event["ph"] == "X" for event in events) == 65_536


def test_promtool_passes_the_metrics_and_their_labels_are_escaped(nasty):
    data = numbers(9).map(fl.ops.Cast("float32")).cache()
    cached = fl.Loader(data, 3, metrics_port=0, prefetch_next_epoch=False)
    list(cached)
    status, text = get(nasty.metrics_port, "/metrics")
    assert (status, cached.metrics_port) == (200, nasty.metrics_port)
    assert run([program("promtool"), "check", "metrics"], input=text).stderr == ""
    assert sorted(metric(nasty.metrics_port, "samples_total").values()) == [8, 9]
    assert f"key={json.dumps(f'b/{NASTY}')}" in text
    buckets = metric(nasty.metrics_port, "sample_seconds_bucket")
    assert sorted(count for labels, count in buckets.items() if "+Inf" in labels) == [8, 9]


def test_metrics_are_served_on_loopback_until_the_loader_closes(monkeypatch):
    def listening(port):
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        return [row[1][:8] for row in rows if row[3] == "0A" and int(row[1][9:], 16) == port]

    [port] = free_ports(1)
    monkeypatch.setenv("LOCAL_RANK", "3")
    loader = fl.Loader(numbers(8).map(dict), 4, metrics_port=port - 3, executor="process")
    list(loader)
    assert (loader.metrics_port, listening(port)) == (port, ["0100007F"])
    assert [get(port, "/")[0], get(port, "/metrics", "POST")[0]] == [404, 405]
    with socket.create_connection(("127.0.0.1", port)) as silent:
        assert get(port, "/healthz", "HEAD") == (200, "")
        silent.sendall(b"\xff\x00\r\n\r\n")
        assert silent.recv(12) == b"HTTP/1.1 405"
    loader.close()
    assert (loader.metrics_port, listening(port)) == (None, [])
    other = fl.Loader(numbers(8), 4, metrics_port=port - 3, metrics_host="127.0.0.2")
    assert (other.metrics_port, listening(port)) == (port, ["0200007F"])


def test_the_health_check_sees_a_long_wait_and_a_failure():
    gate = threading.Event()
    bad = {5}

    def visit(n):
        gate.wait()
        if n in bad:
            raise OSError("no such luck")

    with on_threads(fl.from_python(Items(8, visit)), 4, metrics_port=0) as loader:
        port = loader.metrics_port
        batches = iter(loader)
        assert get(port, "/healthz?max_wait=1ms") == (200, "ok\n")
        (asking := threading.Thread(target=next, args=[batches])).start()
        wait_until(lambda: "has waited" in get(port, "/healthz?max_wait=50ms")[1])
        assert [get(port, f"/healthz{query}")[0] for query in ("", "?max_wait=x")] == [200, 400]
        gate.set()
        asking.join()
        with pytest.raises(fl.SampleError):
            next(batches)
        status, text = get(port, "/healthz")
        assert (status, "no such luck" in text) == (503, True)
        bad.clear()
        next(batches)
        assert get(port, "/healthz?max_wait=1ms")[0] == 200


def test_a_port_in_use_is_a_warning(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        loader = fl.Loader(numbers(8), 4, metrics_port=port)
        assert (len(list(loader)), loader.metrics_port) == (2, None)
        assert len(list(DataLoader(range(8), 4, metrics_port=port))) == 2
    message = f"cannot serve metrics on 127.0.0.1:{port}: Address already in use"
    assert caplog.text.count(message) == 2
    with pytest.raises(fl.ArgumentError, match="metrics_port"):
        fl.Loader(numbers(8), 4, metrics_port=70_000)


@pytest.mark.parametrize("what", ["report", "trace"])
def test_an_unwritable_path_is_a_warning(what, tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    loader = fl.Loader(numbers(8), 4)
    os.mkfifo(tmp_path / "pipe")
    for path in (
        tmp_path / "file/x.html",
        tmp_path,
        f"{tmp_path}/new/",
        "/dev/full",
        tmp_path / "pipe",
    ):
        assert getattr(loader, what)(path) is None
        assert f"cannot write the {what} to {path}: " in caplog.text
    assert len(list(loader)) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "pipe"]


UNMODIFIED = """
    import urllib.request
    from feedline.torch import DataLoader
    data = fl.from_arrays({"n": np.arange(40)})
    train, test, unused = fl.Loader(data, 4), DataLoader(range(9), 3), fl.Loader(data, 4)
    list(train), list(test), list(fl.Loader(data, 4, world_size=1))
    os.chdir("..")
    if os.fork() == 0:
        list(train)
        sys.exit()
    os.wait()
"""


@pytest.mark.heavy
def test_the_environment_switches_each_output_on(tmp_path):
    [port] = free_ports(1)
    switches = {"FEEDLINE_REPORT": "out/r.html", "FEEDLINE_TRACE": "out/t{rank}.json"}
    switches |= {"FEEDLINE_METRICS_PORT": str(port), "FEEDLINE_EXPLAIN": "1"}
    source = (
        UNMODIFIED + "    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))\n"
    )
    source += f"    print(opener.open('http://127.0.0.1:{port}/metrics').read().decode())"
    env = os.environ | switches | {"RANK": "1", "WORLD_SIZE": "2"}
    done = run(script(source), env=env, cwd=tmp_path)
    suffixes = ("", ".loader2", ".loader3")
    names = [f"r.rank1{suffix}.html" for suffix in suffixes] + [
        f"t1{suffix}.json" for suffix in suffixes
    ]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == names
    assert "20 samples in 5 batches" in (tmp_path / "out/r.rank1.html").read_text("utf-8")
    assert 'feedline_samples_total{rank="1",loader="2"} 9' in done.stdout
    assert done.stderr.count("\nBottleneck: ") == 3


def test_bad_switches_are_warnings(tmp_path):
    switches = {"FEEDLINE_REPORT": "/dev/null/r.html", "FEEDLINE_METRICS_PORT": "http"}
    source = "print(len(list(fl.Loader(fl.from_arrays({'n': np.arange(8)}), 4))))"
    done = run(script(source), env=os.environ | switches)
    assert done.stdout == "2\n"
    assert done.stderr.count("cannot write the report to /dev/null/r.html") == 1
    assert done.stderr.count('FEEDLINE_METRICS_PORT must be a port, but is "http"') == 1


NVML = r"""
#include <stdio.h>
int nvmlInit_v2(void) { return FAILURE; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned n) { snprintf(text, n, "570.1"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned n) { return !sprintf(text, "GPU-%ld", gpu); }
int nvmlDeviceGetName(long gpu, char *text, unsigned n) { snprintf(text, n, "Mock"); return 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *use) { use[0] = use[1] = 25 * gpu; return 0; }
int nvmlDeviceGetMemoryInfo(long gpu, long *m) { m[0] = 800; m[1] = 500; m[2] = 300; return 0; }
int nvmlDeviceGetMemoryInfo_v2(long gpu, long *m) { m[1] = 800; m[3] = 500; m[4] = 300; return 0; }
"""
WITH_GPUS = """
    import json
    loader = fl.Loader(fl.from_arrays({"n": np.arange(10_000)}), 1)
    for step, _ in enumerate(loader):
        time.sleep(0.02)
        machine, page = loader.stats()["machine"], loader.report("r.html").read_text()
        if machine["gpu_note"] or '<i class="gpu">' in page:
            break
    print(json.dumps(machine), loader.explain(), sep="\\n")
"""


@pytest.mark.parametrize("failure", [0, 9])
def test_gpus_are_read_through_a_mock_of_nvml(failure, tmp_path):
    build = [program("cc"), "-shared", "-fPIC", f"-DFAILURE={failure}", "-xc", "-"]
    run([*build, "-o", tmp_path / "libnvidia-ml.so.1"], input=NVML)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2,GPU-1"}
    machine, text = run(script(WITH_GPUS), env=env, cwd=tmp_path).stdout.split("\n", 1)
    gpus = [(g["index"], g["utilisation"], g["memory_used"]) for g in json.loads(machine)["gpus"]]
    assert gpus == ([] if failure else [(2, 0.75, 300), (0, 0.25, 300)])
    assert ("GPU use is not measured: NVML could not start" if failure else "75% busy") in text


def test_a_missing_nvml_is_said():
    loader = fl.Loader(numbers(8), 4)
    if loader.stats()["machine"]["gpus"]:
        pytest.skip("there is a GPU")
    assert re.search(r"GPU use is not measured: .*NVML", loader.explain())


@pytest.fixture
def reports(tmp_path):
    """Three of four ranks' reports. Rank 2 is slow, and so is one shard on every rank."""
    shards = {
        f"{name}.tar": tar_bytes([(f"{name}{n}.txt", name.encode()) for n in range(16)])
        for name in ("a", "<b>", "c")
    }
    data = fl.open(write_files(tmp_path / "data", shards))
    for rank, ending in enumerate(["html", "json", "html"]):

        def nap(sample, rank=rank):
            time.sleep((0.1 if sample["txt"] == "<b>" else 0.002) * (3 if rank == 2 else 1))
            return sample

        options = {"rank": rank, "world_size": 4, "workers": 1, "prefetch_next_epoch": False}
        loader = fl.Loader(data.map(nap), 2, **options)
        list(loader)
        path = loader.report(tmp_path / f"reports/{rank}.{ending}")
        # Each rank is a process of its own, and numbers its loaders from 0.
        text = re.sub(r'"loader": ?\d+', '"loader":0', path.read_text("utf-8"))
        path.write_text(text, "utf-8")
        loader.trace(tmp_path / f"reports/trace{rank}.json")
    return tmp_path / "reports"


def test_report_names_the_slowest_rank_and_shard(reports, tmp_path):
    [merged] = json.loads(run([FEEDLINE, "report", reports, "--json"]).stdout)["loaders"]
    assert (merged["slowest_rank"], merged["missing_ranks"]) == (2, [3])
    shard = merged["slowest_shards"][0]
    assert (shard["name"], shard["samples"], shard["ranks"]) == ("<b>.tar", 12, [0, 1, 2])
    text = run([FEEDLINE, "report", reports, "--html", tmp_path / "all.html"]).stdout
    assert "the slowest rank is 2 on " in text
    assert 'the slowest shard is "<b>.tar"' in text
    assert "<b>.tar" in Page((tmp_path / "all.html").read_text("utf-8")).texts


def test_report_refuses_what_it_cannot_merge(reports, tmp_path):
    text = (reports / "1.json").read_text()
    newer = text.replace('"feedline_report": 1', '"feedline_report": 2')
    for contents, message in {
        text[:500]: "the report is damaged",
        newer: "from a newer Feedline",
        "[]": "has no report",
        text: "are not of different ranks of one run",
    }.items():
        (tmp_path / "other.json").write_text(contents)
        assert message in run([FEEDLINE, "report", reports, tmp_path / "other.json"], 2).stderr
    assert "No such file" in run([FEEDLINE, "report", tmp_path / "none"], 2).stderr


def test_no_output_asks_a_server_for_anything(tmp_path, web):
    fl.pack(fl.from_arrays({"blob": [bytes(9000)] * 20}), tmp_path / "packed", shards=2)
    loader = fl.Loader(fl.open(f"{web.url}/packed").map(dict), 5, prefetch_next_epoch=False)
    list(loader)
    asked = len(web.sent)
    assert loader.stats()["slowest_samples"]
    assert loader.report(tmp_path / "r.html")
    assert loader.trace(tmp_path / "t.json")
    assert len(web.sent) == asked
