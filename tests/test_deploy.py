"""What can be checked of deploy/ without a container engine or a Kubernetes cluster."""

import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

import feedline as fl
from ray_support import on_ray
from servers import free_ports
from support import ROOT, run

SCRIPT = "/opt/feedline/train.py"
DATA = "s3://bucket/imagenet-packed"
SMALL = ["--classes=3", "--batch-size=12", "--size=32"]


def documents(name):
    import yaml

    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


def here(command, photos, folder):
    """A manifest's command, with the files of its pod where they are on this machine."""
    if not (folder / "packed").exists():
        fl.pack(photos, folder / "packed")
    places = {SCRIPT: ROOT / "deploy/train.py", DATA: folder / "packed"}
    words = [str(places.get(word, word)).replace("/checkpoints", str(folder)) for word in command]
    return [Path(sys.executable).with_name(words[0]), *words[1:], *SMALL]


@pytest.mark.heavy
def test_the_manifests_fit_the_schemas_of_kubernetes():
    import kubernetes_validate

    (ray_job,) = documents("ray-job.yaml")
    cluster = ray_job["spec"]["rayClusterSpec"]
    # A RayJob's own schema comes with its operator, but its pods are plain ones.
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]
    service, job = documents("torchrun-job.yaml")
    for resource in [*pods, service, job]:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    for pod in [*pods, job["spec"]["template"]]:
        (container,) = pod["spec"]["containers"]
        volumes = pod["spec"]["volumes"]
        assert [own["name"] for own in container["volumeMounts"]] == [
            own["name"] for own in volumes
        ]
    assert (
        f"ray[default]=={cluster['rayVersion'][:-1]}*" in (ROOT / "deploy/Dockerfile").read_text()
    )


def test_the_dockerfile_has_the_rust_and_the_script_that_are_needed():
    text = (ROOT / "deploy/Dockerfile").read_text()
    needed = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    assert f"FROM rust:{needed['rust-version']}-" in text
    assert (ROOT / re.search(rf"COPY (\S+) {SCRIPT}", text)[1]).exists()


@pytest.mark.heavy
def test_the_indexed_job_trains_fills_its_cache_and_resumes(photos, tmp_path):
    (container,) = documents("torchrun-job.yaml")[1]["spec"]["template"]["spec"]["containers"]
    torchrun, *arguments = container["command"]
    own = arguments.index(SCRIPT)
    alone = ["--nnodes=1", "--nproc-per-node=1", "--node-rank=0", "--master-addr=127.0.0.1"]
    alone += ["--local-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    # Of two equal flags the later one counts.
    flags = [flag.replace("$(NODE_RANK)", "0") for flag in arguments[:own]] + alone
    environment = os.environ | {"FEEDLINE_CACHE_DIR": str(tmp_path / "cache")}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = here([torchrun, *flags, *arguments[own:]], photos, tmp_path)
    assert "epoch 1: " in run([*command, "--epochs=1"], env=environment).stdout
    assert list((tmp_path / "cache").rglob("*.segment"))
    command = here(["python", *arguments[own:]], photos, tmp_path)
    assert re.findall(r"epoch (\d)", run([*command, "--epochs=2"], env=environment).stdout) == ["2"]


@on_ray
def test_the_ray_job_trains_on_a_cluster(photos, tmp_path):
    command = here(
        shlex.split(documents("ray-job.yaml")[0]["spec"]["entrypoint"]), photos, tmp_path
    )
    assert re.search("epoch 1: [1-9]", run([*command, "--epochs=1", "--actor-cpus=1"]).stdout)
