"""Advances the user's sampler for one pass as torch would, and replays it after a resume.

A sampler cannot seek. A resume therefore restores the random generators that the sampler used,
and skips the indices that were already yielded. It loads none of those samples.
"""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data

from feedline import _native, _rng
from feedline._errors import StateError
from feedline.torch import _seeds
from feedline.torch._config import Config
from feedline.torch._position import Position

# These fix their order at their first step, so reading further ahead changes nothing.
_FIXED_ORDER = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    range,
)


class Step(NamedTuple):
    number: int
    # The position of its first sample within the pass.
    position: int
    # A key for each sample, or one for the whole batch.
    keys: list[Any]


class SamplerPass:
    """One pass of a sampler, and the position within it."""

    def __init__(
        self,
        config: Config,
        position: Position,
        steps: Callable[[], Iterator[Any]],
        keys_of: Callable[[Any], list[Any]],
        on_opening: Callable[[], None] = lambda: None,
    ) -> None:
        """A base seed is generated if `position` has none. An unfinished `position` is resumed."""
        self.position = position
        # Whether the sampler is exhausted, and whether the user has received StopIteration.
        self.exhausted = self.has_stopped = False
        self._config = config
        self._samplers = config.samplers()
        self._steps = steps
        self._keys_of = keys_of
        self._on_opening = on_opening
        self._resumes = not position.finished
        self._started = False
        self._number = self._rows = 0
        self._last: tuple[int, int | None] | None = None
        self._recent: dict[int, list[Any]] = {}
        self._open()
        is_standard = all(type(each) in _FIXED_ORDER for each in self._samplers)
        self._uses_rng_at_end = is_standard and not self.has_fixed_order

    def seeds(self, step: Step) -> list[int]:
        """One seed for each of the step's keys."""
        return _seeds.of_rows(self.position, self._config.rank, step.position, step.keys)

    @property
    def awaits_set_epoch(self) -> bool:
        """Lightning calls `set_epoch` between `iter` and the first `next`."""
        return not self._started and any(hasattr(each, "set_epoch") for each in self._samplers)

    @property
    def has_fixed_order(self) -> bool:
        return all(
            type(each) in _FIXED_ORDER and getattr(each, "generator", None) is None
            for each in self._samplers
        )

    def pull(self) -> Step | None:
        """The next step that has not been yielded."""
        if self._started:
            return self._next_step()
        if sampler_epoch(self._samplers) != self._epoch_after_opening:
            self._open()
        self._started = True
        with self._recording_rng(self.position.starting):
            return self._next_step()

    def advance(self, number: int, worker: int | None) -> None:
        settled = self.position.settled
        self.position.advance(number, worker)
        self._last = number, worker
        # torch's samplers use their generator once more as they end, and a state must include that.
        is_last = self._uses_rng_at_end and self.position.yielded == self._number
        if is_last and self._number == self._shape["batches"]:
            self._next_step()
        for old in range(max(settled - 1, 1), self.position.settled - 1):
            self._recent.pop(old, None)

    def snapshot(self, unused: bool, length: int | None) -> Position:
        """The position to save. The arguments are those of `PassHistory.position`."""
        position = self.position
        shape = self._shape
        is_last = self.exhausted or (self._started and position.yielded == shape["batches"])
        has_ended = is_last and position.yielded >= self._number
        if unused and self._last is not None and not self.has_stopped:
            earlier = position.before(*self._last)
            checks = position.checks if position.taken else []
            return dataclasses.replace(earlier, shape=shape, checks=checks)
        if has_ended or (length is not None and position.yielded >= length):
            own = {name: _rng.save(each) for name, each in own_generators(self._config).items()}
            return Position(
                position.epoch + 1,
                base_seed=position.base_seed,
                reuse=position.reuse + 1,
                sampler_epoch=position.sampler_epoch,
                opening=own,
                sampler_states=self._sampler_states(),
            )
        checks = self._checks() if self._started and self._recent else position.checks
        return dataclasses.replace(position, shape=shape, checks=checks)

    def _open(self) -> None:
        position = self.position
        epoch = sampler_epoch(self._samplers)
        if self._resumes and epoch != position.sampler_epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which resumes in epoch "
                f"{position.sampler_epoch}; to resume exactly, start the loop at that epoch",
                stacklevel=2,
            )
            position = self.position = Position(position.epoch + 1, base_seed=position.base_seed)
            self._resumes = False
        if self._resumes:
            self._check_shape()
        else:
            position.finished = False
            position.sampler_epoch = epoch
            position.sampler_states = self._sampler_states()
            _seeds.begin(position)
        position.overtaking = self._config.overtaking
        with self._recording_rng(position.opening):
            # These are torch's calls in torch's order, so that one seed gives the same indices.
            self._iterator = self._steps()
            if position.base_seed is None or (self._resumes and not position.reuse):
                seed = torch.empty((), dtype=torch.int64).random_(generator=self._config.generator)
                if position.base_seed is None:
                    position.base_seed = int(seed)
                if self._config.workers:
                    self._iterator = self._steps()
            self._on_opening()
        self._epoch_after_opening = sampler_epoch(self._samplers)

    @contextlib.contextmanager
    def _recording_rng(self, states: dict[str, Any]) -> Iterator[None]:
        """Records in `states` the generators that are used in this context, or replays them."""
        generators = _rng.global_generators() | own_generators(self._config)
        if self._resumes and "noted" in states:
            with _rng.PreservedRng():
                restore(generators, states)
                yield
            return
        before = {name: _rng.save(each) for name, each in generators.items()}
        yield
        for name, state in before.items():
            if _rng.save(generators[name]) != state:
                states.setdefault(name, state)
        states["noted"] = True

    def _next_step(self) -> Step | None:
        position = self.position
        while not self.exhausted:
            try:
                keys = self._keys_of(next(self._iterator))
            except StopIteration:
                self.exhausted = True
                break
            step = Step(self._number, self._rows, keys)
            self._number = step.number + 1
            self._rows = step.position + len(keys)
            if not self._config.is_iterable and (
                step.number >= position.settled - 1 or not step.number
            ):
                self._recent[step.number] = keys
            if self._number == position.settled and position.checks not in ([], self._checks()):
                warnings.warn(
                    "the sampler does not give the order that it gave when the state was saved, so "
                    "the rest of this epoch may repeat or miss samples. Have it choose its order "
                    "when it starts, from a seed or a generator",
                    stacklevel=2,
                )
            if step.number >= position.settled and step.number not in position.early:
                return step
        return None

    def _checks(self) -> list[int | None]:
        return [_digest(self._recent.get(step)) for step in (0, self.position.settled - 1)]

    @functools.cached_property
    def _shape(self) -> dict[str, int | None]:
        config = self._config
        with _rng.PreservedRng():  # Some samplers count their batches by sampling them.
            shape = {"samples": _length(config.dataset), "batches": _length(config.sampler)}
        shape |= {"batch_size": config.batch_size, "world_size": config.world_size}
        return shape | ({"num_workers": config.workers} if config.is_iterable else {})

    def _check_shape(self) -> None:
        for name, now in self._shape.items():
            if (then := self.position.shape.get(name, now)) != now:
                raise StateError(
                    f"the state was saved in the middle of an epoch with {name}={then}, but this "
                    f"loader has {name}={now}. Only a state from an epoch's end survives that"
                )

    def _sampler_states(self) -> list[Any]:
        return [each.state_dict() for each in stateful(self._samplers)]


