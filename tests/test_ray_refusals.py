"""What cannot run on Ray fails at the start, with its cause and its node."""

import os
import sys
import threading
from pathlib import Path

import pytest

import feedline as fl
from feedline.ray import Workers
from ray_support import extra_node, on_ray
from servers import free_ports
from support import ROOT, numbers, run, script, write_files


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"min": -1}, "min must be"),
        ({"min": 3, "max": 2}, r"at least min \(3\)"),
        ({"min": 0, "max": 0}, "max must be at least 1"),
        ({"cpus": 0}, "cpus must be from 1"),
        ({"idle": "soon"}, "idle"),
        ({"address": 6379}, "address must be"),
        ({"address": ""}, "is empty"),
        ({"cpus": 0.5}, "cpus must be from 1"),
        ({"options": {"runtime_env": 5}}, "runtime_env must be a dict"),
        ({"options": {"resources": {"a": "x"}}}, "a number for each name"),
        ({"options": {"num_cpus": 2}}, "but not 'num_cpus'"),
    ],
)
def test_wrong_arguments(options, problem):
    with pytest.raises(fl.ArgumentError, match=problem):
        Workers(**options)


def test_an_executor_of_another_kind(tmp_path):
    with pytest.raises(fl.ArgumentError, match=r"or an fl\.ray\.Workers"):
        fl.Loader(numbers(4), 2, executor="ray")
    with pytest.raises(fl.ArgumentError, match=r"or an fl\.ray\.Workers"):
        fl.pack(numbers(4), tmp_path, executor="ray")


def test_ray_is_not_installed(photos):
    source = f"""
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        try:
            fl.ray.Workers()
        except fl.Error as error:
            print(error)
        from feedline.__main__ import main
        sys.argv = ["feedline", "statistics", {str(photos)!r}, "--ray", "auto"]
        main()
    """
    done = run(script(source), code=2)
    assert "pip install 'feedline[ray]'" in done.stdout
    assert "pip install 'feedline[ray]'" in done.stderr


@on_ray
def test_an_unreachable_cluster(photos):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    source = f"""
        for address in [{address!r}, "nonsense", "local"]:
            try:
                fl.Loader(fl.from_arrays({{"n": [1]}}), 1, executor=fl.ray.Workers(address=address))
            except fl.Error as error:
                print(error)
    """
    refused, nonsense, local = run(script(source)).stdout.splitlines()
    assert f"cannot reach the Ray cluster at {address}: " in refused
    assert "HOST:PORT" in nonsense
    assert "starts no cluster" in local
    command = [Path(sys.executable).with_name("feedline"), "statistics", photos, "--ray", address]
    assert f"cannot reach the Ray cluster at {address}" in run(command, code=2).stderr


@on_ray
def test_another_version_on_a_node(ray_cluster, tmp_path):
    write_files(tmp_path, {"feedline.py": b"__version__ = '0.0.1'"})
    with extra_node(ray_cluster, env_vars={"PYTHONPATH": str(tmp_path)}) as node:
        problem = rf"node 127.0.0.1 \({node.node_id[:8]}\) has Feedline 0.0.1, but this machine"
        with pytest.raises(fl.Error, match=problem):
            fl.Loader(numbers(4), 2, executor=Workers())
        with pytest.raises(fl.Error, match=problem):
            numbers(4).statistics(executor=Workers())


@on_ray
def test_a_path_that_a_node_cannot_see(ray_cluster, photos, monkeypatch):
    monkeypatch.chdir(ROOT)
    with extra_node(ray_cluster) as node:
        # This path leads elsewhere for a process with another working directory.
        monkeypatch.chdir(photos.parent)
        data = fl.open(f"/proc/self/cwd/{photos.name}")
        with pytest.raises(fl.SourceError, match=rf"\({node.node_id[:8]}\) cannot see /proc/self"):
            fl.Loader(data, 2, executor=Workers(options={"resources": {"extra": 1}}))


@on_ray
def test_data_that_differs_on_a_node(tmp_path):
    data = fl.open(write_files(tmp_path, {"a/1.jpg": b"1"}))
    write_files(tmp_path, {"a/2.jpg": b"2"})
    with pytest.raises(fl.SourceError, match=r"node 127.0.0.1 .* cannot open .* has changed"):
        fl.Loader(data, 2, executor=Workers())


@on_ray
def test_data_that_only_one_machine_can_have(photos, postgres, tmp_path):
    class Locking:
        def __call__(self, sample):
            return sample

    transform = Locking()
    transform.lock = threading.Lock()
    tokens = "SELECT ARRAY[1, 2, 3] AS input_ids"
    for data, problem in [
        (fl.from_python(iter([1])), "requires a map-style dataset"),
        (fl.open(photos, watch=True), "leave out watch"),
        (fl.from_sql(postgres.url, "SELECT 1 AS n"), "its own snapshot"),
        (fl.zip([numbers(1), fl.from_sql(postgres.url, "SELECT 1 AS m")]), "its own snapshot"),
        (
            fl.from_sql(postgres.url, tokens).pack_sequences(2, shift_labels=True),
            "its own snapshot",
        ),
        (numbers(4).map(transform), r"the transform Locking\.lock \(lock\) cannot be pickled"),
    ]:
        with pytest.raises(fl.ArgumentError, match=problem):
            fl.Loader(data, 2, executor=Workers())
    with pytest.raises(fl.ArgumentError, match="leave out watch"):
        fl.pack(fl.open(photos, watch=True), tmp_path, executor=Workers())


@on_ray
def test_a_request_that_the_cluster_cannot_meet_is_logged(caplog):
    with fl.Loader(numbers(4), 4, executor=Workers(min=0, cpus=64, address="127.0.0.1:1")):
        assert "127.0.0.1:1 is not used, since this process is connected to" in caplog.text
        assert "no node has the 64 CPUs" in caplog.text


@on_ray
def test_a_fork_of_a_connected_process():
    if (pid := os.fork()) == 0:
        try:
            fl.Loader(numbers(4), 4, executor=Workers())
        except fl.Error as error:
            os._exit(0 if "use the start method 'spawn'" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
