"""Native ops, for `Dataset.map`."""

# Generated from crates/ops by `make generate`. Do not edit.

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from feedline._op import Op
from feedline._statistics import Statistics

__all__ = [
    "Cast",
    "CenterCrop",
    "ChannelsFirst",
    "ClipIntensity",
    "DecodeImage",
    "Normalize",
    "NormalizeIntensity",
    "Op",
    "PadVolume",
    "RandomBrightness",
    "RandomCrop",
    "RandomGaussianNoise",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "RandomVolumeCrop",
    "RandomVolumeFlip",
    "ReadFile",
    "ResampleVolume",
    "Resize",
    "Standardize",
]


@dataclass(frozen=True, repr=False)
class ReadFile(Op):
    """Replaces a path or a URL by the bytes of its file.

    A relative path starts from the folder of the table that has it, or for data that was not opened
    from files, from the working directory. URLs use the dataset's `storage_options`.

    Args:
        field: The field with the path. By default the only string, or the one named like `path`.
        root: The folder or URL that relative paths start from instead.
    """

    _: KW_ONLY
    field: str | None = None
    root: str | None = None


@dataclass(frozen=True, repr=False)
class DecodeImage(Op):
    """Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM into uint8 pixels, height × width × 3.

    The format is told from the bytes, never from the name. Grey, palette and CMYK images become
    RGB, alpha is dropped, 16-bit samples keep their high byte, and an animation gives its first
    frame. Colour profiles are ignored.

    Args:
        mode: `GRAY` gives height × width instead, with the weights of Pillow's `convert("L")`.
        apply_exif_orientation: Whether to turn the image upright by its EXIF tag. Pillow and
            torchvision do not.
        max_pixels: An image whose header claims more pixels is refused before memory is taken for
            it.
        field: The field to decode in place. By default the only encoded one, which becomes `image`.
    """

    mode: Literal["RGB", "GRAY"] = "RGB"
    apply_exif_orientation: bool = False
    max_pixels: int = 178956970
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class Resize(Op):
    """Resizes an image with a bilinear, antialiased filter, within 2 of 255 of Pillow's.

    Args:
        size: The new length of the shorter side, keeping the aspect ratio; or (height, width).
        max_size: The greatest length of the longer side, if `size` is one number.
        field: The field to change. By default the only image.
    """

    size: int | Sequence[int]
    max_size: int | None = None
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class CenterCrop(Op):
    """Cuts out the middle of an image. A side that is too short is padded with zeros.

    Args:
        size: The side of a square, or (height, width).
        field: The field to change. By default the only image.
    """

    size: int | Sequence[int]
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class RandomCrop(Op):
    """Cuts out a part of an image at a uniformly random place, after optional padding.

    Args:
        size: The side of a square, or (height, width).
        padding: Pixels added first: to every side, as (left and right, top and bottom), or as
            (left, top, right, bottom).
        pad_if_needed: Whether to pad an image that is smaller than the crop. Otherwise that is an
            error.
        fill: The value of constant padding: one number, or one for each channel.
        padding_mode: What the padding holds: `fill`, the edge pixel, or the image mirrored without
            (`reflect`) or with (`symmetric`) its edge pixel.
        field: The field to change. By default the only image.
    """

    size: int | Sequence[int]
    padding: int | Sequence[int] = 0
    pad_if_needed: bool = False
    fill: int | Sequence[int] = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(Op):
    """Cuts out a part of random area and aspect ratio, and resizes it (bilinear, antialiased).

    The part is drawn as torchvision draws it: ten tries, and then a central crop.

    Args:
        size: The side of a square result, or (height, width).
        scale: The least and greatest area of the part, as fractions of the image's.
        ratio: The least and greatest width of the part over its height.
        field: The field to change. By default the only image.
    """

    size: int | Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (0.75, 1.3333333333333333)
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class RandomHorizontalFlip(Op):
    """Swaps left and right, at random.

    Args:
        p: The probability of a flip.
        field: The field to change. By default the only image.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class RandomVerticalFlip(Op):
    """Swaps top and bottom, at random.

    Args:
        p: The probability of a flip.
        field: The field to change. By default the only image.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class Normalize(Op):
    """Turns uint8 pixels into floats, `(pixel / 255 - mean) / std`, with the channels first.

    It does the work of torchvision's `ToTensor` and `Normalize`. A grey image of height × width
    gains a channel axis. `Normalize(0, 1)` only scales to the range from 0 to 1.

    Args:
        mean: One number, or one for each channel, on the scale from 0 to 1. Or what
            `Dataset.statistics` gave, with no `std`.
        std: One number, or one for each channel, on the scale from 0 to 1.
        dtype: The result's type. The 16-bit types are the float32 result, rounded to nearest.
        layout: The order of the result's axes.
        field: The field to change. By default the only image.
    """

    mean: float | Sequence[float] | Statistics
    std: float | Sequence[float] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    layout: Literal["CHW", "HWC"] = "CHW"
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class Standardize(Op):
    """Turns a column, or a row of features, into float32: `(value - mean) / std`.

    It computes in float64, so large values such as timestamps keep their differences. NaN stays
    NaN.

    Args:
        mean: One number, or one for each place along the last axis. Or what `Dataset.statistics`
            gave, with no `std`.
        std: One number, or one for each place along the last axis.
        field: The field to change. By default the only one with numbers.
    """

    mean: float | Sequence[float] | Statistics
    std: float | Sequence[float] | None = None
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class Cast(Op):
    """Converts an array to another element type, without scaling, as NumPy's `astype` does.

    A float that does not fit an integer type becomes the nearest that does, and NaN becomes 0.

    Args:
        dtype: The new element type.
        field: The field to convert. By default `image`, or else the only array.
    """

    dtype: Literal[
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ]
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class ChannelsFirst(Op):
    """Makes every volume channels × depth × height × width.

    A volume with three axes gets a channel axis of 1. The further axes of a NIfTI file, which come
    last, become its channels. Any other volume has its channels first already.

    Args:
        field: The field or fields to change. By default every volume.
    """

    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class ResampleVolume(Op):
    """Resamples every volume to a voxel size, from the one in the sample's `spacing` field.

    Each side becomes its length times its spacing over the new spacing, rounded down. Labels take
    the nearest voxel and keep their type. Other volumes are interpolated trilinearly with aligned
    corners, into float32. Both are as in torch's `interpolate`. `spacing` becomes the new one.

    Args:
        spacing: The new voxel size: one number, or one for each axis.
        label: The volume or volumes that hold classes; `()` for none. By default `label`, if there
            is one. It must be given if any volume but that and `image` has integers.
        field: The field or fields to change. By default every volume.
    """

    spacing: float | Sequence[float]
    label: str | Sequence[str] | None = None
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class PadVolume(Op):
    """Pads every volume to at least a size, by repeating its edge. An odd voxel goes at the end.

    Args:
        size: The least side, or the least (depth, height, width).
        field: The field or fields to change. By default every volume.
    """

    size: int | Sequence[int]
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomVolumeCrop(Op):
    """Cuts the same part out of every volume: anywhere, or around a piece of the label's
    foreground.

    For the latter it picks a class above 0 that is present, and one of its two largest connected
    components (6-connected, by the volume of their bounding boxes). That box grows or shrinks to
    the size, with a random split between its ends, and is shifted inside the volume. A label with
    no foreground gives a crop from anywhere.

    Args:
        size: The side of a cube, or (depth, height, width). No volume may be smaller.
        foreground: The probability of a crop around foreground.
        label: The volume that holds the classes.
        field: The field or fields to change. By default every volume.
    """

    size: int | Sequence[int]
    foreground: float = 0.0
    label: str = "label"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomVolumeFlip(Op):
    """Reverses each of the three axes at random, the same ones in every volume.

    Args:
        p: The probability of each axis's flip: one number, or (depth, height, width).
        field: The field or fields to change. By default every volume.
    """

    p: float | Sequence[float] = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class ClipIntensity(Op):
    """Limits a volume's values to a range, and gives float32.

    Args:
        low: The least value.
        high: The greatest value.
        field: The field to change.
    """

    low: float
    high: float
    _: KW_ONLY
    field: str = "image"


@dataclass(frozen=True, repr=False)
class NormalizeIntensity(Op):
    """Subtracts a mean from a volume's values and divides by a deviation, in float32.

    Args:
        mean: What is subtracted.
        std: What the difference is divided by.
        field: The field to change.
    """

    mean: float
    std: float
    _: KW_ONLY
    field: str = "image"


@dataclass(frozen=True, repr=False)
class RandomBrightness(Op):
    """Multiplies all of a volume's values by one random factor, and gives float32.

    Args:
        factor: The least and greatest factor.
        p: The probability of a change.
        field: The field to change.
    """

    factor: tuple[float, float]
    p: float = 1.0
    _: KW_ONLY
    field: str = "image"


@dataclass(frozen=True, repr=False)
class RandomGaussianNoise(Op):
    """Adds independent Gaussian noise to each of a volume's values, and gives float32.

    Args:
        std: The least and greatest standard deviation. One is drawn for each sample.
        p: The probability of a change.
        field: The field to change.
    """

    std: tuple[float, float]
    p: float = 1.0
    _: KW_ONLY
    field: str = "image"
