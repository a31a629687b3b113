"""What a forked worker inherits must neither hang it, nor give it wrong rows, nor harm its parent."""

import csv
import http.client
import importlib
import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

import stoker
from stoker.engine import run
from stoker.executors import processes
from tests.layouts import loader, numbered, rows

pytestmark = [
    pytest.mark.skipif(not processes.CAN_FORK, reason="workers are not forked here"),
    pytest.mark.filterwarnings("error:stoker"),
]


@pytest.mark.parametrize(("mode", "buffering"), [("rb", 0), ("rb", -1), ("r+b", 0)])
def test_each_worker_has_its_own_position_in_an_open_file(tmp_path, mode, buffering):
    (np.arange(200 * 1024) // 1024).astype("<i8").tofile(tmp_path / "records")

    def read(row):
        file.seek(8192 * row["x"])
        time.sleep(0.001)
        return {"x": int.from_bytes(file.read(8), "little")}

    with open(tmp_path / "records", mode, buffering) as file:
        (tmp_path / "records").unlink()
        file.seek(8192 * 7)
        assert rows(loader(numbered([200]).map(read), 4, num_workers=3)) == list(range(200))
        assert file.read(1) == b"\x07"


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.wfile.write(f"HTTP/1.1 200 -\r\nContent-Length: {len(self.path)}\r\n\r\n{self.path}".encode())


@pytest.fixture
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_workers_do_not_share_a_connection_from_the_parents_pool(port):
    pool = pytest.importorskip("urllib3").HTTPConnectionPool("127.0.0.1", port, retries=False)
    data = numbered([100]).map(lambda row: {"x": int(pool.request("GET", f"/{row['x']}").data[1:])})
    with pool:
        assert data[5] == {"x": 5}
        assert rows(loader(data, 2, num_workers=3)) == list(range(100))
        assert (data[6], pool.num_connections) == ({"x": 6}, 1)


def test_a_function_that_needs_the_parents_one_connection_runs_on_one_thread(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def ask(row):
        connection.request("GET", f"/{row['x']}")
        return {"x": int(connection.getresponse().read()[1:])}

    connection.connect()
    with pytest.warns(RuntimeWarning, match="do not work in a forked process.*one thread"):
        assert rows(loader(numbered([40]).map(ask), 2, num_workers=3)) == list(range(40))
    connection.close()


def test_a_client_that_connects_again_after_a_failure_keeps_its_forks_and_its_rows(port):
    connection, parent = http.client.HTTPConnection("127.0.0.1", port), os.getpid()

    def ask(row):
        try:
            connection.request("GET", f"/{row['x']}")
            return {"x": int(connection.getresponse().read()[1:]), "forked": os.getpid() != parent}
        except (OSError, http.client.HTTPException):
            connection.close()

    connection.connect()
    made = list(loader(numbered([40]).map(ask), 4, num_workers=2))
    connection.close()
    assert (rows(made), rows(made, "forked")) == (list(range(40)), [True] * 40)


HOLDERS = {
    "socket": """
        held = socket.create_connection(("127.0.0.1", PORT))
        def ask(x):
            held.sendall(b"GET /%d HTTP/1.1\\r\\n\\r\\n" % x)
            return held.recv(100).rpartition(b"/")[2]
    """,
    "socket that is closed on failure": """
        held = socket.create_connection(("127.0.0.1", PORT))
        def ask(x):
            held.sendall(b"GET /%d HTTP/1.1\\r\\n\\r\\n" % x)
            reply = held.recv(100)
            return reply.rpartition(b"/")[2] if b"/" in reply else held.close()
    """,
    "pipe": """
        held = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        def ask(x):
            held.stdin.write(b"%d\\n" % x)
            return held.stdout.readline()
    """,
    "pipe that is only read": """
        held = subprocess.Popen(["echo", "0123456789"], stdout=subprocess.PIPE, bufsize=0)
        def ask(x):
            return held.stdout.read(1)
    """,
    "socket pair": """
        held, far = socket.socketpair()
        def ask(x):
            held.send(b"%d" % x)
            return far.recv(100)
    """,
    "thread pool": """
        held = futures.ThreadPoolExecutor(1)
        held.submit(int).result()
        def ask(x):
            return held.submit(int, x).result(timeout=5)
    """,
    "multiprocessing pool": """
        held = pool.ThreadPool(1)
        def ask(x):
            return held.apply_async(int, [x]).get(5)
    """,
}
HOLDER = """
import socket, subprocess
from concurrent import futures
from multiprocessing import pool
PORT = {port}
{source}
def look(row):
    try:
        return {{"x": int(ask(int(row["x"])))}}
    except Exception:
        return None
"""


@pytest.mark.parametrize("held", HOLDERS)
def test_a_function_that_hides_the_failure_of_what_its_module_holds_loses_no_row(
    held, port, tmp_path, monkeypatch
):
    (tmp_path / "holder.py").write_text(HOLDER.format(port=port, source=textwrap.dedent(HOLDERS[held])))
    monkeypatch.syspath_prepend(tmp_path)
    holder = importlib.import_module("holder")
    try:
        with (
            holder.held,
            pytest.warns(RuntimeWarning, match="started" if "pool" in held else "connection or a pipe"),
            loader(numbered([8]).map(holder.look), 2, num_workers=1) as each,
        ):
            assert rows(each) == list(range(8))
    finally:
        del sys.modules["holder"]


def test_a_pool_that_has_not_started_or_has_ended_does_not_cost_the_forks():
    with ThreadPoolExecutor(1) as ended:
        ended.submit(int)
    pools = [ThreadPoolExecutor(1), ended]
    data = numbered([2]).map(lambda row: {"x": pools[0].submit(os.getpid).result()})
    assert os.getpid() not in rows(loader(data, 2, num_workers=1))


@pytest.mark.parametrize("through", ["file", "method", "csv"])
def test_workers_do_not_repeat_what_the_script_has_written_and_not_flushed(tmp_path, through):
    with open(tmp_path / "log", "w", newline="") as file:
        file.write("header\n")
        write = {
            "file": lambda text: print(text, file=file, flush=True),
            "method": lambda text, write=file.write: write(f"{text}\n"),
            "csv": lambda text, writer=csv.writer(file): writer.writerow([text]),  # noqa: B008
        }[through]
        with loader(
            numbered([2]).map(lambda row: {"x": bool(write("x" * 20_000))}), 1, num_workers=1
        ) as each:
            list(each)
    assert (tmp_path / "log").read_text().count("header") == 1


def test_workers_keep_neither_a_pipe_nor_a_port_open():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat,
        socket.create_server(("127.0.0.1", 0)) as server,
        loader(numbered([4]).map(lambda row: row), 1, num_workers=1) as each,
    ):
        loop, address = iter(each), server.getsockname()
        next(loop)
        cat.stdin.close()
        server.close()
        assert cat.wait(30) == 0
        socket.create_server(address).close()


def test_what_a_function_sends_to_a_queue_or_leaves_in_its_own_file_arrives(tmp_path):
    queue, files = multiprocessing.get_context("fork").Queue(), []
    queue.put(-1)

    def note(row):
        files[:] = files or [open(tmp_path / "log", "w")]  # noqa: SIM115
        files[0].write(f"{row['x']} ")
        queue.put(row["x"])
        return row

    with loader(numbered([4]).map(note), 2, num_workers=1) as each:
        list(each)
    assert sorted(queue.get(timeout=30) for _ in range(5)) == [-1, 0, 1, 2, 3]
    assert (tmp_path / "log").read_text() == "0 1 2 3 "


@pytest.mark.parametrize("module", [random, np.random])
def test_a_function_imported_from_a_random_module_draws_as_the_module_does(module):
    draw = module.random
    through_module = numbered([8]).map(lambda row: {"x": module.random()})
    imported = numbered([8]).map(lambda row: {"x": draw()})
    assert rows(loader(imported, 4, num_workers=1)) == rows(loader(through_module, 4, num_workers=1))


def test_the_scripts_signal_handlers_do_not_run_in_workers():
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        data = numbered([1]).map(lambda row: {"x": signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL})
        assert rows(loader(data, 1, num_workers=1)) == [True]
    finally:
        signal.signal(signal.SIGUSR1, previous)


REFUSALS = {
    "GPU": "Cannot re-initialize CUDA in forked subprocess.",
    "refuses": "Unable to handle autograd's threading in combination with fork-based multiprocessing.",
}


@pytest.mark.parametrize("way", [*REFUSALS, "crashed", "waited"])
def test_a_function_that_cannot_work_in_a_fork_gets_fresh_interpreters_and_one_warning(way, monkeypatch):
    refusal = REFUSALS.get(way)
    monkeypatch.setattr(sys, "has_a_runtime", True, raising=False)

    def use_runtime(row):
        if hasattr(sys, "has_a_runtime"):
            if refusal:
                raise RuntimeError(refusal)
            os._exit(134) if way == "crashed" else threading.Event().wait()
        return {"x": row["x"], "pid": os.getpid()}

    with (
        pytest.warns(RuntimeWarning, match=f"{way}.*not other settings") as caught,
        loader(numbered([8]).map(use_runtime), 4, num_workers=1, on_error="skip") as each,
    ):
        made = [*each, *each]
    assert sum("stoker" in str(warning.message) for warning in caught) == 1
    assert rows(made) == [*range(8)] * 2
    assert len(set(rows(made, "pid")) - {os.getpid()}) == 1


@pytest.mark.parametrize("text", ["forked", "after a fork", "fork()", "not fork-safe"])
def test_a_rows_text_in_an_error_does_not_cost_the_forks(text, monkeypatch):
    monkeypatch.setattr(sys, "is_the_script", True, raising=False)
    data = stoker.from_table({"text": ["1", text, "3"]})
    data = data.map(lambda row: {"x": int(row["text"]) * hasattr(sys, "is_the_script")})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*skip")
        assert rows(loader(data, 3, num_workers=1, on_error="skip")) == [1, 3]


def test_a_lock_that_another_thread_held_at_the_fork_costs_only_a_second_fork():
    lock, parent = threading.Lock(), os.getpid()

    def locked(row):
        with lock:
            return {"x": os.getpid() != parent}

    lock.acquire()
    threading.Timer(0.3, lock.release).start()
    assert rows(loader(numbered([4]).map(locked), 2, num_workers=2)) == [True] * 4


def test_a_fork_waits_until_another_loaders_function_has_returned():
    inside, entered = [], threading.Event()

    def slow(row):
        inside.append(row)
        entered.set()
        time.sleep(0.3)
        return inside.pop()

    other = loader(numbered([1]).map(slow), 1, num_workers=1, executor="threads")
    thread = threading.Thread(target=list, args=(other,))
    thread.start()
    entered.wait()
    assert rows(loader(numbered([1]).map(lambda row: {"x": len(inside)}), 1, num_workers=1)) == [0]
    thread.join()


def test_workers_outlive_the_thread_that_began_the_loop():
    with loader(numbered([60]).map(lambda row: {"x": os.getpid()}), 1, num_workers=1) as each:
        loop, made = iter(each), []
        thread = threading.Thread(target=lambda: made.append(next(loop)))
        thread.start()
        thread.join()
        assert len(set(rows([*made, *loop]))) == 1


def test_a_loop_goes_on_when_the_template_is_killed_and_leaves_no_process(tmp_path):
    def kill_parent_once(row):
        if row["x"] == 10 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(30)
        return row

    before = set(psutil.Process().children())
    with loader(numbered([40]).map(kill_parent_once), 4, num_workers=2) as each:
        assert rows(each) == list(range(40))
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, 10)[1]


@pytest.mark.parametrize("batches", [1, 4])
def test_workers_end_when_the_loader_is_idle_and_start_again(batches, monkeypatch):
    monkeypatch.setattr(run, "IDLE_SECONDS", 0.1)
    with loader(numbered([4]).map(lambda row: {"x": os.getpid()}), 1, num_workers=1) as each:
        for _ in range(2):
            pid, deadline = rows(islice(each, batches))[0], time.monotonic() + 30
            while psutil.pid_exists(pid):
                assert time.monotonic() < deadline
                time.sleep(0.01)


def test_a_function_uses_each_library_that_the_script_has_used_and_is_warned_only_of_a_move(tmp_path):
    for name in ("lance", "obstore", "polars", "tokenizers"):
        pytest.importorskip(name)
    script = Path(__file__).with_name("used_libraries.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=250)
    assert (done.returncode, done.stderr) == (0, "")
    forked = json.loads(done.stdout)
    assert all(forked[name] for name in ("nothing", "openmp", "blas", "pyarrow", "tokenizers"))
