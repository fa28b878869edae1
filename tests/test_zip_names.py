"""fl.zip of files whose names show whether they belong together."""

import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from support import encode, keys, numbers, photograph, write_files

WRONG = r"zip would pair the wrong files.*patterns="


def folder(root, template, ids, field):
    """Each file holds its id."""
    write_files(root / field, {template.format(own): str(own).encode() for own in ids})
    return fl.open(root / field, columns=["image"]).rename({"image": field})


def test_names_that_sort_differently_are_refused(tmp_path):
    images = folder(tmp_path, "{}.png", range(120), "photo")
    masks = folder(tmp_path, "{}_mask.png", range(120), "mask")
    with pytest.raises(fl.ArgumentError, match=WRONG) as caught:
        fl.zip([numbers(120), images, masks])
    assert 'sample 1 would be "1.png"' in str(caught.value)
    assert 'with "100_mask.png"' in str(caught.value)
    order = [keys(masks).index(key.replace(".", "_mask.")) for key in keys(images)]
    assert all(own["photo"] == own["mask"] for own in fl.zip([images, masks.select(order)]))
    assert len(fl.zip([images, fl.from_python(masks)])) == 120


TEMPLATES = ["{}.png", "{}_mask.png", "{:04}.jpg", "img_{}.jpg", "seg-{:03}x2.png", "a/{}_gt.png"]


@given(
    st.tuples(st.sampled_from(TEMPLATES), st.sampled_from(TEMPLATES)),
    st.lists(st.integers(0, 130), min_size=6, max_size=14, unique=True),
    st.booleans(),
)
def test_a_zip_is_refused_exactly_if_a_pair_is_wrong(tmp_path_factory, templates, ids, has_gaps):
    root = tmp_path_factory.mktemp("zip")
    first = folder(root, templates[0], ids[has_gaps:], "first")
    second = folder(root, templates[1], ids[: len(ids) - has_gaps], "second")
    if all(a["first"] == b["second"] for a, b in zip(first, second, strict=True)):
        assert len(fl.zip([first, second])) == len(first)
    else:
        with pytest.raises(fl.ArgumentError, match=WRONG):
            fl.zip([first, second])


def test_names_without_numbers_and_odd_files(tmp_path):
    names = ["ann", "anna", "bo", "bob", "cy"]
    images = folder(tmp_path, "{}.jpg", names, "photo")
    with pytest.raises(fl.ArgumentError, match=WRONG):
        fl.zip([images, folder(tmp_path, "{}mask.png", names, "mask")])
    images = folder(tmp_path, "{}.png", [*range(20), "logo"], "a")
    masks = folder(tmp_path, "{}.png", [*(f"{n}_mask" for n in range(20)), "overview"], "b")
    with pytest.raises(fl.ArgumentError, match=WRONG):
        fl.zip([images, masks])


def test_selections_must_agree(tmp_path):
    images = folder(tmp_path, "{:02}.jpg", range(20), "photo")
    masks = folder(tmp_path, "{:02}_mask.png", range(20), "mask")
    order = np.random.default_rng(0).permutation(20)
    fl.pack(masks, tmp_path / "packed")
    packed = fl.open(tmp_path / "packed")
    packed = packed.select(np.argsort(keys(packed)))
    for other in (masks, packed):
        assert len(fl.zip([images.select(order), other.select(order)])) == 20
        for parts in [(images, other.select(order)), (images[:10], other[10:])]:
            with pytest.raises(fl.ArgumentError, match=WRONG):
                fl.zip(parts)
    with pytest.raises(fl.ArgumentError, match=r"lengths are \[20, 5\].*patterns="):
        fl.zip([images, masks[:5]])
    # Each frame with the next.
    assert len(fl.zip([images[:-1], images[1:].rename({"photo": "next"})])) == 19


def test_webdataset_keys(tmp_path):
    def shard(extension, ids):
        with tarfile.open(tmp_path / f"{extension}.tar", "w") as tar:
            for own in ids:
                tar.addfile(tarfile.TarInfo(f"{own:05}.{extension}"), io.BytesIO())
        return fl.open(tmp_path / f"{extension}.tar")

    assert len(fl.zip([shard("a", range(9)), shard("b", range(9))])) == 9
    with pytest.raises(fl.ArgumentError, match=r'sample 2 would be "00002" .* with "00003"'):
        fl.zip([shard("a", range(9)), shard("c", [0, 1, 3, 2, *range(4, 9)])])


def test_unrelated_names_are_zipped(tmp_path):
    rng = np.random.default_rng(0)
    horses = folder(tmp_path, "n02381460_{}.jpg", rng.choice(400, 50, replace=False), "horse")
    zebras = folder(tmp_path, "n02391049_{}.jpg", rng.choice(400, 50, replace=False), "zebra")
    counted = folder(tmp_path, "{}.jpg", range(50), "counted")
    styles = folder(tmp_path, "style{}.jpg", range(5), "style").select(np.arange(50) % 5)
    table = fl.open(write_files(tmp_path, {"t.csv": b"x\n" + b"1\n" * 50}) / "t.csv")
    fl.pack(numbers(50), tmp_path / "packed")
    parts = [horses, zebras, counted, styles, table[::-1], fl.open(tmp_path / "packed")]
    assert len(fl.zip(parts)) == 50


def test_all_repeated_fields_are_named(photos):
    with pytest.raises(fl.ArgumentError, match=r'rename\(\{"image": "image_2", "label": "label_2"'):
        fl.zip([fl.open(photos)] * 2)


def test_a_random_move_before_the_zip_is_refused(tmp_path):
    files = {f"{n}.png": encode(photograph(12, 12, n), "PNG") for n in range(8)}
    images, targets = (
        fl.open(write_files(tmp_path / name, files)).rename({"image": name})
        for name in ("noisy", "clean")
    )
    images = images.map(ops.DecodeImage(field="noisy"))
    cropped = images.map(ops.RandomCrop(8))
    with pytest.raises(fl.ArgumentError, match=r"RandomCrop.*Zip first.*field=\[a, b\]"):
        fl.zip([cropped, targets])
    both = [ops.DecodeImage(field="clean"), ops.RandomCrop(8, field=["noisy", "clean"])]
    for sample in fl.zip([images, targets]).map(both):
        np.testing.assert_array_equal(sample["noisy"], sample["clean"])
    views = fl.zip([cropped, cropped.rename({"noisy": "other"})])
    assert any((own["noisy"] != own["other"]).any() for own in views)
