"""Measures the time that the loop waits at the start of epochs that were not prefetched."""

import time

# A smaller share of the loop's time does not justify a recommendation.
_MIN_SHARE = 0.05


class EpochStartup:
    def __init__(self) -> None:
        self._passes = 0
        self._first_start = self._last_start = 0.0
        # The wait in all passes but the first, which cannot be prefetched.
        self._lost = 0.0

    def begin(self, started: float) -> None:
        """Records a pass that was requested at `started` and has now begun."""
        self._first_start = self._first_start or started
        self._last_start = started
        self._passes += 1
        self.add_wait(started)

    def add_wait(self, since: float) -> None:
        """Records a wait for a pass to begin, or for its first batch."""
        if self._passes > 1:
            self._lost += time.perf_counter() - since

    def advice(self) -> list[str]:
        share = self._lost / max(self._last_start - self._first_start, self._lost, 1e-9)
        if share < _MIN_SHARE:
            return []
        return [
            f"starting each one afresh takes {share:.0%} of the loop's time; if your dataset and "
            "callables do not change between epochs, pass prefetch_next_epoch=True"
        ]
