import re
import sys

import pytest

from stoker.caching.catalog import list_caches


def test_it_learns_drops_bad_molecules_and_keeps_one_cache_over_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("rdkit")
    from examples import molecules

    molecules.write_molecules(tmp_path / "made.csv", 1000)
    monkeypatch.setattr(sys, "argv", ["molecules.py", str(tmp_path / "made.csv")])
    caches = []
    for _ in range(2):
        molecules.main()
        output = capsys.readouterr().out
        assert 0 < int(re.search(r"\((\d+) dropped", output)[1]) <= 10
        assert float(re.search(r"AUC: ([\d.]+)", output)[1]) > 0.9
        caches.append(list_caches())
    assert caches[0] == caches[1]
    assert [info.kept for info in caches[0]] == [1000]
