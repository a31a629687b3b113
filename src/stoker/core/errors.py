"""The exceptions that Stoker raises, and the helpers that keep their wording uniform."""

from __future__ import annotations

import difflib
import errno
import re
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar


class StokerError(Exception):
    """The base of every error that Stoker raises."""


class ConfigError(StokerError, ValueError):
    """An argument, or a combination of steps and options, cannot work."""


class DataError(StokerError):
    """A row or a file is bad. The message names the place, and the original exception is chained."""


class Outage(DataError):
    """A store or a server has stopped answering. That is no fault of the row that was being read."""


class WorkerError(StokerError):
    """A worker died or ran out of time."""


_SHORTAGES = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN})
#: How Python reports the limit on threads, and how libraries written in Rust report the numbers above.
_SHORTAGE_TEXT = re.compile(rf"can't start new thread|\(os error ({'|'.join(map(str, _SHORTAGES))})\)")


def is_shortage(error: BaseException) -> bool:
    """Whether the error, or one that caused it, says that descriptors, memory or threads ran out.

    Such a failure is no fault of the row that was being read, so `on_error="skip"` must not drop that row.
    """
    return any(
        isinstance(link, MemoryError)
        or getattr(link, "errno", None) in _SHORTAGES
        or (isinstance(link, OSError | RuntimeError | ValueError) and _SHORTAGE_TEXT.search(str(link)))
        for link in _causes(error)
    )


def is_outage(error: BaseException) -> bool:
    """Whether the error, or one that caused it, is an `Outage`, which must not be skipped either."""
    return any(isinstance(link, Outage) for link in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


#: A worker process collects its warnings here, so that the loader's process can give them.
collected_warnings: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def warn(message: str) -> None:
    if (collected := collected_warnings.get()) is not None:
        return collected.append(message)
    warnings.warn(f"stoker: {message}", RuntimeWarning, stacklevel=2)


def printable(text: object) -> str:
    """Returns `text` with its control characters escaped, so that a file name cannot steer a terminal."""
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(names: Iterable[object], most: int = 12) -> str:
    """Formats names for a message, as in `"a", "b" and 3 more`."""
    every = list(names)
    shown = ", ".join(f'"{printable(name)}"' for name in every[:most])
    return f"{shown} and {len(every) - most} more" if len(every) > most else shown or "none"


def missing_column(name: str, present: Iterable[str], asker: str) -> ConfigError:
    names = list(present)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {quoted(close)}?" if close else ""
    missing = f"{asker}: there is no column {quoted([name])}."
    return ConfigError(f"{missing} The columns are {quoted(names)}.{hint}")


def describe(error: BaseException) -> str:
    """Returns an error's text for a message, led by its type unless it is one of Stoker's own."""
    if isinstance(error, StokerError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
