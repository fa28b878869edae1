"""Samples of uneven cost. `__getitem__` sleeps, which stands for more cores than there are."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
import utilisation
from harness import Contender, Epochs, Figures, Settings, Workload

WORKERS = 12
# The step leaves the workers this much to spare.
HEADROOM = 1.15
VALUES = 256
SAMPLE_BYTES = 4 * VALUES + 8


class Sleepy:
    """A map-style dataset, with the batch size and the buffer that all contenders get."""

    def __init__(self, costs: Any, batch: int, buffer: int, seed: int) -> None:
        self.costs = costs.tolist()
        self.batch = batch
        self.buffer = buffer
        self.seed = seed

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        time.sleep(self.costs[index])
        return np.zeros(VALUES, np.float32), index

    def orders(self) -> Iterator[list[int]]:
        rng = np.random.default_rng(self.seed)
        return (rng.permutation(len(self)).tolist() for _ in itertools.count())


class Shape(NamedTuple):
    costs: Callable[[np.random.Generator], Any]
    batch: int
    epochs: int = 1
    unmeasured_epochs: int = 0
    # In batches: as torch's DataLoader has at its default of two for each worker.
    buffer: int = 2 * WORKERS


def speech(rng: np.random.Generator) -> Any:
    return 0.005 + 0.1 * (rng.random(24 * 144) < 0.2)


def heavy_tail(rng: np.random.Generator) -> Any:
    count = 24 * 336
    return np.where(rng.random(count) < 0.01, 0.5, rng.lognormal(np.log(0.005), 0.5, count))


def volumes(rng: np.random.Generator) -> Any:
    return rng.lognormal(np.log(0.05), 1, 168)


def measure(shape: Shape, contender: Contender, settings: Settings) -> Figures:
    costs = settings.time_scale * shape.costs(np.random.default_rng(settings.seed))
    step = HEADROOM * shape.batch * costs.mean() / WORKERS
    build = contender.prepare(Sleepy(costs, shape.batch, shape.buffer, settings.seed))
    accelerator = utilisation.Accelerator(step)
    epochs = build()
    delivered = []
    for _ in range(shape.unmeasured_epochs):
        delivered.append(accelerator.train(epochs()))
        accelerator = utilisation.Accelerator(step)
    delivered += [accelerator.train(epochs()) for _ in range(shape.epochs)]
    figures = accelerator.figures()
    if any(sorted(numbers) != list(range(len(costs))) for numbers in delivered):
        raise RuntimeError("an epoch did not have every sample once")
    return figures


def feedline(
    data: Sleepy, in_order: bool, first_come: bool = False, **opt_ins: Any
) -> Callable[[], Epochs]:
    os.environ["_FEEDLINE_FIRST_COME"] = str(int(first_come))
    dataset = fl.from_python(data, fields=["x", "number"])
    options = {"shuffle": True, "seed": data.seed, "in_order": in_order, "workers": WORKERS}

    def build() -> Epochs:
        memory = data.buffer * data.batch * SAMPLE_BYTES
        loader = fl.Loader(dataset, data.batch, memory=memory, **options, **opt_ins)
        return lambda: ((batch["x"], batch["number"]) for batch in loader)

    return build


def torch_loader(data: Sleepy, in_order: bool, kind: Any = None) -> Callable[[], Epochs]:
    """Its buffer is at least a batch for each worker."""
    import torch

    torch.manual_seed(data.seed)
    workers = {"num_workers": WORKERS, "prefetch_factor": max(data.buffer // WORKERS, 1)}
    workers |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader = functools.partial(kind or torch.utils.data.DataLoader, shuffle=True, in_order=in_order)
    return lambda: loader(data, data.batch, **workers).__iter__


def collate(samples: list[tuple[Any, int]]) -> tuple[Any, Any]:
    return np.stack([x for x, _ in samples]), np.array([number for _, number in samples])


def torchdata_unordered(data: Sleepy) -> Callable[[], Epochs]:
    """Samples on threads, batched as they finish."""
    from torchdata import nodes

    def epoch(orders: Iterator[list[int]]) -> Iterator[tuple[Any, Any]]:
        numbers = nodes.IterableWrapper(next(orders))
        samples = nodes.ParallelMapper(numbers, data.__getitem__, WORKERS, in_order=False)
        batches = nodes.Prefetcher(nodes.Batcher(samples, data.batch), data.buffer - 1)
        return map(collate, nodes.Loader(batches))

    return lambda: functools.partial(epoch, data.orders())


def spdl_in_order(data: Sleepy) -> Callable[[], Epochs]:
    """A deep window of samples, which runs on from each epoch into the next."""
    from spdl.pipeline import PipelineBuilder

    def build() -> Epochs:
        window = {"concurrency": (data.buffer - 2) * data.batch, "output_order": "input"}
        pipeline = (
            PipelineBuilder()
            .add_source(itertools.chain.from_iterable(data.orders()))
            .pipe(data.__getitem__, executor=ThreadPoolExecutor(WORKERS), **window)
            .aggregate(data.batch)
            .add_sink(2)
            .build(num_threads=1)
        )
        pipeline.start()
        return lambda: (collate(pipeline.get_item()) for _ in range(len(data) // data.batch))

    return build


OUT_OF_ORDER = Contender("Feedline, out of order", (), functools.partial(feedline, in_order=False))
IN_ORDER = Contender("Feedline, in order", (), functools.partial(feedline, in_order=True))
FIRST_COME = Contender(
    "Feedline, first come", (), functools.partial(feedline, in_order=True, first_come=True)
)
on_threads = functools.partial(feedline, executor="thread", prefetch_next_epoch=True)
OPTED_IN = [
    Contender("Feedline, threads, out of order", (), functools.partial(on_threads, in_order=False)),
    Contender("Feedline, threads, in order", (), functools.partial(on_threads, in_order=True)),
]
ORDERED_PEERS = [
    Contender("torch", ("torch",), functools.partial(torch_loader, in_order=True)),
    Contender("SPDL, in order", ("spdl.pipeline",), spdl_in_order),
]
ALL = [
    OUT_OF_ORDER,
    IN_ORDER,
    *OPTED_IN,
    *ORDERED_PEERS,
    Contender("torch, out of order", ("torch",), functools.partial(torch_loader, in_order=False)),
    Contender("torchdata, out of order", ("torchdata.nodes",), torchdata_unordered),
]


def workload(name: str, costs: str, shape: Shape, contenders: list[Contender]) -> Workload:
    description = f"{costs}; batch {shape.batch}, {WORKERS} workers, a buffer of {shape.buffer}"
    return Workload(
        name, description, functools.partial(measure, shape), utilisation.COLUMNS, contenders
    )


TAIL = "lognormal around 5 ms, and one in 100 at 500 ms"
WORKLOADS = [
    workload("speech", "5 ms, and 105 ms for a fifth", Shape(speech, 24), ALL),
    workload("heavy-tail", TAIL, Shape(heavy_tail, 24), ALL),
    workload(
        "heavy-tail-again",
        f"the second epoch of {TAIL}",
        Shape(heavy_tail, 24, unmeasured_epochs=1, buffer=8),
        [IN_ORDER, OPTED_IN[1], FIRST_COME, *ORDERED_PEERS],
    ),
    workload("volumes", "10 epochs of 168, lognormal around 50 ms", Shape(volumes, 2, 10), ALL),
]
