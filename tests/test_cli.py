"""The feedline command."""

import json
import sys
from pathlib import Path

import feedline as fl
from media_support import sound_file, voice, write_frames
from shards import tar_bytes
from support import encode, photograph, run, write_files

FEEDLINE = Path(sys.executable).with_name("feedline")


def test_inspect_an_image_folder(photos):
    size = sum(path.stat().st_size for path in photos.glob("*/*"))
    report = json.loads(run([FEEDLINE, "inspect", photos, "--json"]).stdout)
    assert (report["format"], report["samples"], report["bytes"]) == ("image_folder", 24, size)
    assert report["schema"][1] == {"name": "label", "kind": "array", "dtype": "int64", "shape": []}
    assert report["classes"][2] == {"label": 2, "name": "owl", "samples": 8}
    done = run([sys.executable, "-m", "feedline", "inspect", photos])
    for line in ("samples  24", "image: encoded image", "classes  3, each of size 8", "1 dog: 8"):
        assert line in done.stdout
    assert done.stderr == ""


def test_inspect_fashion_mnist(fashion_mnist):
    text = run([FEEDLINE, "inspect", fashion_mnist / "t10k-images-idx3-ubyte.gz"]).stdout
    for line in ("format   idx", "image: uint8[28, 28]", "classes  10, each of size 1000"):
        assert line in text


def test_problems_in_the_data_exit_with_1(tmp_path):
    write_files(tmp_path, {"a/1.jpg": b"", "a/notes.txt": b""})
    text = run([FEEDLINE, "inspect", tmp_path], code=1).stdout
    assert "problem  files are empty, or are broken links: 1, the first being a/1.jpg" in text
    assert "notes.txt" in text


def test_a_command_that_cannot_run_exits_with_2(tmp_path):
    done = run([FEEDLINE, "inspect", tmp_path / "nowhere", "--json"], code=2)
    assert "does not exist" in done.stderr
    assert "does not exist" in json.loads(done.stdout)["error"]
    assert "Usage: feedline" in run([FEEDLINE, "look"], code=2).stderr


def test_version():
    assert run([FEEDLINE, "--version"]).stdout == f"feedline {fl.__version__}\n"


def test_check_lists_each_bad_or_odd_record(tmp_path):
    jpeg = encode(photograph(40, 40))
    png = encode(photograph(8, 8), "PNG")
    members = [("a.jpg", jpeg), ("a.txt", b"fine"), ("b.jpg", jpeg[:300]), ("b.txt", b"cut")]
    members += [
        ("c.jpg", png),
        ("c.txt", b" "),
        ("d.jpg", jpeg),
        ("e.jpg", jpeg),
        ("e.txt", b"\xff"),
    ]
    write_files(tmp_path, {"0.tar": tar_bytes(members), "1.tar": tar_bytes(members)[:2000]})
    report = json.loads(run([FEEDLINE, "check", tmp_path, "--json"], code=1).stdout)
    assert (report["samples"], [found["key"] for found in report["bad"]]) == (5, ["b", "e"])
    assert [(found["key"], found["reason"]) for found in report["odd"]] == [
        ("c", '"jpg" is named as JPEG, but is PNG; "txt" is empty'),
        ("d", '"txt" has no value'),
    ]
    assert "1.tar: it is truncated" in report["problems"][0]
    assert (
        f'bad      sample "b" of {tmp_path}/0.tar: "jpg" cannot be decoded'
        in run([FEEDLINE, "check", tmp_path], code=1).stdout
    )
    assert "truncated" in run([FEEDLINE, "check", tmp_path / "1.tar"], code=1).stdout
    assert "does not exist" in run([FEEDLINE, "check", tmp_path / "2.tar"], code=2).stderr


def test_check_and_inspect_take_the_options_of_open(tmp_path, photos, web):
    assert "24 samples were read: 0 bad, 0 odd" in run([FEEDLINE, "check", photos]).stdout
    write_files(tmp_path, {"a.csv": b"x;1,234\ny;nan\n"})
    options = [
        f"{web.url}/a.csv",
        "--header",
        "name,value",
        "--decimal",
        ",",
        "--storage-option",
        "requests=2",
    ]
    assert (
        f'line 2 of {web.url}/a.csv: "value" has NaN' in run([FEEDLINE, "check", *options]).stdout
    )
    assert "value: float64" in run([FEEDLINE, "inspect", *options]).stdout


