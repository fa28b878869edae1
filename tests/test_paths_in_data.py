"""Paths in data stay inside the dataset, unless the user permits more."""

import json
import os
import pickle
import sys
from urllib.parse import quote

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from cache_support import counts
from feedline import ops
from feedline.video import DecodeVideo
from media_support import video_file, write_frames
from servers import Server, google_options
from support import run, write_files

INSIDE = b"inside"
PRIVATE = b"private"
OUTSIDE = r"outside .*allow=|may lead outside"


@pytest.fixture
def folder(tmp_path):
    """A dataset's folder, beside a private file and a folder whose name starts like its own."""
    files = {"set/files/a.bin": INSIDE, "private.bin": PRIVATE, "set2/a.bin": PRIVATE}
    return write_files(tmp_path, files | {"set/.ssh/key": PRIVATE}) / "set"


def structs(folder, *paths, name="a.parquet"):
    """A table whose images are Hugging Face's structs without their bytes."""
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = pa.table({"image": pa.array([{"path": str(path)} for path in paths], kind)})
    (pq.write_table if name.endswith("parquet") else pa.feather.write_feather)(table, folder / name)
    return folder / name


def listed(folder, *paths):
    (folder / "a.jsonl").write_text("".join(json.dumps({"path": str(p)}) + "\n" for p in paths))
    return folder / "a.jsonl"


def contents(data):
    return [value for sample in data for value in sample.values()]


def assert_all_refused(data):
    assert len(data) > 0
    for index in range(len(data)):
        with pytest.raises(fl.SampleError, match=OUTSIDE):
            data[index]


def escapes(folder):
    private = folder.parent / "private.bin"
    (folder / "link.bin").symlink_to(private)
    (folder / "up").symlink_to(folder.parent)
    (folder / "deep").symlink_to(folder.parent / "set2")
    return [
        private,
        "../private.bin",
        "files/../../private.bin",
        f"{folder}/../private.bin",
        f"{folder}2/a.bin",
        f"file://{private}",
        f"FILE://{private}",
        f"file://{folder}/%2e%2e/private.bin",
        f"file://{quote(str(private), safe='')}",
        "link.bin",
        "up/private.bin",
        "up/.//private.bin",
        "deep/../private.bin",
    ]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_struct_reads_nothing_outside_its_folder(folder, web, name):
    paths = [
        *escapes(folder),
        ".ssh/key",
        "../missing",
        f"{web.url}/private.bin",
        "gs://set2/a.bin",
    ]
    data = fl.open(structs(folder, *paths, name=name), storage_options=google_options(web))
    assert_all_refused(data)
    assert web.sent == []


def test_a_struct_reads_any_spelling_of_a_file_inside(folder, tmp_path):
    (folder / "link.bin").symlink_to("files/a.bin")
    (tmp_path / "alias").symlink_to(folder)
    file = folder / "files/a.bin"
    paths = ["./files/a.bin", "files/../files/a.bin", file, f"file://{file}", "link.bin"]
    structs(folder, *paths)
    for place in (folder, tmp_path / "alias", tmp_path / "set2/../set"):
        assert contents(fl.open(place / "a.parquet")) == [INSIDE] * 5


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    repository = write_files(tmp_path / "datasets--me--set", {"blobs/1": INSIDE, "token": PRIVATE})
    (snapshot := repository / "snapshots/abc/data").mkdir(parents=True)
    structs(snapshot, "a.bin", "b.bin").rename(repository / "blobs/2")
    for name, target in {"a.parquet": "blobs/2", "a.bin": "blobs/1", "b.bin": "token"}.items():
        (snapshot / name).symlink_to(f"../../../{target}")
    data = fl.open(snapshot / "a.parquet")
    assert data[0] == {"image": INSIDE}
    assert_all_refused(data.select([1]))


def test_a_list_of_files_does_not_open_up_their_common_folder(folder):
    tables = [structs(folder, "private.bin"), structs(folder.parent / "set2", "set2/a.bin")]
    data = fl.open(tables)
    assert_all_refused(data.select([0]))
    assert data[1] == {"image": PRIVATE}


def test_allow_widens_by_whole_names_and_survives_pickling(folder, tmp_path, monkeypatch):
    structs(folder, "../set2/a.bin", "../private.bin")
    monkeypatch.chdir(tmp_path)
    data = fl.open(folder / "a.parquet", allow=["set2", "private"])
    monkeypatch.chdir(folder)
    for own in (data, pickle.loads(pickle.dumps(data))):
        assert own[0] == {"image": PRIVATE}
        assert_all_refused(own.select([1]))
    with pytest.raises(fl.ArgumentError, match="allow"):
        fl.open(folder / "a.parquet", allow=[""])


