"""Starting worker processes. Once one runs, the engine does the talking."""

import contextlib
import multiprocessing
import os
import socket
import struct
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from feedline import _forking, _members, _native
from feedline._errors import ArgumentError, Error, log

# What a worker does, given its link and its number. Under spawn it is pickled.
Work = Callable[[_native.Parent, int], None]

# Forking a training process takes long, so it forks only so many, and those fork the rest.
_MOST_FORKS = 2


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
        numbers = fleet.vacancies()
        forks = sys.platform == "linux" and self._context.get_start_method() == "fork"
        relays = min(len(numbers), _MOST_FORKS) if forks else len(numbers)
        for relay in range(relays):
            self._start_group(fleet, numbers[relay::relays])

    def _start_group(self, fleet: _native.Fleet, numbers: list[int]) -> None:
        """Starts the last of `numbers`, which forks the others while training begins."""
        with contextlib.ExitStack() as stack:
            ours, theirs = {}, {}
            for number in numbers:
                ours[number], end = map(stack.enter_context, socket.socketpair())
                for each in (ours[number], end):
                    each.setblocking(True)  # Whatever socket.setdefaulttimeout says.
                # A Connection can take any descriptor along, under every start method.
                theirs[number] = stack.enter_context(Connection(end.detach()))
            memory = stack.enter_context(Connection(os.dup(fleet.memory())))
            process = self._start(self._work, numbers, theirs, memory, os.getpid())
            self._started.append(process)
            for number, end in ours.items():
                fleet.fill(number, end.detach(), process.pid if number == numbers[-1] else None)

    def _start(self, *args: Any) -> Any:
        try:
            return _forking.start(self._context, self._parts.values(), _main, *args)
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

    def reap(self, patiently: bool = False) -> None:
        """Collects dismissed workers. One that is busy ends by itself within a few seconds."""
        started, self._started = self._started, []
        if self._owner == os.getpid():
            _forking.reap(started, patiently)


def _main(
    work: Work, numbers: list[int], links: dict[int, Connection], memory: Connection, loader: int
) -> None:
    for number in links.keys() - numbers:
        links.pop(number).close()
    siblings = [_fork(work, number, links, memory, loader) for number in numbers[:-1]]
    try:
        with links[numbers[-1]] as link, memory:
            parent = _native.Parent(os.dup(link.fileno()), os.dup(memory.fileno()), loader)
    except Error:  # Dismissed already.
        pass
    else:
        work(parent, numbers[-1])
    _forking.reap(siblings, patiently=True)


def _fork(work: Work, number: int, links: dict[int, Connection], *args: Any) -> Any:
    process = _forking.start(_forking.FORK, (), _main, work, [number], links, *args)
    with links.pop(number) as link:
        os.write(link.fileno(), struct.pack("i", process.pid))
    return process
