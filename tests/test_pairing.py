"""patterns=, and folders whose files belong together."""

import ast
import gzip
import io
import json
import pickle
import re
import sys

import nibabel
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from cache_support import counts
from feedline import ops
from media_support import video_file, voice
from support import encode, frozen, keys, noise, run, write_files

PATTERNS = {"image": "images/*.png", "mask": "masks/*_mask.png", "caption": "captions/*.txt"}


def png(number):
    return encode(Image.new("L", (4, 3), number), "PNG")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def named(root, *names):
    """Each file holds its own path."""
    return write_files(root, {name: name.encode() for name in names})


def paths_in(data):
    def text(value):
        return value if isinstance(value, str) else value.decode()

    return [tuple(map(text, sample.values())) for sample in data]


def segmented(root, count=12):
    for n in range(count):
        files = {f"images/{n}.png": png(n), f"masks/{n}_mask.png": png(100 + n)}
        write_files(root, files | {f"captions/{n}.txt": f"number {n}\n".encode()})
    return root


@pytest.fixture(params=["local", "bucket"])
def opener(request, tmp_path):
    """Opens a folder where it is, or a copy of it in a bucket."""
    if request.param == "local":
        return fl.open
    s3 = request.getfixturevalue("s3")

    def open_copy(root, **options):
        url = s3.upload(root, f"pairing/{tmp_path.name}")
        return fl.open(url, storage_options=s3.options(), **options)

    return open_copy


def test_images_get_their_own_masks_and_captions(tmp_path, opener):
    data = opener(segmented(tmp_path, 120), patterns=PATTERNS)
    assert keys(data) == sorted(map(str, range(120)))
    assert [field.kind for field in data.schema.values()] == ["encoded_image"] * 2 + ["text"]
    decoded = data.map(ops.DecodeImage(), ops.DecodeImage("INDEX", field="mask"))
    (batch,) = fl.Loader(decoded, 120)
    numbers = list(map(int, keys(data)))
    assert batch["image"][:, 0, 0, 0].tolist() == numbers
    assert batch["mask"][:, 0, 0].tolist() == [100 + n for n in numbers]
    assert batch["caption"] == [f"number {n}" for n in numbers]


@pytest.mark.parametrize(
    ("patterns", "pairs"),
    [
        (("*.png", "*_mask.png"), {"1": ("1.png", "1_mask.png"), "10": ("10.png", "10_mask.png")}),
        (("*.*", "*.txt"), {"a": ("a.jpg", "a.txt"), "b.1": ("b.1.PNG", "b.1.txt")}),
        (("*.{jpg,png}", "*_m.*"), {"a": ("a.jpg", "a_m.png"), "b": ("b.png", "b_m.gif")}),
        (("i/*.*", "m/*.png"), {"a": ("i/a.jpg", "m/a.png"), "b": ("i/b.webp", "m/b.png")}),
        (("i/*", "m/*"), {"a": ("i/a.jpg", "m/a.png")}),
        (("i/*", "t/*.txt"), {"a": ("i/a.jpg", "t/a.jpg.txt")}),
        (("*/i/*.jpg", "*/m/*.png"), {f"{d}/1": (f"{d}/i/1.jpg", f"{d}/m/1.png") for d in "ab"}),
        (
            ("i/**/*.jpg", "m/**/*.png"),
            {"1": ("i/1.jpg", "m/1.png"), "a/b/1": ("i/a/b/1.jpg", "m/a/b/1.png")},
        ),
        (("i/**/*.jpg", "m/*.png"), {"1": ("i/a/1.jpg", "m/1.png")}),
        (("{a,b}/*.jpg", "{a,b}/*.png"), {f"{d}/1": (f"{d}/1.jpg", f"{d}/1.png") for d in "ab"}),
        (("x[0-9]?.jpg", "y*.png"), {"12": ("x12.jpg", "y12.png"), "22": ("x22.jpg", "y22.png")}),
        (("*/image.*", "*/mask.*"), {"c": ("c/image.jpg", "c/mask.png")}),
        (("./a[[]1]/*.jpg", "(b)+/*.png"), {"é 1": ("a[1]/é 1.jpg", "(b)+/é 1.png")}),
        (
            ("*.png", "*_mask.png"),
            {"a": ("a.png", "a_mask.png"), "b_mask": ("b_mask.png", "b_mask_mask.png")},
        ),
    ],
)
def test_wildcards(tmp_path, patterns, pairs):
    named(tmp_path, *(name for pair in pairs.values() for name in pair))
    data = fl.open(tmp_path, patterns=dict(zip("xy", patterns, strict=True)))
    assert dict(zip(keys(data), paths_in(data), strict=True)) == pairs


