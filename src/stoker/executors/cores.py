"""How many cores this process may count on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from stoker.core.cores import allowed_cores
from stoker.distributed.neighbours import neighbours


def usable_cores() -> int:
    """The cores that affinity and the container's quota allow."""
    cores = allowed_cores()
    return max(1, min([cores, *(math.ceil(quota) for quota in quotas(Path("/")))]))


def share_of_cores() -> int:
    """This rank's share. Cores are divided among the ranks that may run on them, and a quota among all."""
    ranks = neighbours()
    limits = [math.ceil(quota) // ranks.on_machine for quota in quotas(Path("/"))]
    return max(1, min([allowed_cores() // ranks.overlapping, *limits]))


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
