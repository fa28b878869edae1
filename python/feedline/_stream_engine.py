"""Tracks the epochs and the position of a loader over a streaming dataset."""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from feedline import _native
from feedline._errors import (
    ArgumentError,
    Error,
    SourceError,
    StateError,
    UnsizedError,
    explain_line,
)
from feedline._first_items import FirstItems
from feedline._output import Output
from feedline._rng import PrivateRng, branch_globals, seed_globals
from feedline._stream import ItemBuffer, Stream, requires_map_style
from feedline._stream_reader import Reader, Sharding, Step

_VERSION = 1
_UNSUPPORTED = {
    "shuffle": "none",
    "balance": None,
    "buckets": None,
    "repeats": 1,
    "on_error": "raise",
    "timeout": None,
    "record": None,
    "replay": None,
}


class StreamEngine:
    """Has the interface of `_native.Loader`, for a Python iterable."""

    def __init__(
        self,
        stream: Stream,
        buffer: ItemBuffer,
        dataset: _native.Dataset,
        options: dict[str, Any],
        on_threads: bool,
        has_own_data: bool,
    ) -> None:
        for name, allowed in _UNSUPPORTED.items():
            if options[name] != allowed:
                raise requires_map_style("Buckets" if name == "buckets" else f"{name}=")
        planned = _native.Loader(dataset, json.dumps(options), None, None)  # It checks the rest.
        self._rank = planned.rank()
        self._world_size = planned.world_size()
        feed = {name: options[name] for name in ("workers", "memory")}
        feed |= {"placement": options["executor"], "overtaking": 0, "front": "iterable"}
        self._monitor = planned.monitor()
        self._feed = _native.Feed(dataset, json.dumps(feed), self._monitor)
        self._source = stream.source
        self._buffer = buffer
        self._options = options
        self._epoch = self._position = self._previous = 0
        self._stopped: Reader | None = None
        self._reading: Reader | None = None
        self._notices: list[tuple[str, bool]] = []
        self._was_read = self._closed = False
        self._reads_on_thread = on_threads and options["workers"] != 0
        # The number of batches that the latest pass yielded, and whether the last is repeated.
        self._batches = 0
        self._repeats_last = False
        self._last: Any = None
        self._has_own_data = has_own_data
        self._has_transforms = stream.has_transforms
        self._follows_peek = self._is_epoch_chosen = False
        self.first_items = FirstItems(options["batch_size"], self._world_size)

    def begin(self) -> Reader:
        self._check_open()
        self._leave_pass()
        if self._was_read and isinstance(self._source, Iterator):
            raise SourceError(
                f"a {type(self._source).__name__} can be read only once; for more passes, give "
                "from_python an object whose __iter__ starts afresh"
            )
        if self._stopped is not None:  # Two readers at once could share a file or a cursor.
            self._stopped.join()
        self._previous = self._position
        if callable(set_epoch := getattr(self._source, "set_epoch", None)):
            set_epoch(self._epoch)
        if not self._options["prefetch_next_epoch"] and self._stopped is not None:
            self._feed.renew_workers()
        self._feed.begin(self._options["seed"], self._epoch)
        self._monitor.begin_pass(self._epoch)
        options = self._options
        self._buffer.items = {}
        sharding = Sharding(options["batch_size"], self._rank, self._world_size, options["last"])
        reads_ahead = self._has_transforms and options["workers"] != 0
        source = self.first_items.watch(self._source)
        self._reading = Reader(
            source,
            self._position,
            sharding,
            self._feed,
            self._buffer,
            self._private_rng(),
            reads_ahead,
        )
        return self._reading

    def _private_rng(self) -> PrivateRng | None:
        """The state of the global random generators that the iterable uses in this epoch."""
        if self._reads_on_thread:
            return None
        if self._has_own_data:  # Only the program knows which ranks should share seeds.
            return PrivateRng(functools.partial(branch_globals, self._epoch))
        # An iterable that shuffles itself must do so alike on every rank.
        seed = _native.mix_seeds([self._options["seed"], self._epoch])
        return PrivateRng(functools.partial(seed_globals, seed))

    def _leave_pass(self) -> None:
        """Moves to where the next pass begins, as the native loader does."""
        is_peek = self._batches == 1
        restarts = self._is_epoch_chosen or (is_peek and not self._follows_peek)
        if self._reading is not None and (restarts or not self._batches):
            self._move_to(self._epoch, self._reading.start)
        elif self._reading is not None:
            self._move_to(self._epoch + 1, 0)
        self._follows_peek = is_peek if self._batches else self._follows_peek
        self._batches = 0
        self._is_epoch_chosen = False

    def next(self, reading: Reader, output: Output, notify: Callable[[], None]) -> Any:
        self._check_open()
        if reading is not self._reading:
            return None
        self._was_read = True
        if self._repeats_last:
            self._repeats_last = False
            return self._yield(*self._last)
        asked = time.perf_counter()
        self._monitor.begin_wait()
        if (step := reading.due()) is None:
            self._move_to(self._epoch + 1, 0)
            return None
        self._monitor.add_source_wait(time.perf_counter() - asked)

        def pass_on(reports: list[str], _: object) -> None:
            self._notices += [(report, True) for report in reports]
            notify()

        batch: Any = (self._feed.next(output, pass_on, math.inf) or (0, None))[1]
        if isinstance(batch, BaseException):
            reading.fail(batch)
            raise batch
        self._last = (batch, step, output)
        self._repeats_last = True
        reading.advance(step)
        self._repeats_last = False
        return self._yield(batch, step, output)

    def _yield(self, batch: Any, step: Step, output: Output) -> Any:
        self._previous = self._position
        self._position = step.end
        self._batches += 1
        self._is_epoch_chosen = False
        wrap = output.wrap or np.asarray
        indices = wrap(np.array(step.positions))
        valid = wrap(np.array(step.valid))
        return batch, indices, valid, step.positions[0]

    def take_back(self, reading: Reader, received: int) -> None:
        if reading is self._reading and self._batches > received:
            self._position = self._previous
            self._batches = received
            self._repeats_last = True

    def take_ahead(self, output: Output) -> None:
        return None

    def take_notices(self) -> list[tuple[str, bool]]:
        notices = self._notices
        self._notices = []
        return notices

    def pool_with_vacancies(self) -> _native.WorkerProcesses | None:
        return None if self._reading is None else self._feed.process_pool()

    def steps(self) -> NoReturn:
        raise UnsizedError("a loader of an iterable has no length, and no random access to batches")

    def batch_at(self, *args: Any) -> NoReturn:
        self.steps()

    def steps_left(self, reading: Reader) -> int:
        return 0

    def rank(self) -> int:
        return self._rank

    def world_size(self) -> int:
        return self._world_size

    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        self._is_epoch_chosen = True
        if epoch != self._epoch:
            self._move_to(epoch, 0)

    def state(self) -> str:
        return json.dumps(self._state(self._position))

    def state_before_last_batch(self) -> dict[str, Any]:
        return self._state(self._position if self._reading is None else self._previous)

    def _state(self, position: int) -> dict[str, Any]:
        seed = self._options["seed"]
        return {
            "iterable_version": _VERSION,
            "seed": seed,
            "epoch": self._epoch,
            "position": position,
        }

    def load_state(self, text: str) -> None:
        states = json.loads(text)
        state = states[0] if isinstance(states, list) and states else states
        names = ("iterable_version", "seed", "epoch", "position")
        numbers = [state.get(name) if isinstance(state, dict) else None for name in names]
        if not all(type(number) is int and 0 <= number < 1 << 64 for number in numbers):
            raise StateError("this is not the state of a Feedline loader of an iterable")
        if state["iterable_version"] > _VERSION:
            raise StateError("this state is from a newer Feedline; upgrade to read it")
        if isinstance(states, list) and any(other != state for other in states):
            raise StateError("the states of the ranks differ; save every rank at one step")
        if state["seed"] != self._options["seed"]:
            raise StateError(f"the state has seed={state['seed']}, but this loader has another")
        self._move_to(state["epoch"], state["position"])

    def check_batch_size(self, batch_size: int) -> NoReturn:
        raise ArgumentError("an iterable is read ahead in batches, so their size cannot change")

    def set_batch_size(self, batch_size: int) -> None:
        if batch_size != self._options["batch_size"]:
            self.check_batch_size(batch_size)

    def monitor(self) -> _native.Monitor:
        return self._monitor

    def explain(self) -> str:
        data = f"the items of a {type(self._source).__name__}, which one thread reads in order"
        plan = f"rank {self._rank} of {self._world_size}; every rank reads all, and keeps its own"
        rest = f"{self._feed.explain(True)}\n{self._monitor.explain()}"
        return "\n".join([explain_line("Data", data), explain_line("Plan", plan), rest])

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._feed.close()

    def __del__(self) -> None:
        if hasattr(self, "_closed"):
            self.close()

    def __repr__(self) -> str:
        return f"Loader(the items of a {type(self._source).__name__}, epoch {self._epoch})"

    def _move_to(self, epoch: int, position: int) -> None:
        self._stop()
        self._epoch = epoch
        self._position = position

    def _stop(self) -> None:
        if self._reading is not None:
            self._reading.stop()
            self._monitor.end_wait(None)
            self._stopped = self._reading
        self._reading = None
        self._last = None
        self._repeats_last = False

    def _check_open(self) -> None:
        if self._closed:
            raise Error("the loader is closed; make a new one")