@given(st.sets(st.text("ab01_.- ", min_size=1, max_size=4), min_size=1, max_size=8))
def test_any_names_pair_rightly(tmp_path_factory, stems):
    pairs = {(f"n{stem}.png", f"n{stem}_mask.png", f"t/n{stem}.txt") for stem in stems}
    root = named(tmp_path_factory.mktemp("names"), *(name for pair in pairs for name in pair))
    data = fl.open(root, patterns={"image": "*.png", "mask": "*_mask.png", "text": "t/*.txt"})
    assert set(paths_in(data)) == pairs


def test_each_kind_of_file_gives_its_value(tmp_path, opener):
    sound = io.BytesIO()
    video = video_file(4)
    soundfile.write(sound, voice(400), 8000, format="FLAC")
    document = {"tags": ["é", 1.5], "id": 2**53 + 1}
    for n in "01":
        files = {"flac": sound.getvalue(), "mp4": video, "npy": npy(noise(5, 7, seed=int(n)) / 2)}
        files |= {"json": json.dumps(document).encode("utf-8-sig"), "bin": b"\xff\0"}
        write_files(tmp_path, {f"{n}.{extension}": own for extension, own in files.items()})
    fields = {"audio": "flac", "video": "mp4", "depth": "npy", "meta": "json", "raw": "bin"}
    data = opener(tmp_path, patterns={field: f"*.{own}" for field, own in fields.items()})
    assert data.schema["depth"] == fl.Field("array", "float64", (5, 7))
    sample = data.map(ops.DecodeAudio(field="audio"), fl.video.DecodeVideo(2))[1]
    np.testing.assert_array_equal(sample["depth"], np.load(tmp_path / "1.npy"), strict=True)
    np.testing.assert_allclose(sample["audio"], soundfile.read(tmp_path / "1.flac")[0], atol=1e-6)
    assert (sample["meta"], sample["raw"]) == (document, b"\xff\0")
    assert sample["video"].shape == (2, 48, 64, 3)


def test_volumes_are_paired_with_other_files(tmp_path, opener):
    for n, ending in enumerate([".nii", ".nii.gz"]):
        volume = nibabel.Nifti1Image(noise(3, 4, 5 + n, seed=n), np.diag([1, 2, 3, 1]))
        contents = gzip.compress(volume.to_bytes()) if n else volume.to_bytes()
        write_files(tmp_path, {f"c{n}/ct{ending}": contents, f"c{n}/report.txt": b"case %d" % n})
    data = opener(tmp_path, patterns={"report": "*/report.txt", "image": "*/ct.nii*"})
    assert (keys(data), data.schema["image"].kind) == (["c0", "c1"], "volume")
    expected = np.asarray(nibabel.load(tmp_path / "c1/ct.nii.gz").dataobj)
    np.testing.assert_array_equal(data[1]["image"], expected)
    assert (data[1]["report"], data[1]["spacing"].tolist()) == ("case 1", [1, 2, 3])
    assert data.map(ops.RandomVolumeCrop(2))[0]["image"].shape == (2, 2, 2)


@pytest.mark.parametrize(
    ("pattern", "key"), [("{}/*.npy", "a.b"), ("{}/*", "a.b.npy"), ("{}/*.*", "a.b/npy")]
)
def test_the_keys_of_volumes_have_all_that_the_wildcards_match(tmp_path, pattern, key):
    write_files(tmp_path, {f"{folder}/a.b.npy": npy(noise(2, 2, 2)) for folder in "xy"})
    assert keys(fl.open(tmp_path, patterns={own: pattern.format(own) for own in "xy"})) == [key]


def test_captions_are_utf8_or_have_a_bom_or_an_encoding(tmp_path):
    text = "猫\n二行目 "
    files = {"0.txt": f"{text}\r\n".encode("utf-8-sig"), "1.txt": f"{text}\n".encode("utf-16")}
    files |= {"2.txt": text.encode(), "3.txt": f"a\n{text}".encode("shift_jis")}
    files |= {"4.txt": "plain".encode("utf-16-le")}
    data = fl.open(write_files(tmp_path, files), patterns={"caption": "*.txt"})
    assert [data[n]["caption"] for n in range(3)] == [text] * 3
    for index, line in [(3, 2), (4, 1)]:
        with pytest.raises(fl.SampleError, match=rf"{index}\.txt: line {line} .*encoding="):
            data[index]
    data = fl.open(tmp_path, patterns={"caption": "*.txt"}, encoding="shift_jis")
    assert data[3]["caption"] == f"a\n{text}"


