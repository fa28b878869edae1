"""Sources that are watched or followed."""

import json
import os
import pickle
import shutil
import threading

import pytest

import feedline as fl
from shards import batch_numbers, record, shard_bytes
from support import encode, keys, photograph, write_files


def add(folder, name, numbers, cut=None):
    contents = shard_bytes(name.split(".", 1)[1], [record(n) for n in numbers])
    write_files(folder, {name: contents[: int(len(contents) * cut)] if cut else contents})


def epoch(loader):
    return [n for batch in loader for n in batch_numbers(batch)]


def take(batches, count):
    return [n for _ in range(count) for n in batch_numbers(next(batches))]


def is_even(sample):
    return sample["n"] % 2 == 0


@pytest.mark.parametrize(
    "kind", ["tar", "tfrecord", "parquet", "arrow", "npz", "jsonl", "csv", "txt", "jsonl.gz"]
)
def test_files_join_at_the_next_epoch_and_half_written_ones_wait(tmp_path, kind, caplog):
    add(tmp_path, f"m.{kind}", range(10))
    loader = fl.Loader(fl.open(tmp_path, watch=True), 4, shuffle=True)
    batches = iter(loader)
    seen = take(batches, 1)
    add(tmp_path, f"a.{kind}", range(10, 15))
    add(tmp_path, f"b.{kind}", range(15, 25), cut=0.31)
    write_files(tmp_path, {f"c.{kind}.tmp": b"junk", f".d.{kind}": b"junk", f"e.{kind}": b""})
    assert sorted(seen + epoch(batches)) == list(range(10))
    assert (sorted(epoch(loader)), len(loader)) == (list(range(15)), 4)
    assert f"b.{kind}" in caplog.text
    add(tmp_path, f"b.{kind}", range(15, 25))
    assert sorted(epoch(loader)) == list(range(25))
    (tmp_path / f"m.{kind}").unlink()
    assert sorted(epoch(loader)) == list(range(10, 25))
    assert (loader.stats()["samples"], loader.epoch) == (65, 4)


def test_images_keep_their_labels_as_classes_arrive(tmp_path):
    picture = encode(photograph(8, 8))
    write_files(tmp_path, {"dog/1.jpg": picture})
    loader = fl.Loader(fl.open(tmp_path, watch=True), 9)
    assert next(iter(loader))["label"].tolist() == [0]
    write_files(
        tmp_path, {"owl/1.jpg": picture, "dog/0.jpg": picture, "dog/half.jpg": picture[:99]}
    )
    os.utime(tmp_path / "dog/half.jpg", (2**33, 2**33))
    assert next(iter(loader))["label"].tolist() == [0, 0, 1]
    (tmp_path / "dog/1.jpg").unlink()
    assert next(iter(loader))["label"].tolist() == [0, 1]
    named = fl.Loader(fl.open(tmp_path, watch=True, classes=["dog", "owl", "cat"]), 9)
    write_files(tmp_path, {"cat/1.jpg": picture})
    assert next(iter(named))["label"].tolist() == [0, 1, 2]
    with pytest.raises(fl.SourceError, match=r'"cat" has arrived, and sorts before.*classes='):
        next(iter(loader))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_transforms_filters_splits_and_balance_grow_too(tmp_path, executor):
    add(tmp_path, "m.jsonl", range(40))
    data = fl.open(tmp_path, watch=True)
    parts = data.filter(is_even).map(dict).split({"train": 0.5, "val": 0.5})
    train, val = (fl.Loader(part, 8, executor=executor, workers=2) for part in parts.values())
    fixed = fl.Loader(data[:3], 8)
    before = epoch(train)
    add(tmp_path, "a.jsonl", range(40, 80))
    after = epoch(train)
    assert after[: len(before)] == before
    assert sorted(after + epoch(val)) == list(range(0, 80, 2))
    assert epoch(fixed) == [0, 1, 2]
    assert len(epoch(fl.Loader(fl.concat([data, data]), 8, balance="n"))) == 160


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_ranks_agree_on_what_has_arrived_and_a_resume_keeps_that(tmp_path, place, request):
    options = None
    shared = tmp_path / "listings"
    if place == "s3":
        options = request.getfixturevalue("s3").options()
        shared = "s3://data/listings"

    def loader(rank, world_size, folder="data"):
        data = fl.open(tmp_path / folder, watch=shared, storage_options=options)
        return fl.Loader(data, 3, shuffle=True, rank=rank, world_size=world_size)

    add(tmp_path / "data", "m.tar", range(10))
    first = loader(0, 2)
    add(tmp_path / "data", "a.tar", range(10, 20))
    second = loader(1, 2)
    seen = epoch(first)
    add(tmp_path / "data", "b.tar", range(20, 30))
    assert sorted(seen + epoch(second)) == list(range(20))
    seen = take(iter(second), 2)
    add(tmp_path / "data", "c.tar", range(30, 40))
    seen += take(iter(first), 2)
    state = json.loads(json.dumps(first.state_dict()))
    assert state == second.state_dict()
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    resumed = [loader(rank, 3, "moved") for rank in range(3)]
    for own in resumed:
        own.load_state_dict(state)
    assert sorted(seen + [n for own in resumed for n in epoch(own)]) == list(range(30))
    assert sorted(n for own in resumed for n in epoch(own)) == list(range(40))


