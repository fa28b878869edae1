"""Helpers for tests on a Ray cluster. Transforms are closures, so nodes need not import them."""

import contextlib
import itertools
import runpy
import time

import pytest

import feedline as fl
from support import ROOT, frozen, wait_until

local_ray = runpy.run_path(str(ROOT / "benches/local_ray.py"))
# They share one cluster, and so one process. Ray leaves its log files open, and warns a lot.
ON_RAY = [
    pytest.mark.heavy,
    pytest.mark.xdist_group("ray"),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def on_ray(test):
    for mark in [*ON_RAY, pytest.mark.usefixtures("ray_cluster")]:
        test = mark(test)
    return test


def sleeping(seconds):
    def sleep(sample):
        time.sleep(seconds)
        return sample | {"random_value": fl.rng().random()}

    return sleep


def remote(loader):
    return loader.stats()["remote"]


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def epochs(loader, count=1):
    return [frozen(batch) for _ in range(count) for batch in loader]


def until(condition, batches):
    """The batches that come until `condition` holds. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        yield next(batches)


@contextlib.contextmanager
def extra_node(cluster, cpus=1, **options):
    """Only workers that ask for the resource `extra` are sure to run on it."""
    import ray

    node = local_ray["add_node"](cluster, cpus, 100 << 20, resources={"extra": 100}, **options)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node)
        # Until Ray knows that it is gone, the next test's workers would be sent there.
        wait_until(
            lambda: not any("extra" in own["Resources"] for own in ray.nodes() if own["Alive"])
        )
