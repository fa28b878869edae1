"""The image recipe over HTTP, from a server that waits before each answer, and from the disk."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import feedline as fl
from harness import CORES, Column, Contender, Figures, Settings, Workload
from workloads import images, scans

DELAY = 0.030
SHARDS = 10
EPOCHS = 2


class Handler(BaseHTTPRequestHandler):
    """It shares the cores with the loader, so it lets the kernel send the bytes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(DELAY)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(Path(self.path).name, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            self.send_response_only(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.send_header("ETag", f'"{size}"')
            self.end_headers()
            self.connection.sendfile(file, first, last + 1 - first)


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    def serve() -> None:
        os.chdir(folder)
        server.serve_forever()

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
        process.start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        process.kill()


def make_data(settings: Settings) -> None:
    (folder := settings.scratch / "shards").mkdir()
    rows = [(n, Path(path).read_bytes()) for n, (path, _) in enumerate(images.files(settings))]
    for shard in range(SHARDS):
        scans.write_tar(folder / f"{shard:03}.tar", rows[shard::SHARDS], "jpg")
    os.sync()


def measure(contender: Contender, settings: Settings) -> Figures:
    """From the first request of the first epoch on. Opening is not timed."""
    os.environ["FEEDLINE_CACHE_DIR"] = str(settings.scratch / "cache")
    with serving(settings.scratch / "shards") as url:
        loader = contender.prepare(settings)(url)
        started = time.perf_counter()
        samples = sum(len(batch["cls"]) for _ in range(EPOCHS) for batch in loader)
        seconds = time.perf_counter() - started
        io = loader.stats()["io"]
        loader.close()
    return {"rate": samples / seconds, "requests": io["requests"], "mb": io["bytes"] / 1e6}


def feedline(settings: Settings, is_remote: bool, shuffle: Any = True) -> Callable[[str], Any]:
    def build(url: str) -> fl.Loader:
        root = url if is_remote else settings.scratch / "shards"
        data = fl.open(f"{root}/{{000..{SHARDS - 1:03}}}.tar")
        data = data.map(fl.recipes.imagenet_train(images.SIZE))
        return fl.Loader(data, images.BATCH, shuffle=shuffle, workers=CORES)

    return build


WORKLOAD = Workload(
    "remote-images",
    f"the image recipe on tar shards, with {DELAY * 1e3:.0f} ms added to each request",
    measure,
    [
        Column("samples/s", "rate", ",.0f"),
        Column("requests", "requests", ",.0f"),
        Column("MB fetched", "mb", ",.0f"),
    ],
    [
        Contender("Feedline", (), functools.partial(feedline, is_remote=True)),
        Contender("Feedline, local", (), functools.partial(feedline, is_remote=False)),
        Contender(
            "Feedline, a request a sample",
            (),
            functools.partial(feedline, is_remote=True, shuffle="full"),
        ),
    ],
    images.WORKLOAD.absence,
    make_data,
)
