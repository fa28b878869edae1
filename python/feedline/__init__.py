"""Feedline feeds training jobs: every sample once, reproducible, resumable, and fast."""

from feedline import ops, recipes
from feedline._batch import Batch
from feedline._callables import pure, rng
from feedline._dataset import Dataset, Field
from feedline._errors import ArgumentError, Error, SampleError, SourceError, StateError
from feedline._loader import Loader
from feedline._native import VERSION as _VERSION
from feedline._sources import concat, from_arrays, from_python, open

__version__: str = _VERSION

__all__ = [
    "ArgumentError",
    "Batch",
    "Dataset",
    "Error",
    "Field",
    "Loader",
    "SampleError",
    "SourceError",
    "StateError",
    "concat",
    "from_arrays",
    "from_python",
    "open",
    "ops",
    "pure",
    "recipes",
    "rng",
]

# Tracebacks and pickles should name the public home, so that private modules can move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
