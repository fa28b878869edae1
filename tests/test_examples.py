"""The examples, the benchmark harness and the code in the docs."""

import os
import re
import shutil
import sys

import pytest

from support import ROOT, run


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


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_fashion_mnist_reaches_88_percent(fashion_mnist, ranks):
    example = [sys.executable, ROOT / "examples/fashion_mnist.py", "--data", fashion_mnist]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert last_percentage(run([*example, "--ranks", ranks], env=loopback).stdout) >= 88


def test_the_benchmark_compares_with_a_peer(photos):
    options = ["--workload", "images", "--rounds", "1", "--samples", "128", "--peer", "tuned torch"]
    table = run([sys.executable, ROOT / "benches/run.py", photos, *options]).stdout
    assert re.search(r"^tuned torch +[\d,]+ +[\d.]+x", table, re.MULTILINE), table


@pytest.mark.parametrize("page", ["README.md", "docs/datasets.md", "docs/loader.md"])
def test_the_python_in_the_docs_runs(page, photos, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    shutil.copytree(photos, tmp_path / "imagenet/train")
    source = "def train_step(*args): pass\n" + "\n".join(blocks)
    run([sys.executable, "-W", "error", "-c", source], cwd=tmp_path)
