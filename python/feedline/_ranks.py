"""Determines a loader's data-parallel rank and world size."""

import sys
from typing import Any

from feedline import _checks, _jax, _lightning, _native
from feedline._errors import ArgumentError

_GROUP_ADVICE = (
    "Pass the data-parallel ranks as group=, a process group or a one-dimensional DeviceMesh; if "
    "every rank trains on other data, that is group=torch.distributed.group.WORLD"
)


def torch_distributed() -> Any:
    """`torch.distributed`, if it is imported and initialized. This never imports it."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def report_local_ranks() -> None:
    """Tells the engine how many ranks share this machine, as far as frameworks know that."""
    dist = torch_distributed()
    ranks = dist.get_world_size() if dist else _jax.process(starts=False)[1]
    _native.Loader.set_job(ranks, _lightning.local_ranks() if dist and ranks > 1 else None)


class Ranks:
    """A `rank` or `world_size` of None is left to the engine, which reads the environment."""

    def __init__(self, rank: Any, world_size: Any, group: Any, output: str, device: Any) -> None:
        expected = "None or a whole number"
        self._given = [
            None if value is None else _checks.whole_number(name, value, expected)
            for name, value in (("rank", rank), ("world_size", world_size))
        ]
        if group is not None and self._given != [None, None]:
            raise ArgumentError("pass group=, or rank= and world_size=, but not both")
        self.group = None if group is None else _process_group(group)
        self._is_jax = output == "jax"
        self._sharding = _jax.multi_host(device) if self._is_jax else None
        # Whether model-parallel peers must get the same batches, and whether this is the first.
        self.has_peers = False
        self._is_first_peer = True
        # Evidence that there are such peers, when it does not identify them.
        self._peer_evidence: str | None = None
        self._first_epoch: int | None = None
        self._was_checked = False
        self.rank, self.world_size = self._find()
        report_local_ranks()

    @property
    def is_given(self) -> bool:
        return None not in self._given or self._given[1] == 1

    def fit(self, options: dict[str, Any]) -> None:
        """Adjusts the engine's `options` so that peers get the same batches, or raises."""
        is_timed = options["timeout"] is not None and options["on_error"] == "replace"
        if self.has_peers and (is_timed or not options["in_order"]):
            cause = "timeout= with on_error='replace'" if is_timed else "in_order=False"
            raise ArgumentError(
                f"{cause} makes batches depend on timing, but this rank's model-parallel peers "
                "must get the same batches; remove that option"
            )
        if not self._is_first_peer:
            options["record"] = None  # Otherwise all peers would write to one file.

    def check(self, rank: int, world_size: int, epoch: int | None) -> None:
        """Raises if this `rank` is wrong, now that the model has been set up.

        It checks every pass over the first epoch, since a peek may come before the model's set-up.
        It also checks the first request for a batch outside any pass, where `epoch` is None.
        """
        is_due = self._first_epoch in (None, epoch) if epoch is not None else not self._was_checked
        if not is_due:
            return
        now = self._find()
        if self._peer_evidence is not None:
            raise ArgumentError(
                f"this job may be model-parallel, since {self._peer_evidence}, and the loader "
                f"cannot tell which ranks must get the same batches. {_GROUP_ADVICE}"
            )
        if None not in now and now != (rank, world_size):
            raise ArgumentError(
                f"this loader was created as rank {rank} of {world_size}, but the process is now "
                f"data-parallel rank {now[0]} of {now[1]}; create it after init_process_group and "
                "any device mesh (under Lightning, in train_dataloader), or after "
                "jax.distributed.initialize, or pass rank= and world_size="
            )
        self._first_epoch = epoch
        self._was_checked = True

    def _find(self) -> tuple[int | None, int | None]:
        rank, world_size = self._given
        if world_size == 1 or (self.is_given and self._sharding is None):
            return rank, world_size
        if (found := self._of_frameworks()) is None:
            return rank, world_size
        if world_size not in (None, found[1]):
            fix = "leave it out" if self._sharding else "leave it out, or pass rank= too"
            raise ArgumentError(
                f"world_size={world_size}, but the job has {found[1]} data-parallel ranks; {fix}"
            )
        return found[0] if rank is None else rank, found[1]

    def _of_frameworks(self) -> tuple[int, int] | None:
        if self._sharding is not None:
            rank, size, peers = _jax.rank_in(self._sharding)
            self.has_peers = len(peers) > 1
            self._is_first_peer = _jax.process(starts=True)[0] == min(peers)
            return rank, size
        if (dist := torch_distributed()) is None:
            rank, size = _jax.process(starts=self._is_jax)
            return (rank, size) if size > 1 else None
        from feedline._model_parallel import DataParallel, data_parallel

        if self.group is None:
            data_parallel_rank, self._peer_evidence = data_parallel()
        else:
            data_parallel_rank = DataParallel.of_group(self.group)
        self.has_peers = data_parallel_rank.size < dist.get_world_size()
        self._is_first_peer = data_parallel_rank.is_first_group
        return data_parallel_rank.rank, data_parallel_rank.size


def _process_group(group: Any) -> Any:
    if (dist := torch_distributed()) is None:
        raise ArgumentError("group= requires torch.distributed; call init_process_group first")
    if isinstance(group, dist.DeviceMesh):
        if group.ndim != 1:
            raise ArgumentError(
                f"group= requires a one-dimensional DeviceMesh, but this one has {group.ndim} "
                "dimensions; pass its data-parallel one, as in mesh['dp']"
            )
        from feedline._model_parallel import is_model_dimension

        if is_model_dimension(name := (group.mesh_dim_names or [""])[0]):
            raise ArgumentError(
                f"group= requires the data-parallel dimension, but {name!r} is a model-parallel one"
            )
        is_member = group.get_coordinate() is not None
        group = group.get_group() if is_member else dist.GroupMember.NON_GROUP_MEMBER
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError(f"rank {dist.get_rank()} is not in the group that it passed as group=")
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(
            f"group must be a process group or a DeviceMesh, not {type(group).__name__}"
        )
    return group
