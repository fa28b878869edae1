"""How little an accelerator waits. It is a sleep, and so leaves the cores to the loader."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

from harness import Column, Figures

# A sleep usually overshoots by less than this, so the end of each step is spun out.
SPIN_SECONDS = 300e-6

COLUMNS = [
    Column("utilisation", "utilisation", ".1%", statistics.fmean),
    Column("worst round", "utilisation", ".1%", min),
    Column("late steps", "late", ".1%", statistics.fmean),
]


class Accelerator:
    """Its clock runs from when it is made."""

    def __init__(self, step_seconds: float) -> None:
        self.step_seconds = step_seconds
        self.steps = 0
        self.busy = 0.0
        self.started = time.perf_counter()

    def train(self, batches: Iterable[tuple[Any, Any]]) -> list[int]:
        """Takes a step for each batch, and returns the labels."""
        seen = []
        for _, labels in batches:
            started = time.perf_counter()
            seen += labels.tolist()
            time.sleep(max(started + self.step_seconds - SPIN_SECONDS - time.perf_counter(), 0))
            while (seconds := time.perf_counter() - started) < self.step_seconds:
                pass
            self.steps = self.steps + 1
            self.busy = self.busy + seconds
        return seen

    def figures(self) -> Figures:
        """`late` is the part of the utilisation by which steps overran, as when they waited for a
        core or for the GIL."""
        wall = time.perf_counter() - self.started
        late = self.busy - self.steps * self.step_seconds
        return {"utilisation": self.busy / wall, "late": late / wall}