def test_pack_copies_nothing_from_outside(folder, tmp_path):
    table = structs(folder, "../private.bin")
    with pytest.raises(fl.SampleError, match=OUTSIDE):
        fl.pack(table, tmp_path / "out", format="parquet")
    command = [sys.executable, "-m", "feedline", "pack", table, tmp_path / "out"]
    assert "--allow" in run(command, 1).stderr
    run([*command, "--allow", tmp_path / "private.bin"])
    assert contents(fl.open(tmp_path / "out")) == [PRIVATE]


def coco(folder, *names):
    images = [{"id": number, "file_name": str(name)} for number, name in enumerate(names)]
    (folder / "instances_files.json").write_text(json.dumps({"images": images}))
    return folder / "instances_files.json"


def test_coco_images_stay_in_the_image_folder(folder):
    (folder / "annotations").mkdir()
    (folder / "beside.bin").write_bytes(PRIVATE)
    private = folder.parent / "private.bin"
    path = coco(folder / "annotations", "a.bin", "../beside.bin", "..\\beside.bin", private)
    data = fl.open(path, columns=["image"])
    assert data[0] == {"image": INSIDE}
    assert_all_refused(data.select([1, 2, 3]))
    assert contents(fl.open(path, columns=["image"], allow=[folder.parent]))[1:] == [PRIVATE] * 3
    with pytest.raises(fl.SourceError, match=OUTSIDE):
        fl.open(coco(folder / "annotations", private))


def test_remote_coco_images_stay_in_the_image_folder(folder, web):
    coco(folder, "files/a.bin", "../private.bin", folder.parent / "private.bin")
    data = fl.open(f"{web.url}/set/instances_files.json", columns=["image"])
    assert data[0] == {"image": INSIDE}
    assert_all_refused(data.select([1, 2]))


def test_frames_that_a_table_names_stay_in_its_folder(folder):
    rows = [{"video": ["files/a.bin"]}, {"video": [str(folder.parent / "private.bin")]}]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    data = fl.open(folder / "a.parquet").map(ops.SampleFrames(1))
    assert data[0] == {"video": [INSIDE]}
    assert_all_refused(data.select([1]))


