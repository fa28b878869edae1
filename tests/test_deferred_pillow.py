"""Pillow in a worker process against plain Pillow. It needs only NumPy and Pillow."""

import io
import logging

import numpy as np
import PIL
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, PngImagePlugin

import feedline as fl
from feedline._pillow import _self_check
from pillow_support import CALLS, Worker, run_program
from support import encode, examples, noise, photograph


@pytest.fixture(scope="module")
def worker():
    worker = Worker()
    yield worker
    assert worker.close()["pillow_files_deferred"] > 0


@st.composite
def files(draw):
    sides = draw(st.tuples(*[st.integers(1, 9) | st.integers(20, 130)] * 2))
    image = Image.fromarray(noise(*sides, 3)) if draw(st.booleans()) else photograph(*sides)
    kind = draw(st.sampled_from(["JPEG"] * 6 + ["PNG"] * 2 + ["WEBP", "GIF", "BMP", "TIFF"]))
    modes = {"JPEG": ["L", "CMYK"], "PNG": ["L", "P", "RGBA", "1", "LA"]}.get(kind, [])
    image = image.convert(draw(st.sampled_from(["RGB"] * 4 + modes)))
    exif = Image.Exif()
    exif[274] = draw(st.integers(1, 8))
    options = {"exif": exif} if kind in ("JPEG", "PNG", "WEBP") and draw(st.booleans()) else {}
    if kind == "JPEG":
        options |= {"quality": draw(st.integers(5, 100)), "progressive": draw(st.booleans())}
        options |= {
            "subsampling": draw(st.integers(0, 2)),
            "restart_marker_blocks": draw(st.sampled_from([0, 0, 2])),
        }
    if kind == "PNG" and image.mode in ("L", "RGB") and draw(st.booleans()):
        options["transparency"] = image.getpixel((0, 0))
    file = bytearray(encode(image, kind, **options))
    damage = draw(st.sampled_from([None] * 4 + ["cut", "tail", "byte", "marker", "gap"]))
    at = draw(st.integers(len(file) // 3, len(file) - 1))
    if kind in ("JPEG", "PNG") and damage:
        replacement, end = {
            "cut": (b"", None),
            "tail": (file[at:] + b"more", None),
            "byte": (draw(st.binary(min_size=1, max_size=1)), at + 1),
            "marker": (b"\xff" + bytes([draw(st.integers(0xC0, 0xFF))]), at + 2),
            "gap": (b"", at + 20),
        }[damage]
        file[at:end] = replacement
    return bytes(file)


sizes = st.tuples(*[st.integers(1, 140)] * 2)
methods = st.sampled_from([0, 1, 2, 2, 3, 3, 4, 5, None, 99])
shares = st.tuples(*[st.floats(0, 1) | st.floats(-0.3, 1.3)] * 4)
ARGUMENTS = {
    "convert": [st.sampled_from(["RGB", "RGB", "L", "L", "RGBA", "P", "1", "F", "HSV", None, "?"])],
    "crop": [shares],
    "crop floats": [shares],
    "raw crop": [st.none() | st.tuples(*[st.integers(-5, 30)] * 4)],
    "resize": [sizes | st.sampled_from([(0, 3), (2.5, 3), [7, 5], (-1, 2), (4,)]), methods],
    "resize width": [sizes, methods],
    "resize box": [sizes, shares],
    "resize gap": [sizes],
    "transpose": [st.integers(0, 7)],
    "rotate": [st.sampled_from([90, 180, 33]), st.sampled_from([0, 2, 3])],
    "affine": [
        st.tuples(*[st.sampled_from([0, 0, 1, 1]) | st.floats(-2, 2)] * 6),
        st.sampled_from([0, 2, 3, 3, 1]),
        st.sampled_from([None, 77, "orange"]),
    ],
}
RECORDED = ["load", "convert", "crop", "resize", "transpose", "copy", "exif", "affine"]


@st.composite
def calls(draw):
    name = draw(st.sampled_from(RECORDED * 8 + list(CALLS)))
    return draw(st.sampled_from([0, 0, 0, 1, 2])), name, *map(draw, ARGUMENTS.get(name, []))


@examples(1500)
@given(
    files(),
    st.sampled_from(["path", "stream"]),
    st.booleans(),
    st.lists(calls(), min_size=1, max_size=7),
)
def test_any_program_gives_pillows_bytes_attributes_and_exceptions(
    worker, file, source, allows_truncated, calls
):
    program = file, source, allows_truncated, calls
    assert worker(run_program, *program) == run_program(*program)


@pytest.mark.parametrize(
    "name", ["shallow", "deep", "pickle", "save", "draw", "with", "poke", "paste"]
)
@pytest.mark.parametrize("source", ["path", "stream"])
def test_a_deferred_image_works_as_any_other_after_its_file_is_gone(worker, name, source):
    steps = [(0, "with"), (0, "crop", (0.1, 0.2, 0.8, 0.9)), (0, "resize", (31, 17), 3), (0, name)]
    program = encode(photograph(90, 120)), source, False, steps
    errors, images = worker(run_program, *program)
    assert (errors, images) == run_program(*program)
    assert not errors


def test_text_after_the_pixels_of_a_png_is_read(worker):
    text = PngImagePlugin.PngInfo()
    text.add_text("late", "yes")
    file = encode(Image.fromarray(noise(200, 200, 3)), "PNG", pnginfo=text)
    start = file.index(b"tEXt") - 4
    chunk = file[start : start + 20]
    file = file.replace(chunk, b"")[:-12] + chunk + file[-12:]
    _, images = worker(run_program, file, "path", False, [(0, "convert", "RGB")])
    assert images[0]["info"] == {"late": "yes"}


def thumbnails(files):
    def load(sample):
        try:
            image = Image.open(io.BytesIO(sample["file"])).convert("RGB")
        except OSError:
            image = Image.new("RGB", (99, 99))
        return {"image": np.asarray(image.crop((5, 5, 60, 70)).resize((16, 16)))}

    return fl.from_arrays({"file": files}).map(load)


def test_a_datasets_own_try_catches_a_truncated_file_and_only_regions_are_decoded():
    file = encode(photograph(200, 200), quality=95)
    data = thumbnails([file, file[: len(file) * 9 // 10]] * 4)
    loader = fl.Loader(data, 8, workers=1)
    np.testing.assert_array_equal(next(iter(loader))["image"], [each["image"] for each in data])
    events = loader.stats()["events"]
    assert events["pillow_files_deferred"] >= events["pillow_files_left"] >= 4
    assert "images_decoded_whole" not in events
    assert "files were decoded, cropped and resized natively" in loader.explain()


def test_seek_indexes_are_shared_by_workers_and_outlive_them():
    files = [encode(photograph(200, 200, seed), quality=95) for seed in range(40)]
    loader = fl.Loader(thumbnails(files), 2, shuffle=True, workers=2)
    counts = []
    for _ in range(4):
        list(loader)
        counts.append(loader.stats()["events"]["images_decoded_in_part"])
    # The first batches are loaded before the indexes have their share of the memory.
    assert counts[3] == counts[2] >= 40
    assert loader.stats()["memory"]["jpeg_indexes"] > 0


def test_the_users_own_process_is_never_patched_and_native_false_patches_no_worker():
    before = dict(vars(Image.Image)), dict(vars(ImageFile.ImageFile))
    data = thumbnails([encode(photograph(99, 99))] * 4)
    for options in ({}, {"workers": 0}, {"executor": "thread"}, {"native": False}):
        list(loader := fl.Loader(data, 2, **options))
        assert bool(loader.stats()["events"]) == (not options)
    assert (dict(vars(Image.Image)), dict(vars(ImageFile.ImageFile))) == before


def off_by_one(resize):
    def call(image, *arguments):
        (result := resize(image, *arguments)).putpixel(
            (0, 0), tuple(level ^ 1 for level in result.getpixel((0, 0)))
        )
        return result

    return call


@pytest.mark.parametrize("reason", ["version is 99.0.0", "resize gives other bytes"])
def test_an_unknown_pillow_is_left_alone_and_that_is_said(reason, monkeypatch, caplog, request):
    request.addfinalizer(_self_check.run.cache_clear)
    _self_check.run.cache_clear()
    if "version" in reason:
        monkeypatch.setattr(PIL, "__version__", "99.0.0")
    else:
        monkeypatch.setattr(Image.Image, "resize", off_by_one(Image.Image.resize))
    data = thumbnails([encode(photograph(99, 99))] * 2)
    with caplog.at_level(logging.WARNING):
        (batch,) = loader = fl.Loader(data, 2, workers=1)
    np.testing.assert_array_equal(batch["image"][0], data[0]["image"])
    assert caplog.text.count(reason) == 1
    assert set(loader.stats()["events"]) == {"pillow_deferral_off"}
    assert "not accelerated" in loader.explain()
