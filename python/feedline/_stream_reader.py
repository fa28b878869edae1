"""Reads one pass of an iterable, and passes this rank's items to the workers."""

import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from feedline import _native, _pickling
from feedline._errors import ArgumentError, SourceError, log
from feedline._rng import PrivateRng
from feedline._stream import ItemBuffer
from feedline._values import copy_containers
from feedline._watchdog import Watchdog

_STEPS_AHEAD = 8
# The training thread reads this far ahead, and further only while it must wait anyway.
_MIN_STEPS_AHEAD = 3
_STALL_SECONDS = 30
_INTERRUPTED = (
    "the iterable was interrupted and cannot go on; "
    "to resume, call loader.load_state_dict(loader.state_dict()) and iterate again"
)


class Sharding(NamedTuple):
    batch_size: int
    rank: int
    world_size: int
    last: str


class Step(NamedTuple):
    positions: list[int]
    valid: list[bool]
    # The position after it, over all ranks.
    end: int


def _shard(
    source: Iterable[Any], start: int, sharding: Sharding
) -> Iterator[tuple[Step, list[Any]]]:
    """As in a plan, position p goes to rank p mod world_size, and every rank has every step."""
    size, rank, world_size, last = sharding
    numbered = enumerate(itertools.islice(source, start, None), start)
    while True:
        rows: list[tuple[int, Any]] = []
        spare = []
        end = 0
        for position, item in itertools.islice(numbered, size * world_size):
            # The iterable may reuse its buffers for the next item.
            if position % world_size == rank:
                rows.append((position, copy_containers(item)))
            elif not end:
                spare.append((position, copy_containers(item)))
            end = position + 1
        if not end or (last == "drop" and end - start < size * world_size):
            return
        missing = size - len(rows) if last == "pad" else int(not rows)
        valid = [True] * len(rows) + [False] * missing
        rows += itertools.islice(itertools.cycle(rows or spare), missing)
        yield Step([position for position, _ in rows], valid, end), [item for _, item in rows]
        start = end


class Reader:
    def __init__(
        self,
        source: Iterable[Any],
        start: int,
        sharding: Sharding,
        feed: _native.Feed,
        buffer: ItemBuffer,
        generators: PrivateRng | None,
        reads_ahead: bool,
    ) -> None:
        """With `generators`, the training thread reads, with those random states swapped in.

        Without, a background thread reads, and shares the training loop's generators.
        """
        self.start = start
        self._steps = _shard(self._until_stopped(source), start, sharding)
        self._feed = feed
        self._items = buffer.items
        # Each step, and finally None or the exception that ended the pass.
        self._read: queue.SimpleQueue[Step | BaseException | None] = queue.SimpleQueue()
        self._due: list[Step | BaseException | None] = []
        self._room = threading.Semaphore(_STEPS_AHEAD)
        self._pushing = threading.Lock()
        self._private_rng = generators
        self._reads_ahead = reads_ahead
        self._stopped = False
        self._has_more = True
        self._thread: threading.Thread | None = None

    def due(self) -> Step | None:
        """The next step, whose items have been sent to the workers."""
        if self._private_rng is not None:
            with self._private_rng:
                while self._has_more and self._wants_step():
                    self._has_more = self._read_step()
        elif self._thread is None:
            self._thread = threading.Thread(None, self._read_all, "feedline-read", daemon=True)
            self._thread.start()
        watchdog = Watchdog(_STALL_SECONDS)
        while not self._due:
            try:
                self._due.append(self._read.get(timeout=watchdog.seconds_left()))
            except queue.Empty:
                if waited := watchdog.overdue():
                    log.warning("the iterable has not given a batch's items for %d s", waited)
        if isinstance(step := self._due[0], BaseException):
            raise step
        return step

    def advance(self, step: Step) -> None:
        for position in step.positions:
            self._items.pop(position, None)
        self._due.clear()
        self._room.release()

    def fail(self, error: BaseException) -> None:
        self._due[:] = [error]

    def stop(self) -> None:
        self._stopped = True
        self._room.release()
        if self._pushing.acquire(timeout=1):  # In a forked child, its owner may be gone.
            self._pushing.release()

    def join(self) -> None:
        """After `stop`, waits until the iterable is no longer being read."""
        watchdog = Watchdog(_STALL_SECONDS)
        while self._thread is not None and self._thread.is_alive():
            self._thread.join(watchdog.seconds_left())
            if watchdog.overdue():
                log.warning("the iterable is still busy with an item of the last pass")
        self._steps = iter(())

    def _until_stopped(self, source: Iterable[Any]) -> Iterator[Any]:
        for item in source:
            if self._stopped:
                return
            yield item

    def _wants_step(self) -> bool:
        steps = len(self._due) + self._read.qsize()
        if not self._reads_ahead:
            return steps == 0
        return steps < (_MIN_STEPS_AHEAD if self._feed.is_ready() else _STEPS_AHEAD)

    def _read_all(self) -> None:
        while self._room.acquire() and not self._stopped and self._read_step():
            pass

    def _read_step(self) -> bool:
        """Reads one step, and returns whether there may be more."""
        try:
            step, items = next(self._steps, (None, []))
            if step is not None:
                self._push(step, items)
        except KeyboardInterrupt:
            self._has_more = False
            self._read.put(SourceError(_INTERRUPTED))
            raise
        except BaseException as error:
            self._read.put(error)
            return False
        self._read.put(step)
        return step is not None

    def _push(self, step: Step, items: list[Any]) -> None:
        keys = []
        if self._feed.process_pool() is None:
            self._items.update(zip(step.positions, items, strict=True))
        else:
            try:
                keys = [_pickling.dump_object(item) for item in items]
            except Exception as error:
                raise ArgumentError(
                    f"a worker process needs items that can be pickled, but {error}; "
                    "if your callables are thread-safe, pass executor='thread'"
                ) from error
        with self._pushing:
            if not self._stopped:
                self._feed.push(0, step.positions, keys, False, [])
