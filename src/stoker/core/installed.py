"""Tells installed libraries from the user's own code."""

from __future__ import annotations

import site
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import Path


@cache
def _installed_folders() -> tuple[Path, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    paths += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(Path(path).resolve() for path in paths)


@lru_cache(4096)
def is_installed_file(file: str) -> bool:
    path = Path(file).resolve()
    packaged = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return packaged or path.suffix in (".so", ".pyd") or any(map(path.is_relative_to, _installed_folders()))


def is_installed(module: object) -> bool:
    """Whether a module is a library's, whose version stands for its code, and not the user's own."""
    if not isinstance(module, str) or module in ("__main__", "__mp_main__"):
        return False
    top = module.partition(".")[0]
    for name in (module, top):
        if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
            return is_installed_file(file)
    if top in sys.stdlib_module_names or top in sys.builtin_module_names:
        return True
    return any(map(is_installed_file, getattr(sys.modules.get(top), "__path__", ())))
