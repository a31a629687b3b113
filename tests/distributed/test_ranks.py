"""What a process makes of its launcher's variables."""

import os

import pytest

import stoker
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


@pytest.mark.parametrize(
    ("variables", "machine", "share"),
    [
        ({}, 16, 16),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "2"}, 16, 8),
        ({"WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "32"}, 16, 1),
        # Lightning's launcher, on a machine of its own and in a container on a larger one.
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, 16, 4),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, 128, 4),
        ({"WORLD_SIZE": "64", "LOCAL_RANK": "3", "MASTER_ADDR": "head"}, 16, 4),
        # Slurm, without and with pinning.
        ({"SLURM_NTASKS_PER_NODE": "4"}, 16, 4),
        ({"SLURM_NTASKS_PER_NODE": "4"}, 64, 16),
    ],
)
def test_16_cores_are_divided_among_the_machines_ranks(launched, monkeypatch, variables, machine, share):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    monkeypatch.setattr(os, "cpu_count", lambda: machine)
    launched(**variables)
    assert cores.share_of_cores() == share