def test_yolo_labels(tmp_path, opener):
    files = {f"images/train/{n}.jpg": png(n) for n in range(3)}
    files |= {"labels/train/0.txt": b"0 0.5 0.5 0.1 0.2\n", "labels/train/1.txt": b""}
    write_files(tmp_path, files | {"labels/train/classes.txt": b"cat\n"})
    patterns = {"image": "images/*/*.jpg", "label": "labels/*/*.txt"}
    with pytest.raises(
        fl.SourceError, match=r"2\.jpg has no label file labels/train/2\.txt.*backg"
    ):
        opener(tmp_path, patterns=patterns)
    data = opener(tmp_path, patterns=patterns, skip_incomplete=True)
    assert [sample["label"] for sample in data] == ["0 0.5 0.5 0.1 0.2", ""]


def test_a_missing_or_a_second_partner_is_named(tmp_path, caplog):
    (segmented(tmp_path, 3) / "masks/1_mask.png").unlink()
    problem = r"images/1\.png has no mask file masks/1_mask\.png \(1 of 3.*skip_incomplete=True"
    with pytest.raises(fl.SourceError, match=problem):
        fl.open(tmp_path, patterns=PATTERNS)
    assert keys(fl.open(tmp_path, patterns=PATTERNS, skip_incomplete=True)) == ["0", "2"]
    assert "incomplete samples were skipped: 1, the first being images/1.png" in caplog.text
    write_files(tmp_path, {"images/0.jpg": png(0)})
    with pytest.raises(fl.SourceError, match=r"0\.jpg and .*0\.png are both the image"):
        fl.open(tmp_path, patterns=PATTERNS | {"image": "images/*.*"}, skip_incomplete=True)
    fl.open(tmp_path, patterns=PATTERNS, skip_incomplete=True)
    assert "match no pattern were skipped: 1, the first being images/0.jpg" in caplog.text


@pytest.mark.parametrize(
    ("source", "options", "problem"),
    [
        ("", {"patterns": PATTERNS | {"mask": "labels/*.png"}}, r'matches "labels/\*.png"'),
        ("", {"patterns": PATTERNS | {"mask": "*/*_mask.png"}}, "same number of"),
        ("", {"patterns": {"file": "*/0.*"}}, "different kinds of files"),
        ("", {"classes": ["images"]}, "classes= is an option"),
        ("", {"format": "image_folder"}, "leave out format="),
        ("", {"watch": True}, "cannot be watched"),
        ("*", {}, "not a glob"),
        ("images/0.png", {}, "requires a folder"),
        ("nowhere", {}, "does not exist"),
    ],
)
def test_wrong_options_are_refused(tmp_path, source, options, problem):
    with pytest.raises(fl.Error, match=problem):
        fl.open(segmented(tmp_path, 2) / source, **{"patterns": PATTERNS} | options)


def test_columns_read_no_other_files(tmp_path):
    data = fl.open(segmented(tmp_path, 2), patterns=PATTERNS, columns=["caption", "mask"])
    (tmp_path / "images/1.png").unlink()
    assert list(data[1].items()) == [("caption", "number 1"), ("mask", png(101))]
    (tmp_path / "masks/1_mask.png").unlink()
    with pytest.raises(fl.SampleError, match=r"1_mask\.png: No such file"):
        data[1]
    options = {"where": "caption == 'number 2'"}
    assert keys(fl.open(segmented(tmp_path, 3), patterns=PATTERNS, **options)) == ["2"]


def test_an_edited_file_is_not_served_from_a_cache(tmp_path, opener):
    root = segmented(tmp_path / "data", 5)

    def cached():
        data = opener(root, patterns=PATTERNS)
        transforms = ops.DecodeImage(), ops.DecodeImage("INDEX", field="mask")
        return data.map(*transforms).cache(dir=tmp_path / "cache")

    assert [counts(cached()) for _ in range(2)] == [(0, 5), (5, 0)]
    write_files(root, {"captions/1.txt": b"edited 1\n", "masks/2_mask.png": png(7)})
    data = cached()
    assert counts(data) == (3, 2)
    assert (data[1]["caption"], data[2]["mask"].max()) == ("edited 1", 7)


def test_pickles_processes_states_mirrors_and_packs(tmp_path):
    root = segmented(tmp_path / "data")
    mirror = segmented(tmp_path / "mirror")
    data = fl.open(root, patterns=PATTERNS)
    expected = list(map(frozen, fl.Loader(data, 4, shuffle=True)))
    first = fl.Loader(pickle.loads(pickle.dumps(data)), 4, shuffle=True)
    assert frozen(next(iter(first))) == expected[0]
    mirrored = fl.open(root, patterns=PATTERNS, mirrors=[mirror])
    with fl.Loader(data.map(dict), 4, shuffle=True, executor="process") as loader:
        assert list(map(frozen, loader)) == expected
    fl.pack(data, tmp_path / "packed")
    packed = fl.open(tmp_path / "packed")
    assert packed.schema == data.schema
    assert dict(zip(keys(packed), packed, strict=True)) == dict(zip(keys(data), data, strict=True))
    assert len(fl.open([root, mirror], patterns=PATTERNS)) == 24
    (root / "masks/3_mask.png").unlink()
    resumed = fl.Loader(mirrored, 4, shuffle=True)
    resumed.load_state_dict(first.state_dict())
    assert list(map(frozen, resumed)) == expected[1:]


