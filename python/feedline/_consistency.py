"""Checks that all ranks plan the same epoch, through torch.distributed's key-value store.

No rank waits for another. The first rank to begin a pass stores its plan, and each later rank
compares its own with that. A rank that finds a difference stores it for the others to find.

Ranks need not create the same loaders. A loader is therefore identified by the call stack that
created it, and by the number of loaders that the same stack created before.
"""

import collections
import hashlib
import json
import os
import sys
import traceback
from typing import Any

import numpy as np

from feedline._dataset import Dataset
from feedline._errors import ArgumentError
from feedline._execution import Engine
from feedline._first_items import FirstItems
from feedline._ranks import Ranks, torch_distributed
from feedline._stream_engine import StreamEngine
from feedline._user_code import callbacks_in

# A rank that takes fewer batches may only be inspecting them before it loads its state too.
_MIN_TRAINING_STEPS = 16
# Descriptions of a mismatch, for the parts of a plan that are hashes.
_DIFFERENCES = {
    "keys": "the samples' keys differ (files or rows were renamed, added or removed)",
    "sizes": "the samples' keys are the same, but their sizes or contents differ",
    "selection": "the selections differ (another select, split or mix of the same data)",
    "subsets": "the indices of a torch Subset differ (another random_split, or a shard)",
    "weights": "sample_weights differ",
    "balance": "the labels of balance=, or per_class, differ",
    "buckets": "the Buckets or the samples' lengths differ",
    "blocks": "the block shuffles differ (another window, lanes or memory)",
}

_loaders_created: collections.Counter[str] = collections.Counter()
# A default process group whose store is gone, or whose connection belongs to a parent process.
_unreachable: Any = None


def _record_fork() -> None:
    global _unreachable
    dist = torch_distributed()
    _unreachable = dist and dist.group.WORLD


os.register_at_fork(after_in_child=_record_fork)


