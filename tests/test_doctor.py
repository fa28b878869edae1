"""`feedline doctor` and `feedline bench storage`."""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl
from shards import masked_crc, tar_bytes
from support import run, write_files

FEEDLINE = Path(sys.executable).with_name("feedline")


def doctor(data, *options, code=0, duration="0.6s"):
    return run([FEEDLINE, "doctor", data, "--duration", duration, *options], code)


def test_a_slow_accelerator_is_its_own_limit(photos, tmp_path):
    options = ["--recipe", "imagenet_train:32", "--step-time", "100ms", "--batch-size", "4"]
    text = doctor(photos, *options, "--html", tmp_path / "r.html").stdout
    assert "an accelerator takes 40 samples/s" in text
    assert "Bottleneck: the training loop" in text
    assert "the page cache served it" in text
    assert (tmp_path / "r.html").read_text("utf-8").count("<img") == 4


def test_the_plan_follows_from_the_demand_and_the_cost_of_a_sample(large_photos):
    photos = large_photos
    options = ["--recipe", "imagenet_train:16", "--step-time", "0.1ms", "--batch-size", "2"]
    options += ["--gpus", "8", "--gpu-price", "2.5", "--cores", "16"]
    report = json.loads(doctor(photos, *options, "--json", duration="2s").stdout)
    assert report["verdict"]["stage"] == "DecodeImage"
    plan = report["plan"]
    size = sum(path.stat().st_size for path in photos.glob("*/*"))
    demand = 8 * 2 / 1e-4
    machine = plan["machine"]
    assert plan["storage_bytes_per_second"] == pytest.approx(demand * size / 2)
    pixels = 2 * 1200 * 1600 * 3
    assert plan["cache_bytes"] == pytest.approx(pixels, rel=0.1)
    assert machine["utilisation"] == pytest.approx(machine["samples_per_second"] / demand)
    assert machine["idle_cost_per_hour"] == pytest.approx(20 * (1 - machine["utilisation"]))
    assert plan["cores_needed"] == pytest.approx(1.1 * 16 / machine["utilisation"], abs=1)
    assert plan["cores_needed_with_cache"] < plan["cores_needed"]
    assert plan["by_cores"][-1]["idle_cost_per_hour"] == 0
    assert "idling costs" in doctor(photos, *options).stdout


@pytest.mark.heavy
def test_the_baseline_catches_a_slower_store_and_passes_a_quicker_one(tmp_path, web):
    write_files(tmp_path, {"0.tar": tar_bytes([(f"{n}.bin", bytes(600_000)) for n in range(90)])})
    options = ["--step-time", "1ms", "--batch-size", "1", "--workers", "1", "--memory", "2MB"]
    options += ["--storage-option", "requests=1"]

    def with_delay(seconds, *more, code=0):
        web.mischief = lambda _: time.sleep(seconds)
        return doctor(f"{web.url}/0.tar", *options, *more, code=code, duration="1s").stdout

    slow = json.loads(with_delay(0.2, "--json", "--gpus", "1"))
    assert slow["plan"]["storage_limit_samples_per_second"] < 100
    (saved := tmp_path / "run.json").write_text(json.dumps(slow | {"ops": ["Cast"]}))
    saved.write_text(with_delay(0, "--json", "--baseline", saved))
    quick = json.loads(saved.read_text())
    assert quick["baseline"]["has_regressed"] is False
    assert "the baseline had other ops than this run" in quick["notes"]
    assert "has regressed: the mean rate" in with_delay(0.2, "--baseline", saved, code=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--step-time", "0"], "must be above 0"),
        (["--step-time", "fast"], "is not a duration"),
        (["--step-time", "100"], "give it a unit"),
        (["--recipe", "cifar"], "there is no recipe"),
        (["--gpu-price", "2"], "--gpus"),
        (["--gpus", "1", "--gpu-price", "nan"], "write a number"),
        (["--batch-size", "0"], "batch_size must be at least 1"),
        (["--html", "/dev/null/r.html"], "cannot write the page"),
        (["--baseline", "/dev/null"], "it is a device, not a regular file"),
        (["--baseline", __file__], "not what `feedline doctor --json` prints"),
    ],
)
def test_bad_arguments_are_named(photos, options, message):
    step = [] if "--step-time" in options else ["--step-time", "1ms"]
    assert message in doctor(photos, *step, *options, code=2).stderr


def test_a_bad_sample_is_named(tmp_path):
    data = write_files(tmp_path, {"a/0.jpg": b"no image"})
    assert "0.jpg" in doctor(data, "--op", "DecodeImage", "--step-time", "1ms", code=1).stderr


