"""The position within a pass, and its saved form. The field names are a stored format."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from feedline._errors import StateError

_VERSION = 1


@dataclasses.dataclass
class Position:
    # The number of earlier passes.
    epoch: int = 0
    finished: bool = True
    # torch's base seed, and the number of earlier passes in which persistent workers had it too.
    base_seed: int | None = None
    reuse: int = 0
    # Every step before `settled` was yielded, and so were the `early` steps after it.
    settled: int = 0
    early: list[int] = dataclasses.field(default_factory=list)
    overtaking: int = 0
    # For an iterable on workers: the batches taken from each worker, and which worker is next.
    taken: list[int] = dataclasses.field(default_factory=list)
    turn: int = 0

    # What reproduces the sampler's order: its epoch, and the states of the generators that it used,
    # from when it was opened and from when it was first advanced.
    sampler_epoch: int | None = None
    opening: dict[str, Any] = dataclasses.field(default_factory=dict)
    starting: dict[str, Any] = dataclasses.field(default_factory=dict)
    sampler_states: Sequence[Any] = ()
    # What verifies that order: the loader's sizes, and hashes of two steps' indices or of each
    # worker's first batch.
    shape: dict[str, int | None] = dataclasses.field(default_factory=dict)
    checks: list[int | None] = dataclasses.field(default_factory=list)

    @property
    def yielded(self) -> int:
        return self.settled + len(self.early)

    def before(self, step: int, worker: int | None) -> "Position":
        """The position without the last `advance`."""
        settled = min(self.settled, step)
        early = [each for each in (*range(settled, self.settled), *self.early) if each != step]
        taken = [count - (number == worker) for number, count in enumerate(self.taken)]
        return dataclasses.replace(
            self, settled=settled, early=early, taken=taken, turn=worker or 0
        )

    def advance(self, step: int, worker: int | None) -> None:
        if worker is not None:
            self.taken[worker] += 1
            self.turn = worker + 1
        self.early.append(step)
        while self.settled in self.early:
            self.early.remove(self.settled)
            self.settled += 1


def dump(position: Position, rank: int) -> dict[str, Any]:
    """Each rank has one value, since checkpoint libraries merge and flatten the ranks' dicts."""
    fields = dict(vars(position))
    own = fields.pop("sampler_states")
    return {"version": _VERSION, "epoch": position.epoch, f"rank{rank}": (json.dumps(fields), *own)}


def load(state: Any, rank: int) -> tuple[Position, bool]:
    """The position in a state or a list of states, and whether it is this rank's own."""
    try:
        parts = [state] if isinstance(state, Mapping) else list(state)
        merged = {name: value for part in parts for name, value in part.items()}
        if merged["version"] > _VERSION:
            raise StateError("this state is from a newer Feedline; upgrade to read it")
        ranks = [name for name in merged if name.startswith("rank")]
        is_own = f"rank{rank}" in ranks
        text, *own = merged[f"rank{rank}" if is_own else ranks[0]]
        position = Position(**json.loads(text), sampler_states=own)
        counts = [position.epoch, position.reuse, position.settled, position.overtaking]
        counts += [position.turn, position.base_seed or 0, *position.early, *position.taken]
        if not all(type(count) is int and 0 <= count < 1 << 64 for count in counts):
            raise ValueError("a count is not a whole number")
    except StateError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise StateError(f"this is not a Feedline DataLoader's state ({error!r})") from None
    return position, is_own
