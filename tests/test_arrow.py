"""Parquet and Arrow IPC, against pyarrow."""

import datetime
import decimal
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from shards import epoch_numbers, plain, samples, shard_bytes
from support import encode, examples, photograph, pillow_pixels, write_files


def write_ipc(new):
    def write(table, path, rows=3, **options):
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=rows)

    return write


WRITERS = {
    "parquet": lambda table, path, rows=3, **more: pq.write_table(
        table, path, row_group_size=rows, **more
    ),
    "arrow": write_ipc(pa.ipc.new_stream),
    "feather": write_ipc(pa.ipc.new_file),
}
each_format = pytest.mark.parametrize("kind", WRITERS)


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    value = float(value) if isinstance(value, decimal.Decimal) else value
    return "nan" if value != value else value


def assert_agrees(path, table):
    """Times are given as counts of their unit."""
    counts = {
        field.name: f"int{field.type.bit_width}"
        for field in table.schema
        if pa.types.is_temporal(field.type)
    }
    columns = {
        name: table[name].cast(counts[name]) if name in counts else table[name]
        for name in table.column_names
    }
    expected = comparable(plain(pa.table(columns).to_pylist()))
    data = fl.open(path)
    assert comparable(samples(data)) == expected
    batches = [plain(dict(batch)) for batch in fl.Loader(data, 5)] if expected else []
    rows = [
        dict(zip(batch, row, strict=True))
        for batch in batches
        for row in zip(*batch.values(), strict=True)
    ]
    assert comparable(rows) == expected


def test_public_files(public_data):
    paths = sorted(public_data.glob("formats/parquet/*"))
    assert len(paths) > 10
    for path in paths:
        assert_agrees(path, pq.read_table(path))
    for path in public_data.glob("formats/arrow/*"):
        reader = pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file
        assert_agrees(path, reader(path.read_bytes()).read_all())


SCALARS = [
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.string(), st.text(max_size=20)),
    (pa.large_binary(), st.binary(max_size=20)),
    (pa.decimal128(20, 3), st.decimals(-1000, 1000, places=3)),
]


def nested(inner):
    def wrap(how, kind, values):
        values = st.none() | values
        return [
            (pa.list_(kind), st.lists(values, max_size=3)),
            (pa.large_list(kind), st.lists(values, max_size=3)),
            (pa.struct([("a", kind)]), st.fixed_dictionaries({"a": values})),
            (pa.map_(pa.string(), kind), st.lists(st.tuples(st.just("k"), values), max_size=1)),
        ][how]

    return st.tuples(st.integers(0, 3), inner).map(
        lambda generated: wrap(generated[0], *generated[1])
    )


@each_format
@examples(40)
@given(data=st.data())
def test_any_nesting_with_nulls_agrees(tmp_path_factory, kind, data):
    types = data.draw(
        st.lists(
            st.recursive(st.sampled_from(SCALARS), nested, max_leaves=3), min_size=1, max_size=3
        )
    )
    rows = data.draw(st.integers(1, 7))
    columns = [
        pa.array(data.draw(st.lists(st.none() | values, min_size=rows, max_size=rows)), type)
        for type, values in types
    ]
    table = pa.table(columns, names=list("abc"[: len(columns)]))
    WRITERS[kind](table, path := tmp_path_factory.mktemp("nested") / f"a.{kind}")
    assert_agrees(path, table)


@each_format
def test_types_and_the_form_of_batches(tmp_path, kind):
    tensors = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    columns = {
        "n": pa.array([1, 2, 3, 4], pa.int32()),
        "gaps": [1.5, None, float("nan"), 2.0],
        "vector": pa.array([[1, 2]] * 4, pa.list_(pa.float32(), 2)),
        "tokens": [[1], [], [2, 3], [4]],
        "kind": pa.array(["a", "b", "a", None]).dictionary_encode(),
        "day": [datetime.date(1970, 1, 3)] * 4,
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
    }
    WRITERS[kind](pa.table(columns), path := tmp_path / f"a.{kind}")
    data = fl.open(path)
    assert data.schema["n"] == fl.Field("array", "int32", ())
    assert data.schema["gaps"] == fl.Field("array", "float64", (), nullable=True)
    [batch] = fl.Loader(data.map(ops.Cast("float32", field="tensor")), 4)
    assert (batch["n"].dtype, batch["vector"].shape, batch["day"].tolist()) == (
        "int32",
        (4, 2),
        [2] * 4,
    )
    assert comparable(batch["gaps"]) == [1.5, None, "nan", 2.0]
    assert (plain(batch["tokens"]), batch["kind"]) == (columns["tokens"], ["a", "b", "a", None])
    assert batch["tensor"].dtype == "float32"
    assert (batch["tensor"] == tensors).all()


