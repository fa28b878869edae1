"""Tokenising, token files and packed sequences."""

import itertools
import json
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import feedline as fl
from feedline import ops
from media_support import END, library_texts, trained, write_megatron, write_tokenizer
from support import frozen

KINDS = ["bpe", "wordpiece", "unigram"]
PIECES = [
    *"aZ09 \t\n\r'.-_é中🙂\u00a0\u0301\u2028٣²",
    "'s",
    "'LL",
    "'re",
    "  ",
    "self",
    END,
    "[CLS]",
]
texts = st.text() | st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {kind: write_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def ids(texts, *transforms):
    return [
        sample["input_ids"].tolist() for sample in fl.from_arrays({"text": texts}).map(transforms)
    ]


@given(st.lists(texts, min_size=1, max_size=20), st.sampled_from(KINDS), st.booleans())
def test_tokenize_gives_the_ids_of_tokenizers(tokenizers, texts, kind, special):
    expected = [trained(kind).encode(text, add_special_tokens=special).ids for text in texts]
    assert ids(texts, ops.Tokenize(tokenizers[kind], special)) == expected
    assert (
        ids([text.encode() for text in texts], ops.Tokenize(tokenizers[kind], special)) == expected
    )


@pytest.mark.parametrize("kind", KINDS)
def test_it_does_so_on_real_text(tokenizers, kind):
    texts = [text[:3000] for text in library_texts()[::4]]
    expected = [[*own.ids, 0] for own in map(trained(kind).encode, texts)]
    assert ids(texts, ops.Tokenize(tokenizers[kind].parent, eos=END)) == expected


GPT_4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
GPT_4 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def by_pattern(pattern):
    bytes_alone = pre_tokenizers.ByteLevel(False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_alone])


@pytest.mark.parametrize(
    ("split", "normalizer"),
    [
        (pre_tokenizers.ByteLevel(False), None),
        (pre_tokenizers.ByteLevel(True), None),
        (pre_tokenizers.ByteLevel(False, use_regex=False), None),
        (pre_tokenizers.ByteLevel(False), normalizers.Strip()),
        (
            pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
            None,
        ),
        (by_pattern(GPT_4), None),
        (by_pattern(GPT_4.replace("{1,3}", "")), normalizers.NFC()),
        (by_pattern(r"[^\n]+|\n"), None),
        (pre_tokenizers.BertPreTokenizer(), normalizers.BertNormalizer()),
    ],
)
def test_remembering_words_changes_no_id(tmp_path, split, normalizer):
    """Each word of the texts is a token of its own, so a cut in another place would show."""
    rng = np.random.default_rng(0)
    pieces = [*PIECES, *"(=<\u0338\x01", "a.b"]
    texts = ["".join(rng.choice(pieces, 12)) for _ in range(3000)]
    theirs = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    theirs.pre_tokenizer = split
    theirs.normalizer = normalizer
    special = {"special_tokens": ["[UNK]", END, "a.b"], "show_progress": False}
    theirs.train_from_iterator(texts, trainers.WordLevelTrainer(**special))
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert ids(texts, ops.Tokenize(tmp_path)) == [theirs.encode(text).ids for text in texts]


def test_only_max_length_truncates_and_that_is_counted(tmp_path):
    theirs = Tokenizer.from_str(trained("wordpiece").to_str())
    texts = ["a b c d e f g h", "a"]
    theirs.enable_truncation(5)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert len(ids(texts, ops.Tokenize(tmp_path))[0]) == 10
    data = fl.from_arrays({"text": texts}).map(ops.Tokenize(tmp_path, max_length=5))
    (batch,) = loader = fl.Loader(data, 2, collate="pad", prefetch_next_epoch=False)
    theirs.enable_padding()
    assert batch["input_ids"].tolist() == [own.ids for own in theirs.encode_batch(texts)]
    assert batch["attention_mask"].tolist() == [[1] * 5, [1, 1, 1, 0, 0]]
    assert loader.stats()["events"]["texts_truncated"] == 1


