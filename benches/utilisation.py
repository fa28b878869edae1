"""How little an accelerator waits. It is a sleep, and so leaves the cores to the loader."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

from harness import Column, Figures

# A sleep overshoots by up to this much, so the end of each step is spun out.
SPIN_SECONDS = 300e-6

COLUMNS = [
    Column("utilisation", "utilisation", ".1%", statistics.fmean),
    Column("worst round", "utilisation", ".1%", min),
]


def train(batches: Iterable[tuple[Any, Any]], step_seconds: float) -> list[int]:
    """Takes a step for each batch, and returns the samples' numbers."""
    numbers = []
    for _, labels in batches:
        step_ends = time.perf_counter() + step_seconds
        numbers += labels.tolist()
        time.sleep(max(step_ends - SPIN_SECONDS - time.perf_counter(), 0))
        while time.perf_counter() < step_ends:
            pass
    return numbers


def figures(steps: int, step_seconds: float, started: float) -> Figures:
    """Whatever makes a step end late, such as a wait for the GIL, counts against the loader."""
    return {"utilisation": steps * step_seconds / (time.perf_counter() - started)}
