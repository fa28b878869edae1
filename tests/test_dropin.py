"""The drop-in DataLoader gives what torch's gives."""

import collections
import copy
import dataclasses
import inspect
import itertools
import os
import pickle
import random
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import tv_tensors

import feedline as fl
from feedline import _pickling
from feedline.torch import DataLoader, patch
from support import examples, wait_until
from torch_support import (
    LARGE,
    Numbers,
    RandomItems,
    Sharded,
    assert_like_torch,
    epochs,
    last_parts,
    plain,
)

Pair = collections.namedtuple("Pair", "left right")


def test_it_is_a_generic_subclass_with_torchs_arguments_as_attributes():
    ours, theirs = (inspect.signature(kind).parameters for kind in (DataLoader, data.DataLoader))
    assert list(ours) == [*theirs, "native", "device", "cache", "metrics_port", "metrics_host"]
    assert all((ours[n].default, ours[n].kind) == (p.default, p.kind) for n, p in theirs.items())
    loader = DataLoader[int](Numbers(), 4, native=False, device="cpu")
    assert isinstance(loader, data.DataLoader)
    assert all(hasattr(loader, name) for name in ours if name != "shuffle")
    assert (len(loader), len(iter(loader)), loader.native, loader.device) == (6, 6, False, "cpu")
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(Numbers(), shuffle=True, sampler=[1])
    with pytest.raises(fl.ArgumentError, match="timeout needs workers"):
        iter(DataLoader(Numbers(), timeout=1))


class Shuffling(data.Sampler):
    """Uses Python's generator as soon as it is opened."""

    def __iter__(self):
        order = random.sample(range(23), 23)
        return iter([order[:2], order[2:11], order[11:12], order[12:]])


class Lazy(data.Sampler):
    def __iter__(self):
        return (int(torch.randint(23, ())) for _ in range(30))


SAMPLERS = {
    "sequential": lambda: {},
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "replacement": lambda: {"sampler": data.RandomSampler(range(23), True, 70)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 24), 31)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(np.arange(3, 20))},
    "tensors": lambda: {"sampler": torch.arange(11)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(23), 3, 1)},
    "list": lambda: {"sampler": [5, 5, 1, 22, 0, 5]},
    "lazy": lambda: {"sampler": Lazy()},
    "batches": lambda: {"batch_sampler": Shuffling()},
}


@pytest.mark.heavy
@examples(80)
@given(
    sampler=st.sampled_from(sorted(SAMPLERS)),
    batch_size=st.sampled_from([None, 1, 4, 5]),
    drop_last=st.booleans(),
    workers=st.sampled_from([0, 1, 2, 3]),
    persistent=st.booleans(),
    prefetch=st.sampled_from([None, 1, 4]),
    collate=st.sampled_from([None, lambda samples: (samples, len(samples))]),
    width=st.sampled_from([3, LARGE]),
)
def test_constructor_combinations(
    sampler, batch_size, drop_last, workers, persistent, prefetch, collate, width
):
    def make(kind):
        options = SAMPLERS[sampler]() | {"num_workers": workers, "collate_fn": collate}
        if "batch_sampler" not in options:
            options |= {"batch_size": batch_size, "drop_last": drop_last and bool(batch_size)}
        if workers:
            options |= {"persistent_workers": persistent, "prefetch_factor": prefetch}
        return kind(Numbers(width=width), **options)

    assert_like_torch(make, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_shares_the_training_loops_generator_is_advanced_as_in_torch(workers):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(Numbers(), 3, sampler=Lazy(), num_workers=workers)
        return [(labels.tolist(), torch.rand(1).item()) for _, labels in loader]

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(("batch_size", "drop_last"), [(None, False), (4, False), (4, True)])
@pytest.mark.parametrize("width", [2, LARGE])
def test_iterables_give_torchs_batches_and_random_values(workers, batch_size, drop_last, width):
    options = {"num_workers": workers, "drop_last": drop_last}
    assert_like_torch(lambda kind: kind(Sharded(width=width), batch_size, **options))


def test_persistent_workers_restart_an_iterable_with_new_random_values():
    loader = DataLoader(Sharded(), 4, num_workers=2, persistent_workers=True)
    next(iter(loader))
    pids = loader.stats()["processes"]["pids"]
    first = list(loader)
    second = list(loader)
    assert [batch[0].tolist() for batch in first] == [batch[0].tolist() for batch in second]
    assert all(first[0][part].tolist() != second[0][part].tolist() for part in (1, 2, 3))
    assert loader.stats()["processes"]["pids"] == pids


class Unsharded(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))

    def __len__(self):
        return 4


