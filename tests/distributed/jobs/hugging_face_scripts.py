"""The training scripts of Transformers' and Accelerate's own guides, with torch's loader and with ours."""

import math

import accelerate
import numpy as np
import torch
import transformers
from reports import FOLDER, warnings_of
from torch.optim import lr_scheduler

import stoker
from stoker.integrations import Trainer

PLAIN = [{"row": row} for row in range(32)]
ROWS = stoker.from_table({"row": np.arange(32)})
SCHEDULES = {
    "transformers": lambda optimizer, steps: transformers.get_scheduler("cosine", optimizer, 1, steps),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "function": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda at: max(1 - at / steps, 0)),
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, row):
        return {"loss": (row * self.weight).mean()}


def with_trainer(kind, data, checkpoint=None, **settings):
    """Returns the rows and the learning rate of each step."""
    settings |= {"num_train_epochs": 2, "per_device_train_batch_size": 4, "warmup_steps": 2, "save_steps": 3}
    args = transformers.TrainingArguments(FOLDER / "standard", use_cpu=True, disable_tqdm=True, **settings)
    trainer, steps = kind(Model(), args, train_dataset=data), []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: steps.append([len(inputs["row"]), trainer.lr_scheduler.get_last_lr()[0]]),
        with_kwargs=True,
    )
    trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    return steps


def trainer_beside_stock(data, **settings):
    theirs = with_trainer(transformers.Trainer, PLAIN, **settings)
    before = with_trainer(Trainer, data, **settings)[:3]
    return [theirs, before + with_trainer(Trainer, data, str(FOLDER / "standard/checkpoint-3"), **settings)]


def with_accelerate(loader, schedule="transformers", epochs=2, scaled=True, resume=False, accumulation=1):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, ours = Model(), isinstance(loader, stoker.Loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if not ours:
        loader = accelerator.prepare(loader)
    total = epochs * math.ceil(len(loader) / accumulation) * (accelerator.num_processes if scaled else 1)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, loader, SCHEDULES[schedule](optimizer, total)
    )
    if ours:
        accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(FOLDER / "standard-state")
    steps = []
    for _ in range(epochs):
        for batch in loader:
            steps.append([len(batch["row"]), scheduler.get_last_lr()[0]])
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if len(steps) == 3 and not resume:
                accelerator.save_state(FOLDER / "standard-state")
        # A validation loop is no measure of the schedule.
        list(stoker.Loader(ROWS, 2, num_workers=0))
    accelerator.wait_for_everyone()
    return steps


def loader():
    return stoker.Loader(ROWS, 4, shuffle=True)


def standard_scripts():
    theirs = with_accelerate(torch.utils.data.DataLoader(PLAIN, 4, shuffle=True))
    # An epoch has 8 or 4 batches, so its last optimizer step gathers fewer than 3.
    uneven = {"accumulation": 3, "epochs": 3}
    standard = {
        "accumulation": [
            with_accelerate(torch.utils.data.DataLoader(PLAIN, 4, shuffle=True), **uneven),
            with_accelerate(loader(), **uneven)[:3] + with_accelerate(loader(), resume=True, **uneven),
        ],
        "accelerate": [theirs, with_accelerate(loader())[:3] + with_accelerate(loader(), resume=True)],
        "trainer": trainer_beside_stock(loader()),
        "split_batches": trainer_beside_stock(ROWS, accelerator_config={"split_batches": True}),
    }
    schedules = {
        f"{name}, {epochs}, {'scaled' if scaled else 'unscaled'}": warnings_of(
            lambda: with_accelerate(loader(), name, epochs, scaled)  # noqa: B023
        )
        for name in SCHEDULES
        for epochs in (1, 2)
        for scaled in (True, False)
    }
    return {"standard": standard, "schedules": schedules}
