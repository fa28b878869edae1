"""Changes Pillow's classes so that their images can hold a DeferredCore.

Pillow reaches its C image through the property `im`. Only while one of the recording methods runs
does that return the proxy. For any other caller it computes the pixels.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageFile

from feedline import _native
from feedline._pillow._core import RAW_MODES, DeferredAccess, DeferredCore, is_size, plain_load

_FILE_CLASSES = {"PIL.JpegImagePlugin": "JpegImageFile", "PIL.PngImagePlugin": "PngImageFile"}
_RECORDED = ("copy", "convert", "crop", "resize", "transpose")
_DECODER = "feedline"
# For fewer pixels, copying them out of Pillow and back costs more than the native resize saves.
_MIN_RESIZED_PIXELS = 96 * 96
_WARP_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
_MAX_COEFFICIENT = 1e9

_Plain: Any = Image.Image
_plain_im = _Plain.im
_plain_image_load = _Plain.load
_plain_transformer = _Plain._Image__transformer


class _Recording(threading.local):
    image: Any = None


_recording = _Recording()


def install() -> bool:
    """Returns False if the program has replaced a method, since that may need real pixels."""
    if _Plain.load is _load_image:
        return True
    methods = [plain_load, _plain_image_load, *(getattr(_Plain, name) for name in _RECORDED)]
    if not all(
        inspect.isfunction(each) and each.__globals__["__name__"].startswith("PIL.")
        for each in methods
    ):
        return False
    Image.register_decoder(_DECODER, _NoDecoder)  # type: ignore[arg-type]
    _Plain.im = property(_get_im, _plain_im.fset)
    _Plain.load = _load_image
    ImageFile.ImageFile.load = _load_file  # type: ignore[method-assign]
    for name in _RECORDED:
        setattr(_Plain, name, _recorded(getattr(_Plain, name)))
    _Plain._Image__transformer = _transformer
    _Plain.resize = _from_snapshot(_Plain.resize)
    return True


def _get_im(image: Any) -> Any:
    core = image._im
    if type(core) is not DeferredCore:
        return _plain_im.fget(image)
    if _recording.image is not image:
        core = image._im = core.realize()
    return core


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def record(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _recording.image
        _recording.image = self
        try:
            return method(self, *args, **kwargs)
        finally:
            _recording.image = outer

    return record


def _from_snapshot(resize: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `resize` native also for images that Pillow has decoded or drawn."""

    @functools.wraps(resize)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_real = type(self) is _Plain and type(self._im) is not DeferredCore
        is_simple = len(args) <= 2 and kwargs.get("box") is kwargs.get("reducing_gap") is None
        if (
            is_real
            and is_simple
            and self.mode in RAW_MODES
            and self.width * self.height >= _MIN_RESIZED_PIXELS
        ):
            self = self._new(DeferredCore.of(self.im))
            _native.count_event("pillow_resizes_native")
        return resize(self, *args, **kwargs)

    return call


def _transformer(self: Any, box: Any, image: Any, method: Any, data: Any, *options: Any) -> None:
    """Draws `image` on `self`, a new image of one colour, for `transform` and `rotate`."""
    is_smooth = len(options) == 2 and isinstance(options[0], int) and options[0] in _WARP_FILTERS
    is_affine = (
        isinstance(method, int)
        and method == Image.Transform.AFFINE
        and type(data) in (tuple, list)
        and len(data) == 6
    )
    if (
        is_smooth
        and is_affine
        and all(type(each) in (int, float) and abs(each) < _MAX_COEFFICIENT for each in data)
    ):
        image.load()
        if image.mode == self.mode in RAW_MODES and is_size(*self.size) and is_size(*image.size):
            color = 0 if options[1] else self.getpixel((0, 0))
            fill = (*color, 0) if isinstance(color, tuple) else (color,) * 4
            is_bicubic = options[0] == Image.Resampling.BICUBIC
            if warped := DeferredCore.of(image._im).native.warp(self.size, data, is_bicubic, fill):
                self._im = DeferredCore(warped, self.mode)
                _native.count_event("pillow_warps_native")
                return
    _plain_transformer(self, box, image, method, data, *options)


@functools.wraps(_plain_image_load)
def _load_image(self: Any) -> Any:
    if type(self._im) is DeferredCore and self.palette is None:
        return DeferredAccess(self._im)
    return _plain_image_load(self)


@functools.wraps(plain_load)
def _load_file(self: Any) -> Any:
    if self._im is not None or not self.tile:
        return plain_load(self)
    core = _defer(self)
    _native.count_event("pillow_files_left" if core is None else "pillow_files_deferred")
    if core is None:
        return plain_load(self)
    self._im = core
    if self.format == "JPEG":
        # This is all that Pillow does beside decoding, in a tenth of its time.
        if self._exclusive_fp:
            self.fp.close()
        self.tile = []
        self.readonly = 0
        self.map = self.fp = None
        return DeferredAccess(core)
    # Pillow still does everything else, such as reading the chunks after the pixels.
    self.tile = [self.tile[0]._replace(codec_name=_DECODER)]
    return _load_without_pixels(self)


_load_without_pixels = _recorded(plain_load)


def _defer(image: Any) -> DeferredCore | None:
    """The proxy for an ordinary JPEG or PNG, if Pillow would read that without an error."""
    kind = type(image)
    if _FILE_CLASSES.get(kind.__module__) != kind.__name__ or image.mode not in RAW_MODES:
        return None
    is_as_stored = image.tile[0].args in (image.mode, (image.mode, "")) and not image.decoderconfig
    if not is_as_stored or len(image.tile) > 1 or "loop" in image.info:
        return None
    try:
        image.fp.seek(0)
        native = _native.DeferredImage.of_file(file := image.fp.read())
    except Exception:  # Pillow meets the same problem, and raises its own error.
        return None
    return DeferredCore(native, image.mode, file) if native and native.size == image.size else None


class _NoDecoder:
    """A decoder that reads and writes nothing."""

    pulls_fd = True

    def __init__(self, *arguments: Any) -> None:
        pass

    setimage = setfd = cleanup = __init__

    def decode(self, data: bytes) -> tuple[int, int]:
        return -1, 0
