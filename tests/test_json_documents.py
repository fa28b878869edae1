"""JSON that is not one object to a line."""

import gzip
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from shards import epoch_numbers, samples
from support import run, script, write_files

ROWS = [{"n": n, "text": f'é "{n}" \\ ]}} ,', "turns": [{"from": "human"}]} for n in range(40)]
SAVED = {
    "one line": json.dumps(ROWS).encode(),
    "minified": json.dumps(ROWS, separators=",:", ensure_ascii=False).encode(),
    "indented": json.dumps(ROWS, indent=2).encode() + b"\n",
    "BOM and CRLF": json.dumps(ROWS, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": json.dumps(ROWS, indent=1).replace("\n", "\r").encode(),
    "UTF-16": json.dumps(ROWS, indent=1).encode("utf-16"),
    "gzip": gzip.compress(json.dumps(ROWS).encode()),
    "an object a line": ("[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]").encode(),
    "under data": json.dumps({"version": 1.1, "meta": {"a": []}, "data": ROWS, "n": 9}).encode(),
    "indented under data": json.dumps({"data": ROWS}, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "objects end to end": "".join(map(json.dumps, ROWS)).encode(),
    "objects and commas": ",\n".join(map(json.dumps, ROWS)).encode(),
}


def opened(folder, contents, name="a.json", **options):
    contents = contents.encode() if isinstance(contents, str) else contents
    return fl.open(write_files(folder, {name: contents}) / name, **options)


@pytest.mark.parametrize("how", SAVED)
def test_the_same_objects_however_they_were_saved(tmp_path, web, how):
    assert samples(opened(tmp_path, SAVED[how])) == ROWS
    remote = fl.open(f"{web.url}/a.json")
    assert sorted(epoch_numbers(remote, shuffle=True)) == list(range(40))


def test_llava_with_mixed_ids_and_rows_without_an_image(tmp_path):
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}]
    rows = [
        {"id": "000033471", "image": "coco/a.jpg", "conversations": turns},
        {"id": 12, "image": "gqa/b.jpg", "conversations": turns},
        {"id": "x_0", "model": "", "conversations": turns[:1]},
    ]
    files = {"set/a.json": json.dumps(rows[:2]), "set/b.json": json.dumps(rows[2:], indent=1)}
    write_files(tmp_path, {name: text.encode() for name, text in files.items()})
    data = fl.open(tmp_path / "set")
    expected = [{"image": None, "model": None} | row for row in rows]
    assert samples(data) == expected
    assert next(iter(fl.Loader(data, 3)))["id"] == ["000033471", 12, "x_0"]
    fl.pack(data, tmp_path / "packed", "parquet")
    assert samples(fl.open(tmp_path / "packed")) == expected


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text('a"\\[]{},:\né\ufeff'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"}'), inner, max_size=3),
    max_leaves=6,
)


@given(values=st.lists(VALUES, min_size=1, max_size=5), indent=st.sampled_from([None, 0, 2]))
def test_an_array_is_what_pythons_json_reads(tmp_path_factory, values, indent):
    text = json.dumps([{"v": value} for value in values], indent=indent, ensure_ascii=False)
    assert samples(opened(tmp_path_factory.mktemp("json"), text)) == json.loads(text)


def test_an_item_that_is_no_sample_spoils_only_itself(tmp_path):
    data = opened(tmp_path, '[{"n": 0}, null, {"n": 2, "t": "\\ud83d"}, {"n": 3, "x": NaN}]')
    assert epoch_numbers(data, on_error="replace") == [0, 3]
    with pytest.raises(fl.SampleError, match=r"record 1 of .*not a JSON object"):
        data[1]


def test_a_file_with_one_object_is_judged_by_the_others(tmp_path):
    line = json.dumps(ROWS[0]).encode() + b"\n"
    assert samples(opened(tmp_path, line, "one.jsonl")) == ROWS[:1]
    write_files(tmp_path, {"spark/part-0.json": 2 * line, "spark/part-1.json": line})
    assert samples(fl.open(tmp_path / "spark")) == 3 * ROWS[:1]
    write_files(tmp_path, {f"each/{n}.json": b'{\n "n": %d\n}' % n for n in range(3)})
    assert epoch_numbers(fl.open(tmp_path / "each")) == [0, 1, 2]
    with pytest.raises(fl.SourceError, match=r"0\.json: .*perhaps metadata.*one sample"):
        fl.open(tmp_path / "each/0.json")
    write_files(tmp_path, {"set/a.json": SAVED["indented"], "set/about.json": b'{"n": 40}'})
    with pytest.raises(fl.SourceError, match=r"about\.json: .*perhaps metadata.*glob"):
        fl.open(tmp_path / "set")


def test_a_remote_array_is_read_by_ranges(tmp_path, web):
    rows = [{"n": n, "text": "x" * 1000} for n in range(4000)]
    write_files(tmp_path, {"a.json": json.dumps(rows).encode()})
    data = fl.open(f"{web.url}/a.json")
    before = web.bytes_sent()
    assert data[3000] == rows[3000]
    assert web.bytes_sent() - before < 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_array(tmp_path):
    piece = gzip.compress(b'{"text": "%b"},' % (b"x" * 10_000) * 100, 1)
    parts = [gzip.compress(b'{"data": ['), piece * 100, gzip.compress(b'{"text": ""}]}')]
    source = """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        before = peak()
        print(len(fl.open(sys.argv[1])), peak() - before)
    """
    path = write_files(tmp_path, {"a.json.gz": b"".join(parts)}) / "a.json.gz"
    rows, growth = map(int, run([*script(source), path]).stdout.split())
    assert rows == 10_001
    assert growth < 40 << 20


@pytest.mark.parametrize("how", ["indented", "BOM and CRLF", "indented objects"])
def test_rows_in_a_json_file_beside_json_lines_are_read(tmp_path, how):
    lines = "".join(json.dumps(row) + "\n" for row in ROWS[:3]).encode()
    files = {"a.jsonl": lines, "b.json": SAVED[how], "about.json": b'{\n "rows": 43\n}\n'}
    write_files(tmp_path, files)
    for source in (tmp_path, tmp_path / "*"):
        assert samples(fl.open(source)) == ROWS[:3] + ROWS
