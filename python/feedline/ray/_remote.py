"""The code that runs on cluster nodes, once they are known to have this Feedline version."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline import _caching, _native
from feedline._errors import SourceError
from feedline.ray._cluster import Payload, deserialize, node_name

_LOCAL_WORLD_SIZE = "LOCAL_WORLD_SIZE"

# Opens datasets, and keeps alive the callables that they refer to.
Opener = Callable[[], list[_native.Dataset]]

# The latest job's name, opener and task runner. Ray reuses a process for many tasks.
_latest: tuple[str, Opener, _native.TaskRunner] | None = None


@contextlib.contextmanager
def _as_worker(cpus: int) -> Iterator[None]:
    """Limits default budgets to a worker's share of its node. Ray reuses the process later."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    earlier = os.environ.get(_LOCAL_WORLD_SIZE)
    folder = os.getcwd()
    os.environ[_LOCAL_WORLD_SIZE] = str(max(int(node["Resources"].get("CPU", 1)) // cpus, 1))
    try:
        with _caching.sharing_no_memory():
            yield
    finally:
        os.chdir(folder)
        del os.environ[_LOCAL_WORLD_SIZE]
        if earlier is not None:
            os.environ[_LOCAL_WORLD_SIZE] = earlier


def _open(payload: Payload) -> tuple[Opener, list[_native.Dataset]]:
    opener, fingerprints = deserialize(payload)
    datasets = opener()
    if [dataset.for_sharing()[1] for dataset in datasets] != fingerprints:
        raise SourceError("it finds other samples, or an op finds another file")
    return opener, datasets


class Actor:
    def __init__(self, payload: Payload, cpus: int) -> None:
        import ray

        # The process belongs to this actor until it exits, so the context is never left.
        self._setting = contextlib.ExitStack()
        self._setting.enter_context(_as_worker(cpus))
        self._opener, (dataset,) = _open(payload)
        self.server = _native.Server(dataset, cpus, ray.cloudpickle.dumps)


def task_runner(
    job: str, payload: Sequence[Any], node_address: tuple[str, str]
) -> _native.TaskRunner:
    """`payload` contains an object reference, so only a process's first task fetches it."""
    global _latest
    import ray

    if _latest is None or _latest[0] != job:
        _latest = None
        with _as_worker(1):
            opener, datasets = _open(ray.get(payload[0]))
        _latest = job, opener, _native.TaskRunner(datasets, node_name(*node_address))
    return _latest[2]
