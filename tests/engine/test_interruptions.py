"""Whatever interrupts a loop, it ends with an error or goes on correctly. It never hangs."""

import itertools
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import stoker
from tests.layouts import loader, numbered, rows

PEEKS = {
    "one batch": lambda each: next(iter(each)),
    "a few batches": lambda each: list(itertools.islice(each, 3)),
    "twice": lambda each: [next(iter(each)) for _ in range(2)],
}


@pytest.mark.parametrize("at", [0, 2, 5])
@pytest.mark.parametrize("peek", PEEKS)
def test_a_peek_leaves_the_outer_loops_state_and_report_and_the_next_epoch(peek, at):
    data = numbered([60], bad=[3, 44])
    options = {"shuffle": True, "on_error": "skip", "max_error_rate": 1}
    with loader(data, 10, num_workers=2, **options) as each:
        seen = []
        for step, batch in enumerate(each):
            seen += batch["x"].tolist()
            if step == at:
                before = each.state_dict()
                PEEKS[peek](each)
                assert each.state_dict() == before
        assert (each.report().skipped, each.report().rows) == (2, 58)
        plain = loader(data, 10, **options)
        assert (seen, each.state_dict(), rows(each)) == (rows(plain), plain.state_dict(), rows(plain))


@pytest.mark.parametrize("steps", [1, 4, 30])
def test_an_iterator_that_is_kept_does_not_hold_back_the_epochs(steps):
    each, plain = (loader(numbered([200]), 2, shuffle=True) for _ in range(2))
    kept = iter(each)
    for _ in range(5):
        next(kept)
    for epoch in range(1, 4):
        plain.set_epoch(epoch)
        assert rows(itertools.islice(each, steps)) == rows(itertools.islice(plain, steps))
        if steps > 16:
            next(kept)
            assert each.state_dict() == plain.state_dict()


def test_a_loop_takes_the_state_back_after_a_whole_pass_inside_it():
    each = loader(numbered([60]), 10, shuffle=True)
    for step, _ in enumerate(each):
        if step == 0:
            rows(each)
        if step == 3:
            state = each.state_dict()
    assert (state["epoch"], state["progress"][0]["steps"]) == (0, 4)
    next(iter(each))
    assert each.state_dict()["epoch"] == 2


@pytest.mark.timeout(60)
def test_a_warning_that_is_an_error_on_an_engine_thread_is_raised_in_the_loop():
    data = numbered([40]).map(lambda row: {"x": np.zeros(1 << 20, np.uint8)})
    with warnings.catch_warnings(), loader(data, 4, memory="1MiB", num_workers=2, executor="threads") as each:
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="one batch takes"):
            list(each)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", ["stoker-make", "stoker-blocks"])
def test_a_thread_that_cannot_be_started_is_an_error_in_the_loop(monkeypatch, name):
    def start(thread, start=threading.Thread.start):
        if thread.name == name:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    with loader(numbered([40]), 4, num_workers=2) as each, pytest.raises(RuntimeError, match="new thread"):
        list(each)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_goes_on_with_its_parents_loop_gets_an_error():
    with loader(numbered([1000] * 300), 10, memory="1MiB", num_workers=2) as each:
        loop = iter(each)
        next(loop)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                list(loop)
            except stoker.ConfigError as error:
                os._exit(0 if "before a fork" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert next(loop)["x"].tolist() == list(range(10, 20))


def test_an_interruption_as_a_loop_starts_leaves_no_thread():
    before, data = set(threading.enumerate()), numbered([5_000_000], direct=True).select("x")
    handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        for turn in range(60):
            with loader(data, 10, num_workers=2) as each, pytest.raises(KeyboardInterrupt):  # noqa: PT012
                signal.setitimer(signal.ITIMER_PROF, 0.0001 * (turn + 1))
                for _ in each:
                    pass
    finally:
        signal.signal(signal.SIGPROF, handler)
    deadline = time.monotonic() + 20
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not set(threading.enumerate()) - before
