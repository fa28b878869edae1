"""Runs a job's tasks as Ray tasks, which Ray schedules and retries."""

import contextlib
import dataclasses
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from feedline import _native
from feedline._errors import Error, log
from feedline._watchdog import Watchdog
from feedline.ray._cluster import Cluster, NodeProblem, node_check, node_name, reason
from feedline.ray._remote import Opener
from feedline.ray._workers import Workers

# A task is retried this often if its process or its node is lost.
_RETRIES = 5
_NOTICE_SECONDS = 30
_CLOSE_SECONDS = 5
_MAX_CONCURRENT_TASKS = 2048


def _task() -> Callable[..., Any]:
    """The task is pickled by value, so it can report a node that lacks this Feedline version."""
    check_node = node_check()

    def feedline_task(
        job: str, payload: list[Any], paths: list[str], task_spec: tuple[int, Any], task: bytes
    ) -> Any:
        import ray

        node = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        if problem := check_node(paths):
            return node, problem
        from feedline.ray._remote import task_runner

        try:
            runner = task_runner(job, payload, node)
        except Exception as error:
            return node, ("open", f"cannot open the dataset: {type(error).__name__}: {error}")
        # A task spec may be large, so a process fetches it only for its first task.
        number, stored = task_spec
        return node, runner.answer(number, b"" if runner.knows(number) else ray.get(stored), task)

    return feedline_task


class Tasks:
    """Submits a job's tasks to Ray. The engine calls it from many threads."""

    def __init__(
        self,
        cluster: Cluster,
        opener: Opener,
        datasets: Sequence[_native.Dataset],
        parts: Mapping[str, Any],
    ) -> None:
        shared = [dataset.for_sharing() for dataset in datasets]
        workers = cluster.workers
        self._cluster = cluster
        self._name = uuid.uuid4().hex
        self._paths = [path for paths, _ in shared for path in paths]
        work = opener, [fingerprint for _, fingerprint in shared]
        self._payload = cluster.ray.put(cluster.serialize(work, parts))
        cluster.check(self._paths, 1)
        # Queued tasks keep the workers busy, and make an autoscaling cluster grow.
        wanted = workers.max * workers.cpus if workers.max else 2 * cluster.room_for(1)
        self.concurrency = min(max(wanted, workers.min * workers.cpus, 1), _MAX_CONCURRENT_TASKS)
        self._task = cluster.ray.remote(num_cpus=1, max_retries=_RETRIES, **workers.options)(
            _task()
        )
        self._task_spec: tuple[int, Any] = (0, None)
        self._running = 0
        self._is_closed = False
        self._changed = threading.Condition()
        self._watchdog = Watchdog(_NOTICE_SECONDS)

    def blind_to(self, path: str) -> str | None:
        with self._call():
            problem = self._cluster.find_problem([path], 1)
        if problem is not None:
            return problem.message
        self._paths = [*self._paths, path]  # For nodes that join later.
        return None

    def warn(self, message: str) -> None:
        log.warning("%s", message)

    def begin(self, task_spec: bytes) -> None:
        with self._call():
            self._task_spec = self._task_spec[0] + 1, self._cluster.ray.put(task_spec)

    def run(self, task: bytes) -> bytes:
        ray = self._cluster.ray
        with self._call():
            sent = self._task.remote(
                self._name, [self._payload], self._paths, self._task_spec, task
            )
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
                node, result = answer.result()
            except ray.exceptions.RayError as error:
                raise Error(f"a task failed on Ray: {reason(error)}") from None
        if isinstance(result, tuple):
            raise NodeProblem.on(node_name(*node), result).as_error()
        self._watchdog.reset()
        return bytes(result)

    def _explain_wait(self) -> None:
        with self._changed:
            if not self._watchdog.overdue():
                return
        free = self._cluster.ray.available_resources().get("CPU", 0)
        log.warning(
            "no task has finished recently; Ray has %d CPUs that could run one, and %d free in all",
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
        """Cancels the running tasks, as after Ctrl-C."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._running, _CLOSE_SECONDS)


@contextlib.contextmanager
def tasks_on(
    executor: Workers, datasets: Sequence[Any], parts: Mapping[str, Any]
) -> Iterator[Tasks]:
    """The tasks of a job on `datasets`."""
    opener = _DatasetOpener(list(datasets))
    natives = opener()
    for native in natives:
        native.for_sharing()  # Rejects a dataset that cannot be shared, before connecting.
    with contextlib.closing(Tasks(Cluster(executor), opener, natives, parts)) as tasks:
        yield tasks


@dataclasses.dataclass
class _DatasetOpener:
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
