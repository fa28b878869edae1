"""`Loader`: validates its arguments, sets up the engine, and yields the engine's batches."""

import contextlib
import json
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from feedline import _batching, _caching, _checks, _lifetime, _lightning, _native, _output
from feedline._batch import Batch, register_pytree
from feedline._batching import Buckets, Pad
from feedline._callables import SeededScope
from feedline._consistency import ConsistencyCheck
from feedline._dataset import Dataset
from feedline._device import DevicePrefetcher
from feedline._epoch_startup import EpochStartup
from feedline._errors import ArgumentError, Error, StateError, UnsizedError, explain_line, log
from feedline._execution import Engine, Execution
from feedline._items import check_lengths
from feedline._jax import JaxTransfer
from feedline._monitoring import Monitor, metrics_options
from feedline._op import Op
from feedline._packed_rows import add_use_cache, are_unshifted
from feedline._ranks import Ranks
from feedline._seeding import Seeder
from feedline._shuffle import BlockShuffle, native_shuffle, native_weights
from feedline._stream import Stream, requires_map_style
from feedline._stream_engine import StreamEngine
from feedline._user_code import Executor, checked_executor, identify_pure
from feedline.ray._workers import Workers


class Loader:
    """Yields a dataset's samples in batches, which its workers prefetch.

    Each `for` loop over it is one epoch. Across all ranks, an epoch yields every sample once.

    Args:
        dataset: What to load.
        batch_size: The number of samples in one rank's batch, or `Buckets` to batch by length.
        shuffle: Gives each epoch its own random order. `"full"` is a full shuffle. `"block"` or a
            `BlockShuffle` suits data where random access is slow. True chooses between them.
        sample_weights: Each sample's relative frequency, in any unit. Implies a shuffle.
        balance: A field whose values appear equally often in each batch. Implies a shuffle.
        per_class: With `balance`, the minimum number of samples of each class in a batch.
        repeats: Repeated augmentation: each sample appears this many times in a row, so that the
            copies go to several ranks. An epoch keeps its length, and so has only some of the
            samples. Implies a shuffle.
        seed: Determines the order and all augmentation. Pass the same value on every rank.
        in_order: False lets ready samples overtake slow ones. Each sample stays the same, but the
            batch that it is in may differ between runs.
        max_slip: With `in_order=False`, how many batches a sample may move from its planned one.
        last: What to do with a short final batch: `"keep"`, `"pad"` or `"drop"` it.
        rank: The data-parallel rank. By default it comes from `torch.distributed` and its device
            mesh, from JAX, or else from `RANK`. Model-parallel peers have the same rank.
        world_size: Likewise, or else from `WORLD_SIZE`. Pass 1 to get all samples on every rank.
        group: The data-parallel process group or one-dimensional DeviceMesh, in place of `rank`
            and `world_size`.
        workers: `"auto"` uses this rank's share of the cores, and adds threads while transforms
            block. 0 uses the calling thread or, with Ray, leaves all samples to the actors.
        executor: `"auto"` runs native ops on threads, and a dataset with Python code in worker
            processes, whose random generators are seeded for each sample. Pass `"thread"` only if
            your code is thread-safe and takes all randomness from `fl.rng()`. `fl.ray.Workers`
            adds actors on a Ray cluster to the local threads.
        native: Whether worker processes may accelerate your Pillow and torchvision code. The
            results are the same.
        memory: The limit for prefetched batches, in bytes or as `"2GB"`. `"auto"` is this rank's
            share of a quarter of the available memory.
        cache: `"auto"` caches the results of the deterministic transforms in the user's cache
            folder, at the point that saves the most time. An `AutoCache` changes the settings.
        on_error: `"raise"` a SampleError, or log a bad sample and `"replace"` it with another.
        max_errors: How many samples this rank may replace in an epoch before it raises.
        timeout: The time after which a sample counts as failed, under `on_error`: seconds, a
            timedelta, or as `"5m"`.
        prefetch_next_epoch: Whether the same workers start on the next epoch before this one ends.
            `"auto"` does so unless samples come from your code or your arrays. With True, changes
            that you make to those between epochs are not seen.
        record: A file to which the order of the batches is appended. Each rank has its own file:
            `{rank}` in the path is replaced, or else `.rank0` and so on is added.
        replay: The path of such an order log, whose batches are yielded again.
        collate: `"pad"` or a `Pad` pads ragged arrays, which otherwise come as lists. A callable
            gets the list of samples on the training thread, and returns the batch.
        batch_ops: Ops on whole batches, such as MixUp. They run after the dataset's own batch ops.
        output: The array library of the batches. None of them requires a copy on the CPU.
        device: The device for torch or JAX batches. With torch, a final `Normalize` runs there.
        device_resize: Also runs a `Resize` before that on the device. Pixels differ slightly.
        valid_field: The name of an extra field that contains `batch.valid`.
        metrics_port: Serves Prometheus metrics and a health check on this port plus `LOCAL_RANK`.
            0 picks a free port.
        metrics_host: The address to serve them on. Defaults to the loopback interface.

    Example:
        >>> dataset = fl.from_arrays({"x": np.arange(10)})
        >>> with fl.Loader(dataset, batch_size=4, shuffle=True, seed=0) as loader:
        ...     for epoch in range(2):
        ...         print([len(batch["x"]) for batch in loader])
        [4, 4, 2]
        [4, 4, 2]
    """

    _is_closed = False

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | Buckets,
        *,
        shuffle: bool | Literal["full", "block"] | BlockShuffle = False,
        sample_weights: ArrayLike | None = None,
        balance: str | None = None,
        per_class: int | None = None,
        repeats: int = 1,
        seed: int = 0,
        in_order: bool = True,
        max_slip: int = 24,
        last: Literal["keep", "pad", "drop"] = "keep",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        workers: int | Literal["auto"] = "auto",
        executor: Executor = "auto",
        native: bool = True,
        memory: int | str = "auto",
        cache: Literal["auto"] | _caching.AutoCache | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_errors: int | None = None,
        timeout: _checks.Duration | None = None,
        prefetch_next_epoch: bool | Literal["auto"] = "auto",
        record: _checks.PathLike | None = None,
        replay: _checks.PathLike | None = None,
        collate: Literal["pad"] | Pad | _batching.Collate | None = None,
        batch_ops: Op | Sequence[Op] | None = None,
        output: Literal["numpy", "torch", "jax", "tensorflow"] = "numpy",
        device: Any = None,
        device_resize: bool = False,
        valid_field: str | None = None,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise ArgumentError(
                f"Loader needs a dataset from feedline.open, from_arrays or from_python, "
                f"not {type(dataset).__name__}"
            )
        weights = _checks.optional(native_weights, "sample_weights", sample_weights)
        if weights is not None and isinstance(dataset, Stream):
            raise requires_map_style("sample_weights=")
        if isinstance(checked_executor(executor), Workers) and isinstance(dataset, Stream):
            raise requires_map_style("fl.ray.Workers", advice="; pack it first")
        self._ranks = Ranks(rank, world_size, group, output, device)
        options: dict[str, Any] = {
            **_batching.size_options(batch_size),
            "repeats": _checks.whole_number("repeats", repeats, bits=32),
            "shuffle": native_shuffle(shuffle),
            "balance": _checks.optional(_checks.string, "balance", balance),
            "per_class": _checks.optional(_checks.whole_number, "per_class", per_class),
            "seed": _checks.whole_number("seed", seed),
            "in_order": _checks.flag("in_order", in_order),
            "max_slip": _number_unless(None, "max_slip", max_slip),
            "last": _checks.choice("last", last, ("keep", "pad", "drop")),
            "rank": self._ranks.rank,
            "world_size": self._ranks.world_size,
            "workers": _number_unless("auto", "workers", workers),
            "memory": _memory(memory),
            "on_error": _checks.choice("on_error", on_error, ("raise", "replace")),
            "max_errors": _number_unless(None, "max_errors", max_errors),
            "timeout": _timeout(timeout),
            "record": None if record is None else _checks.path("record", record),
            "replay": None if replay is None else _checks.path("replay", replay),
            **metrics_options(metrics_port, metrics_host),
        }
        self._ranks.fit(options)
        self._consistency = ConsistencyCheck(self._ranks, last, dataset)
        self._dataset = dataset
        self._seed = options["seed"]
        self._batch_size = batch_size if isinstance(batch_size, Buckets) else int(batch_size)
        lengths = _checks.optional(native_weights, "lengths", getattr(batch_size, "lengths", None))
        self._collate = collate if callable(collate) else None
        self._output = _output.named(output, device)
        # None until a batch shows whether it consists of packed rows.
        shifts = dataset._native.shift_labels() if output in ("numpy", "torch") else True
        self._adds_use_cache = None if shifts is None else not shifts
        self._valid_field = valid_field
        self._check_fields()
        if cache and isinstance(dataset, Stream):
            raise requires_map_style("cache=")
        store = _caching.automatic(cache, dataset._native.len(), _memory(memory))
        resizes = _checks.flag("device_resize", device_resize)
        self._execution = execution = Execution(
            dataset,
            output,
            device,
            resizes,
            store,
            collate,
            batch_ops,
            executor,
            _checks.flag("native", native),
        )
        options |= execution.options(options["workers"], options["timeout"])
        if isinstance(prefetch_next_epoch, str) and prefetch_next_epoch == "auto":
            prefetch_next_epoch = not execution.may_change
        options["prefetch_next_epoch"] = _checks.flag("prefetch_next_epoch", prefetch_next_epoch)
        self._prefetches = prefetch_next_epoch
        # Whether the next pass must pick up changes to the user's objects.
        self._is_fresh = True
        self._calls_user_code_here = options["workers"] == 0 and execution.runs_user_code
        self._startup = EpochStartup()
        if isinstance(execution.transfer, JaxTransfer):
            samples = None if isinstance(dataset, Stream) else len(dataset)
            execution.transfer.join_ranks(options, collate, samples)
        if execution.actors is not None:
            options["cluster"] = execution.actors.options(_world_size(options["world_size"]))
        if isinstance(batch_size, Buckets) and not isinstance(dataset, Stream):
            identify_pure(dataset)
        self._native: Engine
        if isinstance(dataset, Stream):
            on_threads = executor == "thread"
            self._native = StreamEngine(
                dataset, execution.buffer, execution.dataset, options, on_threads, world_size == 1
            )
        else:
            scans = balance is not None or (isinstance(batch_size, Buckets) and lengths is None)
            with execution.scanning() if scans else contextlib.nullcontext():
                self._native = _native.Loader(
                    execution.dataset, json.dumps(options), weights, lengths
                )
        self._monitor = Monitor(self._native.monitor())
        self._is_endless = isinstance(self._native, _native.Loader) and self._native.is_endless()
        self._prefetcher = (
            None if execution.transfer is None else DevicePrefetcher(execution.transfer)
        )
        _lifetime.close_at_exit(self)
        if execution.actors is not None and isinstance(self._native, _native.Loader):
            try:
                execution.actors.start(self._native.dispatch())
            except BaseException:
                self.close()
                raise

    @property
    def dataset(self) -> Dataset:
        """The dataset that it loads."""
        return self._dataset

    @property
    def batch_size(self) -> int | Buckets:
        """The number of samples in one rank's batch, or the `Buckets` that decide it."""
        return self._batch_size

    @property
    def rank(self) -> int:
        """This loader's data-parallel rank."""
        return self._native.rank()

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._native.world_size()

    @property
    def epoch(self) -> int:
        """The current epoch. It advances when an epoch's last batch is yielded."""
        return self._native.epoch()

    @property
    def metrics_port(self) -> int | None:
        """The port that serves its metrics, or None."""
        return self._monitor.native.metrics_port()

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank.

        For a watched dataset, it is that of the latest pass.
        """
        if self._is_endless:
            raise UnsizedError("a dataset that is followed has no end, so its loader has no length")
        return self._native.steps()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Starts a pass, and ends any earlier one.

        A pass that ended early is followed by the next epoch, unless `set_epoch` has chosen one or
        that pass was only a first peek at one batch.
        """
        register_pytree()
        _lightning.install_checkpoint_hook()
        # Lightning creates a new loader after a checkpoint or a reload, and calls no set_epoch.
        if (epoch := _lightning.starting_epoch()) is not None and epoch > self.epoch:
            self.set_epoch(epoch)
        check_lengths(self._dataset)
        self._ranks.check(self.rank, self.world_size, self.epoch)
        started = time.perf_counter()
        if self._is_fresh and isinstance(self._native, _native.Loader):
            self._execution.refresh_actors(self._native)
        self._is_fresh = not self._prefetches
        batches = _EpochIterator(self, self._native.begin())
        self._consistency.begin(self._native, self._batch_size, self._is_endless)
        self._notify()
        self._startup.begin(started)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass.

        Args:
            epoch: The epoch. Passing the current one keeps a position that was loaded.

        Example:
            >>> loader = fl.Loader(fl.from_arrays({"x": np.arange(8)}), 2, shuffle=True)
            >>> loader.set_epoch(5)
            >>> loader.epoch
            5
        """
        self._native.set_epoch(_checks.whole_number("epoch", epoch))
        self._notify()

    def set_batch_size(self, batch_size: int) -> None:
        """Changes the batch size from the next batch on, even in the middle of an epoch.

        Every rank must call it at the same step. Each sample is still yielded once per epoch.

        Args:
            batch_size: The new number of samples in one rank's batch.

        Example:
            >>> loader = fl.Loader(fl.from_arrays({"x": np.arange(8)}), 2)
            >>> loader.set_batch_size(4)
            >>> len(loader)
            2
        """
        batch_size = _checks.whole_number("batch_size", batch_size)
        self._native.set_batch_size(batch_size)
        self._batch_size = batch_size
        self._consistency.record_change()
        self._notify()

    def batch_at(self, step: int, epoch: int | None = None) -> Batch:
        """Loads one of this rank's batches, without changing the position or a running pass.

        With `in_order=False` this is the planned batch, unless the loader replays an order log.

        Args:
            step: The batch's number within a whole epoch.
            epoch: Defaults to the current epoch.

        Example:
            >>> fl.Loader(fl.from_arrays({"x": np.arange(8)}), 2).batch_at(3)["x"].tolist()
            [6, 7]
        """
        register_pytree()
        self._ranks.check(self.rank, self.world_size, None)
        epoch = self.epoch if epoch is None else _checks.whole_number("epoch", epoch)
        step = _checks.position("step", step, self._native.steps())
        transfer = self._execution.transfer
        notify = self._execution.processes.notify
        seeder = Seeder()
        with SeededScope(seeder) if self._calls_user_code_here else contextlib.nullcontext():
            fields, *rows, position = self._native.batch_at(step, epoch, self._output, notify)
        fields = self._collated(fields, epoch, position, seeder)
        batch: Batch = self._batch(fields if transfer is None else transfer.start(fields)(), *rows)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the batches yielded so far, as a small JSON-compatible dict.

        It is the same on every rank. With `in_order=False`, each rank adds its overtaken samples.

        Example:
            >>> dataset = fl.from_arrays({"x": np.arange(6)})
            >>> loader = fl.Loader(dataset, 2)
            >>> first = next(iter(loader))
            >>> resumed = fl.Loader(dataset, 2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["x"].tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        is_saving = _lightning.checkpointed_steps(self) is not None
        if isinstance(self._native, StreamEngine) and is_saving:
            return self._native.state_before_last_batch()
        state: dict[str, Any] = json.loads(self._native.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass resume from `state`, without reading the samples before it.

        The batch size and the world size may have changed. `state_dict` has an example.

        Args:
            state: Any rank's `state_dict()`, or a list of all ranks' states. If several ranks ran
                with `in_order=False`, only the list is exact. A single state then repeats
                `max_slip` steps, with a warning.
        """
        try:
            text = json.dumps(state, default=_as_json)
        except (TypeError, ValueError) as error:
            raise StateError(f"this is not a Feedline loader's state: {error}") from None
        self._native.load_state(text)
        self._consistency.record_change(loads=True)
        self._notify()

    def stats(self) -> dict[str, Any]:
        """Returns counts, waits, time per stage and memory so far, as a JSON-compatible dict."""
        return self._monitor.stats() | {"epoch": self.epoch}

    def explain(self) -> str:
        """Describes what runs natively, what was fused, where time goes, and the bottleneck."""
        transfer = self._execution.transfer
        lines = [self._native.explain()]
        lines += [explain_line("Device", transfer.describe())] if transfer else []
        if (reason := self._execution.fallback_reason) is not None:
            lines.append(explain_line("Python", f"on the training thread, since {reason}"))
        if not self._prefetches and not isinstance(self._native, StreamEngine):
            lines += [explain_line("Epochs", advice) for advice in self._startup.advice()]
        return "\n".join(lines)

    def report(self, path: _checks.PathLike) -> Path | None:
        """Writes a report with the diagnosis and charts, and returns its path.

        Args:
            path: An HTML file, or a JSON file if it ends in `.json`. If it cannot be written, a
                warning is logged and the result is None.

        Example::

            loader.report("loader.html")
        """
        return self._monitor.write(path)

    def trace(self, path: _checks.PathLike) -> Path | None:
        """Writes a Perfetto trace of each thread's recent work, and returns its path.

        Args:
            path: A JSON file. Errors are handled as in `report`.

        Example::

            loader.trace("trace.json")
        """
        return self._monitor.write(path, trace=True)

    def close(self) -> None:
        """Stops the workers and frees the buffers. Batches that were yielded stay valid."""
        if self._prefetcher is not None:
            self._prefetcher.clear()
        self._monitor.close()
        self._native.close()
        self._execution.close()
        self._is_closed = True

    def __del__(self) -> None:
        # At exit it is already closed, and the modules that closing needs may be gone.
        if hasattr(self, "_prefetcher") and not self._is_closed:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._native)

    def __reduce__(self) -> NoReturn:
        raise Error("a Loader cannot be pickled; pickle its dataset and its state_dict() instead")

    def _check_fields(self) -> None:
        if not isinstance(self._valid_field, str | None):
            raise ArgumentError(f"valid_field must be a name, not {self._valid_field!r}")
        for name, _, dtype, *_ in json.loads(self._dataset._native.schema(False)):
            if name == self._valid_field:
                raise _name_taken(name)
            if dtype == "bfloat16":  # Fails early if the output library lacks that type.
                self._output.wrap_bfloat16(np.zeros(1, np.int16))

    def _collated(self, fields: dict[str, Any], epoch: int, position: int, seeder: Seeder) -> Any:
        if self._collate is None:
            return fields
        seed = _native.mix_seeds([self._seed, epoch, position])
        return _batching.collated(self._collate, fields, seed, seeder)

    def _batch(self, fields: Any, indices: Any, valid: Any) -> Any:
        if self._collate is not None and not isinstance(fields, Mapping):
            if self._valid_field is not None:
                raise ArgumentError("valid_field needs collate to give a dict")
            return fields
        batch = Batch(fields)
        batch.indices = indices
        batch.valid = valid
        if self._adds_use_cache is None:
            self._adds_use_cache = are_unshifted(batch)
        if self._adds_use_cache:
            add_use_cache(batch, self._output)
        if self._valid_field is not None:
            if self._valid_field in batch:
                raise _name_taken(self._valid_field)
            transfer = self._execution.transfer
            batch[self._valid_field] = valid if transfer is None else transfer.move(valid)
        return batch

    def _notify(self) -> None:
        for message, about_data in self._native.take_notices():
            if about_data:
                log.warning("%s", message)
            else:
                warnings.warn(message, stacklevel=3)
        self._execution.processes.fill(self._native.pool_with_vacancies())

    def _on_device(self, fields: Any) -> Any:
        """Moves a batch to the device. `fields` is empty if the batch was prefetched."""
        if self._prefetcher is None:
            return fields
        if self._collate is not None:  # Collating ahead would raise its errors a step early.
            return self._prefetcher.transfer.start(fields)()
        started = time.perf_counter()
        following = self._native.take_ahead(self._output)
        moved = self._prefetcher.get(fields, following, is_prefetched=not fields)
        self._monitor.native.add_transfer(time.perf_counter() - started)
        return moved


