"""How fast a loader is when nothing else holds it back."""

import time

from harness import Column, Contender, Figures, Settings, cpu_seconds, memory

MIN_SECONDS = 2.0
MEMORY_INTERVAL_SECONDS = 0.1

COLUMNS = [
    Column("samples/s", "rate", ",.0f"),
    Column("CPU us/sample", "cpu_us", ",.2f"),
    Column("first batch ms", "first_batch_ms", ",.1f"),
    Column("MB", "memory_mb", ",.0f"),
]


def measure(
    shape: tuple[int, ...], contender: Contender, settings: Settings, dtype: str = "float32"
) -> Figures:
    """A first epoch gives the start-up time and the memory; later ones give the speed.

    The first batch must have `dtype` and a shape that begins as `shape`, so all do the same job.
    """
    build = contender.prepare(settings)
    before = memory()

    started = time.perf_counter()
    epochs = build()
    batches = iter(epochs())
    images, labels = next(batches)
    first_batch = time.perf_counter() - started
    found = tuple(images.shape)[: len(shape)], str(images.dtype).removeprefix("torch."), len(labels)
    if found != (shape, dtype, shape[0]):
        raise RuntimeError(f"its first batch is {found}")
    del images
    peak = memory()
    checked = time.perf_counter()
    for _ in batches:
        if time.perf_counter() - checked > MEMORY_INTERVAL_SECONDS:
            peak = max(peak, memory())
            checked = time.perf_counter()

    samples = 0
    cpu = cpu_seconds()
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < MIN_SECONDS:
        for _, labels in epochs():
            samples += len(labels)
    cpu = cpu_seconds() - cpu
    return {
        "rate": samples / seconds,
        "cpu_us": 1e6 * cpu / samples,
        "first_batch_ms": 1e3 * first_batch,
        "memory_mb": max(peak - before, 0) / 1e6,
    }
