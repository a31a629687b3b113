import errno

import pyarrow as pa
import pytest

from stoker import DataError
from stoker.core.errors import is_shortage


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (OSError(errno.EMFILE, "Too many open files"), True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True),
        (pa.ArrowMemoryError("malloc of size 64 failed"), True),
        (RuntimeError("can't start new thread"), True),
        (OSError("LanceError(IO): Too many open files (os error 24)"), True),
        (FileNotFoundError(errno.ENOENT, "No such file"), False),
        (RuntimeError("the image is truncated"), False),
    ],
)
def test_a_shortage_is_told_from_a_bad_row_through_any_wrapping(cause, expected):
    inner, outer = DataError("a.jpg"), DataError("row 3")
    outer.__cause__, inner.__cause__, cause.__cause__ = inner, cause, outer
    assert is_shortage(outer) == is_shortage(cause) == expected
