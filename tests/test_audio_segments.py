"""Segments of audio files, from parameters and from the fields of a manifest."""

import functools
import json
import pickle

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import feedline as fl
import servers
from audio_support import decoded, encoded, id3v1, id3v2, mp3, soundfile_read
from feedline import ops
from media_support import sound_file, voice
from support import frozen, write_files

RATE = 16_000
LENGTH = 20 * RATE + 77


def speech(channels=1, length=LENGTH):
    """With pauses, in which a compressed file has far fewer bytes."""
    values = voice(length, channels)
    values[length // 10 : length // 2] = 0
    return values


WRITERS = {
    "wav": lambda: sound_file(speech(2), subtype="PCM_24"),
    "ima": lambda: sound_file(speech(2), subtype="IMA_ADPCM"),
    "ms": lambda: sound_file(speech(), subtype="MS_ADPCM"),
    "flac": lambda: sound_file(speech(2), format="FLAC"),
    "piped flac": lambda: id3v2() + encoded(speech(), "flac", "flac", piped=True) + id3v1(),
    "mp3": lambda: mp3(speech(2)),
    "piped mp3": lambda: mp3(speech(), piped=True, vbr=False),
    "44 kHz mp3": lambda: mp3(speech(2), 44_100),
    "joined mp3": lambda: mp3(speech(length=LENGTH // 2)) * 2,
    "ogg": lambda: sound_file(speech(2), format="OGG"),
    "chained ogg": lambda: sound_file(speech(length=LENGTH // 3), format="OGG") * 3,
    "ogg flac": lambda: encoded(speech(), "ogg", "flac"),
}


@functools.cache
def recording(kind):
    file = WRITERS[kind]()
    is_lossless = kind in ("wav", "ima", "ms", "flac")
    return file, soundfile_read(file) if is_lossless else decoded(file)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_segment_is_a_slice_of_the_whole(kind):
    file, whole = recording(kind)
    rate = 44_100 if "44" in kind else RATE
    length = whole.shape[1]
    starts = [
        0,
        1,
        4096,
        length - 3000,
        length - 1,
        *np.random.default_rng(0).integers(length, size=25),
    ]
    for start in map(int, starts):
        count = min(1 + start % 7001, length - start)
        found = decoded(file, offset=start / rate, duration=count / rate)
        assert_array_equal(found, whole[:, start : start + count], f"from {start}")
    assert_array_equal(decoded(file, offset=(length - 9000) / rate), whole[:, -9000:])
    assert_array_equal(decoded(file, duration=0.5), whole[:, : rate // 2])
    assert_array_equal(decoded(file, offset=(length - 99) / rate, duration=0.01), whole[:, -99:])
    for times in [
        {"offset": 30},
        {"offset": 30, "duration": 1},
        {"offset": 1, "duration": length / rate},
    ]:
        with pytest.raises(fl.SampleError, match="beyond the end") as raised:
            decoded(file, **times)
        assert f"{length / rate:.3f} s" in str(raised.value)


@given(st.sampled_from(["wav", "flac"]), st.integers(0, LENGTH - 1), st.integers(1, 9000))
def test_a_segment_is_soundfiles(kind, start, frames):
    file = recording(kind)[0]
    frames = min(frames, LENGTH - start)
    found = decoded(file, offset=start / RATE, duration=frames / RATE)
    assert_array_equal(found, soundfile_read(file, start=start, frames=frames))


def manifest(folder, rows, kind="flac"):
    lines = [json.dumps({"audio_filepath": "long.audio", "text": "a", **row}) for row in rows]
    write_files(
        folder, {"long.audio": recording(kind)[0], "manifest.jsonl": "\n".join(lines).encode()}
    )
    return fl.open(folder / "manifest.jsonl").map(ops.ReadFile())


@pytest.mark.parametrize(
    "times",
    [
        {"offset": 12.5, "duration": 1.5},
        {"start": 12.5, "end": 14.0},
        {"start": 12.5, "duration": 1.5},
        {"start_time": 12.5, "end_time": 14, "duration": 20.0},
        {"begin_time": 12.5, "end_time": 14.0},
        {"onset": 12.5, "offset": 14.0},
        {"tmin": 12.5, "tmax": 14.0},
        {"chunk_start": 12.5, "chunk_end": 14.0},
        {"start": 12.5, "length": 1.5},
        {"offset": 12.5, "duration": 1.5, "length": 7},
        {"startMs": 12_500, "endMs": 14_000},
        {"start_sample": 200_000, "end_sample": 224_000},
    ],
)
def test_a_manifests_times_cut_its_files(tmp_path, times):
    data = manifest(tmp_path, [times])
    expected = recording("flac")[1][:, 200_000:224_000]
    for transforms in ([], [dict]):
        assert_array_equal(data.map(*transforms, ops.DecodeAudio(mono=False))[0]["audio"], expected)
    named = ops.DecodeAudio(mono=False, offset=next(iter(times)))
    assert_array_equal(data.map(named)[0]["audio"], expected)
    assert data.map(ops.DecodeAudio(offset=0))[0]["audio"].shape == (LENGTH,)


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ({"start": 1000, "stop": 3000}, "whole numbers"),
        ({"start": "00:01", "end": "00:03"}, "text"),
        ({"start_time": 1.5}, "no end"),
        ({"start_frame": 25, "end_frame": 50}, "frame"),
        ({"start": 1.5, "offset": 2.5}, "which of them"),
        ({"speech_start": 1.5, "speech_end": 2.5}, "their names"),
        ({"segment": {"start": 1.5, "end": 2.5}}, "a callable"),
    ],
)
def test_times_that_are_ambiguous_are_refused(tmp_path, times, reason):
    data = manifest(tmp_path, [times])
    with pytest.raises(fl.ArgumentError, match=rf"{reason}.*DecodeAudio\(offset=0\)"):
        data.map(fl.recipes.whisper())
    assert data.map(ops.DecodeAudio(offset=0))[0]["audio"].shape == (LENGTH,)


def test_a_duration_without_a_start_is_the_files_length(tmp_path):
    for name, rows, lengths in [
        ("alone", [{"duration": 20.0}], [LENGTH]),
        ("some", [{"duration": 20.0}, {"offset": 3, "duration": 2}], [LENGTH, 2 * RATE]),
        ("words", [{"start": [0.5, 1.0], "end": [1.0, 2.0]}], [LENGTH]),
    ]:
        data = manifest(tmp_path / name, rows).map(ops.DecodeAudio())
        assert [len(sample["audio"]) for sample in data] == lengths


def test_clips_that_are_already_cut_stay_whole():
    files = [sound_file(voice(40_050)), sound_file(voice(39_990)), mp3(voice(40_000), piped=True)]
    times = {"begin_time": [0.0, 0.3, 512.25, 512.25], "end_time": [2.5, 2.8, 514.75, 513.0]}
    data = fl.from_arrays({"audio": [*files, files[0]], **times}).map(ops.DecodeAudio(mono=False))
    for index, file in enumerate(files):
        assert_array_equal(data[index]["audio"], decoded(file))
    with pytest.raises(fl.SampleError, match=r"beyond the end.*begin_time.*offset=0"):
        data[3]


def test_bad_times_are_bad_samples_or_arguments(tmp_path):
    rows = [(1.0, 1.0), (-1.0, 1.0), (1.0, 0.0), (19.5, 1.0), (1e300, 1e300)]
    data = manifest(tmp_path, [{"at": at, "length": length} for at, length in rows])
    transforms = ops.DecodeAudio(offset="at", duration="length"), ops.PadOrTrim(9)
    (batch,) = fl.Loader(data.map(transforms), 5, on_error="replace")
    assert batch.valid.tolist() == [True, False, False, False, False]
    with pytest.raises(fl.SampleError, match=r"DecodeAudio failed.*beyond the end"):
        data.map(transforms)[3]
    for options in [{"offset": -1}, {"duration": 0}, {"offset": "nothing"}, {"offset": "text"}]:
        with pytest.raises(fl.ArgumentError):
            data.map(ops.DecodeAudio(**options))


def test_later_ops_buckets_and_caches_follow_the_segment(tmp_path):
    data = manifest(tmp_path, [{"offset": 11 + at, "duration": 2} for at in range(4)])
    clip = fl.from_arrays({"audio": [recording("flac")[1][:, 11 * RATE : 13 * RATE].mean(0)]})
    expected = clip.map(ops.Resample(8000, RATE))[0]["audio"]
    assert_array_equal(data.map(ops.DecodeAudio(8000))[0]["audio"], expected)
    expected = clip.map(ops.WhisperLogMel())[0]["input_features"]
    assert_array_equal(data.map(fl.recipes.whisper())[0]["input_features"], expected)
    data = data.map(ops.DecodeAudio())
    assert len(fl.Loader(data, fl.Buckets(seconds=4))) == 2
    plain, cached = (fl.Loader(data, 2, cache=own) for own in (None, "auto"))
    for _ in range(3):
        assert list(map(frozen, cached)) == list(map(frozen, plain))


@functools.cache
def long_file(format):
    values = np.tile(speech(length=50 * RATE + 1), (12, 1))
    return sound_file(values, format=format)


def long_sources(folder, format):
    name = f"sounds/yes/a b.{format.lower()}"
    line = json.dumps({"path": name, "offset": 431.5, "duration": 5.0})
    write_files(folder, {name: long_file(format), "manifest.jsonl": line.encode()})
    return soundfile_read(long_file(format), start=int(431.5 * RATE), frames=5 * RATE)[0]


SEGMENT = ops.DecodeAudio(offset=431.5, duration=5)


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_only_the_segment_of_a_local_file_is_read(tmp_path, format):
    expected = long_sources(tmp_path, format)
    table = fl.open(tmp_path / "manifest.jsonl").map(ops.ReadFile(), ops.DecodeAudio())
    folder = fl.open(tmp_path / "sounds").map(SEGMENT)
    for data in (table, folder):
        before = psutil.Process().io_counters().read_chars
        assert_array_equal(data[0]["audio"], expected)
        assert psutil.Process().io_counters().read_chars - before < len(long_file(format)) / 8
        assert "by ranges" in fl.Loader(data, 1).explain()
        assert_array_equal(pickle.loads(pickle.dumps(data))[0]["audio"], expected)
    assert (folder.classes, folder[0]["label"]) == (["yes"], 0)
    with fl.Loader(folder.map(dict), 1, executor="process", workers=1) as loader:
        assert_array_equal(next(iter(loader))["audio"][0], expected)


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_only_the_segment_of_a_remote_file_is_fetched(tmp_path, web, format):
    expected = long_sources(tmp_path / "bucket", format)
    table = fl.open(f"{web.url}/bucket/manifest.jsonl").map(ops.ReadFile(), ops.DecodeAudio())
    folder = fl.open("gs://bucket/sounds", storage_options=servers.google_options(web)).map(SEGMENT)
    for data in (table, folder):
        web.sent.clear()
        (batch,) = fl.Loader(data, 1, prefetch_next_epoch=False)
        assert_array_equal(batch["audio"][0], expected)
        assert web.bytes_sent() < len(long_file(format)) / 8
    with servers.Server(tmp_path, takes_ranges=False) as plain:
        data = fl.open(f"{plain.url}/bucket/manifest.jsonl").map(ops.ReadFile(), ops.DecodeAudio())
        assert_array_equal(data[0]["audio"], expected)


def test_a_segment_is_read_only_from_a_permitted_file_that_exists(tmp_path, web):
    file = write_files(tmp_path, {"private.wav": sound_file(voice(RATE))}) / "private.wav"
    lines = [
        json.dumps({"path": path, "offset": 0.1, "duration": 0.1}) for path in (str(file), "no.wav")
    ]
    write_files(tmp_path, {"set/manifest.jsonl": "\n".join(lines).encode()})
    data = fl.open(f"{web.url}/set/manifest.jsonl").map(ops.ReadFile(), ops.DecodeAudio())
    for index, reason in enumerate(["outside", r"no\.wav"]):
        with pytest.raises(fl.SampleError, match=f"ReadFile failed.*{reason}"):
            data[index]


def test_a_cached_segment_follows_its_file(tmp_path):
    for seed in range(2):
        file = sound_file(voice(RATE, seed=seed))
        data = fl.open(write_files(tmp_path / "sounds", {"a.wav": file}))
        data = data.map(ops.DecodeAudio(offset=0.5)).cache(dir=tmp_path / "cache")
        (batch,) = fl.Loader(data, 1)
        assert_array_equal(batch["audio"], soundfile_read(file, start=RATE // 2))


def test_only_the_segments_in_a_folders_metadata_are_read(tmp_path, web):
    rows = [{"file_name": "a b.flac", "start": start, "end": start + 5} for start in (7.5, 431.5)]
    table = "\n".join(map(json.dumps, rows)).encode()
    files = {"a b.flac": long_file("FLAC"), "metadata.jsonl": table}
    for split in ("train", "test"):
        write_files(tmp_path / "bucket/sounds" / split, files)
    expected = soundfile_read(long_file("FLAC"), start=int(431.5 * RATE), frames=5 * RATE)[0]
    options = servers.google_options(web)
    for place in (tmp_path / "bucket/sounds", "gs://bucket/sounds"):
        data = fl.open(place, split="train", storage_options=options).map(ops.DecodeAudio())
        assert_array_equal(data[1]["audio"], expected)
        assert "by ranges" in fl.Loader(data, 1).explain()
    assert web.bytes_sent() < len(long_file("FLAC")) / 8


def test_a_named_start_finds_the_end_with_its_prefix(tmp_path):
    data = manifest(tmp_path, [{"speech_start": 12.5, "speech_end": 14.0, "end": 15.0}])
    found = data.map(ops.DecodeAudio(mono=False, offset="speech_start"))[0]["audio"]
    assert_array_equal(found, recording("flac")[1][:, 200_000:224_000])
