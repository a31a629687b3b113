"""`stoker info`."""

from __future__ import annotations

import importlib
import os
import platform
from importlib import metadata

from stoker.cli.terminal import Json, print_facts, print_json
from stoker.executors.cores import share_of_cores, usable_cores
from stoker.image import kernel
from stoker.storage import cache_home

_REQUIRED = ("torch", "numpy", "pyarrow", "pillow")
_OPTIONAL = (
    "av",
    "gigatoken",
    "h5py",
    "huggingface_hub",
    "obstore",
    "pylance",
    "ray",
    "soundfile",
    "torchvision",
    "transformers",
    "zarr",
)
_KERNELS = ("files", "image", "mel", "parquet", "records", "rows", "tokens")


def version_of(package: str) -> str | None:
    """Returns a package's version from its metadata, since importing torch takes seconds."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed: run from its source)" if package == "stoker" else None


def _is_built(name: str) -> bool:
    try:
        importlib.import_module(f"stoker._{name}")
    except ImportError:
        return False
    return True


def info(as_json: Json = False) -> None:
    """Print the versions, kernels and cores that decide Stoker's speed here.

    Attach it to a bug report. Python stands in for a kernel that was not built, more slowly.
    """
    versions = {name: version_of(name) for name in ("stoker", *_REQUIRED, *_OPTIONAL)}
    kernels = {name: _is_built(name) for name in _KERNELS}
    instructions = list(kernel.native.INSTRUCTIONS) if kernel.native else []
    cores = {"machine": os.cpu_count(), "usable": usable_cores(), "this_process": share_of_cores()}
    cache = str(cache_home(""))
    if as_json:
        print_json(
            {
                "versions": {"python": platform.python_version(), **versions},
                "system": platform.platform(),
                "kernels": kernels,
                "image_kernel": kernel.describe(),
                "vector_instructions": instructions,
                "cores": cores,
                "cache": cache,
            }
        )
        return

    def installed(names: tuple[str, ...]) -> str:
        return ", ".join(f"{name} {versions[name]}" for name in names if versions[name])

    facts = {
        "Stoker": str(versions["stoker"]),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "Libraries": installed(_REQUIRED),
        "Optional": installed(_OPTIONAL),
        "Not installed": ", ".join(name for name, version in versions.items() if not version),
        "Kernels": ", ".join(name for name, built in kernels.items() if built),
        "Not built": ", ".join(name for name, built in kernels.items() if not built),
        "Image kernel": kernel.describe(),
        "Instructions": "".join(instructions[:1]),
        "Cores": f"{cores['this_process']} for this process, of {cores['machine']} in the machine",
        "Cache": cache,
    }
    print_facts({name: value for name, value in facts.items() if value})