@pytest.mark.parametrize("init", [None, lambda _: None])
def test_an_iterable_that_every_worker_repeats_is_warned_of(init):
    loader = DataLoader(Unsharded(), 4, num_workers=2, worker_init_fn=init)
    with pytest.warns(UserWarning, match="each of the 2 workers gives all"):
        assert sum(map(len, loader)) == 16


def test_an_iterable_longer_than_its_length_is_warned_of():
    loader = DataLoader(Unsharded(), None)
    assert len(loader) == 4
    with pytest.warns(UserWarning, match="was reported to be 4"):
        assert list(loader) == list(range(8))


class Tagged(torch.Tensor):
    pass


def tagged(index, width):
    tensor = torch.full([width], index).as_subclass(Tagged)
    tensor.meta = {"index": index}
    return tensor


KINDS = {
    "dict": lambda i, w: {"x": torch.ones(w) * i, "name": f"n{i}", "deep": {"y": [i, 0.5, b"z"]}},
    "ordered": lambda i, w: collections.OrderedDict(b=np.full(w, i, np.int16), a=np.float32(i)),
    "named": lambda i, w: Pair(torch.ones(w, dtype=torch.bfloat16) * i, i % 2 == 0),
    "strided": lambda i, w: (
        torch.arange(6 * w).view(2, w, 3).permute(2, 0, 1) + i,
        torch.arange(2 * w)[::2],
    ),
    "arrays": lambda i, w: [np.asfortranarray(np.full((w, 2), i)), np.arange(2 * w)[::2]],
    "odd": lambda i, w: (torch.empty(0, 3), torch.tensor(i), (torch.ones(w) * 1j).conj()),
    "vision": lambda i, w: (
        tv_tensors.Image(torch.full([3, 1, w], i)),
        tv_tensors.Mask(torch.ones(2, w)),
    ),
    "subclass": tagged,
}


class Built(Numbers):
    def __init__(self, build, width):
        super().__init__(13, width)
        self.build = build

    def __getitem__(self, index):
        time.sleep(0.001)  # So that a batch's samples come from several workers.
        return self.build(index, self.width)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [2, LARGE])
@pytest.mark.parametrize("collate", [None, list])
def test_every_kind_of_sample_survives_the_trip(kind, width, collate):
    ours = DataLoader(Built(KINDS[kind], width), 4, num_workers=2, collate_fn=collate)
    assert epochs(ours) == epochs(data.DataLoader(ours.dataset, 4, collate_fn=collate))


ARRAYS = st.builds(
    lambda wrap, dtype, shape: wrap(
        np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    ),
    st.sampled_from([np.asarray, np.transpose, torch.from_numpy]),
    st.sampled_from(["?", "u1", "i2", "u8", "f2", "f4", "c8"]),
    st.sampled_from([(), (0, 2), (3, 2), (200, 200)]),
)
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@given(
    st.recursive(
        LEAVES | ARRAYS,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner),
        max_leaves=8,
    )
)
def test_payloads_give_back_what_was_packed(value):
    parts = [part.copy() for part in _pickling.pack(value)]
    assert plain(_pickling.unpack(parts)) == plain(value)


