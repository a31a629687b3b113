"""An edit to a step starts a new cache, and nothing else does."""

import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import image
from stoker.caching.catalog import list_caches
from tests.caching.checks import column, epoch, numbers


def folder_of(dataset, **options):
    return dataset.cache(**options)._node._open().writer.folder


def defined(source):
    space = {"__name__": "__main__"}
    exec(textwrap.dedent(source), space)
    return space


#: Scripts that define `f`, with a hole that two values are put in.
SCRIPTS = {
    "constant": "def f(row): return {'x': HOLE}",
    "operator": "def f(row): return {'x': [row['n'] + 1, row['n'] - 1][HOLE - 1]}",
    "default": "def f(row, k=HOLE): return {'x': k}",
    "keyword default": "def f(row, *, k=HOLE): return {'x': k}",
    "global": "K = HOLE\ndef f(row): return {'x': [K for _ in 'a'][0]}",
    "closure": "f = (lambda k: lambda row: {'x': k})(HOLE)",
    "helper": "def g(n): return g(n - 1) if n else HOLE\ndef f(row): return {'x': g(2)}",
    "cached helper": "import functools\n@functools.cache\ndef g(): return HOLE\n"
    "def f(row): return {'x': g()}",
    "decorated": "import torch\n@torch.no_grad()\ndef f(row): return {'x': HOLE}",
    "partial": "import functools\nf = functools.partial(lambda row, k: {'x': k}, k=HOLE)",
    "method": "class A:\n def g(self): return HOLE\n"
    "class B(A):\n def __call__(s, row): return {'x': s.g()}\nf = B()",
    "attribute": "class A:\n def __init__(s, k): s.k = k\n def g(s, row): return {'x': s.k}\nf = A(HOLE).g",
    "class attribute": "class A:\n k = HOLE\n def __call__(s, row): return {'x': s.k}\nf = A()",
    "setter": "class A:\n def set(s, k): s.k = k\n"
    " def __call__(s, r): return {'x': s.k}\nf = A()\nf.set(HOLE)",
    "given or lazy": "class A:\n def __init__(s, k=None): s.k = k\n"
    " def __call__(s, r):\n  s.k = s.k or 9\n  return {'x': s.k}\nf = A(HOLE)",
    "global that it may fill in": "K = HOLE\ndef f(row):\n global K\n K = K or 9\n return {'x': K}",
    "zero or None": "K = [0, None][HOLE - 1]\ndef f(row):\n global K\n if K is None: K = 9\n return {'x': K}",
    "closure that it may fill in": "def g(k):\n def f(row):\n  nonlocal k\n  k = k or 9\n  return {'x': k}\n"
    " return f\nf = g(HOLE)",
    "attribute that it may fill in": "class A:\n k = None\n"
    " def __call__(s, r):\n  s.k = s.k or 9\n  return {'x': s.k}\nf = A()\nf.k = HOLE",
    "class attribute that it may fill in": "class A:\n k = HOLE\n"
    " def __call__(s, r):\n  s.k = s.k or 9\n  return {'x': s.k}\nf = A()",
    "function's attribute": "def f(row):\n f.k = f.k or 9\n return {'x': f.k}\nf.k = HOLE",
    "updated and used": "K = HOLE\ndef f(row):\n global K\n K *= 1\n return {'x': K}",
    "name set on another object": "import types\nclass A:\n def __call__(s, r):\n"
    "  o = types.SimpleNamespace()\n  o.k = s.k\n  return {'x': o.k}\nf = A()\nf.k = HOLE",
    "cached property": "import functools\nclass A:\n @functools.cached_property\n def k(s): return HOLE\n"
    " def __call__(s, r): return {'x': s.k}\nf = A()",
    "annotated class": "import dataclasses\n@dataclasses.dataclass\nclass A:\n k: int = HOLE\n"
    " def __call__(s, r: dict) -> dict: return {'x': s.k}\nf = A()",
    "module": "import types\nm = types.ModuleType('mine')\nm.k = HOLE\ndef f(row): return {'x': m.k}",
    "enum": "import enum\nclass E(enum.Enum):\n A = HOLE\ndef f(row): return {'x': E.A.value}",
}
OBJECTS = {
    "dict": "D = {'a': [{HOLE}]}\ndef f(row): return {'x': min(D['a'][0])}",
    "dict order": "D = dict.fromkeys([HOLE, 3 - HOLE])\ndef f(row): return {'x': next(iter(D))}",
    "array": "import numpy as np\nA = np.zeros(9999, int)\nA[5000] = HOLE\ndef f(row): return {'x': A.sum()}",
    "pattern": "import re\nP = re.compile('HOLE')\ndef f(row): return {'x': int(P.pattern)}",
    "weights": "import torch\nM = torch.nn.Linear(1, 1, False)\nM.weight.data.fill_(HOLE)\n"
    "def f(row): return {'x': int(M.weight.item())}",
    "list that it may fill in": "L = [HOLE]\ndef f(row):\n global L\n L = L or [9]\n return {'x': L[0]}",
    "slots": "class A:\n __slots__ = ('k',)\na = A()\na.k = HOLE\ndef f(row): return {'x': a.k}",
}


