"""Native ops, for `Dataset.map`."""

# Generated from the Rust declarations by `make generate`. Do not edit.

from collections.abc import Sequence
from dataclasses import KW_ONLY
from os import PathLike
from typing import Literal

from feedline._op import Op
from feedline._statistics import Statistics

__all__ = [
    "AutoAugment",
    "Cast",
    "CenterCrop",
    "ChannelsFirst",
    "ClipIntensity",
    "ColorJitter",
    "CutMix",
    "DecodeAudio",
    "DecodeImage",
    "GaussianBlur",
    "Grayscale",
    "LogMelSpectrogram",
    "MixUp",
    "Normalize",
    "NormalizeIntensity",
    "Op",
    "PadOrTrim",
    "PadVolume",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomBrightness",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGaussianNoise",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomVolumeCrop",
    "RandomVolumeFlip",
    "ReadFile",
    "Resample",
    "ResampleVolume",
    "Resize",
    "SampleFrames",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "SpecAugment",
    "SpeedPerturbation",
    "Standardize",
    "ToMono",
    "Tokenize",
    "TrivialAugmentWide",
    "WhisperLogMel",
]


class DecodeImage(Op):
    """Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM to upright pixels, height × width × 3.

    The format is detected from the bytes, never the name. Grayscale, palette and CMYK images become
    RGB, transparency is composited on white, and an animation gives its first frame. Color profiles
    are ignored. A clip becomes frames × height × width × 3.

    Pixels are uint8, but a file with more than 8 bits keeps its dtype and values, such as uint16 or
    float32. See [image files](images.md) for each format.

    Args:
        mode: `GRAY` returns height × width, weighted as Pillow's `convert("L")`. `INDEX` returns a
            mask's class numbers in that shape: palette indices or gray levels. `UNCHANGED` keeps
            all channels, including alpha; a single channel gives height × width.
        apply_exif_orientation: Whether to apply the orientation tag, as viewers do.
        max_pixels: An image whose header claims more pixels is rejected before any allocation.
        background: The color behind transparent pixels in `RGB` and `GRAY`: a gray level or (red,
            green, blue), from 0 to 255 at any bit depth. `None` drops alpha and shows the pixels
            under it. For a mask, white is replaced by black.
        dtype: `"uint8"` converts deeper images to 8 bits: integers keep their highest 8, and floats
            are scaled from [0, 1]. With `INDEX`, class numbers are unchanged and must fit.
        field: The field to decode in place (default: the only encoded one, which is renamed
            `image`). Fields in a list share their random parameters.
        reduce: Whether a JPEG that the next ops crop and shrink is decoded at 1/2, 1/4 or 1/8 of
            its size, as with Pillow's `draft`. It is faster, and [changes pixels
            slightly](images.md#reduced-decoding).

    Example:
        ds.map(ops.DecodeImage("INDEX", field="mask"))
    """

    mode: Literal["RGB", "GRAY", "INDEX", "UNCHANGED"] = "RGB"
    apply_exif_orientation: bool = True
    max_pixels: int = 178956970
    background: int | Sequence[int] | None = 255
    dtype: Literal["uint8"] | None = None
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    reduce: bool = False


