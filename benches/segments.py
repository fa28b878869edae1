"""Five seconds from a one-hour recording, on one thread, beside soundfile's open, seek and read."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

import feedline as fl
from feedline import ops

SECONDS = 5
SEGMENTS = 200
ROUNDS = 7
FILES = [("wav", 16_000, 1), ("flac", 16_000, 1), ("wav", 44_100, 2), ("flac", 44_100, 2)]


def write(path: Path, rate: int, channels: int, minutes: int) -> None:
    """A tone under noise, whose loudness changes every second, and with it FLAC's bit rate."""
    rng = np.random.default_rng(0)
    tone = np.sin(np.arange(rate) * 0.07)[:, None] + rng.normal(0, 0.1, (rate, channels))
    with soundfile.SoundFile(path, "w", rate, channels, "PCM_16") as file:
        for loudness in 0.5 * rng.uniform(size=60 * minutes) ** 3:
            file.write(loudness * tone)


def microseconds(contenders: list[Callable[[int], object]]) -> list[float]:
    """The median time for a segment. The contenders take turns."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for load, own in zip(contenders, times, strict=True):
            start = time.perf_counter()
            for index in range(SEGMENTS):
                load(index)
            own.append((time.perf_counter() - start) / SEGMENTS * 1e6)
    return [statistics.median(own) for own in times]


def measure(folder: Path, extension: str, rate: int, channels: int, minutes: int) -> list[float]:
    path = folder / "sounds" / f"long.{extension}"
    path.parent.mkdir()
    write(path, rate, channels, minutes)
    offsets = (
        np.random.default_rng(1).uniform(0, 60 * minutes - SECONDS, SEGMENTS).round(2).tolist()
    )
    rows = [{"path": str(path), "offset": offset, "duration": SECONDS} for offset in offsets]
    (folder / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    decode = ops.DecodeAudio(offset="offset", duration="duration")
    manifest = fl.open(folder / "manifest.jsonl").map(ops.ReadFile(), decode)
    sounds = fl.open(path.parent)
    folders = [sounds.map(ops.DecodeAudio(offset=offset, duration=SECONDS)) for offset in offsets]

    def peer(index: int) -> np.ndarray:
        with soundfile.SoundFile(path) as file:
            file.seek(round(offsets[index] * rate))
            values: np.ndarray = file.read(SECONDS * rate, dtype="float32", always_2d=True)
            return values

    np.testing.assert_array_equal(manifest[0]["audio"], peer(0).mean(1))
    return microseconds([peer, lambda index: manifest[index], lambda index: folders[index][0]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    minutes = parser.parse_args().minutes
    print(f"{'file':22} {'soundfile':>10} {'manifest':>18} {'folder':>18}")
    for extension, rate, channels in FILES:
        with tempfile.TemporaryDirectory() as folder:
            peer, *ours = measure(Path(folder), extension, rate, channels, minutes)
        figures = " ".join(f"{own:7.0f} µs ({own / peer:.2f}x)" for own in ours)
        print(f"{f'{extension}, {rate} Hz, {channels} ch':22} {peer:7.0f} µs {figures}")


if __name__ == "__main__":
    main()
