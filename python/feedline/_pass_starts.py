"""The time that a loop loses at the start of each pass, when nothing was prefetched for it."""

import time

# A smaller share of the loop's time is not worth an option.
_MIN_SHARE = 0.05


class PassStarts:
    def __init__(self) -> None:
        self._passes = 0
        self._first_start = self._last_start = 0.0
        # The seconds lost in all passes but the first, which nothing could have prefetched.
        self._lost = 0.0

    def begin(self, started: float) -> None:
        """A pass was asked for at `started`, and has now begun."""
        self._first_start = self._first_start or started
        self._last_start = started
        self._passes += 1
        self.add_wait(started)

    def add_wait(self, since: float) -> None:
        """The loop has waited for a pass, or for its first batch."""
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
