"""Folders that hold replaced or uncommitted files never give their rows."""

import pytest

import feedline as fl
from layout_support import column, lines, parquet
from support import write_files

LOGS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-6d2c.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Paimon": "snapshot/snapshot-2",
    "Structured Streaming": "_spark_metadata/0",
}
DATA_FOLDERS = {"Iceberg": "data/day=1", "Hudi": "2020/01", "Paimon": "day=1/bucket-0"}


@pytest.mark.parametrize("name", LOGS)
def test_a_table_with_a_log_is_refused_however_it_is_reached(tmp_path, publish, name):
    inner = DATA_FOLDERS.get(name, "day=1")
    files = {
        f"lake/t/{LOGS[name]}": b"{}",
        f"lake/t/{inner}/old.parquet": parquet(n=[1, 2]),
        f"lake/t/{inner}/new.parquet": parquet(n=[1]),
        "lake/plain/0.parquet": parquet(n=[7]),
    }
    open_lake = publish(write_files(tmp_path, files))
    top = inner.split("/")[0]
    for path in (
        "lake",
        "lake/t",
        "lake/t/",
        f"lake/t/{top}",
        f"lake/t/{inner}",
        f"lake/t/{inner}/*.parquet",
        "lake/t/**/*.parquet",
        "**/*.parquet",
        ["lake/plain", "lake/t"],
    ):
        with pytest.raises(fl.SourceError, match=f"lake/t is .*{name}.*Read it with"):
            open_lake(path)
    with pytest.raises(fl.SourceError, match=name):
        open_lake("lake/t", format="parquet")
    assert column(open_lake([f"lake/t/{inner}/new.parquet"]), "n") == [1]
    assert column(open_lake("lake/plain"), "n") == [7]
    assert column(open_lake("lake/p*/*.parquet"), "n") == [7]


def test_a_folder_named_metadata_is_no_log(tmp_path, publish):
    files = {"data/0.parquet": parquet(n=[1]), "metadata/notes.json": b"{}"}
    open_folder = publish(write_files(tmp_path, files))
    assert column(open_folder(), "n") == column(open_folder("data"), "n") == [1]


def test_uncommitted_output_does_not_match_a_glob(tmp_path, publish):
    files = {"part-0.jsonl": lines({"n": 1}), "_temporary/0/task/part-0.jsonl": lines({"n": 2})}
    open_folder = publish(write_files(tmp_path, files))
    assert column(open_folder("**/*.jsonl"), "n") == column(open_folder(), "n") == [1]
