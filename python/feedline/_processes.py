"""Starting worker processes. Once one runs, the engine does the talking."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from feedline import _members, _native
from feedline._errors import ArgumentError, Error, log

# What a worker does, given its link and its number. Under spawn it is pickled.
Work = Callable[[_native.Parent, int], None]

_BRIEF_SECONDS = 0.2


class Processes:
    """The processes behind a loader's fleets."""

    def __init__(self, work: Work, parts: Mapping[str, Any], context: Any = None) -> None:
        """`parts` names what `work` holds of the user's, for saying what cannot be pickled."""
        self._work, self._parts = work, parts
        self._context = context or multiprocessing
        self._started: list[Any] = []
        self._owner = os.getpid()

    def tell(self, reports: list[str], fleet: _native.Fleet | None) -> None:
        """What the engine calls when it has something to say, or lacks a worker."""
        for report in reports:
            log.warning("%s", report)
        self.fill(fleet)

    def fill(self, fleet: _native.Fleet | None) -> None:
        if fleet is None:
            return
        if self._owner != os.getpid():
            self._started, self._owner = [], os.getpid()
        self._started = [process for process in self._started if process.is_alive()]
        for number in fleet.vacancies():
            ours, theirs = socket.socketpair()
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            # A Connection can take any descriptor along, under every start method.
            with (
                ours,
                Connection(theirs.detach()) as link,
                Connection(os.dup(fleet.memory())) as shm,
            ):
                process = self._start(self._work, number, link, shm, os.getpid())
                self._started.append(process)
                fleet.fill(number, ours.detach(), process.pid)

    def _start(self, *args: Any) -> Any:
        process = self._context.Process(target=_main, args=args, daemon=True)
        try:
            process.start()
        except Exception as error:
            method = self._context.get_start_method()
            culprits = (_members.unpicklable(*part) for part in self._parts.items())
            if method == "fork" or (culprit := next(filter(None, culprits), None)) is None:
                raise
            raise ArgumentError(
                f"{culprit} cannot be pickled, which the start method {method!r} needs: {error}. "
                "Define functions and classes at the top of a module, and open files and "
                "connections on first use; or use the start method 'fork'"
            ) from error
        return process

    def reap(self, patiently: bool = False) -> None:
        """Collects dismissed workers. One that is busy ends by itself within a few seconds."""
        started, self._started = self._started, []
        if self._owner != os.getpid():
            return
        deadline = time.monotonic() + _BRIEF_SECONDS
        for process in started:
            process.join(None if patiently else max(deadline - time.monotonic(), 0))
        if lingering := [process for process in started if process.is_alive()]:
            with contextlib.suppress(RuntimeError):  # At exit, multiprocessing ends them.
                threading.Thread(target=_join, args=[lingering], daemon=True).start()


def _join(processes: list[Any]) -> None:
    for process in processes:
        process.join()


def _main(work: Work, number: int, link: Connection, memory: Connection, parent_id: int) -> None:
    # Ctrl-C reaches the whole group, and is the parent's to answer.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    gc.freeze()  # Collecting inherited objects would copy their pages.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    try:
        with link, memory:
            parent = _native.Parent(os.dup(link.fileno()), os.dup(memory.fileno()), parent_id)
    except Error:  # Dismissed already.
        return
    work(parent, number)
