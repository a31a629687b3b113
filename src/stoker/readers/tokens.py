"""The reader of token files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from stoker.dataset import Dataset, dataset_of
from stoker.sources.chosen import chosen_columns
from stoker.sources.tokens.opening import open_tokens
from stoker.sources.tokens.source import COLUMN
from stoker.storage import Paths, StorageOptions, call_name


def read_tokens(
    path: Paths,
    length: int | None = None,
    stride: int | None = None,
    dtype: DTypeLike | None = None,
    offset: int | None = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads `.bin` and `.npy` files of token ids as int64 `input_ids`.

    Megatron's `.bin`, with its `.idx` beside it, gives a row for each document unless `length` is given.

    No row crosses from one file into the next. Without `dtype`, the width of raw ids is told from their
    values, with a warning. For a `.npy` file with two axes, `length` defaults to the second. Compressed files
    are refused.

    Args:
        length: The tokens in a row. Those at the end of a file that fill no row are left out.
        stride: How far apart rows start. By default it is `length`.
        dtype: The stored type, for a file that does not say, as llm.c's, NumPy's and Megatron's do.
        offset: The bytes of any other header, which are skipped.
    """
    chosen_columns(columns, [COLUMN], call_name("read_tokens", path))
    options = StorageOptions(storage_options, cache_dir, cache_size)
    return dataset_of(open_tokens(path, length, stride, dtype, offset, options))
