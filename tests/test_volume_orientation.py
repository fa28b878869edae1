"""A NIfTI label in its image's orientation, and the sample's affine, against nibabel."""

import itertools

import nibabel
import numpy as np
import pytest
from nibabel.eulerangles import euler2mat
from nibabel.orientations import io_orientation, ornt_transform

import feedline as fl
from feedline import ops

SHAPE = (6, 7, 9)
PLACES = np.arange(np.prod(SHAPE), dtype="i2").reshape(SHAPE)
OBLIQUE = nibabel.affines.from_matvec(euler2mat(0.2, -0.1, 0.3) * [0.7, 1.1, 3], [-90, 12.5, 400])
ORIENTATIONS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product([1, -1], repeat=3)
]


def save(folder, name, volume):
    folder.mkdir(parents=True, exist_ok=True)
    nibabel.save(volume, folder / name)


def case(root, label, image=None):
    save(root / "case", "image.nii", image or nibabel.Nifti1Image(PLACES, OBLIQUE))
    save(root / "case", "label.nii", label)
    return fl.open(root)


def only_qform(volume):
    volume.set_qform(volume.affine, code=1)
    volume.set_sform(None, code=0)
    return volume


def test_nifti_flipped_label(tmp_path):
    voxels = np.zeros((16, 8, 8), "u1")
    voxels[:4, :4, :4] = 1
    image = nibabel.Nifti1Image(voxels * np.float32(100), np.eye(4))
    label = nibabel.Nifti1Image(voxels, np.eye(4)).as_reoriented([[0, -1], [1, 1], [2, 1]])
    save(tmp_path / "case_1", "imaging.nii.gz", image)
    save(tmp_path / "case_1", "segmentation.nii.gz", label)
    sample = fl.open(tmp_path)[0]
    assert ((sample["image"] > 0) & (sample["label"] > 0)).sum() == 64
    np.testing.assert_array_equal(sample["label"], nibabel.as_closest_canonical(label).dataobj)


@pytest.mark.parametrize("form", [lambda own: own, only_qform])
def test_every_orientation_whole_and_cropped(tmp_path, form):
    image = nibabel.Nifti1Image(PLACES, OBLIQUE)
    for n, orientation in enumerate(ORIENTATIONS):
        save(tmp_path / f"{n}", "image.nii", image)
        save(tmp_path / f"{n}", "label.nii", form(image.as_reoriented(orientation)))
    data = fl.open(tmp_path)
    assert data.schema["label"].shape == SHAPE
    for sample in data:
        np.testing.assert_array_equal(sample["label"], PLACES)
    loader = fl.Loader(data.map(ops.RandomVolumeFlip(), ops.RandomVolumeCrop((2, 3, 4))), 48)
    [batch] = loader
    np.testing.assert_array_equal(batch["label"], batch["image"])
    events = loader.stats()["events"]
    assert events["volumes_read_in_part"] >= 96
    assert "volumes_read_whole" not in events


def test_other_images_follow_the_image_wherever_it_is_listed(tmp_path):
    image = nibabel.Nifti1Image(PLACES, OBLIQUE)
    series = nibabel.Nifti2Image(np.stack([PLACES, -PLACES], -1), OBLIQUE)
    save(tmp_path, "a_seg.nii", image.as_reoriented(ORIENTATIONS[13]))
    save(tmp_path, "a_t1.nii", image)
    save(tmp_path, "a_bold.nii.gz", series.as_reoriented(ORIENTATIONS[29]))
    patterns = {"label": "*_seg.nii", "t1": "*_t1.nii", "bold": "*_bold.nii.gz"}
    sample = fl.open(tmp_path, patterns=patterns)[0]
    np.testing.assert_array_equal(sample["label"], PLACES)
    np.testing.assert_array_equal(sample["bold"], series.dataobj)
    np.testing.assert_allclose(sample["affine"], OBLIQUE, atol=1e-5)


