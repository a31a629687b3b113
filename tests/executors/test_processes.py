import dataclasses
import functools
import importlib.util
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import namedtuple

import numpy as np
import pytest

import stoker
from stoker.executors.cores import quotas
from tests.layouts import batches, loader, numbered, rows


def test_draws_are_the_same_on_every_executor():
    def draw(row):
        return {"x": row["x"], "first": stoker.rng().integers(2**60), "again": stoker.rng().integers(2**60)}

    data = numbered([30, 30]).map(draw).map(lambda row: {"later": stoker.rng().integers(2**60)}, merge=True)
    results = []
    for executor, workers in [("auto", 0), ("threads", 3), ("auto", 1), ("processes", 3)]:
        with loader(data, 8, shuffle=True, executor=executor, num_workers=workers) as each:
            epochs = [*each, *each]
        results.append([rows(epochs, name) for name in ("x", "first", "again", "later")])
    assert all(result == results[0] for result in results)
    assert len(np.unique(results[0][1:])) == 3 * 120


def test_global_generators_differ_by_row_and_epoch_and_repeat_from_run_to_run():
    def draw(row):
        late = np.random.randint(2**60) if row["x"] >= 150 else -row["x"]
        return {"early": random.getrandbits(60), "late": late}

    state, results = (random.getstate(), np.random.get_state()[1].tolist()), []
    for workers in (1, 2):
        with loader(numbered([200]).map(draw), 16, num_workers=workers) as each:
            epochs = [*each, *each]
        results.append(rows(epochs, "early") + [value for value in rows(epochs, "late") if value > 0])
    assert results[0] == results[1]
    assert len(set(results[0])) == 500
    assert state == (random.getstate(), np.random.get_state()[1].tolist())


def test_torch_is_seeded_too_when_a_function_imports_it_late(interpreters):
    def draw(row):
        import torch

        return {"x": torch.randint(2**60, ()), "half": torch.ones(2, dtype=torch.bfloat16)}

    results = []
    for batch_size in (4, 7):
        with stoker.Loader(numbered([28]).map(draw), batch_size, num_workers=1) as each:
            epochs = [*each, *each]
        results.append(rows(epochs))
    assert results[0] == results[1]
    assert len(set(results[0])) == 56
    assert str(epochs[0]["half"].dtype) == "torch.bfloat16"
    assert epochs[0]["half"].sum() == 14


def test_fresh_interpreters_start_once_keep_their_state_and_leave_torch_alone(interpreters):
    Tagged = namedtuple("Tagged", "tag")

    class Counter:
        calls = 0

        def __call__(self, row):
            self.calls += 1
            wide = np.full(50_000, row["x"], np.float32)
            return {"calls": self.calls, "torch": "torch" in sys.modules, "tagged": Tagged("a"), "wide": wide}

    with loader(numbered([40]).map(Counter()), 8, num_workers=1, executor="processes") as each:
        epochs = [*each, *each]
    assert sorted(rows(epochs, "calls")) == list(range(1, 81))
    assert not any(rows(epochs, "torch"))
    assert type(epochs[0]["tagged"][0]) is Tagged
    assert [batch["wide"][:, -1].tolist() for batch in epochs[:5]] == np.arange(40).reshape(5, 8).tolist()
    assert epochs[0]["wide"].flags.writeable


def test_a_killed_workers_task_is_run_again(tmp_path, either_kind):
    def die_once(row):
        if row["x"] == 21 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    with loader(numbered([50]).map(die_once), 8, num_workers=1) as each:
        assert rows(each) == list(range(50))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_row_that_kills_its_worker_twice_is_named(on_error):
    data = numbered([50]).map(lambda row: os.kill(os.getpid(), signal.SIGSEGV) if row["x"] == 21 else row)
    with loader(data, 8, num_workers=1, on_error=on_error) as each:
        if on_error == "raise":
            with pytest.raises(stoker.WorkerError, match=r"row 21: .*twice \(signal 11"):
                list(each)
        else:
            assert rows(each) == [*range(21), *range(22, 50)]
            assert each.report().skipped == 1


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_odd_exceptions_become_data_errors_with_their_traceback(executor):
    class Stubborn(Exception):
        def __init__(self, a, b):
            super().__init__("will not pickle")
            self.lock = threading.Lock()

    def misbehave(row):
        if row["x"] == 3:
            raise StopIteration
        if row["x"] == 6:
            raise Stubborn(1, 2)
        return sys.exit(1) if row["x"] == 9 else row

    with loader(numbered([12]).map(misbehave), 3, num_workers=1, executor=executor) as each:
        for step, cause in [(1, "StopIteration"), (2, "Stubborn: will not pickle"), (3, "SystemExit")]:
            progress = [{"world_size": 1, "batch_size": 3, "drop_last": False, "steps": step}]
            each.load_state_dict(each.state_dict() | {"progress": progress})
            with pytest.raises(
                stoker.DataError, match=rf"row {3 * step}: map\(misbehave\) raised.* {cause}"
            ) as caught:
                list(each)
            assert "in misbehave" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_hanging_function_is_named_by_the_timeout(executor):
    def stuck(row):
        time.sleep(4 if row["x"] == 9 else 0)
        return row

    data = numbered([20]).map(lambda row: row).map(stuck)
    each = loader(data, 4, num_workers=1, executor=executor, timeout=1)
    with each, pytest.raises(stoker.WorkerError, match=r"map\(stuck\) is still running"):
        list(each)


