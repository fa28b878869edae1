"""Loads quick batches on the training thread, and seeds only the generators that they draw from.

Seeding three generators takes longer than a small sample. The first batch of a pass seeds them all.
Later ones seed those that it used, and those that the dataset's code names. If a library then draws
from another, the batch is loaded again, so that it is as if all had been seeded all along.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from feedline import _callables, _draws
from feedline.torch._fetching import Fetcher, NoSample, annotate_item_error, collate_seed

# Beside slower samples, seeding costs too little to risk loading one twice.
_MAX_SAMPLE_SECONDS = 500e-6
# The dataset is searched for generators of its own after batches 1, 8, 64 and so on.
_SEARCH_FACTOR = 8
_STATE_READERS = ("initial_seed", "get_state", "getstate")


class _Observer:
    """Runs seeded user code, and notes which generators it uses."""

    def __init__(self, watched: dict[str, _draws.Watched]) -> None:
        self.unused = dict(watched)
        self.seconds = 0.0
        self._has_traced = False

    def __call__(self, function: Callable[[Any], Any], argument: Any) -> Any:
        before = {name: each.save() for name, each in self.unused.items()}
        started = time.perf_counter()
        result = function(argument) if self._has_traced else self._traced(function, argument)
        self.seconds += time.perf_counter() - started
        self.unused = {
            name: each for name, each in self.unused.items() if each.save() == before[name]
        }
        if _callables.has_used_rng():
            self.unused.clear()
        return result

    def _traced(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Looks for calls such as `torch.initial_seed()`, which use a seed but change no state."""

        def trace(frame: Any, event: str, called: Any) -> None:
            if event == "c_call" and getattr(called, "__name__", None) in _STATE_READERS:
                self.unused.clear()

        self._has_traced = True
        if sys.getprofile() is not None:
            self.unused.clear()
            return function(argument)
        sys.setprofile(trace)
        try:
            return function(argument)
        finally:
            sys.setprofile(None)


class LazySeeding:
    def __init__(self, fetcher: Fetcher, get: Callable[[Any], Any]) -> None:
        """`get` returns the dataset's item for a key."""
        self._fetcher = fetcher
        self._get = get
        self._watched = _draws.watch_globals()
        self._observer: _Observer | None = _Observer(self._watched)
        # None if every generator must be seeded.
        self._used: list[_draws.Watched] | None = None
        self._unused: list[_draws.Watched] = []
        self._batches = 0
        self._next_search = _SEARCH_FACTOR

    def batch(self, keys: list[Any], seeds: Callable[[], list[int]], samples: int) -> Any:
        self._batches += 1
        if self._observer is not None:
            return self._observe(self._observer, keys, seeds(), samples)
        if self._used is None or keys[0] is NoSample:
            return self._fetcher.batch(keys, seeds())
        used = [each.save() for each in self._used]
        unused = [each.save() for each in self._unused]
        error = None
        with _callables.RngProbe() as probe:
            try:
                batch = self._load(keys, seeds, self._used)
            except Exception as raised:
                error = raised
            finally:
                for each, state in zip(self._used, used, strict=True):
                    each.restore(state)
        if (
            probe.was_used
            or unused != [each.save() for each in self._unused]
            or self._holds_generator()
        ):
            for each, state in zip(self._unused, unused, strict=True):
                each.restore(state)
            self._used = None
            return self._fetcher.batch(keys, seeds())
        if error is not None:
            raise error
        return batch

    def _load(
        self, keys: list[Any], seeds: Callable[[], list[int]], used: list[_draws.Watched]
    ) -> Any:
        get = self._get
        items = []
        try:
            if used:
                for key, seed in zip(keys, own_seeds := seeds(), strict=True):
                    for each in used:
                        each.seed(seed)
                    items.append(get(key))
            else:
                for key in keys:
                    items.append(get(key))
        except Exception as error:
            annotate_item_error(error, key)
            raise
        for each in used:
            each.seed(collate_seed(own_seeds[0]))
        return self._fetcher.collate(items, keys, None)

    def _observe(self, observer: _Observer, keys: list[Any], seeds: list[int], samples: int) -> Any:
        self._observer = None
        seeder = self._fetcher.seeder
        seeder.observer = observer
        try:
            batch = self._fetcher.batch(keys, seeds)
        finally:
            seeder.observer = None
        is_quick = observer.seconds < _MAX_SAMPLE_SECONDS * samples
        for name in _draws.mentioned(*seeder.user_objects) if is_quick and observer.unused else ():
            observer.unused.pop(name, None)
        if is_quick and observer.unused and not seeder.holds_generators and keys[0] is not NoSample:
            self._unused = list(observer.unused.values())
            self._used = [each for each in self._watched.values() if each not in self._unused]
        return batch

    def _holds_generator(self) -> bool:
        if self._batches < self._next_search:
            return False
        self._next_search *= _SEARCH_FACTOR
        return self._fetcher.seeder.search_again()
