"""Servers on loopback: real SeaweedFS and PostgreSQL, and a mock of the web, GCS and Azure."""

import contextlib
import email.utils
import hashlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pyarrow.fs
import pytest

from support import ROOT, wait_until

KEY = "test-key-id"
SECRET = "test-secret-7f3a"
PASSWORD = "pass-w0rd-9c1e"


def program(name, *folders):
    """Skips the test if it is missing, unless CI has promised it."""
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    if found is None:
        problem = f"{name} is not installed; .ci/run shows how to get it"
        (pytest.fail if os.environ.get("FEEDLINE_REQUIRE_SERVERS") else pytest.skip)(problem)
    return found


def _unclaimed_ports():
    """Below those that the system gives to any connection, and apart from other workers'."""
    first = 20_000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 24)
    for port in range(first, first + 500):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


_PORTS = _unclaimed_ports()


def free_ports(count):
    return [next(_PORTS) for _ in range(count)]


class Bucket:
    def __init__(self, port):
        self.port = port
        self.files = pyarrow.fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{port}",
            allow_bucket_creation=True,
        )

    def options(self, port=None, **more):
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint} | more

    def put(self, path, contents):
        with self.files.open_output_stream(f"data/{path}", compression=None) as file:
            file.write(contents)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://data/{prefix}"