def test_subclasses_keep_their_attributes_and_batches_their_layout():
    def build(index, width):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 1, index]], format="XYWH", canvas_size=(9, 8))
        return (
            tagged(index, width),
            boxes,
            Image.new("RGB", (200, 200), index),
            torch.eye(2).to_sparse(),
        )

    def collate(samples):
        return samples, torch.rand(2, 3, 90, 90).contiguous(memory_format=torch.channels_last)

    samples, images = next(
        iter(DataLoader(Built(build, LARGE), 4, num_workers=2, collate_fn=collate))
    )
    tensor, boxes, image, sparse = samples[3]
    assert (tensor.meta, boxes.canvas_size, boxes.format.name) == ({"index": 3}, (9, 8), "XYWH")
    assert (image.getpixel((0, 0)), sparse.to_dense().tolist()) == ((3, 0, 0), [[1, 0], [0, 1]])
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_arrive_and_are_not_kept_by_torch(layout, tmp_path):
    dataset = Built(lambda index, _: (torch.eye(3) * index).to_sparse(layout=layout), 0)
    batches = list(DataLoader(dataset, 4, num_workers=2, collate_fn=list))
    assert batches[1][1].layout == layout
    assert torch.equal(batches[1][1].to_dense(), torch.eye(3) * 5)
    torch.save(0, tmp_path / "file")
    torch.load(tmp_path / "file")  # It would warn that it is checking those that were kept.


def test_samples_need_not_be_picklable_if_their_batch_is():
    dataset = Built(lambda index, _: (threading.Lock(), index), 0)
    loader = DataLoader(dataset, 4, num_workers=2, collate_fn=lambda rows: [n for _, n in rows])
    assert sum(loader, []) == list(range(13))  # noqa: RUF017


def test_ragged_samples_are_padded_by_collate_fn():
    dataset = Built(lambda index, width: torch.ones(width + index // 5) * index, LARGE)
    pad = torch.nn.utils.rnn.pad_sequence
    assert_like_torch(lambda kind: kind(dataset, 4, True, num_workers=2, collate_fn=pad))


def test_collate_fn_may_change_a_stack_and_keep_samples():
    kept = []

    def collate(samples):
        stacked = data.default_collate(samples)[0].mul_(0)
        kept.append(samples[0][0])
        return stacked + samples[-1][0], torch.stack(kept)[:, 0]

    assert_like_torch(lambda kind: kind(Numbers(90, LARGE), 3, num_workers=1, collate_fn=collate))


class Batched(Numbers):
    def __getitems__(self, indices):
        return [(torch.tensor(len(indices)), index) for index in indices]


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: data.Subset(d, [9, 3, 1, 7, 2, 4, 6])])
@pytest.mark.parametrize(
    "dataset", [Batched(), Numbers(), data.ConcatDataset([Batched(5), Numbers()])]
)
def test_getitems_gets_whole_batches(workers, wrap, dataset):
    assert_like_torch(lambda kind: kind(wrap(dataset), 5, True, num_workers=workers))


@dataclasses.dataclass
class Cut:
    name: str


