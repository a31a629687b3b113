import re
import runpy
import sys
from pathlib import Path

import torch


def test_the_detectors_loss_falls_on_the_coco_sample(public_data, capsys, monkeypatch):
    script, coco = Path(__file__).parents[2] / "examples" / "detection.py", public_data / "coco"
    paths = [script, coco / "annotations" / "instances_train2017.json", coco / "train2017"]
    monkeypatch.setattr(sys, "argv", list(map(str, paths)))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        torch.set_num_threads(threads)
    losses = list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))
    assert max(losses[-2:]) < 0.85 * losses[0]
