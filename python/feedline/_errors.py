"""The exceptions, and the log."""

import logging

log = logging.getLogger("feedline")


class Error(Exception):
    """The base of every error that Feedline raises."""


class ArgumentError(Error, ValueError):
    """A wrong argument, or ops that cannot follow one another."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index beyond a dataset, or a step beyond an epoch."""


class UnknownKeyError(ArgumentError, KeyError):
    """A key that no sample has."""

    __str__ = Exception.__str__


class UnsizedError(ArgumentError, TypeError):
    """A length or a sample by number, asked of something that can only be iterated."""


class SourceError(Error):
    """Data that cannot be opened as a dataset."""


class NotFoundError(SourceError, FileNotFoundError):
    """A path that does not exist."""


class StateError(Error, ValueError):
    """A saved state that does not fit the loader."""


class SampleError(Error):
    """A sample that could not be made. A callable's exception is its `__cause__`.

    Attributes:
        key: The sample's key, such as its path within an image folder.
        index: The sample's index in the dataset.
        op: The op or callable that failed, or `"read"`.
    """

    # With defaults, since torch's DataLoader makes a worker's exception again from its message.
    def __init__(self, message: str, key: str = "", index: int = -1, op: str = "") -> None:
        super().__init__(message)
        self.key = key
        self.index = index
        self.op = op
