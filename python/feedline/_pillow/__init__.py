"""Speeds up users' image code in Feedline's worker processes, bit for bit.

`_core` records edits in place of Pillow's C image, `_patches` puts it into Pillow's classes,
`_compose` shortens torchvision's `Compose`, and `_opencv` decodes JPEGs for OpenCV. Nothing
is ever patched in the user's own process.
"""

import importlib
import sys

from feedline import _native
from feedline._pillow import _self_check

# For each of our modules, the one that it patches. That is never imported for the patch's sake.
_TARGETS = {"_opencv": "cv2", "_patches": "PIL.ImageFile", "_compose": "torchvision.transforms"}

# The patches that this process has yet to install. Only a worker has any.
pending: dict[str, str] = {}


def prepare() -> None:
    """Checks Pillow before workers are forked, so that it is checked, and warned of, once."""
    if "PIL.Image" in sys.modules:
        _self_check.run()


def enable() -> None:
    """Call it only in a worker process."""
    pending.update(_TARGETS)
    install_pending()


def install_pending() -> None:
    """Patches the libraries that have been imported by now."""
    for name in [name for name, target in pending.items() if target in sys.modules]:
        del pending[name]
        is_known = name == "_opencv" or _self_check.run().problem is None
        if not (is_known and importlib.import_module(f"{__name__}.{name}").install()):
            _native.count_event("pillow_deferral_off")
