"""Ranks and their shares of the machine, from the variables that launchers set."""

import os

import pytest

import feedline as fl
from support import numbers

SRUN = {
    "SLURM_NTASKS": 6,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 6,
    "SLURM_STEP_TASKS_PER_NODE": "1(x2),4",
    "SLURM_NODEID": 2,
    "SLURM_PROCID": 0,
}
SBATCH = {"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_TASKS_PER_NODE": "8", "SLURM_NODEID": 0}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": 6, "OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_LOCAL_SIZE": 3}
MPICH = {"PMI_SIZE": 6, "PMI_RANK": 1, "MPI_LOCALNRANKS": 2}


@pytest.fixture
def start_with(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def samples(**options):
    return [n for batch in fl.Loader(numbers(12), 1, **options) for n in batch.indices]


@pytest.mark.parametrize(
    ("variables", "launcher"), [(SRUN, "srun"), (OPEN_MPI, "mpirun"), (MPICH, "mpirun")]
)
def test_tasks_without_ranks_are_refused(start_with, variables, launcher):
    start_with(variables)
    for data in (numbers(12), fl.from_python(iter([1]))):
        for options in ({}, {"rank": 0}):
            with pytest.raises(fl.ArgumentError, match=f"{launcher} has started 6 tasks"):
                fl.Loader(data, 1, **options)
    assert samples(rank=1, world_size=6) == [1, 7]
    assert samples(world_size=1) == list(range(12))
    start_with({"RANK": 2, "WORLD_SIZE": 6})
    assert samples() == [2, 8]


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        SBATCH | {"SLURM_STEP_ID": 0xFFFFFFFA},
        SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_TASKS_PER_NODE": 1},
        SRUN | {"SLURM_PTY_PORT": 1},
    ],
    ids=["sbatch", "salloc", "one task", "srun --pty"],
)
def test_one_process_in_an_allocation_has_all_the_data_and_memory(start_with, variables):
    alone = fl.Loader(numbers(12), 1).stats()["memory"]["budget"]
    start_with(variables)
    assert samples() == list(range(12))
    assert fl.Loader(numbers(12), 1).stats()["memory"]["budget"] == alone


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"LOCAL_SIZE": 8}, 8),
        (SRUN, 4),
        (SRUN | {"SLURM_NODEID": 1}, 1),
        (OPEN_MPI, 3),
        (MPICH, 2),
        (SRUN | OPEN_MPI, 3),
        (SRUN | {"LOCAL_WORLD_SIZE": 8}, 8),
        ({"WORLD_SIZE": 16, "NODE_RANK": 1, "LOCAL_RANK": 7}, 8),
    ],
    ids=["DeepSpeed", "srun", "alone", "Open MPI", "MPICH", "nested", "torchrun", "Lightning"],
)
def test_a_machine_is_divided_once(start_with, variables, ranks):
    alone = fl.Loader(numbers(12), 1).stats()
    start_with(variables)
    shared = fl.Loader(numbers(12), 1, world_size=1).stats()
    assert shared["memory"]["budget"] == alone["memory"]["budget"] // ranks
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
        assert shared["workers"] == max(alone["workers"] // ranks, 1)
