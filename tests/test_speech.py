"""Audio against soundfile, torchaudio and Whisper's feature extractor."""

import io

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import WhisperFeatureExtractor

import feedline as fl
from feedline import ops
from media_support import sound_file, voice
from support import difference, frozen, write_files

FORMATS = [
    *(("WAV", own) for own in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    ("WAV", "ULAW"),
    ("WAV", "ALAW"),
    ("WAVEX", "PCM_16"),
    ("FLAC", "PCM_16"),
    ("FLAC", "PCM_24"),
    ("MP3", None),
    ("OGG", "VORBIS"),
]


def after(audio, *transforms, seed=0):
    return fl.from_arrays({"audio": [audio]}).map(*transforms).sample(0, seed)


def read(file):
    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0].T


@pytest.mark.parametrize(("format", "subtype"), FORMATS)
@pytest.mark.parametrize(("channels", "rate"), [(1, 16000), (2, 44100)])
def test_decoding_gives_soundfiles_values(format, subtype, channels, rate):
    file = sound_file(voice(20_011, channels), rate, format, subtype)
    sample = after(file, ops.DecodeAudio(mono=False))
    tolerance = 1e-4 * (format in ("MP3", "OGG"))
    assert sample["sample_rate"] == rate
    assert difference(sample["audio"], read(file)).max() <= tolerance
    for steps in ([ops.DecodeAudio()], [ops.DecodeAudio(mono=False), ops.ToMono()]):
        assert difference(after(file, steps)["audio"], read(file).mean(0)).max() <= tolerance + 1e-7


