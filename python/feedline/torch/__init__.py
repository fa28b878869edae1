"""PyTorch integration: a drop-in replacement for `torch.utils.data.DataLoader`, and helpers."""

from feedline.torch._adaptive import AdaptiveBatchSize
from feedline.torch._helpers import AllRanks, patch
from feedline.torch._loader import DataLoader

__all__ = ["AdaptiveBatchSize", "AllRanks", "DataLoader", "patch"]

AdaptiveBatchSize.__module__ = AllRanks.__module__ = DataLoader.__module__ = __name__
