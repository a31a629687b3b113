"""Finds the files of `read_tokens`, and checks its arguments against them."""

from __future__ import annotations

import numbers
import os
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError
from stoker.core.keys import digest
from stoker.protocols.source import Source
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.tables.files import sample_digest
from stoker.sources.tokens.headers import TokenFile, token_file
from stoker.sources.tokens.megatron import index_beside
from stoker.sources.tokens.source import DocumentSource, StretchSource
from stoker.storage import (
    File,
    Listing,
    Paths,
    StorageOptions,
    call_name,
    list_files,
    parallel_map,
    with_suffix,
)

_SUFFIXES = (".bin", ".npy")
_MOST_LENGTH = 1 << 24


def holds_tokens(listing: Listing, options: Mapping[str, Any]) -> bool:
    """Whether `read` has been given Megatron's files, or flat ones along with a length for their rows."""
    names = listing.names()
    if "length" in options and any(name.lower().endswith(_SUFFIXES) for name in names):
        return True
    indexed = {name.removesuffix("idx") + "bin" for name in names if name.endswith(".idx")}
    first = next((at for at, name in enumerate(names) if name in indexed), 0)
    if names[first] not in indexed and not names[first].endswith((".bin", ".idx")):
        return False
    try:
        return index_beside(_data_file(listing.file(first))) is not None
    except FileNotFoundError:
        return False


def open_tokens(
    path: Paths, length: Any, stride: Any, dtype: Any, offset: Any, options: StorageOptions
) -> Source:
    name = call_name("read_tokens", path)
    length, stride = _whole(name, "length", length, 1, _MOST_LENGTH), _whole(name, "stride", stride, 1)
    dtype, offset = _integer_type(name, dtype), _whole(name, "offset", offset, 0)
    listing = _listing(path, options)
    files = list({file.address: file for file in map(_data_file, listing.files()) if file.size}.values())
    if not files:
        raise ConfigError(f"{name}: there are no .bin or .npy files with data. Check the path.")
    parts = parallel_map(lambda file: token_file(file, dtype, offset), files, listing.threads)
    marks = digest(parallel_map(_mark, parts, listing.threads))
    first = parts[0]
    if other := next((part for part in parts if part.dtype != first.dtype), None):
        raise DataError(
            f"{name}: the tokens are {first.dtype} in {first.file.location} but {other.dtype} in "
            f"{other.file.location}. Pass dtype= if neither has a header, or else read them apart."
        )
    source: Source
    if length is None and stride is None and all(part.index is not None for part in parts):
        source = DocumentSource(name, parts, marks)
    else:
        length = length or _stored_length(name, parts)
        if all(part.count < length for part in parts):
            raise ConfigError(f"{name}: no file has {length:,} tokens. Pass a smaller length.")
        source = StretchSource(name, parts, length, stride or length, marks)
    source.doubts += file_set_doubts(name, path, files)
    if guessed := next((part for part in parts if part.is_guessed), None):
        assumed = (
            f"nothing says of which type its tokens are, and by their values they are read as {first.dtype}."
        )
        source.doubts += (Doubt(guessed.file.location, assumed, f'If so, pass dtype="{first.dtype}".'),)
    return source


def _listing(path: Paths, options: StorageOptions) -> Listing:
    try:
        return list_files(path, options, with_suffix(*_SUFFIXES))
    except FileNotFoundError as error:
        # Megatron names a pair of files by what comes before their suffixes.
        stems = [path] if isinstance(path, str | os.PathLike) else path
        try:
            listing = list_files([f"{os.fspath(stem)}.bin" for stem in stems], options)
            listing.file(0)
        except OSError:
            raise error from None
        return listing


def _data_file(file: File) -> File:
    is_index = file.name.endswith(".idx")
    return file.sibling(posixpath.basename(file.name).removesuffix("idx") + "bin") if is_index else file


def _mark(part: TokenFile) -> str:
    return sample_digest(part.file) + ("" if part.index is None else sample_digest(part.index.file))


def _stored_length(name: str, parts: list[TokenFile]) -> int:
    if parts[0].width and all(part.width == parts[0].width for part in parts):
        return parts[0].width
    flat = next((part for part in parts if part.index is None), parts[0])
    raise ConfigError(
        f"{name}: {flat.file.location} is one run of tokens, so pass the length of a row, as in length=1024. "
        "Without one, only Megatron's .bin files can be read, each with its .idx beside it."
    )


def _whole(name: str, option: str, value: Any, least: int, most: int = 1 << 56) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        limit = f" to {most:,}" if option == "length" else ""
        raise ConfigError(f"{name}: {option}={value!r} must be a whole number from {least}{limit}.")
    return int(value)


def _integer_type(name: str, dtype: Any) -> np.dtype[Any] | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "iu":
            return None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f'{name}: dtype={dtype!r} must be one of NumPy\'s integer types, such as "uint16".')
