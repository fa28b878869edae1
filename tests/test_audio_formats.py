"""The variants of each audio format, against soundfile and FFmpeg."""

import io
import struct

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import feedline as fl
from audio_support import ape, decoded, encoded, ffmpeg_read, id3v1, id3v2, mp3, soundfile_read
from feedline import ops
from media_support import sound_file, voice
from support import write_files

UNSUPPORTED = {"GSM610": "GSM 6.10", "G721_32": "G.721", "NMS_ADPCM": "NMS ADPCM"}
SUBTYPES = [
    (format, subtype)
    for format in ("WAV", "WAVEX", "RF64", "W64", "FLAC", "NIST")
    for subtype in soundfile.available_subtypes(format)
    # libsndfile reads it, but does not write it.
    if subtype != "MPEG_LAYER_III"
]


def fading(length, channels=1):
    """Loud and then nearly silent, so that a variable bit rate varies."""
    return voice(length, channels) * np.where(np.arange(length) < length // 5, 1, 1e-4)[
        :, None
    ].astype("f4")


def assert_is_ffmpegs(file):
    assert_allclose(decoded(file), ffmpeg_read(file), rtol=0, atol=1e-4)


def test_mp3_vbr_no_header(tmp_path):
    file = mp3(fading(160_000), piped=True)
    assert b"Xing" not in file
    assert_is_ffmpegs(file)
    data = fl.open(write_files(tmp_path, {"a.mp3": file, "b.mp3": file})).map(ops.DecodeAudio())
    assert data[0]["audio"].shape == (161_280,)
    assert [len(fl.Loader(data, fl.Buckets(seconds=own))) for own in (20.1, 20.2)] == [2, 1]


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22050, 2), (44100, 1), (48000, 2)])
@pytest.mark.parametrize("vbr", [False, True])
@pytest.mark.parametrize("piped", [False, True])
def test_an_mp3_is_ffmpegs_with_any_tags(rate, channels, vbr, piped):
    file = mp3(fading(30_011, channels), rate, vbr, piped=piped, id3v2_version="0")
    assert_is_ffmpegs(file)
    for before, after in [
        (id3v2(), id3v1()),
        (id3v2() * 2 + bytes(300), ape() + id3v1()),
        (b"", ape(has_header=False)),
        (b"", id3v2()),
    ]:
        # FFmpeg takes some cover art for frames, and a long tag for a second file.
        assert_allclose(
            decoded(before + file + after), ffmpeg_read(file + bytes(len(after))), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("version", ["0", "4"])
def test_concatenated_mp3s_are_whole(piped, version):
    parts = [mp3(voice(length), piped=piped, id3v2_version=version) for length in (20_000, 9000)]
    if piped and version == "4":
        # FFmpeg loses the frame after a tag.
        assert decoded(b"".join(parts)).size == sum(ffmpeg_read(part).size for part in parts)
    else:
        assert_is_ffmpegs(b"".join(parts))


@pytest.mark.parametrize("count", [0, 10, 36, 1000])
def test_a_wrong_xing_count_gives_what_ffmpeg_gives(count):
    file = bytearray(mp3(fading(20_000)))
    at = file.index(b"Xing") + 8
    file[at : at + 4] = count.to_bytes(4, "big")
    assert_is_ffmpegs(bytes(file))


def test_mp3_in_a_wav_file_is_read():
    assert_is_ffmpegs(encoded(voice(9000), "wav", "libmp3lame"))


@pytest.mark.parametrize(("format", "subtype"), SUBTYPES)
def test_every_subtype_is_soundfiles_or_is_named(format, subtype):
    name = next((name for own, name in UNSUPPORTED.items() if subtype.startswith(own)), None)
    if name:
        with pytest.raises(fl.SampleError, match=f"{name}.* is not supported.*soundfile"):
            decoded(sound_file(voice(5003), 8000, format, subtype))
        return
    for channels in [1, 2] if "ADPCM" in subtype else [1, 2, 7]:
        for endian in ["FILE", "BIG"] if format in ("WAV", "NIST") else ["FILE"]:
            file = io.BytesIO()
            values = (3 * voice(5003, channels)).clip(-1, 1)
            soundfile.write(file, values, 8000, subtype, endian, format)
            assert_array_equal(decoded(file.getvalue()), soundfile_read(file.getvalue()))


@pytest.mark.parametrize("size", [0, 0xFFFFFFFE, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFEFFC, 0x7FFF0000])
def test_wav_headers(size):
    file = sound_file(voice(8000))
    streamed = size.to_bytes(4, "little").join([file[:4], file[8:40], file[44:]])
    assert_array_equal(decoded(streamed), soundfile_read(file))
    with pytest.raises(fl.SampleError, match="truncated"):
        decoded(file[:40] + (16_009).to_bytes(4, "little") + file[44:])


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("wav", "pcm_s24le", {}),
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("wav", "pcm_f32le", {"write_bext": "1"}),
        ("w64", "pcm_s16le", {}),
        ("flac", "flac", {}),
        ("ogg", "flac", {}),
    ],
)
@pytest.mark.parametrize("piped", [False, True])
def test_lossless_files_from_ffmpeg_are_whole(format, codec, options, piped):
    file = encoded(voice(30_000, 2), format, codec, piped=piped, **options)
    assert_array_equal(decoded(file), ffmpeg_read(encoded(voice(30_000, 2), format, codec)))


