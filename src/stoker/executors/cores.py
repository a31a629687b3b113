"""How many cores this process may count on."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from stoker.core.cores import allowed_cores
from stoker.distributed.ranks import local_ranks

#: Where launchers say how many ranks run on this machine: torchrun, Open MPI, MPICH and Slurm.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def usable_cores() -> int:
    """The cores that affinity and the container's quota allow."""
    cores = allowed_cores()
    return max(1, min([cores, *(math.ceil(quota) for quota in quotas(Path("/")))]))


def share_of_cores() -> int:
    """This rank's share."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((int(count) for count in counts if count.isdigit() and int(count)), 0)
    cores = usable_cores()
    # MPI and Slurm may pin each rank to its own cores, which has already divided them.
    pinned = ranks and "LOCAL_WORLD_SIZE" not in os.environ and cores * ranks <= (os.cpu_count() or 1)
    return cores if pinned else max(1, cores // (ranks or local_ranks()))


def quotas(root: Path) -> Iterator[float]:
    """The CPU limit, in cores, of each cgroup (v1 or v2) that holds this process."""
    for line in _words(root / "proc/self/cgroup", "\n"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            limit = _words(folder / "cpu.max") or [
                *_words(folder / "cpu.cfs_quota_us"),
                *_words(folder / "cpu.cfs_period_us"),
            ]
            if len(limit) == 2 and limit[0].isdigit():
                yield int(limit[0]) / int(limit[1])


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []
