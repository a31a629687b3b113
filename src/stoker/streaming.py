"""`stoker.Stream`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stoker.core.errors import ConfigError, quoted
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.rows import Rows
from stoker.streams.inputs import DatasetInputs
from stoker.streams.nodes import InputNode, Taken
from stoker.streams.program import base_of, with_steps_of
from stoker.streams.run import rows_of
from stoker.streams.steps import Filter, FlatMap, Pack
from stoker.tokens.options import PackOptions
from stoker.tokens.own_labels import watched_for_labels
from stoker.tokens.segments import finishing_step

#: What a dataset has and a stream has not.
_NEEDS_A_LENGTH = ("cache", "sequences", "show", "split", "unique", "with_row_index")


class Stream(Rows):
    """Rows that are not counted beforehand, and their steps. Open one with `stoker.stream`.

    It starts at once on any amount of data, and a step may turn a row into none or many. Like a dataset it is
    lazy and immutable, and a `Loader` delivers it.

    A step after a `mix` or `concat` is applied to each part. `map_batches` gets the loader's batches, but
    before a `filter`, `flat_map`, `take`, `pack_tokens`, `mix` or `concat` it gets runs of rows of any size.
    A stream cannot jump, so `set_epoch` for a later loop makes and discards the batches before it. Between
    loops of `steps`, the loader keeps its files, workers and read-ahead until it is closed. A damaged file
    counts as one skipped row, however many it held.
    """

    def __iter__(self) -> Iterator[Any]:
        """The rows of one pass in their stored order, one by one. A `Loader` is the quick way."""
        return rows_of(self._node)

    def __repr__(self) -> str:
        columns = "" if self.columns is None else f": columns {quoted(self.columns)}"
        return f"<Stream {self._node.describe()}{columns}>"

    def __getattr__(self, name: str) -> Any:
        hint = " It needs the rows counted: use stoker.read(), and .stream() after." * (
            name in _NEEDS_A_LENGTH
        )
        raise AttributeError(f"A Stream has no attribute {name!r}.{hint}")

    def take(self, n: int) -> Stream:
        """The first `n` rows in stored order, whatever the loader's shuffle and ranks.

        Every rank makes all of them to find its own, so this is for a validation set or a trial run.
        """
        if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 0 <= int(n) < 1 << 60:
            raise ConfigError(f"take() on a stream needs a number of rows, not {n!r}.")
        return Stream(Taken(self._node, int(n)))

    def filter(self, predicate: Any) -> Stream:
        """Keeps the rows for which a `pyarrow.compute` expression, or a function of a row, is true."""
        tested, test = self._test_of(predicate)
        # What a writer's conventions ask of the test must not change the rows that it keeps.
        views = [] if tested is self._node else [tested.step]  # type: ignore[attr-defined]
        return self._then(Filter(test, views))

    def flat_map(self, fn: Callable[[Any], Iterable[Mapping[str, Any]] | None]) -> Stream:
        """Replaces each row by the rows that `fn(row)` returns or yields."""
        return self._then(FlatMap("flat_map", fn))

    def pack_tokens(
        self,
        column: str | Sequence[str],
        length: int,
        pad_value: float | Mapping[str, float] = 0,
        overlong: str = "split",
        method: str = "best_fit",
        style: str | None = None,
    ) -> Stream:
        """Like `Dataset.pack_tokens`. The documents of each window are packed as they come."""
        node = self._node
        options = PackOptions.of(node.names, node.types, column, length, pad_value, overlong, method, style)
        for step in (each.step for each in node.walk() if isinstance(each, Step)):
            options.refuse_padding(step)
        return Stream(watched_for_labels(node, options))._then(Pack(options))._then(finishing_step(options))


def stream_of(node: Node) -> Stream:
    """Returns a dataset's rows as a stream. Its last steps become the stream's, and so follow the shuffle."""
    return Stream(with_steps_of(node, InputNode(DatasetInputs(base := base_of(node)), base)))
