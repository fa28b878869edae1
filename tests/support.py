"""Data and comparisons that several test files share."""

import io
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
from hypothesis import settings
from PIL import Image

import feedline as fl

ROOT = Path(__file__).parents[1]
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def examples(count):
    """Gives a property test `count` examples, or fewer under the quick profile."""
    return settings(max_examples=count * settings.default.max_examples // 60)


def photograph(height, width, seed=0):
    """Smooth colour with grain, which exercises a codec as a photograph does."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    return Image.fromarray(np.clip(smooth + rng.normal(0, 8, smooth.shape), 0, 255).astype("u1"))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pillow_pixels(data, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode))


def apply(image, *transforms, seed=0):
    """One image (pixels or a file's bytes) after `transforms`."""
    return fl.from_arrays({"image": [image]}).map(*transforms).sample(0, seed)["image"]


def many(image, count, *transforms):
    """`count` random results of `transforms` on one image, as a batch."""
    data = fl.from_arrays({"image": [image] * count}).map(*transforms)
    return next(iter(fl.Loader(data, count, prefetch_next_epoch=False)))["image"]


def numbers(count):
    return fl.from_arrays({"n": np.arange(count)})


def on_threads(*args, **options):
    """A loader whose callables share the test's own objects."""
    return fl.Loader(*args, executor="thread", **options)


class Items:
    """A map-style dataset of numbers, which calls `visit` with each that is fetched."""

    def __init__(self, count, visit):
        self.count = count
        self.visit = visit

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        self.visit(n)
        return {"n": n}


class Computed(Items):
    """Its items are what `visit` returns."""

    def __getitem__(self, n):
        return self.visit(n)


def uneven(count, seed=0, failing=0.0):
    """Numbers with a random value each. Some are slow, and some fail on the first try."""
    rng = random.Random(seed)
    delays = [rng.random() ** 6 / 300 for _ in range(count)]
    bad = {n for n in range(count) if rng.random() < failing}

    def visit(n):
        time.sleep(delays[n])
        if n in bad:
            bad.discard(n)
            raise OSError("not this time")

    data = fl.from_python(Items(count, visit))
    return data.map(lambda sample: sample | {"random_value": fl.rng().random()})


def valid_numbers(batches):
    return [n for batch in batches for n in batch["n"][batch.valid].tolist()]


def write_files(root, files):
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents)
    return root


def keys(dataset):
    return [dataset.key(index) for index in range(len(dataset))]


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(np.float64) - b)


def frozen(batch):
    """Everything in a batch, in a form that compares bit for bit."""

    def bits(value):
        if isinstance(value, list):
            return [bits(item) for item in value]
        return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "dtype") else value

    fields = [(name, bits(value)) for name, value in batch.items()]
    return fields, batch.indices.tolist(), batch.valid.tolist()


def wait_until(condition):
    """The limit only turns a hang into a failure; nothing is timed."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def script(source):
    """The command that runs `source`, with the usual imports before it."""
    imports = "import os, sys, threading, time\nimport numpy as np\nimport feedline as fl\n"
    return [sys.executable, "-c", imports + textwrap.dedent(source)]


def run(command, code=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done
