"""Data-parallel ranks in jobs that split their model. torch's fake backend plays each rank."""

import contextlib
import gc
import itertools
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torchvision.transforms import v2

import feedline as fl
from feedline.torch import AdaptiveBatchSize, DataLoader
from support import numbers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Loaders search the heap, which earlier tests have filled."""
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def as_rank(rank, world_size=8):
    dist.init_process_group("fake", rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        gc.collect()


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def epoch(loader=None, **options):
    loader = loader or fl.Loader(numbers(16), 2, shuffle=True, **options)
    return [batch.indices.tolist() for batch in loader]


def epoch_of(rank, world_size):
    return epoch(rank=rank, world_size=world_size)


def layer():
    return torch.nn.Linear(8, 8)


@pytest.mark.parametrize(
    ("meshes", "expected"),
    [
        ([{"dp": 2, "tp": 4}], [0, 0, 0, 0, 1, 1, 1, 1]),
        ([{"tp": 8}], [0] * 8),
        ([{"pp": 2, "dp": 2, "tp": 2}], [0, 0, 1, 1, 0, 0, 1, 1]),
        ([{"dp_replicate": 2, "dp_shard": 2, "cp": 2}], [0, 0, 1, 1, 2, 2, 3, 3]),
        ([{"data_parallel": 4, "tensor_parallel": 2}], [0, 0, 1, 1, 2, 2, 3, 3]),
        ([{"fsdp": 4, "tp": 2}, {"batch": 2, "cp": 2, "tp": 2}], [0, 0, 0, 0, 1, 1, 1, 1]),
        ([{"fsdp": 4, "tp": 2}, {"efsdp": 2, "ep": 4}], [0, 0, 1, 1, 2, 2, 3, 3]),
        ([{"replicate": 2, "shard": 4}], list(range(8))),
        ([{"dp": 8, "tp": 1}, {"efsdp": 2, "ep": 4}], list(range(8))),
    ],
)
def test_a_named_mesh_gives_peers_the_same_batches(meshes, expected):
    for rank, own in enumerate(expected):
        with as_rank(rank):
            kept = [mesh_of(**sizes) for sizes in meshes]
            assert epoch() == epoch_of(own, max(expected) + 1), kept


def test_a_group_or_a_mesh_says_which_ranks_are_data_parallel():
    with as_rank(6):
        mesh = mesh_of(rows=2, columns=4)
        assert epoch(group=mesh["rows"]) == epoch_of(1, 2)
        assert epoch(group=mesh["columns"].get_group()) == epoch_of(2, 4)
        assert epoch(group=dist.group.WORLD) == epoch_of(6, 8)
        items = fl.from_python({"n": n} for n in range(4))
        assert epoch(fl.Loader(items, 2, group=mesh["rows"])) == [[1, 3]]
        for options, message in [
            ({"group": mesh}, "one-dimensional DeviceMesh"),
            ({"group": dist.new_group([0, 1])}, "rank 6 is not in the group"),
            ({"group": mesh_of(dp=2, tp=4)["tp"]}, "'tp' is a model-parallel one"),
            ({"group": "dp"}, "a process group or a DeviceMesh, not str"),
            ({"group": mesh["rows"], "rank": 0}, "not both"),
        ]:
            with pytest.raises(fl.ArgumentError, match=message):
                epoch(**options)
    with pytest.raises(fl.ArgumentError, match="call init_process_group first"):
        epoch(group=mesh)


def test_megatron_gives_the_rank(monkeypatch):
    with as_rank(5):
        group = dist.new_group([1, 5])
        state = types.SimpleNamespace(
            model_parallel_is_initialized=lambda: True, get_data_parallel_group=lambda: group
        )
        monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
        assert epoch() == epoch_of(1, 2)


def test_accelerate_gives_the_rank_under_deepspeed(monkeypatch):
    with as_rank(5):
        shared = {"ds_device_mesh": mesh_of(tp=2)}
        state = types.SimpleNamespace(AcceleratorState=types.SimpleNamespace(_shared_state=shared))
        monkeypatch.setitem(sys.modules, "accelerate.state", state)
        assert epoch() == epoch_of(2, 4)


@pytest.mark.parametrize(
    "set_up",
    [
        lambda: dist.new_subgroups(2),
        lambda: dist.new_subgroups(1),
        lambda: (dist.new_subgroups(2), DistributedDataParallel(layer())),
        lambda: init_device_mesh("cpu", (2, 4)),
        lambda: mesh_of(dp=2, ulysses=4),
        lambda: mesh_of(ring=8),
        lambda: mesh_of(dp=2, ep=4),
        lambda: (mesh_of(dp=2, tp=4), mesh_of(cp=2, dp=4)),
        lambda: parallelize_module(layer(), init_device_mesh("cpu", (8,)), ColwiseParallel()),
        lambda: PipelineStage(layer(), 5, 8, torch.device("cpu")),
    ],
)
def test_peers_that_cannot_be_found_are_refused(set_up):
    with as_rank(5):
        before = fl.Loader(numbers(16), 2)
        kept = set_up()
        for use in (epoch, lambda: iter(before), lambda: before.batch_at(0)):
            with pytest.raises(fl.ArgumentError, match=r"may be model-parallel.*as group="):
                use()
        assert epoch(group=dist.group.WORLD) == epoch_of(5, 8), kept


def hybrid_fsdp():
    groups = (dist.new_group([4, 5, 6, 7]), dist.new_group([1, 5]))
    strategy = ShardingStrategy.HYBRID_SHARD
    return FullyShardedDataParallel(layer(), groups, strategy, device_id=torch.device("cpu"))


def ddp_with_batch_norm():
    norm = torch.nn.SyncBatchNorm(8, process_group=dist.new_subgroups(2)[0])
    return norm, DistributedDataParallel(layer())


@pytest.mark.parametrize(
    "set_up",
    [
        lambda: DistributedDataParallel(layer()),
        ddp_with_batch_norm,
        lambda: dist.new_group(),
        lambda: init_device_mesh("cpu", (8,)),
        lambda: fully_shard(layer(), mesh=init_device_mesh("cpu", (8,))),
        lambda: fully_shard(layer(), mesh=init_device_mesh("cpu", (8,)), reshard_after_forward=2),
        lambda: fully_shard(layer(), mesh=mesh_of(across=2, within=4)),
        hybrid_fsdp,
    ],
)
def test_ddp_fsdp_and_hsdp_need_no_option(set_up):
    with as_rank(5):
        before = fl.Loader(numbers(16), 2, shuffle=True)
        kept = set_up()
        assert epoch() == epoch(before) == epoch_of(5, 8), kept


def test_a_mesh_that_is_made_after_the_loader_is_noticed():
    with as_rank(5):
        loader = fl.Loader(numbers(64), 2)
        next(iter(loader))
        mesh = mesh_of(dp=2, tp=4)
        with pytest.raises(fl.ArgumentError, match="is now data-parallel rank 1 of 2"):
            iter(loader)
    with as_rank(5):
        assert epoch() == epoch_of(5, 8), f"{mesh} has gone with its process group"


def test_options_that_would_part_peers_are_refused():
    with as_rank(5):
        mesh = mesh_of(dp=2, tp=4)
        for options, message in [
            ({"in_order": False}, "depend on timing"),
            ({"in_order": False, "group": mesh["dp"]}, "depend on timing"),
            ({"timeout": 60, "on_error": "replace"}, "depend on timing"),
            ({"world_size": 8}, "the job has 2 data-parallel ranks"),
        ]:
            with pytest.raises(fl.ArgumentError, match=message):
                epoch(**options)


def test_one_of_the_peers_writes_the_record(tmp_path):
    for rank in (5, 4):
        with as_rank(rank):
            mesh = mesh_of(dp=2, tp=4)
            batches = epoch(record=tmp_path / "order")
            assert (tmp_path / "order.rank1").exists() == (rank == 4), mesh
    assert epoch(replay=tmp_path / "order", rank=1, world_size=2) == batches


@pytest.mark.parametrize(
    "shard", [lambda: fully_shard(layer(), mesh=mesh_of(dp=8)), hybrid_fsdp], ids=["FSDP2", "FSDP"]
)
def test_an_adaptive_batch_size_refuses_sharded_gradients(shard):
    with as_rank(5):
        optimizer = torch.optim.SGD(shard().parameters(), 0.1)
        with pytest.raises(fl.ArgumentError, match="requires whole gradients"):
            AdaptiveBatchSize(fl.Loader(numbers(64), 2), optimizer, 4)


class Noise(torch.utils.data.Dataset):
    def __getitem__(self, key):
        return torch.rand(())


def drop_in(rank, dataset, keys, **options):
    with as_rank(rank):
        generator = torch.Generator().manual_seed(0)
        return list(DataLoader(dataset, 2, sampler=keys, generator=generator, **options))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("key", [int, str, lambda n: (n, "a"), torch.tensor, lambda n: -n - 1])
def test_the_drop_in_is_seeded_by_index_and_not_by_rank(workers, key):
    first, peer, other = (
        torch.cat(drop_in(rank, Noise(), list(map(key, keys)), num_workers=workers)).tolist()
        for rank, keys in enumerate([[0, 2, 2, 4], [0, 2, 2, 4], [1, 3, 5, 7]])
    )
    assert first == peer
    assert len({*first, *other}) == 8


def test_native_transforms_are_seeded_alike_on_peers(photos):
    transforms = v2.Compose([v2.RandomResizedCrop(8), v2.PILToTensor()])
    folder = torchvision.datasets.ImageFolder(photos, transforms)
    runs = [drop_in(rank, folder, [0, 1, 2, 3], num_workers=1) for rank in range(2)]
    for first, peer in zip(*map(itertools.chain.from_iterable, runs), strict=True):
        assert torch.equal(first, peer)
