"""A loader's actors. The engine decides what to do with them, and this has Ray do it."""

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
from feedline.ray._cluster import NODE_LABEL, Cluster, digest, doorman, node_name, reason, refusal
from feedline.ray._far import Opener
from feedline.ray._workers import Workers

# A loader waits so long for its first actors, and then begins without the missing ones.
_START_SECONDS = 60
_NOTICE_SECONDS = 15
_CLOSE_SECONDS = 5


def _actor_class() -> type:
    """It is pickled by value, so it can say if its node lacks this version of Feedline."""
    objection = doorman()

    class FeedlineActor:
        def start(
            self, parcel: Any, paths: list[str], cpus: int
        ) -> tuple[str | None, str, str, int]:
            import os

            import ray

            if (problem := objection(paths)) is None:
                from feedline.ray._far import Actor

                try:
                    self.actor = Actor(parcel, cpus)
                except Exception as error:
                    problem = f"cannot open the dataset: {type(error).__name__}: {error}"
            node = ray.get_runtime_context().get_node_id()
            return problem, node, ray.util.get_node_ip_address(), os.getpid()

        def answer(self, request: bytes) -> Any:
            return self.actor.server.answer(request)

    return FeedlineActor


class Actors:
    def __init__(
        self, workers: Workers, opener: Opener, dataset: _native.Dataset, parts: Mapping[str, Any]
    ) -> None:
        self._paths, likeness = dataset.for_sharing()
        self._workers, self._cluster = workers, Cluster(workers)
        self._work, self._parts = (opener, [likeness]), parts
        parcel = self._cluster.wrap(self._work, parts)
        self._parcel, self._digest = self._cluster.ray.put(parcel), digest(parcel) if parts else b""
        self._cluster.check(self._paths, workers.cpus)
        self._class = self._cluster.ray.remote(_actor_class())
        self._handles: dict[int, Any] = {}
        self._nodes: dict[int, str] = {}
        self._shunned: set[str] = set()
        # What became of each of the first actors: None, or why it could not start.
        self._first: list[str | None] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._owner = os.getpid()

    def options(self, world_size: int) -> dict[str, Any]:
        """What the engine must know."""
        workers = self._workers
        most = workers.max or self._cluster.room_for(workers.cpus) // world_size
        store = self._cluster.store_bytes() // _native.Loader.local_ranks()
        return {
            "least": int(workers.min),
            "most": int(max(most, workers.min, 1)),
            "threads": int(workers.cpus),
            "idle_seconds": _checks.seconds("idle", workers.idle),
            "most_bytes": store // 3,
        }

    def start(self, dispatch: _native.Dispatch) -> None:
        """Serves `dispatch` from now on, and waits for the first actors."""
        self._thread = threading.Thread(
            target=self._serve, args=[dispatch], name="feedline-ray", daemon=True
        )
        self._thread.start()
        least, started, has_told = self._workers.min, time.monotonic(), False
        with self._changed:
            while len(self._first) < least and not any(self._first):
                if (waited := time.monotonic() - started) > _START_SECONDS:
                    return  # The engine says so.
                if waited > _NOTICE_SECONDS and not has_told:
                    has_told = True
                    log.warning(
                        "waiting for Ray: %d of %d actors have started", len(self._first), least
                    )
                self._changed.wait(0.1)
        if problem := next(filter(None, self._first), None):
            raise refusal(problem)

    def refresh(self, loader: _native.Loader) -> None:
        """Replaces the actors if the user's objects have changed since they were sent."""
        if not (self._parts and self._owner == os.getpid() and self._cluster.is_connected()):
            return
        try:
            parcel = self._cluster.wrap(self._work, self._parts)
        except ArgumentError as error:
            log.warning("the actors see no later change to your objects, since %s", error)
            self._parts = {}
            return
        if (latest := digest(parcel)) != self._digest:
            self._parcel, self._digest = self._cluster.ray.put(parcel), latest
            loader.dispatch().renew()

    def close(self) -> None:
        """Waits for the actors to be ended, once the engine is closed."""
        is_other = self._thread is not threading.current_thread() and self._owner == os.getpid()
        if self._thread is not None and is_other:
            self._thread.join(_CLOSE_SECONDS)

    def _serve(self, dispatch: _native.Dispatch) -> None:
        try:
            while (commands := dispatch.commands()) is not None:
                if not self._cluster.is_connected():
                    raise ConnectionError("ray.shutdown() was called")
                for name, actor, number, request in commands:
                    if name == "ask":
                        answer = self._handles[actor].answer.remote(request).future()
                        answer.add_done_callback(
                            functools.partial(_answered, dispatch, actor, number)
                        )
                    elif name == "start":
                        self._start(dispatch, actor)
                    else:
                        self._end(actor, shuns=name == "shun")
        except Exception as error:
            why = f"Ray cannot be used: {reason(error)}"
            dispatch.abandon(why)
            self._note(why)
        finally:
            for actor in list(self._handles):
                with contextlib.suppress(Exception):
                    self._end(actor)
            self._parcel = None

    def _start(self, dispatch: _native.Dispatch, actor: int) -> None:
        options = {"scheduling_strategy": "SPREAD", **self._workers.options}
        if shunned := sorted(self._shunned):
            selector = options.get("label_selector") or {}
            options["label_selector"] = {NODE_LABEL: f"!in({','.join(shunned)})", **selector}
        cpus, at_once = self._workers.cpus, dispatch.MOST_REQUESTS
        handle = self._class.options(
            num_cpus=cpus, max_concurrency=at_once, max_restarts=0, **options
        ).remote()
        self._handles[actor] = handle
        started = handle.start.remote(self._parcel, self._paths, cpus).future()
        started.add_done_callback(functools.partial(self._started, dispatch, actor))

    def _started(self, dispatch: _native.Dispatch, actor: int, started: Future[Any]) -> None:
        try:
            problem, node, address, pid = started.result()
        except Exception as error:
            problem = f"an actor died while it started: {reason(error)}"
        else:
            self._nodes[actor] = node
            if problem is None:
                dispatch.join(actor, node, address, pid)
            else:
                problem = f"{node_name(address, node)} {problem}"
                # Data that could not be opened may be back soon.
                if " cannot open " not in problem:
                    self._shunned.add(node)
        if problem is not None:
            dispatch.lose(actor, problem)
        self._note(problem)

    def _note(self, problem: str | None) -> None:
        with self._changed:
            if len(self._first) < self._workers.min:
                self._first.append(problem)
            self._changed.notify_all()

    def _end(self, actor: int, *, shuns: bool = False) -> None:
        handle, node = self._handles.pop(actor), self._nodes.pop(actor, None)
        if shuns and node is not None:
            self._shunned.add(node)
        if self._cluster.is_connected():
            self._cluster.ray.kill(handle)


def _answered(dispatch: _native.Dispatch, actor: int, number: int, answer: Future[Any]) -> None:
    try:
        dispatch.answer(actor, number, answer.result())
    except Exception as error:
        dispatch.lose(actor, f"was lost ({reason(error)})")
