"""A Ray cluster of several nodes on this machine, which contacts nothing outside it.

The tests use it too. It changes this process's environment for as long as it runs.
"""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock


class _Discarding(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def add_node(cluster: Any, cpus: int, store_bytes: int = 300 << 20, **options: Any) -> Any:
    return cluster.add_node(
        num_cpus=cpus, object_store_memory=store_bytes, node_ip_address="127.0.0.1", **options
    )


@contextlib.contextmanager
def cluster(*cpus: int, store_bytes: int = 300 << 20) -> Iterator[Any]:
    """A node with each number of `cpus`. The first is the head, to which this process connects."""
    with contextlib.ExitStack() as stack:
        home = Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
            )
        )
        sink = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Discarding))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        # With this file, Ray asks no cloud's metadata service where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            # Ray sends one report even when it is told not to.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}",
            # It would otherwise find its own address by a route to a public one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # The nodes share a few cores, which idle workers would take long to start on.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # A dead node is missed sooner. One that is short of cores still has time to answer.
            "RAY_health_check_period_ms": "500",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        import ray
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER
        from ray.cluster_utils import Cluster

        if ENABLE_RAY_CLUSTER:
            raise RuntimeError("Ray reads its settings once; import it only inside this block")

        nodes = Cluster()
        stack.callback(nodes.shutdown)
        stack.callback(ray.shutdown)
        add_node(nodes, cpus[0], store_bytes, include_dashboard=False)
        for count in cpus[1:]:
            add_node(nodes, count, store_bytes)
        ray.init(nodes.address, logging_level="ERROR")
        yield nodes