def test_objects_that_arrive_in_a_bucket(s3):
    s3.put("growing/0.parquet", shard_bytes("parquet", [record(0)]))
    loader = fl.Loader(
        fl.open("s3://data/growing/*.parquet", storage_options=s3.options(), watch=True), 4
    )
    assert epoch(loader) == [0]
    s3.put("growing/1.parquet", shard_bytes("parquet", [record(1)]))
    assert epoch(loader) == [0, 1]


@pytest.mark.parametrize("kind", ["jsonl", "tfrecord"])
def test_following_takes_new_files_and_added_records_and_resumes_by_offset(tmp_path, kind):
    def loader():
        return fl.Loader(fl.open(tmp_path, follow=True).filter(judge), 4)

    def judge(sample):
        judged.append(sample["n"])
        return sample["n"] != 2

    def append(contents):
        with (tmp_path / f"m.{kind}").open("ab") as file:
            file.write(contents)

    judged = []
    more = shard_bytes(kind, [record(n) for n in range(9, 14)])
    add(tmp_path, f"m.{kind}", range(6))
    batches = iter(first := loader())
    assert take(batches, 1) == [0, 1, 3, 4]
    threading.Timer(0.05, add, [tmp_path, f"a.{kind}", range(6, 9)]).start()
    assert take(batches, 1) == [5, 6, 7, 8]
    assert sorted(judged) == list(range(9))
    state = first.state_dict()
    append(more[:20])
    threading.Timer(0.3, append, [more[20:]]).start()
    assert take(iter(first), 1) == [9, 10, 11, 12]
    (second := loader()).load_state_dict(state)
    batches = iter(second)
    assert take(batches, 1) == [9, 10, 11, 12]
    with pytest.raises(TypeError, match="no end"):
        len(second)
    (tmp_path / f"a.{kind}").unlink()
    with pytest.raises(fl.SourceError, match=f"a.{kind} was removed"):
        next(batches)


def test_ranks_that_follow_share_one_order(tmp_path):
    def batches(rank):
        data = fl.open(tmp_path / "data", watch=tmp_path / "listings", follow=True)
        return iter(fl.Loader(data, 2, rank=rank, world_size=2))

    add(tmp_path / "data", "m.tar", range(3))
    first = batches(0)
    add(tmp_path / "data", "z.tar", range(3, 6))
    assert take(first, 1) == [0, 2]
    add(tmp_path / "data", "a.tar", range(6, 8))
    assert (take(batches(1), 2), take(first, 1)) == ([1, 3, 5, 7], [4, 6])


