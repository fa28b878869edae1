"""Recording the delivered order, and replaying it."""

import itertools
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from support import Items, frozen, numbers, on_threads, uneven, valid_numbers

ORDER = {"shuffle": True, "in_order": False, "max_slip": 3, "workers": 4}


def take(loader, steps=None):
    return [frozen(batch) for batch in itertools.islice(loader, steps)]


@given(st.integers(1, 50), st.integers(1, 5), st.integers(1, 3), st.integers(0, 6), st.booleans())
def test_a_replay_gives_the_batches_of_a_run_that_crashed_and_resumed(
    tmp_path_factory, count, batch_size, world_size, stop, pad
):
    def ranks(**options):
        options |= {"world_size": world_size, "last": "pad" if pad else "keep"}
        return [on_threads(data, batch_size, rank=rank, **options) for rank in range(world_size)]

    data = uneven(count, count)
    path = tmp_path_factory.mktemp("record") / "order.jsonl"
    loaders = ranks(record=path, **ORDER)
    states = []
    expected = []
    stop %= len(loaders[0])
    for loader in loaders:
        batches = iter(loader)
        expected.append(take(batches, stop))
        states.append(loader.state_dict())
        take(batches, 2)  # These steps are lost in the crash.
    for loader, own in zip(ranks(record=path, **ORDER), expected, strict=True):
        loader.load_state_dict(states)
        own += take(loader) + take(loader)

    for loader, own in zip(ranks(replay=path, shuffle=True), expected, strict=True):
        assert frozen(loader.batch_at(stop, 1)) == own[len(loader) + stop]
        assert take(loader) + take(loader) == own

    # A replay can be stopped too, and resumed as a replay or as a free run.
    stop = min(stop + 1, len(loaders[0]) - 1)
    loaders = ranks(replay=path, shuffle=True)
    seen = [n for loader in loaders for n in valid_numbers(itertools.islice(loader, stop))]
    states = [loader.state_dict() for loader in loaders]
    for again, free, own in zip(ranks(replay=path, **ORDER), ranks(**ORDER), expected, strict=True):
        again.load_state_dict(states)
        assert take(again) == own[stop : len(again)]
        free.load_state_dict(states)
        seen += valid_numbers(free)
    assert sorted(seen) == list(range(count))


def test_a_replay_has_the_replacements_of_samples_that_timed_out(tmp_path):
    go = threading.Event()
    path = tmp_path / "order"
    data = fl.from_python(Items(12, lambda n: n != 3 or go.wait()))
    recorded = take(fl.Loader(data, 4, timeout=1, on_error="replace", record=path))
    go.set()
    assert recorded[0][2] == [True, True, True, False]
    assert take(fl.Loader(data, 4, replay=path)) == recorded


def test_a_replay_starts_and_ends_where_its_record_does(tmp_path):
    loader = fl.Loader(numbers(10), 2, record=tmp_path / "new/folder/{rank}.jsonl")
    loader.set_epoch(4)
    recorded = take(loader, 3)
    batches = iter(fl.Loader(numbers(10), 2, replay=tmp_path / "new/folder/0.jsonl"))
    assert take(batches, 3) == recorded
    with pytest.raises(fl.StateError, match="does not have step 3 of epoch 4; it has steps 0 to 2"):
        next(batches)


def test_a_replay_finds_steps_that_a_resume_has_shifted(tmp_path):
    first = fl.Loader(numbers(20), 3)
    second = fl.Loader(numbers(20), 4, record=tmp_path / "a")
    take(first, 3)
    second.load_state_dict(first.state_dict())
    recorded = take(second)
    loader = fl.Loader(numbers(20), 4, replay=tmp_path / "a")
    assert [frozen(loader.batch_at(step)) for step in (2, 3, 4)] == recorded == take(loader)


VERSION_1 = [
    '{"feedline_record":1,"rank":1,"world_size":2,"batch_size":2,"last":"pad","start":{"version":1,'
    '"plan":{"version":1,"shuffle":"none","seed":0,"blocks":null,"balance":null,"weights":null,'
    '"repeats":null,"buckets":null},'
    '"fingerprint":{"samples":7,"keys":"KEYS",'
    '"sizes":"SIZES","selection":"0000000000000000"},"epoch":0,"position":0,'
    '"resumed":null,"out_of_order":null,"listing":null}}',
    '{"epoch":0,"max_slip":0,"from":{"position":0,"owed":[],"early":[]}}',
    '{"epoch":0,"step":0,"indices":[1,3],"positions":[1,3]}',
    '{"epoch":0,"step":1,"indices":[5,0],"positions":[5,7],"stand_ins":[1]}',
]
RANK_1 = {"batch_size": 2, "last": "pad", "rank": 1, "world_size": 2}


@pytest.fixture
def record(tmp_path):
    list(fl.Loader(numbers(7), record=tmp_path / "order", **RANK_1))
    return tmp_path / "order.rank1"


def replay(record, data=None, **options):
    return fl.Loader(data or numbers(7), replay=record.with_suffix(""), **RANK_1 | options)


def test_version_1_of_the_record_is_pinned(record):
    hashes = fl.Loader(numbers(7), 1).state_dict()["fingerprint"]
    text = "\n".join(VERSION_1).replace("KEYS", hashes["keys"]).replace("SIZES", hashes["sizes"])
    assert record.read_text() == text + "\n"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.rstrip(),
        lambda text: text + '{"epoch":1,"max_sl',
    ],
)
def test_a_record_that_was_edited_or_cut_short_is_read_and_added_to(record, change):
    record.write_text(change(record.read_text()), encoding="utf-8")
    assert valid_numbers(replay(record)) == [1, 3, 5]
    loader = fl.Loader(numbers(7), record=record.with_suffix(""), **RANK_1)
    loader.set_epoch(1)
    list(loader)
    loader = replay(record)
    assert valid_numbers(loader) + valid_numbers(loader) == [1, 3, 5] * 2


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ('"feedline_record":1', '"feedline_record":2', "a newer Feedline"),
        ('"feedline_record"', '"other"', "is not a Feedline record"),
        ('"step":1', '"step":2', "line 4 does not follow"),
        ('"indices":[1,3]', '"indices":[1,7]', "line 3 has samples"),
        ('"positions":[5,7]', '"positions":[3,7]', "line 4 has samples"),
        ('"positions":[1,3]', '"positions":[1,', "line 3 is neither"),
        ('"owed":[]', '"owed":[1]', "line 2 starts no possible pass"),
    ],
)
def test_a_damaged_record_is_refused(record, good, bad, message):
    record.write_text(record.read_text().replace(good, bad))
    with pytest.raises(fl.StateError, match=message):
        replay(record)


def test_another_runs_record_is_neither_replayed_nor_overwritten(record, tmp_path):
    text = record.read_text()
    for options, message in [({"seed": 1}, "seed 0"), ({"batch_size": 3}, "batch_size 2")]:
        with pytest.raises(fl.StateError, match=f"another run: it had {message}"):
            replay(record, **options)
        with pytest.raises(fl.StateError, match="another run"):
            fl.Loader(numbers(7), record=tmp_path / "order", **RANK_1 | options)
    with pytest.raises(fl.StateError, match="7 samples"):
        replay(record, numbers(8))
    with pytest.raises(FileNotFoundError, match=r"order\.rank0"):
        replay(record, rank=0)
    (notes := tmp_path / "notes").write_text(json.dumps({"my": "work"}))
    with pytest.raises(fl.StateError, match="not a Feedline record"):
        fl.Loader(numbers(7), 2, record=notes)
    assert (record.read_text(), json.loads(notes.read_text())) == (text, {"my": "work"})
