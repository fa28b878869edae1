"""Real, short training runs. Each script makes its own assertions."""

import socket

import pytest

from ranks import launch

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(tmp_path, ranks):
    launch("under_lightning.py", tmp_path, ranks=ranks)


def test_accelerate(tmp_path):
    launch("under_accelerate.py", tmp_path)


def test_trainer(tmp_path):
    launch("under_trainer.py", tmp_path)


def test_timm(tmp_path, photos):
    launch("under_timm.py", tmp_path, photos, ranks=1)


def test_keras(tmp_path):
    launch("under_keras.py", tmp_path, ranks=1)


def test_jax(tmp_path):
    launch("under_jax.py", tmp_path, ranks=1)


def test_jax_on_several_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch("jax_processes.py", tmp_path, str(port))


def test_ranks_that_disagree(tmp_path):
    launch("disagreeing_ranks.py", tmp_path)


def test_torch_distributed_checkpoint(tmp_path):
    launch("under_checkpointing.py", tmp_path)
