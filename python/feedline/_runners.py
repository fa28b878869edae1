"""Runs Python callables for jobs with several engine threads, such as `pack` or `statistics`.

The threads read the data and run the native ops. Each sends its Python calls to a process.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from feedline import _callables, _forking, _native, _pickling
from feedline._callables import Callback, SerialRunner, UsageError
from feedline._errors import log
from feedline._seeding import Seeder


class ThreadRunner:
    """Runs callables on the calling thread. The user has declared them thread-safe."""

    def run(self, callback: Callback, *arguments: Any) -> Any:
        return callback.run(*arguments)


class ProcessRunner:
    """Runs callables in forked copies of this process.

    One fork server is started here, on the user's thread. It forks a worker whenever all are busy.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._numbers = {id(callback): number for number, callback in enumerate(callbacks)}
        self._server, theirs = _forking.socket_pair()
        with theirs:
            self._process = _forking.start(
                _forking.FORK,
                [callback.user_object for callback in callbacks],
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
            error, result = _pickling.load_object(link.recv_bytes())
        except (EOFError, OSError) as cause:
            raise OSError(errno.EIO, "its worker process has died") from cause
        self._idle.append(link)
        if error is not None:
            raise _pickling.load_exception(error)
        return result

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        for end in self._sockets:
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # Forked processes hold copies of it.
        self._sockets = []
        self._idle = []
        _forking.reap([self._process])

    def _take_link(self) -> Connection:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        ours, theirs = _forking.socket_pair()
        self._sockets.append(ours)
        with theirs:
            socket.send_fds(self._server, [b"+"], [theirs.fileno()])
        return Connection(os.dup(ours.fileno()))


@contextlib.contextmanager
def running(
    callbacks: Sequence[Callback], parts: Mapping[str, Any], executor: str
) -> Iterator[None]:
    """A context in which `callbacks` run on `executor`. `parts` names the user's objects."""
    callbacks = [callback for callback in callbacks if not callback.is_thread_safe]
    with contextlib.ExitStack() as stack:
        if executor == "auto" and callbacks and (fallback_reason := _forking.fork_hazard(parts)):
            log.warning(
                "%s, so it runs on one sample at a time; "
                "if it is thread-safe, pass executor='thread'",
                fallback_reason,
            )
            stack.enter_context(serially(callbacks))
        elif executor != "thread" and callbacks:
            runner = stack.enter_context(contextlib.closing(ProcessRunner(callbacks)))
            stack.enter_context(_callables.using_runner(runner, callbacks))
        else:
            stack.enter_context(_callables.using_runner(ThreadRunner(), callbacks))
        yield


@contextlib.contextmanager
def serially(callbacks: Sequence[Callback]) -> Iterator[None]:
    """A context in which `callbacks` run in this process, one at a time, while the caller waits."""
    seeder = Seeder()
    with seeder, _callables.using_runner(SerialRunner(seeder), callbacks):
        yield


def _dump(value: Any, subject: str) -> bytes:
    try:
        return _pickling.dump_object(value)
    except Exception as error:
        raise UsageError(
            f"{subject} must be picklable to pass between processes, but {error}; "
            "if your code is thread-safe, pass executor='thread'"
        ) from error


def _fork_on_request(server: socket.socket, callbacks: Sequence[Callback], parent: int) -> None:
    _native.watch_parent(os.dup(server.fileno()), parent)
    workers = []
    while descriptors := socket.recv_fds(server, 1, 1)[1]:
        with Connection(descriptors[0]) as link:
            workers.append(_forking.start(_forking.FORK, (), _serve, link, callbacks, parent))
    _forking.reap(workers, wait=True)


def _serve(link: Connection, callbacks: Sequence[Callback], parent: int) -> None:
    _native.watch_parent(os.dup(link.fileno()), parent)
    _callables.seed_permanently()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = link.recv_bytes()
            try:
                number, arguments = _pickling.load_object(request)
                reply = _dump((None, callbacks[number].run(*arguments)), "its result")
            except BaseException as error:
                reply = _pickling.dump_object((_pickling.dump_exception(error), None))
            link.send_bytes(reply)
