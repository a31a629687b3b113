"""Questions about a dataset that take a pass over its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.batch.deliver import Delivery
from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.core.keys import Ints
from stoker.engine.scan import evaluate, scan
from stoker.executors.snapshot import are_independent
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.graph.subset import Choice, Subset
from stoker.graph.union import Concat, Mix, Union
from stoker.plan.layout import Layout
from stoker.protocols.transform import Transform
from stoker.table.columns import Column, get_column, require_column
from stoker.table.dense import dense
from stoker.table.flat import flatten, is_list, is_numeric, simplify, unpacked, validity
from stoker.table.values import as_arrow, is_picture, picture_array, python_values
from stoker.transforms.encode import hashable
from stoker.transforms.functions import PASSED, CountPassed, Keep
from stoker.transforms.lengths import row_lengths, sequences
from stoker.transforms.names import Select

Predicate = Callable[[Any], Any]

#: The most filters in one pass. A row's count of those that it has passed must fit a byte.
_MOST_FILTERS = 32
_SCALARS = (
    pa.types.is_primitive,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_binary,
    pa.types.is_large_binary,
)


def look_at(node: Node, row: int) -> Any:
    """One finished row, or None if a step drops it."""
    pipeline = Pipeline.of(node)
    try:
        delivery = evaluate(pipeline, np.array([row]))
    finally:
        pipeline.release()
    if delivery.failures:
        raise delivery.failures[0].error()
    if not delivery.rows:
        return None
    made = delivery.batch.finished_rows()
    if made.foreign:
        return made.rows[0]
    return type(made.rows[0])({n: picture_array(v) if is_picture(v) else v for n, v in made.rows[0].items()})


class Filtered(Subset):
    """The rows of `child` that `test` keeps. It sees them as the rows of `tested`.

    Filters by functions that follow each other share one pass where nothing can tell the difference.
    """

    def __init__(self, child: Node, tested: Node, test: Transform) -> None:
        self._tested, self._test = tested, test
        super().__init__(child, test.name, partial(passing_rows, tested, test), scans=True)

    def _before_layout(self) -> None:
        """Tells the filter before this one, which is laid out first, that this one may join its pass."""
        self._known.pop("next filter", None)
        if isinstance(self._tested, Filtered) and "choice" not in self._tested._known:
            self._tested._known["next filter"] = self

    def _layout(self) -> Layout:
        if "choice" not in self._known and len(shared := self._sharing_a_pass()) > 1:
            choices = _rows_passing_each(self._tested, [predicate for _, predicate in shared])
            for (each, _), choice in zip(shared, choices, strict=True):
                each._known["choice"] = choice
        self._known.pop("next filter", None)
        return super()._layout()

    def _sharing_a_pass(self) -> list[tuple[Filtered, Predicate]]:
        """Returns this filter and those after it that are being laid out too, as far as they can share."""
        shared: list[tuple[Filtered, Predicate]] = []
        each = self if _has_only_scalars(self._tested) else None
        while each is not None and isinstance(each._test, Keep) and len(shared) < _MOST_FILTERS:
            # Draws follow a row's number in the filter's own input, which a shared pass does not yet know.
            if not are_independent([*(predicate for _, predicate in shared), each._test.function]):
                break
            shared.append((each, each._test.function))
            each = each._known.get("next filter")
        return shared


def _has_only_scalars(node: Node) -> bool:
    """Whether a function that changes its row in place leaves the columns that it was made of as they are."""
    kinds = [node.types.get(name) for name in node.names or ()]
    return bool(kinds) and all(kind is not None and any(test(kind) for test in _SCALARS) for kind in kinds)


def passing_rows(node: Node, test: Transform) -> Choice:
    """The rows that `test` does not drop, and those that fail before they reach it."""
    errors: dict[int, BaseException] = {}
    kept = [delivery.batch.slots for delivery in _tested(node, [test], errors)]
    return Choice(np.sort(np.concatenate([*kept, np.array(list(errors), np.int64)])), errors)


def _rows_passing_each(node: Node, predicates: Sequence[Predicate]) -> Iterator[Choice]:
    """Makes one pass, and yields what each filter chooses among the rows of the one before."""
    count = len(predicates)
    tests = [CountPassed(each, number, is_last=number == count - 1) for number, each in enumerate(predicates)]
    errors: dict[int, BaseException] = {}
    passed = np.zeros(len(node), np.uint8)
    for delivery in _tested(node, tests, errors):
        if delivery.rows:
            passed[delivery.batch.slots] = delivery.batch.data[PASSED]
    # A bad row stays in every choice, unlike one that an earlier step has dropped.
    passed[list(errors)] = count
    for number in range(count):
        rows = np.flatnonzero(passed > number)
        yield Choice(rows, errors)
        passed = passed[rows]
        errors = dict(zip(rows.searchsorted(list(errors)).tolist(), errors.values(), strict=True))


def _tested(node: Node, tests: Sequence[Transform], errors: dict[int, BaseException]) -> Iterator[Delivery]:
    """Runs a filter's steps over all rows. Those that fail before they reach them are added to `errors`."""
    for delivery in scan(reduce(Step, tests, node), frozenset(), "filter()"):
        for failure in delivery.failures:
            if any(failure.step is test for test in tests):
                raise failure.error()
            errors[failure.position] = DataError(failure.record.cause)
            errors[failure.position].__cause__ = failure.cause
        yield delivery


