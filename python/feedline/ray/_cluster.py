"""Reaching a cluster, and finding out at the start whether its nodes can do the work."""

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
from typing import Any

import numpy as np

from feedline import _lifetime, _members, _native
from feedline._errors import ArgumentError, Error, SourceError, log
from feedline.ray._workers import Workers

NODE_LABEL = "ray.io/node-id"
_CONNECT_SECONDS = 5
_PROBE_SECONDS = 120
# In a larger cluster, the other nodes are checked only when they get work.
_MOST_PROBED = 64
# Larger arrays lie once on each node, in Ray's object store, and are read-only there.
_LEAST_APART = 1 << 20

_connecting = threading.Lock()

Parcel = tuple[bytes, list[Any]]

# The process that was connected when it, or a child of it, last forked.
_connected_parent: int | None = None


def _note_fork() -> None:
    global _connected_parent
    if _connected_parent in (None, os.getpid()):
        is_connected = getattr(sys.modules.get("ray"), "is_initialized", bool)()
        _connected_parent = os.getpid() if is_connected else None


os.register_at_fork(before=_note_fork)


def node_name(address: str, node: str) -> str:
    return f"node {address} ({node[:8]})"


def doorman() -> Callable[[Sequence[str]], str | None]:
    """A function that says what keeps its node from working on some paths.

    It is pickled by value, so it also runs where Feedline is missing or of another version.
    """
    version = _native.VERSION

    def objection(paths: Sequence[str]) -> str | None:
        import os

        try:
            import feedline
        except Exception as error:
            return f"cannot import Feedline ({error}); install {version} there"
        if (theirs := getattr(feedline, "__version__", "?")) != version:
            return f"has Feedline {theirs}, but this machine has {version}; install the same"
        return next((f"cannot see {path}" for path in paths if not os.path.exists(path)), None)

    return objection


def reason(error: BaseException) -> str:
    """Ray's messages run to many lines, of which the first and the last say most."""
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
            # Ray itself tries for minutes.
            if (known := _head_of(address)) is not None:
                host, _, port = known.removeprefix("ray://").rpartition(":")
                if not (host and port.isdigit()):
                    raise ValueError("an address is HOST:PORT, or auto")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            self.ray.init(address, logging_level=logging.ERROR, log_to_driver=not is_quiet)
        except Exception as error:
            raise Error(f"cannot reach the Ray cluster at {address}: {reason(error)}") from None

    def _compare_address(self, wanted: str) -> None:
        # A head has many names, but one port.
        actual = self.ray.get_runtime_context().gcs_address
        if not wanted.startswith("ray://") and wanted.split(":")[-1] != actual.split(":")[-1]:
            log.warning("%s is not used, since this process is connected to %s", wanted, actual)

    def is_connected(self) -> bool:
        """Ask this first: without a connection, any call would start a cluster of Ray's own."""
        ray = self.ray
        return bool(ray.is_initialized() and ray.get_runtime_context().get_job_id() == self._job)

    def nodes(self, cpus: int) -> list[dict[str, Any]]:
        """The living nodes that have all which one worker asks for."""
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
        """How many workers of so many CPUs the cluster has room for."""
        return sum(int(node["Resources"]["CPU"]) // cpus for node in self.nodes(cpus))

    def store_bytes(self) -> int:
        """The size of the object store on this machine."""
        sizes = {
            node["NodeID"]: node["Resources"].get("object_store_memory", 0)
            for node in self.ray.nodes()
        }
        return int(sizes.get(self.ray.get_runtime_context().get_node_id()) or max(sizes.values()))

    def objection(self, paths: Sequence[str], cpus: int) -> str | None:
        """Which node cannot work on `paths`, and why."""
        ray, options = self.ray, self.workers.options
        if not isinstance(options.get("scheduling_strategy"), str | None):
            return None  # Only Ray knows which nodes that allows.
        probe = ray.remote(num_cpus=0, max_retries=0)(doorman())
        asked = {
            probe.options(
                scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                    node["NodeID"], soft=False
                ),
                runtime_env=options.get("runtime_env"),
            ).remote(list(paths)): node_name(node["NodeManagerAddress"], node["NodeID"])
            for node in self.nodes(cpus)[:_MOST_PROBED]
        }
        deadline = time.monotonic() + _PROBE_SECONDS
        for answer, name in asked.items():
            try:
                if problem := ray.get(answer, timeout=max(deadline - time.monotonic(), 1)):
                    return f"{name} {problem}"
            except ray.exceptions.RuntimeEnvSetupError as error:
                return f"{name} cannot set up the runtime_env: {reason(error)}"
            except ray.exceptions.RayError as error:  # Nodes come and go.
                log.warning("%s could not be checked: %s", name, reason(error))
        return None

    def check(self, paths: Sequence[str], cpus: int) -> None:
        if not self.nodes(cpus):
            log.warning("no node has the %d CPUs and all else that one worker asks for", cpus)
        if problem := self.objection(paths, cpus):
            raise refusal(problem)

    def wrap(self, work: Any, parts: Mapping[str, Any]) -> Parcel:
        """`work`, for `unpack`. `parts` names what it holds of the user's."""
        apart: list[Any] = []

        def stays_within(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LEAST_APART:
                apart.append(np.frombuffer(raw, np.uint8))
            return raw.nbytes < _LEAST_APART

        dumps = self.ray.cloudpickle.dumps
        try:
            outline = dumps(work, protocol=5, buffer_callback=stays_within)
        except Exception as error:
            culprits = (_members.unpicklable(*part, dump=dumps) for part in parts.items())
            raise ArgumentError(
                f"{next(filter(None, culprits), 'the dataset')} cannot be pickled, which Ray "
                f"needs: {error}. Open files and connections on first use"
            ) from error
        return outline, apart


def digest(parcel: Parcel) -> bytes:
    hasher = hashlib.sha256(parcel[0])
    for buffer in parcel[1]:
        hasher.update(buffer)
    return hasher.digest()


def unpack(parcel: Parcel) -> Any:
    return pickle.loads(parcel[0], buffers=parcel[1])


def refusal(problem: str) -> Error:
    """The error for what a node objects to."""
    if " cannot see " in problem:
        return SourceError(
            f"{problem}; keep the data where all nodes can read it, or choose the nodes with "
            "fl.ray.Workers(options=)"
        )
    return (SourceError if " cannot open " in problem else Error)(problem)


def _head_of(address: str) -> str | None:
    """Where the head would be. For "auto", only Ray's own note on this machine tells."""
    if address != "auto":
        return address
    with contextlib.suppress(Exception):
        from ray._private.utils import read_ray_address

        return read_ray_address() or None
    return None


def _selects(rule: str, label: str | None) -> bool:
    """Whether a label meets one of Ray's rules: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    wanted = rule.removeprefix("!")
    values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
    return (label in [value.strip() for value in values]) != rule.startswith("!")
