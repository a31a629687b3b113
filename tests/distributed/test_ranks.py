"""What a process makes of its launcher's variables."""

import os
from types import SimpleNamespace

import pytest

import stoker
from stoker.distributed.agreement import _store_of
from stoker.executors import cores


@pytest.fixture
def launched(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in list(os.environ):
        if name.startswith(("LOCAL_", "SLURM_", "OMPI_", "MPI_", "MASTER_")) or name in (
            "RANK",
            "WORLD_SIZE",
        ):
            monkeypatch.delenv(name)
    return set_variables


def rows(**options):
    return stoker.Loader(stoker.from_table({"row": range(12)}), 12, output="numpy", num_workers=0, **options)


def test_the_rank_is_looked_up_when_a_loop_starts_unless_it_was_given(launched):
    found, given = rows(), rows(rank=0, world_size=2)
    launched(RANK="2", WORLD_SIZE="3")
    assert [batch["row"].tolist() for batch in found] == [[8, 9, 10, 11]]
    assert [batch["row"].tolist() for batch in given] == [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize("rank", ["3", "-1", "first"])
def test_variables_that_name_no_rank_are_refused(launched, rank):
    launched(RANK=rank, WORLD_SIZE="3")
    with pytest.raises(stoker.ConfigError, match="name no rank"):
        rows()


TORCHRUN = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "2(x3),8", "SLURM_NODEID": "3", "SLURM_CPUS_ON_NODE": "96"}
SPAWNED = {"WORLD_SIZE": "8", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
ONE_TASK = {"SLURM_NTASKS_PER_NODE": "1", "SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_JOB_NUM_NODES": "1"}
#: The variables, this process's cores, its parent's cores, the quota, and the right share.
LAUNCHES = {
    "alone": ({}, 96, 96, None, 96),
    "torchrun": (TORCHRUN, 96, 96, None, 12),
    "torchrun on too few cores": (TORCHRUN, 4, 4, None, 1),
    "torchrun --numa-binding=node": (TORCHRUN, 48, 96, None, 12),
    "torchrun --numa-binding=exclusive": (TORCHRUN, 12, 96, None, 12),
    "torchrun in one Slurm task": (TORCHRUN | ONE_TASK, 96, 96, None, 12),
    "srun --cpus-per-task": (SRUN, 12, 256, None, 12),
    "srun --cpu-bind=none": (SRUN, 96, 256, None, 12),
    "srun on a node with fewer tasks": (SRUN | {"SLURM_NODEID": "2"}, 96, 256, None, 48),
    "sbatch without srun": ({"SLURM_NTASKS_PER_NODE": "32", "SLURM_CPUS_ON_NODE": "32"}, 32, 32, None, 32),
    "spawn": (SPAWNED, 96, 96, None, 12),
    "spawn under taskset": (SPAWNED, 16, 96, None, 2),
    "spawn in one Slurm task": (SPAWNED | ONE_TASK | {"MASTER_ADDR": "node1"}, 96, 256, None, 12),
    "spawn on many machines": (
        {"WORLD_SIZE": "64", "LOCAL_RANK": "3", "MASTER_ADDR": "head"},
        16,
        16,
        None,
        4,
    ),
    "mpirun under a quota": ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 256, 256, 96, 12),
    "mpirun, pinned, under a quota": ({"MPI_LOCALNRANKS": "8"}, 32, 256, 96, 12),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_rank_takes_its_share_of_the_cores(launched, monkeypatch, launch):
    variables, own, parents, quota, share = LAUNCHES[launch]
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parents if pid else own), raising=False)
    monkeypatch.setattr(cores, "quotas", lambda root: [quota] if quota else [])
    launched(**variables)
    assert cores.share_of_cores() == share


def test_a_torch_that_has_moved_its_store_is_refused_by_name():
    old = SimpleNamespace(_get_default_store=lambda: "store")
    distributed = SimpleNamespace(group=SimpleNamespace(WORLD=object()), distributed_c10d=old)
    assert _store_of(distributed) == "store"
    del old._get_default_store
    with pytest.raises(stoker.ConfigError, match="Upgrade Stoker, or pass rank="):
        _store_of(distributed)
