"""Decides when a long wait deserves a warning."""

import time

# A wait is reported again each time it has lasted this many times longer.
_BACKOFF = 5


class Watchdog:
    """Times one wait, from its creation or its last `reset`. The caller polls it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.reset()

    def reset(self) -> None:
        self._started = time.monotonic()
        self._limit = self._seconds

    def seconds_left(self) -> float:
        """The time until the next warning is due."""
        return max(self._started + self._limit - time.monotonic(), 0)

    def overdue(self) -> float | None:
        """The seconds waited so far if a warning is due now, and otherwise None."""
        waited = time.monotonic() - self._started
        if waited < self._limit:
            return None
        self._limit = _BACKOFF * waited
        return waited