@pytest.mark.parametrize("kind", SCRIPTS | OBJECTS)
def test_an_edit_is_noticed_and_a_moved_line_is_not(kind):
    script = (SCRIPTS | OBJECTS)[kind]
    one, moved, two = (
        numbers(3).map(defined(lead + script.replace("HOLE", k))["f"])
        for lead, k in (("", "1"), ("\n# A comment.\n\n", "1"), ("", "2"))
    )
    assert folder_of(one) == folder_of(moved) != folder_of(two)
    assert folder_of(one, key="a") == folder_of(moved, key="a") != folder_of(one, key="b")
    assert (folder_of(one, key="a") != folder_of(two, key="a")) == (kind in SCRIPTS)
    assert epoch(one.cache())[0]["x"].tolist() != epoch(two.cache())[0]["x"].tolist()


def test_the_data_the_subset_and_built_in_steps_are_part_of_the_key(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"n": [1, 2, 3, 4], "m": [None, 1, 1, 1]}), path)

    def variants():
        data = stoker.read(path)
        return [
            data,
            stoker.read(path, columns=["n"]),
            data.take([0, 3, 1]),
            data.take([0, 1, 3]),
            *data.split(0.5, 0.5, seed=2),
            data.filter(pc.field("n") > 1),
            data.fill_null(0),
            data.fill_null(1),
            data.encode({"n": [1, 2, 3, 4]}),
            data.encode({"n": [4, 3, 2, 1]}),
            data.with_row_index("a"),
            data.with_row_index("b"),
            data.load_files("file", "a/{n}"),
            data.load_files("file", "b/{n}"),
            data.map_image(image.Resize(8), column="n"),
            data.map_image(image.Resize(9), column="n"),
            data.map_image(image.Resize(9), column="n", exif=False),
            stoker.zip({"a": data, "b": data}),
            stoker.zip({"b": data, "a": data}),
        ]

    folders, keyed = ([folder_of(variant, key=key) for variant in variants()] for key in (None, "k"))
    assert len(set(folders)) == len(set(keyed)) == len(folders)
    assert [folder_of(variant) for variant in variants()] == folders
    pq.write_table(pa.table({"n": [1, 3, 2, 4], "m": [None, 1, 1, 1]}), path)
    assert not {folder_of(variant) for variant in variants()} & set(folders)


LAZY = {
    "attribute": """
        import sqlite3
        class Featuriser:
            def __init__(self, path=":memory:"):
                self.path, self.model = path, None
                self.calls, self.unused = 0, 0
            def load(self):
                self.model = sqlite3.connect(":memory:")
            def __call__(self, row):
                self.calls += 1
                self.model or self.load()
                return row
        f = Featuriser()
    """,
    "cached_property": """
        import functools, sqlite3
        class Featuriser:
            @functools.cached_property
            def model(self):
                return sqlite3.connect(":memory:")
            def __call__(self, row):
                return self.model and row
        f = Featuriser()
    """,
    "global": """
        import sqlite3
        MODEL, CALLS = None, 0
        def load():
            global MODEL
            MODEL = MODEL or sqlite3.connect(":memory:")
        def f(row):
            global CALLS
            CALLS += 1
            load()
            return MODEL and row
    """,
}


