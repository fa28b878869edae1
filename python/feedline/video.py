"""Decodes clips from video files with PyAV: `pip install feedline[video]`."""

import bisect
import contextlib
import copy
import dataclasses
import io
import itertools
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import _native, ops
from feedline._callables import Stateless, UsageError, rng
from feedline._errors import log
from feedline._op import spec
from feedline._output import require

__all__ = ["DecodeVideo"]

_USUAL_NAMES = ("video", "mp4", "webm", "mkv", "mov", "avi")
_CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,mxf,nut,dv,rm,ivf,obu,gif,apng,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,mjpeg"
)
# A playlist that poses as a video must not make FFmpeg read any other file.
_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
_ASF_HEADER = uuid.UUID("75b22630-668e-11cf-a6d9-00aa0062ce6c").bytes_le
_ASF_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_MP4_BOXES = b"ftyp styp moov moof mdat sidx free skip wide uuid".split()
_SLACK_SECONDS = 0.5
# After a cut, frames that refer to a missing frame lie this close to the first keyframe.
_MAX_LEADING_PACKETS = 32
_warned: dict[str, object] = {}


@dataclasses.dataclass(frozen=True)
class DecodeVideo(Stateless):
    """A transform that decodes a video file to a uint8 clip of frames × height × width × 3.

    It selects the same frames as `ops.SampleFrames`, and decodes only from the keyframe before
    each. The clip is rotated and mirrored as the file's display matrix says. Image ops can
    follow it.

    Attributes:
        num_frames: The number of frames in a clip. A video that is too short repeats its last.
        stride: The distance between frames, for `random` and `center`.
        sampling: `random` and `center` take one contiguous window. `uniform` and `segments` split
            the video into equal parts, and take the middle frame or a random frame of each.
        field: The field with a local path or the file's bytes, which is decoded in place. Defaults
            to `video`, or else `mp4` or the like, which is renamed to `video`.

    Example::

        clips = fl.open("videos").map(fl.video.DecodeVideo(16, stride=4), ops.RandomCrop(224))
    """

    num_frames: int
    stride: int = 1
    sampling: Literal["random", "center", "uniform", "segments"] = "random"
    _: dataclasses.KW_ONLY
    field: str | None = None
    _opens_paths = True

    def __post_init__(self) -> None:
        _av()
        self._params()

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        name = self.field or next((name for name in _USUAL_NAMES if name in sample), "video")
        if not isinstance(file := sample.get(name), str | bytes | os.PathLike):
            if name in sample and file is None:
                raise ValueError(f"the field {name!r} has no value")
            raise UsageError(f"it needs a path or bytes in {name!r}; the fields are {list(sample)}")
        if not isinstance(file, bytes):
            self._check_path(file)
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as contents:
            if _lacks_its_end(contents):
                raise ValueError("the video is cut short")
        with contextlib.ExitStack() as containers:
            video = _Video(lambda: containers.enter_context(_open(file)))
            is_random = self.sampling in ("random", "segments")
            seed = int(rng().integers(1 << 63)) if is_random else 0
            numbers = _native.clip_frames(self._params(), len(video.times), seed)
            clip = video.frames(numbers)
        stride = self.stride if self.sampling in ("random", "center") else 1
        if len(video.times) <= (self.num_frames - 1) * stride:
            _warn_of_short_videos(self)
        new_name = self.field or "video"
        return {
            (new_name if own == name else own): (clip if own == name else value)
            for own, value in sample.items()
        }

    def _check_path(self, path: str | os.PathLike[str]) -> None:
        if not self._opens_paths:
            raise UsageError("remote data may not name a local file; put ops.ReadFile() before it")
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"{os.fspath(path)} is not a regular file")

    def _params(self) -> str:
        return spec(ops.SampleFrames(self.num_frames, self.stride, self.sampling))[1]


def _confined(transform: Any, dataset: _native.Dataset) -> Any:
    """Restricts `transform` for `dataset`, so that remote data never reads a local file."""
    if isinstance(transform, DecodeVideo) and dataset.has_remote_rows():
        transform = copy.copy(transform)
        object.__setattr__(transform, "_opens_paths", False)
    return transform


def _open(file: str | bytes | os.PathLike[str]) -> Any:
    source = io.BytesIO(file) if isinstance(file, bytes) else f"file:{os.fspath(file)}"
    # Before version 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise.
    lenient = {"metadata_errors": "replace"} if _av().__version__.startswith("18.") else {}
    return _av().open(source, options=_OPTIONS, **lenient)


def _lacks_its_end(file: IO[bytes]) -> bool:
    """Whether an MP4, AVI or WMV file is shorter than it says, which FFmpeg does not report."""
    head = file.read(4096)
    size = file.seek(0, os.SEEK_END)
    if head.startswith(_ASF_HEADER) and (at := head.find(_ASF_PROPERTIES)) > 0:
        is_live = int.from_bytes(head[at + 88 : at + 92], "little") & 1
        return not is_live and size < int.from_bytes(head[at + 40 : at + 48], "little")
    end = 0
    while head[4:8] in _MP4_BOXES:
        length = int.from_bytes(head[8:16] if head[:4] == b"\0\0\0\1" else head[:4], "big")
        if length < 8 or end + length > size:
            return length >= 8
        end = file.seek(end + length)
        head = file.read(16)
    # A large AVI file has several chunks. One that was written to a pipe has no length.
    while head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        length = int.from_bytes(head[4:8], "little")
        if end + 8 + length > size:
            return True
        end = file.seek(end + 8 + length + length % 2)
        head = file.read(8)
    return False


