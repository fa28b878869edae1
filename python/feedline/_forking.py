"""Starting and reaping child processes that run user code."""

import contextlib
import fcntl
import gc
import io
import multiprocessing
import os
import signal
import socket
import stat
import sys
import threading
import time
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from feedline import _introspection

FORK = multiprocessing.get_context("fork")

_JOIN_SECONDS = 0.2
_DESCRIPTORS = "/proc/self/fd"
# These runtimes have threads, without which a forked child deadlocks.
_UNSAFE_AFTER_FORK = ("jax", "jaxlib", "keras", "tensorflow")


class _Offset(NamedTuple):
    inode: int
    position: int


_started: weakref.WeakSet[Any] = weakref.WeakSet()
# The descriptors for which this process has a private offset. Its children get one too.
_reopened: set[int] = set()


def _disown() -> None:
    """Keeps multiprocessing from ending this process's workers when a child of `os.fork` exits."""
    multiprocessing.process._children.difference_update(_started)  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_disown)


def default_context(parts: Mapping[str, Any]) -> Any:
    """The start method that the program has chosen, if `parts` can be pickled. Otherwise fork."""
    method = multiprocessing.get_start_method(allow_none=sys.platform == "linux")
    if method in (None, "fork") or any(_introspection.unpicklable(*part) for part in parts.items()):
        return FORK
    return multiprocessing.get_context(method)


def fork_hazard(parts: Mapping[str, Any]) -> str | None:
    """Why `parts` cannot run in a forked process, if they use JAX, TensorFlow or a GPU."""
    cuda = sys.modules.get("torch.cuda")
    if not (sys.modules.keys() & _UNSAFE_AFTER_FORK or (cuda and cuda.is_initialized())):
        return None
    for name, part in parts.items():
        for path, value in _introspection.find(name, part, lambda value: bool(_runtime_of(value))):
            return f"{path} uses {_runtime_of(value)}, which does not work in a forked process"
    return None


def _runtime_of(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "CUDA" if value.is_cuda else None
    if issubclass(kind, types.ModuleType):
        module = vars(value).get("__name__")
    else:
        module = (value if issubclass(kind, type | types.FunctionType) else kind).__module__
    package = str(module).partition(".")[0]
    return package if package in _UNSAFE_AFTER_FORK else None


def start(
    context: Any, user_objects: Iterable[Any], target: Callable[..., None], *args: Any
) -> Any:
    """Runs `target(*args)` in a new process. `target` must exit when the parent does.

    `user_objects` are the datasets and callables that it runs.
    """
    is_forked = context.get_start_method() == "fork" and sys.platform == "linux"
    offsets = _offsets(user_objects) if is_forked else {}
    process = context.Process(target=_main, args=(offsets, target, args), daemon=True)
    # multiprocessing forbids a daemon to have children, since they could be orphaned.
    this = multiprocessing.current_process()
    was_daemon = this.daemon
    this.daemon = False
    try:
        with warnings.catch_warnings():
            # JAX and Python warn of any fork with threads. `fork_hazard` finds the real risks.
            warnings.filterwarnings("ignore", r".*\bfork\(\)")
            process.start()
    finally:
        this.daemon = was_daemon
    _started.add(process)
    return process


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that block, whatever `socket.setdefaulttimeout` says."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def reap(processes: list[Any], wait: bool = False) -> None:
    """Joins processes that were told to exit. A busy one exits by itself within a few seconds."""
    deadline = time.monotonic() + _JOIN_SECONDS
    for process in processes:
        process.join(None if wait else max(deadline - time.monotonic(), 0))
    if lingering := [process for process in processes if process.is_alive()]:
        with contextlib.suppress(RuntimeError):  # At exit, multiprocessing ends them.
            threading.Thread(target=reap, args=[lingering, True], daemon=True).start()


def _main(offsets: dict[int, _Offset], target: Callable[..., None], args: tuple[Any, ...]) -> None:
    # Ctrl-C reaches the whole process group, and the parent handles it.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    if multiprocessing.get_start_method() == "fork":
        gc.freeze()  # Collecting inherited objects would copy their pages.
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # Another thread may have closed it before the fork.
            _reopen(descriptor, offset)
            _reopened.add(descriptor)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    target(*args)


def _offsets(user_objects: Iterable[Any]) -> dict[int, _Offset]:
    """The offset of each file that a child may read. The parent may seek after the fork.

    A file that is also open for writing is included only if `user_objects` refer to it and it
    is not in append mode, because processes must share the offset of a log file.
    """
    held = set(_reopened)
    for user_object in user_objects:
        for _, file in _introspection.find("", user_object, _is_file):
            with contextlib.suppress(OSError, ValueError):  # It is closed.
                held.add(file.fileno())
    offsets = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_read = mode == os.O_RDONLY or (mode == os.O_RDWR and descriptor in held)
            if is_read and stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
                offsets[descriptor] = _Offset(about.st_ino, os.lseek(descriptor, 0, os.SEEK_CUR))
    return offsets


def _is_file(value: Any) -> bool:
    return type(value) in (io.FileIO, io.BufferedRandom)


def _reopen(descriptor: int, offset: _Offset) -> None:
    """Gives this process a private offset in a file. An inherited one is shared between all."""
    if os.fstat(descriptor).st_ino != offset.inode:
        return
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~(os.O_NOFOLLOW | os.O_TMPFILE)
    own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
    try:
        os.lseek(own, offset.position, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
    finally:
        os.close(own)
