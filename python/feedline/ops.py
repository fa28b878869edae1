"""Native ops, for `Dataset.map`."""

# Generated from crates/ops by `make generate`. Do not edit.

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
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


@dataclass(frozen=True, repr=False)
class ReadFile(Op):
    """Replaces a path or a URL by the bytes of its file, and so each frame of a video.

    A relative path starts from the folder of the table that has it, or from the folder that was
    opened. It is an error if both have such a file. For data that was not opened from files, it
    starts from the working directory. A local table may name any local file, and a remote one only
    files in the dataset's folder. Any other place needs `root` or `allow`.

    Args:
        field: The field with the path. By default the only string, or the one named like `path`.
        root: The folder or URL that relative paths start from instead. Paths must stay under it.
        allow: Further folders and URL prefixes that paths may point to. `https://` stands for any
            such URL.
    """

    _: KW_ONLY
    field: str | None = None
    root: str | PathLike[str] | None = None
    allow: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None


@dataclass(frozen=True, repr=False)
class DecodeImage(Op):
    """Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM into upright pixels, height × width × 3.

    The format is told from the bytes, never from the name. Grey, palette and CMYK images become
    RGB, transparency is composited on white, and an animation gives its first frame. Colour
    profiles are ignored. The frames of a clip become frames × height × width × 3.

    Pixels are uint8, unless the file has more than 8 bits: then they keep its type and its values,
    such as uint16 or float32. See [image files](images.md) for each format.

    Args:
        mode: `GRAY` gives height × width, with the weights of Pillow's `convert("L")`. `INDEX`
            gives the class numbers of a mask in that shape: palette indices, or grey levels.
            `UNCHANGED` keeps all the file's channels, alpha included; a single one gives height ×
            width.
        apply_exif_orientation: Whether to turn the image upright by its orientation tag, as viewers
            do.
        max_pixels: An image whose header claims more pixels is refused before memory is taken for
            it.
        background: The colour behind transparent pixels in `RGB` and `GRAY`: a grey level or (red,
            green, blue), from 0 to 255 at any depth. `None` drops alpha, and shows what it was
            hiding. A mask is black there instead of white.
        dtype: `"uint8"` converts deeper images to 8 bits: integers keep their highest 8, and floats
            are scaled from 0 to 1. With `INDEX`, the class numbers stay, and must fit.
        field: The field to decode in place. By default the only encoded one, which becomes `image`.
            A list treats several fields with one draw.
    """

    mode: Literal["RGB", "GRAY", "INDEX", "UNCHANGED"] = "RGB"
    apply_exif_orientation: bool = True
    max_pixels: int = 178956970
    background: int | Sequence[int] | None = 255
    dtype: Literal["uint8"] | None = None
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class Resize(Op):
    """Resizes an image, with antialiasing.

    `bilinear` and `bicubic` are within 2 of 255 of Pillow's. `nearest` gives Pillow's bytes, which
    torchvision calls `nearest-exact` on tensors.

    Args:
        size: The new length of the shorter side, keeping the aspect ratio; or (height, width).
        max_size: The greatest length of the longer side, if `size` is one number.
        interpolation: The filter.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class CenterCrop(Op):
    """Cuts out the middle of an image. A side that is too short is padded with zeros.

    Args:
        size: The side of a square, or (height, width).
        mask_fill: What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    size: int | Sequence[int]
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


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
        mask_fill: The value of constant padding in `mask`, such as 255 for pixels that are to be
            ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    size: int | Sequence[int]
    padding: int | Sequence[int] = 0
    pad_if_needed: bool = False
    fill: int | Sequence[int] = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(Op):
    """Cuts out a part of random area and aspect ratio, and resizes it as `Resize` does.

    The part is drawn as torchvision draws it: ten tries, and then a central crop.

    Args:
        size: The side of a square result, or (height, width).
        scale: The least and greatest area of the part, as fractions of the image's.
        ratio: The least and greatest width of the part over its height.
        interpolation: The filter.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    size: int | Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (0.75, 1.3333333333333333)
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomHorizontalFlip(Op):
    """Swaps left and right, at random.

    Args:
        p: The probability of a flip.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomVerticalFlip(Op):
    """Swaps top and bottom, at random.

    Args:
        p: The probability of a flip.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomRotation(Op):
    """Turns an image anticlockwise by a random angle.

    `nearest` gives Pillow's bytes, and the other filters are within 1 of 255 of Pillow's.

    Args:
        degrees: The angle is from `-x` to `x` degrees, or in (low, high).
        interpolation: The filter.
        expand: Whether the result grows to hold all of the image.
        center: The (x, y) to turn about. By default the middle.
        fill: What lies beyond the image: one number, or one for each channel.
        mask_fill: What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    degrees: float | Sequence[float]
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    expand: bool = False
    center: tuple[float, float] | None = None
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomAffine(Op):
    """Turns, shifts, scales and shears an image at random, and keeps its size.

    It is as close to Pillow as `RandomRotation` is, except that `nearest` may take the neighbour
    where a pixel's centre falls on an edge.

    Args:
        degrees: The clockwise angle is from `-x` to `x` degrees, or in (low, high).
        translate: The greatest shift either way, as fractions of (width, height).
        scale: The least and greatest factor.
        shear: In degrees: from `-x` to `x` along x, (low, high) along x, or that and then along y.
        interpolation: The filter.
        fill: What lies beyond the image: one number, or one for each channel.
        center: The (x, y) that stays. By default the middle.
        mask_fill: What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    degrees: float | Sequence[float]
    translate: tuple[float, float] | None = None
    scale: tuple[float, float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    fill: int | Sequence[int] = 0
    center: tuple[float, float] | None = None
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class ColorJitter(Op):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    The first three give the bytes of Pillow's `ImageEnhance`. The hue is within 1 of 255 of
    torchvision's on tensors, which is finer than Pillow's.

    Args:
        brightness: The factor is from `max(0, 1 - x)` to `1 + x`, or in (low, high).
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: The turn of the colour wheel is from `-x` to `x`, or in (low, high); at most 0.5.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    brightness: float | Sequence[float] = 0.0
    contrast: float | Sequence[float] = 0.0
    saturation: float | Sequence[float] = 0.0
    hue: float | Sequence[float] = 0.0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class Grayscale(Op):
    """Makes an image grey, with the bytes of Pillow's `convert("L")`.

    Args:
        num_output_channels: 1 gives height × width, and 3 gives three equal channels.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    num_output_channels: int = 1
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomGrayscale(Op):
    """Makes an image grey and keeps its channels, with Pillow's bytes.

    Args:
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.1
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class GaussianBlur(Op):
    """Blurs with a Gaussian of random width, within 1 of 255 of torchvision's.

    Args:
        kernel_size: The odd side of the kernel, or (width, height).
        sigma: The standard deviation in pixels, or its (low, high).
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomPosterize(Op):
    """Keeps only the highest bits of each value, with Pillow's bytes.

    Args:
        bits: How many bits stay, from 0 to 8.
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    bits: int
    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomSolarize(Op):
    """Inverts the values from a threshold up, with Pillow's bytes.

    Args:
        threshold: The least value that is inverted, on the scale from 0 to 255.
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    threshold: float
    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomAutocontrast(Op):
    """Stretches each channel from black to white, with Pillow's bytes.

    Args:
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomEqualize(Op):
    """Evens out each channel's histogram, with Pillow's bytes.

    Args:
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomInvert(Op):
    """Takes each value from 255.

    Args:
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomAdjustSharpness(Op):
    """Sharpens or smooths an image, with the bytes of Pillow's `ImageEnhance`.

    Args:
        sharpness_factor: 0 smooths, 1 changes nothing and 2 sharpens.
        p: The probability that it does.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    sharpness_factor: float
    p: float = 0.5
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandAugment(Op):
    """Applies some of 14 augmentations, each chosen uniformly, at one strength.

    Each is as close to Pillow as the op that does it alone. Boxes and masks move too.

    Args:
        num_ops: How many are applied.
        magnitude: The strength, below `num_magnitude_bins`.
        num_magnitude_bins: How many strengths there are.
        interpolation: The filter of turns, shears and shifts.
        fill: What lies beyond the image: one number, or one for each channel.
        mask_fill: What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class TrivialAugmentWide(Op):
    """Applies one of 14 augmentations at one of a wide range of strengths, both chosen uniformly.

    Each is as close to Pillow as the op that does it alone. Boxes and masks move too.

    Args:
        num_magnitude_bins: How many strengths there are.
        interpolation: The filter of turns, shears and shifts.
        fill: What lies beyond the image: one number, or one for each channel.
        mask_fill: What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    num_magnitude_bins: int = 31
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class AutoAugment(Op):
    """Applies one of the 25 pairs of augmentations that were learnt for a dataset.

    Each is as close to Pillow as the op that does it alone. Boxes and masks move too.

    Args:
        policy: The dataset that they were learnt for.
        interpolation: The filter of turns, shears and shifts.
        fill: What lies beyond the image: one number, or one for each channel.
        mask_fill: What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    fill: int | Sequence[int] = 0
    mask_fill: int = 0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class Normalize(Op):
    """Turns pixels into floats, `(pixel / max_value - mean) / std`, with the channels first.

    It does the work of torchvision's `ToTensor` and `Normalize`. A grey image of height × width
    gains a channel axis, and a clip keeps its frames first. `Normalize(0, 1)` only scales to the
    range from 0 to 1.

    Args:
        mean: One number, or one for each channel, on the scale from 0 to 1. Or what
            `Dataset.statistics` gave, with no `std`.
        std: One number, or one for each channel, on the scale from 0 to 1.
        dtype: The result's type. The 16-bit types are the float32 result, rounded to nearest.
        layout: The order of the result's axes.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
        max_value: The pixel value that becomes 1, such as 4095 for a 12-bit scan. By default that
            of each image's type: 255 for uint8, 65535 for uint16 and 1 for floats.
    """

    mean: float | Sequence[float] | Statistics
    std: float | Sequence[float] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    layout: Literal["CHW", "HWC"] = "CHW"
    _: KW_ONLY
    field: str | Sequence[str] | None = None
    max_value: float | None = None


@dataclass(frozen=True, repr=False)
class RandomErasing(Op):
    """Overwrites a random rectangle, which is drawn as torchvision draws it.

    It usually comes after `Normalize`, so that 0 is the mean colour. It takes pixels of any type.

    Args:
        p: The probability that it does.
        scale: The least and greatest area of the rectangle, as fractions of the image's.
        ratio: The least and greatest height of the rectangle over its width.
        value: One number, one for each channel, or `"random"`: normal noise, or for integers
            uniform.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0.0
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class MixUp(Op):
    """Blends each image of a batch with the one before it, and their labels alike, as torchvision
    does.

    It works on batches, after `Normalize`. Labels become float32 rows of class probabilities.
    Stand-ins are left out of the blend, and the repeats of a sample are kept apart.

    Args:
        alpha: The share of an image's own pixels is drawn from Beta(alpha, alpha), once for each
            batch.
        num_classes: How many classes there are. By default as many as the dataset names.
        label_field: The field with class numbers or probabilities. By default `label`.
        field: The field to change. By default the only image.
    """

    alpha: float = 1.0
    num_classes: int | None = None
    label_field: str | None = None
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class CutMix(Op):
    """Pastes a rectangle of the image before it into each image of a batch, as torchvision does.

    It works on batches. Labels become float32 rows of class probabilities, by area. Stand-ins are
    left out.

    Args:
        alpha: The share of an image's own pixels is drawn from Beta(alpha, alpha), once for each
            batch.
        num_classes: How many classes there are. By default as many as the dataset names.
        label_field: The field with class numbers or probabilities. By default `label`.
        field: The field to change. By default the only image.
    """

    alpha: float = 1.0
    num_classes: int | None = None
    label_field: str | None = None
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class RandomApply(Op):
    """Applies some ops in order, or none of them. They must keep each field's type.

    Args:
        transforms: The ops: all for samples, or all for batches.
        p: The probability that it does.
    """

    transforms: Sequence[Op]
    p: float = 0.5


