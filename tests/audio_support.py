"""Audio files as FFmpeg writes and reads them, and the tags that surround them."""

import contextlib
import io
import struct

import av
import numpy as np
import soundfile

import feedline as fl
from feedline import ops


class Pipe:
    """A file that cannot seek, so that its header cannot be completed."""

    def __init__(self):
        self.file = io.BytesIO()
        self.write = self.file.write


def encoded(
    values, format, codec, rate=16000, piped=False, options=None, samples=None, **muxer_options
):
    """`values` is time × channels."""
    pipe = Pipe()
    layout = ["mono", "stereo"][values.shape[1] - 1]
    with av.open(pipe if piped else pipe.file, "w", format, muxer_options) as container:
        stream = container.add_stream(codec, rate, options or {}, layout=layout)
        stream.codec_context.format = samples or stream.codec_context.format
        frame = av.AudioFrame.from_ndarray(values.T.copy(), "fltp", layout)
        frame.sample_rate = rate
        frame.pts = 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return pipe.file.getvalue()


def mp3(values, rate=16000, vbr=True, **options):
    quality = {"flags": "+qscale", "global_quality": "472"} if vbr else {}
    return encoded(values, "mp3", "libmp3lame", rate, options=quality, **options)


def ffmpeg_read(file):
    """As the command line does, it goes on after a packet that is no audio."""
    frames = []
    with av.open(io.BytesIO(file)) as container:
        for packet in container.demux(audio=0):
            with contextlib.suppress(av.InvalidDataError):
                frames += packet.decode()
    to_float = av.AudioResampler("fltp")
    return np.hstack([own.to_ndarray() for frame in frames for own in to_float.resample(frame)])


def soundfile_read(file, **part):
    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True, **part)[0].T


def decoded(file, **options):
    data = fl.from_arrays({"audio": [file]})
    return data.map(ops.DecodeAudio(mono=False, **options))[0]["audio"]


def cover_art(size=20_000):
    """Noise, which has many bytes that look like the start of a frame."""
    return b"\xff\xd8\xff\xe0" + np.random.default_rng(1).bytes(size)


def id3v2():
    picture = b"\0image/jpeg\0\x03\0" + cover_art()
    body = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    return b"ID3\x03\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


def id3v1():
    return b"TAG" + b"A title".ljust(125, b"\0")


def ape(has_header=True):
    item = struct.pack("<II", len(cover_art()), 2) + b"Cover Art (Front)\0" + cover_art()

    def border(flags):
        return b"APETAGEX" + struct.pack("<IIIIQ", 2000, len(item) + 32, 1, flags, 0)

    return border(0xA000_0000) * has_header + item + border(0x8000_0000 * has_header)
