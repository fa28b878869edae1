"""Feeds a small NumPy training loop from an image folder, and says how the loader did.

With no folder, it paints JPEGs of four kinds of scene into a temporary one.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

import feedline as fl

SIZE = 224
GRID = 4
BATCH = 64
EPOCHS = 4
# Each scene's upper and lower colour.
SCENES = {
    "beach": ((120, 170, 220), (210, 190, 140)),
    "dusk": ((200, 130, 110), (80, 70, 110)),
    "forest": ((110, 160, 130), (50, 100, 60)),
    "snow": ((160, 180, 210), (220, 225, 235)),
}


def paint_folder(root: Path, count: int) -> None:
    """Writes noisy gradients of ImageNet's usual size."""
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 10, (375, 500, 3)).astype(np.float32)
    for number in tqdm(range(count), "painting", unit=" images", leave=False):
        scene = list(SCENES)[number % len(SCENES)]
        blotches = np.linspace(*SCENES[scene], 6)[:, None] + rng.normal(0, 40, (6, 8, 3))
        blotches = np.clip(blotches + rng.normal(0, 12, 3), 0, 255).astype(np.uint8)
        pixels = np.asarray(Image.fromarray(blotches).resize((500, 375))) + grain
        (root / scene).mkdir(exist_ok=True)
        image = Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))
        image.save(root / scene / f"{number:04}.jpg", quality=90)


class Classifier:
    """Softmax regression on a coarse grid of pixels: little enough to leave the loader in view."""

    def __init__(self, classes: int) -> None:
        self.weights = np.zeros((3 * GRID * GRID + 1, classes), np.float32)

    def step(self, images: Any, labels: Any, rate: float) -> tuple[float, int]:
        """Learns from one batch. Returns the summed loss, and how many it had right."""
        stride = SIZE // GRID
        grid = images[:, :, stride // 2 :: stride, stride // 2 :: stride].reshape(len(images), -1)
        features = np.pad(grid, ((0, 0), (0, 1)), constant_values=1)
        logits = np.einsum("nf,fc->nc", features, self.weights)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        error = odds / odds.sum(axis=1, keepdims=True)
        rows = np.arange(len(labels))
        loss = -np.log(error[rows, labels] + 1e-9).sum()
        error[rows, labels] -= 1
        self.weights -= rate * np.einsum("nf,nc->fc", features, error) / len(labels)
        return float(loss), int((logits.argmax(axis=1) == labels).sum())


def train(folder: Path) -> None:
    data = fl.open(folder)
    if data.classes is None:
        sys.exit(f"error: the demo needs a subfolder for each class, such as {folder}/cat/1.jpg")
    model = Classifier(len(data.classes))
    data = data.map(fl.recipes.imagenet_train(SIZE))
    loader = fl.Loader(data, BATCH, shuffle=True, on_error="replace")

    for epoch in range(1, EPOCHS + 1):
        loss = 0.0
        right = 0
        seen = 0
        with tqdm(desc=f"epoch {epoch}", total=len(data), unit=" images") as bar:
            for batch in loader:
                batch_loss, batch_right = model.step(batch["image"], batch["label"], rate=0.1)
                loss = loss + batch_loss
                right = right + batch_right
                seen = seen + len(batch.valid)
                bar.set_postfix_str(f"loss {loss / seen:.2f}, {right / seen:.0%} right", False)
                bar.update(len(batch.valid))

    stats = loader.stats()
    print(f"\n{loader.explain()}\n")
    print(
        f"Fed {stats['samples']:,} images in {stats['seconds']:.1f} s: "
        f"{stats['samples_per_second']:,.0f} a second on {stats['workers']} threads, "
        f"with {stats['errors']} bad samples replaced. Training accuracy: {right / seen:.0%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="with a subfolder for each class")
    folder = parser.parse_args().folder
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if folder is None:
                paint_folder(Path(scratch), 640)
            train(folder or Path(scratch))
    except fl.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
