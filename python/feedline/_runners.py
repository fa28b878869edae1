"""Where callables run when several engine threads ask for them, as in `pack` or `statistics`.

The threads read, and run the native ops. Each passes its calls on to a process of its own.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from feedline import _callables, _forking, _native, _parcels
from feedline._callables import Callback, Misfit, OneAtATime
from feedline._errors import log
from feedline._seeding import Seeder


class OnThreads:
    """Runs callables on whichever thread asks. The user has said that they are thread-safe."""

    def run(self, callback: Callback, *arguments: Any) -> Any:
        return callback.run(*arguments)


class InProcesses:
    """Runs callables in copies of this process, as it is now.

    Only one is forked here, on the user's own thread. It forks another whenever all are busy.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._numbers = {id(callback): number for number, callback in enumerate(callbacks)}
        self._server, theirs = _socket_pair()
        with theirs:
            self._process = _forking.start(
                _forking.FORK,
                [callback.holder for callback in callbacks],
                _fork_on_request,
                theirs,
                callbacks,
                os.getpid(),
            )
        self._owner = os.getpid()
        self._sockets = [self._server]
        self._idle: list[Connection] = []

    def run(self, callback: Callback, *arguments: Any) -> Any:
        request = _dump((self._numbers[id(callback)], arguments), "its sample")
        try:
            link = self._take_link()
            link.send_bytes(request)
            error, result = _parcels.load_object(link.recv_bytes())
        except (EOFError, OSError) as cause:
            raise OSError(errno.EIO, "its worker process has died") from cause
        self._idle.append(link)
        if error is not None:
            raise _parcels.load_exception(error)
        return result

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        for end in self._sockets:
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # Forked processes hold copies of it.
        self._sockets, self._idle = [], []
        _forking.reap([self._process])

    def _take_link(self) -> Connection:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        ours, theirs = _socket_pair()
        self._sockets.append(ours)
        with theirs:
            socket.send_fds(self._server, [b"+"], [theirs.fileno()])
        return Connection(os.dup(ours.fileno()))


@contextlib.contextmanager
def running(
    callbacks: Sequence[Callback], parts: Mapping[str, Any], executor: str
) -> Iterator[None]:
    """Within it, `callbacks` run as `executor` says. `parts` names the user's objects in them."""
    callbacks = [callback for callback in callbacks if not callback.is_thread_safe]
    with contextlib.ExitStack() as stack:
        if executor == "auto" and callbacks and (obstacle := _forking.obstacle(parts)):
            log.warning(
                "%s, so it runs on one sample at a time; "
                "if it is thread-safe, pass executor='thread'",
                obstacle,
            )
            stack.enter_context(in_turns(callbacks))
        elif executor != "thread" and callbacks:
            runner = stack.enter_context(contextlib.closing(InProcesses(callbacks)))
            stack.enter_context(_callables.run_by(runner, callbacks))
        else:
            stack.enter_context(_callables.run_by(OnThreads(), callbacks))
        yield


@contextlib.contextmanager
def in_turns(callbacks: Sequence[Callback]) -> Iterator[None]:
    """Within it, `callbacks` run in this process, one call at a time, while the caller waits."""
    seeder = Seeder()
    with seeder, _callables.run_by(OneAtATime(seeder), callbacks):
        yield


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
    return pair


def _dump(value: Any, subject: str) -> bytes:
    try:
        return _parcels.dump_object(value)
    except Exception as error:
        raise Misfit(
            f"{subject} must be picklable to pass between processes, but {error}; "
            "if your code is thread-safe, pass executor='thread'"
        ) from error


def _fork_on_request(server: socket.socket, callbacks: Sequence[Callback], parent: int) -> None:
    _native.watch_parent(os.dup(server.fileno()), parent)
    workers = []
    while descriptors := socket.recv_fds(server, 1, 1)[1]:
        with Connection(descriptors[0]) as link:
            workers.append(_forking.start(_forking.FORK, (), _serve, link, callbacks, parent))
    _forking.reap(workers, patiently=True)


def _serve(link: Connection, callbacks: Sequence[Callback], parent: int) -> None:
    _native.watch_parent(os.dup(link.fileno()), parent)
    _callables.seed_from_now()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = link.recv_bytes()
            try:
                number, arguments = _parcels.load_object(request)
                reply = _dump((None, callbacks[number].run(*arguments)), "its result")
            except BaseException as error:
                reply = _parcels.dump_object((_parcels.dump_exception(error), None))
            link.send_bytes(reply)
