"""The Hugging Face Trainer, with loaders that run on Feedline's engine."""

from typing import Any

import transformers

from feedline.accelerate import _save_from_one_rank, _use_engine, skip_first_batches

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Makes any subclass of Trainer load with Feedline. List it before that class.

    Attributes:
        native: The `native` argument of its DataLoaders.

    Example::

        class MyTrainer(TrainerMixin, Seq2SeqTrainer):
            pass
    """

    accelerator: Any
    args: Any
    native = True

    def get_train_dataloader(self) -> Any:
        loader = _use_engine(super().get_train_dataloader(), native=self.native)  # type: ignore[misc]
        _save_from_one_rank(self.accelerator)
        # The Trainer restores torch's generator only after a resumed epoch has begun, so the
        # samples' seeds must not come from that.
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        loader.base_dataloader._history.seed_and_epoch = lambda: (
            seed % 2**64,
            loader.iteration,
        )
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def get_eval_dataloader(self, *args: Any, **options: Any) -> Any:
        return _use_engine(super().get_eval_dataloader(*args, **options), native=self.native)  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **options: Any) -> Any:
        return _use_engine(super().get_test_dataloader(*args, **options), native=self.native)  # type: ignore[misc]


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with Feedline's engine. It takes the same arguments.

    Example::

        feedline.transformers.Trainer(model, args, train_dataset=dataset).train()
    """
