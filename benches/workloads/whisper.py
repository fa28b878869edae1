"""Whisper's features of real speech, joined into FLAC files like LibriSpeech's."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
import throughput
from harness import CORES, Contender, Epochs, Settings, Workload
from workloads import images

SPEECH = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
BATCH = 16
MELS = 80
FRAMES = 3000
RATE = 16_000
HOP = 160
POINTS = 400


def make_data(settings: Settings) -> None:
    import soundfile
    from scipy.signal import resample_poly

    whole = np.concatenate([soundfile.read(path)[0] for path in sorted(SPEECH.rglob("*.wav"))])
    whole = resample_poly(whole, 2, 1).clip(-1, 1)
    rng = np.random.default_rng(0)
    for number in range(max(settings.samples // 5, BATCH)):
        length = int(rng.uniform(8, 17) * RATE)
        start = rng.integers(len(whole) - length)
        soundfile.write(settings.scratch / f"{number}.flac", whole[start : start + length], RATE)


def feedline(settings: Settings) -> Callable[[], Epochs]:
    data = fl.open(settings.scratch).map(fl.recipes.whisper(MELS))

    def build() -> Epochs:
        loader = fl.Loader(data, BATCH, shuffle=True, workers=CORES, output="torch")
        return lambda: ((batch["input_features"], batch.indices) for batch in loader)

    return build


class Recordings:
    def __init__(self, settings: Settings, features: Callable[[Any], Any]) -> None:
        self.paths = sorted(settings.scratch.glob("*.flac"))
        self.features = features

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import soundfile

        return self.features(soundfile.read(self.paths[index], dtype="float32")[0]), index


def baseline(settings: Settings) -> Callable[[], Epochs]:
    from transformers import WhisperFeatureExtractor

    extract = functools.partial(WhisperFeatureExtractor(MELS), sampling_rate=RATE)
    dataset = Recordings(settings, lambda values: extract(values)["input_features"][0])
    return lambda: images.data_loader(dataset, BATCH).__iter__


def tuned_torch(settings: Settings) -> Callable[[], Epochs]:
    """Only the frames with sound are transformed and sent; the main process pads them."""
    import torch
    from transformers import WhisperFeatureExtractor

    filters = torch.from_numpy(WhisperFeatureExtractor(MELS).mel_filters).float()
    window = torch.hann_window(POINTS)

    def features(values: Any) -> Any:
        values = np.concatenate([values[POINTS // 2 : 0 : -1], values, np.zeros(POINTS, "f4")])
        frames = torch.from_numpy(values).unfold(0, POINTS, HOP)[:FRAMES] * window
        parts = torch.view_as_real(torch.fft.rfft(frames)).square_()
        mels = (filters.T @ (parts[..., 0] + parts[..., 1]).T).clamp_(1e-10).log10_()
        minimum = max(float(mels.max()) - 8, -10)
        return mels.clamp_(minimum).add_(4).div_(4), (minimum + 4) / 4

    def collate(samples: list[Any]) -> Any:
        mels, silences = zip(*(own for own, _ in samples), strict=True)
        return torch.cat(mels, 1), [own.shape[1] for own in mels], silences

    def build() -> Epochs:
        torch.set_num_threads(1)
        loader = images.data_loader(Recordings(settings, features), BATCH, collate_fn=collate)
        buffer = torch.empty(BATCH, MELS, FRAMES)

        def pad(mels: Any, lengths: list[int], silences: list[float]) -> tuple[Any, Any]:
            for row, own, silence in zip(buffer, mels.split(lengths, 1), silences, strict=False):
                row[:, : own.shape[1]] = own
                row[:, own.shape[1] :] = silence
            return buffer[: len(lengths)], lengths

        return lambda: (pad(*batch) for batch in loader)

    return build


PEER = ("torch", "soundfile", "transformers")

WORKLOAD = Workload(
    "whisper",
    f"FLAC of 8 to 17 s at 16 kHz, to {MELS} x {FRAMES} log-mel features; batch {BATCH}",
    functools.partial(throughput.measure, (BATCH, MELS, FRAMES)),
    throughput.COLUMNS,
    [
        Contender("Feedline", ("torch",), feedline),
        Contender("tuned torch", PEER, tuned_torch),
        Contender("WhisperFeatureExtractor", PEER, baseline),
    ],
    lambda _: None if SPEECH.exists() else "Debian's asterisk-core-sounds-en-wav is not installed",
    make_data,
)