class Resize(Op):
    """Resizes an image, with antialiasing.

    Every filter that Pillow has gives Pillow's bytes. torchvision calls its `nearest` `nearest-
    exact` on tensors. `area` is within 1/255 of OpenCV's `INTER_AREA`.

    Args:
        size: The new length of the shorter side, keeping the aspect ratio; or (height, width).
        max_size: The maximum length of the longer side, if `size` is one number.
        interpolation: The interpolation filter.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.Resize(256))
    """

    size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class CenterCrop(Op):
    """Crops the center of an image. A side that is too short is padded with zeros.

    Args:
        size: The side of a square, or (height, width).
        mask_fill: The value outside `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.CenterCrop(224))
    """

    size: int | Sequence[int]
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomCrop(Op):
    """Crops an image at a uniformly random position, after optional padding.

    Args:
        size: The side of a square, or (height, width).
        padding: Padding to add first: for all sides, (horizontal, vertical), or (left, top, right,
            bottom).
        pad_if_needed: Whether to pad an image that is smaller than the crop. Otherwise that is an
            error.
        fill: The constant padding value: one number, or one per channel.
        padding_mode: Pad with `fill`, with the edge pixel, or with the image mirrored without
            (`reflect`) or with (`symmetric`) its edge pixel.
        mask_fill: The constant padding value for `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomCrop(32, padding=4))
    """

    size: int | Sequence[int]
    padding: int | Sequence[int] = 0
    pad_if_needed: bool = False
    fill: int | Sequence[int] = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomResizedCrop(Op):
    """Crops a region of random area and aspect ratio, and resizes it as `Resize` does.

    The region is chosen as in torchvision: ten attempts, then a center crop.

    Args:
        size: The side of a square output, or (height, width).
        scale: The range of the crop's area, as a fraction of the image's.
        ratio: The range of the crop's width divided by its height.
        interpolation: The interpolation filter.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomResizedCrop(224))
    """

    size: int | Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (0.75, 1.3333333333333333)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomHorizontalFlip(Op):
    """Flips an image left to right, at random.

    Args:
        p: The probability of a flip.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomHorizontalFlip())
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomVerticalFlip(Op):
    """Flips an image top to bottom, at random.

    Args:
        p: The probability of a flip.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomVerticalFlip(p=0.5))
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomRotation(Op):
    """Rotates an image counter-clockwise by a random angle.

    `nearest` matches Pillow exactly; the other filters are within 1/255.

    Args:
        degrees: The angle's range: `x` for (-x, x), or (low, high).
        interpolation: The interpolation filter: `nearest`, `bilinear` or `bicubic`.
        expand: Whether to enlarge the output to fit the whole image.
        center: The (x, y) to rotate about (default: the center).
        fill: The value outside the image: one number, or one per channel.
        mask_fill: The value outside `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomRotation(15))
    """

    degrees: float | Sequence[float]
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "nearest"
    expand: bool = False
    center: tuple[float, float] | None = None
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomAffine(Op):
    """Randomly rotates, translates, scales and shears an image, keeping its size.

    It matches Pillow as `RandomRotation` does, except that `nearest` may pick the neighbour where a
    pixel's center falls on an edge.

    Args:
        degrees: The clockwise angle's range: `x` for (-x, x), or (low, high).
        translate: The maximum shift in each direction, as fractions of (width, height).
        scale: The range of the scale factor.
        shear: Degrees along x, as `x` for (-x, x) or (low, high); or four numbers, for x and then
            y.
        interpolation: The interpolation filter: `nearest`, `bilinear` or `bicubic`.
        fill: The value outside the image: one number, or one per channel.
        center: The (x, y) that stays fixed (default: the center).
        mask_fill: The value outside `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomAffine(10, translate=(0.1, 0.1)))
    """

    degrees: float | Sequence[float]
    translate: tuple[float, float] | None = None
    scale: tuple[float, float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "nearest"
    fill: int | Sequence[int] = 0
    center: tuple[float, float] | None = None
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class ColorJitter(Op):
    """Randomly changes brightness, contrast, saturation and hue, in a random order.

    The first three match `ImageEnhance` exactly in older Pillows, and with `round_blends` in Pillow
    13.1. Hue is within 1/255 of torchvision on tensors, which is more precise than Pillow.

    Args:
        brightness: The factor's range: `x` for (max(0, 1 - x), 1 + x), or (low, high).
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: The hue shift's range: `x` for (-x, x), or (low, high). At most 0.5.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        round_blends: Whether to round enhanced values half up, as Pillow 13.1 does. The default
            truncates them, as older versions do.

    Example:
        ds.map(ops.ColorJitter(0.4, 0.4, 0.4, 0.1))
    """

    brightness: float | Sequence[float] = 0.0
    contrast: float | Sequence[float] = 0.0
    saturation: float | Sequence[float] = 0.0
    hue: float | Sequence[float] = 0.0
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    round_blends: bool = False


class Grayscale(Op):
    """Converts an image to grayscale, exactly as Pillow's `convert("L")` does.

    Args:
        num_output_channels: 1 gives height × width, and 3 gives three equal channels.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.Grayscale(3))
    """

    num_output_channels: int = 1
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomGrayscale(Op):
    """Converts an image to grayscale, keeping its channels. Matches Pillow exactly.

    Args:
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomGrayscale(p=0.2))
    """

    p: float = 0.1
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class GaussianBlur(Op):
    """Blurs with a Gaussian of random sigma, within 1/255 of torchvision.

    Args:
        kernel_size: The kernel's odd size, or (width, height).
        sigma: The standard deviation in pixels, or its (low, high).
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.GaussianBlur(23, sigma=(0.1, 2.0)))
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomPosterize(Op):
    """Keeps only the highest bits of each value. Matches Pillow exactly.

    Args:
        bits: The number of bits to keep, from 0 to 8.
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomPosterize(4))
    """

    bits: int
    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomSolarize(Op):
    """Inverts the values at or above a threshold. Matches Pillow exactly.

    Args:
        threshold: The lowest value to invert, from 0 to 255.
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomSolarize(128, p=0.2))
    """

    threshold: float
    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomAutocontrast(Op):
    """Stretches each channel to the full range.

    It matches older Pillows exactly, and with `integer_autocontrast` Pillow 13.1.

    Args:
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        integer_autocontrast: Whether autocontrast computes in integers, as Pillow 13.1 does. The
            default uses floats, as older versions do, and may be one level darker.

    Example:
        ds.map(ops.RandomAutocontrast())
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    integer_autocontrast: bool = False


