"""Cache settings, and the handle that keeps a cache's memory alive."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

from feedline import _checks, _native
from feedline._errors import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoCache:
    """Settings for `Loader(cache=...)`, where the defaults of `cache="auto"` do not suit.

    The attributes mean what the arguments of `Dataset.cache` do. There is a local disk tier
    unless `disk=0`. Without `memory`, only samples that do not fit on disk are kept in memory.

    Example::

        loader = fl.Loader(dataset, 64, cache=fl.AutoCache(dir="/scratch/cache", disk="200GB"))
    """

    memory: int | str | None = None
    dir: _checks.PathLike | None = None
    disk: int | str | None = None
    shared: _checks.PathLike | None = None
    shared_size: int | str | None = None
    ttl: _checks.Duration | None = None
    version: str | int | None = None


_shares_memory = True


@contextlib.contextmanager
def sharing_no_memory() -> Iterator[None]:
    """Caches that are unpickled in this context get private memory, even on the same machine."""
    global _shares_memory
    earlier = _shares_memory
    _shares_memory = False
    try:
        yield
    finally:
        _shares_memory = earlier


class CacheHandle:
    """One cache. A worker process that unpickles the handle shares the cache's memory."""

    def __init__(
        self, settings: dict[str, Any], shared_memory: tuple[int, int] | None = None
    ) -> None:
        self._settings = settings
        self.allows_random: bool = settings["allow_random"]
        self.native = _native.Cache(settings, shared_memory if _shares_memory else None)

    @classmethod
    def of(cls, given: AutoCache, entries: int, **more: Any) -> "CacheHandle":
        settings = {"allow_random": False, "automatic": False, "max_memory": None} | more
        for name, check in _CHECKS.items():
            settings[name] = _checks.optional(check, name, getattr(given, name))
        return cls(settings | {"entries": entries})

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheHandle, (self._settings, self.native.shared_handle())


def automatic(cache: Any, entries: int, max_memory: int | None = None) -> CacheHandle | None:
    """Returns the cache for a loader's `cache` argument."""
    if cache is None or cache is False:
        return None
    if isinstance(cache, CacheHandle):
        return cache
    if isinstance(cache, str) and cache == "auto":
        cache = AutoCache()
    if not isinstance(cache, AutoCache):
        raise ArgumentError(f"cache must be None, 'auto' or an fl.AutoCache(...), not {cache!r}")
    return CacheHandle.of(cache, entries, automatic=True, max_memory=max_memory)


def version_text(name: str, version: Any) -> str:
    if isinstance(version, bool) or not isinstance(version, str | numbers.Integral):
        raise ArgumentError(f"{name} must be a string or an integer, not {version!r}")
    return str(version)


_CHECKS: dict[str, Any] = {
    "memory": _checks.size,
    "dir": _checks.path,
    "disk": _checks.size,
    "shared": _checks.path,
    "shared_size": _checks.size,
    "ttl": _checks.seconds,
    "version": version_text,
}
