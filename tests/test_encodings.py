"""Text is UTF-8, has a byte-order mark, or is in the encoding that was given."""

import gzip
import json

import pytest

import feedline as fl
from shards import samples
from support import write_files

FORMATS = {
    "a.txt": lambda texts: "\n".join(texts) + "\n",
    "a.csv": lambda texts: "text\n" + "\n".join(texts) + "\n",
    "a.jsonl": lambda texts: "".join(f'{{"text": "{text}"}}\n' for text in texts),
    "a.json": lambda texts: "[" + ",\n".join(f'{{"text": "{text}"}}' for text in texts) + "]",
}
# In Shift-JIS, the second byte of the last letter is a backslash.
WORDS = {
    "shift_jis": "一覧表",
    "cp1252": "Zoë €",
    "gbk": "你好",
    "cp1251": "Привет",
    "cp949": "안녕",
}


def saved(folder, name, contents):
    return write_files(folder, {name: contents}) / name


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("encoding", WORDS)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding):
    texts = [f"plain {'x' * (n % 50)}y" for n in range(9000)] + [WORDS[encoding], "end"]
    path = saved(tmp_path, name, FORMATS[name](texts).encode(encoding))
    line = 9001 + (name == "a.csv")
    with pytest.raises(fl.SourceError, match=rf"{name}: line {line}: it is not UTF-8.*encoding="):
        fl.open(path)
    data = fl.open(path, encoding=encoding)
    assert (len(data), data[9000]) == (9002, {"text": WORDS[encoding]})


def test_a_header_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(fl.SourceError, match=r"line 1: it is not UTF-8.*encoding="):
        fl.open(saved(tmp_path, "a.csv", "größe,n\n".encode("cp1252") + "é,1\nü,2\n".encode()))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("encoding", "invalid"),
    [("shift_jis", b"\x81 "), ("utf-16-le", b"\x00\xd8"), ("utf-8", b"\xff"), ("ascii", b"\xe9")],
)
def test_bytes_that_are_invalid_in_the_given_encoding(tmp_path, name, encoding, invalid):
    contents = FORMATS[name](["one", "two", "t#ree"]).encode(encoding)
    contents = contents.replace("#".encode(encoding), invalid)
    with pytest.raises(UnicodeDecodeError):
        contents.decode(encoding)
    line = 3 + (name == "a.csv")
    with pytest.raises(fl.SourceError, match=rf"line {line}: it is not .*encoding="):
        fl.open(saved(tmp_path, name, gzip.compress(contents)), encoding=encoding)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("texts", [["one", "two"], ["Привет", "мир"], ["上海", "上"]], ids=ascii)
def test_utf16_needs_a_bom_or_its_name(tmp_path, name, encoding, texts):
    text = FORMATS[name](texts)
    expected = [{"text": text} for text in texts]
    path = saved(tmp_path, name, text.encode(encoding))
    with pytest.raises(fl.SourceError, match=r'line \d.*UTF-16 without.*encoding="utf-16-le"'):
        fl.open(path)
    assert samples(fl.open(path, encoding=encoding)) == expected
    assert (
        samples(fl.open(saved(tmp_path / "b", name, f"\ufeff{text}".encode(encoding)))) == expected
    )


def test_a_nul_or_a_replacement_character_in_the_text_is_kept(tmp_path):
    texts = ["one", "two\0", "\ufffd"]
    path = saved(tmp_path, "a.txt", "\n".join(texts).encode())
    assert [sample["text"] for sample in fl.open(path)] == texts
    assert fl.open(saved(tmp_path, "b.txt", b"a\0b\n"), encoding="utf-8")[0] == {"text": "a\0b"}


def test_letters_that_span_two_reads_are_whole(tmp_path):
    rows = [{"text": "猫😀" * (n % 97)} for n in range(3000)]
    path = saved(tmp_path, "a.json", json.dumps(rows, ensure_ascii=False).encode("gb18030"))
    assert samples(fl.open(path, encoding="gb18030")) == rows
