"""Describes where figures were measured."""

from __future__ import annotations

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

_PACKAGES = (
    "torch torchvision timm pillow pyarrow nvidia-dali-cuda130 turboloader pylance datasets webdataset "
    "grain av torchcodec soundfile"
)


def describe(cores: int) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = named[1]
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{cores} cores of {processor}, {platform.system()}; {', '.join(versions)}"