def bench(place, workload, scale, *options):
    command = [FEEDLINE, "bench", "storage", place, "--workload", workload, "--scale", str(scale)]
    return json.loads(run([*command, "--json", *options]).stdout)


def scale_for(megabytes, batch, record):
    memory = psutil.virtual_memory().total
    return 1e6 * megabytes / max(500 * batch * record, 5 * memory)


@pytest.mark.parametrize(
    ("workload", "batch", "record", "step"),
    [
        ("unet3d", 7, 146_600_628, 0.323),
        ("resnet50", 400, 114_660, 0.224),
        ("cosmoflow", 1, 2_828_486, 0.0035),
    ],
)
def test_the_training_workloads(workload, batch, record, step, tmp_path):
    options = [scale_for(8, batch, record), "--accelerators", "2", "--epochs", "2"]
    report = bench(tmp_path, workload, *options)
    files = sorted(Path(report["folder"]).iterdir())
    assert report["files_written"] == len(files)
    assert [epoch["bytes"] for epoch in report["epochs"]] == [sum(map(size_of, files))] * 2
    assert report["bytes_read"] >= 3 * report["bytes"]
    assert all(0 < epoch["utilisation"] <= 1 for epoch in report["epochs"])
    assert (report["counts"], "too small" in report["objections"][0]) == (False, True)
    if workload == "unet3d":
        sizes = [np.load(path)["x"].size for path in files]
    else:
        sizes = [len(sample["image"]) for sample in map(fl.open(files[0]).__getitem__, [0, -1])]
        framing = files[0].read_bytes()[:12]
        assert masked_crc(framing[:8]) == framing[8:]
    # What an accelerator takes in a second is the workload's own at any scale.
    assert np.mean(sizes) / report["step_seconds"] == pytest.approx(record / step, rel=0.15)
    demand = report["passes_at"] * batch * report["bytes"] / report["samples"]
    supported = report["most_bytes_per_second"] * report["step_seconds"] / demand
    assert report["accelerators_supported"] == max(math.floor(supported), 2 * report["passes"])

    files[0].write_bytes(b"cut")
    (mine := files[0].with_name("notes.txt")).touch()
    assert bench(tmp_path, workload, *options, "--clean")["files_written"] == 1
    assert list(mine.parent.iterdir()) == [mine]


def size_of(path):
    return path.stat().st_size


def test_reads_pass_the_page_cache_by(tmp_path):
    options = [scale_for(40, 1, 2_828_486), "--epochs", "3"]
    report = bench(tmp_path, "cosmoflow", *options)
    if any("direct reads" in objection for objection in report["objections"]):
        pytest.skip("this file system allows no direct reads")
    assert all(path.read_bytes() for path in Path(report["folder"]).iterdir())
    before = psutil.Process().io_counters().read_bytes
    bench(tmp_path, "cosmoflow", *options)
    assert psutil.Process().io_counters().read_bytes - before >= 4 * report["bytes"]


def test_checkpoints_are_written_read_and_removed(tmp_path):
    report = bench(tmp_path, "checkpoint", 1e-5)
    assert (report["bytes"], report["bytes_read"]) == (1_050_000, 10_500_000)
    assert len(report["write_seconds"]) == len(report["read_seconds"]) == 10
    assert not list(tmp_path.iterdir())
    command = [FEEDLINE, "bench", "storage", tmp_path, "--workload", "checkpoint", "--scale"]
    assert "it is too small, with 1.1 MB of 105.0 GB" in run([*command, "1e-5"]).stdout
    assert "lower --scale" in run([*command, "100"], 2).stderr
    assert "write a number" in run([*command, "0"], 2).stderr


@pytest.mark.parametrize("workload", ["unet3d", "resnet50", "checkpoint"])
def test_a_bucket(workload, s3):
    options = [f"--storage-option={name}={value}" for name, value in s3.options().items()]
    report = bench(f"s3://data/bench/{workload}", workload, 1e-5, "--epochs=1", *options)
    assert report["bytes_read"] >= 2 * report["bytes"] > 0


def test_a_damaged_record_and_an_unwritable_place_are_errors(tmp_path):
    command = [FEEDLINE, "bench", "storage", "--workload", "cosmoflow", "--scale", "1e-6"]
    assert "it can feed" in run(command, cwd=tmp_path).stdout
    path = min(tmp_path.glob("*/*"))
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert "checksum is wrong" in run(command, 1, cwd=tmp_path).stderr
    assert "cannot write" in run([*command, path / "below"], 2).stderr
