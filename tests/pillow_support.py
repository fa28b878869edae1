"""Programs of Pillow calls, run here in plain Pillow and in a worker that defers them."""

import copy
import io
import multiprocessing
import pickle
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps

import feedline as fl


def describe(image):
    """Everything that a program can see of an image."""
    shown = {name: getattr(image, name, None) for name in ("mode", "size", "format", "readonly")}
    shown |= {"type": type(image).__name__, "info": dict(image.info), "bytes": image.tobytes()}
    return shown | {"has no file": getattr(image, "fp", None) is None}


def _box(image, shares):
    left, top, right, bottom = (
        share * side for share, side in zip(shares, image.size * 2, strict=True)
    )
    return min(left, right), min(top, bottom), max(left, right), max(top, bottom)


def _in_place(change):
    def call(image, *arguments):
        change(image, *arguments)
        return image

    return call


def _saved(image):
    image.save(file := io.BytesIO(), "TIFF")
    return Image.open(file)


def _pasted(image):
    canvas = Image.new(image.mode, (40, 30))
    canvas.paste(image, (3, 4))
    return canvas


def _poked(image):
    pixels = image.load()
    earlier = image.copy()
    pixels[0, 0] = pixels[image.width - 1, image.height - 1]
    return Image.blend(earlier, image.copy(), 0.5)


def _entered(image):
    with image:
        return image.convert("RGB")


CALLS = {
    "load": _in_place(lambda image: image.load()),
    "convert": lambda image, mode: image.convert(mode),
    "crop": lambda image, shares: image.crop(tuple(map(int, _box(image, shares)))),
    "crop floats": lambda image, shares: image.crop(_box(image, shares)),
    "raw crop": lambda image, box: image.crop(box),
    "resize": lambda image, size, method: image.resize(size, method),
    "resize width": lambda image, size, method: image.resize((size[0], image.height), method),
    "resize box": lambda image, size, shares: image.resize(size, box=_box(image, shares)),
    "resize gap": lambda image, size: image.resize(size, reducing_gap=1.5),
    "transpose": lambda image, method: image.transpose(method),
    "exif": ImageOps.exif_transpose,
    "rotate": lambda image, angle, method: image.rotate(angle, method, expand=True),
    "affine": lambda image, matrix, method, fill: image.transform(
        image.size, Image.Transform.AFFINE, matrix, method, fillcolor=fill
    ),
    "copy": lambda image: image.copy(),
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "array": lambda image: Image.fromarray(np.asarray(image)),
    "save": _saved,
    "paste": _pasted,
    "poke": _poked,
    "with": _entered,
    "filter": lambda image: image.filter(ImageFilter.SMOOTH),
    "equal": lambda image: image.crop((0, 0, 1 + (image.copy() == image.copy()), 1)),
    "draw": _in_place(lambda image: ImageDraw.Draw(image).line((0, 0, 30, 20), width=3)),
    "alpha": _in_place(lambda image: image.putalpha(100)),
    "palette": _in_place(lambda image: image.putpalette(bytes(range(255, 0, -1)))),
    "draft": _in_place(lambda image: image.draft("L", (8, 8))),
    "thumbnail": _in_place(lambda image: image.thumbnail((20, 20))),
    "close": _in_place(lambda image: image.close()),
}


def run_program(file, source, allows_truncated, calls):
    """What each call raises, and in the end each image. A call names its input, counting back."""
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (path := Path(folder, "image")).write_bytes(file)
        stream = io.BytesIO(file)
        ImageFile.LOAD_TRUNCATED_IMAGES = allows_truncated

        def attempt(call, *arguments):
            try:
                return call(*arguments)
            except Exception as error:
                text = "" if "cannot identify" in str(error) else str(error)
                outcomes.append((len(images), type(error).__name__, text))

        try:
            images = []
            images += filter(None, [attempt(Image.open, path if source == "path" else stream)])
            for back, name, *arguments in calls if images else ():
                images.append(
                    attempt(CALLS[name], images[-1 - back % len(images)], *arguments) or images[-1]
                )
            stream.close()
            path.unlink()
            described = [attempt(describe, image) for image in reversed(images)]
            for image in images:
                image.close()
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
    return outcomes, described


class Worker:
    """Makes calls in one of Feedline's worker processes, which has to know the function."""

    def __init__(self, **options):
        self._requests, requests = multiprocessing.Pipe()

        def serve(sample):
            for function, arguments in iter(requests.recv, None):
                try:
                    requests.send(function(*arguments))
                except Exception as error:
                    requests.send(error)
            return sample

        self.loader = fl.Loader(fl.from_arrays({"n": [0]}).map(serve), 1, workers=1, **options)
        self._thread = threading.Thread(target=list, args=[self.loader], daemon=True)
        self._thread.start()

    def __call__(self, function, *arguments):
        self._requests.send((function, arguments))
        while not self._requests.poll(0.1):
            assert self._thread.is_alive()
        return self._requests.recv()

    def close(self):
        """Returns the events that the worker has counted."""
        self._requests.send(None)
        self._thread.join()
        return self.loader.stats()["events"]
