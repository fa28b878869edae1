"""A proxy for Pillow's C image, which records edits and computes pixels only on demand.

Pillow's own Python methods call it, so they check arguments and keep attributes as they always do.
Whatever it does not record is passed on to a real image.
"""

import io
from typing import Any

from PIL import Image, ImageFile

from feedline import _native
from feedline._pillow import _self_check

RAW_MODES = {"RGB": "RGBX", "L": "L"}
# Larger results are left to Pillow, so that it raises any MemoryError at once.
_MAX_SIDE = 1 << 13
_MAX_DEPTH = 32
_MAX_FILTER = Image.Resampling.BOX
# Each method of `transpose`: whether it swaps the axes, and then flips horizontally and vertically.
_TRANSPOSITIONS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, False, True),
    Image.Transpose.ROTATE_180: (False, True, True),
    Image.Transpose.TRANSPOSE: (True, False, False),
    Image.Transpose.ROTATE_90: (True, False, True),
    Image.Transpose.ROTATE_270: (True, True, False),
    Image.Transpose.TRANSVERSE: (True, True, True),
}

plain_load = ImageFile.ImageFile.load


class DeferredCore:
    """It belongs to one PIL image, which swaps it for `real` once that exists."""

    __slots__ = ("_depth", "_origin", "mode", "native", "real", "size")
    readonly = 0

    def __init__(self, native: _native.DeferredImage, mode: str, origin: Any = None) -> None:
        """`origin` is a file's bytes, or the core and the call that led to this one."""
        self.native = native
        self.mode = mode
        self.size = native.size
        self.real: Any = None
        self._origin = origin
        self._depth: int = origin[0]._depth + 1 if type(origin) is tuple else 0

    @classmethod
    def of(cls, core: Any) -> "DeferredCore":
        """`core` if it is still deferred, or else a copy. It must be RGB or L, and not empty."""
        if type(core) is cls and core.real is None:
            return core
        image = Image.Image()._new(core.real if type(core) is cls else core)
        pixels = image.tobytes("raw", RAW_MODES[core.mode])
        return cls(_native.DeferredImage.of_pixels(pixels, *core.size), core.mode)

    def realize(self) -> Any:
        if self.real is None:
            raw_mode = RAW_MODES[self.mode]
            if (pixels := self.native.pixels(len(raw_mode))) is None:
                _native.count_event("pillow_files_left")
                self.real = self._replay()
            else:
                self.real = Image.frombytes(self.mode, self.size, pixels, "raw", raw_mode).im
        return self.real

    def _replay(self) -> Any:
        """Repeats all edits in Pillow, for a JPEG with damage that its decoder tolerates."""
        if isinstance(self._origin, bytes):
            plain_load(image := Image.open(io.BytesIO(self._origin), formats=["JPEG"]))
            return image.im
        parent, method, arguments = self._origin
        return getattr(parent._replay(), method)(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.realize(), name)

    def _record(self, native: Any, method: str, *arguments: Any, mode: str | None = None) -> Any:
        """`native` is the edited image, or None if Pillow must make the call."""
        if native is None or self.real is not None or self._depth > _MAX_DEPTH:
            return getattr(self.realize(), method)(*arguments)
        return DeferredCore(native, mode or self.mode, (self, method, arguments))

    def copy(self) -> Any:
        return self._record(self.native, "copy")

    def convert(self, mode: Any, *options: Any) -> Any:
        native = None
        if mode in ("L", "RGB") and all(isinstance(option, int) for option in options):
            native = self.native.gray() if mode == "L" else self.native
        return self._record(native, "convert", mode, *options, mode=mode)

    def crop(self, box: tuple[int, int, int, int]) -> Any:
        left, top, right, bottom = box
        native = None
        if is_size(right - left, bottom - top) and abs(left) + abs(top) < 1 << 30:
            native = self.native.crop(left, top, right - left, bottom - top)
        return self._record(native, "crop", box)

    def resize(self, size: tuple[Any, ...], method: Any, box: Any) -> Any:
        native = None
        is_whole = type(box) is tuple and box == (0, 0, *self.size)
        if is_whole and len(size) == 2 and is_size(*size) and _is_filter(method):
            native = self.native
            is_vertical_first = self.size[1] - size[1] > max(2 * (self.size[0] - size[0]), 0)
            if is_vertical_first and _self_check.run().is_always_horizontal_first:
                native = native.resize(size[0], self.size[1], method)
            native = native.resize(size[0], size[1], method)
        return self._record(native, "resize", size, method, box)

    def transpose(self, method: Any) -> Any:
        native = None
        if isinstance(method, int) and method in _TRANSPOSITIONS:
            swaps, *flips = _TRANSPOSITIONS[method]  # type: ignore[index]
            native = self.native.transpose() if swaps else self.native
            for is_horizontal, is_flipped in zip((True, False), flips, strict=True):
                native = native.flip(is_horizontal) if native and is_flipped else native
        return self._record(native, "transpose", method)


class DeferredAccess:
    """What `load()` returns. Most callers drop it."""

    def __init__(self, core: DeferredCore) -> None:
        self._core = core
        self._access: Any = None

    def _real(self) -> Any:
        if self._access is None:
            self._access = self._core.realize().pixel_access(0)
        return self._access

    def __getitem__(self, position: Any) -> Any:
        return self._real()[position]

    def __setitem__(self, position: Any, color: Any) -> None:
        self._real()[position] = color


def is_size(width: Any, height: Any) -> bool:
    return type(width) is type(height) is int and 0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE


def _is_filter(method: Any) -> bool:
    return isinstance(method, int) and 0 <= method <= _MAX_FILTER
