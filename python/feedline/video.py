"""Clips from video files, through PyAV: `pip install feedline[video]`."""

import bisect
import copy
import dataclasses
import io
import os
import stat
import uuid
from collections.abc import Iterator
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline import _native, ops
from feedline._callables import Misfit, Stateless, rng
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
_SLACK_SECONDS = 0.5
_told: dict[str, object] = {}


@dataclasses.dataclass(frozen=True)
class DecodeVideo(Stateless):
    """A step that turns a video file into a uint8 clip of frames × height × width × 3.

    It takes the frames that `ops.SampleFrames` would, and decodes only from the keyframe before
    each. The image ops can follow it.

    Attributes:
        num_frames: How many frames a clip has. A video that is too short repeats its last.
        stride: From one frame to the next, under `random` and `center`.
        sampling: One stretch at a `random` place or in the `center`; or one frame from each of as
            many equal parts: the middle one (`uniform`) or a random one (`segments`).
        field: The field with a local path or the file's bytes, to decode in place. By default
            `video`, or else `mp4` or the like, which becomes `video`.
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
            raise Misfit(f"it needs a path or bytes in {name!r}; the fields are {list(sample)}")
        if not isinstance(file, bytes):
            self._check_path(file)
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as contents:
            if _lacks_its_end(contents):
                raise ValueError("the video is cut short")
        source = io.BytesIO(file) if isinstance(file, bytes) else f"file:{os.fspath(file)}"
        with _av().open(source, options=_OPTIONS, metadata_errors="replace") as container:
            video = _Video(container)
            draws = self.sampling in ("random", "segments")
            seed = int(rng().integers(1 << 63)) if draws else 0
            numbers = _native.clip_frames(self._params(), len(video.times), seed)
            clip = video.frames(numbers)
        stride = self.stride if self.sampling in ("random", "center") else 1
        if len(video.times) <= (self.num_frames - 1) * stride:
            _tell_of_short_videos(self)
        new_name = self.field or "video"
        return {
            (new_name if own == name else own): (clip if own == name else value)
            for own, value in sample.items()
        }

    def _check_path(self, path: str | os.PathLike[str]) -> None:
        if not self._opens_paths:
            raise Misfit("remote data may not name a local file; put ops.ReadFile() before it")
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"{os.fspath(path)} is not a regular file")

    def _params(self) -> str:
        return spec(ops.SampleFrames(self.num_frames, self.stride, self.sampling))[1]


def _confined(step: Any, dataset: _native.Dataset) -> Any:
    """`step` as it may run on `dataset`: remote data never reads a local file."""
    if isinstance(step, DecodeVideo) and _native.has_remote_rows(dataset):
        step = copy.copy(step)
        object.__setattr__(step, "_opens_paths", False)
    return step


def _lacks_its_end(file: IO[bytes]) -> bool:
    """Whether an AVI or WMV file is shorter than its header says, which FFmpeg does not report."""
    head = file.read(4096)
    size = file.seek(0, os.SEEK_END)
    if head.startswith(_ASF_HEADER) and (at := head.find(_ASF_PROPERTIES)) > 0:
        is_live = int.from_bytes(head[at + 88 : at + 92], "little") & 1
        return not is_live and size < int.from_bytes(head[at + 40 : at + 48], "little")
    end = 0
    # A large AVI file has several chunks. One that was written to a pipe has no length.
    while head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        length = int.from_bytes(head[4:8], "little")
        if end + 8 + length > size:
            return True
        end = file.seek(end + 8 + length + length % 2)
        head = file.read(8)
    return False


def _tell_of_short_videos(step: DecodeVideo) -> None:
    # Of workers that come together, only one gets its own token back.
    token = object()
    if _told.setdefault(repr(step), token) is token:
        log.warning("some videos are too short for %s, so their clips repeat frames", step)


def _av() -> Any:
    return require("av", "video files need PyAV: pip install av")


class _Video:
    """The first video stream of a file. Its packets are listed, without decoding any."""

    def __init__(self, container: Any) -> None:
        if not container.streams.video:
            raise ValueError("the file has no video")
        self._container, self._stream = container, container.streams.video[0]
        self._stream.thread_count = 1  # The loader's workers have the cores.
        packets, end = [], 0.0
        for packet in filter(lambda packet: packet.size, container.demux()):
            end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * packet.time_base)
            if packet.stream is self._stream:
                packets.append(
                    (packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt)
                )
        is_matroska = "matroska" in container.format.name
        lacks_end = is_matroska and end + _SLACK_SECONDS < (container.duration or 0) / 1e6
        # AVI counts the frames that were dropped too.
        stated = 0 if container.format.name == "avi" else self._stream.frames
        if (
            not packets
            or lacks_end
            or len(packets) < stated
            or any(packet[3] for packet in packets)
        ):
            raise ValueError("the video is empty, damaged or cut short")
        self._has_times = container.format.name != "avi" and all(
            packet[0] is not None for packet in packets
        )
        if self._has_times:
            self.times = sorted(time for time, _, is_hidden, _ in packets if not is_hidden)
            self._keyframes = sorted(time for time, is_key, *_ in packets if is_key)
        else:
            self.times, self._keyframes = list(range(len(packets))), []

    def frames(self, numbers: list[int]) -> NDArray[np.uint8]:
        """`numbers` never fall."""
        decoded: Iterator[tuple[int, Any]] | None = None
        pixels, reached = [], None
        # PyAV's own has threads, and hangs in a process that was forked after its first use.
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
        return np.stack(pixels)

    def _decode_from(self, keyframe: int | None) -> Iterator[tuple[int, Any]]:
        start = min(0, self.times[0]) if keyframe is None else keyframe
        self._container.seek(start, stream=self._stream)
        frames = self._container.decode(self._stream)
        return ((frame.pts, frame) for frame in frames) if self._has_times else enumerate(frames)
