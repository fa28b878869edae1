"""Makes `default_collate` in a worker stack into the loader's shared memory, not /dev/shm."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from feedline import _native
from feedline._pickling import MIN_OUT_OF_BAND_BYTES, Part, is_dense


class Stacker:
    def __init__(self, parent: _native.Parent) -> None:
        self._parent = parent
        self._thread: int | None = None
        self._columns: dict[int, Part] = {}

    def install(self) -> None:
        # This map is torch's own way to change how a type is collated.
        if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = self._stack

    @contextlib.contextmanager
    def sharing(self, columns: Sequence[Part] = ()) -> Iterator[None]:
        """In this context, stacks go to shared memory. Rows in `columns` are already stacked."""
        self._thread = threading.get_ident()
        self._columns = {column.ctypes.data: column for column in columns}
        try:
            yield
        finally:
            self._thread = None
            self._columns = {}

    def _stack(self, batch: Sequence[Any], **options: Any) -> Any:
        first = batch[0]
        if first.is_nested or first.layout != torch.strided:
            return collate.collate_tensor_fn(batch, **options)
        size = first.nbytes * len(batch)
        if size < MIN_OUT_OF_BAND_BYTES or self._thread != threading.get_ident():
            return torch.stack(list(batch))
        if not all(
            _stacks_plainly(row) and is_dense(row) and row.dtype == first.dtype for row in batch
        ):
            return torch.stack(list(batch))
        rows = [
            row if type(row) is torch.Tensor else row.as_subclass(torch.Tensor) for row in batch
        ]
        column = self._column_of(rows)
        memory = self._parent.allocate(size) if column is None else column[:size]
        stacked = torch.frombuffer(memory, dtype=first.dtype).view(len(rows), *first.shape)
        return torch.stack(rows, out=stacked) if column is None else stacked

    def _column_of(self, rows: list[torch.Tensor]) -> Part | None:
        start = rows[0].data_ptr()
        shape = rows[0].shape
        step = rows[0].nbytes
        column = self._columns.pop(start, None)
        is_in_place = column is not None and all(
            row.data_ptr() == start + at * step and row.shape == shape and row.is_contiguous()
            for at, row in enumerate(rows)
        )
        return column if is_in_place else None


def _stacks_plainly(row: Any) -> bool:
    """torchvision's tensor subclasses stack into plain tensors, unless configured otherwise."""
    kind = type(row)
    if kind not in _PLAIN:
        is_vision = kind.__module__.startswith("torchvision.tv_tensors")
        _PLAIN[kind] = is_vision and type(torch.stack([row[:0].as_subclass(kind)])) is torch.Tensor
    return _PLAIN[kind]


_PLAIN: dict[type, bool] = {torch.Tensor: True}
