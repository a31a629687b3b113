import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.core.keys import keys_for
from stoker.plan.layout import Layout
from stoker.tokens import packing, plain
from stoker.tokens.packing import Packing, Runs

needs_native = pytest.mark.skipif(packing.kernel is plain, reason="the native module was not built")


@pytest.fixture(params=[pytest.param("native", marks=needs_native), "plain"])
def either_kernel(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(packing, "kernel", plain)


def fills_by_search(sizes, length):
    """How full the rows of best fit decreasing are, which no way to break ties changes."""
    fills = []
    for size in sorted(sizes, reverse=True):
        best = max((fill for fill in fills if fill + size <= length), default=0)
        if best:
            fills.remove(best)
        fills.append(best + size)
    return sorted(fills)


@given(st.sampled_from([1, 7, 63, 64, 65, 4095, 4096, 300_000]), st.data())
def test_both_kernels_pack_by_best_fit_and_agree(length, data):
    sizes = np.array(data.draw(st.lists(st.integers(1, length), min_size=1, max_size=60)))
    rows = plain.best_fit(sizes, length)
    assert sorted(np.bincount(rows, sizes)) == fills_by_search(sizes.tolist(), length)
    assert packing.kernel.best_fit(sizes, length).tolist() == rows.tolist()


def test_the_packing_never_changes(either_kernel):
    """Checkpoints count packed rows."""
    small = Packing.of(np.array([3, 19, 0, 5, 2, 8, 4, 1, 3], np.uint32), 8)
    assert small.bounds.tolist() == [0, 2, 3, 4, 7, 9, 10]
    assert small.documents.tolist() == [0, 3, 1, 1, 1, 6, 7, 4, 8, 5]
    lengths = (keys_for(1, np.arange(30_000)) % np.uint64(90)).astype(np.uint32) ** 2 // 100
    runs = Runs.of(lengths, Layout(np.array([500] * 20 + [19_000, 0, 1000]), 100, False), 64)
    assert (runs.documents.tolist(), runs.rows.tolist(), runs.blocks.tolist()) == (
        [0, 5500, 11686, 17736, 23829, 30000],
        [0, 2199, 4700, 7201, 9702, 12203],
        [0, 1, 5],
    )
    first = Packing.of(lengths[: runs.documents[1]], 64)
    pieces = np.concatenate([first.documents, first.skips, first.sizes, first.bounds]).astype("<i8")
    assert hashlib.sha256(pieces).hexdigest()[:16] == "5702b1ec9ff99eeb"


@needs_native
@pytest.mark.parametrize("length", [128, 2048, 32_768])
@pytest.mark.parametrize("median", [0.02, 0.1, 0.25, 0.5, 1, 3])
@pytest.mark.parametrize("block", [10, 1000, 30_000])
def test_log_normal_lengths_leave_under_one_percent_of_padding(length, median, block):
    lengths = np.random.default_rng(0).lognormal(np.log(median * length), 1, 30_000).astype(np.uint32)
    runs = Runs.of(lengths, Layout(np.full(30_000 // block, block), 100, False), length)
    assert 1 - lengths.sum() / (runs.rows[-1] * length) < 0.01


@given(st.lists(st.sampled_from([0, 0, 1, 2, 900, 5000]), max_size=40), st.integers(1, 9), st.booleans())
def test_runs_cover_every_token_and_blocks_end_where_stored_blocks_do(lengths, block, direct):
    lengths = np.array(lengths, np.uint32)
    bounds = [*range(0, len(lengths), len(lengths) + 1 if direct else block), len(lengths)]
    runs = Runs.of(lengths, Layout(np.diff(bounds), 100, direct), 2)
    assert lengths[: runs.documents[-1]].sum() == lengths.sum()
    assert np.all(np.diff(runs.rows) > 0)
    assert direct or set(runs.documents[runs.blocks].tolist()) <= set(bounds)


@needs_native
def test_the_native_loops_stay_inside_their_arrays():
    tokens, out, one = np.arange(4), np.zeros((1, 4), np.int64), np.array([0, 1])
    for starts, sizes, bounds in [([2], [3], one), ([-1], [1], one), ([0], [5], one), ([0], [1], [0, 2])]:
        with pytest.raises(ValueError, match=r"piece|bounds"):
            packing.kernel.lay_out(
                tokens, np.array(starts), np.array(sizes), np.array(bounds), np.array(0), out
            )
    with pytest.raises(ValueError, match="fit"):
        packing.kernel.best_fit(np.array([5]), 4)
