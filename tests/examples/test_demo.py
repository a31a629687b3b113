import re
import sys

import pytest
import torch

from examples import demo


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
        demo.main()
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_the_demo_learns_its_own_shapes(run):
    assert float(re.search(r"Test accuracy: ([\d.]+)%", run("--epochs", 1))[1]) > 50


@pytest.mark.parametrize("loader", ["stoker", "torch"])
def test_the_demo_scores_on_a_folders_own_test_split(run, tmp_path, loader):
    for split, count in [("train", 24), ("val", 8)]:
        (tmp_path / split).mkdir()
        demo.draw_shapes(tmp_path / split, count)
    assert "24 images to train on and 8 to test, in 4 classes" in run(
        tmp_path, "--epochs", 1, "--loader", loader
    )


def test_the_demo_says_what_a_folder_lacks(run, tmp_path):
    demo.draw_shapes(tmp_path, 4)
    with pytest.raises(SystemExit, match="a folder of images for each class"):
        run(tmp_path / "disc")
