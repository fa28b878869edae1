"""Rotated and cut videos, against FFmpeg."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import pytest

import feedline as fl
from feedline import ops
from feedline.video import DecodeVideo
from media_support import video_file
from support import photograph

FIXED_GOP = "keyint=12:min-keyint=12:scenecut=0:b-adapt=0:bframes=4:open-gop=1:repeat-headers=1"
OPEN_GOP = {
    "libx264": {"x264-params": FIXED_GOP},
    "libx265": {"x265-params": f"{FIXED_GOP}:log-level=none"},
    "mpeg2video": {"g": "12", "bf": "2"},
    "mpeg4": {"g": "12", "bf": "2"},
}


def copied(file, format, skip=0, shift=0, prepare=lambda stream: None):
    """The packets after the first `skip`, `shift` frames earlier."""
    target = io.BytesIO()
    with av.open(io.BytesIO(file)) as source, av.open(target, "w", format) as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        prepare(stream)
        for packet in [packet for packet in source.demux() if packet.size][skip:]:
            ticks = int(Fraction(shift, 25) / packet.time_base)
            packet.pts -= ticks
            packet.dts -= ticks
            packet.stream = stream
            container.mux(packet)
    return target.getvalue()


def ffmpeg_frames(file, filters=()):
    with av.open(io.BytesIO(file)) as container:
        frames = [frame.reformat(format="rgb24") for frame in container.decode(video=0)]
    graph = av.filter.Graph()
    source = graph.add_buffer(
        template=None, width=64, height=48, format="rgb24", time_base=Fraction(1, 25)
    )
    graph.link_nodes(
        source, *(graph.add(*own) for own in filters), graph.add("buffersink")
    ).configure()
    pixels = []
    for frame in frames:
        graph.push(frame)
        pixels.append(graph.pull().to_ndarray(format="rgb24"))
    return np.stack(pixels)


def clips(file, *transforms):
    return fl.from_arrays({"video": [file]}).map(*transforms)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("mirror", [None, "hflip", "vflip"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_video_rotated(format, mirror, degrees):
    def rotate(stream):
        stream.set_display_rotation(degrees, mirror == "hflip", mirror == "vflip")

    file = copied(video_file(4), format, prepare=rotate)
    filters = [("transpose", "cclock")] * (degrees // 90) + [(mirror,)] * bool(mirror)
    expected = ffmpeg_frames(file, filters)
    np.testing.assert_array_equal(clips(file, DecodeVideo(4))[0]["video"], expected)
    resized = clips(file, DecodeVideo(4), ops.Resize(24))[0]["video"]
    assert resized.shape[1:3] == ((32, 24) if degrees % 180 else (24, 32))


@functools.cache
def open_gop_video(codec):
    picture = np.asarray(photograph(48, 64 + 72))
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream(codec, 25, OPEN_GOP[codec], width=64, height=48)
        for at in range(72):
            pixels = np.ascontiguousarray(picture[:, at : at + 64])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        keyframes = [at for at, packet in enumerate(container.demux()) if packet.is_keyframe]
    return file.getvalue(), keyframes


def assert_clips_are_ffmpegs(file):
    expected = ffmpeg_frames(file)
    whole = clips(file, DecodeVideo(len(expected), 1, "uniform"))[0]["video"]
    np.testing.assert_array_equal(whole, expected)
    longer = clips(file, DecodeVideo(len(expected) + 2))[0]["video"]
    np.testing.assert_array_equal(longer, [*expected, expected[-1], expected[-1]])
    data = clips(file, DecodeVideo(3, 4))
    for seed in range(8):
        clip = data.sample(0, seed)["video"]
        assert any(np.array_equal(clip, expected[at : at + 9 : 4]) for at in range(len(expected)))


@pytest.mark.parametrize("format", ["matroska", "mp4", "mpegts"])
@pytest.mark.parametrize("codec", ["libx265", "libx264", "mpeg2video"])
@pytest.mark.parametrize(("early", "shift"), [(0, 0), (0, 12), (3, 0)])
def test_video_cut_hevc(format, codec, early, shift):
    file, keyframes = open_gop_video(codec)
    assert_clips_are_ffmpegs(copied(file, format, keyframes[1] - early, shift))


@pytest.mark.parametrize(("codec", "format"), [("libx265", "hevc"), ("mpeg4", "avi")])
def test_a_cut_stream_without_times_has_ffmpegs_frames(codec, format):
    file, keyframes = open_gop_video(codec)
    assert_clips_are_ffmpegs(copied(file, format, keyframes[1], 10))


@pytest.mark.parametrize("codec", ["libx265", "libx264"])
@pytest.mark.parametrize(("shift", "milliseconds"), [(5, None), (30, None), (0, 800), (30, 600)])
def test_an_edit_list_chooses_the_frames(codec, shift, milliseconds):
    file = bytearray(copied(open_gop_video(codec)[0], "mp4", shift=shift))
    if milliseconds:
        at = file.rindex(b"mvhd") + 16
        ticks = int.from_bytes(file[at : at + 4], "big") * milliseconds // 1000
        at = file.rindex(b"elst") + 12
        file[at : at + 4] = ticks.to_bytes(4, "big")
    assert len(ffmpeg_frames(file)) < 72
    assert_clips_are_ffmpegs(bytes(file))


def test_tags_that_are_not_utf8_do_not_matter():
    file = copied(
        video_file(4), "mp4", prepare=lambda own: own.metadata.update(handler_name="QQQQ")
    )
    assert b"QQQQ" in file
    clip = clips(file.replace(b"QQQQ", b"\xe9t\xe9s"), DecodeVideo(4))[0]["video"]
    np.testing.assert_array_equal(clip, ffmpeg_frames(file))