def test_chunks_may_be_odd_and_come_in_any_order():
    file = sound_file(voice(999), subtype="PCM_U8")
    form = file[12:36]
    data = file[36:]
    odd = b"JUNK\3\0\0\0abc"
    for chunks in [
        [odd, b"\0", form, odd, b"\0", data, odd],
        [odd, form, data],
        [data, form],
        [form, b"LIST\0\0\0\0", data, b"id3 ", struct.pack("<I", len(id3v2())), id3v2()],
    ]:
        body = b"WAVE" + b"".join(chunks)
        assert_array_equal(
            decoded(b"RIFF" + struct.pack("<I", len(body)) + body), soundfile_read(file)
        )
    with pytest.raises(fl.SampleError, match="empty"):
        decoded(file[:40] + bytes(4) + odd)


@pytest.mark.parametrize("mask", [0, 1, 0x3F, 0x80000000, 0xFFFFFFFF])
def test_any_channel_mask_is_read(mask):
    file = sound_file(voice(500, 3), format="WAVEX")
    assert_array_equal(
        decoded(file[:40] + struct.pack("<I", mask) + file[44:]), soundfile_read(file)
    )


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG"])
def test_tags_around_a_file_are_ignored(format):
    file = sound_file(voice(9000), format=format)
    for after in (id3v1(), ape(), ape(has_header=False) + id3v1(), bytes(99)):
        assert_array_equal(decoded(id3v2() + file + after), decoded(file))


@pytest.mark.parametrize("length", [1, 15, 4096, 4097])
def test_a_short_flac_file_is_read(length):
    for file in (sound_file(voice(length), format="FLAC"), encoded(voice(length), "flac", "flac")):
        assert_array_equal(decoded(file), soundfile_read(file))


def test_32_bit_flac_is_read():
    options = {"bits_per_raw_sample": "32", "strict": "-2"}
    file = encoded(voice(9000), "flac", "flac", options=options, samples="s32")
    assert (file[20] & 1, file[21] >> 4) == (1, 15)
    assert_array_equal(decoded(file), ffmpeg_read(file))


def test_a_flac_file_without_a_total_shows_a_cut_and_damage():
    file = encoded(voice(60_000), "flac", "flac", piped=True)
    assert file[22:26] == bytes(4)
    middle = len(file) // 2
    for bad in (file[:-9], file[:middle], file[:middle] + bytes(9000) + file[middle + 9000 :]):
        with pytest.raises(fl.SampleError, match="truncated"):
            decoded(bad)
    with pytest.raises(fl.SampleError, match="concatenation of FLAC files is not supported"):
        decoded(file + file)


def test_a_chained_ogg_file_has_all_its_streams():
    parts = [sound_file(voice(length, 2), format="OGG") for length in (30_000, 500, 70_001)]
    parts.append(parts[-1])
    expected = np.hstack([soundfile_read(part) for part in parts])
    assert_allclose(decoded(b"".join(parts)), expected, rtol=0, atol=1e-4)
    with pytest.raises(fl.SampleError, match="truncated"):
        decoded(b"".join(parts)[:-3000])
    with pytest.raises(fl.SampleError, match="sample rate changes"):
        decoded(parts[0] + sound_file(voice(900, 2), 8000, "OGG"))


@pytest.mark.parametrize(
    ("format", "codec", "name"),
    [
        ("ogg", "libopus", "Opus"),
        ("ipod", "aac", "M4A"),
        ("adts", "aac", "AAC"),
        ("webm", "libopus", "WebM"),
        ("aiff", "pcm_s16be", "AIFF"),
        ("au", "pcm_s16be", "AU"),
        ("caf", "pcm_s16be", "CAF"),
        ("mp2", "mp2", "MP2"),
        ("ac3", "ac3", "AC-3"),
        ("wv", "wavpack", "WavPack"),
        ("mpegts", "libmp3lame", "transport stream"),
    ],
)
def test_opus_and_other_formats_are_named_as_unsupported(format, codec, name):
    with pytest.raises(fl.SampleError, match=f"{name}.* is not supported.*ffmpeg") as raised:
        decoded(encoded(voice(48_000), format, codec, 48_000))
    assert "damaged" not in str(raised.value)


def test_a_flac_file_with_fewer_frames_than_it_states_is_not_called_damaged():
    file = bytearray(sound_file(voice(8192), format="FLAC"))
    file[22:26] = (20_000).to_bytes(4, "big")
    with pytest.raises(fl.SampleError, match="header states 20000 samples, and it has 8192"):
        decoded(bytes(file))
