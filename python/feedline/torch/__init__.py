"""torch's DataLoader, with Feedline's engine under it."""

from feedline.torch._adaptive import AdaptiveBatchSize
from feedline.torch._loader import DataLoader
from feedline.torch._scripts import AllRanks, patch

__all__ = ["AdaptiveBatchSize", "AllRanks", "DataLoader", "patch"]

AdaptiveBatchSize.__module__ = AllRanks.__module__ = DataLoader.__module__ = __name__
