"""Makes OpenCV's `imread` and `imdecode` use the native decoder for ordinary JPEGs."""

import functools
import os
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from feedline import _native

_JPEG_MAGIC = b"\xff\xd8\xff"
# For each supported value of `flags`, whether red comes first.
_IS_RGB = {getattr(cv2, "IMREAD_COLOR_RGB", None): True, cv2.IMREAD_COLOR: False}


def install() -> bool:
    # A limit on the size of images is OpenCV's to enforce.
    is_limited = any(name.startswith("OPENCV_IO_MAX_IMAGE") for name in os.environ)
    if not is_limited and not hasattr(cv2.imread, "__wrapped__") and _decodes_alike():
        cv2.imread = _natively(cv2.imread, _read)
        cv2.imdecode = _natively(cv2.imdecode, _bytes_of)
    return True


def _decodes_alike() -> bool:
    noise = np.random.Generator(np.random.PCG64(0)).integers(256, size=(29, 37, 3), dtype=np.uint8)
    file = cv2.imencode(".jpg", noise)[1]
    found = _native.decode_as_opencv(file.tobytes(), False)
    _native.reset_measurements()
    expected: Any = cv2.imdecode(file, cv2.IMREAD_COLOR)
    return found is not None and np.array_equal(found, expected)


def _natively(plain: Callable[..., Any], load: Callable[[Any], bytes | None]) -> Any:
    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        flags = args[1] if len(args) == 2 else cv2.IMREAD_COLOR if load is _read else None
        is_rgb = _IS_RGB.get(flags & ~cv2.IMREAD_IGNORE_ORIENTATION) if type(flags) is int else None
        file = load(args[0]) if len(args) in (1, 2) and not kwargs and is_rgb is not None else None
        if file and (pixels := _native.decode_as_opencv(file, bool(is_rgb))) is not None:
            _native.count_event("opencv_files_native")
            return pixels
        return plain(*args, **kwargs)

    return call


def _read(path: Any) -> bytes | None:
    try:
        if type(path) is not str or not os.path.isfile(path):
            return None
        with open(path, "rb", buffering=0) as file:
            return file.readall() if os.pread(file.fileno(), 3, 0) == _JPEG_MAGIC else None
    except OSError:  # OpenCV returns None.
        return None


def _bytes_of(buffer: Any) -> bytes | None:
    is_bytes = type(buffer) is np.ndarray and buffer.dtype == np.uint8 and buffer.ndim == 1
    return buffer.tobytes() if is_bytes and buffer[:3].tobytes() == _JPEG_MAGIC else None
