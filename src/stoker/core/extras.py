"""Refuses a call whose optional libraries are missing."""

from __future__ import annotations

import importlib.util

from stoker.core.errors import ConfigError

_MODULES = {
    "audio": ("soundfile", "soxr", "av"),
    "hdf5": ("h5py",),
    "hub": ("huggingface_hub",),
    "video": ("av",),
    "zarr": ("zarr",),
}


def require_extra(call: str, extra: str) -> None:
    for module in _MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f'{call} needs {module}. Install it with: pip install "stoker[{extra}]"')
