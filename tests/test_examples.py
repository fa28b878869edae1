"""The examples and the benchmark harness."""

import os
import re
import shutil
import sys

import pytest

from media_support import write_scans
from support import ROOT, run

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def last_percentage(text):
    return float(re.findall(r"([\d.]+)%", text)[-1])


def test_the_demo_learns_without_torch():
    source = "import runpy, sys; sys.modules['torch'] = None; sys.argv[1:] = []; "
    source += f"runpy.run_path({str(ROOT / 'examples/demo.py')!r}, run_name='__main__')"
    done = run([sys.executable, "-c", source])
    assert "Fed 2,560 images" in done.stdout
    assert last_percentage(done.stdout) > 80


def test_the_demo_takes_a_folder(photos, tmp_path):
    demo = [sys.executable, ROOT / "examples/demo.py"]
    assert "Fed 96 images" in run([*demo, photos]).stdout
    assert "holds no images" in run([*demo, tmp_path], code=1).stderr


def test_fashion_mnist_reaches_88_percent_on_two_ranks(fashion_mnist):
    example = [sys.executable, ROOT / "examples/fashion_mnist.py", "--data", fashion_mnist]
    assert last_percentage(run([*example, "--ranks", "2"], env=LOOPBACK).stdout) >= 88


def test_fashion_mnist_does_so_on_one_rank_out_of_order_with_a_slow_class(fashion_mnist):
    example = [sys.executable, ROOT / "examples/fashion_mnist.py", "--data", fashion_mnist]
    output = run([*example, "--slow-class", "6", "--out-of-order"]).stdout
    assert last_percentage(output) >= 88
    assert re.search(r"[1-9][\d,]* samples overtaken", output)


@pytest.mark.heavy
def test_the_tiny_gpt_sees_the_same_tokens_after_a_resume_on_fewer_ranks():
    output = run(
        [sys.executable, ROOT / "examples/tiny_gpt.py", "--steps", "40"], env=LOOPBACK
    ).stdout
    assert "40 of 40 steps had the same tokens" in output
    (first, unbroken), (_, resumed) = re.findall(r"([\d.]+) at first, ([\d.]+) at step 40", output)
    assert float(resumed) == pytest.approx(float(unbroken), abs=0.01)
    assert float(unbroken) < 0.9 * float(first)


@pytest.mark.heavy
def test_the_benchmarks_of_slow_samples_and_volumes_run(tmp_path):
    write_scans(tmp_path / "scans")
    shutil.copy(tmp_path / "scans/case_00000/segmentation.nii.gz", tmp_path / "case_00000.nii.gz")
    shutil.copy(tmp_path / "case_00000.nii.gz", tmp_path / "case_00001.nii.gz")
    bench = [sys.executable, ROOT / "benches/run.py", "--rounds", "1", "--kits19", tmp_path]
    options = ["--workload", "volumes", "--time-scale", "0.02", "--peer", "torch"]
    options += ["--workload", "unet3d", "--peer", "torch, reference"]
    table = run([*bench, *options]).stdout
    assert re.search(r"^torch +[\d.]+% +[\d.]+x", table, re.MULTILINE), table
    assert re.search(r"^torch, reference +[\d,]+ +[\d.]+x", table, re.MULTILINE), table


@pytest.mark.heavy
def test_the_benchmark_compares_with_a_peer(photos):
    options = ["--workload", "images", "--rounds", "1", "--samples", "128", "--peer", "tuned torch"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert re.search(r"^tuned torch +[\d,]+ +[\d.]+x", table, re.MULTILINE), table


@pytest.mark.heavy
def test_the_benchmarks_of_shards_run(photos):
    options = [
        "--workload",
        "scan-tar",
        "--workload",
        "remote-images",
        "--rounds",
        "1",
        "--samples",
        "20",
    ]
    options += ["--time-scale", "0.02", "--peer", "webdataset", "--peer", "Feedline, local"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert len(re.findall(r"^(webdataset|Feedline, local) +[\d,]+ +[\d.]+x", table, re.M)) == 2, (
        table
    )


@pytest.mark.heavy
def test_the_benchmark_of_the_cache_runs(photos):
    options = ["--workload", "cache-cold", "--rounds", "1", "--samples", "64", "--time-scale", "0"]
    options += ["--peer", "Feedline, no cache", "--workload", "images-420"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert re.search(r"^Feedline, no cache +[\d,]+ +[\d.]+x", table, re.MULTILINE), table
    assert re.search(r"^Feedline +[\d,]+ ", table, re.MULTILINE), table


@pytest.mark.heavy
def test_the_benchmarks_of_preparing_run(photos):
    options = ["--workload", "pack", "--workload", "dedup", "--rounds", "1", "--samples", "20"]
    options += ["--peer", "ShardWriter", "--peer", "the disk"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert len(re.findall(r"^(ShardWriter|the disk) +[\d,]+ +[\d.]+x", table, re.M)) == 2, table
    assert re.search(r"^Feedline +[\d,]+ +100.0% +0 ", table, re.M), table


@pytest.mark.heavy
def test_the_benchmark_of_the_drop_in_runs(photos):
    options = ["--workload", "drop-in", "--rounds", "1", "--samples", "128", "--peer", "torch"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert re.search(r"^torch +[\d,]+ +[\d.]+x", table, re.MULTILINE), table


@pytest.mark.heavy
def test_the_benchmarks_of_scripts_and_formats_run(photos):
    options = ["--rounds", "1", "--samples", "64", "--time-scale", "0", "--peer", "Pillow's draft"]
    options += ["--workload", "script-stock", "--workload", "images-reduced"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert "failed" not in table
    assert "Pillow's draft" in table


@pytest.mark.heavy
def test_the_benchmarks_of_recipes_run(photos, speech):
    names = ["masks", "whisper", "token-windows"]
    options = [word for name in names for word in ("--workload", name)]
    options += ["--rounds", "1", "--samples", "20", "--peer", "memmap loop"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert len(re.findall(r"^(Feedline|memmap loop) +[\d,]+ ", table, re.M)) == 4, table


@pytest.mark.heavy
def test_the_gpu_benchmark_runs_on_the_cpu(photos, tmp_path):
    write_scans(tmp_path / "scans")
    shutil.copy(tmp_path / "scans/case_00000/segmentation.nii.gz", tmp_path / "case_00000.nii.gz")
    options = ["--device", "cpu", "--steps", "1", "--batch", "2", "--rounds", "1"]
    bench = [sys.executable, ROOT / "benches/gpu.py", photos, "--kits19", tmp_path]
    table = run([*bench, *options]).stdout
    assert len(re.findall(r"^(Feedline|torch).* [\d.]+% GPU use", table, re.MULTILINE)) == 5, table
