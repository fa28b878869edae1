"""What runs on the cluster's nodes, once they are known to have this version of Feedline."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from feedline import _caching, _native
from feedline._errors import SourceError
from feedline.ray._cluster import Parcel, node_name, unpack

# Opens datasets. It keeps alive the callables that they refer to.
Opener = Callable[[], list[_native.Dataset]]

# The latest job's name, its opener and its helper. Ray uses a process for one task after another.
_latest: tuple[str, Opener, _native.Helper] | None = None


def _open(parcel: Parcel, cpus: int) -> tuple[Opener, list[_native.Dataset]]:
    import ray

    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    # Default budgets are then this worker's share of the node.
    os.environ["LOCAL_WORLD_SIZE"] = str(max(int(node["Resources"].get("CPU", 1)) // cpus, 1))
    _caching.share_no_memory()
    opener, likenesses = unpack(parcel)
    datasets = opener()
    if [dataset.for_sharing()[1] for dataset in datasets] != likenesses:
        raise SourceError("it finds other samples, or an op finds another file")
    return opener, datasets


class Actor:
    def __init__(self, parcel: Parcel, cpus: int) -> None:
        import ray

        self._opener, (dataset,) = _open(parcel, cpus)
        dump = ray.cloudpickle.dumps
        self.server = _native.Server(dataset, cpus, dump)


def helper(job: str, parcel: Sequence[Any], place: tuple[str, str]) -> _native.Helper:
    """`parcel` holds a reference, so that only a process's first task fetches it."""
    global _latest
    import ray

    if _latest is None or _latest[0] != job:
        _latest = None
        opener, datasets = _open(ray.get(parcel[0]), 1)
        _latest = job, opener, _native.Helper(datasets, node_name(*place))
    return _latest[2]
