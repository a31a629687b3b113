"""Collects the doubts that a call raises."""

import warnings

from stoker.core.doubts import DoubtWarning


def with_doubts(call, *args, **options):
    """Returns the call's result, and the text of each doubt."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args, **options)
    return result, [str(one.message) for one in caught if one.category is DoubtWarning]


def without_doubt(call, *args, **options):
    result, doubts = with_doubts(call, *args, **options)
    assert not doubts
    return result