def test_the_life_of_a_packed_dataset(photos, tmp_path):
    out = tmp_path / "out"

    def feedline(*arguments, code=0):
        return run([FEEDLINE, *arguments], code=code, cwd=tmp_path).stdout

    assert "0 of 24 samples repeat 0 others, by the method image" in feedline("dedup", photos)
    leaks = feedline("dedup", photos, "--against", photos / "cat", "--method", "exact", code=1)
    assert "8 of 24 samples repeat 8 of the other dataset's 8" in leaks
    feedline("dedup", photos, "--select", "duplicates", code=2)
    feedline("dedup", photos, "--select", "duplicates", "--destination", "second")
    assert "samples  16" in feedline(
        "inspect", photos, "--select", "duplicates", "--select", "second"
    )
    options = ["--format", "parquet", "--shards", "4", "--by", "hash", "--parity", "1"]
    options += ["--column-group", "pixels=image", "--source-format", "image_folder"]
    transforms = ["--op", "DecodeImage", "--op", 'Resize:{"size": [8, 8]}']
    text = feedline("pack", photos, out, "--select", "duplicates", *options, *transforms)
    assert f"revision 1 of {out} has 16 samples in 4 shards" in text
    added = feedline(
        "pack", photos, out, "--append", "--where", "label == 0", "--json", *transforms
    )
    assert json.loads(added)["added"] == 8
    text = feedline("inspect", out)
    assert "packed   revision 2, by hash\nshards   4 of" in text
    assert "image: uint8[8, 8, 3]" in text
    assert "classes  3\n         0 cat\n" in text
    assert json.loads(feedline("inspect", out, "--revision", "1", "--json"))["skew"]["count"] == 4
    text = feedline("reshard", out, "--shards", "5", "--dry-run")
    assert all(part in text for part in ("before   ", "skew", "to move  ", "nothing was changed"))
    assert "is at revision 3 now" in feedline("reshard", out, "--shards", "5")
    assert "removed the revisions [1, 2]" in feedline("gc", out)
    next(out.glob("pixels/*")).unlink()
    assert "it is missing" in feedline("verify", out, code=1)
    assert "restored from parity" in feedline("verify", out, "--repair")
    assert "all are intact" in feedline("verify", out)
    assert json.loads(feedline("check", out, "--json"))["samples"] == 24
    feedline("pack", photos, out, code=2)
    write_files(tmp_path / "bad", {"a/1.jpg": b"no", "a/2.jpg": encode(photograph(9, 9))})
    feedline("pack", "bad", "strict", *transforms, code=1)
    assert "1 samples were packed, 1 bad" in feedline(
        "pack", "bad", "lenient", "--skip-bad", *transforms, code=1
    )


def test_inspect_reports_the_skew_of_any_shards(tmp_path):
    write_files(tmp_path, {"a.txt": b"1\n" * 10, "b.txt": b"1\n" * 30})
    skew = json.loads(run([FEEDLINE, "inspect", tmp_path, "--json"]).stdout)["skew"]
    assert skew == {"count": 2, "smallest": 20, "mean": 40, "largest": 60, "ratio": 1.5}


def test_check_decodes_audio_and_frames(tmp_path):
    sound = sound_file(voice(900))
    write_files(tmp_path / "sounds", {"a.wav": sound, "b.wav": sound[:500]})
    text = run([FEEDLINE, "check", tmp_path / "sounds"], code=1).stdout
    assert 'b.wav: "audio" cannot be decoded: the audio file is truncated' in text
    write_files(write_frames(tmp_path / "frames", {"a": 2, "b": 2}), {"b/1.png": b"no"})
    text = run([FEEDLINE, "check", tmp_path / "frames", "--format", "frame_folder"], code=1).stdout
    assert '"frame 1" cannot be decoded' in text
    assert "2 samples were read: 1 bad" in text


def test_token_files_take_their_options(tmp_path):
    write_files(tmp_path, {"train.bin": bytes(66)})
    options = ["--dtype", "uint16", "--window", "8", "--shift-labels", "true", "--json"]
    assert json.loads(run([FEEDLINE, "inspect", tmp_path, *options]).stdout)["samples"] == 4
