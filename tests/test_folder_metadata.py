"""Tables beside images, audio and videos."""

import csv
import io

import pytest

import feedline as fl
from cache_support import counts
from feedline import ops
from layout_support import column, lines, parquet, pictures, rows
from media_support import sound_file, video_file, voice
from support import keys, write_files

ROWS = [
    {"text": "second, first", "file_name": "sub/b.png", "score": 2},
    {"text": "first", "file_name": "./a.png", "score": 1},
]


def as_csv(*table):
    file = io.StringIO()
    writer = csv.DictWriter(file, table[0])
    writer.writeheader()
    writer.writerows(table)
    return file.getvalue().encode()


def as_parquet(*table):
    return parquet(**{name: [row[name] for row in table] for name in table[0]})


@pytest.mark.parametrize(
    ("kind", "write"), [("jsonl", lines), ("csv", as_csv), ("parquet", as_parquet)]
)
def test_each_row_of_the_metadata_is_a_sample(tmp_path, publish, kind, write):
    files = pictures("a.png", "sub/b.png")
    open_folder = publish(write_files(tmp_path, files | {f"metadata.{kind}": write(*ROWS)}))
    data = open_folder()
    assert rows(data) == [
        {"text": "second, first", "image": files["sub/b.png"], "score": 2},
        {"text": "first", "image": files["a.png"], "score": 1},
    ]
    assert (list(data.schema), keys(data)) == (["text", "image", "score"], ["sub/b.png", "a.png"])
    (batch,) = fl.Loader(data.map(ops.DecodeImage()), 2)
    assert (batch["image"].shape, batch["score"].tolist()) == ((2, 8, 8, 3), [2, 1])
    assert rows(open_folder(columns=["image"], where="score < 2")) == [{"image": files["a.png"]}]


def test_one_for_each_split_or_subfolder_or_one_for_all(tmp_path, publish):
    names = ["train/x/0.png", "train/y/0.png", "test/0.png"]
    files = pictures(*names)
    own = {
        name.replace("0.png", "metadata.jsonl"): lines({"file_name": "0.png", "text": name})
        for name in names
    }
    shared = {"metadata.jsonl": lines(*({"file_name": name, "text": name} for name in names))}
    write_files(tmp_path / "own", files | own)
    write_files(tmp_path / "shared", files | shared)
    open_folder = publish(tmp_path)
    expected = [{"image": files[name], "text": name} for name in names]
    for folder in ("own", "shared"):
        assert rows(open_folder(folder, split="train")) == expected[:2]
        assert rows(open_folder(folder, split="test")) == expected[2:]
        with pytest.raises(fl.SourceError, match="split="):
            open_folder(folder)
    assert rows(open_folder("own/train")) == rows(open_folder("own/train/**/*")) == expected[:2]


def test_several_files_in_a_row(tmp_path, publish):
    files = pictures("images/0.png", "masks/0.png")
    image, mask = files.values()
    table = lines(
        {"file_name": "images/0.png", "mask_file_name": "masks/0.png", "view_file_names": []},
        {"file_name": "masks/0.png", "mask_file_name": None, "view_file_names": list(files)},
    )
    assert rows(publish(write_files(tmp_path, files | {"metadata.jsonl": table}))()) == [
        {"image": image, "mask": mask, "view": []},
        {"image": mask, "mask": None, "view": [image, mask]},
    ]


def test_audio_and_video(tmp_path):
    sound = sound_file(voice(100))
    video = video_file(2)
    for name, contents in {"0.wav": sound, "0.mp4": video}.items():
        table = as_parquet({"file_name": name, "text": "hello"})
        write_files(tmp_path / name[2:], {name: contents, "metadata.parquet": table})
    assert rows(fl.open(tmp_path / "wav")) == [{"audio": sound, "text": "hello"}]
    assert rows(fl.open(tmp_path / "mp4")) == [{"video": f"{tmp_path}/mp4/0.mp4", "text": "hello"}]


