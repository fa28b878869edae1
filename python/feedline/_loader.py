"""The loader."""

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
from feedline._agreement import Agreement
from feedline._batch import Batch, register_pytree
from feedline._batching import Buckets, Pad
from feedline._callables import Seeded
from feedline._dataset import Dataset
from feedline._device import Claim
from feedline._errors import ArgumentError, Error, StateError, UnsizedError, log
from feedline._execution import Engine, Execution
from feedline._items import check_lengths
from feedline._jax import JaxMover
from feedline._monitoring import Monitor, metrics_options
from feedline._op import Op
from feedline._packed_rows import add_use_cache, are_unshifted
from feedline._pass_starts import PassStarts
from feedline._ranks import Ranks
from feedline._seeding import Seeder
from feedline._shuffle import BlockShuffle, native_shuffle, native_weights
from feedline._stream import Stream
from feedline._stream_engine import StreamEngine
from feedline._user_code import Executor, checked_executor, identify_pure
from feedline.ray._workers import Workers


class Loader:
    """Gives a dataset's samples in batches, prepared ahead by its workers.

    Each `for` loop over it is one epoch. Over all ranks, an epoch delivers every sample once.

    Args:
        dataset: What to load.
        batch_size: The samples in one rank's batch, or `Buckets` for batches by length.
        shuffle: Gives each epoch its own random order: `"full"`, or by `"block"` (or a
            `BlockShuffle`) where a sample is costly to read by itself. True chooses between them.
        sample_weights: For each sample, how often it comes, in any unit. It implies a shuffle.
        balance: A field whose values all come equally often in each batch. It implies a shuffle.
        per_class: With `balance`, each class in a batch has at least so many samples there.
        repeats: How often each sample comes in a row, with its own draws, so that the copies go to
            several ranks. An epoch keeps its length, and so has only some. It implies a shuffle.
        seed: Decides the order and every random draw. Give all ranks the same.
        in_order: False lets ready samples overtake slow ones. Each sample stays the same, but its
            batch may differ from run to run.
        max_slip: Out of order, the most batches that a sample may be from its own.
        last: The final, short step: `"keep"` it, `"pad"` it with stand-ins, or `"drop"` it.
        rank: The data-parallel rank. By default from `torch.distributed` and its device mesh, from
            JAX, or else from `RANK`. Model-parallel peers have the same.
        world_size: Likewise, from `WORLD_SIZE`. Pass 1 to get all samples on every rank.
        group: In place of those two, the data-parallel process group or one-dimensional DeviceMesh.
        workers: `"auto"` is this rank's share of the cores, and more threads while steps block.
            0 uses the calling thread, or beside actors leaves all samples to those.
        executor: `"auto"` runs native ops on threads, and a dataset with Python code in worker
            processes, whose random generators are seeded for each sample. Pass `"thread"` only for
            code that is thread-safe and draws from `fl.rng()` alone. With `fl.ray.Workers`, actors
            on a Ray cluster make samples beside the local threads.
        memory: The limit for batches not yet handed over, in bytes or as `"2GB"`. `"auto"` is this
            rank's share of a quarter of the memory allowed.
        cache: `"auto"` keeps the results of the steps before the first random one, at the place
            that saves most time, in the user's cache folder. An `AutoCache` has other settings.
        on_error: `"raise"` a SampleError, or log the bad sample and `"replace"` it by a stand-in.
        max_errors: The most samples that this rank may replace in an epoch before it raises.
        timeout: The time after which a sample is given up, as an error under `on_error`: seconds, a
            timedelta, or as `"5m"`.
        prefetch_next_epoch: Whether the next epoch is started on before this one ends, by the
            same workers. `"auto"` does so unless samples come from your code or your arrays. With
            True, what you change in those between epochs is not seen.
        record: A file to which the delivered order is added. Each rank has its own: `{rank}` in the
            path stands for the rank, or else `.rank0` and so on is appended.
        replay: Such a path, whose batches are given again.
        collate: `"pad"` or a `Pad` pads the arrays whose shapes differ, which otherwise come as
            lists. A callable gets the list of samples on the training thread, and gives the batch.
        batch_ops: Ops on whole batches, such as MixUp, after those that end the dataset's steps.
        output: The library whose arrays the batches hold. None needs a copy on the CPU.
        device: Where torch or JAX batches are to be. For torch, a last `Normalize` is done there.
        device_resize: Whether a `Resize` before that is done there too, with slightly other pixels.
        valid_field: The name of an extra field that holds `batch.valid`.
        metrics_port: Serves Prometheus metrics and a health check on this port plus `LOCAL_RANK`.
            0 takes a free one.
        metrics_host: The address to serve them on. By default only this machine can ask.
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
            raise ArgumentError("sample_weights= needs samples by number, which an iterable lacks")
        if isinstance(checked_executor(executor), Workers) and isinstance(dataset, Stream):
            raise ArgumentError(
                "actors need samples by number, which an iterable lacks; pack it first"
            )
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
        self._agreement = Agreement(self._ranks, last, dataset)
        self._dataset = dataset
        self._seed = options["seed"]
        self._batch_size = batch_size if isinstance(batch_size, Buckets) else int(batch_size)
        lengths = _checks.optional(native_weights, "lengths", getattr(batch_size, "lengths", None))
        self._collate = collate if callable(collate) else None
        self._output = _output.named(output, device)
        # None until a batch has shown whether it is of packed rows.
        shifts = dataset._native.shift_labels() if output in ("numpy", "torch") else True
        self._adds_use_cache = None if shifts is None else not shifts
        self._valid_field = valid_field
        self._check_fields()
        if cache and isinstance(dataset, Stream):
            raise ArgumentError("cache= needs samples by number, which an iterable lacks")
        store = _caching.automatic(cache, dataset._native.len(), _memory(memory))
        resizes = _checks.flag("device_resize", device_resize)
        self._execution = execution = Execution(
            dataset, output, device, resizes, store, collate, batch_ops, executor
        )
        options |= execution.options(options["workers"], options["timeout"])
        if isinstance(prefetch_next_epoch, str) and prefetch_next_epoch == "auto":
            prefetch_next_epoch = not execution.may_change
        options["prefetch_next_epoch"] = _checks.flag("prefetch_next_epoch", prefetch_next_epoch)
        self._prefetches = prefetch_next_epoch
        # Whether the next pass starts from the user's objects as they then are.
        self._is_fresh = True
        self._calls_user_code_here = options["workers"] == 0 and execution.runs_user_code
        self._starts = PassStarts()
        if isinstance(execution.mover, JaxMover):
            samples = None if isinstance(dataset, Stream) else len(dataset)
            execution.mover.join_ranks(options, collate, samples)
        if execution.actors is not None:
            options["cluster"] = execution.actors.options(_world_size(options["world_size"]))
        if isinstance(batch_size, Buckets) and not isinstance(dataset, Stream):
            identify_pure(dataset)
        self._native: Engine
        if isinstance(dataset, Stream):
            on_threads = executor == "thread"
            self._native = StreamEngine(
                dataset, execution.shelf, execution.dataset, options, on_threads, world_size == 1
            )
        else:
            scans = balance is not None or (isinstance(batch_size, Buckets) and lengths is None)
            with execution.scanning() if scans else contextlib.nullcontext():
                self._native = _native.Loader(
                    execution.dataset, json.dumps(options), weights, lengths
                )
        self._monitor = Monitor(self._native.monitor())
        self._is_endless = isinstance(self._native, _native.Loader) and self._native.is_endless()
        # The fields of the next batch, if they are on their way to the device.
        self._ahead: Claim | None = None
        _lifetime.close_at_exit(self)
        if execution.actors is not None and isinstance(self._native, _native.Loader):
            try:
                execution.actors.start(self._native.dispatch())
            except BaseException:
                self.close()
                raise

    @property
    def dataset(self) -> Dataset:
        """What is loaded."""
        return self._dataset

    @property
    def batch_size(self) -> int | Buckets:
        """The samples in one rank's batch, or the buckets that decide them."""
        return self._batch_size

    @property
    def rank(self) -> int:
        """This loader's rank."""
        return self._native.rank()

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._native.world_size()

    @property
    def epoch(self) -> int:
        """The epoch of the running pass. It advances when an epoch's last batch is handed over."""
        return self._native.epoch()

    @property
    def metrics_port(self) -> int | None:
        """The port that its metrics are served on, if they are."""
        return self._monitor.native.metrics_port()

    def __len__(self) -> int:
        """The batches in a whole epoch: the same on every rank.

        For a dataset that is watched, this is as of the latest pass.
        """
        if self._is_endless:
            raise UnsizedError("a dataset that is followed has no end, so its loader has no length")
        return self._native.steps()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Starts a pass, and ends any earlier one.

        After a pass that ended early comes the next epoch, unless `set_epoch` has chosen one, or
        that pass was only a first peek at one batch.
        """
        register_pytree()
        # Lightning makes a new loader after a checkpoint or a reload, and calls no set_epoch.
        if (epoch := _lightning.starting_epoch()) is not None and epoch > self.epoch:
            self.set_epoch(epoch)
        check_lengths(self._dataset)
        self._ranks.check(self.rank, self.world_size, self.epoch)
        started = time.perf_counter()
        if self._is_fresh and isinstance(self._native, _native.Loader):
            self._execution.refresh_actors(self._native)
        self._is_fresh = not self._prefetches
        batches = _Batches(self, self._native.begin())
        self._agreement.begin(self._native, self._batch_size, self._is_endless)
        self._tell()
        self._starts.begin(started)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass `epoch`. Naming the current epoch keeps a loaded position."""
        self._native.set_epoch(_checks.whole_number("epoch", epoch))
        self._tell()

    def set_batch_size(self, batch_size: int) -> None:
        """Gives the batches from the next one on so many samples, also in the middle of a pass.

        Every rank must call it at the same step. Each sample still comes once an epoch.
        """
        batch_size = _checks.whole_number("batch_size", batch_size)
        self._native.set_batch_size(batch_size)
        self._batch_size = batch_size
        self._agreement.note_change()
        self._tell()

    def batch_at(self, step: int, epoch: int | None = None) -> Batch:
        """This rank's batch at `step` of a whole epoch, by default the current one.

        The loader's position does not change, and a running pass is not disturbed. Out of order,
        this is the batch that was planned, unless the loader replays a record.
        """
        register_pytree()
        self._ranks.check(self.rank, self.world_size, None)
        epoch = self.epoch if epoch is None else _checks.whole_number("epoch", epoch)
        step = _checks.position("step", step, self._native.steps())
        mover, tell = self._execution.mover, self._execution.processes.tell
        seeder = Seeder()
        with Seeded(seeder) if self._calls_user_code_here else contextlib.nullcontext():
            fields, *rows, position = self._native.batch_at(step, epoch, self._output, tell)
        fields = self._collated(fields, epoch, position, seeder)
        batch: Batch = self._batch(fields if mover is None else mover.start(fields)(), *rows)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far, as small JSON.

        In order it is the same on every rank. Out of order, each rank adds what was overtaken.
        """
        if isinstance(self._native, StreamEngine) and _lightning.is_saving():
            return self._native.state_before_last_batch()
        state: dict[str, Any] = json.loads(self._native.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass go on from `state`, without reading what came before.

        The batch size and the world size may differ from those that saved it.

        Args:
            state: Any rank's `state_dict()`, or a list of all ranks'. If they ran out of order,
                only the list is exact; one of several repeats `max_slip` steps, with a warning.
        """
        try:
            text = json.dumps(state, default=_as_json)
        except (TypeError, ValueError) as error:
            raise StateError(f"this is not a Feedline loader's state: {error}") from None
        self._native.load_state(text)
        self._agreement.note_change(loads=True)
        self._tell()

    def stats(self) -> dict[str, Any]:
        """Counts, waits, time per stage and memory so far, as a JSON-able dict."""
        return self._monitor.stats() | {"epoch": self.epoch}

    def explain(self) -> str:
        """What runs natively, what was fused, where the time goes and what limits the loop."""
        mover = self._execution.mover
        lines = [self._native.explain()]
        lines += [f"{'Device':8}{mover.describe()}"] if mover else []
        if self._execution.obstacle is not None:
            lines.append(f"{'Python':8}on the training thread, since {self._execution.obstacle}")
        if not self._prefetches and not isinstance(self._native, StreamEngine):
            lines += [f"{'Epochs':8}{advice}" for advice in self._starts.advice()]
        return "\n".join(lines)

    def report(self, path: _checks.PathLike) -> Path | None:
        """Writes one HTML page with the verdict and charts, or JSON if `path` ends in `.json`.

        A path that cannot be written is logged as a warning, and gives None.
        """
        return self._monitor.write(path)

    def trace(self, path: _checks.PathLike) -> Path | None:
        """Writes what each thread has done of late, for Perfetto. It fails as `report` does."""
        return self._monitor.write(path, trace=True)

    def close(self) -> None:
        """Stops the workers and frees the buffers. Batches that were handed over stay valid."""
        self._ahead = None
        self._monitor.close()
        self._native.close()
        self._execution.close()
        self._is_closed = True

    def __del__(self) -> None:
        # At exit it was closed already, and the modules that closing needs may be gone.
        if hasattr(self, "_monitor") and not self._is_closed:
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
            if dtype == "bfloat16":  # Fails now, if the output cannot hold that type.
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
        batch.indices, batch.valid = indices, valid
        if self._adds_use_cache is None:
            self._adds_use_cache = are_unshifted(batch)
        if self._adds_use_cache:
            add_use_cache(batch, self._output)
        if self._valid_field is not None:
            if self._valid_field in batch:
                raise _name_taken(self._valid_field)
            mover = self._execution.mover
            batch[self._valid_field] = valid if mover is None else mover.move(valid)
        return batch

    def _tell(self) -> None:
        for message, about_data in self._native.take_notices():
            if about_data:
                log.warning("%s", message)
            else:
                warnings.warn(message, stacklevel=3)
        self._execution.processes.fill(self._native.short_fleet())

    def _on_device(self, fields: Any) -> Any:
        """`fields` on the device. The engine leaves out those that were taken ahead."""
        if (mover := self._execution.mover) is None:
            return fields
        if self._collate is not None:  # An error of user code belongs to its own step.
            return mover.start(fields)()
        started = time.perf_counter()
        claim = self._ahead if self._ahead and not fields else mover.start(fields)
        following = self._native.take_ahead(self._output)
        self._ahead = None if following is None else mover.start(following)
        moved = claim()
        self._monitor.native.add_transfer(time.perf_counter() - started)
        return moved


