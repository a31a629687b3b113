"""Describes a loader's pipeline, options and storage for the report."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.loading.options import Options
from stoker.plan.epoch import EpochPlan
from stoker.protocols.source import Source
from stoker.protocols.transform import Transform
from stoker.streams.inputs import DatasetInputs
from stoker.streams.nodes import InputNode

Medium = Literal["memory", "disk", "mount", "remote"]

_URL = re.compile(r'(?:^|")(?!file:)[a-z][a-z0-9+.-]*://', re.IGNORECASE)
#: File systems on which every read that waits is counted among the process's reads from disk.
_ON_A_DISK = re.compile(r"ext\d|xfs|btrfs|f2fs|tmpfs|ramfs|overlay|vfat|exfat|ntfs3|squashfs|erofs")


@dataclass(frozen=True)
class Setup:
    pipeline: Pipeline
    options: Options
    #: None for a stream.
    plan: EpochPlan | None

    @property
    def is_stream(self) -> bool:
        return self.plan is None

    @property
    def steps(self) -> list[Transform]:
        return [node.step for node in self.pipeline.nodes if isinstance(node, Step)]

    def node(self, number: int) -> Node | None:
        return self.pipeline.nodes[number] if number >= 0 else None


def reads_blocks(node: Node | None) -> bool:
    return isinstance(node, InputNode) or (isinstance(node, Leaf) and node.is_held)


def medium_of(node: Node | None, name: str) -> Medium:
    """Returns the kind of storage that a node reads from. "mount" is a file system that is not a disk's."""
    from stoker.caching.node import Cache

    if isinstance(node, InputNode) and isinstance(node.inputs, DatasetInputs):
        leaves = (each for each in node.inputs.node.walk() if isinstance(each, Leaf))
        return medium_of(next(leaves), name)
    if isinstance(node, InputNode) and (location := node.inputs.location(0)):
        place = location
    elif isinstance(node, Leaf | Cache):
        place = _first_place(node.source) if isinstance(node, Leaf) else str(node._home)
    else:
        return "remote" if _URL.search(name) else "mount"
    if _URL.match(place):
        return "remote"
    if not place.startswith("/"):
        return "memory"
    return "disk" if _ON_A_DISK.fullmatch(_file_system(place)) else "mount"


def _first_place(source: Source) -> str:
    return source.place(0) if source.blocks.sum() else ""


def _file_system(place: str) -> str:
    with contextlib.suppress(OSError, RuntimeError):
        # A place ends in a row's number, which the file's own name, if that is a link, must be without.
        path = Path(place if Path(place).exists() else place.rpartition(", ")[0] or place).resolve()
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
        kinds = {point.replace("\\040", " "): kind for _, point, kind, *_ in map(str.split, lines)}
        return next((kinds[str(folder)] for folder in (path, *path.parents) if str(folder) in kinds), "")
    return ""
