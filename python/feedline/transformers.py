"""The Hugging Face Trainer, with Feedline's engine under its loaders."""

from typing import Any

import transformers

from feedline.accelerate import _adopt, _save_from_one_rank, skip_first_batches

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Put it before any subclass of Trainer: `class Mine(TrainerMixin, Seq2SeqTrainer)`."""

    accelerator: Any
    args: Any
    # The `native` argument of its DataLoaders.
    native = True

    def get_train_dataloader(self) -> Any:
        loader = _adopt(super().get_train_dataloader(), native=self.native)  # type: ignore[misc]
        _save_from_one_rank(self.accelerator)
        # The Trainer restores torch's generator only after a resumed epoch has begun, so the
        # samples' seeds must not come from that.
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        loader.base_dataloader._history.seed_and_epoch = lambda: (seed % 2**64, loader.iteration)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def get_eval_dataloader(self, *args: Any, **options: Any) -> Any:
        return _adopt(super().get_eval_dataloader(*args, **options), native=self.native)  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **options: Any) -> Any:
        return _adopt(super().get_test_dataloader(*args, **options), native=self.native)  # type: ignore[misc]


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the same arguments."""