def test_a_long_wait_without_a_timeout_gets_a_warning(monkeypatch):
    monkeypatch.setattr("stoker.engine.waiting.PATIENCE", 0.2)
    data = numbered([1]).map(lambda row: time.sleep(1) or row)
    with pytest.warns(RuntimeWarning, match=r"map\(lambda.* is still running"):
        assert rows(loader(data, 1, num_workers=1, executor="threads")) == [0]


def test_a_module_that_workers_cannot_import_is_sent_to_them(tmp_path, monkeypatch, either_kind):
    (tmp_path / "plugin.py").write_text("import os\ndef pid(row):\n    return {'x': os.getpid()}\n")
    spec = importlib.util.spec_from_file_location("plugin_by_path", tmp_path / "plugin.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    with loader(numbered([4]).map(module.pid), 4, num_workers=1) as each:
        assert batches(each)[0][0] != os.getpid()


def test_large_rows_under_a_trivial_function_stay_in_processes():
    data = stoker.from_table({"wide": np.zeros((200, 1 << 18), np.uint8)})
    data = data.map(lambda row: {"x": os.getpid()})
    with loader(data, 8, num_workers=1, memory="64MiB") as each:
        pids = rows([*each, *each, *each])
    assert os.getpid() not in pids


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}, [2.5]),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, []),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/1\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            [4],
        ),
        ({}, []),
    ],
)
def test_a_containers_quota_is_found(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path)) == expected


def test_a_memoised_function_that_has_no_importable_name_reaches_the_workers(either_kind):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    data = numbered([4]).map(lambda row: {"x": fibonacci(80), "misses": fibonacci.cache_info().misses})
    with loader(data, 2, executor="processes", num_workers=1) as each:
        made = list(each)
    assert (rows(made, "x"), rows(made, "misses")) == ([23416728348467685] * 4, [81] * 4)
    assert fibonacci.cache_info().misses == 0


def test_a_task_that_runs_again_gets_its_rows_unchanged():
    def add_one(row):
        row["x"] += 1
        if row["row"] == 39:
            np.random.rand()
        return row

    data = stoker.from_table({"x": np.zeros((40, 4096))}).with_row_index().map(add_one)
    with stoker.Loader(data, 40, num_workers=1, executor="processes", output="numpy") as each:
        assert all((batch["x"] == 1).all() for batch in each)


def test_functions_that_neither_fork_nor_pickle_run_on_one_thread(interpreters):
    lock = threading.Lock()

    def alone(row):
        assert lock.acquire(blocking=False)
        time.sleep(0.001)
        lock.release()
        return {"x": row["x"], "thread": threading.get_ident()}

    data = numbered([200]).map(alone)
    with pytest.warns(RuntimeWarning, match="run on one thread"), loader(data, 4, num_workers=3) as each:
        made = list(each)
    assert rows(made) == list(range(200))
    assert len(set(rows(made, "thread"))) == 1
    with pytest.raises(stoker.ConfigError, match="cannot be pickled"):
        list(loader(data, 4, num_workers=2, executor="processes"))


def drawn_by(make_function):
    """Two epochs' draws, which must not depend on the workers or on the generator's first state."""
    results = []
    for workers in (1, 2):
        with loader(numbered([64]).map(make_function()), 4, num_workers=workers) as each:
            results.append(rows([*each, *each]))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_captured_generator_gives_distinct_and_repeatable_draws(make):
    assert len(set(drawn_by(lambda: functools.partial(lambda g, row: {"x": g.random()}, make())))) == 128


@dataclasses.dataclass(slots=True)
class Slotted:
    generator: object
    unset: int = dataclasses.field(init=False)


class Jitter(Slotted):
    def __call__(self, row):
        return {"x": self.generator.random()}


def test_a_generator_in_a_slot_gives_distinct_and_repeatable_draws():
    assert len(set(drawn_by(lambda: Jitter(np.random.default_rng())))) == 128


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_captured_method_of_a_generator_gives_distinct_and_repeatable_draws(make):
    assert (
        len(set(drawn_by(lambda: functools.partial(lambda draw, row: {"x": draw()}, make().random)))) == 128
    )


def test_an_albumentations_compose_gives_distinct_and_repeatable_draws(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    places = np.arange(10**6, dtype=np.float32).reshape(1000, 1000)

    def make_function():
        compose = albumentations.Compose([albumentations.RandomCrop(8, 8), albumentations.HorizontalFlip()])
        return lambda row: {"x": compose(image=places)["image"][0, 0]}

    assert len(set(drawn_by(make_function))) == 128


def test_a_generator_that_sets_something_up_or_is_seeded_by_the_function_is_left_alone():
    class Projection:
        def __init__(self):
            self.once, self.by_row, self.weight = np.random.default_rng(5), random.Random(), None

        def __call__(self, row):
            self.weight = self.weight or self.once.random()
            self.by_row.seed(row["x"])
            return {"x": self.weight * self.by_row.random()}

    data = numbered([64]).map(Projection())
    assert rows(loader(data, 4, num_workers=2)) == rows(loader(data, 4))
