"""A relative path names the file of its own table, and the same file in every store."""

import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline import ops
from servers import google_options
from support import write_files

FORMATS = ["jsonl", "parquet", "arrow"]


def write_table(path, *names):
    """A table of paths, or of Hugging Face's structs without their bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"path": name}) + "\n" for name in names))
        return path
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = pa.table({"path": pa.array([{"path": name} for name in names], kind)})
    (pq.write_table if path.suffix == ".parquet" else pa.feather.write_feather)(table, path)
    return path


def opened(source, format, **options):
    data = fl.open(source, format=format, **options)
    return data.map(ops.ReadFile()) if format == "jsonl" else data


def contents(data):
    return [sample["path"] for sample in data]


def own_files(root, folders, format="jsonl", name="0.bin"):
    """A table in each folder, which names a file that holds the folder's name."""
    write_files(root, {f"{folder}/{name}": folder.encode() for folder in folders})
    return [write_table(root / folder / f"t.{format}", name) for folder in folders]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("folders", [["ds/more", "ds"], ["ds/a", "ds/b"]])
def test_each_table_names_its_own_files(tmp_path, web, folders, format):
    tables = own_files(tmp_path, folders, format)
    urls = [f"{web.url}/{folder}/t.{format}" for folder in folders]
    for source in (tables, urls, tmp_path / f"ds/**/t.{format}", tmp_path / "ds"):
        assert contents(opened(source, format)) == [folder.encode() for folder in folders]


@pytest.mark.parametrize("name", ["0.bin", "img/0.bin"])
def test_a_lost_file_is_not_replaced_by_another_table_s(tmp_path, name):
    tables = own_files(tmp_path, ["ds", "ds/more"], name=name)
    (tmp_path / "ds/more" / name).unlink()
    with pytest.raises(fl.SampleError, match=f"more/{name}"):
        opened(tables, "jsonl")[1]


@pytest.mark.parametrize("format", FORMATS)
def test_paths_may_start_from_the_folder_that_was_opened(tmp_path, web, format):
    write_files(tmp_path, {"ds/img/0.bin": b"a"})
    table = write_table(tmp_path / f"ds/data/train.{format}", *["img/0.bin"] * 40)
    assert contents(opened(tmp_path / "ds", format)) == [b"a"] * 40
    remote = opened("gs://ds", format, storage_options=google_options(web))
    assert contents(remote) == [b"a"] * 40
    with pytest.raises(fl.SampleError, match=r"paths start from \S*/ds/data; .*root="):
        opened(table, format)[0]
    write_table(tmp_path / f"ds/t.{format}", "img/0.bin")
    assert contents(opened(tmp_path / "ds", format)) == [b"a"] * 41


@pytest.mark.parametrize("format", FORMATS)
def test_a_path_that_fits_two_folders_is_refused(tmp_path, format):
    write_files(tmp_path, {"0.bin": b"outer"})
    own_files(tmp_path, ["data"], format)
    with pytest.raises(fl.SampleError, match="ambiguous"):
        opened(tmp_path, format)[0]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_the_table_is_known_in_workers_and_after_caches(tmp_path, executor):
    table = fl.open(own_files(tmp_path, ["ds", "ds/more"]))
    read = ops.ReadFile(field="path")
    each = [table.map(dict, read), table.cache().map(read), table.map(read).cache()]
    each += [table.map(read, fl.pure(dict, version=1)).cache()]
    for data in each * 2:
        with fl.Loader(data, 2, shuffle=False, executor=executor, workers=1) as loader:
            assert [list(batch["path"]) for batch in loader] == [[b"ds", b"ds/more"]]


def test_rows_that_a_worker_is_sent_keep_their_table(tmp_path):
    write_files(tmp_path, {"0.bin": b"outer", "more/0.bin": b"inner"})
    tables = [tmp_path / "t.parquet", tmp_path / "more/t.parquet"]
    for table in tables:
        pq.write_table(pa.table({"path": ["0.bin"]}), table)
    data = fl.open(tables).map(ops.ReadFile(), dict)
    with fl.Loader(data, 2, shuffle=False, executor="process", workers=1) as loader:
        assert [list(batch["path"]) for batch in loader] == [[b"outer", b"inner"]]


def test_a_zip_reads_the_right_file_or_refuses(tmp_path):
    tables = own_files(tmp_path, ["ds", "ds/more"])
    other = fl.from_arrays({"x": [0, 1]})
    for table in (fl.open(tables), fl.concat([fl.open(own) for own in tables])):
        for part in (table.map(ops.ReadFile()), table.map(ops.ReadFile(), dict)):
            assert contents(fl.zip([other, part])) == [b"ds", b"ds/more"]
        with pytest.raises(fl.SampleError, match="before the zip"):
            fl.zip([other, table]).map(ops.ReadFile())[1]


NAMES = ["c#1.bin", "é?.bin", "a%20b.bin", "a b.bin", "100%.bin", "a+b:c.bin"]


@pytest.mark.parametrize("store", ["local", "web", "bucket"])
def test_a_name_means_the_same_in_every_store(tmp_path, web, store):
    names = [f"img/{name}" for name in NAMES]
    write_files(tmp_path / "ds", {name: name.encode() for name in names})
    root = {"local": tmp_path / "ds", "web": f"{web.url}/ds", "bucket": "gs://ds"}[store]
    options = {"storage_options": google_options(web)} if store == "bucket" else {}
    expected = [name.encode() for name in names]
    for format in FORMATS:
        write_table(tmp_path / f"ds/t.{format}", *names)
        assert contents(opened(f"{root}/t.{format}", format, **options)) == expected
    images = [{"id": at, "file_name": n, "width": 1, "height": 1} for at, n in enumerate(names)]
    coco = {"images": images, "annotations": [], "categories": []}
    (tmp_path / "ds/instances_x.json").write_text(json.dumps(coco))
    data = fl.open(f"{root}/instances_x.json", images=root, **options)
    assert [sample["image"] for sample in data] == expected
