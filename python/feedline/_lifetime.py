"""Stops loaders at exit, before the interpreter is torn down under their threads."""

import atexit
import os
import threading
import weakref
from typing import Protocol

from feedline import _native


class _Closable(Protocol):
    def close(self) -> None: ...


_live: weakref.WeakSet[_Closable] = weakref.WeakSet()
_exiting = threading.Event()


def close_at_exit(loader: _Closable) -> None:
    _live.add(loader)


def is_exiting() -> bool:
    return _exiting.is_set()


def end_thread_if_exiting() -> None:
    """Ends a daemon thread without a traceback if its loader was closed at exit."""
    if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
        raise SystemExit


# This runs after non-daemon threads are joined, so training on such a thread can finish.
@atexit.register
def _close_all() -> None:
    _exiting.set()
    for loader in list(_live):
        loader.close()
    _native.evict_threads()


def close_before_later_imports() -> None:
    """Makes loaders close before the exit hooks of libraries that were imported after Feedline."""
    atexit.unregister(_close_all)
    atexit.register(_close_all)


os.register_at_fork(after_in_child=_native.forget_threads)
