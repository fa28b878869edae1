"""The exceptions, and the log."""

import logging

# What a terminal would obey: the controls but tab and newline, and the bidirectional overrides.
_CONTROLS = [
    range(0x09),
    range(0x0B, 0x20),
    range(0x7F, 0xA0),
    range(0x202A, 0x202F),
    range(0x2066, 0x206A),
]
_ESCAPES = {code: f"\\u{code:04x}" for codes in _CONTROLS for code in codes}


def printable(text: str) -> str:
    """`text` in a form that cannot control a terminal, whatever names from the data it holds."""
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
    """A wrong argument, or ops that cannot follow one another."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index beyond a dataset, or a step beyond an epoch."""


class UnknownKeyError(ArgumentError, KeyError):
    """A key that no sample has."""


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
