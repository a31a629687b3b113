"""Data-parallel training that can be killed, and resumed on any number of ranks.

    torchrun --nproc-per-node 3 examples/torchrun_resume.py /tmp/run     # interrupt it
    torchrun --nproc-per-node 2 examples/torchrun_resume.py /tmp/run     # finishes the same epoch

It also runs with plain `python`. Without a folder, it keeps nothing.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

import stoker

EPOCHS, SAVE_EVERY = 3, 20
FEATURES = [f"x{index}" for index in range(8)]


def write_table(path):
    values = np.random.default_rng(0).normal(size=(8, 20_000)).astype(np.float32)
    table = pa.table({**dict(zip(FEATURES, values, strict=True)), "y": values[0] - 2 * values[1]})
    pq.write_table(table, path, row_group_size=1000)


def train(data, checkpoint):
    # No sampler: the loader finds its rank, and every rank makes the same number of steps.
    loader = stoker.Loader(stoker.read(data).stack("x", FEATURES), batch_size=128, shuffle=True)
    model = torch.nn.Linear(len(FEATURES), 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    forward = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    leads = not dist.is_initialized() or dist.get_rank() == 0

    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)  # for the restored epoch, this keeps the restored position
        for step, batch in enumerate(loader, 1):
            loss = torch.nn.functional.mse_loss(forward(batch["x"])[:, 0], batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if leads and step % SAVE_EVERY == 0:
                # The loader's state is the same on all ranks. Renaming keeps a kill from tearing the file.
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
                print(f"epoch {epoch}: loss {loss.item():.4f}, saved")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        # Each rank writes its own copy. Copies of the same data count as the same, wherever they lie.
        write_table(Path(scratch, "train.parquet"))
        train(Path(scratch, "train.parquet"), folder / "checkpoint.pt")
    if dist.is_initialized():
        dist.destroy_process_group()