@dataclass(frozen=True, repr=False)
class RandomChoice(Op):
    """Applies one of some ops. They must give fields of the same types.

    Args:
        transforms: The ops: all for samples, or all for batches. `RandomApply(ops, p=1)` makes one
            of several.
        p: How likely each is, in any unit. By default equally.
    """

    transforms: Sequence[Op]
    p: Sequence[float] | None = None


@dataclass(frozen=True, repr=False)
class RandomShortestSize(Op):
    """Resizes an image so that its shorter side has one of some lengths, as `Resize` would.

    Args:
        min_size: The lengths, which are equally likely.
        max_size: The greatest length of the longer side.
        interpolation: The filter.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class ScaleJitter(Op):
    """Resizes an image to fit a random multiple of a size, and keeps its aspect ratio.

    Args:
        target_size: The side of a square, or (width, height) as in torchvision.
        scale_range: The least and greatest multiple.
        interpolation: The filter.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    target_size: int | Sequence[int]
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class RandomIoUCrop(Op):
    """SSD's crop: a random part that overlaps a box enough, drawn as torchvision draws it.

    A box whose centre lies outside the part becomes zeros, so put `SanitizeBoundingBoxes` after it.
    An image without boxes stays whole.

    Args:
        min_scale: The least side of the part, as a fraction of the image's.
        max_scale: The greatest.
        min_aspect_ratio: The least width of the part over its height.
        max_aspect_ratio: The greatest.
        sampler_options: The least overlaps to choose from. 1 leaves the image whole.
        trials: How many parts are tried before another overlap is chosen.
        field: The field to change. By default the only image. A list treats several fields with one
            draw.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
    trials: int = 40
    _: KW_ONLY
    field: str | Sequence[str] | None = None


@dataclass(frozen=True, repr=False)
class SanitizeBoundingBoxes(Op):
    """Drops the boxes that are too small or reach beyond the image, with their labels, masks and
    keypoints.

    They are counted as `boxes_dropped` in the loader's statistics. It may come before or after
    `Normalize`. It keeps the same boxes as torchvision.

    Args:
        min_size: The least width and height, in pixels.
        min_area: The least area.
        drop_crowds: Whether the boxes of crowds go too, as the field `iscrowd` marks them.
        per_box: More fields with an entry for each box, beside `labels`, `masks`, `iscrowd` and
            `area`.
        field: The image. By default the only one.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    drop_crowds: bool = False
    per_box: str | Sequence[str] | None = None
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class SampleFrames(Op):
    """Chooses the frames of a clip from a video, and reads only their files.

    The video is a list of paths or of image files, for `DecodeImage` to follow, or else an array of
    frames. One that is too short repeats its last frame, and is counted as `clips_padded`.

    Args:
        num_frames: How many frames a clip has.
        stride: From one frame to the next, under `random` and `center`.
        sampling: One stretch at a `random` place or in the `center`; or one frame from each of as
            many equal parts: the middle one (`uniform`) or a random one (`segments`).
        field: The field to change. By default `video`.
    """

    num_frames: int
    stride: int = 1
    sampling: Literal["random", "center", "uniform", "segments"] = "random"
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class Tokenize(Op):
    """Turns a string, or bytes in UTF-8, into the int64 ids that Hugging Face's tokenizers gives.

    The file's own padding and truncation are not used. Bytes that are no UTF-8 are a bad sample.
    With Whisper's tokenizer, the result is the model's `labels`: with the language and the task,
    and without the start token.

    Args:
        tokenizer: The path of a `tokenizer.json`, or of its folder.
        add_special_tokens: Whether the tokenizer adds its own, such as `[CLS]`.
        eos: A token to put after each text, such as `"<|endoftext|>"`.
        max_length: The most tokens, special ones included. A text that loses its end is counted as
            `texts_truncated` in the loader's statistics.
        field: The field to change in place. By default `text`, or the only string unless it may be
            metadata such as an id. That becomes `input_ids`, or `labels` for Whisper.
        language: For a multilingual Whisper, the code of the spoken language, such as `"en"`.
        task: For Whisper, `"transcribe"` (the default) or `"translate"`.
    """

    tokenizer: str | PathLike[str]
    add_special_tokens: bool = True
    eos: str | None = None
    max_length: int | None = None
    _: KW_ONLY
    field: str | None = None
    language: str | None = None
    task: str | None = None