def test_a_folder_of_frames_may_consist_of_links(tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/a").symlink_to(write_frames(tmp_path / "frames", {"a": 2}) / "a")
    data = fl.open(tmp_path / "linked", "frame_folder").map(ops.SampleFrames(2))
    assert len(data[0]["video"]) == 2


def test_read_file_stays_under_its_root(folder):
    paths = escapes(folder)
    table = fl.open(listed(folder.parent, *paths))
    for data in (table, fl.from_arrays({"path": list(map(str, paths))}), table.map(dict)):
        assert_all_refused(data.map(ops.ReadFile(root=folder)))
    widened = table.map(ops.ReadFile(root=folder, allow=[folder.parent]))
    assert contents(pickle.loads(pickle.dumps(widened))) == [PRIVATE] * len(paths)


def test_a_local_table_names_any_local_file_but_no_server(folder, web):
    url = f"{web.url}/private.bin"
    table = fl.open(listed(folder, folder.parent / "private.bin", "../private.bin", url))
    assert contents(table.map(ops.ReadFile()).select([0, 1])) == [PRIVATE] * 2
    for allow in (None, web.url[:-1], f"{web.url}/private", "https://"):
        assert_all_refused(table.map(ops.ReadFile(allow=allow)).select([2]))
    with pytest.raises(fl.SampleError, match=OUTSIDE):
        table.map(ops.ReadFile()).cache()[2]
    assert web.sent == []
    for allow in ([web.url], "http://", url):
        assert table.map(ops.ReadFile(allow=allow))[2] == {"path": PRIVATE}
    assert fl.open(folder / "a.jsonl", allow=[web.url]).map(ops.ReadFile())[2] == {"path": PRIVATE}


def test_data_on_a_web_server_reads_only_its_own_folder(folder, web, tmp_path):
    with Server(tmp_path) as other:
        inside = ["files/a.bin", f"{web.url}/set/files/../files/%61.bin"]
        outside = [
            folder / "files/a.bin",
            f"file://{folder}/files/a.bin",
            "../private.bin",
            "%2e%2E/private.bin",
            "..%2fprivate.bin",
            "..%252fprivate.bin",
            "..\\private.bin",
            ".\t./private.bin",
            f"{web.url}/set2/a.bin",
            f"{other.url}/set/files/a.bin",
            f"{web.url}@{other.url.removeprefix('http://')}/set/files/a.bin",
        ]
        listed(folder, *inside, *outside)
        structs(folder, *inside, *outside)
        explicit = fl.open(f"{web.url}/set/a.jsonl").map(ops.ReadFile())
        for data in (explicit, fl.open(f"{web.url}/set/a.parquet")):
            assert contents(data.select([0, 1])) == [INSIDE] * 2
            assert_all_refused(data.select(range(2, len(data))))
        assert other.sent == []
    assert not [path for path, _ in web.sent if "private" in path or "set2" in path]


def test_data_in_a_bucket_reads_only_its_own_folder(tmp_path, web):
    write_files(tmp_path, {"bucket/set/a": INSIDE, "bucket/set2/a": PRIVATE, "other/a": PRIVATE})
    paths = ["a", "gcs://bucket/set/a", "../set2/a", "gs://bucket/set/../set2/a", "gs://other/a"]
    listed(tmp_path / "bucket/set", *paths, tmp_path / "other/a")
    table = fl.open("gs://bucket/set/a.jsonl", storage_options=google_options(web))
    assert contents(table.map(ops.ReadFile()).select([0, 1])) == [INSIDE] * 2
    assert_all_refused(table.map(ops.ReadFile()).select([2, 3, 4, 5]))
    allow = ["gs://bucket/set2", "gs://other", tmp_path / "other"]
    assert contents(table.map(ops.ReadFile(allow=allow)))[2:] == [PRIVATE] * 4


def test_remote_rows_among_local_ones_read_no_local_file(folder, web):
    path = listed(folder, folder / "files/a.bin")
    data = fl.open([path, f"{web.url}/set/a.jsonl"]).map(ops.ReadFile())
    assert_all_refused(data.select([1]))


def test_each_part_of_a_zip_reads_its_own_paths(folder, web, tmp_path):
    listed(folder, "files/a.bin", folder / "files/a.bin")
    write_files(tmp_path, {"names.txt": b"one\ntwo\n"})
    both = fl.zip([fl.open(tmp_path / "names.txt"), fl.open(f"{web.url}/set/a.jsonl")])
    for data in (both, both.map(dict)):
        data = data.map(ops.ReadFile(field="path"))
        assert data[0]["path"] == INSIDE
        assert_all_refused(data.select([1]))


def test_decode_video_opens_no_path_of_remote_data(folder, web):
    table = listed(folder, write_files(folder, {"a.mp4": video_file(4)}) / "a.mp4")
    transform = DecodeVideo(2, field="path")
    assert len(fl.open(table).map(transform)[0]["path"]) == 2
    remote = fl.open(f"{web.url}/set/a.jsonl").map(transform)
    for data in (remote, pickle.loads(pickle.dumps(remote))):
        with pytest.raises(fl.Error, match="remote data may not name a local file"):
            data[0]


def test_a_query_reads_local_files_only_under_a_root(folder, postgres):
    data = fl.from_sql(postgres.url, f"SELECT '{folder}/files/a.bin' AS path")
    assert_all_refused(data.map(ops.ReadFile()))
    assert contents(data.map(ops.ReadFile(root=folder))) == [INSIDE]


def test_a_packed_table_on_a_server_reads_no_local_file(folder, web, tmp_path):
    fl.pack(listed(folder, folder / "files/a.bin"), tmp_path / "packed", format="parquet")
    assert contents(fl.open(tmp_path / "packed").map(ops.ReadFile())) == [INSIDE]
    assert_all_refused(fl.open(f"{web.url}/packed").map(ops.ReadFile()))


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_later_run_s_cache_does_not_hide_an_edit_of_a_struct_s_file(folder, tmp_path, name):
    def cached():
        return fl.open(table).cache(dir=tmp_path / "cache")

    table = structs(folder, "files/a.bin", name=name)
    assert counts(cached()) == (0, 1)
    (folder / "files/a.bin").write_bytes(b"edited")
    assert contents(cached()) == [b"edited"]
    images = [{"bytes": b"a", "path": "a.jpg"}, {"bytes": b"b", "path": None}]
    write = pq.write_table if name.endswith("parquet") else pa.feather.write_feather
    write(pa.table({"n": [[None], [1]], "image": images}), table)
    assert [counts(cached())[0] for _ in range(2)] == [0, 2]


def test_files_under_a_root_are_cached_and_checked_again(folder, tmp_path):
    def cached():
        data = fl.open(table).map(ops.ReadFile(root=folder / "files"))
        return data.cache(dir=tmp_path / "cache")

    table = listed(tmp_path, "a.bin")
    assert [counts(cached())[0] for _ in range(2)] == [0, 1]
    (folder / "files/a.bin").write_bytes(b"edited")
    assert contents(cached()) == [b"edited"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"path":"shard', '"path":"%2e%2e/shard'),
        ('"name":""', '"name":"../elsewhere"'),
        ('"name":"shard', '"name":"../../../shard'),
    ],
)
def test_a_manifest_names_nothing_outside_its_folder(tmp_path, old, new):
    import xxhash

    fl.pack(fl.from_arrays({"n": [1, 2]}), tmp_path / "set", format="parquet", shards=1)
    (path,) = (tmp_path / "set/_feedline/revisions").iterdir()
    body = path.read_text().split('  "checksum": ')[0]
    assert old in body
    body = body.replace(old, new)
    os.chmod(path, 0o644)
    path.write_text(f'{body}  "checksum": "{xxhash.xxh3_64_hexdigest(body.encode())}"\n}}\n')
    with pytest.raises(fl.SourceError, match="its parts disagree"):
        fl.open(tmp_path / "set")
