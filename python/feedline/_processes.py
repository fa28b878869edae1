"""Starts worker processes. Once a worker runs, the engine communicates with it directly."""

import contextlib
import multiprocessing
import os
import struct
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from feedline import _forking, _introspection, _native
from feedline._errors import ArgumentError, Error, log

# A worker's main function, given its link to the parent and its number. Spawn pickles it.
Work = Callable[[_native.Parent, int], None]

# Forking a training process is slow, so it forks this many workers, and those fork the rest.
_MAX_FORKS = 2


class ProcessLauncher:
    """Starts the processes of a loader's process pool."""

    def __init__(self, work: Work, parts: Mapping[str, Any], context: Any = None) -> None:
        """`parts` names the user's objects in `work`, so an error can say which is unpicklable."""
        self._work = work
        self._parts = parts
        self._context = context or multiprocessing
        self._started: list[Any] = []
        self._owner = os.getpid()

    def notify(self, reports: list[str], pool: _native.WorkerProcesses | None) -> None:
        """The engine calls this when it has warnings, or when the pool lacks a worker."""
        for report in reports:
            log.warning("%s", report)
        self.fill(pool)

    def fill(self, pool: _native.WorkerProcesses | None) -> None:
        if pool is None:
            return
        if self._owner != os.getpid():
            self._started = []
            self._owner = os.getpid()
        self._started = [process for process in self._started if process.is_alive()]
        numbers = pool.vacancies()
        forks = sys.platform == "linux" and self._context.get_start_method() == "fork"
        relays = min(len(numbers), _MAX_FORKS) if forks else len(numbers)
        for relay in range(relays):
            self._start_group(pool, numbers[relay::relays])

    def _start_group(self, pool: _native.WorkerProcesses, numbers: list[int]) -> None:
        """Starts the last of `numbers`, which forks the others while training begins."""
        with contextlib.ExitStack() as stack:
            ours = {}
            theirs = {}
            for number in numbers:
                ours[number], end = map(stack.enter_context, _forking.socket_pair())
                # A Connection can pass any descriptor to a child, under every start method.
                theirs[number] = stack.enter_context(Connection(end.detach()))
            memory = stack.enter_context(Connection(os.dup(pool.memory())))
            process = self._start(self._work, numbers, theirs, memory, os.getpid())
            self._started.append(process)
            for number, end in ours.items():
                pool.fill(number, end.detach(), process.pid if number == numbers[-1] else None)

    def _start(self, *args: Any) -> Any:
        try:
            return _forking.start(self._context, self._parts.values(), _main, *args)
        except Exception as error:
            method = self._context.get_start_method()
            culprits = (_introspection.unpicklable(*part) for part in self._parts.items())
            if method == "fork" or (culprit := next(filter(None, culprits), None)) is None:
                raise
            raise ArgumentError(
                f"{culprit} cannot be pickled, which the start method {method!r} needs: {error}. "
                "Define functions and classes at the top of a module, and open files and "
                "connections on first use; or use the start method 'fork'"
            ) from error

    def reap(self, wait: bool = False) -> None:
        """Joins workers that were told to exit. A busy one exits by itself within a few seconds."""
        started = self._started
        self._started = []
        if self._owner == os.getpid():
            _forking.reap(started, wait)


def _main(
    work: Work, numbers: list[int], links: dict[int, Connection], memory: Connection, loader: int
) -> None:
    for number in links.keys() - numbers:
        links.pop(number).close()
    siblings = [_fork(work, number, links, memory, loader) for number in numbers[:-1]]
    try:
        with links[numbers[-1]] as link, memory:
            parent = _native.Parent(os.dup(link.fileno()), os.dup(memory.fileno()), loader)
    except Error:  # The loader has already shut this worker down.
        pass
    else:
        work(parent, numbers[-1])
    _forking.reap(siblings, wait=True)


def _fork(work: Work, number: int, links: dict[int, Connection], *args: Any) -> Any:
    process = _forking.start(_forking.FORK, (), _main, work, [number], links, *args)
    with links.pop(number) as link:
        os.write(link.fileno(), struct.pack("i", process.pid))
    return process
