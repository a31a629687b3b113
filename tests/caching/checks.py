import datetime
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image

import stoker


def epoch(dataset, batch_size=7, **options):
    """One epoch's batches, from a loader of its own."""
    with stoker.Loader(dataset, batch_size, **{"num_workers": 0, **options}) as loader:
        return list(loader)


def numbers(count):
    return stoker.from_table({"n": np.arange(count)})


def column(batches, name):
    return [value for batch in batches for value in batch[name].tolist()]


def noted(log):
    """The rows that a function has written to `log` since the last look."""
    rows = sorted(map(int, log.read_text().split())) if log.exists() else []
    log.write_text("")
    return rows


def assert_same(a, b):
    """Equal, with the same types all the way down."""
    assert type(a) is type(b), (a, b)
    if isinstance(a, Mapping):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        assert len(a) == len(b)
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    elif isinstance(a, np.ndarray | np.generic):
        np.testing.assert_array_equal(a, b, strict=True)
    elif isinstance(a, Image.Image):
        assert (a.mode, a.size, a.info, a.getpalette()) == (b.mode, b.size, b.info, b.getpalette())
        assert a.tobytes() == b.tobytes()
    elif isinstance(a, datetime.datetime):
        assert (a, a.utcoffset()) == (b, b.utcoffset())
    else:
        assert a == b or (a != a and b != b)
