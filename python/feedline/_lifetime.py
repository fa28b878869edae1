"""Stopping loaders before the interpreter ends under their threads."""

import atexit
import os
import weakref
from typing import Protocol

from feedline import _native

# A callable that takes longer is abandoned, as a daemon thread's would be.
_GRACE_SECONDS = 0.1


class _Closable(Protocol):
    def close(self) -> None: ...


_live: weakref.WeakSet[_Closable] = weakref.WeakSet()


def close_at_exit(loader: _Closable) -> None:
    _live.add(loader)


# This runs after non-daemon threads are joined, so one of those can train to its end.
@atexit.register
def _close_all() -> None:
    for loader in list(_live):
        loader.close()
    _native.wait_for_hosted_threads(_GRACE_SECONDS)


os.register_at_fork(after_in_child=_native.forget_hosted_threads)
