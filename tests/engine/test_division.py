import bisect

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.core.buffers import BufferPool
from stoker.fetch import division
from stoker.fetch.gather import Pieces
from stoker.table.flat import Flat


@pytest.mark.parametrize("native", [True, False])
@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 63, 64, 65, 1000, 10**10]), min_size=1, max_size=12).filter(sum),
    count=st.integers(1, 3000),
    reach=st.sampled_from([10, 3000, 10**12]),
    ordered=st.booleans(),
    seed=st.integers(0, 99),
)
def test_rows_fall_into_the_blocks_that_a_plain_search_finds(native, sizes, count, reach, ordered, seed):
    bounds, random = np.cumsum([0, *sizes]), np.random.default_rng(seed)
    first = random.choice(bounds[bounds < bounds[-1]])
    rows = random.integers(max(first - reach, 0), min(first + reach, bounds[-1]), count)
    rows = np.unique(rows) if ordered else rows
    with pytest.MonkeyPatch.context() as patch:
        if not native:
            patch.setattr(division, "kernel", None)
        found = division.divide(rows, bounds)
        slots = found.slot.copy()
        picks = division.take_turns(found)

    blocks = [bisect.bisect_right(bounds, row) - 1 for row in rows]
    assert found.blocks.tolist() == sorted(set(blocks))
    assert found.blocks[found.piece].tolist() == blocks
    assert (found.rows[found.ends[found.piece] + slots] + bounds[blocks]).tolist() == rows.tolist()
    assert (found.rows + bounds[found.blocks].repeat(np.diff(found.ends))).tolist() == sorted(set(rows))
    assert found.in_order == (rows.tolist() == sorted(set(rows)))
    for piece, own in enumerate(picks):
        assert own.tolist() == slots[found.piece == piece].tolist()
        assert found.slot[found.piece == piece].tolist() == list(range(len(own)))


@pytest.mark.parametrize("width", [128, 130])
def test_a_gather_larger_than_the_processors_cache_gives_numpys_rows(width):
    random = np.random.default_rng(0)
    parts = random.random((3, 4000, width), np.float32)
    piece, slot = random.integers(0, 3, 10_000), random.integers(0, 4000, 10_000)
    taken = Pieces([{("x",): part} for part in parts], [4000] * 3).take(piece, slot, BufferPool(0))
    assert np.array_equal(taken["x",], parts[piece, slot])


@pytest.mark.parametrize("lengths", [(3, 3), (4, 4), (0, 0), (4, 2)])
@pytest.mark.parametrize("count", [7, 150_001])
def test_a_gather_of_narrow_columns_and_even_lists_gives_numpys_rows(count, lengths):
    random, size = np.random.default_rng(0), 40_000
    numbers = {(kind,): random.random(2 * size) * 100 for kind in ("u1", "i2", "f4", "i8", "c16")}
    numbers = {path: column.astype(path[0]) for path, column in numbers.items()}
    offsets = np.cumsum([0, *np.repeat(lengths, size)])
    items = np.arange(offsets[-1], dtype=np.int32)
    columns = {**numbers, ("lists",): Flat(items, offsets)}
    parts = [{path: one[at : at + size] for path, one in columns.items()} for at in (0, size)]
    rows = random.integers(0, 2 * size, count)
    taken = Pieces(parts, [size, size]).take(rows // size, rows % size, BufferPool(0))
    assert all(np.array_equal(taken[path], column[rows]) for path, column in numbers.items())
    expected = pa.LargeListArray.from_arrays(offsets, items).take(rows)
    assert taken[("lists",)].arrow() == expected
