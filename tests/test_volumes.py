"""Reading volumes, against NumPy and nibabel."""

import gzip
import io
import os
import pickle
import signal
import sys
import zipfile

import nibabel
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from support import keys, run, script, write_files

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]


def values(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def nifti(array, version=1, order="<", scaling=None, spacing=(1, 1, 1)):
    """Only the header is from nibabel, whose writer would choose a scaling of its own."""
    header = (nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header)(endianness=order)
    header.set_data_dtype(array.dtype)
    header.set_data_shape(array.shape)
    header["pixdim"][1:4] = spacing
    header["scl_slope"], header["scl_inter"] = scaling or (np.nan, np.nan)
    header["vox_offset"] = len(header.binaryblock) + 20
    return header.binaryblock + bytes(20) + array.astype(header.get_data_dtype()).tobytes("F")


def pairs(root, count=3):
    files = {f"case_{n}_x.npy": npy(values(1, 6, 7, 8 + n, seed=n)) for n in range(count)}
    files |= {f"case_{n}_y.npy": npy(values(1, 6, 7, 8 + n, dtype="u1")) for n in range(count)}
    return write_files(root, files)


def assert_reads(root, expected):
    """Whole, and through a crop, which takes another path."""
    data = fl.open(root)
    found = data[0]["image"]
    assert found.dtype == expected.dtype.newbyteorder("=")
    np.testing.assert_array_equal(found, expected)
    transforms = [ops.ChannelsFirst()] * (expected.ndim > 3) + [ops.RandomVolumeCrop((2, 3, 4))]
    whole = data.map(transforms[:-1], fl.pure(dict), transforms[-1]).sample(0, seed=3)["image"]
    np.testing.assert_array_equal(data.map(transforms).sample(0, seed=3)["image"], whole)


@pytest.mark.parametrize("dtype", [*TYPES, "f2", "?", ">i2", ">f4", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_and_npz_of_every_type_and_order(tmp_path, dtype, order):
    array = np.asarray(values(2, 5, 40, 37, dtype=dtype), order=order)
    files = {f"{n}/a.npy": npy(array, version=(n, 0)) for n in (1, 2, 3)}
    files |= {"4/a.npz": npz(arr_0=array), "5/a.npz": npz(np.savez_compressed, any=array)}
    for folder in write_files(tmp_path, files).iterdir():
        assert_reads(folder, array)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("order", ["<", ">"])
def test_nifti_agrees_with_nibabel(tmp_path, dtype, version, order):
    for number, (shape, scaling) in enumerate(
        [((35, 6, 41), None), ((5, 6, 7), (0.3, -7)), ((5, 6, 7, 2), (1, 0)), ((3, 4, 5), (0, 9))]
    ):
        data = nifti(values(*shape, dtype=dtype), version, order, scaling, (0.5, 2, 3))
        for name, contents in {"a.nii": data, "a.nii.gz": gzip.compress(data)}.items():
            folder = write_files(tmp_path / f"{number}{name}-folder", {name: contents})
            expected = np.asarray(nibabel.load(folder / name).dataobj)
            if scaling == (0.3, -7) and dtype != "f8":
                expected = nibabel.load(folder / name).get_fdata().astype("f4")
            assert_reads(folder, expected)
            assert fl.open(folder / name)[0]["spacing"].tolist() == [0.5, 2, 3]


def test_public_nifti_files_agree_with_nibabel(public_data):
    paths = [*(public_data / "formats/nifti").iterdir(), public_data / "kits19/case_00004.nii.gz"]
    assert len(paths) == 5
    for path in paths:
        sample = fl.open(path)[0]
        expected = nibabel.load(path)
        np.testing.assert_allclose(sample["image"], expected.get_fdata(), rtol=1e-7)
        assert tuple(sample["spacing"]) == expected.header.get_zooms()[:3]


def test_a_folder_of_npy_pairs_opens_by_itself(tmp_path):
    data = fl.open(write_files(pairs(tmp_path), {"README": b"", "preview.png": b""}))
    assert keys(data) == ["case_0", "case_1", "case_2"]
    assert data.schema == {
        "image": fl.Field("volume", "float32", (1, 6, 7, None)),
        "label": fl.Field("volume", "uint8", (1, 6, 7, None)),
    }
    for sample in (data[2], pickle.loads(pickle.dumps(data))[2]):
        np.testing.assert_array_equal(sample["image"], np.load(tmp_path / "case_2_x.npy"))
        np.testing.assert_array_equal(sample["label"], np.load(tmp_path / "case_2_y.npy"))
    data[2]["image"][:] = 0
    assert data[2]["image"].any()
    assert [part.shape[-1] for part in next(iter(fl.Loader(data, 3)))["label"]] == [8, 9, 10]
    assert "volumes" in run([sys.executable, "-m", "feedline", "inspect", tmp_path]).stdout


@pytest.mark.parametrize(
    ("image", "label", "patterns"),
    [
        ("{}/imaging.nii.gz", "{}/segmentation.nii.gz", None),
        ("{}/image.nii", "{}/label.nii", None),
        ("{}_x.nii", "{}_y.NII", None),
        ("images/{}.nii", "labels/{}.nii.gz", None),
        ("ct/{}.nii", "masks/{}-mask.nii", {"image": "ct/*.nii", "label": "masks/*-mask.nii"}),
        ("{}.nii", "{}_seg.nii", {"image": "*.nii", "label": "*_seg.nii"}),
    ],
)
def test_images_are_paired_with_their_labels(tmp_path, image, label, patterns):
    for n, case in enumerate(["a", "a1", "b"]):
        files = {image: np.full((2, 3, 4), n, "i2"), label: np.full((2, 3, 4), 10 + n, "u1")}
        write_files(tmp_path, {name.format(case): nifti(array) for name, array in files.items()})
    data = fl.open(tmp_path, patterns=patterns)
    assert keys(data) == ["a", "a1", "b"]
    assert [(s["image"].max(), s["label"].max()) for s in data] == [(0, 10), (1, 11), (2, 12)]


def test_archives_give_a_field_for_each_array(tmp_path):
    arrays = {"x": values(1, 4, 5, 6), "y": values(4, 5, 6, dtype="u1"), "age": np.array(61)}
    files = {"a.npz": npz(**arrays), "b.npz": npz(np.savez_compressed, **arrays)}
    batch = next(iter(fl.Loader(fl.open(write_files(tmp_path, files)), 2)))
    assert list(batch) == ["image", "label", "age"]
    for found, expected in zip(batch.values(), arrays.values(), strict=True):
        np.testing.assert_array_equal(found, [expected, expected])


def test_stray_files_beside_archives_are_told_and_change_no_field(tmp_path, caplog):
    whole = {"x": GOOD, "y": GOOD}
    files = {"a.npz": npz(**whole), "b.npz": npz(**whole), "c.npz": npz(**whole, meta=GOOD)}
    write_files(tmp_path, files | {"mean.npy": npy(GOOD), "stats.npz": npz(a=GOOD, b=GOOD)})
    assert [list(sample) for sample in fl.open(tmp_path)] == [["image", "label"]] * 3
    assert "were skipped: 2, the first being mean.npy" in caplog.text
    assert "all that is read: 1, the first being c.npz" in caplog.text
    write_files(tmp_path, {f"{name}.npz": npz(x=GOOD) for name in "defg"})
    with pytest.raises(fl.SourceError, match=r'd\.npz has no array "y"'):
        fl.open(tmp_path)
    assert keys(fl.open(tmp_path, skip_incomplete=True)) == list(files)


def test_array_files_are_not_taken_for_volumes_on_a_guess(tmp_path):
    write_files(tmp_path, {"cat/1.jpg": b"?", "cat/1.npy": npy(GOOD), "cat/1-b.npy": npy(GOOD)})
    assert keys(fl.open(tmp_path)) == ["cat/1.jpg"]
    assert len(fl.open(tmp_path / "cat/1.npy")) == len(GOOD)
    assert keys(fl.open(tmp_path / "cat/1.npy", format="volumes")) == ["1.npy"]


def test_volumes_may_differ_in_type(tmp_path):
    files = {"a.nii": nifti(values(4, 4, 4, dtype="i2")), "b.nii": nifti(values(4, 4, 4))}
    data = fl.open(write_files(tmp_path, files))
    assert data.schema["image"] == fl.Field("volume", None, (4, 4, 4))
    first, second = next(iter(fl.Loader(data.map(ops.Cast("float32")), 2)))["image"]
    np.testing.assert_array_equal(first, second)


def test_a_volume_without_its_label_is_named(tmp_path, caplog):
    (pairs(tmp_path) / "case_1_y.npy").unlink()
    with pytest.raises(fl.SourceError, match=r"case_1_x\.npy has no label"):
        fl.open(tmp_path)
    assert keys(fl.open(tmp_path, skip_incomplete=True)) == ["case_0", "case_2"]
    assert "incomplete cases were skipped: 1, the first being case_1_x.npy" in caplog.text
    assert list(fl.open(tmp_path, patterns={"image": "*_x.npy"})[1]) == ["image"]
    inspect = [sys.executable, "-m", "feedline", "inspect", tmp_path]
    assert "has no label" in run(inspect, code=2).stderr
    assert "samples  2" in run([*inspect, "--skip-incomplete"]).stdout
    assert "samples  3" in run([*inspect, "--pattern", "ct=*_x.npy"]).stdout
    (tmp_path / "case_0_x.npy").unlink()
    with pytest.raises(fl.SourceError, match=r"case_0_y\.npy has no image"):
        fl.open(tmp_path)


GOOD = values(1, 6, 7, 9, dtype="u1")
BAD_FILES = {
    "the shapes differ": ("npy", npy(GOOD[..., :8])),
    "shorter than its header says": ("npy", npy(GOOD)[:-1]),
    "it unpacks to fewer": ("npy", gzip.compress(npy(GOOD)[:-1])),
    "object array, which is pickled": ("npy", npy(np.array([{}, None]))),
    "object array": ("npz", npz(label=np.array([{}]))),
    "holds records": ("npy", npy(np.zeros(3, "f4,i4"))),
    "no integer, float or bool": ("npy", npy(GOOD.astype("c8"))),
    "not a .npy file": ("npy", b"version https://git-lfs.github.com/spec/v1\n"),
    "truncated": ("npy", b""),
    "not an .npz archive": ("npz", npz(label=GOOD)[:-30]),
    'no array "label"': ("npz", npz(a=GOOD, b=GOOD)),
    "not a NIfTI file": ("nii", bytes(400)),
    "needs 746 bytes": ("nii", nifti(GOOD[0])[:-5]),
    "damaged": ("nii.gz", gzip.compress(nifti(GOOD[0]))[:-8] + bytes(8)),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_is_named_and_can_be_replaced(tmp_path, problem):
    (pairs(tmp_path) / "case_1_y.npy").unlink()
    extension, contents = BAD_FILES[problem]
    data = fl.open(write_files(tmp_path, {f"case_1_y.{extension}": contents}))
    for dataset in (data, data.map(ops.RandomVolumeCrop(4))):
        with pytest.raises(fl.SampleError, match=rf"case_1_y\.{extension}: .*{problem}") as caught:
            list(fl.Loader(dataset, 1))
        assert (caught.value.key, caught.value.op) == ("case_1", "read")
        batch = next(iter(fl.Loader(dataset, 3, on_error="replace")))
        assert batch.valid.tolist() == [True, False, True]


def test_bad_headers_are_told_at_once(tmp_path, caplog):
    fl.open(write_files(pairs(tmp_path / "some"), {"case_1_x.npy": npy(GOOD)[:-1]}))
    assert "case_1_x.npy: it is shorter than its header says" in caplog.text
    with pytest.raises(fl.SourceError, match=r"a\.npy: it is an object array"):
        fl.open(write_files(tmp_path / "all", {"a.npy": npy(np.array([None]))}))


def test_a_wrong_checksum_in_an_archive_is_found(tmp_path):
    contents = npz(np.savez_compressed, x=GOOD)
    checksum = zipfile.ZipFile(io.BytesIO(contents)).infolist()[0].CRC.to_bytes(4, "little")
    with pytest.raises(fl.SampleError, match="checksum"):
        fl.open(write_files(tmp_path, {"a.npz": contents.replace(checksum, bytes(4))}))[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patterns": {"image": "*_x.npy", "label": "y.npy"}}, "same number of"),
        ({"patterns": {}}, "a pattern of its own"),
        ({"patterns": "*.npy"}, "must be a dict"),
        ({"patterns": {"image": "*.nii"}}, "for a path such as case_0_x.npy"),
        ({"classes": ["a"]}, "option of the image_folder format"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(fl.Error, match=message):
        fl.open(pairs(tmp_path), **options)


SEEDS = {"a.npy": npy(GOOD), "a.nii": nifti(GOOD[0]), "a.npz": npz(x=GOOD, y=GOOD)}
SEEDS |= {"b.nii": nifti(GOOD[0], 2, ">", (2, 1)), "b.npz": npz(np.savez_compressed, x=GOOD)}


@given(st.sampled_from(list(SEEDS)), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255))))
def test_any_damage_gives_an_error_or_an_array(tmp_path_factory, name, changes):
    contents = bytearray(SEEDS[name])
    for place, byte in changes:
        contents[-place if "npz" in name and byte % 2 else place] = byte
    folder = write_files(tmp_path_factory.mktemp("damaged"), {name: contents})
    message = ""
    try:
        assert fl.open(folder)[0]
    except fl.Error as error:
        message = str(error)
    assert "panicked" not in message


def test_a_file_that_changes_is_read_afresh_or_refused(tmp_path):
    data = fl.open(pairs(tmp_path))
    path = tmp_path / "case_0_x.npy"
    whole = data[0]["image"]
    os.truncate(path, 200)
    with pytest.raises(fl.SampleError, match=r"case_0_x\.npy: it is shorter than its header"):
        data[0]
    path.write_bytes(npy(whole + 1))
    np.testing.assert_array_equal(data[0]["image"], whole + 1)
    path.write_bytes(npy(whole.astype("f8")))
    with pytest.raises(fl.SampleError, match="open it again"):
        data[0]


def test_files_that_shrink_in_the_middle_of_a_read_do_not_kill_the_process(tmp_path):
    source = """
        import faulthandler
        np.save("a.npy", np.ones((64, 256, 256), "f4"))
        whole, data, done = open("a.npy", "rb").read(), fl.open("."), threading.Event()
        data[0]
        faulthandler.enable()  # Its handler goes in front of Feedline's.

        def shrink_and_mend():
            while not done.wait(0.003):
                open("b", "wb").write(whole)
                os.replace("b", "a.npy")
                time.sleep(0.003)
                os.truncate("a.npy", 5000)

        threading.Thread(target=shrink_and_mend, daemon=True).start()
        caught = 0
        while caught < 10:
            try:
                assert data.map(fl.ops.RandomVolumeFlip())[0]["image"].all()
            except fl.SampleError as error:
                assert "a.npy" in str(error)
                caught += "while it was being read" in str(error)
        done.set()
    """
    run(script(source), cwd=tmp_path)


def test_a_file_that_is_written_to_in_the_middle_of_a_read_is_an_error(tmp_path):
    source = """
        np.save("a.npy", np.ones((64, 256, 256), "f4"))
        data, done = fl.open("."), threading.Event()

        def write():
            with open("a.npy", "r+b") as file:
                while not done.wait(0.002):
                    os.pwrite(file.fileno(), bytes(4), 1000)

        threading.Thread(target=write, daemon=True).start()
        try:
            while data[0]:
                pass
        finally:
            done.set()
    """
    assert "a.npy: it was written to" in run(script(source), code=1, cwd=tmp_path).stderr


def test_a_bus_error_in_other_memory_goes_to_the_handler_that_was_there(tmp_path):
    source = """
        import faulthandler
        faulthandler.enable()
        np.save("a.npy", np.ones((64, 64, 64)))
        fl.open(".")[0]
        other = np.load("a.npy", mmap_mode="r")
        os.truncate("a.npy", 200)
        other.sum()
    """
    assert "Bus error" in run(script(source), code=-signal.SIGBUS, cwd=tmp_path).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's count of bytes read")
def test_a_crop_reads_only_its_own_pages(tmp_path):
    def bytes_read_for(dataset):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = psutil.Process().io_counters().read_bytes
        dataset[0]
        return psutil.Process().io_counters().read_bytes - before

    path = write_files(tmp_path, {"a.npy": npy(np.ones((128, 256, 256), "f4"))}) / "a.npy"
    if bytes_read_for(fl.open(tmp_path)) < path.stat().st_size / 2:
        pytest.skip("this file system keeps its files in memory")
    # Sixteen planes have sixteen rows of 1 kB each, and the header is read again.
    assert bytes_read_for(fl.open(tmp_path).map(ops.RandomVolumeCrop(16))) < 1 << 20
