"""One pass of the user's sampler, advanced as torch advances it, and given again after a resume.

A sampler cannot seek. So a resume puts back what it drew from, and skips the indices that were
handed over, which reads no sample.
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

from feedline import _generators, _native
from feedline._errors import StateError
from feedline.torch import _seeds
from feedline.torch._position import Position
from feedline.torch._setup import Setup

# Their order is fixed at their first step, so looking further ahead changes nothing.
_FORESEEABLE = (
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
    # The place in the stream of its first sample.
    position: int
    # A key for each sample, or one for the whole batch.
    keys: list[Any]


class Order:
    def __init__(
        self,
        setup: Setup,
        position: Position,
        steps: Callable[[], Iterator[Any]],
        keys_of: Callable[[Any], list[Any]],
        on_opening: Callable[[], None] = lambda: None,
    ) -> None:
        """`position` has the base seed if none is to be drawn, and a past if this is a resume."""
        self.position = position
        # Whether the sampler has ended, and whether the user has been told so.
        self.exhausted = self.has_told_end = False
        self._setup, self._samplers = setup, setup.samplers()
        self._steps, self._keys_of, self._on_opening = steps, keys_of, on_opening
        self._resumes, self._started = not position.finished, False
        self._number = self._rows = 0
        self._last: tuple[int, int | None] | None = None
        self._recent: dict[int, list[Any]] = {}
        self._open()
        is_stock = all(type(each) in _FORESEEABLE for each in self._samplers)
        self._ends_with_a_draw = is_stock and not self.is_foreseeable

    def seeds(self, step: Step) -> list[int]:
        """One for each of the step's keys."""
        return _seeds.of_rows(self.position, self._setup.rank, step.position, step.keys)

    @property
    def may_be_redirected(self) -> bool:
        """Lightning calls `set_epoch` between `iter` and the first `next`."""
        return not self._started and any(hasattr(each, "set_epoch") for each in self._samplers)

    @property
    def is_foreseeable(self) -> bool:
        return all(
            type(each) in _FORESEEABLE and getattr(each, "generator", None) is None
            for each in self._samplers
        )

    def pull(self) -> Step | None:
        """The next step that has not been handed over."""
        if self._started:
            return self._advance()
        if sampler_epoch(self._samplers) != self._epoch_after_opening:
            self._open()
        self._started = True
        with self._drawing(self.position.starting):
            return self._advance()

    def hand_over(self, number: int, worker: int | None) -> None:
        settled = self.position.settled
        self.position.hand_over(number, worker)
        self._last = number, worker
        # torch's samplers draw once more as they end. A state saved now must come after that.
        if (
            self._ends_with_a_draw
            and self.position.handed == self._number == self._shape["batches"]
        ):
            self._advance()
        for old in range(max(settled - 1, 1), self.position.settled - 1):
            self._recent.pop(old, None)

    def snapshot(self, unused: bool, length: int | None) -> Position:
        """The position to save. The arguments are those of `History.position`."""
        position, shape = self.position, self._shape
        is_last = self.exhausted or (self._started and position.handed == shape["batches"])
        has_ended = is_last and position.handed >= self._number
        if unused and self._last is not None and not self.has_told_end:
            earlier = position.before(*self._last)
            checks = position.checks if position.taken else []
            return dataclasses.replace(earlier, shape=shape, checks=checks)
        if has_ended or (length is not None and position.handed >= length):
            own = {
                name: _generators.save(each) for name, each in own_generators(self._setup).items()
            }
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
        position, epoch = self.position, sampler_epoch(self._samplers)
        if self._resumes and epoch != position.sampler_epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which goes on in epoch "
                f"{position.sampler_epoch}; to resume exactly, start the loop at that epoch",
                stacklevel=2,
            )
            position = self.position = Position(position.epoch + 1, base_seed=position.base_seed)
            self._resumes = False
        if self._resumes:
            self._check_shape()
        else:
            position.finished, position.sampler_epoch = False, epoch
            position.sampler_states = self._sampler_states()
            _seeds.begin(position)
        position.overtaking = self._setup.overtaking
        with self._drawing(position.opening):
            # These are torch's calls in torch's order, so that one seed gives the same indices.
            self._iterator = self._steps()
            if position.base_seed is None or (self._resumes and not position.reuse):
                drawn = torch.empty((), dtype=torch.int64).random_(generator=self._setup.generator)
                position.base_seed = (
                    int(drawn) if position.base_seed is None else position.base_seed
                )
                if self._setup.workers:
                    self._iterator = self._steps()
            self._on_opening()
        self._epoch_after_opening = sampler_epoch(self._samplers)

    @contextlib.contextmanager
    def _drawing(self, states: dict[str, Any]) -> Iterator[None]:
        """Notes in `states` the generators that are drawn from within. A resume uses them."""
        generators = _generators.global_generators() | own_generators(self._setup)
        if self._resumes and "noted" in states:
            with _generators.Borrowed():
                restore(generators, states)
                yield
            return
        before = {name: _generators.save(each) for name, each in generators.items()}
        yield
        for name, state in before.items():
            if _generators.save(generators[name]) != state:
                states.setdefault(name, state)
        states["noted"] = True

    def _advance(self) -> Step | None:
        position = self.position
        while not self.exhausted:
            try:
                keys = self._keys_of(next(self._iterator))
            except StopIteration:
                self.exhausted = True
                break
            step = Step(self._number, self._rows, keys)
            self._number, self._rows = step.number + 1, step.position + len(keys)
            if not self._setup.is_iterable and (
                step.number >= position.settled - 1 or not step.number
            ):
                self._recent[step.number] = keys
            if self._number == position.settled and position.checks not in ([], self._checks()):
                warnings.warn(
                    "the sampler does not give the order that it gave when the state was saved, so "
                    "the rest of this epoch may repeat or miss samples. Have it draw its order "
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
        setup = self._setup
        with _generators.Borrowed():  # Some samplers count their batches by drawing them.
            shape = {"samples": _length(setup.dataset), "batches": _length(setup.sampler)}
        shape |= {"batch_size": setup.batch_size, "world_size": setup.world_size}
        return shape | ({"num_workers": setup.workers} if setup.is_iterable else {})

    def _check_shape(self) -> None:
        for name, now in self._shape.items():
            if (then := self.position.shape.get(name, now)) != now:
                raise StateError(
                    f"the state was saved in the middle of an epoch with {name}={then}, but this "
                    f"loader has {name}={now}. Only a state from an epoch's end survives that"
                )

    def _sampler_states(self) -> list[Any]:
        return [each.state_dict() for each in stateful(self._samplers)]


def own_generators(setup: Setup) -> dict[str, Any]:
    found = {"loader": setup.generator}
    for number, sampler in enumerate(setup.samplers()):
        attributes = getattr(sampler, "__dict__", {}).items()
        found |= {f"sampler{number}.{name}": value for name, value in attributes}
    unique = {
        id(each): (name, each) for name, each in found.items() if _generators.is_generator(each)
    }
    return dict(unique.values())


def restore(generators: dict[str, Any], states: dict[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        _generators.restore(generators[name], states[name])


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
    """Of integer indices, or of one list of them. Other keys have no hash that lasts."""
    try:
        flat = [key if isinstance(key, list) else [key] for key in keys]
        return _native.mix_seeds(
            [operator.index(each) % (1 << 64) for part in flat for each in part]
        )
    except TypeError:
        return None
