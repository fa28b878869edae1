"""What is done to whole batches: MixUp and CutMix, padding and collating; and repeats."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms import v2

import feedline as fl
from feedline import ops
from support import frozen, noise, numbers


def pictures(count, classes):
    images = noise(count, 3, 12, 16).astype(np.float32)
    return fl.from_arrays({"image": images, "label": np.arange(count) % classes})


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_gives_torchvisions_batch_for_the_same_parameters(name):
    data = pictures(60, 6)
    theirs = getattr(v2, name)(num_classes=6)
    mixed = fl.Loader(data.map(getattr(ops, name)(num_classes=6)), 6, output="torch")
    for batch, plain in zip(mixed, fl.Loader(data, 6, output="torch"), strict=True):
        rows, columns = np.nonzero((batch["image"] != plain["image"]).any(0).any(0).numpy())
        box = (
            (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) if len(rows) else [0] * 4
        )
        own = float(batch["label"][0, 0])
        random_value = {"lam": own, "box": box, "lam_adjusted": 1 - len(rows) / (12 * 16)}
        theirs.make_params = lambda _, random_value=random_value: random_value
        images, labels = theirs(plain["image"], plain["label"])
        torch.testing.assert_close(batch["image"], images, rtol=0, atol=1e-4)
        torch.testing.assert_close(batch["label"], labels, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0])
def test_the_shares_have_torchvisions_distribution(name, alpha):
    loader = fl.Loader(pictures(2000, 2), 2, batch_ops=getattr(ops, name)(alpha, 2))
    theirs = getattr(v2, name)(alpha=alpha, num_classes=2)
    pair = torch.zeros(2, 3, 12, 16)
    torch.manual_seed(0)
    expected = [theirs(pair, torch.arange(2))[1][0, 0].item() for _ in range(1000)]
    found = [batch["label"][0, 0].item() for batch in loader]
    assert stats.ks_2samp(np.round(found, 4), np.round(expected, 4)).pvalue > 1e-4


@pytest.mark.parametrize("op", [ops.MixUp(5, 8), ops.CutMix(5, 8)])
def test_replacements_are_never_mixed_in(op):
    data = pictures(8, 8)
    *_, last = fl.Loader(data.map(op), 5, last="pad")
    assert last.valid.tolist() == [True] * 3 + [False] * 2
    assert not last["label"][:3, :5].any()
    np.testing.assert_array_equal(last["image"][3], data[last.indices[3]]["image"])


def test_mixed_batches_are_reproducible_and_resume():
    data = pictures(40, 4).map(ops.RandomChoice([ops.MixUp(1, 4), ops.CutMix(1, 4)]))
    whole = list(map(frozen, fl.Loader(data, 4, shuffle=True, workers=0)))
    first, second = (fl.Loader(data, 4, shuffle=True, workers=3) for _ in range(2))
    assert [frozen(batch) for _, batch in zip(range(3), first, strict=False)] == whole[:3]
    second.load_state_dict(first.state_dict())
    assert list(map(frozen, second)) == whole[3:]
    assert frozen(second.batch_at(5, epoch=0)) == whole[5]
    assert data[0]["label"] == 0


def test_misplaced_batch_ops_are_refused():
    data = pictures(8, 4)
    mix = ops.MixUp(num_classes=4)
    for make, problem in [
        (lambda: data.map(mix, ops.Cast("float16")), "before any op on batches|must come last"),
        (lambda: data.map(mix).map(dict), "must come last"),
        (lambda: data.map(ops.MixUp()), "num_classes"),
        (lambda: data.map(ops.Cast("uint8"), mix), "Normalize"),
        (lambda: fl.Loader(data, 2, batch_ops=ops.RandomInvert()), "belongs in map"),
        (lambda: fl.Loader(data, 2, batch_ops=abs), "collate"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            make()
    with pytest.raises(fl.SampleError, match="label 3 of sample 3 is not one of 3 classes"):
        list(fl.Loader(data.map(ops.MixUp(num_classes=3)), 4))


def test_labels_and_annotations_that_cannot_be_mixed_are_refused():
    images = np.zeros((4, 3, 8, 8), np.float32)
    for fields, problem in [
        ({"label": np.arange(4)[:, None]}, "class number or float probabilities"),
        ({"label": np.eye(4)}, "a probability for each class"),
        ({"label": np.arange(4), "mask": np.zeros((4, 8, 8))}, "boxes and masks"),
    ]:
        with pytest.raises(fl.Error, match=problem):
            list(
                fl.Loader(
                    fl.from_arrays({"image": images} | fields), 4, batch_ops=ops.CutMix(1, 10)
                )
            )


def test_batches_that_are_not_mixed_get_probabilities_too():
    data = pictures(80, 2).map(ops.RandomApply([ops.MixUp(5, 2)], 0.5))
    labels = np.stack([batch["label"] for batch in fl.Loader(data, 2)])
    assert 8 < (labels == np.eye(2)).all((1, 2)).sum() < 32


def test_no_sample_is_mixed_with_its_own_repeat():
    for batch in fl.Loader(pictures(48, 48).map(ops.MixUp(5, 48)), 12, repeats=3):
        assert ((batch["label"] > 0).sum(1) == 2).all()


def test_pack_refuses_to_leave_out_a_batch_op(tmp_path):
    with pytest.raises(fl.ArgumentError, match="MixUp works on whole batches"):
        fl.pack(pictures(4, 2).map(ops.MixUp(1, 2)), tmp_path / "packed")


def test_repeats_go_to_several_ranks_with_their_own_random_values():
    data = numbers(36).map(lambda sample: sample | {"random_value": fl.rng().random()})
    ranks = [fl.Loader(data, 4, repeats=3, rank=rank, world_size=3) for rank in range(3)]
    seen = []
    for _ in range(2):
        steps = list(zip(*ranks, strict=True))
        assert len(steps) == 3
        for a, b, c in steps:
            assert a["n"].tolist() == b["n"].tolist() == c["n"].tolist()
            assert len({*a["random_value"], *b["random_value"], *c["random_value"]}) == 12
        seen.append({n for a, _, _ in steps for n in a["n"].tolist()})
    assert len(seen[0]) == 12
    assert seen[0] != seen[1]
    with pytest.raises(fl.StateError, match="repeats=3"):
        fl.Loader(data, 4, shuffle=True).load_state_dict(ranks[0].state_dict())


def sequences(lengths):
    rows = [np.arange(1, length + 1) for length in lengths]
    return fl.from_arrays({"input_ids": rows, "labels": rows})


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.sampled_from(["left", "right"]))
def test_padding_matches_torchs(lengths, side):
    pad = fl.Pad(values={"input_ids": 7}, side=side, sizes=["labels"])
    for batch in fl.Loader(sequences(lengths), 4, collate=pad, output="torch"):
        rows = [torch.arange(1, lengths[index] + 1) for index in batch.indices]
        for name, value in [("input_ids", 7), ("labels", -100)]:
            assert torch.equal(batch[name], pad_sequence(rows, True, value, side))
        assert torch.equal(batch["attention_mask"], (batch["labels"] > 0).long())
        assert batch["labels_size"].tolist() == list(map(len, rows))


def test_only_the_axes_that_vary_are_rounded_up():
    images = [noise(5, 9, 3), noise(7, 3, 3)]
    data = fl.from_arrays({"image": images, "fixed": np.ones((2, 5))}).map(ops.Normalize(0, 1))
    (batch,) = fl.Loader(data, 2, collate=fl.Pad(multiple_of=8, sizes=["image"]))
    assert (batch["image"].shape, batch["fixed"].shape) == ((2, 3, 8, 16), (2, 5))
    assert batch["image_size"].tolist() == [[3, 5, 9], [3, 7, 3]]
    expected = np.pad(data[1]["image"], [(0, 0), (0, 1), (0, 13)])
    np.testing.assert_array_equal(batch["image"][1], expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "shapes", [[(3, 900, 701), (2, 650, 1333)], [(0, 5, 2), (4, 0, 2), (1, 3, 2)]]
)
def test_large_and_empty_arrays_are_padded_on_every_axis(shapes, side):
    arrays = [noise(*shape).astype(np.int16) for shape in shapes]
    loader = fl.Loader(
        fl.from_arrays({"x": arrays}), 3, collate=fl.Pad(values={"x": -2}, side=side)
    )
    for batch in (*loader, *loader):
        for found, array in zip(batch["x"], arrays, strict=True):
            widths = [
                (0, n) if side == "right" else (n, 0) for n in np.subtract(found.shape, array.shape)
            ]
            np.testing.assert_array_equal(found, np.pad(array, widths, constant_values=-2))


def test_fields_that_are_not_named_stay_lists():
    (batch,) = fl.Loader(sequences([2, 3]), 2, collate=fl.Pad(["labels"]))
    assert (type(batch["input_ids"]), batch["labels"].shape) == (list, (2, 3))


def test_after_a_callable_only_sequences_and_the_sides_of_pictures_are_rounded_up():
    shapes = {
        "input_ids": (5,),
        "types": (5,),
        "labels": (3,),
        "video": (6, 3, 9, 9),
        "image": (9, 9, 3),
    }
    data = fl.from_arrays({name: np.ones((2, *shape)) for name, shape in shapes.items()}).map(dict)
    (batch,) = fl.Loader(data, 2, collate=fl.Pad(multiple_of=8))
    assert [batch[name].shape[1:] for name in shapes] == [
        (8,),
        (8,),
        (3,),
        (6, 3, 9, 9),
        (9, 9, 3),
    ]
    pictures = data.map(lambda sample: {name: sample[name] for name in ("video", "image")})
    (batch,) = fl.Loader(pictures, 2, collate=fl.Pad(multiple_of=8))
    assert [own.shape[1:] for own in batch.values()] == [(6, 3, 16, 16), (16, 16, 3)]


def test_a_callable_gets_the_samples():
    loader = fl.Loader(
        sequences([2, 3, 1]), 2, collate=lambda rows: [len(r["labels"]) for r in rows]
    )
    assert list(loader) == [[2, 3], [1]]
    (batch,) = fl.Loader(sequences([2, 3]), 2, collate=lambda rows: rows[1])
    assert (batch["labels"].tolist(), batch.indices.tolist()) == ([1, 2, 3], [0, 1])


def test_what_cannot_be_padded_is_an_error():
    for collate, problem in [("zeros", "collate must be"), (fl.Pad(["ids"]), "ids")]:
        with pytest.raises(fl.ArgumentError, match=problem):
            fl.Loader(sequences([1]), 1, collate=collate)
    data = fl.from_arrays({"labels": [np.ones(1, np.uint8), np.ones(2, np.uint8)]})
    with pytest.raises(fl.SampleError, match="cannot hold -100"):
        list(fl.Loader(data, 2, collate="pad"))
