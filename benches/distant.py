"""A web server on loopback that stands for a distant store. One thread serves all connections."""

import asyncio
import contextlib
import mmap
import multiprocessing
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path


async def serve(listener: socket.socket, folder: Path, delay: float, bandwidth: float) -> None:
    files = {}
    for path in folder.iterdir():
        with path.open("rb") as file:
            files[path.name] = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    link_free_at = 0.0

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal link_free_at
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while request := (await reader.readuntil(b"\r\n\r\n")).decode():
                whole = files[request.split()[1].lstrip("/")]
                first, last = map(int, re.findall(r"bytes=(\d+)-(\d+)", request)[0])
                body = whole[first : last + 1]
                now = time.monotonic()
                link_free_at = max(link_free_at, now) + len(body) / bandwidth
                await asyncio.sleep(link_free_at - now + delay)
                head = f'HTTP/1.1 206 OK\r\nETag: "1"\r\nContent-Length: {len(body)}\r\n'
                head += f"Content-Range: bytes {first}-{first + len(body) - 1}/{len(whole)}\r\n\r\n"
                writer.write(head.encode() + body)
                await writer.drain()

    await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()


def run(*arguments: object) -> None:
    asyncio.run(serve(*arguments))


@contextlib.contextmanager
def store(folder: Path, delay: float = 0.0, bandwidth: float = float("inf")) -> Iterator[str]:
    """Gives its URL. All answers share `bandwidth`, in bytes a second."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        arguments = (listener, folder, delay, bandwidth)
        process = multiprocessing.get_context("spawn").Process(target=run, args=arguments)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
