"""A loader's Ray actors. The engine issues the commands, and this module passes them to Ray."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from feedline import _checks, _native
from feedline._errors import ArgumentError, log
from feedline._watchdog import Watchdog
from feedline.ray._cluster import (
    NODE_LABEL,
    Cluster,
    NodeProblem,
    digest,
    node_check,
    node_name,
    reason,
)
from feedline.ray._remote import Opener
from feedline.ray._workers import Workers

# A loader waits this long for its first actors, and then begins without the missing ones.
_START_SECONDS = 60
_NOTICE_SECONDS = 15
_CLOSE_SECONDS = 5


def _actor_class() -> type:
    """The class is pickled by value, so it can report a node that lacks this Feedline version."""
    check_node = node_check()

    class FeedlineActor:
        def start(self, payload: Any, paths: list[str], cpus: int) -> tuple[Any, str, str, int]:
            import os

            import ray

            if (problem := check_node(paths)) is None:
                from feedline.ray._remote import Actor

                try:
                    self.actor = Actor(payload, cpus)
                except Exception as error:
                    problem = "open", f"cannot open the dataset: {type(error).__name__}: {error}"
            node = ray.get_runtime_context().get_node_id()
            return problem, node, ray.util.get_node_ip_address(), os.getpid()

        def answer(self, request: bytes) -> Any:
            return self.actor.server.answer(request)

    return FeedlineActor


class Actors:
    def __init__(
        self, workers: Workers, opener: Opener, dataset: _native.Dataset, parts: Mapping[str, Any]
    ) -> None:
        self._paths, fingerprint = dataset.for_sharing()
        self._workers = workers
        self._cluster = Cluster(workers)
        self._work = (opener, [fingerprint])
        self._parts = parts
        payload = self._cluster.serialize(self._work, parts)
        self._payload = self._cluster.ray.put(payload)
        self._digest = digest(payload) if parts else b""
        self._cluster.check(self._paths, workers.cpus)
        self._class = self._cluster.ray.remote(_actor_class())
        self._handles: dict[int, Any] = {}
        self._nodes: dict[int, str] = {}
        self._excluded_nodes: set[str] = set()
        # For each of the first actors: None, or why it could not start.
        self._first: list[NodeProblem | None] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._owner = os.getpid()

    def options(self, world_size: int) -> dict[str, Any]:
        """The cluster settings for the engine."""
        workers = self._workers
        max_actors = workers.max or self._cluster.room_for(workers.cpus) // world_size
        store = self._cluster.store_bytes() // _native.Loader.local_ranks()
        return {
            "min_workers": int(workers.min),
            "max_workers": int(max(max_actors, workers.min, 1)),
            "threads": int(workers.cpus),
            "idle_seconds": _checks.seconds("idle", workers.idle),
            "max_bytes": store // 3,
        }

    def start(self, dispatch: _native.Dispatch) -> None:
        """Serves `dispatch` from now on, and waits for the first actors."""
        self._thread = threading.Thread(
            target=self._serve, args=[dispatch], name="feedline-ray", daemon=True
        )
        self._thread.start()
        deadline = time.monotonic() + _START_SECONDS
        watchdog = Watchdog(_NOTICE_SECONDS)
        wanted = self._workers.min
        with self._changed:
            while len(self._first) < wanted and not any(self._first):
                if time.monotonic() > deadline:
                    return  # The engine warns about the missing actors.
                if watchdog.overdue():
                    log.warning(
                        "waiting for Ray: %d of %d actors have started", len(self._first), wanted
                    )
                self._changed.wait(0.1)
        if problem := next(filter(None, self._first), None):
            raise problem.as_error()

    def refresh(self, loader: _native.Loader) -> None:
        """Replaces the actors if the user's objects have changed since they were sent."""
        if not (self._parts and self._owner == os.getpid() and self._cluster.is_connected()):
            return
        try:
            payload = self._cluster.serialize(self._work, self._parts)
        except ArgumentError as error:
            log.warning("the actors see no later change to your objects, since %s", error)
            self._parts = {}
            return
        if (latest := digest(payload)) != self._digest:
            self._payload = self._cluster.ray.put(payload)
            self._digest = latest
            loader.dispatch().renew()

    def close(self) -> None:
        """Waits for the actors to be killed, after the engine has been closed."""
        is_other = self._thread is not threading.current_thread() and self._owner == os.getpid()
        if self._thread is not None and is_other:
            self._thread.join(_CLOSE_SECONDS)

    def _serve(self, dispatch: _native.Dispatch) -> None:
        try:
            while (commands := dispatch.commands()) is not None:
                if not self._cluster.is_connected():
                    raise ConnectionError("ray.shutdown() was called")
                for name, actor, number, request in commands:
                    if name == "request":
                        answer = self._handles[actor].answer.remote(request).future()
                        answer.add_done_callback(
                            functools.partial(_answered, dispatch, actor, number)
                        )
                    elif name == "start":
                        self._start(dispatch, actor)
                    else:
                        self._end(actor, excludes_node=name == "exclude")
        except Exception as error:
            why = f"Ray cannot be used: {reason(error)}"
            dispatch.abandon(why)
            self._record_start(NodeProblem("other", why))
        finally:
            for actor in list(self._handles):
                with contextlib.suppress(Exception):
                    self._end(actor)
            self._payload = None

    def _start(self, dispatch: _native.Dispatch, actor: int) -> None:
        options = {"scheduling_strategy": "SPREAD", **self._workers.options}
        if excluded := sorted(self._excluded_nodes):
            selector = options.get("label_selector") or {}
            options["label_selector"] = {NODE_LABEL: f"!in({','.join(excluded)})", **selector}
        cpus = self._workers.cpus
        concurrency = dispatch.MAX_REQUESTS
        handle = self._class.options(
            num_cpus=cpus, max_concurrency=concurrency, max_restarts=0, **options
        ).remote()
        self._handles[actor] = handle
        started = handle.start.remote(self._payload, self._paths, cpus).future()
        started.add_done_callback(functools.partial(self._started, dispatch, actor))

    def _started(self, dispatch: _native.Dispatch, actor: int, started: Future[Any]) -> None:
        problem = None
        try:
            found, node, address, pid = started.result()
        except Exception as error:
            problem = NodeProblem("other", f"an actor died while it started: {reason(error)}")
        else:
            self._nodes[actor] = node
            if found is None:
                dispatch.join(actor, node, address, pid)
            else:
                problem = NodeProblem.on(node_name(address, node), found)
                # Data that could not be opened may be back soon.
                if problem.kind != "open":
                    self._excluded_nodes.add(node)
        if problem is not None:
            dispatch.lose(actor, problem.message)
        self._record_start(problem)

    def _record_start(self, problem: NodeProblem | None) -> None:
        with self._changed:
            if len(self._first) < self._workers.min:
                self._first.append(problem)
            self._changed.notify_all()

    def _end(self, actor: int, *, excludes_node: bool = False) -> None:
        handle = self._handles.pop(actor)
        node = self._nodes.pop(actor, None)
        if excludes_node and node is not None:
            self._excluded_nodes.add(node)
        if self._cluster.is_connected():
            self._cluster.ray.kill(handle)


def _answered(dispatch: _native.Dispatch, actor: int, number: int, answer: Future[Any]) -> None:
    try:
        dispatch.answer(actor, number, answer.result())
    except Exception as error:
        dispatch.lose(actor, f"was lost ({reason(error)})")
