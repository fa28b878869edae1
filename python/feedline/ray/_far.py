"""What runs on the cluster's nodes, once they are known to have this version of Feedline."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline import _caching, _native
from feedline._errors import SourceError
from feedline.ray._cluster import Parcel, node_name, unpack

_NEIGHBOURS = "LOCAL_WORLD_SIZE"

# Opens datasets. It keeps alive the callables that they refer to.
Opener = Callable[[], list[_native.Dataset]]

# The latest job's name, its opener and its helper. Ray uses a process for one task after another.
_latest: tuple[str, Opener, _native.Helper] | None = None


@contextlib.contextmanager
def _as_worker(cpus: int) -> Iterator[None]:
    """Default budgets are a worker's share of its node. Ray gives the process other work later."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    earlier, folder = os.environ.get(_NEIGHBOURS), os.getcwd()
    os.environ[_NEIGHBOURS] = str(max(int(node["Resources"].get("CPU", 1)) // cpus, 1))
    try:
        with _caching.sharing_no_memory():
            yield
    finally:
        os.chdir(folder)
        del os.environ[_NEIGHBOURS]
        if earlier is not None:
            os.environ[_NEIGHBOURS] = earlier


def _open(parcel: Parcel) -> tuple[Opener, list[_native.Dataset]]:
    opener, likenesses = unpack(parcel)
    datasets = opener()
    if [dataset.for_sharing()[1] for dataset in datasets] != likenesses:
        raise SourceError("it finds other samples, or an op finds another file")
    return opener, datasets


class Actor:
    def __init__(self, parcel: Parcel, cpus: int) -> None:
        import ray

        # The process is this actor's for good.
        self._setting = contextlib.ExitStack()
        self._setting.enter_context(_as_worker(cpus))
        self._opener, (dataset,) = _open(parcel)
        self.server = _native.Server(dataset, cpus, ray.cloudpickle.dumps)


def helper(job: str, parcel: Sequence[Any], place: tuple[str, str]) -> _native.Helper:
    """`parcel` holds a reference, so that only a process's first task fetches it."""
    global _latest
    import ray

    if _latest is None or _latest[0] != job:
        _latest = None
        with _as_worker(1):
            opener, datasets = _open(ray.get(parcel[0]))
        _latest = job, opener, _native.Helper(datasets, node_name(*place))
    return _latest[2]
