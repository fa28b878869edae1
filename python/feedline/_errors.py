"""Exceptions, the logger, and the formatting of text for a terminal."""

import logging

# Control characters other than tab and newline, and the bidirectional overrides.
_CONTROLS = [
    range(0x09),
    range(0x0B, 0x20),
    range(0x7F, 0xA0),
    range(0x202A, 0x202F),
    range(0x2066, 0x206A),
]
_ESCAPES = {code: f"\\u{code:04x}" for codes in _CONTROLS for code in codes}


def explain_line(title: str, text: str) -> str:
    """One line of `explain()`, aligned with those that the engine writes."""
    return f"{title:8}{text}"


def printable(text: str) -> str:
    """Escapes `text` so that names from the data cannot control a terminal."""
    return text.translate(_ESCAPES)


def _escape_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := printable(message)) != message:
        record.msg = safe
        record.args = ()
    return True


log = logging.getLogger("feedline")
log.addFilter(_escape_record)


class Error(Exception):
    """The base of every error that Feedline raises."""

    def __str__(self) -> str:
        # KeyError's own would put the message in quotes.
        return printable(Exception.__str__(self))


class ArgumentError(Error, ValueError):
    """An invalid argument, or an invalid sequence of ops."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index beyond the end of a dataset, or a step beyond the end of an epoch."""


class UnknownKeyError(ArgumentError, KeyError):
    """A key that no sample has."""


class UnsizedError(ArgumentError, TypeError):
    """A length or random access was requested from a streaming dataset."""


class SourceError(Error):
    """Data that cannot be opened as a dataset."""


class NotFoundError(SourceError, FileNotFoundError):
    """A path that does not exist."""


class StateError(Error, ValueError):
    """A saved state that does not match the loader."""


class SampleError(Error):
    """A sample failed to load. If a callable raised, that exception is the `__cause__`.

    Attributes:
        key: The sample's key, such as its path within an image folder.
        index: The sample's index in the dataset.
        op: The op or callable that failed, or `"read"`.

    Example:
        >>> dataset = fl.from_arrays({"image": [b"not an image"]}).map(fl.ops.DecodeImage())
        >>> try:
        ...     dataset[0]
        ... except fl.SampleError as error:
        ...     print(error.op, error.index)
        DecodeImage 0
    """

    # What went wrong, without the op and the sample. The engine sets it.
    _reason: str | None = None

    # The defaults let torch's DataLoader rebuild a worker's exception from its message alone.
    def __init__(self, message: str, key: str = "", index: int = -1, op: str = "") -> None:
        super().__init__(message)
        self.key = key
        self.index = index
        self.op = op