def _warn_of_short_videos(transform: DecodeVideo) -> None:
    # `setdefault` is atomic, so only one of several concurrent threads gets its own token back.
    token = object()
    if _warned.setdefault(repr(transform), token) is token:
        log.warning("some videos are too short for %s, so their clips repeat frames", transform)


def _av() -> Any:
    return require("av", "video files need PyAV: pip install av")


def _as_displayed(clip: NDArray[np.uint8], frame: Any) -> NDArray[np.uint8]:
    """`clip` under the display matrix of `frame`, to the nearest quarter turn."""
    # `frame.side_data` would keep the frame in a reference cycle.
    matrix = _av().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return clip
    (x_from_x, y_from_x, _), (x_from_y, y_from_y, _), _ = (
        np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    )
    x_scale = x_from_x
    y_scale = y_from_y
    if abs(y_from_x) > abs(x_from_x):
        clip = clip.swapaxes(1, 2)
        x_scale = x_from_y
        y_scale = y_from_x
    return np.ascontiguousarray(clip[:, :: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1])


class _Packet(NamedTuple):
    time: int | None
    is_keyframe: bool
    is_hidden: bool


class _Video:
    """The first video stream of a file. Opening lists its packets, and decodes only at a cut."""

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self._open_file = open_file
        self._open()
        container = self._container
        packets: list[_Packet] = []
        end = 0.0
        is_corrupt = False
        for packet in filter(lambda packet: packet.size, container.demux()):
            end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * packet.time_base)
            if packet.stream is self._stream:
                packets.append(_Packet(packet.pts, packet.is_keyframe, packet.is_discard))
                is_corrupt |= packet.is_corrupt
        is_matroska = "matroska" in container.format.name
        lacks_end = is_matroska and end + _SLACK_SECONDS < (container.duration or 0) / 1e6
        is_avi = container.format.name == "avi"
        # AVI's frame count includes dropped frames, and MP4's those that an edit list leaves out.
        stated = 0 if is_avi or "mov" in container.format.name else self._stream.frames
        if not packets or lacks_end or len(packets) < stated or is_corrupt:
            raise ValueError("the video is empty, damaged or cut short")
        times = [packet.time for packet in packets if not packet.is_hidden]
        self._first_keyframe = next((at for at, own in enumerate(packets) if own.is_keyframe), 0)
        leading = self._first_keyframe + _MAX_LEADING_PACKETS
        first = packets[0].time
        may_precede_first = self._stream.codec_context.has_b_frames and (
            is_avi
            or first is None
            or any(own.time is None or own.time < first for own in packets[:leading])
        )
        # A stream that was cut out of another may begin with frames that cannot be decoded.
        self._may_be_cut = self._first_keyframe > 0 or may_precede_first
        if self._may_be_cut:
            times = [frame.pts for frame in self._decode_start(leading)]
            times += [packet.time for packet in packets[leading:] if not packet.is_hidden]
        if not times:
            raise ValueError("the video has no frame that can be decoded")
        self._has_times = not is_avi and None not in times
        self.times = list(range(len(times)))
        self._keyframes: list[int] = []
        if self._has_times:
            self.times = sorted(time for time in times if time is not None)
            self._keyframes = sorted(
                own.time for own in packets if own.is_keyframe and own.time is not None
            )

    def _open(self) -> None:
        self._container = self._open_file()
        if not self._container.streams.video:
            raise ValueError("the file has no video")
        self._stream = self._container.streams.video[0]
        self._stream.codec_context.thread_count = 1  # The loader's workers have the cores.

    def _decode_start(self, packets: int | None) -> Iterator[Any]:
        """Decodes the first packets. Seeking cannot reach those before the first keyframe."""
        self._open()
        stream = self._stream
        demuxed = filter(lambda packet: packet.size, self._container.demux(stream))
        for number, packet in enumerate(itertools.islice(demuxed, packets)):
            try:
                yield from stream.decode(packet)
            except _av().FFmpegError:
                if number >= self._first_keyframe:
                    raise
        yield from stream.decode(None)

    def frames(self, numbers: list[int]) -> NDArray[np.uint8]:
        """Decodes the frames with these `numbers`, which must not decrease."""
        decoded: Iterator[tuple[int, Any]] | None = None
        pixels = []
        reached = None
        # PyAV's default converter has threads, and hangs in a process forked after its first use.
        converter = _av().video.reformatter.VideoReformatter()
        for wanted in (self.times[number] for number in numbers):
            if reached is not None and wanted <= reached:
                pixels.append(pixels[-1])
                continue
            earlier = bisect.bisect_right(self._keyframes, wanted)
            start = self._keyframes[earlier - 1] if earlier else None
            if decoded is None or (start is not None and reached is not None and start > reached):
                decoded = self._decode_from(start)
            reached, frame = next((pair for pair in decoded if pair[0] >= wanted), (None, None))
            if reached != wanted:  # Some containers seek to the keyframe after the one asked for.
                decoded = self._decode_from(None)
                reached, frame = next((pair for pair in decoded if pair[0] >= wanted), (None, None))
            if frame is None:
                raise ValueError("the video is damaged: some of its frames cannot be decoded")
            pixels.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
        return _as_displayed(np.stack(pixels), frame)

    def _decode_from(self, keyframe: int | None) -> Iterator[tuple[int, Any]]:
        if keyframe is None and self._may_be_cut:
            frames = self._decode_start(None)
        else:
            start = min(0, self.times[0]) if keyframe is None else keyframe
            self._container.seek(start, stream=self._stream)
            frames = self._container.decode(self._stream)
        return ((frame.pts, frame) for frame in frames) if self._has_times else enumerate(frames)
