"""A training-data loader: every sample once, deterministic, resumable and fast.

Example:
    >>> import feedline as fl
    >>> dataset = fl.from_arrays({"x": np.arange(6)})
    >>> for batch in fl.Loader(dataset, batch_size=3):
    ...     print(batch["x"])
    [0 1 2]
    [3 4 5]
"""

from feedline import ops, ray, recipes, video
from feedline._batch import Batch
from feedline._batching import Buckets, Pad
from feedline._caching import AutoCache
from feedline._callables import pure, rng
from feedline._combining import concat, mix, zip
from feedline._dataset import Dataset, Field
from feedline._errors import ArgumentError, Error, SampleError, SourceError, StateError
from feedline._loader import Loader
from feedline._native import VERSION as _VERSION
from feedline._opening import from_sql, open
from feedline._preparing import dedup, gc, pack, reshard, statistics, verify
from feedline._shuffle import BlockShuffle
from feedline._sources import from_arrays, from_python
from feedline._statistics import FieldStatistics, Statistics

__version__: str = _VERSION

__all__ = [
    "ArgumentError",
    "AutoCache",
    "Batch",
    "BlockShuffle",
    "Buckets",
    "Dataset",
    "Error",
    "Field",
    "FieldStatistics",
    "Loader",
    "Pad",
    "SampleError",
    "SourceError",
    "StateError",
    "Statistics",
    "concat",
    "dedup",
    "from_arrays",
    "from_python",
    "from_sql",
    "gc",
    "mix",
    "open",
    "ops",
    "pack",
    "pure",
    "ray",
    "recipes",
    "reshard",
    "rng",
    "statistics",
    "verify",
    "video",
    "zip",
]

# Tracebacks and pickles should name the public module, so that private modules can move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