def own_generators(config: Config) -> dict[str, Any]:
    found = {"loader": config.generator}
    for number, sampler in enumerate(config.samplers()):
        attributes = getattr(sampler, "__dict__", {}).items()
        found |= {f"sampler{number}.{name}": value for name, value in attributes}
    unique = {id(each): (name, each) for name, each in found.items() if _rng.is_generator(each)}
    return dict(unique.values())


def restore(generators: dict[str, Any], states: dict[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        _rng.restore(generators[name], states[name])


def stateful(samplers: list[Any]) -> list[Any]:
    methods = ("state_dict", "load_state_dict")
    return [each for each in samplers if all(hasattr(each, method) for method in methods)]


def sampler_epoch(samplers: list[Any]) -> int | None:
    epochs: Any = (getattr(each, "epoch", None) for each in samplers if hasattr(each, "set_epoch"))
    return next((operator.index(each) for each in epochs if hasattr(each, "__index__")), None)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _digest(keys: Any) -> int | None:
    """Hashes integer indices, or one list of them. Other keys have no stable hash."""
    try:
        flat = [key if isinstance(key, list) else [key] for key in keys]
        return _native.mix_seeds(
            [operator.index(each) % (1 << 64) for part in flat for each in part]
        )
    except TypeError:
        return None
