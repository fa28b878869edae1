"""Connects to a Ray cluster, and checks up front that its nodes can do the work."""

import contextlib
import hashlib
import logging
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from feedline import _introspection, _lifetime, _native, _pickling
from feedline._errors import ArgumentError, Error, SourceError, log
from feedline.ray._workers import Workers

NODE_LABEL = "ray.io/node-id"
_CONNECT_SECONDS = 5
_PROBE_SECONDS = 120
# In a larger cluster, the other nodes are checked only when they get work.
_MAX_PROBED_NODES = 64
# Larger arrays are stored once per node, in Ray's object store, and are read-only there.
_MIN_OUT_OF_BAND_BYTES = 1 << 20

_connecting = threading.Lock()

Payload = tuple[bytes, list[Any]]

# The process that was connected to Ray when it, or a child of it, last forked.
_connected_parent: int | None = None


def _record_fork() -> None:
    global _connected_parent
    if _connected_parent in (None, os.getpid()):
        is_connected = getattr(sys.modules.get("ray"), "is_initialized", bool)()
        _connected_parent = os.getpid() if is_connected else None


os.register_at_fork(before=_record_fork)


def node_name(address: str, node: str) -> str:
    return f"node {address} ({node[:8]})"


class NodeProblem(NamedTuple):
    """Why a node cannot do the work: a `path` is missing, data fails to `open`, or `other`."""

    kind: Literal["path", "open", "other"]
    message: str

    @classmethod
    def on(cls, node: str, found: tuple[Any, str]) -> "NodeProblem":
        """Nodes send plain tuples, since Feedline may be missing there."""
        return cls(found[0], f"{node} {found[1]}")

    def as_error(self) -> Error:
        if self.kind == "path":
            return SourceError(
                f"{self.message}; keep the data where all nodes can read it, or choose the nodes "
                "with fl.ray.Workers(options=)"
            )
        return (SourceError if self.kind == "open" else Error)(self.message)


def node_check() -> Callable[[Sequence[str]], tuple[str, str] | None]:
    """Returns a function that checks its node, and returns the fields of a `NodeProblem` or None.

    It is pickled by value, so it also runs where Feedline is missing or has another version.
    """
    version = _native.VERSION

    def find_problem(paths: Sequence[str]) -> tuple[str, str] | None:
        import os

        try:
            import feedline
        except Exception as error:
            return "other", f"cannot import Feedline ({error}); install {version} there"
        if (found := getattr(feedline, "__version__", "?")) != version:
            return (
                "other",
                f"has Feedline {found}, but this machine has {version}; install the same",
            )
        for path in paths:
            if not os.path.exists(path):
                return "path", f"cannot see {path}"
        return None

    return find_problem