def test_what_cannot_be_done_with_growing_data(tmp_path):
    add(folder := tmp_path / "data", "a.csv", range(4))
    watched = fl.open(folder, watch=True)
    followed = fl.open(folder, follow=True)
    assert keys(watched) == keys(fl.open(folder))
    for attempt, problem in [
        (lambda: fl.Loader(watched, 1, rank=0, world_size=2), "several ranks must agree.*watch="),
        (lambda: fl.Loader(watched, 1, sample_weights=[1] * 4), "yet to arrive"),
        (lambda: fl.Loader(watched, 1, record=tmp_path / "r"), "stays as it is"),
        (lambda: fl.Loader(watched, 1).batch_at(0, epoch=3), "latest pass"),
        (lambda: watched.split({"a": 1}, stratify="n"), "would move samples"),
        (lambda: fl.Loader(followed, 1, shuffle=True), "order of arrival"),
        (lambda: fl.concat([followed, watched]), "would not come last"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            attempt()
    next(iter(loader := fl.Loader(watched, 1)))
    state = loader.state_dict()
    add(folder, "b.csv", range(4, 8))
    with pytest.raises(fl.StateError, match=r"the listing .* does not exist"):
        fl.Loader(fl.open(folder, watch=tmp_path / "other"), 1).load_state_dict(state)
    write_files(folder, {"c.csv": b"other\nx\n"})
    with pytest.raises(fl.SourceError, match=r"schemas differ.*c\.csv"):
        iter(fl.Loader(watched, 1))


def test_a_file_that_is_replaced_is_not_taken_for_one_that_was_added_to(tmp_path, caplog):
    add(tmp_path, "log.jsonl", range(10, 14))
    followed = iter(fl.Loader(fl.open(tmp_path, follow=True), 4))
    watched = fl.Loader(fl.open(tmp_path, watch=True), 2)
    assert take(followed, 1)[:2] == take(iter(watched), 1) == [10, 11]
    state = watched.state_dict()
    (tmp_path / "log.jsonl").rename(tmp_path / "log-1.jsonl")
    add(tmp_path, "log.jsonl", range(20, 28))
    with pytest.raises(fl.SourceError, match=r"log\.jsonl was removed, replaced or truncated"):
        next(followed)
    with pytest.raises(fl.SourceError, match=r"log\.jsonl has changed since it was listed"):
        fl.Loader(fl.open(tmp_path, watch=True), 2).load_state_dict(state)
    watched.set_epoch(1)
    assert sorted(epoch(watched)) == [*range(10, 14), *range(20, 28)]
    assert "log.jsonl was removed or rewritten" in caplog.text


def test_a_writer_that_is_always_in_the_middle_of_a_record(tmp_path, caplog):
    write_files(tmp_path, {"a.jsonl": b'{"n": 0}\n', "b.csv": b'n,text\n0,"a"\n'})
    loader = fl.Loader(fl.open(tmp_path / "a.jsonl", watch=True), 4)
    for n, more in enumerate([b'{"n": 1}\n{"n":', b' 2}\n{"n"'], 2):
        with (tmp_path / "a.jsonl").open("ab") as file:
            file.write(more)
        assert epoch(loader) == list(range(n))
    assert "the end of a.jsonl waits" in caplog.text
    batches = iter(fl.Loader(fl.open(tmp_path / "b.csv", follow=True), 2))
    with (tmp_path / "b.csv").open("ab", buffering=0) as file:
        file.write(b'1,"two\n')
        threading.Timer(0.3, file.write, [b'lines"\n']).start()
        assert next(batches)["text"] == ["a", "two\nlines"]


def test_a_state_from_between_epochs_outlives_the_files_of_the_last(tmp_path):
    add(tmp_path, "a.tar", range(4))
    add(tmp_path, "b.tar", range(4, 8))
    epoch(first := fl.Loader(data := fl.open(tmp_path, watch=True), 4, shuffle=True))
    state = first.state_dict()
    pickled = pickle.dumps(data)
    add(tmp_path, "0.tar", range(8, 12))
    assert keys(pickle.loads(pickled)) == keys(data)
    (tmp_path / "a.tar").unlink()
    (second := fl.Loader(fl.open(tmp_path, watch=True), 4, shuffle=True)).load_state_dict(state)
    assert (second.epoch, sorted(epoch(second))) == (1, list(range(4, 12)))
    with pytest.raises(fl.StateError, match="it had seed 0"):
        fl.Loader(fl.open(tmp_path, watch=True), 4, shuffle=True, seed=1).load_state_dict(state)


def test_every_rank_takes_up_a_file_that_was_only_touched(tmp_path):
    add(folder := tmp_path / "data", "a.parquet", range(4))
    datasets = [fl.open(folder, watch=tmp_path / "listings") for _ in range(2)]
    ranks = [fl.Loader(datasets[rank], 2, rank=rank, world_size=2) for rank in range(2)]
    for _ in range(2):
        os.utime(folder / "a.parquet")
        assert [epoch(rank) for rank in ranks] == [[0, 2], [1, 3]]
