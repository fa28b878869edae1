"""Work that cannot fit in memory is refused, and does not abort the process."""

import json

import pytest

from media_support import write_tokenizer
from shards import write_shards
from support import run, script

UNDER_A_CAP = """
    import json, resource

    tokenizer, shards, output = sys.argv[1:]
    source = fl.from_arrays({"input_ids": np.ones((10, 3), int), "label": np.arange(10) % 2})
    mixed = fl.mix([source], length=10**11)
    # This one would fit the machine, but not the cap.
    smaller = fl.mix([source], length=2 * 10**8)
    plain = fl.from_arrays({"input_ids": np.zeros((10**11, 0), int)})

    def tokenize(text):
        return fl.from_arrays({"text": [text]}).map(fl.ops.Tokenize(tokenizer))[0]

    cases = {
        "split": lambda: mixed.split({"a": 0.5, "b": 0.5}),
        "smaller split": lambda: smaller.split({"a": 0.5, "b": 0.5}),
        "stratified split": lambda: smaller.split({"a": 0.5, "b": 0.5}, stratify="label"),
        "plain split": lambda: plain.split({"a": 0.5, "b": 0.5}),
        "filter": lambda: mixed.filter(bool),
        "plain filter": lambda: plain.filter(bool),
        "select": lambda: mixed[::2],
        "reversed select": lambda: mixed[6 * 10**7 :: -1],
        "zip": lambda: fl.zip([mixed]),
        "pack_sequences": lambda: mixed.pack_sequences(8, shift_labels=True),
        "balance": lambda: fl.Loader(mixed, 2, balance="label"),
        "buckets": lambda: fl.Loader(mixed, fl.Buckets(tokens=8)),
        "block shuffle": lambda: fl.Loader(mixed, 2, shuffle="block"),
        "blocks": lambda: fl.Loader(fl.mix([fl.open(shards)], length=10**11), 2),
        "statistics": mixed.statistics,
        "pack": lambda: fl.pack(mixed, output),
        "dedup": lambda: fl.dedup(mixed, output),
        "word": lambda: tokenize("a" * 50_000_000),
        "long text": lambda: tokenize("some words " * 1_000_000),
        "full shuffle": lambda: fl.Loader(mixed, 2, shuffle=True, workers=1).batch_at(-1),
        "repeats": lambda: fl.Loader(mixed, 2, repeats=2, workers=1).batch_at(-1),
        "cache": lambda: mixed.cache(memory="1MB")[10**10],
    }
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    outcomes = {}
    for name, case in cases.items():
        print(name, file=sys.stderr, flush=True)
        try:
            case()
            outcomes[name] = "done"
        except (fl.Error, MemoryError) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("huge")
    shards = write_shards(folder / "shards", "parquet", [10])
    arguments = [write_tokenizer(folder), shards, folder / "output"]
    return json.loads(run([*script(UNDER_A_CAP), *arguments]).stdout)


@pytest.mark.heavy
def test_a_table_for_each_of_too_many_samples_is_refused(outcomes):
    others = {"word", "long text", "full shuffle", "repeats", "cache"}
    for name in outcomes.keys() - others:
        assert "memory" in outcomes[name].lower(), name


def test_what_needs_no_such_table_works(outcomes):
    assert [outcomes[name] for name in ("full shuffle", "repeats", "cache")] == ["done"] * 3


def test_a_huge_word_is_a_bad_sample_and_a_long_text_is_not(outcomes):
    assert outcomes["word"].startswith("SampleError")
    assert "the limit is 8 MiB" in outcomes["word"]
    assert outcomes["long text"] == "done"