def test_rows_and_files_that_do_not_match(tmp_path, publish, caplog):
    files = pictures("a.png", "b.png", "extra.png")
    names = ["a.png", "lost.png", "b.png", "a.png"]
    table = lines(*({"file_name": name, "n": n} for n, name in enumerate(names)))
    open_folder = publish(write_files(tmp_path, files | {"metadata.jsonl": table}))
    with pytest.raises(fl.SourceError, match=r"line 2 of .*lost\.png.*skip_incomplete"):
        open_folder()
    data = open_folder(skip_incomplete=True)
    assert rows(data) == [{"image": files[names[n]], "n": n} for n in (0, 2, 3)]
    assert len(set(keys(data))) == 3
    for words in ("lost.png", "no row in the metadata", "extra.png", "several rows"):
        assert words in caplog.text


@pytest.mark.parametrize("path", ["../secret.png", "{root}/secret.png", ".hidden.png"])
def test_a_row_cannot_name_a_file_outside_the_dataset(tmp_path, path):
    table = lines({"file_name": path.format(root=tmp_path)})
    files = pictures("secret.png", "set/a.png", "set/.hidden.png")
    write_files(tmp_path, files | {"set/metadata.jsonl": table})
    with pytest.raises(fl.SourceError, match="no such file"):
        fl.open(tmp_path / "set")


def test_metadata_that_cannot_be_used_is_refused(tmp_path):
    write_files(tmp_path, pictures("a.png") | {"metadata.csv": b"id,text\na,b\n"})
    with pytest.raises(fl.SourceError, match="no file_name column"):
        fl.open(tmp_path)
    assert list(fl.open(tmp_path / "*.png").schema) == ["image"]
    with pytest.raises(fl.ArgumentError, match="cannot be watched"):
        fl.open(tmp_path, watch=True)
    write_files(tmp_path, {"metadata.jsonl": lines({"file_name": "a.png"})})
    with pytest.raises(fl.SourceError, match="in one format"):
        fl.open(tmp_path)


def test_a_cache_sees_changes_of_a_row_and_of_its_file(tmp_path):
    folder = write_files(tmp_path / "set", pictures("a.png", "sub/b.png"))
    write_files(folder, {"metadata.jsonl": lines(*ROWS)})

    def cached():
        return fl.open(folder).map(ops.DecodeImage()).cache(dir=tmp_path / "cache", memory=0)

    assert [counts(cached()), counts(cached())] == [(0, 2), (2, 0)]
    write_files(folder, pictures("sub/b.png"))
    assert counts(cached()) == (1, 1)
    write_files(folder, {"metadata.jsonl": lines(*(row | {"text": "new"} for row in ROWS))})
    assert column(cached(), "text") == ["new", "new"]
    fl.pack(folder, tmp_path / "packed")
    packed = sorted(rows(fl.open(tmp_path / "packed")), key=lambda row: -row["score"])
    assert packed == rows(fl.open(folder))


@pytest.mark.parametrize(
    "names", [["images/a.png"], ["part_1/a.png", "part_2/b.png"], ["ISIC_2019/a.png"]], ids=str
)
def test_folders_beside_a_table_of_labels_are_no_classes(tmp_path, publish, names):
    table = as_csv(*({"path": name, "label": 7} for name in names))
    open_folder = publish(write_files(tmp_path, pictures(*names) | {"labels.csv": table}))
    with pytest.raises(fl.SourceError, match=r"labels\.csv.*ReadFile"):
        open_folder()
    assert list(open_folder(names[0].split("/")[0]).schema) == ["image"]


def test_a_json_file_at_the_top_counts_as_a_table(tmp_path, publish):
    files = pictures("images/a.png") | {"labels.json": b'[{"path": "images/a.png", "label": 7}]'}
    with pytest.raises(fl.SourceError, match=r"labels\.json.*ReadFile"):
        publish(write_files(tmp_path, files))()


def test_tables_that_are_the_splits(tmp_path, publish):
    files = pictures("a.png", "b.png")
    files["train.csv"] = as_csv({"path": "a.png", "label": 7})
    files["test.csv"] = as_csv({"path": "b.png", "label": 8})
    open_folder = publish(write_files(tmp_path, files))
    with pytest.raises(fl.SourceError, match="split="):
        open_folder()
    data = open_folder(split="test").map(ops.ReadFile(field="path"))
    assert list(rows(data)[0].values()) == [files["b.png"], 8]