def test_check_finds_a_bad_mask(tmp_path):
    write_files(segmented(tmp_path, 3), {"masks/1_mask.png": png(1)[:30]})
    flags = [f"--pattern={field}={pattern}" for field, pattern in PATTERNS.items()]
    done = run([sys.executable, "-m", "feedline", "check", tmp_path, *flags, "--json"], code=1)
    assert [bad["key"] for bad in json.loads(done.stdout)["bad"]] == ["1"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("images/{}.png", "masks/{}_mask.png"),
        ("images/{}.jpg", "labels/{}.txt"),
        ("images/train/{}.jpg", "labels/train/{}.txt"),
        ("set/Images/img_{}.jpg", "set/Annotations/ann_{}.png"),
        ("JPEGImages/2007_{}.jpg", "SegmentationClass/2007_{}.png"),
        ("leftImg8bit/bonn/{}_leftImg8bit.png", "gtFine/bonn/{}_gtFine_labelIds.png"),
        ("input/{}.png", "target/{}.png"),
        ("LR/{}x2.png", "HR/{}.png"),
        ("low/{}.png", "high/{}.png"),
        ("hazy/{}.png", "GT/{}.png"),
        ("data/{}.png", "label/{}.png"),
        ("cars/{}.jpg", "cars_masks/{}_mask.gif"),
        ("CXR_png/{}.png", "masks/{}_mask.png"),
        ("case{}/images/0.png", "case{}/masks/0.png"),
        ("noisy/p{}.wav", "clean/p{}.wav"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("image-{}.tif", "label-{}.tif"),
        ("benign/b ({}).png", "benign/b ({})_mask.png"),
        ("case{}/image.png", "case{}/mask.png"),
    ],
)
def test_inputs_and_targets_are_refused_with_the_patterns_that_pair_them(tmp_path, first, second):
    pairs = {(first.format(n), second.format(n)) for n in range(12)}
    named(tmp_path, *(name for pair in pairs for name in pair))
    for source in [tmp_path, tmp_path / "**/*"]:
        with pytest.raises(fl.SourceError, match="To pair them by name") as caught:
            fl.open(source)
        advice = re.search(r"pass patterns=(\{.*?\"\})[. ]", str(caught.value))
        assert set(paths_in(fl.open(tmp_path, patterns=ast.literal_eval(advice[1])))) == pairs


def test_the_advice_for_voc_in_a_bucket_too(tmp_path, opener):
    files = [f"JPEGImages/{n}.jpg" for n in range(9)] + [f"Annotations/{n}.xml" for n in range(9)]
    files += [f"Segmentation{kind}/{n}.png" for kind in ("Class", "Object") for n in range(3)]
    with pytest.raises(fl.SourceError) as caught:
        opener(named(tmp_path, *files, "ImageSets/Main/all.txt"))
    patterns = '{"image": "JPEGImages/*.jpg", "mask": "SegmentationClass/*.png"}'
    assert f"patterns={patterns}, and skip_incomplete=True" in str(caught.value)
    assert len(opener(tmp_path, classes=["JPEGImages", "SegmentationClass"])) == 12


def test_images_and_masks_are_no_classes_even_if_their_names_differ(tmp_path):
    with pytest.raises(fl.SourceError, match="adapt patterns="):
        fl.open(named(tmp_path, "images/a.png", "images/b.png", "masks/1.png", "masks/2.png"))


@pytest.mark.parametrize(
    "classes",
    [
        ["cat", "dog"],
        ["mask", "no_mask"],
        ["masks", "no_masks"],
        ["with_mask", "without_mask"],
        ["face", "face_mask"],
        ["mask", "normal"],
        ["mask_images", "plain_images"],
        ["gloves", "helmets", "masks"],
        ["down", "left", "right", "up"],
        ["high", "low", "medium"],
        ["bird", "car", "dog", "image", "label", "target"],
    ],
    ids="+".join,
)
def test_real_classes_may_share_the_names_of_their_files(tmp_path, classes):
    named(tmp_path, *(f"{name}/{n}.jpg" for name in classes for n in range(5)))
    assert fl.open(tmp_path).classes == fl.open(tmp_path / "*/*.jpg").classes == classes


def test_one_name_that_looks_like_a_mask_is_a_sample(tmp_path):
    names = ["face.png", "face_mask.png", *(f"{n}.png" for n in range(9))]
    assert len(fl.open(named(tmp_path, *names))) == 11