@dataclass(frozen=True, repr=False)
class DecodeAudio(Op):
    """Decodes WAV, FLAC, MP3, Ogg Vorbis or NIST SPHERE, or a segment of it, into float32 from -1
    to 1.

    The format is told from the bytes. MP3 is within 1e-4 of FFmpeg's values and Vorbis of
    soundfile's, and the others give soundfile's exactly. Ogg with over two channels has them in
    WAV's order. A file that is empty or cut short is a bad sample, as is damage that its format can
    show, and a segment beyond the end.

    Args:
        sample_rate: The rate to resample to, as `Resample` does. By default each file keeps its
            own. Either goes into the field `sample_rate`.
        mono: Whether to give the mean of the channels. Otherwise the result is channels × time.
        field: The field to decode in place. By default the only one that could be, which becomes
            `audio`.
        offset: Where the segment starts: seconds, or the field that holds them. By default a field
            such as `offset` or `start`, if there is one. Pass 0 to ignore such fields.
        duration: The segment's length: seconds, or the field that holds them. If the start is from
            a field, a field such as `end` or `duration` is the default. Otherwise it is the rest of
            the file.
    """

    sample_rate: int | None = None
    mono: bool = True
    _: KW_ONLY
    field: str | None = None
    offset: float | str | None = None
    duration: float | str | None = None


