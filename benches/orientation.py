"""What an orientation tag costs: the same JPEGs with and without one take turns on one worker."""

import argparse
import statistics
import struct
import time
from pathlib import Path

import feedline as fl
from feedline import ops

ORIENTATIONS = (1, 3, 6, 8)
PIPELINES = {
    "whole": [ops.DecodeImage()],
    "RandomResizedCrop": fl.recipes.imagenet_train(),
}


def tagged(file: bytes, orientation: int) -> bytes:
    """The same pixels. The first EXIF segment is the one that counts."""
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, orientation, 0)
    return file[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + file[2:]


def rate(loader: fl.Loader) -> float:
    """The images a second of one epoch."""
    started = time.perf_counter()
    images = sum(len(batch.indices) for batch in loader)
    return images / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with JPEGs")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    paths = sorted(
        path for path in args.data.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")
    )
    files = [path.read_bytes() for path in paths[: args.images]]
    files = [file for file in files if file.startswith(b"\xff\xd8")]
    for name, transforms in PIPELINES.items():
        loaders = {}
        for orientation in ORIENTATIONS:
            data = fl.from_arrays({"image": [tagged(file, orientation) for file in files]})
            loaders[orientation] = fl.Loader(
                data.map(transforms), 1, workers=1, prefetch_next_epoch=False
            )
            rate(loaders[orientation])  # The first epoch builds the seek indexes.
        turns = [{key: rate(own) for key, own in loaders.items()} for _ in range(args.turns)]
        for orientation in ORIENTATIONS:
            speed = statistics.median(turn[orientation] for turn in turns)
            share = statistics.median(turn[orientation] / turn[1] for turn in turns)
            print(f"{name:18} orientation {orientation}: {speed:7.1f} images/s, {share:4.0%}")


if __name__ == "__main__":
    main()
