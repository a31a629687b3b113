"""What a task returns, raises or warns of in a worker reaches the loader as it would from a thread."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import stoker
from stoker.core.buffers import Allowance, BufferPool, Outgrown
from stoker.executors.processes import ProcessExecutor
from stoker.protocols.transform import Context
from stoker.table.columns import NeedsBatch
from tests.layouts import loader, numbered, rows


def labelled(row):
    boxes = torch.full((row["x"] + 1, 4), float(row["x"]))
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=(90, 80))
    picture = tv_tensors.Image(torch.full((3, 90, 80), row["x"], dtype=torch.uint8))
    target = {"boxes": boxes, "label": row["x"]}
    return {"image": picture, "views": [picture, picture], "target": target, "plain": np.ones(2)}


@pytest.mark.parametrize("workers", [0, 2])
def test_tv_tensors_reach_collate_fn_as_they_were_returned(workers):
    with stoker.Loader(numbered([8]).map(labelled), 4, num_workers=workers, collate_fn=list) as each:
        made = [row for batch in each for row in batch]
    assert len(made) == 8
    for x, row in enumerate(made):
        expected, boxes = labelled({"x": x}), row["target"]["boxes"]
        assert [type(each) for each in (row["image"], *row["views"])] == [tv_tensors.Image] * 3
        assert (type(boxes), boxes.format.name, boxes.canvas_size) == (
            tv_tensors.BoundingBoxes,
            "XYWH",
            (90, 80),
        )
        assert torch.equal(boxes, expected["target"]["boxes"])
        assert torch.equal(row["image"], expected["image"])
        assert (type(row["plain"]), row["target"]["label"]) == (torch.Tensor, x)


def test_tv_tensors_are_stacked_without_a_collate_fn():
    data = numbered([8]).map(labelled).select("image", "views")
    with stoker.Loader(data, 8, num_workers=2) as each:
        (batch,) = each
    assert batch["image"][:, 0, 0, 0].tolist() == batch["views"][:, 1, 0, 0, 0].tolist() == list(range(8))


def test_a_tasks_signals_to_the_engine_come_back_as_themselves(either_kind):
    class Allocates:
        def run(self, program, monitor):
            with Allowance(1000):
                return Context(np.arange(4), 0, monitor.allocator(0)).allocate("x", (100,), np.float32)

    class Asks:
        def run(self, program, monitor):
            raise NeedsBatch

    executor = ProcessExecutor(None, 1, optional=False)
    try:
        outgrown, asked = (executor.submit(job(), BufferPool(0)).exception(60) for job in (Allocates, Asks))
    finally:
        executor.close()
    assert (type(outgrown), outgrown.size, type(asked)) == (Outgrown, 1600, NeedsBatch)


def test_rows_that_outgrow_their_allowance_in_workers_all_arrive():
    data = numbered([400]).map(
        lambda row: {"x": row["x"], "wide": np.ones(1 << 18 if row["x"] >= 320 else 1)}
    )
    with loader(data, 4, num_workers=2, memory="64MiB") as each:
        assert [x for batch in each for x in rows([batch])] == list(range(400))
