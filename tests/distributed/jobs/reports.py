"""How a job tells its test what happened. Its first argument is the folder to work in."""

import gc
import json
import sys
import warnings
from pathlib import Path

import stoker

FOLDER = Path(sys.argv[1])
# The frameworks collect garbage after every run, which would go through all that has been imported.
gc.freeze()


def report(rank, **results):
    (FOLDER / f"report-{rank}.json").write_text(json.dumps(results))


def refusal(action):
    """The message of the error that `action` raises, if it does."""
    try:
        action()
    except stoker.StokerError as error:
        return f"{type(error).__name__}: {error}"
    return None


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if str(each.message).startswith("stoker")]


def rows_of(loader):
    return [batch["row"].tolist() for batch in loader]