def reason(error: BaseException) -> str:
    """Summarizes one of Ray's long messages by its first and last lines, for display."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(dict.fromkeys(lines[:1] + lines[-1:])).rstrip(".") or type(error).__name__


class Cluster:
    def __init__(self, workers: Workers, *, is_quiet: bool = False) -> None:
        import ray

        self.ray: Any = ray
        self.workers = workers
        if _connected_parent not in (None, os.getpid()):
            raise Error("Ray hangs in a fork of a connected process; use the start method 'spawn'")
        with _connecting:
            if not ray.is_initialized():
                self._connect(workers.address or os.environ.get("RAY_ADDRESS") or "auto", is_quiet)
            elif workers.address not in (None, "auto"):
                self._compare_address(str(workers.address))
        self._job = self.ray.get_runtime_context().get_job_id()
        _lifetime.close_before_later_imports()

    def _connect(self, address: str, is_quiet: bool) -> None:
        if address == "local":
            raise ArgumentError("Feedline starts no cluster; call ray.init() first to get one")
        try:
            # Fail fast, since Ray itself retries for minutes.
            if (known := _head_of(address)) is not None:
                host, _, port = known.removeprefix("ray://").rpartition(":")
                if not (host and port.isdigit()):
                    raise ValueError("an address is HOST:PORT, or auto")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            self.ray.init(address, logging_level=logging.ERROR, log_to_driver=not is_quiet)
        except Exception as error:
            raise Error(f"cannot reach the Ray cluster at {address}: {reason(error)}") from None

    def _compare_address(self, wanted: str) -> None:
        # A head node may have several host names, so only the port is compared.
        actual = self.ray.get_runtime_context().gcs_address
        if not wanted.startswith("ray://") and wanted.split(":")[-1] != actual.split(":")[-1]:
            log.warning("%s is not used, since this process is connected to %s", wanted, actual)

    def is_connected(self) -> bool:
        """Check this first: without a connection, any Ray call would start a new cluster."""
        ray = self.ray
        return bool(ray.is_initialized() and ray.get_runtime_context().get_job_id() == self._job)

    def nodes(self, cpus: int) -> list[dict[str, Any]]:
        """The live nodes that have all the resources and labels that one worker requires."""
        wanted = {"CPU": cpus, **(self.workers.options.get("resources") or {})}
        selector = self.workers.options.get("label_selector") or {}
        return [
            node
            for node in self.ray.nodes()
            if node["Alive"]
            and all(node["Resources"].get(name, 0) >= amount for name, amount in wanted.items())
            and all(_selects(rule, node["Labels"].get(name)) for name, rule in selector.items())
        ]

    def room_for(self, cpus: int) -> int:
        """The number of workers with `cpus` CPUs that fit in the cluster."""
        return sum(int(node["Resources"]["CPU"]) // cpus for node in self.nodes(cpus))

    def store_bytes(self) -> int:
        """The size of the object store on this machine."""
        sizes = {
            node["NodeID"]: node["Resources"].get("object_store_memory", 0)
            for node in self.ray.nodes()
        }
        return int(sizes.get(self.ray.get_runtime_context().get_node_id()) or max(sizes.values()))

    def find_problem(self, paths: Sequence[str], cpus: int) -> NodeProblem | None:
        """Probes the nodes, and returns why one cannot work on `paths`."""
        ray = self.ray
        options = self.workers.options
        if not isinstance(options.get("scheduling_strategy"), str | None):
            return None  # Only Ray knows which nodes that allows.
        probe = ray.remote(num_cpus=0, max_retries=0)(node_check())
        asked = {
            probe.options(
                scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                    node["NodeID"], soft=False
                ),
                runtime_env=options.get("runtime_env"),
            ).remote(list(paths)): node_name(node["NodeManagerAddress"], node["NodeID"])
            for node in self.nodes(cpus)[:_MAX_PROBED_NODES]
        }
        deadline = time.monotonic() + _PROBE_SECONDS
        for answer, name in asked.items():
            try:
                if found := ray.get(answer, timeout=max(deadline - time.monotonic(), 1)):
                    return NodeProblem.on(name, found)
            except ray.exceptions.RuntimeEnvSetupError as error:
                message = f"{name} cannot set up the runtime_env: {reason(error)}"
                return NodeProblem("other", message)
            except ray.exceptions.RayError as error:  # Nodes come and go.
                log.warning("%s could not be checked: %s", name, reason(error))
        return None

    def check(self, paths: Sequence[str], cpus: int) -> None:
        if not self.nodes(cpus):
            log.warning(
                "no node has the %d CPUs and other resources that one worker requires", cpus
            )
        if problem := self.find_problem(paths, cpus):
            raise problem.as_error()

    def serialize(self, work: Any, parts: Mapping[str, Any]) -> Payload:
        """Pickles `work` for `deserialize`. `parts` names the user's objects in it."""
        buffers: list[Any] = []
        dumps = self.ray.cloudpickle.dumps
        try:
            header = dumps(
                work,
                protocol=5,
                buffer_callback=_pickling.out_of_band(buffers, _MIN_OUT_OF_BAND_BYTES),
            )
        except Exception as error:
            culprits = (_introspection.unpicklable(*part, dump=dumps) for part in parts.items())
            raise ArgumentError(
                f"{next(filter(None, culprits), 'the dataset')} cannot be pickled, which Ray "
                f"needs: {error}. Open files and connections on first use"
            ) from error
        return header, buffers


def digest(payload: Payload) -> bytes:
    hasher = hashlib.sha256(payload[0])
    for buffer in payload[1]:
        hasher.update(buffer)
    return hasher.digest()


def deserialize(payload: Payload) -> Any:
    return pickle.loads(payload[0], buffers=payload[1])


def _head_of(address: str) -> str | None:
    """The head node's address. For "auto", it comes from Ray's own file on this machine."""
    if address != "auto":
        return address
    with contextlib.suppress(Exception):
        from ray._private.utils import read_ray_address

        return read_ray_address() or None
    return None


def _selects(rule: str, label: str | None) -> bool:
    """Whether a label matches a Ray label selector: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    wanted = rule.removeprefix("!")
    values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
    return (label in [value.strip() for value in values]) != rule.startswith("!")
