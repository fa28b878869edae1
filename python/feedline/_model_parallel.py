"""Finds the data-parallel rank in a torch.distributed job that may also be model-parallel.

Tensor, pipeline and context parallel peers work on one batch together, so they count as one rank.
torch does not record what a process group is for, but frameworks and named meshes do. Any other
group may be model-parallel, unless DDP or FSDP uses it.
"""

import math
import sys
from typing import Any, NamedTuple

import torch.distributed as dist

from feedline._instances import instances

# The names of mesh dimensions, in lower case and without separators.
_DATA = {"dp", "ddp", "fsdp", "hsdp", "data", "dataparallel", "batch"}
_DATA |= {"replicate", "replica", "shard", "dpreplicate", "dpshard"}
_MODEL = {"tp", "pp", "cp", "sp", "mp", "tensor", "pipeline", "context", "model"}
_MODEL |= {"tensorparallel", "pipelineparallel", "contextparallel", "modelparallel"}
# These regroup the ranks of another mesh, and that mesh determines how data is sharded.
_REGROUPING = {"world", "ep", "etp", "edp", "efsdp", "dpcp", "dpshardcp", "loss"}

_WRAPPERS = (
    "torch.nn.parallel.DistributedDataParallel",
    "torch.nn.SyncBatchNorm",
    "torch.distributed.fsdp.FullyShardedDataParallel",
    "torch.distributed.fsdp._fully_shard._fsdp_common.DataParallelMeshInfo",
)


class DataParallel(NamedTuple):
    rank: int
    size: int
    # Whether this rank's group is the one that has the job's rank 0.
    is_first_group: bool = True

    @classmethod
    def of_group(cls, group: Any) -> "DataParallel":
        has_first = 0 in dist.get_process_group_ranks(group)
        return cls(dist.get_rank(group), dist.get_world_size(group), has_first)


def data_parallel() -> tuple[DataParallel, str | None]:
    """This process's rank and world size, and the reason if those are only a guess."""
    whole = DataParallel(dist.get_rank(), dist.get_world_size())
    if whole.size == 1:
        return whole, None
    if (known := _of_megatron() or _of_accelerate()) is not None:
        return known, None
    meshes = [mesh for mesh in _live_meshes() if mesh.size() == whole.size]
    named = [mesh for mesh in meshes if _dimensions(mesh).keys() <= _DATA | _MODEL]
    if split := [mesh for mesh in named if _dimensions(mesh).keys() & _MODEL]:
        # An FSDP dimension may include context parallel peers that another mesh names.
        widest = max(split, key=lambda mesh: len(_peers(mesh)))
        if all(_peers(mesh) <= _peers(widest) for mesh in split):
            return _of_mesh(widest), None
        return whole, "its device meshes disagree on which ranks are model-parallel"
    return whole, _model_parallel_evidence(meshes, has_data_mesh=bool(named))


def _of_megatron() -> DataParallel | None:
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return None
    # By default this group leaves out the context parallel peers.
    return DataParallel.of_group(state.get_data_parallel_group())


def _of_accelerate() -> DataParallel | None:
    """Under DeepSpeed, its mesh has only one tensor parallel group, of neighbouring ranks."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    mesh = getattr(state, "_shared_state", {}).get("ds_device_mesh")
    if mesh is None:
        return None
    rank, peer = divmod(dist.get_rank(), mesh.size())
    return DataParallel(rank, dist.get_world_size() // mesh.size(), peer == 0)


def _group_ranks() -> dict[Any, list[int]]:
    """The ranks of each process group that this rank is in."""
    groups = dist.distributed_c10d._world.pg_map
    return {group: dist.get_process_group_ranks(group) for group in groups}


def _live_meshes() -> list[Any]:
    """The device meshes, except those whose process groups have been destroyed."""
    groups = _group_ranks()
    return [
        mesh
        for mesh in instances("torch.distributed.device_mesh.DeviceMesh")
        # One whose constructor has failed has no coordinate.
        if hasattr(mesh, "_coordinate_on_dim") and all(each in groups for each in _groups_of(mesh))
    ]


def _groups_of(mesh: Any) -> list[Any]:
    root = getattr(mesh, "_root_mesh", None) or mesh
    return list(getattr(root, "_pg_registry", {}).values())


def is_model_dimension(name: str) -> bool:
    return _plain(name) in _MODEL


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _dimensions(mesh: Any) -> dict[str, int]:
    """The index of each dimension that has several ranks, by name."""
    names = mesh.mesh_dim_names or [str(dim) for dim in range(mesh.ndim)]
    return {_plain(name): dim for dim, name in enumerate(names) if mesh.size(dim) > 1}


def _peers(mesh: Any) -> set[int]:
    index = list(mesh.get_coordinate())
    for name, dim in _dimensions(mesh).items():
        if name in _MODEL:
            index[dim] = slice(None)
    return set(mesh.mesh[tuple(index)].flatten().tolist())


def _of_mesh(mesh: Any) -> DataParallel:
    coordinate = mesh.get_coordinate()
    rank = 0
    size = 1
    for name, dim in _dimensions(mesh).items():
        if name in _DATA:
            rank = rank * mesh.size(dim) + coordinate[dim]
            size *= mesh.size(dim)
    return DataParallel(rank, size, dist.get_rank() == min(_peers(mesh)))


def _model_parallel_evidence(meshes: list[Any], has_data_mesh: bool) -> str | None:
    """Describes any evidence that some ranks are model-parallel peers."""
    world_size = dist.get_world_size()
    stages = instances("torch.distributed.pipelining.stage.PipelineStage")
    if any(stage.group_size > 1 for stage in stages):
        return "it has pipeline stages"
    wrappers = instances(*_WRAPPERS)
    held = {id(value) for wrapper in wrappers for value in vars(wrapper).values()}
    for mesh in meshes:
        is_unknown = mesh.mesh_dim_names and _dimensions(mesh).keys() - _DATA - _REGROUPING
        if is_unknown and id(mesh) not in held:
            return f"it has a device mesh with the dimensions {mesh.mesh_dim_names}"
    members = _group_ranks()
    subgroups = [group for group, ranks in members.items() if len(ranks) < world_size]
    if has_data_mesh or any(_span(wrapper) == world_size for wrapper in wrappers):
        subgroups = [each for each in subgroups if id(each) not in held and not _is_harmless(each)]
    elif not subgroups and _has_sharded_parameters():
        return "it has parameters that are sharded, but not by FSDP"
    if subgroups:
        return f"it has a process group of the ranks {members[subgroups[0]]}"
    return None


def _has_sharded_parameters() -> bool:
    tensors = instances("torch.distributed.tensor.DTensor")
    return any(getattr(tensor, "_is_param", False) for tensor in tensors)


def _span(wrapper: Any) -> int:
    """The number of ranks that a wrapper's groups cover together, as HSDP's two groups do."""
    held = {id(value) for value in vars(wrapper).values()}
    distinct = {tuple(ranks) for group, ranks in _group_ranks().items() if id(group) in held}
    return math.prod(map(len, distinct))


def _is_harmless(group: Any) -> bool:
    """Whether a group can be ignored in a job whose DDP, FSDP or data mesh covers all ranks."""
    kind, _, dimension = group.group_desc.partition("_")
    return bool(group.size() == 1 or (kind == "mesh" and _plain(dimension) in _DATA | _REGROUPING))