class _EpochIterator(Iterator[Batch]):
    """The iterator over one epoch. After an error, `next` retries the same step."""

    def __init__(self, loader: Loader, native: Any) -> None:
        self._loader = loader
        self._pass = native
        self._left = self.__length_hint__()
        self._batch_size = loader.batch_size
        self._epoch = loader.epoch
        self._received = 0
        self._seeder = Seeder()

    def __next__(self) -> Batch:
        loader = self._loader
        try:
            batch = self._next()
        except BaseException as error:
            # After an interrupt or an exception in `collate`, the batch has not been yielded.
            loader._native.take_back(self._pass, self._received)
            if isinstance(error, Error):
                _lifetime.end_thread_if_exiting()
            raise
        # No signal handler runs between here and the caller.
        self._left -= 1
        self._received += 1
        return batch

    def _next(self) -> Batch:
        loader = self._loader
        loader._consistency.step()
        if loader._batch_size != self._batch_size:
            self._left = self.__length_hint__()
            self._batch_size = loader.batch_size
        asked = 0.0 if self._received else time.perf_counter()
        if loader._calls_user_code_here:
            with SeededScope(self._seeder):
                parts = loader._native.next(self._pass, loader._output, loader._notify)
        else:
            parts = loader._native.next(self._pass, loader._output, loader._notify)
        if parts is None:
            if (left := self._left) > 0 and not loader._is_endless:
                self._left = 0
                message = "a later iter(), set_epoch() or load_state_dict() on its loader"
                warnings.warn(f"this loop ends {left} batches early, after {message}", stacklevel=3)
            raise StopIteration
        if asked:
            loader._startup.add_wait(asked)
        loader._notify()
        fields, indices, valid, position = parts
        try:
            fields = loader._collated(fields, self._epoch, position, self._seeder)
        except StopIteration as error:
            raise RuntimeError("collate raised StopIteration, which would end the epoch") from error
        batch: Batch = loader._batch(loader._on_device(fields), indices, valid)
        return batch

    def __length_hint__(self) -> int:
        return self._loader._native.steps_left(self._pass)


def _world_size(given: Any) -> int:
    """Invalid values are left for the engine to reject."""
    named = os.environ.get("WORLD_SIZE", "").strip()
    return max(given or (int(named) if named.isdigit() else 1), 1)


def _number_unless(automatic: str | None, name: str, value: Any) -> int | None:
    if isinstance(value, str | None) and value == automatic:
        return None
    return _checks.whole_number(name, value, f"{automatic!r} or a whole number")


def _memory(memory: Any) -> int | None:
    if isinstance(memory, str) and memory == "auto":
        return None
    return _checks.size("memory", memory, "'auto' or a whole number")


def _timeout(timeout: Any) -> float | None:
    seconds = _checks.optional(_checks.seconds, "timeout", timeout)
    return None if seconds == math.inf else seconds


def _name_taken(name: str) -> ArgumentError:
    return ArgumentError(f"valid_field={name!r} is a field of the samples already; choose another")


def _as_json(value: Any) -> Any:
    """Checkpoint libraries may return other mapping types, and numbers as arrays."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
