"""Loading samples, and running dataset jobs, on a Ray cluster."""

from feedline.ray._workers import Workers

__all__ = ["Workers"]

Workers.__module__ = __name__
