"""A loader's metrics: reports, traces and the Prometheus endpoint."""

import json
import os
from pathlib import Path
from typing import Any

from feedline import _checks, _lifetime, _native
from feedline._errors import Error, log


def metrics_options(port: Any, host: Any) -> dict[str, Any]:
    if port is not None:
        port = _checks.whole_number("metrics_port", port, "None or a port", bits=16)
    return {
        "metrics_port": port,
        "metrics_host": _checks.optional(_checks.string, "metrics_host", host),
    }


class Monitor:
    """Wraps the engine's monitor. Output errors are logged as warnings, and never stop training."""

    def __init__(self, native: _native.Monitor) -> None:
        self.native = native
        self.log_warnings()
        _lifetime.close_at_exit(self)

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = json.loads(self.native.stats())
        return stats

    def write(self, path: _checks.PathLike, *, trace: bool = False) -> Path | None:
        # A path that ends in a slash names a folder, which is refused.
        text = _checks.path("path", path) + "/" * os.fsdecode(path).endswith("/")
        try:
            (self.native.write_trace if trace else self.native.write_report)(text)
        except Error as error:
            log.warning("%s", error)
            return None
        return Path(text)

    def log_warnings(self) -> None:
        for warning in self.native.take_warnings():
            log.warning("%s", warning)

    def close(self) -> None:
        self.native.close()
        self.log_warnings()

    __del__ = close
