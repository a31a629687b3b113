"""The examples for moving over and for audio, run as a user runs them."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("move_over", "The rows came in the same order"),
        ("audio", r"epoch 2: accuracy (9\d|100)%"),
    ],
)
def test_an_example_runs_without_arguments(name, printed, capsys, monkeypatch):
    script, threads = Path(__file__).parents[2] / "examples" / f"{name}.py", torch.get_num_threads()
    monkeypatch.setattr(sys, "argv", [str(script)])
    torch.set_num_threads(1)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        torch.set_num_threads(threads)
    assert re.search(printed, capsys.readouterr().out)