@each_format
def test_hugging_face_structs_give_their_bytes_or_their_file(tmp_path, kind):
    pictures = [encode(photograph(9, 9, seed)) for seed in range(2)]
    write_files(tmp_path, {"files/b.jpg": pictures[1]})
    images = [{"bytes": pictures[0], "path": "a.jpg"}, {"bytes": None, "path": "files/b.jpg"}, None]
    WRITERS[kind](pa.table({"image": images}), path := tmp_path / f"a.{kind}")
    assert [sample["image"] for sample in fl.open(path)] == [*pictures, None]
    assert (fl.open(path).map(ops.DecodeImage())[1]["image"] == pillow_pixels(pictures[1])).all()


@each_format
def test_only_the_asked_columns_are_fetched(tmp_path, web, kind):
    rng = random.Random(0)
    table = pa.table(
        {"big": [rng.randbytes(40_000) for _ in range(200)], "n": range(200), "more": [[0.5]] * 200}
    )
    WRITERS[kind](table, path := tmp_path / f"a.{kind}", rows=50)
    data = fl.open(f"{web.url}/{path.name}", columns=["more", "n"])
    web.sent.clear()
    assert (list(data.schema), epoch_numbers(data)) == (["more", "n"], list(range(200)))
    assert web.bytes_sent() < path.stat().st_size / 200
    with pytest.raises(
        fl.ArgumentError, match=r'no column "x"; the columns are \["big", "n", "more"\]'
    ):
        fl.open(path, columns=["x"])


@pytest.mark.parametrize(
    "options",
    [{"compression": name} for name in ("none", "gzip", "brotli", "zstd", "lz4")]
    + [{"data_page_version": "2.0", "write_page_index": True}],
)
def test_a_large_row_group_is_decoded_in_slices_and_fetched_once(tmp_path, web, options):
    rows = 6000
    blobs = np.random.default_rng(0).integers(0, 256, (rows, 3000), np.uint8)
    level = {"compression_level": 1} if options.get("compression") in ("gzip", "brotli") else {}
    pq.write_table(
        pa.table({"n": range(rows), "blob": [row.tobytes() for row in blobs]}),
        path := tmp_path / "a.parquet",
        **options,
        **level,
    )
    data = fl.open(f"{web.url}/a.parquet")
    loader = fl.Loader(data, 500, shuffle=fl.BlockShuffle(window=1), prefetch_next_epoch=False)
    seen = []
    for batch in loader:
        assert batch["blob"] == [blobs[n].tobytes() for n in batch["n"]]
        seen += batch["n"].tolist()
    assert (sorted(seen), loader.stats()["io"]["loads"]) == (list(range(rows)), 3)
    assert web.bytes_sent() < 1.01 * path.stat().st_size
    assert data[5000]["blob"] == blobs[5000].tobytes()


def test_a_stream_may_replace_its_dictionaries(tmp_path):
    batches = [
        pa.record_batch({"k": pa.array(words).dictionary_encode()})
        for words in (["a", "b"], ["c"], ["c", "d"])
    ]
    for deltas in (False, True):
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
        with pa.ipc.new_stream(
            str(path := tmp_path / "a.arrow"), batches[0].schema, options=options
        ) as writer:
            for batch in batches:
                writer.write_batch(batch)
        assert [fl.open(path)[n]["k"] for n in (4, 0, 2, 1)] == ["d", "a", "c", "b"]


@each_format
def test_shards_that_differ_are_named(tmp_path, kind):
    WRITERS[kind](pa.table({"n": [1], "x": [1]}), tmp_path / f"a.{kind}")
    WRITERS[kind](pa.table({"n": [2], "x": ["one"]}), tmp_path / f"b.{kind}")
    problem = rf'"x" is int64 in .*a\.{kind}, but text in .*b\.{kind}'
    with pytest.raises(fl.SourceError, match=problem):
        fl.open(tmp_path)
    assert samples(fl.open(tmp_path, columns=["n"])) == [{"n": 1}, {"n": 2}]
    for columns in ({"x": [None], "n": [2]}, {"n": [2]}):
        WRITERS[kind](pa.table(columns), tmp_path / f"b.{kind}")
        assert samples(fl.open(tmp_path)) == [{"n": 1, "x": 1}, {"n": 2, "x": None}]


