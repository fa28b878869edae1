"""A job's tasks as Ray's tasks, which Ray places and tries again."""

import contextlib
import dataclasses
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from feedline import _native
from feedline._errors import Error, log
from feedline.ray._cluster import Cluster, doorman, node_name, reason, refusal
from feedline.ray._far import Opener
from feedline.ray._workers import Workers

# A task is tried again so often if its process or its node is lost.
_RETRIES = 5
_NOTICE_SECONDS = 30
_CLOSE_SECONDS = 5
_MOST_AT_ONCE = 2048


def _task() -> Callable[..., Any]:
    """It is pickled by value, so it can say if its node lacks this version of Feedline."""
    objection = doorman()

    def feedline_task(
        job: str, parcel: list[Any], paths: list[str], errand: tuple[int, Any], task: bytes
    ) -> Any:
        import ray

        place = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        if problem := objection(paths):
            return place, problem
        from feedline.ray._far import helper

        try:
            ready = helper(job, parcel, place)
        except Exception as error:
            return place, f"cannot open the dataset: {type(error).__name__}: {error}"
        # An errand may be large, so only a process's first task of it fetches it.
        number, stored = errand
        return place, ready.answer(number, b"" if ready.knows(number) else ray.get(stored), task)

    return feedline_task


class Tasks:
    """The engine calls this from many threads."""

    def __init__(
        self,
        cluster: Cluster,
        opener: Opener,
        datasets: Sequence[_native.Dataset],
        parts: Mapping[str, Any],
    ) -> None:
        shared, workers = [dataset.for_sharing() for dataset in datasets], cluster.workers
        self._cluster, self._name = cluster, uuid.uuid4().hex
        self._paths = [path for paths, _ in shared for path in paths]
        work = opener, [likeness for _, likeness in shared]
        self._parcel = cluster.ray.put(cluster.wrap(work, parts))
        cluster.check(self._paths, 1)
        # Tasks that wait keep the workers fed, and make a cluster that can grow do so.
        wanted = workers.max * workers.cpus if workers.max else 2 * cluster.room_for(1)
        self.width = min(max(wanted, workers.min * workers.cpus, 1), _MOST_AT_ONCE)
        self._task = cluster.ray.remote(num_cpus=1, max_retries=_RETRIES, **workers.options)(
            _task()
        )
        self._errand: tuple[int, Any] = (0, None)
        self._running, self._is_closed = 0, False
        self._changed = threading.Condition()
        self._notice_at = time.monotonic() + _NOTICE_SECONDS

    def blind_to(self, path: str) -> str | None:
        with self._call():
            problem = self._cluster.objection([path], 1)
        if problem is None:
            self._paths = [*self._paths, path]  # For nodes that join later.
        return problem

    def warn(self, message: str) -> None:
        log.warning("%s", message)

    def begin(self, errand: bytes) -> None:
        with self._call():
            self._errand = self._errand[0] + 1, self._cluster.ray.put(errand)

    def run(self, task: bytes) -> bytes:
        ray = self._cluster.ray
        with self._call():
            sent = self._task.remote(self._name, [self._parcel], self._paths, self._errand, task)
            answer = sent.future()
            while not answer.done():
                with contextlib.suppress(TimeoutError):
                    answer.exception(0.2)
                if self._is_closed or not self._cluster.is_connected():
                    if self._cluster.is_connected():
                        ray.cancel(sent, force=True)
                    raise Error("the work was cancelled")
                self._explain_wait()
            try:
                place, result = answer.result()
            except ray.exceptions.RayError as error:
                raise Error(f"a task failed on Ray: {reason(error)}") from None
        if isinstance(result, str):
            raise refusal(f"{node_name(*place)} {result}")
        self._notice_at = time.monotonic() + _NOTICE_SECONDS
        return bytes(result)

    def _explain_wait(self) -> None:
        with self._changed:
            if time.monotonic() < self._notice_at:
                return
            self._notice_at = time.monotonic() + 10 * _NOTICE_SECONDS
        free = self._cluster.ray.available_resources().get("CPU", 0)
        log.warning(
            "no task has finished of late; Ray has %d CPUs that could run one, and %d free in all",
            self._cluster.room_for(1),
            free,
        )

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        with self._changed:
            if self._is_closed or not self._cluster.is_connected():
                raise Error("the work was cancelled")
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Cancels the tasks that are under way, as after Ctrl-C."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._running, _CLOSE_SECONDS)


@contextlib.contextmanager
def tasks_on(
    executor: Workers, datasets: Sequence[Any], parts: Mapping[str, Any]
) -> Iterator[Tasks]:
    """The tasks of a job on `datasets`."""
    opener = _Given(list(datasets))
    natives = opener()
    for native in natives:
        native.for_sharing()  # It is refused before any connection is made.
    with contextlib.closing(Tasks(Cluster(executor), opener, natives, parts)) as tasks:
        yield tasks


@dataclasses.dataclass
class _Given:
    datasets: list[Any]

    def __call__(self) -> list[_native.Dataset]:
        return [dataset._native for dataset in self.datasets]


@dataclasses.dataclass
class _CommandLine:
    arguments: list[str]
    folder: str

    def __call__(self) -> list[_native.Dataset]:
        with contextlib.suppress(OSError):  # Only relative paths need it.
            os.chdir(self.folder)
        return _native.command_datasets(self.arguments)


def for_command(arguments: list[str], address: str, datasets: list[_native.Dataset]) -> Tasks:
    """The tasks of `feedline ... --ray ADDRESS`."""
    cluster = Cluster(Workers(address=address), is_quiet=True)
    return Tasks(cluster, _CommandLine(arguments, os.getcwd()), datasets, {})
