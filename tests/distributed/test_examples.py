import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_torchrun_example_learns_on_two_ranks_and_resumes_alone(launcher, tmp_path):
    first = launcher.run(EXAMPLES / "torchrun_resume.py", tmp_path, ranks=2)
    assert "epoch 2: loss 0.0000" in first
    resumed = re.findall(r"epoch \d: loss [\d.]+", launcher.run(EXAMPLES / "torchrun_resume.py", tmp_path))
    assert resumed == ["epoch 2: loss 0.0000"]


def test_the_embeddings_example_writes_each_row_once_from_two_ranks(launcher, tmp_path):
    output = launcher.run(EXAMPLES / "embeddings.py", tmp_path, ranks=2)
    assert sorted(re.findall(r"\d+ rows in \d+ steps", output)) == [
        "500 rows in 5 steps",
        "501 rows in 6 steps",
    ]
    table = pq.read_table(tmp_path).sort_by("row")
    assert table["row"].to_pylist() == list(range(1001))
    torch.manual_seed(0)
    features = torch.from_numpy(np.random.default_rng(0).normal(size=(1001, 16))).float()
    expected = torch.nn.Linear(16, 4)(features).detach()
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-5)


def test_the_lightning_example_learns(launcher):
    assert "accuracy 1.00" in launcher.run(EXAMPLES / "lightning_images.py")


def test_the_ray_example_gets_the_local_batches(launcher):
    assert "identical: True" in launcher.run(EXAMPLES / "ray_cluster.py")