@pytest.mark.parametrize("kind", LAZY)
def test_a_model_that_loads_on_first_use_does_not_change_the_key(kind):
    dataset = numbers(3).map(defined(LAZY[kind])["f"])
    before = folder_of(dataset)
    assert column(epoch(dataset), "n") == [0, 1, 2]
    assert folder_of(dataset) == before


def test_a_table_that_loads_on_first_use_keeps_the_cache_and_a_changed_setting_does_not():
    class Lookup:
        table, factor, calls = None, None, 0

        def __call__(self, row):
            self.calls += 1
            self.table, self.factor = self.table or {0: 5, 1: 6}, self.factor or 1
            return {"x": self.table[row["n"]] * self.factor}

    lookup = Lookup()
    lookup.factor = 2
    cached = numbers(2).map(lookup).cache()
    assert [column(epoch(cached), "x"), column(epoch(cached), "x"), lookup.calls] == [[10, 12], [10, 12], 2]
    lookup.factor = 3
    assert column(epoch(cached), "x") == [15, 18]


def test_a_list_that_a_function_fills_does_not_start_a_new_cache_for_each_loader():
    calls = []
    cached = numbers(5).map(lambda row: calls.append(row["n"]) or row).cache()
    epoch(cached)
    epoch(cached)
    assert calls == [0, 1, 2, 3, 4]


def test_a_helper_that_a_notebook_redefines_is_noticed_by_the_next_loader():
    space = defined("def g(): return 1\ndef f(row): return {'x': g()}")
    cached = numbers(2).map(space["f"]).cache()
    assert cached[0] == {"x": 1}
    exec("def g(): return 2", space)
    assert column(epoch(cached), "x") == [2, 2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [("sqlite3.connect(':memory:')", "Connection"), ("random.Random()", "random generator")],
)
def test_it_asks_for_a_key_where_it_cannot_hash(make, cause):
    script = f"import random, sqlite3\nTOOL = {make}\ndef f(row): return TOOL and row"
    with pytest.raises(stoker.ConfigError, match=rf"map\(f\).*TOOL.*{cause}.*key="):
        numbers(3).map(defined(script)["f"]).cache()
    for _ in range(2):
        epoch(numbers(3).map(defined(script)["f"]).cache(key="v1").select("n").cache())
    assert [info.kept for info in list_caches()] == [3, 3]


def test_a_lock_is_no_obstacle():
    lock = threading.Lock()
    assert column(epoch(numbers(2).map(lambda row: lock and row).cache()), "n") == [0, 1]


PROGRAM = """
import collections, dataclasses, numpy as np, stoker
WORDS = {"alpha", "beta", "gamma", frozenset("xyz")}

@dataclasses.dataclass(frozen=True)
class Options:
    kinds: frozenset = frozenset(["a", "b", "c"])
    pair: tuple = collections.namedtuple("Pair", "a b")(1, 2)

def f(row, options=Options()):
    from helpers import g
    return {"x": g() + ("a" in {"a", "b", "c", "d"}) + len(WORDS) + len(options.kinds)}

print(stoker.from_table({"n": np.arange(3)}).map(f).cache()[0]["x"])
"""


def test_the_key_is_the_same_in_other_processes_and_covers_modules_imported_late(tmp_path):
    def run(seed, value):
        (tmp_path / "helpers.py").write_text("\n" * seed + f"def g(): return {value}")
        environment = {**os.environ, "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-B", "-c", PROGRAM]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment)), len(list_caches())

    assert [run(1, 10), run(2, 10), run(3, 20)] == [(18, 1), (18, 1), (28, 2)]


def test_tables_in_memory_that_differ_in_one_value_have_their_own_caches():
    values = np.zeros(100_000, np.int64)
    other = values.copy()
    other[54_321] = 1
    assert folder_of(stoker.from_table({"n": values})) != folder_of(stoker.from_table({"n": other}))


def test_functions_of_compiled_libraries_are_told_apart():
    chemistry = pytest.importorskip("rdkit.Chem")
    functions = [chemistry.MolFromSmiles, chemistry.MolFromSmarts, np.sin, np.cos, str.lower, len]
    datasets = [numbers(2).map(lambda row, tool=tool: tool(row)) for tool in functions]
    assert len(set(map(folder_of, datasets))) == len(functions)
