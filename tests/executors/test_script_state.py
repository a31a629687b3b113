"""Workers see the script's objects and settings as they are when each loop begins."""

import dataclasses
import decimal
import enum
import importlib
import os
import string
import sys
import textwrap

import numpy as np
import pytest
from PIL import ImageFile

import stoker
from stoker.executors import processes
from tests.layouts import loader, numbered, rows

needs_fork = pytest.mark.skipif(not processes.CAN_FORK, reason="workers are not forked here")

MODULES = {
    "own_settings": """
        GAIN, TABLE, MISSING = 1, {"offset": 0}, object()
        class Options:
            level = 0
        def hook(value):
            return value
    """,
    "own_late": "SHIFT = 0",
    "own_features": """
        import os, threading
        from PIL import ImageFile
        import own_settings
        from own_settings import MISSING, TABLE, Options
        LOCK = threading.Lock()
        def feature(row, absent=MISSING):
            import own_late
            assert absent is own_settings.MISSING and os.getpid() != row["parent"]
            seen = own_settings.GAIN, TABLE["offset"], Options.level, own_settings.hook(1), own_late.SHIFT
            return {"x": [*seen, int(ImageFile.LOAD_TRUNCATED_IMAGES)]}
    """,
}


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    yield [importlib.import_module(name) for name in MODULES]
    for name in MODULES:
        del sys.modules[name]


def test_each_loop_sees_what_the_script_has_set_in_its_modules(own_modules, either_kind, monkeypatch):
    settings, late, features = own_modules
    data = stoker.from_table({"parent": [os.getpid()] * 2}).map(features.feature)
    with loader(data, 2, num_workers=1) as each:
        for value in (10, 20, 0):
            settings.GAIN, settings.TABLE["offset"], settings.Options.level, late.SHIFT = [value] * 4
            settings.hook = lambda number, value=value: number * value
            monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", bool(value))
            assert rows(each) == [[*[value] * 5, int(bool(value))]] * 2


def test_each_loop_sees_torchs_default_dtype(either_kind):
    import torch

    with loader(numbered([1]).map(lambda row: {"x": str(torch.ones(1).dtype)}), 1, num_workers=1) as each:
        try:
            torch.set_default_dtype(torch.float64)
            assert next(iter(each))["x"] == ["torch.float64"]
        finally:
            torch.set_default_dtype(torch.float32)
        assert next(iter(each))["x"] == ["torch.float32"]


class Scaled:
    def __init__(self):
        self.size, self.offsets = 1, np.zeros(40, np.int64)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": index * self.size + self.offsets[index], "pid": os.getpid()}


def test_each_loop_sees_a_dataset_as_it_is_when_the_loop_begins(either_kind):
    dataset = Scaled()
    with loader(stoker.from_dataset(dataset), 1, num_workers=1) as each:
        for size in (2, 3):
            dataset.size, dataset.offsets[:] = size, size
            made = []
            for batch in each:
                dataset.size = -1
                made.append(batch)
            assert rows(made) == [index * size + size for index in range(40)]


@needs_fork
def test_a_worker_that_replaces_a_dead_one_sees_the_start_of_the_loop_too():
    dataset, made = Scaled(), []
    for batch in loader(stoker.from_dataset(dataset), 1, num_workers=1, memory="1MiB"):
        if not made:
            dataset.size = -1
            os.kill(int(batch["pid"][0]), 9)
        made.append(batch)
    assert rows(made) == list(range(40))


@needs_fork
def test_each_loop_sees_the_settings_of_libraries_and_of_its_own_thread(monkeypatch):
    import torch

    def look(row):
        third = str(decimal.Decimal(1) / 3)
        return {"x": f"{string.digits} {os.environ['LEVEL']} {third} {torch.is_grad_enabled()}"}

    data = numbered([2]).map(look)
    with loader(data, 2, num_workers=1) as each:
        for level in (1, 2):
            monkeypatch.setattr(string, "digits", "9" * level)
            monkeypatch.setenv("LEVEL", str(level))
            with decimal.localcontext(decimal.Context(level)), torch.set_grad_enabled(level == 1):
                assert next(iter(each))["x"] == [f"{'9' * level} {level} 0.{'3' * level} {level == 1}"] * 2


PLAIN = """
K, TABLE = 1, {"a": [1]}
def helper(): return 1
class Step:
    level = 1
    def __init__(self): self.own, self.calls = 1, 0
    def __call__(self, row):
        self.calls += 1
        return {"x": K * TABLE["a"][0] * helper() * self.level * self.own, "calls": self.calls}
step = Step()
"""


@needs_fork
def test_workers_stay_for_plain_python_until_something_that_it_reaches_changes():
    space = {"__name__": "__main__"}
    exec(PLAIN, space)
    changes = ["K = 2", "TABLE['a'][0] = 2", "def helper(): return 2", "Step.level = 2", "step.own = 2"]
    with loader(numbered([1]).map(space["step"]), 1, num_workers=1) as each:
        for count, change in enumerate(["unrelated = 0", *changes]):
            exec(change, space)
            made = [*each, *each]
            assert (rows(made), rows(made, "calls")) == ([2**count] * 2, [1, 2])


def test_instances_come_back_as_the_scripts_own_classes(either_kind):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Box:
        colour: Colour

    class Refusal(Exception):
        pass

    def make(row):
        if row["x"]:
            raise Refusal("no")
        return {"x": Box(Colour.RED)}

    with loader(numbered([2]).map(make), 1, num_workers=1) as each:
        loop = iter(each)
        assert next(loop)["x"] == [Box(Colour.RED)]
        with pytest.raises(stoker.DataError) as caught:
            next(loop)
    assert type(caught.value.__cause__) is Refusal


def test_workers_share_a_mapped_file(tmp_path, either_kind):
    np.save(tmp_path / "values.npy", np.arange(600).reshape(100, 6))
    values = np.load(tmp_path / "values.npy", mmap_mode="r+")
    view = values[::-2, 1::2]

    def swap(row):
        seen, view[row["x"], 2] = view[row["x"], 2], -1
        return {"x": seen}

    expected = view[:, 2].tolist()
    assert rows(loader(numbered([50]).map(swap), 10, num_workers=1)) == expected
    assert view[:, 2].tolist() == [-1] * 50