def test_public_wav_files_give_soundfiles_values(public_data):
    paths = sorted((public_data / "formats/wav").glob("*.wav"))
    assert paths
    for path in paths:
        found = after(path.read_bytes(), ops.DecodeAudio(mono=False))["audio"]
        np.testing.assert_array_equal(found, read(path.read_bytes()), path.name)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_empty_and_cut_files_are_bad_samples(tmp_path, format):
    file = sound_file(voice(40_000), format=format)
    name = format.lower()
    cuts = {
        "a": b"",
        "b": file[:30],
        "c": file[: len(file) // 2],
        "d": file[:-7],
        "e": b"text" * 99,
    }
    files = {f"{key}.{name}": own for key, own in (cuts | {"f": file}).items()}
    data = fl.open(write_files(tmp_path, files)).map(ops.DecodeAudio())
    for index, key in enumerate(cuts):
        with pytest.raises(
            fl.SampleError, match=rf"{key}\.{name}.*(empty|truncated|damaged|not a WAV)"
        ):
            data[index]
    (batch,) = loader = fl.Loader(data, 6, on_error="replace")
    assert (batch.valid.tolist(), loader.stats()["errors"]) == ([False] * 5 + [True], 5)
    with pytest.raises(fl.SampleError, match="empty"):
        after(sound_file(voice(0)), ops.DecodeAudio())


def test_a_damaged_page_of_an_ogg_file_is_not_skipped():
    file = bytearray(sound_file(voice(90_000), format="OGG"))
    file[len(file) // 2] ^= 255
    with pytest.raises(fl.SampleError, match="checksum"):
        after(bytes(file), ops.DecodeAudio())


def test_a_tag_after_a_flac_file_is_ignored():
    file = sound_file(voice(5000), format="FLAC")
    found = after(file + b"TAG" + bytes(125), ops.DecodeAudio())["audio"]
    np.testing.assert_array_equal(found, read(file)[0])


@pytest.mark.parametrize("length", [0xFFFFFFFF, 0x7FFFF000, 0x7FFFFFFF, 0x80000000])
def test_a_wav_file_that_was_streamed_has_no_length_and_is_read_whole(length):
    file = sound_file(voice(5000))
    streamed = length.to_bytes(4, "little").join([file[:4], file[8:40], file[44:]])
    np.testing.assert_array_equal(after(streamed, ops.DecodeAudio())["audio"], read(file)[0])


@given(st.sampled_from(["WAV", "FLAC", "MP3", "OGG"]), st.integers(0, 10**6))
def test_damage_is_a_bad_sample_or_finite_audio(format, seed):
    rng = np.random.default_rng(seed)
    file = np.frombuffer(sound_file(voice(4000), format=format), np.uint8).copy()
    file[rng.integers(rng.choice([60, len(file)]), size=3)] = rng.integers(256, size=3)
    data = fl.from_arrays({"audio": [file.tobytes(), sound_file(voice(9))]}).map(ops.DecodeAudio())
    (batch,) = fl.Loader(data, 2, on_error="replace", workers=0)
    assert np.isfinite(batch["audio"][0]).all()


rates = st.sampled_from([8000, 16000, 22050, 24000, 44100, 48000])


@given(st.integers(1, 3000), rates, rates)
def test_resampling_matches_torchaudio(length, old, new):
    values = voice(length, 2).T.copy()
    expected = torchaudio.functional.resample(torch.from_numpy(values).double(), old, new).numpy()
    assert difference(after(values, ops.Resample(new, old))["audio"], expected).max() <= 1e-5
    file = sound_file(values.T, old, subtype="FLOAT")
    for steps in ([ops.DecodeAudio(new)], [ops.DecodeAudio(), ops.Resample(new)]):
        assert difference(after(file, steps)["audio"], expected.mean(0)).max() <= 1e-5


def test_speeds_match_torchaudio_and_are_equally_likely():
    values = voice(2000)[:, 0]
    counts = {}
    speeds = [
        torchaudio.functional.speed(torch.from_numpy(values).double(), 16000, own)[0]
        for own in (0.9, 1, 1.1)
    ]
    expected = {len(own): own.numpy() for own in speeds}
    for seed in range(300):
        found = after(values, ops.SpeedPerturbation(), seed=seed)["audio"]
        assert difference(found, expected[len(found)]).max() <= 1e-5
        counts[len(found)] = counts.get(len(found), 0) + 1
    assert len(counts) == 3
    assert stats.chisquare(list(counts.values())).pvalue > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_fft": 512, "win_length": 400, "hop_length": 160, "f_min": 20, "f_max": 7600},
        {"sample_rate": 22050, "n_fft": 1024, "power": 1, "center": False, "mel_scale": "slaney"},
        {"n_fft": 420, "n_mels": 30},
        {"n_fft": 375, "hop_length": 500, "n_mels": 30},
        {"n_fft": 401, "hop_length": 77, "n_mels": 40, "even_areas": True},
    ],
)
def test_log_mel_matches_torchaudio(options):
    values = voice(9000, 2).T.copy()
    own = {"n_mels": 80} | options
    own["norm"] = "slaney" if own.pop("even_areas", False) else None
    # In float32, torch's own error in the faintest bands depends on the CPU, and can exceed ours.
    transform = torchaudio.transforms.MelSpectrogram(**own).double()
    mels = transform(torch.from_numpy(values).double()).clamp(1e-10)
    decibels = 20 / options.get("power", 2) * mels.log10()
    for log, expected, tolerance in [("ln", mels.log(), 1e-3), ("db", decibels, 5e-3)]:
        found = after(values, ops.LogMelSpectrogram(**options, log=log))["audio"]
        assert difference(found, expected.numpy()).max() <= tolerance


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("length", [1, 150, 37_123, 479_900, 480_000, 500_000])
def test_whispers_features_match_its_extractor(mels, length):
    file = sound_file(voice(length))
    expected = WhisperFeatureExtractor(mels)(read(file)[0], sampling_rate=16000)["input_features"]
    data = fl.from_arrays({"audio": [file]}).map(fl.recipes.whisper(mels))
    (batch,) = loader = fl.Loader(data, 1, prefetch_next_epoch=False)
    assert difference(batch["input_features"], expected).max() <= 1e-4
    assert loader.stats()["events"].get("samples_trimmed", 0) == (length > 480_000)


def test_they_do_so_on_real_speech(speech):
    data = fl.open(speech / "digits").map(fl.recipes.whisper())
    extract = WhisperFeatureExtractor()
    for index in range(0, len(data), 10):
        values = torch.from_numpy(read((speech / "digits" / data.key(index)).read_bytes())[0])
        values = torchaudio.functional.resample(values, 8000, 16000).numpy()
        (expected,) = extract(values, sampling_rate=16000)["input_features"]
        assert difference(data[index]["input_features"], expected).max() <= 1e-3