def test_a_type_with_no_form_is_named(tmp_path):
    table = pa.table({"n": [1], "span": pa.array([(1, 2, 3)], pa.month_day_nano_interval())})
    WRITERS["arrow"](table, tmp_path / "a.arrow")
    with pytest.raises(fl.SourceError, match=r'"span" is Interval.*leave it out with columns'):
        fl.open(tmp_path)
    assert samples(fl.open(tmp_path, columns=["n"])) == [{"n": 1}]


@each_format
def test_cuts_are_named_and_no_damage_crashes(tmp_path, kind):
    whole = shard_bytes(kind, [{"n": n, "text": "abc"} for n in range(20)])
    path = tmp_path / f"a.{kind}"
    for kept in [*range(0, len(whole), 53), len(whole) - 8, len(whole) - 1]:
        path.write_bytes(whole[:kept])
        with pytest.raises(fl.SourceError, match=rf"a\.{kind}: .*truncated"):
            fl.open(path)
    rng = random.Random(0)
    messages = []
    for _ in range(300):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.choice([b"\xff", b"\x7f", b"\0"]) + whole[at + 1 :])
        try:
            samples(fl.open(path)[:40])
        except fl.Error as error:
            messages.append(str(error))
    assert len(messages) > 30
    assert all(path.name in message for message in messages)


def test_a_page_with_a_wrong_checksum_is_an_error(tmp_path):
    table = pa.table({"text": ["needle"] * 3})
    file = io.BytesIO()
    pq.write_table(
        table, file, compression="none", write_page_checksum=True, write_statistics=False
    )
    write_files(tmp_path, {"a.parquet": file.getvalue().replace(b"needle", b"noodle")})
    with pytest.raises(fl.SampleError, match=r"row 0 of .*a\.parquet.*checksum"):
        fl.open(tmp_path)[0]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_bomb_is_refused(tmp_path, kind):
    more = {"use_dictionary": False, "write_statistics": False} if kind == "parquet" else {}
    WRITERS[kind](
        pa.table({"x": [bytes(270 << 20)]}), tmp_path / f"a.{kind}", compression="zstd", **more
    )
    with pytest.raises(fl.SampleError, match="more than the limit of 500 times their size"):
        fl.open(tmp_path)[0]


def test_columns_that_would_mean_two_things_are_refused(tmp_path):
    def labelled(names):
        features = {"x": {"_type": "ClassLabel", "names": names}}
        return pa.table(
            {"x": [0]}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
        )

    times = [pa.table({"x": pa.array([0], pa.timestamp(unit))}) for unit in ("ms", "ns")]
    for first, second, problem in [
        (*times, r"Timestamp\(ms\) in .*a\.parquet, but Timestamp\(ns\)"),
        (labelled(["cat", "dog"]), labelled(["dog", "cat"]), r"other classes in .*a\.parquet than"),
        (pa.table({"x": [{"a": 1}]}), pa.table({"x": [{"a": "one"}]}), "is Struct"),
        (pa.table({"x": [1]}), pa.table([[1], [2]], names=["x", "x"]), 'two columns named "x"'),
    ]:
        pq.write_table(first, tmp_path / "a.parquet")
        pq.write_table(second, tmp_path / "b.parquet")
        with pytest.raises(fl.SourceError, match=problem):
            fl.open(tmp_path)


def test_blocks_are_budgeted_at_their_size_in_memory(tmp_path):
    table = pa.table({"n": range(400), "x": [bytes(50_000)] * 400})
    WRITERS["feather"](table, tmp_path / "a.feather", rows=10, compression="zstd")
    data = fl.open(tmp_path)
    assert (
        fl.Loader(data, 4, shuffle=True, memory="10MB").state_dict()["plan"]["shuffle"] == "block"
    )
    scattered = data.select(np.random.default_rng(0).permutation(400))
    with pytest.warns(UserWarning, match="each sample costs a whole block"):
        iter(fl.Loader(scattered, 4, memory="10MB"))


def test_of_several_class_labels_the_classes_are_those_of_label(tmp_path):
    names = {"coarse": ["animal", "plant"], "label": ["cat", "dog", "oak"]}
    features = {name: {"_type": "ClassLabel", "names": own} for name, own in names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"coarse": [1], "label": [2]}, metadata=metadata), tmp_path / "a.pq")
    assert fl.open(tmp_path).classes == names["label"]
    assert fl.open(tmp_path, columns=["coarse"]).classes == names["coarse"]