class RandomEqualize(Op):
    """Equalizes each channel's histogram. Matches Pillow exactly.

    Args:
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomEqualize())
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomInvert(Op):
    """Subtracts each value from 255.

    Args:
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomInvert(p=0.1))
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomAdjustSharpness(Op):
    """Sharpens or smooths an image.

    It matches `ImageEnhance` exactly in older Pillows, and with `round_blends` in Pillow 13.1.

    Args:
        sharpness_factor: 0 smooths, 1 changes nothing and 2 sharpens.
        p: The probability of applying it.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        round_blends: Whether to round enhanced values half up, as Pillow 13.1 does. The default
            truncates them, as older versions do.

    Example:
        ds.map(ops.RandomAdjustSharpness(2))
    """

    sharpness_factor: float
    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    round_blends: bool = False


class RandAugment(Op):
    """Applies several of 14 augmentations, each chosen uniformly, at one magnitude.

    Each has the tolerance of the corresponding op. Boxes and masks are transformed too.

    Args:
        num_ops: The number of augmentations to apply.
        magnitude: The magnitude, below `num_magnitude_bins`.
        num_magnitude_bins: The number of magnitudes.
        interpolation: The filter for rotations and shears: `nearest`, `bilinear` or `bicubic`.
        fill: The value outside the image: one number, or one per channel.
        mask_fill: The value outside `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        round_blends: Whether to round enhanced values half up, as Pillow 13.1 does. The default
            truncates them, as older versions do.
        integer_autocontrast: Whether autocontrast computes in integers, as Pillow 13.1 does. The
            default uses floats, as older versions do, and may be one level darker.

    Example:
        ds.map(ops.RandAugment(num_ops=2, magnitude=9))
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "nearest"
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    round_blends: bool = False
    integer_autocontrast: bool = False


class TrivialAugmentWide(Op):
    """Applies one of 14 augmentations at one of a wide range of magnitudes, both chosen uniformly.

    Each has the tolerance of the corresponding op. Boxes and masks are transformed too.

    Args:
        num_magnitude_bins: The number of magnitudes.
        interpolation: The filter for rotations and shears: `nearest`, `bilinear` or `bicubic`.
        fill: The value outside the image: one number, or one per channel.
        mask_fill: The value outside `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        round_blends: Whether to round enhanced values half up, as Pillow 13.1 does. The default
            truncates them, as older versions do.
        integer_autocontrast: Whether autocontrast computes in integers, as Pillow 13.1 does. The
            default uses floats, as older versions do, and may be one level darker.

    Example:
        ds.map(ops.TrivialAugmentWide(interpolation="bilinear"))
    """

    num_magnitude_bins: int = 31
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "nearest"
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    round_blends: bool = False
    integer_autocontrast: bool = False


class AutoAugment(Op):
    """Applies one of the 25 pairs of augmentations that were learned for a dataset.

    Each has the tolerance of the corresponding op. Boxes and masks are transformed too.

    Args:
        policy: The dataset that they were learned for.
        interpolation: The filter for rotations and shears: `nearest`, `bilinear` or `bicubic`.
        fill: The value outside the image: one number, or one per channel.
        mask_fill: The value outside `mask`, such as an ignore index of 255.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        round_blends: Whether to round enhanced values half up, as Pillow 13.1 does. The default
            truncates them, as older versions do.
        integer_autocontrast: Whether autocontrast computes in integers, as Pillow 13.1 does. The
            default uses floats, as older versions do, and may be one level darker.

    Example:
        ds.map(ops.AutoAugment("cifar10"))
    """

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "nearest"
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    round_blends: bool = False
    integer_autocontrast: bool = False


class RandomShortestSize(Op):
    """Resizes an image as `Resize` does, with a random length for its shorter side.

    Args:
        min_size: Equally likely lengths.
        max_size: The maximum length of the longer side.
        interpolation: The interpolation filter.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomShortestSize((480, 640, 800), max_size=1333))
    """

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class ScaleJitter(Op):
    """Resizes an image to fit a random multiple of a size, keeping its aspect ratio.

    Args:
        target_size: The side of a square, or (width, height) as in torchvision.
        scale_range: The range of the multiple.
        interpolation: The interpolation filter.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.ScaleJitter(1024))
    """

    target_size: int | Sequence[int]
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "area"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomIoUCrop(Op):
    """SSD's crop: a random region with enough IoU with a box, chosen as in torchvision.

    A box whose center is outside the crop becomes zeros, so follow this with
    `SanitizeBoundingBoxes`. An image without boxes is not cropped.

    Args:
        min_scale: The crop's minimum side, as a fraction of the image's.
        max_scale: Its maximum side.
        min_aspect_ratio: The crop's minimum width divided by its height.
        max_aspect_ratio: Its maximum aspect ratio.
        sampler_options: The IoU thresholds to choose from. 1 means no crop.
        trials: The number of attempts before another threshold is chosen.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomIoUCrop())
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
    trials: int = 40
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class Normalize(Op):
    """Converts pixels to floats, `(pixel / max_value - mean) / std`, with channels first.

    It replaces torchvision's `ToTensor` and `Normalize`. A height × width image gains a channel
    axis, and a clip keeps its frames first. `Normalize(0, 1)` only scales to [0, 1].

    Args:
        mean: One number, or one per channel, on a scale of 0 to 1. Or the result of
            `Dataset.statistics`, without `std`.
        std: One number, or one per channel, on a scale of 0 to 1.
        dtype: The output dtype. 16-bit types are the float32 result, rounded to nearest.
        layout: The order of the output's axes.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.
        max_value: The pixel value that maps to 1, such as 4095 for a 12-bit scan (default: 255 for
            uint8, 65535 for uint16, 1 for floats).
        scaling: To match torchvision's last bit on uint8 pixels: `divide` for its `ToTensor`, or
            `multiply` for its `ToDtype`. The default is one faster multiplication and addition.

    Example:
        ds.map(ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    """

    mean: float | Sequence[float] | Statistics
    std: float | Sequence[float] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    layout: Literal["CHW", "HWC"] = "CHW"
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    max_value: float | None = None
    scaling: Literal["divide", "multiply"] | None = None


class RandomErasing(Op):
    """Overwrites a random rectangle, chosen as in torchvision.

    It usually follows `Normalize`, so that 0 is the mean color. It accepts any dtype.

    Args:
        p: The probability of applying it.
        scale: The range of the rectangle's area, as a fraction of the image's.
        ratio: The range of the rectangle's height divided by its width.
        value: One number, one per channel, or `"random"`: normal noise, or uniform for integers.
        field: The field to transform (default: the only image). Fields in a list share their random
            parameters.

    Example:
        ds.map(ops.RandomErasing(p=0.25, value="random"))
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0.0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class MixUp(Op):
    """Blends each image and label of a batch with the previous one, as torchvision does.

    It works on batches, after `Normalize`. Labels become float32 class probabilities. Padding and
    replacement samples are not mixed, and repeats of a sample are kept apart.

    Args:
        alpha: An image's own weight is sampled from Beta(alpha, alpha), once per batch.
        num_classes: The number of classes (default: from the dataset).
        label_field: The field with class numbers or probabilities (default: `label`).
        field: The field to transform (default: the only image).

    Example:
        ds.map(ops.MixUp(alpha=0.2, num_classes=1000))
    """

    alpha: float = 1.0
    num_classes: int | None = None
    label_field: str | None = None
    _: KW_ONLY
    field: str | None = None


class CutMix(Op):
    """Pastes a rectangle from the previous image into each image of a batch, as torchvision does.

    It works on batches. Labels become float32 class probabilities, weighted by area. Padding and
    replacement samples are not mixed.

    Args:
        alpha: An image's own weight is sampled from Beta(alpha, alpha), once per batch.
        num_classes: The number of classes (default: from the dataset).
        label_field: The field with class numbers or probabilities (default: `label`).
        field: The field to transform (default: the only image).

    Example:
        ds.map(ops.CutMix(num_classes=1000))
    """

    alpha: float = 1.0
    num_classes: int | None = None
    label_field: str | None = None
    _: KW_ONLY
    field: str | None = None


class SanitizeBoundingBoxes(Op):
    """Drops boxes that are too small or extend past the image, with their labels, masks and
    keypoints.

    It keeps the same boxes as torchvision, and may come before or after `Normalize`. Dropped boxes
    are counted as `boxes_dropped` in the loader's statistics.

    Args:
        min_size: The minimum width and height, in pixels.
        min_area: The minimum area.
        drop_crowds: Whether to also drop the boxes flagged in the field `iscrowd`.
        per_box: Fields with one entry per box, besides `labels`, `masks`, `iscrowd` and `area`.
        field: The image (default: the only one).

    Example:
        ds.map(ops.SanitizeBoundingBoxes(drop_crowds=True))
    """

    min_size: float = 1.0
    min_area: float = 1.0
    drop_crowds: bool = False
    per_box: str | Sequence[str] | None = None
    _: KW_ONLY
    field: str | None = None


class SampleFrames(Op):
    """Samples a clip's frames from a video, and reads only their files.

    The video is a list of paths or encoded images, to be followed by `DecodeImage`, or an array of
    frames. A video that is too short repeats its last frame, and is counted as `clips_padded`.

    Args:
        num_frames: The number of frames in a clip.
        stride: The distance between frames, for `random` and `center`.
        sampling: One span at a `random` position or in the `center`; or one frame from each of
            `num_frames` equal segments: the middle one (`uniform`) or a random one (`segments`).
        field: The field to transform (default: `video`).

    Example:
        ds.map(ops.SampleFrames(16, stride=2))
    """

    num_frames: int
    stride: int = 1
    sampling: Literal["random", "center", "uniform", "segments"] = "random"
    _: KW_ONLY
    field: str | None = None


class DecodeAudio(Op):
    """Decodes WAV, FLAC, MP3, Ogg Vorbis or NIST SPHERE, or a segment of it, to float32 in [-1, 1].

    The format is detected from the bytes. MP3 is within 1e-4 of FFmpeg and Vorbis within 1e-4 of
    soundfile; the others match soundfile exactly. Ogg with over two channels uses WAV's channel
    order. An empty or truncated file, detectable damage, or a segment past the end is a bad sample.

    Args:
        sample_rate: The rate to resample to, as in `Resample` (default: the file's own). The
            resulting rate is stored in the field `sample_rate`.
        mono: Whether to average the channels. Otherwise the result is channels × time.
        field: The field to decode in place (default: the only candidate, which is renamed `audio`).
        offset: The segment's start in seconds, or the field that holds it (default: a field such as
            `offset` or `start`, if any). Pass 0 to ignore such fields.
        duration: The segment's length in seconds, or the field that holds it (default: a field such
            as `end` or `duration` if the start comes from a field, otherwise the rest of the file).

    Example:
        ds.map(ops.DecodeAudio(sample_rate=16000))
    """

    sample_rate: int | None = None
    mono: bool = True
    _: KW_ONLY
    field: str | None = None
    offset: float | str | None = None
    duration: float | str | None = None


class Resample(Op):
    """Changes a waveform's sample rate, within 1e-5 of torchaudio's default filter.

    Args:
        sample_rate: The new rate, which is also stored in the field `sample_rate`.
        orig_freq: The old rate (default: the one from `DecodeAudio`, or the field `sample_rate`).
        field: The field to transform (default: `audio`).

    Example:
        ds.map(ops.Resample(16000))
    """

    sample_rate: int
    orig_freq: int | None = None
    _: KW_ONLY
    field: str | None = None


class ToMono(Op):
    """Averages the channels of a channels × time waveform.

    Args:
        field: The field to transform (default: `audio`).

    Example:
        ds.map(ops.ToMono())
    """

    _: KW_ONLY
    field: str | None = None


class SpeedPerturbation(Op):
    """Changes a waveform's speed and pitch at random, by resampling as in `Resample`.

    Args:
        factors: Equally likely speeds, rounded to thousandths.
        field: The field to transform (default: `audio`).

    Example:
        ds.map(ops.SpeedPerturbation((0.9, 1.0, 1.1)))
    """

    factors: float | Sequence[float] = (0.9, 1.0, 1.1)
    _: KW_ONLY
    field: str | None = None


class PadOrTrim(Op):
    """Pads the last axis of a waveform or spectrogram with trailing zeros, or trims it, to one
    length.

    Trimmed samples are counted as `samples_trimmed` in the loader's statistics.

    Args:
        length: The number of elements along that axis.
        position: Which part to keep when trimming.
        field: The field to transform (default: `audio`).

    Example:
        ds.map(ops.PadOrTrim(480000))
    """

    length: int
    position: Literal["start", "center", "random"] = "start"
    _: KW_ONLY
    field: str | None = None


class LogMelSpectrogram(Op):
    """Converts a waveform to a log-mel spectrogram, mels × frames.

    It uses a Hann window. It is within 1e-3 of the logarithm of torchaudio's `MelSpectrogram`, down
    to 50 dB below a frame's loudest mel; below that, float32 rounding affects both. A waveform that
    is known to have another sample rate is an error.

    Args:
        sample_rate: The waveform's sample rate.
        n_fft: The FFT size. A large prime factor makes it slow.
        win_length: The window length (default: `n_fft`).
        hop_length: The distance between frames (default: half the window).
        f_min: The lowest frequency.
        f_max: The highest frequency (default: half the sample rate).
        n_mels: The number of mel filters.
        power: 2 for power, or 1 for magnitude.
        center: Whether to center the frames, with reflection padding.
        even_areas: Whether all filters have equal area, as with torchaudio's `norm="slaney"`.
        mel_scale: How the filters are spaced.
        log: The logarithm.
        floor: The lower bound applied before the logarithm.
        field: The field to transform (default: `audio`).

    Example:
        ds.map(ops.LogMelSpectrogram(n_mels=128, hop_length=160))
    """

    sample_rate: int = 16000
    n_fft: int = 400
    win_length: int | None = None
    hop_length: int | None = None
    f_min: float = 0.0
    f_max: float | None = None
    n_mels: int = 80
    power: float = 2.0
    center: bool = True
    even_areas: bool = False
    mel_scale: Literal["htk", "slaney"] = "htk"
    log: Literal["ln", "log10", "db"] = "ln"
    floor: float = 1e-10
    _: KW_ONLY
    field: str | None = None


class WhisperLogMel(Op):
    """Converts a 16 kHz waveform to Whisper's features, within 1e-4 of `WhisperFeatureExtractor`.

    The waveform is first padded with silence, or trimmed and counted as `samples_trimmed`. A
    recording that is too long and has a transcript is a bad sample, since they would no longer
    match.

    Args:
        n_mels: 80, or 128 for large-v3.
        seconds: The length of the model's input, at 100 frames per second.
        field: The field to transform in place (default: `audio`, which is renamed
            `input_features`).

    Example:
        ds.map(ops.WhisperLogMel(n_mels=128))
    """

    n_mels: int = 80
    seconds: int = 30
    _: KW_ONLY
    field: str | None = None


class SpecAugment(Op):
    """Masks random time spans and frequency bands, with torchaudio's distributions.

    It takes a spectrogram whose last axes are frequencies × frames, and returns float32.

    Args:
        n_time_masks: The number of time masks.
        time_mask_param: Each time mask has fewer frames than this.
        n_freq_masks: The number of frequency masks.
        freq_mask_param: Each frequency mask has fewer rows than this.
        p: The maximum fraction of the frames or rows in one mask.
        zero_masking: Whether to fill masks with 0 instead of the spectrogram's mean.
        field: The field to transform (default: `audio` or `input_features`).

    Example:
        ds.map(ops.SpecAugment(time_mask_param=50))
    """

    n_time_masks: int = 2
    time_mask_param: int = 100
    n_freq_masks: int = 2
    freq_mask_param: int = 27
    p: float = 1.0
    zero_masking: bool = False
    _: KW_ONLY
    field: str | None = None


class Tokenize(Op):
    """Tokenizes a string or UTF-8 bytes to int64 ids, exactly as Hugging Face's tokenizers does.

    The file's padding and truncation settings are ignored. Invalid UTF-8 is a bad sample. With
    Whisper's tokenizer, the result is the model's `labels`: with the language and task tokens, and
    without the start token.

    Args:
        tokenizer: The path of a `tokenizer.json`, or of its folder.
        add_special_tokens: Whether to add the tokenizer's special tokens, such as `[CLS]`.
        eos: A token to append to each text, such as `"<|endoftext|>"`.
        max_length: The maximum number of tokens, including special ones. Truncated texts are
            counted as `texts_truncated` in the loader's statistics.
        field: The field to transform in place (default: `text`, or the only string unless it looks
            like metadata such as an id; it is renamed `input_ids`, or `labels` for Whisper).
        language: For a multilingual Whisper, the code of the spoken language, such as `"en"`.
        task: For Whisper, `"transcribe"` (the default) or `"translate"`.

    Example:
        ds.map(ops.Tokenize("tokenizer.json", max_length=512))
    """

    tokenizer: str | PathLike[str]
    add_special_tokens: bool = True
    eos: str | None = None
    max_length: int | None = None
    _: KW_ONLY
    field: str | None = None
    language: str | None = None
    task: str | None = None


class ChannelsFirst(Op):
    """Rearranges every volume to channels × depth × height × width.

    A volume with three axes gains a channel axis of 1. The extra, trailing axes of a NIfTI file
    become its channels. Any other volume already has its channels first.

    Args:
        field: The fields to transform (default: every volume).

    Example:
        ds.map(ops.ChannelsFirst())
    """

    _: KW_ONLY
    field: str | Sequence[str] | None = None


class ResampleVolume(Op):
    """Resamples every volume from the voxel size in the field `spacing` to a new one.

    Each length is multiplied by the old spacing over the new, and rounded down. Labels use the
    nearest voxel and keep their dtype. Other volumes are interpolated trilinearly with aligned
    corners, to float32. Both follow torch's `interpolate`. `spacing` is updated.

    Args:
        spacing: The new voxel size: one number, or one per axis.
        label_field: The volumes that hold classes, or `()` for none (default: `label`, if present).
            Required if a volume other than `label` and `image` has integers.
        field: The fields to transform (default: every volume).

    Example:
        ds.map(ops.ResampleVolume((1.6, 1.2, 1.2)))
    """

    spacing: float | Sequence[float]
    label_field: str | Sequence[str] | None = None
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class PadVolume(Op):
    """Pads every volume to a minimum size by repeating its edge. An odd voxel goes at the end.

    Args:
        size: The minimum side, or (depth, height, width).
        field: The fields to transform (default: every volume).

    Example:
        ds.map(ops.PadVolume(128))
    """

    size: int | Sequence[int]
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomVolumeCrop(Op):
    """Crops the same region from every volume, at a random position or around the label's
    foreground.

    A foreground crop picks a class above 0 that is present, and one of its two largest connected
    components (6-connected, by bounding-box volume). That box is grown or shrunk to `size`, split
    randomly between its ends, and shifted inside the volume. A label without foreground gives a
    random crop.

    Args:
        size: The side of a cube, or (depth, height, width). No volume may be smaller.
        foreground: The probability of a foreground crop.
        label_field: The volume that holds the classes.
        field: The fields to transform (default: every volume).

    Example:
        ds.map(ops.RandomVolumeCrop(128, foreground=0.4))
    """

    size: int | Sequence[int]
    foreground: float = 0.0
    label_field: str = "label"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class RandomVolumeFlip(Op):
    """Flips each of the three axes at random, the same ones in every volume.

    Args:
        p: The probability of flipping each axis: one number, or (depth, height, width).
        field: The fields to transform (default: every volume).

    Example:
        ds.map(ops.RandomVolumeFlip(p=0.5))
    """

    p: float | Sequence[float] = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


class ClipIntensity(Op):
    """Clips a volume's values to a range, and returns float32.

    Args:
        low: The minimum value.
        high: The maximum value.
        field: The field to transform.

    Example:
        ds.map(ops.ClipIntensity(-79, 304))
    """

    low: float
    high: float
    _: KW_ONLY
    field: str = "image"


class NormalizeIntensity(Op):
    """Normalizes a volume to `(value - mean) / std`, in float32.

    Args:
        mean: The mean.
        std: The standard deviation.
        field: The field to transform.

    Example:
        ds.map(ops.NormalizeIntensity(101, 76.9))
    """

    mean: float
    std: float
    _: KW_ONLY
    field: str = "image"


class RandomBrightness(Op):
    """Multiplies a volume by one random factor, and returns float32.

    Args:
        factor: The range of the factor.
        p: The probability of applying it.
        field: The field to transform.

    Example:
        ds.map(ops.RandomBrightness((0.7, 1.3), p=0.1))
    """

    factor: tuple[float, float]
    p: float = 1.0
    _: KW_ONLY
    field: str = "image"


class RandomGaussianNoise(Op):
    """Adds independent Gaussian noise to each voxel, and returns float32.

    Args:
        std: The range of the standard deviation, which is chosen per sample.
        p: The probability of applying it.
        field: The field to transform.

    Example:
        ds.map(ops.RandomGaussianNoise((0, 0.1), p=0.1))
    """

    std: tuple[float, float]
    p: float = 1.0
    _: KW_ONLY
    field: str = "image"


class ReadFile(Op):
    """Replaces a path or URL by the file's bytes; for a video, each frame's.

    A relative path is resolved from its table's folder or from the opened folder; it is an error if
    both have the file. For data that was not opened from files, it is resolved from the working
    directory. A local table may name any local file, and a remote one only files in the dataset's
    folder. Anything else requires `root` or `allow`.

    Args:
        field: The field with the path (default: the only string, or one named like `path`).
        root: The folder or URL to resolve relative paths from instead. Paths must stay under it.
        allow: Other folders and URL prefixes that paths may point to. `https://` allows any such
            URL.

    Example:
        ds.map(ops.ReadFile(field="path", root="/data/images"))
    """

    _: KW_ONLY
    field: str | None = None
    root: str | PathLike[str] | None = None
    allow: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None


class Cast(Op):
    """Converts an array to another dtype without scaling, like NumPy's `astype`.

    Floats outside an integer type's range saturate, and NaN becomes 0.

    Args:
        dtype: The new dtype.
        field: The field to convert (default: `image`, or else the only array).

    Example:
        ds.map(ops.Cast("float32", field="label"))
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


