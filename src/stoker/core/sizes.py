"""Sizes in bytes, as people write and read them."""

from __future__ import annotations

import numbers
import re

from stoker.core.errors import ConfigError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: object, option: str) -> int:
    """Returns the number of bytes in `size`, which is a number or text such as "512MiB" or "2 GB"."""
    count = 0.0
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0)
    if not 1 <= count < 2**63:
        raise ConfigError(f'{option}={size!r} is not a size. Pass a number of bytes, or text such as "2GiB".')
    return int(count)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f}{unit}" if size >= 10 or unit == "B" else f"{size:.2g}{unit}"
        size /= 1024
    return f"{size:.3g}TiB"
