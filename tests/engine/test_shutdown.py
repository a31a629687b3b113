import gc
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import Future
from itertools import islice

import numpy as np
import psutil
import pytest

import stoker
from stoker.executors.threads import finished, start
from tests.layouts import loader, numbered, rows


def resources():
    me = psutil.Process()
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("stoker")]
    return len(ours), len(me.children()), me.num_fds()


def test_loaders_that_are_dropped_leave_nothing_behind():
    gc.collect()
    before = resources()
    for index in range(200):
        each = loader(numbered([20] * 5, direct=index % 2), 10, shuffle=True, num_workers=2)
        for step, _ in enumerate(each):
            if step == index % 13:
                break
        del each
    assert all(now <= then for now, then in zip(resources(), before, strict=True))


def test_closing_ends_the_workers_and_a_later_loop_starts_them_again():
    gc.collect()
    before = resources()
    each = loader(numbered([40]).map(lambda row: row), 10, num_workers=1)
    loop = iter(each)
    next(loop)
    assert resources()[1] == before[1] + 1
    each.close()
    assert all(now <= then for now, then in zip(resources(), before, strict=True))
    with pytest.raises(stoker.ConfigError, match="closed"):
        list(loop)
    with each:
        assert rows(each) == list(range(40))


@pytest.mark.parametrize("kind", ["whole batches", "pieces", "blocks", "stream"])
def test_closing_frees_the_rows_that_were_made_ahead_without_the_collector(kind):
    made = []

    def enlarge(row):
        time.sleep(0.004 if kind == "pieces" else 0.0003)
        made.append(weakref.ref(large := np.zeros(1000)))
        return {"large": large}

    data = numbered([400] * 5, direct=kind != "blocks")
    data = (data.stream() if kind == "stream" else data).map(enlarge)
    gc.collect()
    gc.disable()
    try:
        for steps in (1, 2, 3):
            with stoker.Loader(data, 64, shuffle=True, executor="threads", num_workers=2) as each:
                assert sum(len(batch["large"]) for batch in islice(each, steps)) == 64 * steps
        assert len(made) > 6 * 64
        assert not any(ref() is not None for ref in made)
    finally:
        gc.enable()


def test_a_loader_is_pickled_with_its_position():
    with loader(numbered([30]), 10, shuffle=True, num_workers=2) as each:
        list(each)
        with pickle.loads(pickle.dumps(each)) as copy:
            assert rows(copy) == rows(each)


def test_two_loops_over_one_loader_do_not_disturb_each_other():
    reference = loader(numbered([30]), 10, shuffle=True)
    with loader(numbered([30]), 10, shuffle=True, num_workers=2) as each:
        first, second = zip(*zip(each, each, strict=True), strict=True)
    assert (rows(first), rows(second)) == (rows(reference), rows(reference))


SCRIPT = """
    import os, sys, time
    import numpy as np
    import stoker

    def slow(row):
        time.sleep(600 if row["x"] > 7 else 0)
        return {"pid": os.getpid()}

    data = stoker.from_table({"x": np.arange(100)}).map(slow)
    loop = iter(stoker.Loader(data, 8, output="numpy", num_workers=1, executor=sys.argv[1]))
    print(next(loop)["pid"][0], "torch" in sys.modules, flush=True)
    if sys.argv[2] != "exit":
        next(loop)
"""


@pytest.mark.parametrize(
    ("executor", "how"),
    [("auto", "exit"), ("auto", "SIGINT"), ("auto", "SIGKILL"), ("threads", "exit"), ("threads", "SIGINT")],
)
def test_a_script_without_a_main_guard_ends_with_its_workers_however_it_ends(tmp_path, executor, how):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, tmp_path / "script.py", executor, how]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        pid, imported_torch = script.stdout.readline().split()
        assert (int(pid) == script.pid, imported_torch) == (executor == "threads", "False")
        if how != "exit":
            script.send_signal(getattr(signal, how))
        # The pipes close only when the worker, which shares them, is gone too.
        _, errors = script.communicate(timeout=60)
    assert errors.count("Traceback") == (how == "SIGINT")
    assert script.returncode == (0 if how == "exit" else -getattr(signal, how))


def test_importing_stoker_loads_no_heavy_library():
    heavy = {"torch", "ray", "lance", "pandas", "obstore", "rich"}
    code = f"import stoker, sys; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_an_abandoned_task_is_collected_quietly_even_from_the_inside_out(monkeypatch):
    async def inner():
        await finished(Future())

    async def outer(routine):
        await routine

    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", lambda what: complaints.append(repr(what.exc_value)))
    gc.collect()
    # The collector finalizes objects in the order in which they were made.
    routine = outer(inner())
    watch = weakref.ref(routine)
    start(routine)
    del routine
    gc.collect()
    assert (complaints, watch()) == ([], None)
