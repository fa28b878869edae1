"""The drop-in decodes every file to the bytes that Pillow gives, or raises what Pillow raises."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin
from torchvision import datasets, transforms

from feedline.torch import DataLoader
from support import encode, noise, photograph

PHOTO = photograph(24, 40)
RGBA = Image.fromarray(noise(24, 40, 4))
DEEP = noise(24, 40, 4) * np.uint16(2)
TURNED = Image.Exif()
TURNED[0x0112] = 6


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def png_with_long_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("comment", "a" * (2 << 20), zip=True)
    return encode(PHOTO, "PNG", pnginfo=info)


NATIVE = {
    "tiff_orientation": lambda: encode(PHOTO, "TIFF", exif=TURNED),
    "turned JPEG": lambda: encode(PHOTO, exif=TURNED),
    "turned PNG": lambda: encode(PHOTO, "PNG", exif=TURNED),
    "turned WebP": lambda: encode(PHOTO, "WEBP", exif=TURNED),
    "CMYK JPEG": lambda: encode(Image.frombytes("CMYK", RGBA.size, RGBA.tobytes())),
    "PNG with alpha": lambda: encode(RGBA, "PNG"),
    "WebP with alpha": lambda: encode(RGBA, "WEBP"),
    "TIFF with alpha": lambda: encode(RGBA, "TIFF"),
    "GIF": lambda: encode(PHOTO.quantize(8), "GIF", transparency=3),
    "16-bit grey PNG": lambda: encode(Image.fromarray(DEEP[..., 0]), "PNG", transparency=4),
    "16-bit grey TIFF": lambda: tiff(DEEP[..., 0]),
    "16-bit grey and alpha": lambda: imagecodecs.png_encode(DEEP[..., :2] * np.uint16(99)),
    "16-bit colour": lambda: imagecodecs.png_encode(DEEP * np.uint16(99)),
    "10-bit PGM": lambda: b"P5 40 24 1023\n" + (DEEP[..., 0] % 9).astype(">u2").tobytes(),
    "BMP": lambda: encode(PHOTO.convert("P"), "BMP"),
}
BY_PILLOW = {
    "float TIFF": lambda: encode(PHOTO.convert("F"), "TIFF"),
    "signed TIFF": lambda: tiff(DEEP[..., 0].astype("i2") - 99),
    "premultiplied TIFF": lambda: tiff(
        np.asarray(RGBA), photometric="rgb", extrasamples=["assocalpha"]
    ),
    "fax": lambda: encode(PHOTO.convert("1"), "TIFF", compression="group3"),
    "10-bit PPM": lambda: b"P6 40 24 1023\n" + DEEP[..., :3].astype(">u2").tobytes(),
    "AVIF": lambda: encode(PHOTO, "AVIF"),
    "JPEG with a trailer": lambda: encode(PHOTO)[:-2] + b"a trailer " * 30,
}
REFUSED = {
    "JPEG without an end": lambda: encode(PHOTO, progressive=True)[:-2],
    "float colour TIFF": lambda: tiff(np.float32(PHOTO), photometric="rgb"),
    "PAM": lambda: b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 1\nMAXVAL 255\nTUPLTYPE GRAYSCALE\nENDHDR\na",
    "long text": png_with_long_text,
}


def folder_of(root, file):
    (root / "a").mkdir()
    (root / "a/0.png").write_bytes(file)
    return datasets.ImageFolder(root, transforms.PILToTensor())


@pytest.mark.parametrize("kind", NATIVE | BY_PILLOW)
def test_pixels_are_pillows(tmp_path, kind):
    dataset = folder_of(tmp_path, (NATIVE | BY_PILLOW)[kind]())
    loader = DataLoader(dataset)
    ((images, _),) = loader
    assert torch.equal(images[0], dataset[0][0])
    assert loader.stats()["native"] == "whole"
    assert loader.stats()["python_fallbacks"] == (kind in BY_PILLOW)


@pytest.mark.parametrize("kind", REFUSED)
def test_errors_are_pillows(tmp_path, kind):
    dataset = folder_of(tmp_path, REFUSED[kind]())
    with pytest.raises((OSError, ValueError)) as expected:
        dataset[0]
    with pytest.raises(expected.type):
        list(DataLoader(dataset))


def test_pillows_pixel_limit_applies(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        list(DataLoader(folder_of(tmp_path, encode(PHOTO))))
