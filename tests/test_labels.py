"""Labels, masks and padding give the loss that the model's own reference gives."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import feedline as fl
from feedline import ops
from media_support import END, sound_file, trained, voice, write_tokenizer, write_whisper_tokenizer
from support import noise, run

DOCUMENTS = [np.random.default_rng(n).integers(3, 90, n) for n in (5, 9, 3, 7, 6, 4, 8)]
BOTH_KINDS = "shift_labels=False.*transformers.*shift_labels=True.*next token"


def packed(**options):
    return fl.from_arrays({"input_ids": DOCUMENTS}).pack_sequences(16, "best_fit", **options)


def tiny_model(kind="gpt2", attention="sdpa"):
    """Its weights are large, so that attending to another document changes the loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    own = {
        "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        "llama": {"intermediate_size": 32},
    }
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=500, initializer_range=0.5, **sizes, **own[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def loss_of_each_alone(model):
    rows = [torch.from_numpy(document)[None] for document in DOCUMENTS]
    sums = [model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows]
    return pytest.approx(sum(sums) / sum(len(own) - 1 for own in DOCUMENTS), rel=1e-5)


def wrapped_tokenizer(**special):
    copy = Tokenizer.from_str(trained().to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=copy, **special)


def test_shift_labels_is_required_wherever_labels_are_made(tmp_path):
    np.arange(33, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    with pytest.raises(fl.ArgumentError, match=BOTH_KINDS):
        packed()
    with pytest.raises(fl.ArgumentError, match=BOTH_KINDS):
        fl.open(path, window=8, dtype="uint16")
    assert len(fl.open(path, columns=["input_ids"], window=8, dtype="uint16")) == 4
    command = [sys.executable, "-m", "feedline", "inspect", path, "--window=8", "--dtype=uint16"]
    assert "--shift-labels" in run(command, code=2).stderr
    assert json.loads(run([*command, "--shift-labels=false", "--json"]).stdout)["samples"] == 5


def test_rows_with_the_two_kinds_of_labels_are_not_mixed():
    with pytest.raises(fl.ArgumentError, match="pack them alike"):
        fl.mix([packed(shift_labels=True), packed(shift_labels=False)])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_plain_call_gives_the_loss_of_each_document_alone(kind, attention):
    model = tiny_model(kind, attention)
    (batch,) = fl.Loader(packed(shift_labels=False), 8, output="torch")
    assert model(**batch).loss.item() == loss_of_each_alone(model)


@pytest.mark.parametrize(
    "route",
    ["mixed and padded", "collated", "torch", "drop-in", "stored", "stored, torch", "wrapped"],
)
def test_so_it_does_by_any_route(route, tmp_path):
    from feedline.torch import DataLoader

    model = tiny_model()
    rows = packed(shift_labels=False)
    collate = transformers.default_data_collator

    def stored():
        fl.pack(rows, tmp_path, "parquet")
        return fl.open(tmp_path)

    (batch,) = {
        "mixed and padded": lambda: fl.Loader(fl.mix([rows]).map(dict), 8, collate="pad"),
        "collated": lambda: fl.Loader(rows, 8, collate=collate, executor="thread"),
        "torch": lambda: torch.utils.data.DataLoader(rows, 8),
        "drop-in": lambda: DataLoader(rows, 8, num_workers=1),
        "stored": lambda: fl.Loader(stored(), 8),
        "stored, torch": lambda: torch.utils.data.DataLoader(stored(), 8),
        "wrapped": lambda: fl.Loader(fl.from_python(list(rows)), 8),
    }[route]()
    moved = {name: torch.as_tensor(value).to("cpu") for name, value in batch.items()}
    assert model(**moved).loss.item() == loss_of_each_alone(model)


@pytest.mark.heavy
@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize("is_ours", [False, True])
def test_so_does_the_trainer(tmp_path, is_ours, has_tokenizer):
    from feedline.transformers import Trainer

    model = tiny_model()
    expected = loss_of_each_alone(model)
    rows = packed(shift_labels=False)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0, use_cpu=True, save_strategy="no", report_to=[]
    )
    tokenizer = wrapped_tokenizer(pad_token=END) if has_tokenizer else None
    trainer = (Trainer if is_ours else transformers.Trainer)(
        model, arguments, train_dataset=rows, processing_class=tokenizer
    )
    assert trainer.train().training_loss == expected
    assert trainer.evaluate(rows)["eval_loss"] == expected


def test_a_tokenizer_adds_no_mask_to_packed_rows_but_does_to_others():
    collate = transformers.DataCollatorWithPadding(wrapped_tokenizer(pad_token=END))
    assert "attention_mask" not in collate([dict(row) for row in packed(shift_labels=False)])
    plain = [{"input_ids": [4, 5], "position_ids": [0, 1]}]
    assert collate(plain)["attention_mask"].tolist() == [[1, 1]]


def test_packing_honours_the_masks_of_a_chat_template():
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}\n{% endif %}{% endfor %}"
    )
    chat = [
        {"role": "user", "content": "a question"},
        {"role": "assistant", "content": "yes it is"},
    ]
    encoded = wrapped_tokenizer().apply_chat_template(
        chat, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    data = fl.from_arrays({name: [np.array(values)] for name, values in encoded.items()})
    expected = np.where(encoded["assistant_masks"], encoded["input_ids"], -100).tolist()
    assert 0 < expected.count(-100) < len(expected)
    (row,) = data.pack_sequences(len(expected), shift_labels=False)
    assert row["labels"].tolist() == expected
    (row,) = data.map(dict).pack_sequences(len(expected), shift_labels=True)
    assert row["labels"].tolist() == [*expected[1:], -100]


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask", "loss_mask"])
def test_a_mask_must_fit_and_leave_something_to_learn(name):
    def labels(mask):
        data = fl.from_arrays({"input_ids": [[4, 5, 6]], name: [np.array(mask)]})
        return data.pack_sequences(3, shift_labels=False)[0]["labels"].tolist()

    assert labels([False, False, True]) == [-100, -100, 6]
    with pytest.raises(fl.SampleError, match="for each of the 3 tokens"):
        labels([0, 1])
    with pytest.raises(fl.Error, match="every token out of the loss"):
        labels([0, 0, 0])


def test_the_padding_that_documents_come_with_is_not_packed():
    fields = {"input_ids": [[4, 5, 0], [0, 6, 7]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}
    (row,) = fl.from_arrays(fields).pack_sequences(4, shift_labels=True)
    assert row["input_ids"].tolist() == [4, 5, 6, 7]
    assert row["labels"].tolist() == [5, -100, 7, -100]


@pytest.mark.parametrize("special", [{"pad_token": "[UNK]"}, {"eos_token": "[CLS]"}])
def test_padding_uses_the_tokenizers_pad_id(tmp_path, special):
    theirs = wrapped_tokenizer(**special)
    theirs.save_pretrained(tmp_path)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    texts = ["a", "some more words"]
    expected = theirs(texts, padding=True)["input_ids"]
    source = fl.from_arrays({"text": texts})
    data = source.map(ops.Tokenize(tmp_path))
    for own in [
        data,
        data.map(dict),
        source.map(dict, ops.Tokenize(tmp_path)),
        source.map(ops.Tokenize(tmp_path, field="text")).rename({"text": "input_ids"}),
        fl.zip([data, source]),
    ]:
        (batch,) = fl.Loader(own, 2, collate="pad")
        assert batch["input_ids"].tolist() == expected
    (batch,) = fl.Loader(data, 2, collate=fl.Pad(values={"input_ids": 77}))
    assert batch["input_ids"][0, -1] == 77
    assert data.pack_sequences(32, shift_labels=True)[0]["input_ids"][-1] == theirs.pad_token_id
    assert data.pack_sequences(32, shift_labels=True, pad_id=0)[0]["input_ids"][-1] == 0


def test_a_lone_tokenizer_file_tells_its_pad_token(tmp_path):
    theirs = Tokenizer.from_str(trained().to_str())
    theirs.add_special_tokens(["<pad>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    data = fl.from_arrays({"text": ["a", "some more words"]}).map(ops.Tokenize(tmp_path))
    (batch,) = fl.Loader(data, 2, collate="pad")
    assert batch["input_ids"][0, -1] == theirs.token_to_id("<pad>")


CHAT = [[{"role": "user", "content": "hello"}]]


@pytest.mark.parametrize(
    "fields",
    [
        {"id": ["x17"], "conversations": CHAT},
        {"prompt": ["hello"], "messages": CHAT},
        {"docId": ["x17"], "content": [b"hello"]},
        {"file_name": ["a.wav"], "audio": [b"RIFF"]},
    ],
    ids=" ".join,
)
def test_tokenize_does_not_take_metadata_for_the_text(tmp_path, fields):
    tokenize = ops.Tokenize(write_tokenizer(tmp_path))
    with pytest.raises(fl.ArgumentError, match="pass field="):
        fl.from_arrays(fields).map(tokenize)
    with pytest.raises(fl.SampleError, match="pass field="):
        fl.from_arrays(fields).map(dict, tokenize)[0]


@pytest.mark.parametrize(
    "fields", [{"review": ["hello"], "id": [3]}, {"content": ["hello"], "m": [{}]}]
)
def test_tokenize_still_finds_a_plain_text(tmp_path, fields):
    (sample,) = fl.from_arrays(fields).map(ops.Tokenize(write_tokenizer(tmp_path)))
    assert sample["input_ids"].tolist() == trained().encode("hello").ids


def test_an_image_op_does_not_take_the_mask_for_the_image():
    data = fl.from_arrays({"pixels": np.zeros((2, 3, 8, 8), np.float32), "mask": noise(2, 8, 8)})
    with pytest.raises(fl.ArgumentError, match='needs an image, but "pixels"'):
        data.map(ops.RandomHorizontalFlip())


@pytest.mark.parametrize("name", ["input_ids", "text"])
def test_a_multiple_for_tokens_leaves_images_of_one_size_alone(name):
    fields = {"image": np.ones((2, 3, 224, 224), np.float32), name: DOCUMENTS[:2]}
    (batch,) = fl.Loader(fl.from_arrays(fields).map(dict), 2, collate=fl.Pad(multiple_of=77))
    assert (batch["image"].shape, batch[name].shape) == ((2, 3, 224, 224), (2, 77))


def test_whispers_labels_give_the_references_loss(tmp_path):
    ids = write_whisper_tokenizer(tmp_path)
    texts = ["one two", "three"]
    data = fl.from_arrays({"audio": [sound_file(voice(8000))] * 2, "text": texts})
    data = data.map(fl.recipes.whisper(), ops.Tokenize(tmp_path, language="de"))
    (batch,) = fl.Loader(data, 2, collate="pad", output="torch")
    start = [ids[name] for name in ("startoftranscript", "de", "transcribe", "notimestamps")]
    whole = [torch.tensor([*start, *trained().encode(text).ids, 0]) for text in texts]
    pad = torch.nn.utils.rnn.pad_sequence
    inputs = pad([own[:-1] for own in whole], True, 0)
    targets = pad([own[1:] for own in whole], True, -100)
    assert torch.equal(batch["labels"], targets)
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 510}
    sizes |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**sizes, decoder_start_token_id=start[0])
    model = transformers.WhisperForConditionalGeneration(config).eval()
    logits = model(batch["input_features"], decoder_input_ids=inputs).logits
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets)
    assert model(**batch).loss.item() == pytest.approx(expected.item())


def test_whispers_language_is_required_unless_the_file_has_it(tmp_path):
    ids = write_whisper_tokenizer(tmp_path)
    for options, problem in [
        ({}, "pass language="),
        ({"language": "german"}, "must be a code"),
        ({"language": "de", "task": "en"}, "task must be"),
        ({"language": "de", "add_special_tokens": False}, "require Whisper's tokenizer"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            ops.Tokenize(tmp_path, **options)
    theirs = transformers.WhisperTokenizer.from_pretrained(tmp_path)
    theirs.set_prefix_tokens(language="en", task="translate")
    theirs.save_pretrained(tmp_path / "saved")
    (sample,) = fl.from_arrays({"text": ["one"]}).map(ops.Tokenize(tmp_path / "saved"))
    assert sample["labels"].tolist() == theirs("one")["input_ids"][1:]
    assert sample["labels"][1] == ids["translate"]


def test_a_recording_is_not_trimmed_away_from_its_transcript():
    fields = {"audio": [sound_file(voice(20_000))], "sentence": ["every word"]}
    data = fl.from_arrays(fields).map(ops.DecodeAudio())
    features = ops.WhisperLogMel(seconds=1)
    with pytest.raises(fl.SampleError, match=r"1\.25 s.*transcript"):
        data.map(features)[0]
    assert data.map(ops.PadOrTrim(16_000), features)[0]["input_features"].shape == (80, 100)


def test_a_callable_that_keeps_the_labels_does_not_let_other_classes_join(photos):
    pets, birds = (fl.open(photos, classes=names) for names in (["cat", "dog"], ["owl", "cat"]))
    with pytest.raises(fl.ArgumentError, match="different classes"):
        fl.concat([pets.map(dict), birds.map(dict)])
    renumbered = birds.map(lambda sample: sample | {"label": [2, 0][sample["label"]]})
    with pytest.warns(UserWarning, match="different classes"):
        assert len(fl.mix([pets, renumbered])) == len(pets) + len(birds)