class _Batches(Iterator[Batch]):
    """One pass over an epoch. After an error, `next` tries the same step again."""

    def __init__(self, loader: Loader, native: Any) -> None:
        self._loader = loader
        self._pass = native
        self._left, self._batch_size = self.__length_hint__(), loader.batch_size
        self._epoch, self._received, self._seeder = loader.epoch, 0, Seeder()

    def __next__(self) -> Batch:
        loader = self._loader
        try:
            batch = self._next()
        except BaseException as error:
            # After an interrupt, or an exception in `collate`, the batch has not reached the loop.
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
        loader._agreement.step()
        if loader._batch_size != self._batch_size:
            self._left, self._batch_size = self.__length_hint__(), loader.batch_size
        asked = 0.0 if self._received else time.perf_counter()
        if loader._calls_user_code_here:
            with Seeded(self._seeder):
                parts = loader._native.next(self._pass, loader._output, loader._tell)
        else:
            parts = loader._native.next(self._pass, loader._output, loader._tell)
        if parts is None:
            if (left := self._left) > 0 and not loader._is_endless:
                self._left = 0
                message = "a later iter(), set_epoch() or load_state_dict() on its loader"
                warnings.warn(f"this loop ends {left} batches early, after {message}", stacklevel=3)
            raise StopIteration
        if asked:
            loader._starts.add_wait(asked)
        loader._tell()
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
    """The engine refuses one that makes no sense."""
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
    """Checkpoint libraries may give back other mappings, and numbers as arrays."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
