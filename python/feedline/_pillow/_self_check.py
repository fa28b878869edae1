"""Checks that the native kernels give the bytes of the installed Pillow."""

import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline._errors import log

# The patches rely on Pillow's private attributes, so they are limited to the tested versions.
OLDEST = (11, 0)
NEWEST = (13, 1)

_SIZE = (37, 29)


class Outcome(NamedTuple):
    # Why deferral is off.
    problem: str | None
    # Newer versions of Pillow sometimes resize vertically first, as the native kernel does.
    is_always_horizontal_first: bool = False


@functools.cache
def run() -> Outcome:
    try:
        outcome = _compare()
    except Exception as error:  # A fork of Pillow may lack anything.
        outcome = Outcome(f"its self-check raised {error!r}")
    _native.reset_measurements()
    if outcome.problem is not None:
        log.warning("Pillow is not accelerated in worker processes, since %s", outcome.problem)
    return outcome


def _compare() -> Outcome:
    from PIL import Image, __version__

    if not OLDEST <= tuple(map(int, __version__.split(".")[:2])) <= NEWEST:
        known = " to ".join(".".join(map(str, version)) for version in (OLDEST, NEWEST))
        return Outcome(f"its version is {__version__}, and only {known} are known")
    noise = np.random.Generator(np.random.PCG64(0)).bytes(3 * _SIZE[0] * _SIZE[1])
    image = Image.frombytes("RGB", _SIZE, noise)
    ours = _native.DeferredImage.of_pixels(image.tobytes("raw", "RGBX"), *_SIZE)
    is_horizontal_first = _is_equal(
        image.resize((33, 9), 3), ours.resize(33, 29, 3).resize(33, 9, 3)
    )
    for what, expected, found in _cases(image, ours, is_horizontal_first):
        if not _is_equal(expected, found):
            return Outcome(f"its {what} gives other bytes than Feedline's")
    return Outcome(None, is_horizontal_first)


def _cases(image: Any, ours: Any, is_horizontal_first: bool) -> Iterator[tuple[str, Any, Any]]:
    from PIL import Image

    # The last two are on either side of the point where the order of the passes changes.
    sizes = [(11, 13), (50, 41), (33, 21), (33, 20)]
    for size, method in ((size, method) for size in sizes for method in range(5)):
        across = ours.resize(size[0], _SIZE[1], method) if is_horizontal_first else ours
        yield "resize", image.resize(size, method), across.resize(*size, method)
    matrix = (0.9, 0.3, -2.2, -0.25, 1.1, 3.7)
    for method in (2, 3):
        if warped := ours.warp((90, 70), matrix, method == 3, bytes(4)):  # It requires AVX2.
            yield (
                "affine map",
                image.transform((90, 70), Image.Transform.AFFINE, matrix, method),
                warped,
            )
    yield "conversion to L", image.convert("L").convert("RGB"), ours.gray()
    for subsampling in range(3):
        image.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=subsampling)
        yield "JPEG decoder", Image.open(file), _native.DeferredImage.of_file(file.getvalue())


def _is_equal(expected: Any, found: Any) -> bool:
    pixels = found.pixels(4).reshape(expected.height, expected.width, 4)
    return np.array_equal(pixels[..., :3], expected)
