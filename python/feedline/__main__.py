"""The `feedline` command."""

import functools
import signal
import sys

from feedline import _native
from feedline.ray._tasks import for_command


def main() -> None:
    # The command runs in Rust, where Python's own signal handler would never be called.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(sys.argv, functools.partial(for_command, sys.argv)))


if __name__ == "__main__":
    main()