class Echo(data.Dataset):
    def __getitem__(self, key):
        return repr(key)


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [Cut("a"), [1, 2], "x", -1, 2**70, None], "batch_size": None},
        {"sampler": [Cut("a"), (1, 2), np.int8(3), -1, True], "batch_size": 2},
        {"batch_sampler": [[1], [], np.arange(3), (4, 5)], "collate_fn": tuple},
    ],
)
def test_keys_need_not_be_integers(workers, options):
    assert_like_torch(lambda kind: kind(Echo(), num_workers=workers, **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_sampler_is_pulled_on_the_training_thread_and_only_a_little_ahead(workers):
    pulled = []

    def endless():
        for n in itertools.count():
            pulled.append(threading.current_thread())
            yield n % 23

    batches = iter(DataLoader(Numbers(), 2, sampler=endless(), num_workers=workers))
    assert last_parts(itertools.islice(batches, 30)) == [n % 23 for n in range(60)]
    assert pulled == [threading.main_thread()] * (60 + 4 * workers)


class Where(Numbers):
    mark = None

    def __getitem__(self, index):
        info = data.get_worker_info()
        time.sleep(0.002)
        assert info.dataset is self
        return info.id, info.num_workers, info.seed, self.mark, os.getpid(), torch.get_num_threads()


def tag_dataset(number):
    data.get_worker_info().dataset.mark = 100 + number


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_have_private_copies_and_torchs_worker_info(method):
    torch.manual_seed(3)
    base_seed = torch.empty((), dtype=torch.int64).random_().item()
    torch.manual_seed(3)
    options = {"worker_init_fn": tag_dataset, "multiprocessing_context": method}
    loader = DataLoader(Where(), None, sampler=itertools.count(), num_workers=2, **options)
    seen = set()
    batches = iter(loader)
    while len(seen) < 2:
        seen.add(tuple(next(batches)))
    pids = loader.stats()["processes"]["pids"]
    assert seen == {(n, 2, base_seed + n, 100 + n, pids[n], 1) for n in (0, 1)}
    assert loader.dataset.mark is None


def test_collate_fn_runs_in_a_worker_and_sees_changes_between_epochs():
    state = {"scale": 1}
    loader = DataLoader(
        Numbers(), 8, num_workers=2, collate_fn=lambda _: (os.getpid(), state["scale"])
    )
    for scale in (1, 2):
        state["scale"] = scale
        assert all(pid != os.getpid() and seen == scale for pid, seen in loader)


def noisy(samples):
    return data.default_collate(samples), torch.rand(1), fl.rng().random()


@pytest.mark.heavy
def test_random_values_depend_on_the_seed_and_the_place_in_the_stream_alone():
    def run(seed=0, **options):
        torch.manual_seed(seed)
        dataset = RandomItems(width=LARGE, delay=0.002)
        return epochs(DataLoader(dataset, 4, sampler=[1] * 10, collate_fn=noisy, **options))

    first = run()
    assert run(num_workers=1) == run(num_workers=3) == first != run(seed=1)
    assert run(num_workers=2, multiprocessing_context="spawn")[0] == first[0]
    persistent = run(num_workers=2, persistent_workers=True)
    assert persistent[0] == first[0] != persistent[1]
    random_values = [
        torch.cat([b[0][:, 0].double(), b[1], b[2]]) for b in DataLoader(RandomItems(), 8)
    ]
    assert len(torch.cat(random_values).float().unique()) == 3 * 23


def test_without_workers_the_training_loops_generators_are_left_alone():
    def run(dataset):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        return [(random.gauss(), np.random.randn(), torch.randn(1)) for _ in DataLoader(dataset, 4)]

    assert run(RandomItems()) == run(Numbers())


@pytest.mark.parametrize("generator", [np.random.default_rng(), random.Random(), torch.Generator()])
def test_a_generator_that_an_iterable_holds_is_warned_of(generator):
    dataset = data.ChainDataset([])
    dataset.transforms = [Cut(generator)]
    with pytest.warns(UserWarning, match=r"dataset.transforms\[0\].name is a random"):
        iter(DataLoader(dataset, num_workers=1))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_set_epoch_between_iter_and_the_first_batch_counts(workers, batch_size):
    sampler = data.DistributedSampler(range(23), 1, 0)
    batches = iter(DataLoader(range(23), batch_size, sampler=sampler, num_workers=workers))
    sampler.set_epoch(7)
    assert np.hstack(list(batches)).tolist() == list(sampler)


class Gated(Numbers):
    def __init__(self, gate):
        super().__init__(400)
        self.gate = gate

    def __getitem__(self, index):
        if index == 1:
            wait_until(self.gate.exists)
        time.sleep(0.0002)
        return super().__getitem__(index)


def test_out_of_order_whole_batches_overtake_a_slow_one_up_to_a_bound(tmp_path):
    batches = iter(DataLoader(Gated(tmp_path / "open"), 4, num_workers=2, in_order=False))
    early = [next(batches)[1].tolist() for _ in range(32)]
    (tmp_path / "open").touch()
    rest = [labels.tolist() for _, labels in batches]
    assert rest[0] == [0, 1, 2, 3]
    assert sorted(early + rest) == np.arange(400).reshape(-1, 4).tolist()


def test_out_of_order_an_iterables_workers_do_not_wait_for_each_other(tmp_path):
    class OneLate(data.IterableDataset):
        def __iter__(self):
            if (number := data.get_worker_info().id) == 0:
                wait_until((tmp_path / "open").exists)
            return iter([number] * 5)

    batches = iter(DataLoader(OneLate(), None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(5)] == [1] * 5
    (tmp_path / "open").touch()
    assert list(batches) == [0] * 5


def test_slow_samples_start_early_in_the_second_epoch():
    dataset = Built(lambda index, _: time.sleep(0.15 * (index == 150)) or index, 0)
    dataset.count = 200
    loader = DataLoader(dataset, 2, num_workers=2)
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(200))] * 2
    assert loader.stats()["slow"]["started_early"] >= 1


def test_several_passes_can_run_at_once_and_held_batches_never_change():
    loader = DataLoader(Numbers(120, LARGE), 4, num_workers=2)
    pairs = list(zip(loader, loader, strict=True))
    list(loader)
    assert len(pairs) == 30
    for (a, labels), (b, _) in pairs:
        assert (a == labels[:, None]).all()
        assert (a == b).all()


def test_shared_memory_is_reused():
    loader = DataLoader(Built(lambda index, width: torch.ones(width), 250_000), 4, num_workers=2)
    loader.dataset.count = 400
    for _ in range(2):
        assert sum(len(batch) for batch in loader) == 400
    stats = loader.stats()
    assert stats["memory"]["buffers_reused"] > 150
    assert stats["processes"]["shared_bytes"] < 100e6
    assert (stats["batches"], stats["samples"], stats["epoch"], stats["native"]) == (
        200,
        800,
        1,
        "none",
    )
    assert "2 worker processes load" in loader.explain()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_tensor_dataset_is_gathered(workers):
    tensors = data.TensorDataset(torch.rand(23, 4), torch.arange(23))
    for dataset in (tensors, data.random_split(tensors, [20, 3])[0]):
        loader = assert_like_torch(lambda kind, d=dataset: kind(d, 5, True, num_workers=workers))
        assert "indexes each tensor once" in loader.explain()
    assert_like_torch(lambda kind: kind(tensors, 2, sampler=[-1, 0, slice(1, 2), slice(4, 5)]))
    with pytest.raises(IndexError):
        list(DataLoader(tensors, sampler=[23]))


def test_a_feedline_dataset_is_seeded_by_the_loaders_seed():
    dataset = fl.from_arrays({"image": np.arange(8 * 16, dtype="u1").reshape(8, 4, 4)})

    def run(workers):
        torch.manual_seed(0)
        return epochs(DataLoader(dataset.map(fl.ops.RandomCrop(2)), 4, num_workers=workers))

    assert run(0) == run(2)


def test_a_loader_can_be_copied_and_pickled_in_the_middle_of_a_pass():
    loader = DataLoader(Numbers(), 4, num_workers=1, persistent_workers=True)
    next(batches := iter(loader))
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert last_parts(twin) == list(range(23))
    assert last_parts(batches) == list(range(4, 23))


def test_a_datapipe_is_left_to_torch():
    pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
    assert "DataPipe" in assert_like_torch(lambda kind: kind(pipe, 4, num_workers=2)).explain()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is memory to pin")
def test_pin_memory_without_an_accelerator_warns_as_in_torch():
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert last_parts(DataLoader(Numbers(), 4, pin_memory=True)) == list(range(23))


def test_patch_puts_it_in_torchs_place_for_a_while():
    with patch():
        assert type(torch.utils.data.DataLoader(Numbers())) is DataLoader
    assert torch.utils.data.DataLoader is DataLoader.__mro__[1]
