"""What pack writes: other tools read it, and it comes back to the bit."""

import io
import json
import pickle
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import unquote

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import feedline as fl
from feedline import ops
from pack_support import FORMATS, all_files, by_key, exactly, ids, manifest, table
from shards import write_shards
from support import Items, examples, frozen, keys, pillow_pixels, write_files

LAYOUTS = [(format, None) for format in FORMATS] + [
    ("tar", "gzip"),
    ("tar", "zstd"),
    ("tfrecord", "gzip"),
    ("parquet", "zstd"),
    ("parquet", "snappy"),
    ("parquet", "gzip"),
    ("parquet", "lz4"),
    ("arrow", "lz4"),
    ("arrow", "zstd"),
]
DTYPES = st.sampled_from(["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
NAMES = st.sampled_from(["a", "bytes", "path", "$array", "é"])


def numbers_of(dtype, shape):
    """A NaN's payload is not kept within JSON."""
    return arrays.arrays(dtype, shape).map(
        lambda own: np.where(own == own, own, np.nan).astype(dtype) if dtype[0] == "f" else own
    )


def shaped(dtype, dims):
    return st.tuples(*(st.integers(0, 3) if dim is None else st.just(dim) for dim in dims)).flatmap(
        lambda shape: numbers_of(dtype, shape)
    )


def structs(parts):
    return st.fixed_dictionaries(dict(parts)).map(lambda own: {name: own[name] for name in parts})


# Each draw is itself a strategy, for the values of one field.
TYPES = st.recursive(
    st.sampled_from([st.text(max_size=5), st.binary(max_size=5), st.none(), st.integers(-5, 2**62)])
    | st.builds(shaped, DTYPES, st.lists(st.none() | st.integers(0, 3), max_size=3)),
    lambda inner: (
        inner.map(lambda own: st.lists(own, max_size=3))
        | st.dictionaries(NAMES, inner, max_size=3).map(structs)
        | inner.map(lambda own: own | st.none())
        | st.builds(lambda a, b: a | b, inner, inner)
    ),
    max_leaves=4,
)


class Rows(list):
    pass


@pytest.mark.heavy
@pytest.mark.parametrize("format", FORMATS)
@examples(80)
@given(data=st.data())
def test_any_values_come_back_under_any_partitioning(format, data):
    names = data.draw(
        st.lists(
            st.sampled_from(["x", "json", "Big Name", "txt", "a.b", "null", "jpg"]),
            min_size=1,
            max_size=3,
            unique=True,
        )
    )
    fields = {name: data.draw(TYPES) for name in names} | {"by": st.integers(0, 4) | st.none()}
    rows = data.draw(st.lists(structs(fields), min_size=1, max_size=8))
    options = {
        "by": data.draw(st.sampled_from(["size", "hash", "hash:by", "range:by", "directory:by"])),
        "compression": data.draw(st.sampled_from([own for of, own in LAYOUTS if of == format])),
        "column_groups": data.draw(st.sampled_from([None, {"first": names[:1]}])),
        "shards": data.draw(st.integers(1, 3)),
    }
    with tempfile.TemporaryDirectory() as folder:
        fl.pack(fl.from_python(Rows(rows)), folder, format, **options)
        assert by_key(fl.open(folder)) == {str(at): exactly(row) for at, row in enumerate(rows)}
        batched = [own for batch in fl.Loader(fl.open(folder), 3) for own in batch[names[0]]]
        assert len(batched) == len(rows)
        fl.reshard(folder, data.draw(st.integers(1, 4)))
        assert by_key(fl.open(folder)) == {str(at): exactly(row) for at, row in enumerate(rows)}
        if format in ("parquet", "arrow"):
            paths = [
                f"{folder}/{own['files'][0]['path']}" for own in manifest(Path(folder))["shards"]
            ]
            assert pa.dataset.dataset(paths, format=format).to_table().num_rows == len(rows)


@pytest.mark.parametrize(("format", "compression"), LAYOUTS)
def test_shards_of_many_blocks_come_back_in_order(tmp_path, format, compression):
    source = table(700, size=14_000)
    report = fl.pack(source, tmp_path, format, shards=2, compression=compression)
    packed = fl.open(tmp_path)
    assert (report["samples"], report["shards"], packed.revision) == (700, 2, 1)
    assert packed.schema == source.schema
    assert keys(packed) == keys(source)
    assert [frozen(own) for own in fl.Loader(packed, 50)] == [
        frozen(own) for own in fl.Loader(source, 50)
    ]
    # Without the manifest, the shards are ordinary files.
    assert len(fl.open([tmp_path / name for name in report["files"]])) == 700


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_folder_keeps_its_keys_classes_and_random_values(tmp_path, photos, format):
    source = fl.open(photos)
    fl.pack(photos, tmp_path, format, shards=3)
    packed = fl.open(tmp_path)
    assert (by_key(packed), packed.classes, packed.schema) == (
        by_key(source),
        source.classes,
        source.schema,
    )
    recipe = fl.recipes.imagenet_train(32)
    assert by_key(packed.map(recipe)) == by_key(source.map(recipe))
    halves = {"a": 0.5, "b": 0.5}
    assert set(keys(packed.split(halves)["a"])) == set(keys(source.split(halves)["a"]))


def test_a_part_splits_alike_after_zipping_packing_and_appending(tmp_path):
    halves = {"a": 0.5, "b": 0.5}
    part = fl.from_arrays({"n": np.arange(400)}).split(halves)["a"]
    expected = set(keys(part.split(halves)["b"]))
    assert 70 < len(expected) < 130
    zipped = fl.zip([part, fl.from_arrays({"m": np.arange(len(part))})])
    assert set(keys(zipped.split(halves)["b"])) == expected
    fl.pack(part, tmp_path)
    assert set(keys(fl.open(tmp_path).split(halves)["b"])) == expected
    fl.pack(fl.from_arrays({"n": np.arange(9)}), tmp_path, append=True, key_prefix="new/")
    after = keys(fl.open(tmp_path).split(halves)["b"])
    assert {key for key in after if not key.startswith("new/")} == expected


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_webdataset_reads_and_decodes_the_tars(tmp_path, photos, compression):
    extra = {
        "caption": [f"é {n}" for n in range(24)],
        "box": np.arange(96, dtype="f4").reshape(24, 4),
    }
    source = fl.zip(
        [fl.open(photos), fl.from_arrays(extra | {"json": [{"n": [n]} for n in range(24)]})]
    )
    report = fl.pack(source, tmp_path, shards=2, compression=compression, key_prefix="long/" * 30)
    paths = [str(tmp_path / name) for name in report["files"]]
    read = list(webdataset.WebDataset(paths, shardshuffle=False).decode("rgb8"))
    assert len(read) == 24
    for sample in read:
        own = source.get(unquote(sample["__key__"]).removeprefix("long/" * 30))
        assert np.array_equal(sample["image.jpg"], pillow_pixels(own["image"]))
        assert np.array_equal(sample["box.npy"], own["box"])
        assert [sample[name] for name in ("label.cls", "caption.txt", "json")] == [
            own["label"],
            own["caption"],
            own["json"],
        ]


def test_a_webdataset_keeps_its_members_names(tmp_path):
    source = write_shards(tmp_path / "from", "tar", [5])
    [name] = fl.pack(source, tmp_path / "to")["files"]
    with tarfile.open(next(source.iterdir())) as old, tarfile.open(tmp_path / "to" / name) as new:
        assert new.getnames() == old.getnames()


@pytest.mark.parametrize(
    ("format", "compression"), [own for own in LAYOUTS if own[0] in ("parquet", "arrow")]
)
def test_pyarrow_reads_the_folder(tmp_path, format, compression):
    rows = [
        {
            "n": n,
            "text": None if n == 3 else f"t{n}",
            "tokens": np.arange(n, dtype="i4"),
            "grid": np.full((2, 3), n, "f4"),
            "meta": {"tags": ["a"] * n, "score": n / 2},
        }
        for n in range(9)
    ]
    fl.pack(fl.from_python(Rows(rows)), tmp_path, format, shards=2, compression=compression)
    read = pa.dataset.dataset(tmp_path, format=format).to_table().sort_by("n")
    assert read.schema.field("tokens").type == pa.list_(pa.int32())
    listed = {"tokens", "grid"}
    assert read.to_pylist() == [
        {"__key__": str(n)}
        | {name: own.tolist() if name in listed else own for name, own in row.items()}
        for n, row in enumerate(rows)
    ]


def test_the_manifest_describes_the_files(tmp_path):
    report = fl.pack(table(100), tmp_path, "parquet", shard_size="8kB")
    found = manifest(tmp_path)
    assert (found["version"], found["revision"], found["samples"], len(found["shards"])) == (
        1,
        1,
        100,
        3,
    )
    files = [file for shard in found["shards"] for file in shard["files"]]
    assert [file["path"] for file in files] == report["files"]
    assert [file["bytes"] for file in files] == [
        (tmp_path / own).stat().st_size for own in report["files"]
    ]
    assert found["bytes"] == report["bytes"] == sum(file["bytes"] for file in files)
    assert len({file["xxh3"] for file in files}) == 3
    assert sorted(path.name for path in (tmp_path / "_feedline").iterdir()) == [
        "index",
        "revisions",
    ]


def test_the_same_data_gives_the_same_shards(tmp_path):
    reports = [
        fl.pack(table(300), tmp_path / name, "parquet", shards=3, by="range:year") for name in "ab"
    ]
    a, b = ([Path(own["path"], name).read_bytes() for name in own["files"]] for own in reports)
    assert a == b


@pytest.mark.parametrize("format", FORMATS)
def test_ops_run_once_for_each_sample(tmp_path, photos, format):
    calls = []
    count = fl.pure(lambda sample: calls.append(1) or sample)
    source = fl.open(photos).map(count, ops.DecodeImage(), ops.Resize(24))
    fl.pack(source, tmp_path, format, shards=3, by="directory:label", executor="thread")
    assert len(calls) == 24
    packed = fl.open(tmp_path)
    assert by_key(packed) == by_key(source)
    assert (packed.schema["image"].kind, packed.classes) == ("image", ["cat", "dog", "owl"])


@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst", "tar"])
def test_a_selection_keeps_its_order(tmp_path, kind):
    source = fl.open(write_shards(tmp_path / "from", kind, [300, 300]))
    shuffled = source.select(np.random.default_rng(0).permutation(600)[:500])
    fl.pack(shuffled, tmp_path / "to", "arrow", shards=3)
    assert keys(fl.open(tmp_path / "to")) == keys(shuffled)
    assert by_key(fl.open(tmp_path / "to")) == by_key(shuffled)


def test_volumes_stay_volumes(tmp_path):
    for n in range(3):
        file = io.BytesIO()
        np.save(file, np.random.default_rng(n).normal(size=(1, 8 + n, 9, 10)).astype("f4"))
        write_files(tmp_path / "from", {f"case{n}.npy": file.getvalue()})
    source = fl.open(tmp_path / "from", patterns={"image": "*.npy"})
    fl.pack(source, tmp_path / "to")
    packed = fl.open(tmp_path / "to")
    crop = ops.RandomVolumeCrop((4, 4, 4))
    assert packed.schema == source.schema
    assert by_key(packed) == by_key(source)
    assert [own["image"].shape for own in packed.map(crop)] == [(1, 4, 4, 4)] * 3


@pytest.mark.parametrize("format", FORMATS)
def test_get_finds_a_record_by_its_key(tmp_path, format):
    source = table(1500, start=1000, size=8)
    fl.pack(source, tmp_path, format, shards=4, by="hash", key="id")
    packed = fl.open(tmp_path)
    for at in range(0, 1500, 37):
        assert exactly(packed.get(str(1000 + at))) == exactly(source[at])
    assert packed.map(lambda sample: {"twice": 2 * sample["id"]}).get(1007) == {"twice": 2014}
    with pytest.raises(KeyError, match="no sample has the key '5'"):
        packed.get("5")
    some = fl.concat([source[:9], packed.select([9, 4, 7])])
    assert [some.get(packed.key(at), {}).get("id") for at in (4, 5)] == [packed[4]["id"], None]
    assert some.get("3")["id"] == 1003


@pytest.mark.heavy
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("by", ["size", "hash", "range:year", "directory:kind"])
def test_appends_make_revisions_that_stay_until_gc(tmp_path, format, by):
    fl.pack(table(200), tmp_path, format, shards=3, by=by, key="id", parity=1)
    first = fl.open(tmp_path)
    pickled = pickle.dumps(first)
    for step in range(1, 7):
        report = fl.pack(table(10, start=190 + 10 * step), tmp_path, append=True, key="id")
        assert (report["revision"], report["added"], report["samples"]) == (
            step + 1,
            10,
            200 + 10 * step,
        )
        assert report["skew"]["ratio"] < 1.5 or by.startswith("directory")
    assert report["shards"] <= (12 if by == "hash" else 7)
    for revision in range(1, 8):
        assert ids(fl.open(tmp_path, revision=revision)) == list(range(190 + 10 * revision))
    assert ids(first) == ids(pickle.loads(pickled)) == list(range(200))
    (tmp_path / "notes.txt").write_text("mine")
    before = all_files(tmp_path)
    assert fl.gc(tmp_path, keep=2, dry_run=True)["removed"] == [1, 2, 3, 4, 5]
    assert all_files(tmp_path) == before
    assert fl.gc(tmp_path, keep=2)["kept"] == [6, 7]
    assert fl.verify(tmp_path, revision=6)["ok"]
    with pytest.raises(fl.SourceError, match=r"revision 5 of .* was removed by feedline gc"):
        fl.open(tmp_path, revision=5)
    with pytest.raises(fl.SourceError, match="has no revision 9; the latest is 7"):
        fl.open(tmp_path, revision=9)
    assert fl.gc(tmp_path)["removed"] == [6]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(
        ["_feedline", "notes.txt", *report["files"]]
    )
    assert fl.verify(tmp_path)["ok"]
    assert fl.open(tmp_path).get(259)["id"] == 259


def test_an_append_rewrites_nothing_until_the_skew_is_too_large(tmp_path):
    first = fl.pack(table(400), tmp_path, shards=4, key="id")["files"]
    reports = [
        fl.pack(table(34, start=400 + 34 * n), tmp_path, append=True, key="id", max_skew=1.3)
        for n in range(3)
    ]
    assert [(own["rebalanced"], own["shards"]) for own in reports] == [
        (False, 5),
        (False, 6),
        (True, 5),
    ]
    assert reports[2]["files"][:4] == first
    assert reports[2]["skew"]["ratio"] < 1.05
    nothing = fl.pack(table(5)[:0], tmp_path, append=True)
    assert (nothing["revision"], nothing["added"]) == (4, 0)


def test_an_append_must_fit(tmp_path, photos):
    fl.pack(table(20), tmp_path / "t", "parquet", by="hash", shards=2)
    fl.pack(photos, tmp_path / "p")
    before = all_files(tmp_path)
    more = table(5, start=20)

    def change(**fields):
        return more.map(fl.pure(lambda sample: sample | fields))

    for source, options, message in [
        (more, {"format": "tar"}, "cannot change format"),
        (more, {"by": "size"}, "cannot change by"),
        (more, {"shards": 3}, "cannot change shards.*feedline reshard"),
        (more, {"compression": "zstd"}, "cannot change compression"),
        (more, {"column_groups": [["id"]]}, "cannot change column_groups"),
        (change(extra=1), {}, "have the fields.*extra"),
        (change(year=0.5), {}, '"year" is int64 in the dataset.*float64'),
        (change(kind=["a"]), {}, '"kind" is text in the dataset'),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.pack(source, tmp_path / "t", append=True, key="id", **options)
    with pytest.raises(fl.ArgumentError, match="other classes"):
        fl.pack(fl.open(photos, classes=["dog"]), tmp_path / "p", append=True, key_prefix="new/")
    assert all_files(tmp_path) == before
    fl.pack(change(year=None), tmp_path / "t", append=True, key="id")
    assert fl.open(tmp_path / "t").get(22)["year"] is None


def test_a_loader_resumes_in_a_moved_copy_but_not_in_a_later_revision(tmp_path):
    fl.pack(table(90), tmp_path / "a", "parquet", shards=3, key="id")
    loader = fl.Loader(fl.open(tmp_path / "a"), 10, shuffle=True)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    rest = [frozen(own) for own in batches]
    fl.pack(table(10, start=90), (tmp_path / "a").rename(tmp_path / "b"), append=True, key="id")
    again = fl.Loader(fl.open(tmp_path / "b", revision=1), 10, shuffle=True)
    again.load_state_dict(state)
    assert [frozen(own) for own in again] == rest
    with pytest.raises(fl.StateError):
        fl.Loader(fl.open(tmp_path / "b"), 10, shuffle=True).load_state_dict(state)


def test_wrong_arguments_are_refused_and_leave_nothing(tmp_path, photos):
    data = table(5)
    images = fl.open(photos)
    for source, options, message in [
        (data, {"format": "zip"}, "format must be tar, parquet"),
        (data, {"shards": 0}, "shards must be from 1"),
        (data, {"shards": 2, "shard_size": "1MB"}, "not both"),
        (data, {"by": "range"}, "range:FIELD"),
        (data, {"by": "range:age"}, 'no field "age"'),
        (data.map(fl.pure(dict)), {"by": "hash:age"}, 'no field "age"'),
        (data, {"format": "tfrecord", "compression": "zstd"}, "must be one of.*gzip"),
        (data, {"parity": 17}, "at most 16"),
        (data, {"column_groups": {"../up": ["id"]}}, "names a folder"),
        (data, {"column_groups": [["id"], ["year", "id"]]}, "named twice"),
        (data.rename({"id": "__key__"}), {}, "need the name"),
        (data.rename({"id": "Year"}), {}, "would both be .year.cls"),
        (images.map(fl.recipes.imagenet_train()), {}, "RandomResizedCrop is random"),
        (data.map(lambda sample: sample), {}, r"fl\.pure"),
        (fl.from_arrays({"x": np.zeros((3, 2))}), {"by": "range:x"}, "one number or string"),
        (fl.from_arrays({"x": [{1}, {2}]}), {}, '"x" of .* holds a set'),
        (fl.from_arrays({"x": np.zeros(3, ml_dtypes.bfloat16)}), {}, "bfloat16"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.pack(source, tmp_path, **options)
        assert list(tmp_path.iterdir()) == []
    with pytest.raises(fl.SourceError, match="no sample to pack"):
        fl.pack(data[:0], tmp_path)


def test_bad_samples_end_it_or_are_counted(tmp_path, caplog):
    source = fl.from_python(Items(10, lambda n: 1 / (n % 4)))
    with pytest.raises(fl.SampleError, match="division by zero"):
        fl.pack(source, tmp_path)
    report = fl.pack(source, tmp_path, skip_bad=True)
    assert (report["samples"], report["skipped"], len(report["reasons"])) == (7, 3, 3)
    assert "bad samples were skipped: 3" in caplog.text
    assert keys(fl.open(tmp_path)) == list("1235679")


def test_a_manifest_that_is_damaged_or_too_new_says_so(tmp_path):
    fl.pack(table(5), tmp_path / "inner")
    with pytest.raises(fl.SourceError, match="holds the packed dataset inner/"):
        fl.open(tmp_path)
    with pytest.raises(fl.ArgumentError, match="nor watch"):
        fl.open(tmp_path / "inner", watch=True)
    with pytest.raises(fl.ArgumentError, match="has no revisions"):
        fl.open(f"{tmp_path}/inner/*.tar", revision=1)
    path = tmp_path / "inner/_feedline/revisions/000001.json"
    text = path.read_text()
    for changed, message in [
        (text.replace('"samples":5', '"samples":4'), "checksum is wrong"),
        (text[:200], "is damaged"),
        (json.dumps({"version": 2}), "format version 2.*upgrade"),
    ]:
        path.write_text(changed)
        with pytest.raises(fl.SourceError, match=message):
            fl.open(tmp_path / "inner")


def test_an_append_keeps_the_key_field_and_may_add_classes(tmp_path, photos):
    fl.pack(table(8), tmp_path / "t", shards=4, key="id")
    with pytest.raises(fl.SourceError, match="keys collide"):
        fl.pack(table(9)[::-1][:2], tmp_path / "t", append=True)
    assert fl.pack(table(3000, start=8), tmp_path / "t", append=True)["shards"] <= 20
    assert fl.open(tmp_path / "t").get(3007)["id"] == 3007
    fl.pack(fl.open(photos, classes=["cat", "dog"]), tmp_path / "p")
    fl.pack(fl.open(photos, where="label == 2"), tmp_path / "p", append=True)
    assert fl.open(tmp_path / "p").classes == ["cat", "dog", "owl"]


def test_a_value_that_cannot_be_split_does_not_make_appends_rewrite(tmp_path):
    def days(start, count):
        day = np.where(np.arange(count) % 5 < 3, 7, np.arange(count))
        return fl.from_arrays({"id": start + np.arange(count), "day": day})

    files = fl.pack(days(0, 2000), tmp_path, shards=16, by="range:day", key="id")["files"]
    for start in (2000, 2020, 2040):
        assert fl.pack(days(start, 20), tmp_path, append=True)["files"][:16] == files


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_cache_keeps_its_shards_across_an_append(tmp_path, web, format):
    def fetched():
        web.sent.clear()
        data = fl.open(f"{web.url}/data").cache(dir=tmp_path / "cache", disk="200MB")
        found = ids(data)
        # One byte is how a web server is asked for a file's version.
        paths = [path for path, size in web.sent if "/data/shard-" in path and size > 1]
        return found, {path.split("-")[1] for path in paths}

    fl.pack(table(60), tmp_path / "data", format, shards=2, key="id")
    assert fetched() == (list(range(60)), {"r0001"})
    fl.pack(table(30, start=60), tmp_path / "data", append=True)
    assert fetched() == (list(range(90)), {"r0002"})