def test_log_mel_matches_torchaudio_on_real_speech_down_to_50_decibels(speech):
    data = fl.open(speech / "digits").map(ops.DecodeAudio(16000))
    theirs = torchaudio.transforms.MelSpectrogram(n_mels=80)
    for sound, features in zip(data, data.map(ops.LogMelSpectrogram()), strict=True):
        mels = theirs(torch.from_numpy(sound["audio"])).clamp(1e-10).numpy()
        assert difference(features["audio"], np.log(mels))[mels > 1e-5 * mels.max(0)].max() <= 1e-3


def test_spec_augment_has_torchaudios_distribution():
    def traits(masked):
        rows = (masked == 0).all(1)
        frames = (masked == 0).all(0)
        return rows.sum(), frames.sum(), rows.argmax(), frames.argmax()

    options = (2, 30, 2, 9)
    ones = np.ones((40, 100), np.float32)
    data = fl.from_arrays({"audio": [ones] * 800})
    found = map(traits, (own["audio"] for own in data.map(ops.SpecAugment(*options, 0.2, True))))
    theirs = torchaudio.transforms.SpecAugment(*options, p=0.2, zero_masking=True)
    torch.manual_seed(0)
    expected = [traits(theirs(torch.from_numpy(ones)).numpy()) for _ in range(800)]
    for pair in zip(np.array(list(found)).T, np.array(expected).T, strict=True):
        assert stats.ks_2samp(*pair, method="asymp").pvalue > 1e-4
    ramp = np.arange(4000, dtype=np.float32).reshape(40, 100)
    masked = after(ramp, ops.SpecAugment(5))["audio"]
    assert set(masked[masked != ramp]) == {ramp.mean()}


def test_padding_and_trimming():
    ramp = np.arange(1, 7, dtype=np.float32)
    assert after(ramp, ops.PadOrTrim(8))["audio"].tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    assert after(ramp, ops.PadOrTrim(2, "center"))["audio"].tolist() == [3, 4]
    firsts = {after(ramp, ops.PadOrTrim(4, "random"), seed=seed)["audio"][0] for seed in range(40)}
    assert firsts == {1, 2, 3}
    data = fl.from_arrays({"audio": [ramp, ramp[:2]]}).map(ops.PadOrTrim(3))
    (batch,) = loader = fl.Loader(data, 2, prefetch_next_epoch=False)
    assert batch["audio"].tolist() == [[1, 2, 3], [1, 2, 0]]
    assert loader.stats()["events"]["samples_trimmed"] == 1


def test_a_wrong_rate_or_order_is_an_error():
    file = sound_file(voice(900), 8000)
    for steps in ([ops.DecodeAudio()], [ops.DecodeAudio(8000), dict]):
        with pytest.raises(fl.SampleError, match="8000 Hz, not 16000"):
            after(file, steps, ops.WhisperLogMel())
    with pytest.raises(fl.SampleError, match="time must be its last axis"):
        after(voice(900, 2), ops.ToMono())
    both = fl.from_arrays({"a": [file], "b": [file]})
    with pytest.raises(fl.ArgumentError, match='has the rate of "a"'):
        both.map(ops.DecodeAudio(field="a"), ops.DecodeAudio(16000, field="b"))
    for steps, problem in [
        ([ops.DecodeAudio(8000), ops.LogMelSpectrogram()], "8000 Hz, not 16000"),
        ([ops.WhisperLogMel()], "put DecodeAudio"),
        ([ops.DecodeAudio(), ops.SpecAugment()], "put LogMelSpectrogram"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            after(file, steps)


def test_a_folder_of_classes_is_cached_without_changing_a_batch(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.flac": sound_file(voice(900 + n), 8000, "FLAC") for n in range(8)}
    transforms = ops.DecodeAudio(16000), ops.SpeedPerturbation(), ops.LogMelSpectrogram()
    data = fl.open(write_files(tmp_path, files)).map(transforms, ops.SpecAugment())
    assert (data.classes, data[7]["label"]) == (["a", "b"], 1)
    plain, cached = (fl.Loader(data, 4, collate="pad", cache=own) for own in (None, "auto"))
    for _ in range(3):
        assert list(map(frozen, cached)) == list(map(frozen, plain))
