"""Keeps the documents of a packed row apart in the models of transformers.

Those models find the documents from `position_ids`, but only when they are called with
`use_cache=False` and without an `attention_mask`. Their configs default to `use_cache=True`, and
the collators of transformers add a mask of ones. Either would let documents attend to each other.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline._output import Output

IGNORED_LABEL = -100


class PackedRow(dict[str, Any]):
    """A sample of sequences that were packed with `shift_labels=False`."""


def are_unshifted(fields: Mapping[str, Any]) -> bool | None:
    """Whether these are rows packed with `shift_labels=False`, or None if they cannot show it.

    It is for rows whose origin is unknown, such as rows that were stored and read back.
    """
    if "segment_ids" not in fields or not fields.keys() >= {"input_ids", "labels", "position_ids"}:
        return False
    ids = fields["input_ids"]
    labels = fields["labels"]
    if not hasattr(labels, "shape") or getattr(ids, "shape", None) != labels.shape:
        return False
    counts = labels != IGNORED_LABEL
    return bool((labels[counts] == ids[counts]).all()) if counts.any() else None


def as_packed_row(sample: dict[str, Any]) -> PackedRow:
    """Tags `sample` as packed, and registers that type with the collators that are imported.

    This runs for each sample, since only then is it known which process collates, and how.
    """
    if (collate := sys.modules.get("torch.utils.data._utils.collate")) is not None:
        # This map is torch's own way to change how a type is collated.
        collate.default_collate_fn_map.setdefault(PackedRow, _collate_with_torch)
    if (module := sys.modules.get("transformers.tokenization_utils_base")) is not None:
        tokenizer = module.PreTrainedTokenizerBase
        if not hasattr(tokenizer.pad, "keeps_documents_apart"):
            tokenizer.pad = _without_mask_of_ones(tokenizer.pad)
    return PackedRow(sample)


def add_use_cache(batch: dict[str, Any], output: Output) -> None:
    """Adds `use_cache`, as an array so that code which moves each value to a device still works."""
    if "position_ids" in batch:
        flag = np.zeros((), bool)
        batch.setdefault("use_cache", flag if output.wrap is None else output.wrap(flag))


def _collate_with_torch(rows: list[PackedRow], *, collate_fn_map: Any = None) -> Any:
    import torch
    from torch.utils.data._utils.collate import collate

    batch = collate([dict(row) for row in rows], collate_fn_map=collate_fn_map)
    add_use_cache(batch, Output(torch.from_numpy, torch.from_numpy))
    return batch


def _without_mask_of_ones(pad: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a tokenizer's `pad`, which has no hook, and which `Trainer` calls by default."""

    @functools.wraps(pad)
    def wrapper(tokenizer: Any, encoded_inputs: Any, *args: Any, **options: Any) -> Any:
        padded = pad(tokenizer, encoded_inputs, *args, **options)
        if _are_packed(encoded_inputs) and bool(np.all(np.asarray(padded.get("attention_mask")))):
            del padded["attention_mask"]
        return padded

    wrapper.keeps_documents_apart = True  # type: ignore[attr-defined]
    return wrapper


def _are_packed(rows: Any) -> bool:
    """Whether any row's positions restart. `Trainer` has already removed the PackedRow type."""
    return isinstance(rows, list | tuple) and any(
        isinstance(row, Mapping)
        and "attention_mask" not in row
        and "position_ids" in row
        and np.ndim(row["position_ids"]) == 1
        and (np.asarray(row["position_ids"])[1:] == 0).any()
        for row in rows
    )