class Standardize(Op):
    """Standardizes a column, or a row of features, to float32: `(value - mean) / std`.

    It computes in float64, so large values such as timestamps keep their differences. NaN stays
    NaN.

    Args:
        mean: One number, or one per element of the last axis. Or the result of
            `Dataset.statistics`, without `std`.
        std: One number, or one per element of the last axis.
        field: The field to transform (default: the only numeric one).

    Example:
        ds.map(ops.Standardize(38.5, 13.6, field="age"))
    """

    mean: float | Sequence[float] | Statistics
    std: float | Sequence[float] | None = None
    _: KW_ONLY
    field: str | None = None


class RandomApply(Op):
    """Applies all of its ops in order, or none of them. They must preserve each field's type.

    Args:
        transforms: The ops: either all per-sample or all per-batch.
        p: The probability of applying them.

    Example:
        ds.map(ops.RandomApply([ops.ColorJitter(0.4, 0.4)], p=0.8))
    """

    transforms: Sequence[Op]
    p: float = 0.5


class RandomChoice(Op):
    """Applies one of its ops, chosen at random. They must produce the same field types.

    Args:
        transforms: The ops: either all per-sample or all per-batch. Group several with
            `RandomApply(ops, p=1)`.
        p: Their relative weights (default: equal).

    Example:
        ds.map(ops.RandomChoice([ops.MixUp(), ops.CutMix()]))
    """

    transforms: Sequence[Op]
    p: Sequence[float] | None = None