@contextlib.contextmanager
def seaweedfs(folder):
    weed = program("weed", ROOT / ".venv/seaweedfs/bin")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {
        "name": "t",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"]
    command += [
        "-volume.max=50",
        "-volume.minFreeSpace=0",
        "-s3",
        "-s3.port.iceberg=0",
        "-s3.config=s3.json",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:

        def is_up():
            assert server.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                bucket.files.create_dir("data")
                bucket.put("ready", b"yes")
                return True

        bucket = Bucket(ports["s3.port"])
        wait_until(is_up)
        yield bucket
    finally:
        server.kill()
        server.wait()


class Postgres:
    def __init__(self, folder, port, psql):
        self.port = port
        self._psql = psql
        self.certificate = folder / "server.crt"
        self.url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}/postgres"

    def run(self, sql):
        command = [self._psql, self.url, "-qAt", "-v", "ON_ERROR_STOP=1", "-c", sql]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def postgres():
    """It takes only connections with TLS and a password."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb, server, psql = (program(name, *versions) for name in ("initdb", "postgres", "psql"))
    user = {"user": "postgres"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        [port] = free_ports(1)
        (folder / "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, **user)
        quietly = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | user
        certify = [
            program("openssl"),
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "2",
        ]
        certify += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(
            [*certify, "-keyout", "server.key", "-out", "server.crt"], check=True, **quietly
        )
        create = [initdb, "-D", "data", "-N", "-U", "postgres", "-E", "UTF8", "--pwfile=password"]
        subprocess.run([*create, "-A", "scram-sha-256"], check=True, **quietly)
        (folder / "data/pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
        settings = [
            "ssl=on",
            f"ssl_cert_file={folder}/server.crt",
            f"ssl_key_file={folder}/server.key",
        ]
        start = [server, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", name, "-F"]
        process = subprocess.Popen([*start, *(f"--{setting}" for setting in settings)], **quietly)
        try:
            database = Postgres(folder, port, psql)

            def is_up():
                assert process.poll() is None
                with contextlib.suppress(subprocess.CalledProcessError):
                    return database.run("SELECT 1")

            wait_until(is_up)
            yield database
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


class Server(ThreadingHTTPServer):
    """Serves a folder, or passes requests on to the port `behind`.

    `mischief` is called with each request. It may sleep, and may give a status to answer with,
    "drop" to hang up, or "cut" to hang up in the middle of the body.
    """

    request_queue_size = 256

    def __init__(self, folder=None, behind=None, takes_ranges=True, sends_etags=True, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder = folder
        self.behind = behind
        self.takes_ranges = takes_ranges
        self.sends_etags = sends_etags
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.mischief = lambda request: None
        # The path and the length of each body that was sent.
        self.sent = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Clients hang up on hedged requests.

    def __exit__(self, *exception):
        self.shutdown()
        self.socket.close()

    def bytes_sent(self):
        return sum(length for _, length in self.sent)


def _describe(path):
    stat = path.stat()
    tag = hashlib.md5(f"{stat.st_mtime_ns} {stat.st_size} {stat.st_ino}".encode()).hexdigest()
    return stat.st_size, tag, email.utils.formatdate(stat.st_mtime, usegmt=True)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    page = 3

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.server.mischief(self)
        if isinstance(action, int):
            status = action
            headers = {}
            body = f"<Error><Code>No</Code>{self.headers}</Error>".encode()
        else:
            status, headers, body = (
                self.forwarded(body) if self.server.behind else self.served(body)
            )
        self.close_connection = action in ("drop", "cut")
        if action != "drop":
            self.send_response_only(status)
            for name, value in ({"content-length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            body = (
                b""
                if self.command == "HEAD"
                else body[: len(body) // 2]
                if action == "cut"
                else body
            )
            self.server.sent.append((self.path, len(body)))
            self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def forwarded(self, body):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.behind)
        ) as link:
            link.request(self.command, self.path, body or None, dict(self.headers))
            answer = link.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            headers.pop("transfer-encoding", None)
            return answer.status, headers, answer.read()

    def served(self, body):
        url = urlsplit(self.path)
        path = self.server.folder / unquote(url.path).lstrip("/")
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if "list-type" in query or query.get("comp") == "list":
            return 200, {}, self.listing(path, query).encode()
        if not path.is_file():
            return 404, {}, b""
        size, tag, modified = _describe(path)
        headers = {"last-modified": modified, "etag": f'"{tag}"'} if self.server.sends_etags else {}
        wanted = self.headers.get("Range") or self.headers.get("x-ms-range")
        if not (wanted and self.server.takes_ranges):
            return 200, headers, path.read_bytes()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        if first >= size:
            return 416, {}, b""
        with path.open("rb") as file:
            body = os.pread(file.fileno(), last + 1 - first, first)
        return (
            206,
            headers | {"content-range": f"bytes {first}-{first + len(body) - 1}/{size}"},
            body,
        )

    def listing(self, bucket, query):
        """A page of Azure's List Blobs, or of the XML API that GCS and S3 share."""
        after = (
            query.get("marker") or query.get("continuation-token") or query.get("start-after", "")
        )
        names = sorted(
            str(path.relative_to(bucket)) for path in bucket.rglob("*") if path.is_file()
        )
        names = [
            name for name in names if name.startswith(query.get("prefix", "")) and name > after
        ]
        token = escape(names[self.page - 1]) if len(names) > self.page else ""
        rows = [(escape(name), *_describe(bucket / name)) for name in names[: self.page]]
        if "comp" in query:
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{modified}</Last-Modified>"
                f"<Etag>{tag}</Etag><Content-Length>{size}</Content-Length>"
                "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
                for name, size, tag, modified in rows
            )
            marker = f"<NextMarker>{token}</NextMarker>"
            return f"<EnumerationResults><Blobs>{blobs}</Blobs>{marker}</EnumerationResults>"
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        objects = "".join(
            f'<Contents><Key>{name}</Key><Size>{size}</Size><ETag>"{tag}"</ETag>'
            f"<LastModified>{now}</LastModified></Contents>"
            for name, size, tag, _ in rows
        )
        more = f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
        return f"<ListBucketResult>{objects}{more}</ListBucketResult>"


def google_options(server):
    return {"base_url": server.url, "bearer_token": SECRET}


def azure_options(server):
    return {"account_name": "tester", "account_key": "c2VjcmV0LWtleQ==", "endpoint": server.url}