class ConsistencyCheck:
    """Raises an ArgumentError when one loader's plan differs from that of another rank."""

    def __init__(self, ranks: Ranks, last: str, dataset: Dataset) -> None:
        self._ranks = ranks
        self._last = last
        self._dataset = dataset
        self._name = None if ranks.is_given and ranks.world_size == 1 else _name(ranks.group)
        self._is_shared = False
        self._has_loaded = False
        self._has_begun = False
        # The number of deliberate changes to the plan, which every rank makes alike.
        self._changes = 0
        self._compared: str | None = None
        # For an iterable: its first items and their epoch, until they have been compared.
        self._first_items: tuple[FirstItems, int] | None = None
        self._steps = 0
        self._next_poll = 0
        self._pass_start = 0
        # The epoch of the pass and the number of collectives before it, until compared.
        self._epoch: tuple[int, int] | None = None

    def record_change(self, *, loads: bool = False) -> None:
        self._changes += 1
        self._has_loaded |= loads

    def begin(self, engine: Engine, batch_size: object, is_endless: bool) -> None:
        """Compares the plan of a pass that has just begun."""
        self._is_shared = self._has_others(engine)
        if not self._is_shared:
            return
        state = json.loads(engine.state())
        # Each rank sees a followed dataset grow at a different time.
        data = {} if is_endless else state.get("fingerprint", {})
        plan = {
            **data,
            **state.get("plan", {"seed": state.get("seed")}),
            "world_size": engine.world_size(),
            "batch_size": batch_size if isinstance(batch_size, int) else "Buckets",
            "last": self._last,
            "subsets": _subsets(self._dataset),
        }
        topic = f"plan{self._changes}/{state['epoch'] if state.get('listing') else ''}"
        if topic != self._compared:
            self._compare(topic, plan)
            self._compared = topic
        resumed = {"resumed epoch": state["epoch"], "resumed position": state["position"]}
        if self._has_loaded and not self._has_begun and any(resumed.values()):
            self._compare("resumed", resumed)
        if isinstance(engine, StreamEngine) and not self._has_begun:
            self._first_items = (engine.first_items, state["epoch"])
        # Unshuffled epochs differ only in augmentation, which only model-parallel peers must share.
        matters = plan.get("shuffle") != "none" or self._ranks.has_peers
        self._epoch = (state["epoch"], self._collectives()) if matters else None
        self._has_begun = True
        self._pass_start = self._steps
        self._next_poll = self._steps
        self._poll()

    def step(self) -> None:
        """Polls for mismatches that other ranks found, at exponentially growing intervals."""
        if self._is_shared and self._steps >= self._next_poll:
            self._poll()
            self._next_poll = 2 * self._steps - self._pass_start + 1
        self._steps += 1

    def _has_others(self, engine: Engine) -> bool:
        dist = torch_distributed()
        if self._name is None or dist is None or dist.get_world_size(self._ranks.group) == 1:
            return False
        # Explicit ranks may be local to one machine, which has its own data.
        job = (dist.get_rank(), dist.get_world_size())
        return not self._ranks.is_given or (engine.rank(), engine.world_size()) == job

    def _compare(self, topic: str, plan: dict[str, Any]) -> None:
        own = {"rank": torch_distributed().get_rank(), "plan": plan}
        if (first := self._exchange(topic, own)) is not None and first["plan"] != plan:
            self._fail(_difference(first, own))

    def _compare_items(self, items: FirstItems, epoch: int) -> None:
        """One matching field is enough, since the others may be random."""
        if items.hashes is None:
            return
        self._first_items = None
        own = {"rank": torch_distributed().get_rank(), "hashes": items.hashes}
        first = self._exchange(f"items/{epoch}", own) or own
        names = items.hashes.keys() & first["hashes"].keys()
        if names and all(items.hashes[name] != first["hashes"][name] for name in names):
            self._fail(
                f"the iterable gives ranks {first['rank']} and {own['rank']} different items, as "
                "it does if it shards itself or shuffles without a common seed"
            )

    def _collectives(self) -> int:
        """The number of collectives so far, which serves as a clock that all ranks share."""
        group = self._ranks.group or torch_distributed().group.WORLD
        try:
            return int(group._get_sequence_number_for_group())
        except RuntimeError:  # Some backends do not count them.
            return 0

    def _compare_epoch(self, epoch: int, collectives: int) -> None:
        """If collectives run during a pass, then all ranks take part in that pass."""
        if self._collectives() == collectives:
            return
        self._epoch = None
        own = {"rank": torch_distributed().get_rank(), "plan": {"epoch": epoch}}
        first = self._exchange(f"epoch/{collectives}", own) or own
        if first["plan"] != own["plan"]:
            self._fail(
                f"{_difference(first, own)}, as after a pass that only some ranks made; "
                "call set_epoch before each pass"
            )

    def _poll(self) -> None:
        if torch_distributed() is None:
            return
        if (found := self._exchange("difference")) is not None:
            self._fail(found)
        if self._first_items is not None:
            self._compare_items(*self._first_items)
        if self._epoch is not None:
            self._compare_epoch(*self._epoch)
        is_fresh = not self._has_loaded and self._steps >= _MIN_TRAINING_STEPS
        if is_fresh and (other := self._exchange("resumed")) is not None:
            rank = torch_distributed().get_rank()
            self._fail(f"rank {other['rank']} has loaded a state, but rank {rank} has not")

    def _fail(self, difference: str) -> None:
        self._exchange("difference", difference)
        raise ArgumentError(
            f"the ranks' loaders disagree, so the epoch would repeat some samples and miss others: "
            f"{difference}. Give every rank the same data, options and state; the loader shards "
            "the data itself. For a rank that has data of its own, pass world_size=1"
        )

    def _exchange(self, topic: str, offer: Any = None) -> Any:
        """Returns the value under `topic`. If there is none yet, `offer` is stored first."""
        global _unreachable
        dist = torch_distributed()
        if dist is None or dist.group.WORLD is _unreachable:
            return None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = f"feedline/{attempt}/{dist.get_world_size()}/{self._name}/{topic}"
        try:
            store = dist.distributed_c10d._get_default_store()
            if offer is not None:
                found = store.compare_set(key, "", json.dumps(offer))
            else:
                found = store.get(key) if store.check([key]) else None
        except RuntimeError:
            # The store ends with the process that serves it, which may have finished its work.
            _unreachable = dist.group.WORLD
            return None
        return json.loads(found) if found else None


def _name(group: Any) -> str:
    """An id that is equal on every rank that creates this loader, whatever the script's path."""
    stack = [(frame.f_code.co_qualname, line) for frame, line in traceback.walk_stack(None)]
    members = None if group is None else torch_distributed().get_process_group_ranks(group)
    call_site = hashlib.sha256(repr((stack, members)).encode()).hexdigest()[:16]
    _loaders_created[call_site] += 1
    return f"{call_site}-{_loaders_created[call_site]}"


def _subsets(dataset: Dataset) -> str:
    """A hash of the indices of the torch Subsets in `dataset`, whose lengths may well be equal."""
    data = sys.modules["torch.utils.data"]
    digest = hashlib.sha256()
    parts = [callback.user_object for callback in callbacks_in(dataset) if callback.is_source]
    for part in parts:
        if isinstance(part, data.Subset):
            digest.update(np.asarray(part.indices, np.int64).tobytes())
            parts.append(part.dataset)
        elif isinstance(part, data.ConcatDataset):
            parts += part.datasets
    return digest.hexdigest()[:16]


def _difference(first: dict[str, Any], second: dict[str, Any]) -> str:
    names = first["plan"] | second["plan"]
    name = next(name for name in names if first["plan"].get(name) != second["plan"].get(name))
    if name in _DIFFERENCES:
        return f"between ranks {first['rank']} and {second['rank']}, {_DIFFERENCES[name]}"
    sides = (
        f"rank {each['rank']} has {name}={each['plan'].get(name)!r}" for each in (first, second)
    )
    return ", but ".join(sides)
