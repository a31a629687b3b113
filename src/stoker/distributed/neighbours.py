"""The ranks that run on this machine, and how many of them compete for this rank's cores."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.core.cores import affinity
from stoker.distributed.ranks import process_group


@dataclass(frozen=True)
class Neighbours:
    """Both counts include this rank."""

    on_machine: int
    #: The ranks whose affinity overlaps this rank's. It is 1 for a rank that is pinned to cores of its own.
    overlapping: int


#: By world size: what the ranks told each other when all of them met.
_met: dict[int, Neighbours] = {}


def neighbours() -> Neighbours:
    """The true counts once the ranks have met in a loop, and until then an estimate from the launcher."""
    if _world_size() in _met:
        return _met[_world_size()]
    ranks = _launched_ranks()
    if not ranks:
        ranks = _spawned_ranks()
        return Neighbours(ranks, ranks)
    # A launcher that pins its ranks spreads them evenly over the cores that it has itself.
    own, launchers = len(affinity()), len(affinity(os.getppid()))
    cores_of_job = max(min(launchers, _number("SLURM_CPUS_ON_NODE") or launchers), own)
    return Neighbours(ranks, max(round(ranks * own / cores_of_job), 1))


def note_affinities(affinities: Sequence[frozenset[int]]) -> None:
    """Records the affinity of each rank on this machine."""
    own = affinity()
    _met[_world_size()] = Neighbours(len(affinities), max(sum(bool(own & one) for one in affinities), 1))


def _launched_ranks() -> int:
    """How many ranks torchrun, Open MPI, MPICH or srun has started on this machine, or 0."""
    if ranks := _number("LOCAL_WORLD_SIZE"):
        return ranks
    ranks = _number("OMPI_COMM_WORLD_LOCAL_SIZE") or _number("MPI_LOCALNRANKS") or _slurm_tasks()
    # A lone task may have spawned the ranks itself.
    return ranks if ranks > 1 else 0


def _slurm_tasks() -> int:
    """srun lists its tasks node by node, as in "4(x2),3". sbatch starts one process, and sets no list."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number("SLURM_NODEID")
    for tasks, nodes in listed:
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return 0


def _spawned_ranks() -> int:
    """An estimate for launchers that do not say, such as Lightning's and `torch.multiprocessing.spawn`."""
    world_size, address = _world_size(), os.environ.get("MASTER_ADDR", "")
    is_one_machine = address in ("localhost", "::1") or address.startswith("127.")
    if world_size == 1 or is_one_machine or _number("SLURM_JOB_NUM_NODES") == 1:
        return world_size
    gpus = sys.modules["torch"].cuda.device_count() if process_group() else 0
    return min(world_size, max(gpus, _number("LOCAL_RANK") + 1))


def _world_size() -> int:
    distributed = process_group()
    return distributed.get_world_size() if distributed else _number("WORLD_SIZE") or 1


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0