@dataclass(frozen=True, repr=False)
class Resample(Op):
    """Changes a waveform's sample rate, within 1e-5 of torchaudio's default filter.

    Args:
        sample_rate: The new rate, which also goes into the field `sample_rate`.
        orig_freq: The old rate. By default the one that `DecodeAudio` found, or the field
            `sample_rate`.
        field: The field to change. By default `audio`.
    """

    sample_rate: int
    orig_freq: int | None = None
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class ToMono(Op):
    """Turns channels × time into the mean of the channels.

    Args:
        field: The field to change. By default `audio`.
    """

    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class SpeedPerturbation(Op):
    """Plays a waveform faster or slower, pitch and all, by resampling it as `Resample` does.

    Args:
        factors: The speeds, which are equally likely. They are rounded to thousandths.
        field: The field to change. By default `audio`.
    """

    factors: float | Sequence[float] = (0.9, 1.0, 1.1)
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class PadOrTrim(Op):
    """Gives the last axis of a waveform or a spectrogram one length, with zeros at its end.

    One that was longer is counted as `samples_trimmed` in the loader's statistics.

    Args:
        length: The length, in the axis's own steps.
        position: Which part of a longer one stays.
        field: The field to change. By default `audio`.
    """

    length: int
    position: Literal["start", "center", "random"] = "start"
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class LogMelSpectrogram(Op):
    """Turns a waveform into the logarithm of its mel spectrogram, as mels × frames.

    It takes a Hann window, and is within 1e-3 of torchaudio's `MelSpectrogram` and a logarithm,
    down to 50 dB below a frame's loudest mel. Below that, float32's rounding shows in both. A
    waveform that is known to have another rate is an error.

    Args:
        sample_rate: The waveform's rate.
        n_fft: The points of each transform. A large prime factor makes it slow.
        win_length: The window's length. By default `n_fft`.
        hop_length: From one frame to the next. By default half the window.
        f_min: The lowest frequency.
        f_max: The highest. By default half the rate.
        n_mels: How many filters there are.
        power: 2 for power, or 1 for magnitude.
        center: Whether frames are centred on their times, with the waveform's ends mirrored.
        even_areas: Whether all filters have the same area, which torchaudio calls `norm="slaney"`.
        mel_scale: How the filters are spaced.
        log: The logarithm.
        floor: Less than this is raised to it first.
        field: The field to change. By default `audio`.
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


@dataclass(frozen=True, repr=False)
class WhisperLogMel(Op):
    """Turns a waveform of 16 kHz into Whisper's features, within 1e-4 of
    `WhisperFeatureExtractor`'s.

    It is padded with silence or trimmed first, which is counted as `samples_trimmed`. A recording
    that is too long and has a transcript is a bad sample, since the two would no longer match.

    Args:
        n_mels: 80, or 128 for large-v3.
        seconds: How long the model's input is. Each second gives 100 frames.
        field: The field to change in place. By default `audio`, which becomes `input_features`.
    """

    n_mels: int = 80
    seconds: int = 30
    _: KW_ONLY
    field: str | None = None


@dataclass(frozen=True, repr=False)
class SpecAugment(Op):
    """Masks random stretches of time and bands of frequency, drawn as torchaudio draws them.

    It takes a spectrogram that ends in frequencies × frames, and gives float32.

    Args:
        n_time_masks: How many stretches are masked.
        time_mask_param: Each has fewer frames than this.
        n_freq_masks: How many bands are masked.
        freq_mask_param: Each has fewer rows than this.
        p: The greatest share of the frames or rows in one mask.
        zero_masking: Whether masks hold 0. Otherwise they hold the spectrogram's mean.
        field: The field to change. By default `audio` or `input_features`.
    """

    n_time_masks: int = 2
    time_mask_param: int = 100
    n_freq_masks: int = 2
    freq_mask_param: int = 27
    p: float = 1.0
    zero_masking: bool = False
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
        label_field: The volume or volumes that hold classes; `()` for none. By default `label`, if
            there is one. It must be given if any volume but that and `image` has integers.
        field: The field or fields to change. By default every volume.
    """

    spacing: float | Sequence[float]
    label_field: str | Sequence[str] | None = None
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
        label_field: The volume that holds the classes.
        field: The field or fields to change. By default every volume.
    """

    size: int | Sequence[int]
    foreground: float = 0.0
    label_field: str = "label"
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
