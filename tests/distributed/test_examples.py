import re
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_torchrun_example_learns_on_two_ranks_and_resumes_alone(launcher, tmp_path):
    first = launcher.run(EXAMPLES / "torchrun_resume.py", tmp_path, ranks=2)
    assert "epoch 2: loss 0.0000" in first
    resumed = re.findall(r"epoch \d: loss [\d.]+", launcher.run(EXAMPLES / "torchrun_resume.py", tmp_path))
    assert resumed == ["epoch 2: loss 0.0000"]


def test_the_lightning_example_learns(launcher):
    assert "accuracy 1.00" in launcher.run(EXAMPLES / "lightning_images.py")


def test_the_ray_example_gets_the_local_batches(launcher):
    assert "identical: True" in launcher.run(EXAMPLES / "ray_cluster.py")
