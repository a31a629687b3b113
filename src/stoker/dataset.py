"""`stoker.Dataset`."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from stoker import queries
from stoker.core.doubts import Doubt, warn_of
from stoker.core.errors import ConfigError, quoted
from stoker.core.names import one_name
from stoker.graph import subset
from stoker.graph.chain import Leaf, Numbered, refuse_random
from stoker.graph.node import Node
from stoker.protocols.source import Source
from stoker.rows import Rows
from stoker.streaming import Stream, stream_of
from stoker.tabular import notes
from stoker.tabular.sequences import sequences
from stoker.tabular.splits import split_by

if TYPE_CHECKING:
    from PIL.Image import Image


class Dataset(Rows):
    """Rows, and the steps that will be applied to them. Open one with `stoker.read` or its like.

    A dataset is lazy and immutable: each method returns a new one and reads no rows.
    """

    def __len__(self) -> int:
        """The number of rows, counting those that a `map` will drop. After a `filter`, this runs it."""
        return len(self._node)

    def __getitem__(self, index: int) -> Any:
        """One finished row, as epoch 0 with seed 0 gives it, or None if it is dropped. Meant for a look."""
        try:
            row, count = operator.index(index), len(self)
        except TypeError:
            raise TypeError(
                f"A dataset is indexed by a row number, not by {index!r}. Use .take() or .select()."
            ) from None
        if not -count <= row < count:
            raise IndexError(f"There is no row {row}: the dataset has {count:,} rows.")
        return queries.look_at(self._node, row % count)

    def __iter__(self) -> Iterator[Any]:
        """The rows one by one, slowly. A `Loader` is the quick way."""
        return (row for index in range(len(self)) if (row := self[index]) is not None)

    def __repr__(self) -> str:
        facts = [f"{len(self):,} rows" if self._node.length_is_known() else "rows not counted yet"]
        if (columns := self.columns) is not None:
            facts.append(f"columns {quoted(columns)}")
        if self.classes is not None:
            facts.append(f"{len(self.classes):,} classes")
        return f"<Dataset {self._node.describe()}: {'; '.join(facts)}>"

    def show(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        rows: int = 24,
        columns: str | Sequence[str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        size: int = 160,
    ) -> Image:
        """A labelled contact sheet of some finished rows, with `Normalize` undone. A notebook displays it.

        Boxes, key points and objects' masks are drawn on their images. Rows without images make a table.

        Args:
            path: A file to save it to, such as "grid.png".
            columns: Those to draw, side by side. By default, the first four that hold images or masks.
            shuffle: Random rows, chosen by `seed`, rather than the first ones.
            size: The longer side of each picture, in pixels.
        """
        from stoker.showing.show import show

        return show(self._node, path, rows, columns, shuffle, seed, size)

    def with_row_index(self, name: str = "row") -> Dataset:
        """Adds an int64 column with each row's position in this dataset."""
        return Dataset(Numbered(self._node, one_name("with_row_index()", name)))

    def take(self, n_or_indices: int | ArrayLike) -> Dataset:
        """The first `n` rows, or the rows at some indices, in their order.

        In a block format, indices in random order are quick to shuffle. Delivering them unshuffled reads
        every block once for each window.
        """
        return Dataset(subset.take(self._node, n_or_indices))

    def split(
        self, *fractions: float, seed: int = 0, stratify: str | None = None, group: str | None = None
    ) -> tuple[Dataset, ...]:
        """Random parts that are disjoint, complete and the same on every machine: `split(0.9, 0.1)`.

        Args:
            stratify: A column whose every value is shared out by `fractions`, such as a rare label.
            group: A column whose equal values stay in one part, such as a patient.
        """
        subset.check_split(self._node, fractions, seed)
        if stratify is None and group is None:
            return tuple(map(Dataset, subset.split(self._node, fractions, seed)))
        return tuple(map(Dataset, split_by(self._node, fractions, seed, stratify, group)))

    def sequences(self, length: int, stride: int = 1, by: str | None = None) -> Dataset:
        """Makes a row of every `length` consecutive rows, `stride` apart. Each column gains a first axis.

        No sequence crosses a change in the column `by`. Rows at the end that fill no sequence are left out.

        A row that is bad or dropped takes the sequences that hold it with it. The steps before this one run
        in the training process, and may run more than once for a row, so put `cache()` after a costly one.
        Random steps and `pad` must come after it.
        """
        return Dataset(sequences(self._node, length, stride, by))

    def filter(self, predicate: Any) -> Dataset:
        """Keeps the rows for which a `pyarrow.compute` expression, or a function of a row, is true.

        It runs once over every row when a length is first needed, so `len` is exact and batches are full.
        To drop rows as they come, return None from `map`.

        It is refused after a random step. A row that fails before it reaches the predicate stays in the
        dataset, where the loader's `on_error` decides about it. An expression names a member of a struct as
        `pc.field("a.b")`.
        """
        node = self._node
        refuse_random(node, "filter()")
        return Dataset(queries.Filtered(node, *self._test_of(predicate)))

    def unique(self, column: str) -> list[Any]:
        """Reads a column and returns its distinct values, sorted, without nulls. Lists give their items."""
        one_name("unique()", column)
        return notes.in_category_order(self._node, column, queries.distinct_values(self._node, column))

    def stream(self) -> Stream:
        """The same rows as a `Stream`, whose steps may make any number of rows of each."""
        return stream_of(self._node)

    def flat_map(self, fn: Callable[[Any], Iterable[Mapping[str, Any]] | None]) -> Stream:
        """Replaces each row by the rows that `fn(row)` returns or yields. Uncounted, they are a `Stream`."""
        return self.stream().flat_map(fn)

    def cache(self, path: str | os.PathLike[str] | None = None, key: str | int | None = None) -> Dataset:
        """Keeps each row as it is at this point, on disk, the first time that it is computed.

        Dropped rows are remembered and errors are not. Ranks and later runs share the cache, and a change to
        the data or to the steps before it starts a new one.

        Rows may hold stored columns, plain Python values, arrays, tensors, PIL images and containers of
        those. Nothing is pickled, and any other object is refused. A `map_batches` before it is given only
        the missing rows, so a row's result must not depend on the others. If the disk is full or the cache is
        damaged, the missing rows are computed again. Ray workers write to `path` on their own machines, so it
        must be shared with the training machine.

        Args:
            path: The folder that caches go in. By default, one in the user's cache folder.
            key: Stands for the objects that the steps' functions have captured, where those cannot be
                hashed. Change it whenever they change.
        """
        from stoker.caching.node import Cache

        return Dataset(Cache(self._node, path, key))

    def pack_tokens(
        self,
        column: str | Sequence[str],
        length: int,
        pad_value: float | Mapping[str, float] = 0,
        overlong: str = "split",
        method: str = "best_fit",
        style: str | None = None,
    ) -> Dataset:
        """Packs lists of tokens into rows of `length`, leaving out all other columns.

        It adds `segment_ids`, which numbers a row's documents from 1 and is 0 for padding, and `positions`,
        which counts from 0 in each. Every document's length is read once, when a length is first needed.

        The packing is the same in every epoch and on every rank. A document that cannot be read in that first
        pass gets a row to itself, so `on_error="skip"` loses no other. Documents that are all just over half
        a row cannot share one, and "best_fit" then leaves nearly half of each row as padding.

        Args:
            column: The tokens, or several columns that are packed alike: `["input_ids", "labels"]`.
            pad_value: One value for all columns, or a dict by column, in which the default is 0.
            overlong: What becomes of a document longer than a row: "split", "truncate" or "drop".
            method: "best_fit" cuts no document that fits a row. "concat" joins them all, and then cuts.
            style: "transformers" gives int64 `input_ids`, `position_ids` and `labels` instead. The labels are
                -100 on padding and on each document's first token.
        """
        from stoker.tokens.node import pack_tokens
        from stoker.tokens.options import PackOptions

        node = self._node
        options = PackOptions.of(node.names, node.types, column, length, pad_value, overlong, method, style)
        return Dataset(pack_tokens(node, options))


def dataset_of(source: Source, doubts: Iterable[Doubt] = ()) -> Dataset:
    """Wraps a newly opened source, and warns of its own doubts and of the reader's `doubts`."""
    source.doubts = (*doubts, *source.doubts)
    warn_of(source.doubts)
    return Dataset(Leaf(source))


def with_doubts(dataset: Dataset, doubts: Sequence[Doubt]) -> Dataset:
    """Adds to the doubts of a dataset that a reader has just returned, and warns of the new ones."""
    source = next(node.source for node in dataset._node.walk() if isinstance(node, Leaf))
    source.doubts += tuple(doubts)
    warn_of(doubts)
    return dataset


def node_of(dataset: object, asker: str) -> Node:
    if isinstance(dataset, Stream):
        raise ConfigError(
            f"{asker} needs a dataset's length, which a stream lacks. Use stoker.read() instead."
        )
    if not isinstance(dataset, Dataset):
        raise ConfigError(
            f"{asker} needs a stoker.Dataset, not {type(dataset).__name__}. Open a path with stoker.read(), "
            "a table with stoker.from_table(), or a torch-style dataset with stoker.from_dataset()."
        )
    return dataset._node