def test_bad_texts_and_tokenizers_are_named(tokenizers, tmp_path):
    with pytest.raises(fl.SampleError, match="invalid UTF-8 at byte 2"):
        ids([b"ab\xff"], ops.Tokenize(tokenizers["bpe"]))
    (tmp_path / "cut.json").write_text("{")
    for make, problem in [
        (lambda: ops.Tokenize("gpt2"), "path of a tokenizer.json"),
        (lambda: ops.Tokenize(tmp_path / "cut.json"), "cannot be used"),
        (lambda: ops.Tokenize(tokenizers["bpe"], eos="</s>"), "no token"),
        (lambda: ops.Tokenize(tokenizers["unigram"], max_length=2), "2 special tokens"),
        (lambda: fl.from_arrays({"text": ["a"]}).pack_sequences(4, shift_labels=True), "Tokenize"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            make()


@given(st.integers(2, 200), st.integers(1, 40), st.sampled_from(["uint16", "uint32"]))
def test_windows_have_each_token_once_as_a_label(tmp_path_factory, count, window, dtype):
    tokens = np.iinfo(dtype).max - np.arange(count, dtype=dtype)
    tokens.tofile(path := tmp_path_factory.mktemp("tokens") / "train.bin")
    batches = list(fl.Loader(fl.open(path, window=window, dtype=dtype, shift_labels=True), 3))
    inputs, labels = (np.concatenate([own[name] for own in batches]) for name in batches[0])
    assert (inputs.dtype, inputs.shape) == (np.int64, (-(-(count - 1) // window), window))
    assert inputs[labels != -100].tolist() == tokens[:-1].tolist()
    assert labels[labels != -100].tolist() == tokens[1:].tolist()
    same = fl.open(path, window=window, dtype=dtype, shift_labels=False)
    assert [own for row in same for own in row["labels"] if own != -100] == tokens.tolist()


def test_windows_of_several_files_and_of_a_server_are_the_same(web, tmp_path):
    for number in range(3):
        np.arange(100 * number, 100 * number + 81, dtype=np.uint16).tofile(
            tmp_path / f"{number}.bin"
        )
    local, remote = (
        fl.Loader(fl.open(place, window=8, dtype=np.uint16, shift_labels=True), 4, shuffle="full")
        for place in (tmp_path, f"{web.url}/{{0..2}}.bin")
    )
    batches = list(local)
    assert list(map(frozen, remote)) == list(map(frozen, batches))
    assert all((batch["labels"] == batch["input_ids"] + 1).all() for batch in batches)
    assert sum(len(batch.indices) for batch in batches) == 30


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_files_give_documents_windows_and_packed_rows(tmp_path, dtype):
    stem = write_megatron(tmp_path / "books", [[[1, 2], [3]], [[4]], [[5, 6, 7, 8, 9]]], dtype)
    for name in (tmp_path, stem, stem.with_suffix(".bin"), stem.with_suffix(".idx")):
        found = [sample["input_ids"].tolist() for sample in fl.open(name)]
        assert found == [[1, 2, 3], [4], [5, 6, 7, 8, 9]]
    assert fl.open(stem, window=4, shift_labels=True)[1]["labels"].tolist() == [6, 7, 8, 9]
    row = fl.open(stem).pack_sequences(6, shift_labels=True)[0]
    assert {name: value.tolist() for name, value in row.items()} == {
        "input_ids": [1, 2, 3, 4, 5, 6],
        "labels": [2, 3, -100, -100, 6, 7],
        "position_ids": [0, 1, 2, 0, 0, 1],
        "segment_ids": [1, 1, 1, 2, 3, 3],
    }


def test_bad_token_files_are_named(tmp_path):
    (path := tmp_path / "odd.bin").write_bytes(bytes(11))
    for options, problem in [
        ({"window": 2, "dtype": "uint16"}, "odd.bin.*11 bytes are not a whole number of uint16"),
        ({"window": 2}, "dtype="),
        ({"dtype": "uint8"}, "window="),
        ({"window": 2, "dtype": "float32"}, "dtype must be"),
        ({"window": 0, "dtype": "uint8"}, "window must be"),
    ]:
        with pytest.raises(fl.Error, match=problem):
            fl.open(path, **options)


def test_other_windows_cannot_resume_and_a_header_is_not_taken_for_tokens(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    first, second = (
        fl.Loader(fl.open(path, window=own, dtype="uint16", shift_labels=True), 2)
        for own in (128, 140)
    )
    with pytest.raises(fl.StateError):
        second.load_state_dict(first.state_dict())
    np.save(tmp_path / "train.npy", np.arange(1000, dtype=np.uint16))
    windows = fl.open(tmp_path / "train.npy", window=8, dtype="uint16", shift_labels=True)
    assert windows[0]["input_ids"].tolist() == list(range(8))


def test_a_token_file_that_shrinks_is_an_error_and_no_crash(tmp_path):
    np.arange(50_000, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    data = fl.open(path, window=100, dtype="uint16", shift_labels=True)
    os.truncate(path, 100)
    with pytest.raises(fl.Error, match=r"train\.bin"):
        list(fl.Loader(data, 50))


def numbered(lengths):
    """Documents in which no token comes twice. The first is 1."""
    ends = np.cumsum([1, *lengths])
    return [np.arange(start, end) for start, end in itertools.pairwise(ends)]


@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=30).filter(any),
    st.integers(1, 24),
    st.sampled_from(["concat", "best_fit"]),
    st.integers(1, 3),
)
def test_packing_gives_each_token_once_with_its_boundaries(lengths, length, method, world):
    documents = numbered(lengths)
    data = fl.from_arrays({"input_ids": documents}).pack_sequences(
        length, method, shift_labels=True
    )
    owner = {token: number for number, own in enumerate(documents) for token in own.tolist()}
    ranks = [list(fl.Loader(data, 2, shuffle=True, rank=r, world_size=world)) for r in range(world)]
    assert len(set(map(len, ranks))) == 1
    pieces = []
    for batch in itertools.chain(*ranks):
        for tokens, labels, positions, segments in zip(
            *(own[batch.valid] for own in batch.values()), strict=True
        ):
            assert (tokens[segments == 0] == 0).all()
            assert (labels[segments == 0] == -100).all()
            for segment in range(1, segments.max() + 1):
                own = tokens[is_own := segments == segment].tolist()
                assert positions[is_own].tolist() == list(range(len(own)))
                following = [n + 1 if owner.get(n + 1) == owner[n] else -100 for n in own]
                assert labels[is_own].tolist() == following
                assert len({owner[token] for token in own}) == 1
                pieces.append(own)
    assert sorted(itertools.chain(*pieces)) == list(owner)
    if method == "concat":
        assert len(data) == -(-sum(lengths) // length)
    else:
        assert len(pieces) == sum(-(-own // length) for own in lengths)


def test_unshifted_labels_never_cross_a_boundary():
    data = fl.from_arrays({"input_ids": numbered([2, 3])})
    (row,) = data.pack_sequences(6, shift_labels=False, pad_id=99)
    assert row["input_ids"].tolist() == [1, 2, 3, 4, 5, 99]
    assert row["labels"].tolist() == [-100, 2, -100, 4, 5, -100]


def test_tokens_that_a_documents_labels_ignore_stay_ignored():
    fields = {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7]],
        "labels": [[-100, -100, 3, 4], [-100, -100, 7]],
    }
    data = fl.from_arrays({name: list(map(np.array, rows)) for name, rows in fields.items()})
    (batch,) = fl.Loader(data.pack_sequences(5, shift_labels=True), 2, collate="pad")
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 3, 4, -100, -100], [7, -100, -100, -100, -100]]
    assert "attention_mask" not in batch
    (row,) = data.pack_sequences(7, shift_labels=False)
    assert row["labels"].tolist() == [-100, -100, 3, 4, -100, -100, 7]
    with pytest.raises(fl.SampleError, match="each token itself or -100"):
        fl.from_arrays({"input_ids": [[1, 2]], "labels": [[2, 3]]}).pack_sequences(
            4, shift_labels=True
        )


def test_best_fit_wastes_little_of_real_text(tokenizers):
    definitions = [part for text in library_texts()[::3] for part in text.split("\n\n\n")]
    data = fl.from_arrays({"text": definitions}).map(ops.Tokenize(tokenizers["bpe"], eos=END))
    (batch,) = fl.Loader(
        packed := data.pack_sequences(2048, "best_fit", shift_labels=True), len(packed)
    )
    print(
        f"best fit wastes {(waste := (batch['segment_ids'] == 0).mean()):.2%} of {len(packed)} rows"
    )
    assert waste < 0.02
    assert f"{waste:.2%} padding" in fl.Loader(packed, 1).explain()


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_tokens_are_kept_until_the_data_or_the_tokenizer_changes(tmp_path):
    calls = tmp_path / "calls"
    path = write_lines(tmp_path / "a.jsonl", ["some words", *["and more of them"] * 199])
    write_tokenizer(tmp_path)

    def count(sample):
        with open(calls, "a") as file:
            file.write(".")
        return sample

    watch = fl.pure(count, version="1")

    def packed():
        calls.write_text("")
        data = (
            fl.open(path).map(watch, ops.Tokenize(tmp_path)).pack_sequences(64, shift_labels=True)
        )
        return data[0]["input_ids"][data[0]["segment_ids"] == 1].tolist()

    assert packed() == packed() == trained().encode("some words").ids
    # Only the check for edits has run.
    assert len(calls.read_text()) == 16
    write_lines(path, ["other text"])
    assert packed() == trained().encode("other text").ids
    earlier = fl.open(path).map(watch, ops.Tokenize(tmp_path))
    write_tokenizer(tmp_path, "wordpiece")
    earlier.pack_sequences(64, shift_labels=True)
    assert packed() == trained("wordpiece").encode("other text").ids


def test_kept_tokens_that_are_cut_short_are_made_again(tmp_path, monkeypatch, tokenizers):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    data = fl.open(write_lines(tmp_path / "a.jsonl", ["some words"] * 50))
    data = data.map(ops.Tokenize(tokenizers["bpe"]))
    expected = list(map(frozen, fl.Loader(data.pack_sequences(16, shift_labels=True), 4)))
    (kept,) = [path for path in (tmp_path / "cache/prepared").iterdir() if not path.suffix]
    os.truncate(kept, kept.stat().st_size - 9)
    assert list(map(frozen, fl.Loader(data.pack_sequences(16, shift_labels=True), 4))) == expected


def test_kept_tokens_that_are_damaged_are_never_given(tmp_path, monkeypatch, tokenizers):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    data = fl.open(write_lines(tmp_path / "a.jsonl", ["some words"] * 500))
    data = data.map(ops.Tokenize(tokenizers["bpe"]))
    expected = list(map(frozen, fl.Loader(data.pack_sequences(16, shift_labels=True), 4)))
    (kept,) = [path for path in (tmp_path / "cache/prepared").iterdir() if not path.suffix]
    stored = np.fromfile(kept, np.uint8)
    stored[3000] ^= 1
    stored.tofile(kept)
    with pytest.raises(fl.Error, match="they are damaged"):
        list(fl.Loader(data.pack_sequences(16, shift_labels=True), 4))
    assert list(map(frozen, fl.Loader(data.pack_sequences(16, shift_labels=True), 4))) == expected


def test_bad_documents_raise_or_are_counted(tokenizers, caplog):
    data = fl.from_arrays({"text": [b"fine words", b"\xff"]})
    data = data.map(ops.Tokenize(tokenizers["bpe"], max_length=2))
    with pytest.raises(fl.SampleError, match="UTF-8"):
        data.pack_sequences(8, shift_labels=True)
    assert data.pack_sequences(8, skip_bad=True, shift_labels=True)[0]["segment_ids"].sum() == 2
    assert "bad documents were left out: 1" in caplog.text
    assert "texts_truncated: 1" in caplog.text


def test_packed_rows_pickle_and_resume_but_not_as_other_rows():
    documents = fl.from_arrays({"input_ids": numbered([7] * 40)})
    data = documents.pack_sequences(10, shift_labels=True)
    whole, loader = (fl.Loader(data, 4, shuffle=True) for _ in range(2))
    next(iter(loader))
    resumed = fl.Loader(pickle.loads(pickle.dumps(data)), 4, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert list(map(frozen, resumed)) == list(map(frozen, whole))[1:]
    other = fl.Loader(documents.pack_sequences(10, "best_fit", shift_labels=True), 4, shuffle=True)
    with pytest.raises(fl.StateError):
        other.load_state_dict(loader.state_dict())