def column_parts(node: Node, column: str, asker: str) -> Iterator[tuple[Ints, Column]]:
    """Row numbers and their values. Bad rows are passed over: a loader reports them when it meets them."""
    require_column(node.names, column, asker)
    first_failure, found = None, False
    for delivery in scan(Step(node, Select((column,))), None):
        first_failure = first_failure or next(iter(delivery.failures), None)
        if delivery.rows:
            found = True
            yield delivery.batch.slots, get_column(delivery.batch.named_columns(asker), column, asker)
    if first_failure and not found:
        raise first_failure.error()


def distinct_values(node: Node, column: str) -> list[Any]:
    values: set[Any] = set()
    try:
        for _, part in column_parts(_every_row(node), column, "unique()"):
            array = as_arrow(part)
            while is_list(array.type):
                array = simplify(array.flatten())
            values.update(v for v in python_values(hashable(array).unique()) if v is not None and v == v)
        return sorted(values)
    except (pa.ArrowException, TypeError) as error:
        raise ConfigError(
            f"unique(): the values of column {quoted([column])} have no order "
            f"({printable(describe(error))}). Turn them into text or numbers with .map()."
        ) from error


def _every_row(node: Node) -> Node:
    """The rows that any epoch may draw, of which a mix's first has only some."""
    if not node.redraws:
        return node
    if isinstance(node, Union):
        parts = node.drawn_parts() if isinstance(node, Mix) else node.children
        return Concat([_every_row(part) for part in parts])
    if isinstance(node, Step):
        return Step(_every_row(node.child), node.step)
    raise ConfigError(
        f"unique(): the rows of {node.describe()} change from epoch to epoch. Call it on the parts."
    )


def numbers_of(node: Node, column: str, asker: str) -> NDArray[np.float64]:
    """A column of numbers, with NaN for a null and 0 for a row that was dropped."""
    numbers = np.zeros(len(node))
    for rows, part in column_parts(node, column, asker):
        array = as_arrow(part)
        if not is_numeric(array.type) or is_list(array.type):
            raise ConfigError(f"{asker}: column {quoted([column])} is {array.type}, but must hold numbers.")
        numbers[rows] = _scalars(array, np.nan)
    return numbers


def _scalars(array: pa.Array, null: float) -> NDArray[Any]:
    values, valid = np.asarray(dense(array)), validity(array)
    return values if valid is None else np.where(valid, values, null)


def value_codes(node: Node, column: str, asker: str) -> Ints:
    """Numbers a column's values from 1, as they first come. NaN counts as null, and a lost row gets 0."""
    codes: dict[Any, int] = {}
    coded = np.zeros(len(node), np.int64)
    for rows, part in column_parts(node, column, asker):
        array = as_arrow(part)
        if pa.types.is_nested(array.type):
            raise ConfigError(f"{asker} needs one {column} a row, but it is {array.type}.")
        coded[rows] = _coded(array, codes)
    return coded


def group_codes(node: Node, column: str, codes: dict[Any, int]) -> NDArray[Any]:
    """Like `value_codes`, but it adds to `codes`, and a value may be a list, such as a shape."""
    coded = np.zeros(len(node), np.uint32)
    for rows, part in column_parts(node, column, "group_by"):
        coded[rows] = coded_groups(column, part, codes)
    return coded.astype(np.min_scalar_type(len(codes)))


def coded_groups(name: str, column: Column, codes: dict[Any, int]) -> Ints:
    try:
        array = as_arrow(column)
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if pa.types.is_nested(array.type):
            array = pa.array(map(repr, array.to_pylist()), pa.string())
        return _coded(array, codes)
    except (pa.ArrowException, TypeError) as error:
        raise ConfigError(
            f"group_by: the values of column {quoted([name])} cannot be compared "
            f"({printable(describe(error))}). Turn them into text or numbers with .map()."
        ) from error


def _coded(array: pa.Array, codes: dict[Any, int]) -> Ints:
    encoded = hashable(array).dictionary_encode(null_encoding="encode")
    values = (value if value == value else None for value in python_values(encoded.dictionary))
    return np.array([codes.setdefault(value, len(codes) + 1) for value in values])[dense(encoded.indices)]


def balancing_weights(node: Node, column: str) -> NDArray[np.float64]:
    """Weights under which every value of `column` is drawn equally often."""
    coded = value_codes(node, column, 'weights="balanced"')
    return np.where(coded > 0, 1 / np.bincount(coded)[coded], 0)


def lengths_of(node: Node, column: str, asker: str = "bucket_by") -> NDArray[Any]:
    """The length of each list or text in a column, or the column itself if it holds numbers.

    They are uint32, or float64 for a column of floats that are not all counts.
    """
    sizes: NDArray[Any] = np.zeros(len(node), np.uint32)
    for rows, part in column_parts(node, column, asker):
        values = np.nan_to_num(_lengths(column, part, asker))
        counts = as_counts(values)
        is_exact = values.dtype.kind != "f" or np.array_equal(values, counts)
        sizes = sizes if is_exact else sizes.astype(np.float64, copy=False)
        sizes[rows] = counts if is_exact else values
    return sizes


def as_counts(values: NDArray[Any]) -> NDArray[np.uint32]:
    if values.dtype == np.uint32:
        return values
    return np.clip(values.astype(np.float64), 0, 2**32 - 1).astype(np.uint32)


def _lengths(name: str, column: Column, asker: str) -> NDArray[Any]:
    column = unpacked(column)
    if isinstance(column, list) and all(isinstance(value, str | bytes | list | None) for value in column):
        return np.array([len(value or ()) for value in column])
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return column
    if isinstance(column, pa.Array):
        if is_list(column.type):
            return row_lengths(column)
        if is_numeric(column.type):
            return _scalars(column, 0)
        if (flat := flatten(column)) and flat.offsets is not None:
            return np.diff(flat.offsets)
    return row_lengths(sequences(name, column, asker))