def test_a_slice_is_reoriented_too(tmp_path):
    image = nibabel.Nifti1Image(PLACES[0], np.eye(4))
    swapped = np.array([[0, -1, 0, 6], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    label = nibabel.Nifti1Image(PLACES[0][::-1].T, swapped)
    np.testing.assert_array_equal(case(tmp_path, label, image)[0]["label"], PLACES[0])


def test_foreground_is_found_in_the_images_orientation(tmp_path):
    voxels = np.zeros(SHAPE, "u1")
    voxels[0, 1, 2] = 1
    stored = nibabel.Nifti1Image(voxels, OBLIQUE).as_reoriented(ORIENTATIONS[21])
    crop = ops.RandomVolumeCrop(1, foreground=1)
    data = case(tmp_path, stored)
    alone = fl.open(tmp_path, patterns={"label": "*/label.nii"})
    assert alone.map(crop)[0]["label"].item() == 1
    assert data.map(crop)[0]["image"].item() == PLACES[0, 1, 2]


@pytest.mark.parametrize(
    ("problem", "change"),
    [
        ("origins", nibabel.affines.from_matvec(np.eye(3), [0.5, 0, 0])),
        ("origins", np.diag([-1, 1, 1, 1])),
        ("spacings", np.diag([1, 1.01, 1, 1])),
        ("directions", nibabel.affines.from_matvec(euler2mat(0.01))),
        ("shapes", np.eye(4)[[1, 0, 2, 3]]),
    ],
)
def test_a_label_on_another_grid_is_a_bad_sample(tmp_path, problem, change):
    for name in ("image.nii", "label.nii"):
        save(tmp_path / "good", name, nibabel.Nifti1Image(PLACES, OBLIQUE))
    data = case(tmp_path, nibabel.Nifti1Image(PLACES, OBLIQUE @ change))
    with pytest.raises(fl.SampleError, match=rf"label\.nii: the {problem} differ: this label"):
        data[0]
    assert next(iter(fl.Loader(data, 2, on_error="replace"))).valid.tolist() == [False, True]


def test_rounded_and_missing_orientations_are_accepted(tmp_path):
    for n, affine in enumerate([OBLIQUE.round(4), None]):
        data = case(tmp_path / str(n), nibabel.Nifti1Image(PLACES, affine))
        np.testing.assert_array_equal(data[0]["label"], PLACES)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
def test_the_affine_is_nibabels(tmp_path, kind, order):
    def volume(affine):
        return kind(PLACES, affine, kind.header_class(endianness=order))

    both = volume(OBLIQUE)
    both.set_qform(np.eye(4), code=1)
    neither = volume(None)
    neither.header.set_zooms((2, 3, 4))
    turned = [
        volume(np.diag([*signs, 1.0]) * 2 - np.diag([0, 0, 0, 1])) for signs in np.eye(3) - 0.5
    ]
    mirrored = volume(OBLIQUE @ np.diag([1, 1, -1, 1]))
    volumes = [both, neither, *map(only_qform, [volume(OBLIQUE), mirrored, *turned])]
    for n, own in enumerate(volumes):
        save(tmp_path, f"{n}.nii", own)
    [batch] = fl.Loader(fl.open(tmp_path, columns=["affine"]), len(volumes))
    expected = [nibabel.load(tmp_path / f"{n}.nii").affine for n in range(len(volumes))]
    np.testing.assert_allclose(batch["affine"], expected, atol=1e-12)


STEPS = {
    "crop": [ops.RandomVolumeCrop((3, 4, 5))],
    "flip": [ops.RandomVolumeFlip(), ops.RandomVolumeCrop(4), ops.RandomVolumeFlip()],
    "pad": [ops.PadVolume((9, 12, 3))],
    "resample": [ops.ResampleVolume((0.5, 2, 1))],
    "all": [ops.RandomVolumeFlip(), ops.ResampleVolume(0.9), ops.RandomVolumeCrop(3)],
    "callables": [ops.RandomVolumeFlip(), fl.pure(dict), ops.RandomVolumeCrop(3), fl.pure(dict)],
    "choice": [ops.RandomChoice([ops.RandomVolumeFlip(1), ops.RandomVolumeFlip((1, 0, 0))])],
    "label only": [ops.RandomVolumeFlip(1, field="label")],
}


@pytest.mark.parametrize("name", STEPS)
def test_the_affine_stays_true_through_the_ops(tmp_path, name):
    """Each voxel holds its own place in the world, which the affine must give too."""
    grid = np.moveaxis(np.indices(SHAPE), 0, -1)
    world = nibabel.affines.apply_affine(OBLIQUE, grid).astype("f4")
    label = nibabel.Nifti1Image(PLACES, OBLIQUE)
    data = case(tmp_path, label, nibabel.Nifti1Image(world, OBLIQUE))
    data = data.map(ops.ChannelsFirst(), STEPS[name])
    inner = np.s_[1:7, 2:9] if name == "pad" else np.s_[:]
    for seed in range(4):
        [batch] = fl.Loader(data, 1, seed=seed)
        found = np.moveaxis(batch["image"][0], 0, -1)
        grid = np.moveaxis(np.indices(found.shape[:3]), 0, -1)
        expected = nibabel.affines.apply_affine(batch["affine"][0], grid)
        np.testing.assert_allclose(found[inner], expected[inner], atol=1e-3)


def test_packs_and_caches_keep_the_affine(tmp_path):
    image = nibabel.Nifti1Image(PLACES, OBLIQUE)
    turn = ornt_transform(io_orientation(OBLIQUE), ORIENTATIONS[11])
    data = case(tmp_path / "in", image.as_reoriented(turn))
    fl.pack(data, tmp_path / "out")
    crop = ops.RandomVolumeCrop(3)
    expected = data.map(crop).sample(0, seed=1)
    cached = data.cache()
    for other in (fl.open(tmp_path / "out"), cached, cached):
        np.testing.assert_equal(other[0], data[0])
        sample = other.map(crop).sample(0, seed=1)
        corner = np.unravel_index(sample["label"][0, 0, 0], SHAPE)
        np.testing.assert_allclose(sample["affine"][:, 3], OBLIQUE @ [*corner, 1], atol=1e-4)
        assert sample.keys() == expected.keys()
