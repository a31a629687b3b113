"""Lightning on the number of ranks in the second argument, which its own launcher starts. Then Fabric."""

import logging
import os
import sys
import warnings
from unittest import mock

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from reports import FOLDER, refusal, report, rows_of

import stoker

DEVICES = int(sys.argv[2])
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
# As on a larger machine, so that sharing its cores shows.
os.sched_getaffinity = lambda pid: range(6)
stoker.executors.cores.quotas = lambda root: []
rows = stoker.from_table({"row": np.arange(15 * DEVICES + 1)})


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(1, 1)
        self.trained, self.validated = [], []

    def training_step(self, batch, index):
        self.trained.append([self.current_epoch, batch["row"].tolist()])
        return self.layer(batch["row"][:, None] / 30).square().mean()

    def validation_step(self, batch, index):
        self.validated += batch["row"].tolist()

    def predict_step(self, batch, index):
        return batch["row"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        return {"row": index}


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "enable_checkpointing": bool(callbacks), **quiet, **options}
    return lightning.Trainer(accelerator="cpu", devices=DEVICES, callbacks=list(callbacks), **options)


def fit(*callbacks, validate=True, checkpoint=None, loader=None, **options):
    model, loader = Model(), loader or stoker.Loader(rows, 4, shuffle=True)
    validation = stoker.Loader(rows, 8) if validate else None
    trainer(*callbacks, **options).fit(model, loader, validation, ckpt_path=checkpoint)
    weights = [each.item() for each in model.parameters()]
    return {"trained": model.trained, "validated": model.validated, "weights": weights}


def resumes(name, validate, **when):
    """The unbroken run, and a resume from each checkpoint up to the second epoch's first step."""
    whole = fit(ModelCheckpoint(FOLDER / name, "{step}", save_top_k=-1, **when), validate=validate)
    if DEVICES > 1:
        torch.distributed.barrier()
    paths = {int(path.stem.partition("=")[2]): path for path in (FOLDER / name).iterdir()}
    steps = [step for step in sorted(paths) if step <= 5]
    return {"whole": whole, "from": {step: fit(validate=validate, checkpoint=paths[step]) for step in steps}}


def with_fabric(make_loader):
    fabric = lightning.Fabric(accelerator="cpu", devices=DEVICES)
    fabric.launch()
    loader = make_loader(fabric)
    return fabric, loader, [rows_of(loader), rows_of(loader)]


def fabric_resume():
    fabric, loader, epochs = with_fabric(lambda fabric: stoker.Loader(rows, 4, shuffle=True))
    loader.set_epoch(1)
    next(iter(loader))
    fabric.save(FOLDER / "fabric.ckpt", {"loader": loader})
    restored = stoker.Loader(rows, 4, shuffle=True)
    fabric.load(FOLDER / "fabric.ckpt", {"loader": restored})
    return {"epochs": epochs, "resumed": rows_of(restored)}


def stand_in(kind):
    def make():
        torch.manual_seed(1)
        return kind(Rows(), batch_size=4, shuffle=True)

    predicted = trainer().predict(Model(), kind(Rows(), batch_size=4))
    return [
        fit(loader=make(), validate=False),
        predicted,
        with_fabric(lambda f: f.setup_dataloaders(make()))[2],
    ]


class Paired(Model):
    def training_step(self, batches, index):
        self.validated.append(batches["short"]["row"].tolist())
        return super().training_step(batches["long"], index)


def fit_pair(*callbacks, checkpoint=None):
    """Five batches beside two, so that an epoch ends in the middle of the shorter loader's third pass."""
    model, short = Paired(), stoker.Loader(rows, 8, shuffle=True)
    long = stoker.Loader(stoker.from_table({"row": np.arange(10 * DEVICES)}), 2, shuffle=True)
    trainer(*callbacks, max_epochs=2).fit(model, {"long": long, "short": short}, ckpt_path=checkpoint)
    return {"long": model.trained, "short": model.validated}


def pairs():
    whole = fit_pair(ModelCheckpoint(FOLDER / "pair", "{step}", save_top_k=-1, every_n_train_steps=1))
    fit_pair(ModelCheckpoint(FOLDER / "pair's end", "{step}", save_top_k=-1))
    paths = [(step, FOLDER / f"pair/step={step}.ckpt") for step in range(1, 10)]
    paths.append((5, FOLDER / "pair's end/step=5.ckpt"))
    return {"whole": whole, "from": [(step, fit_pair(checkpoint=path)) for step, path in paths]}


class Scheduled(Model):
    def training_step(self, batch, index):
        self.validated.append([len(batch["row"]), self.lr_schedulers().get_last_lr()[0]])
        return super().training_step(batch, index)

    def configure_optimizers(self):
        # This makes Lightning set up the data before it has read the checkpoint's loops.
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def standard_script():
    """The rows and the learning rate of each step, with torch's loader and with ours through a resume."""

    def steps(loader, *callbacks, checkpoint=None):
        model = Scheduled()
        trainer(*callbacks, max_epochs=2).fit(model, loader, ckpt_path=checkpoint)
        return model.validated

    def ours():
        return stoker.Loader(rows.take(14 * DEVICES), 4, shuffle=True)

    theirs = torch.utils.data.DataLoader([{"row": row} for row in range(14 * DEVICES)], 4, shuffle=True)
    before = steps(
        ours(), ModelCheckpoint(FOLDER / "standard", "{step}", save_top_k=-1, every_n_train_steps=3)
    )
    return [steps(theirs), before[:3] + steps(ours(), checkpoint=FOLDER / "standard/step=3.ckpt")]


def batch_options():
    """For each option: plain loops, a fit, and resumes in mid-epoch with this and another batch size."""
    numbers = np.arange(len(rows))
    data, runs = stoker.from_table({"row": numbers, "kind": numbers % 3}), {}
    tokens = {"shuffle": True, "bucket_by": "row", "max_tokens": 80}
    cases = {
        "group_by": {"shuffle": True, "group_by": "kind"},
        "order": {"order": lambda epoch: np.roll(numbers, epoch)},
        "steps": {"steps": 4, **tokens},
    }
    for name, options in cases.items():
        plain, *loaders = (stoker.Loader(data, size, **options) for size in (4, 4, 4, 3))
        saver = ModelCheckpoint(FOLDER / name / "option", "{step}", save_top_k=-1, every_n_train_steps=3)
        path, common = FOLDER / name / "option/step=3.ckpt", {"validate": False, "max_epochs": 2}
        runs[name] = [[[epoch, batch] for epoch in range(2) for batch in rows_of(plain)]]
        runs[name] += [fit(saver, loader=loaders[0], **common)["trained"]]
        runs[name] += [fit(loader=each, checkpoint=path, **common)["trained"] for each in loaders[1:]]
    unequal = stoker.Loader(rows, 5, equal_steps=False)
    return {
        "runs": runs,
        "varying": refusal(lambda: fit(loader=stoker.Loader(data, 4, **tokens))),
        "unequal": refusal(lambda: fit(loader=unequal)) if DEVICES > 1 else None,
        "predicted": trainer().predict(Model(), unequal),
    }


# Made before any other rank exists.
early = stoker.Loader(rows, 4, shuffle=True)
results = {"early": fit(loader=early), "workers": early._progress.reported.stats.workers}
results["resumes"] = {
    "steps": resumes("steps", True, every_n_train_steps=1),
    "steps alone": resumes("steps alone", False, every_n_train_steps=2),
    "validation's end": resumes("validation's end", True, save_on_train_epoch_end=False),
    "epoch's end": resumes("epoch's end", True, save_on_train_epoch_end=True),
    "epoch's end alone": resumes("epoch's end alone", False),
}
results["resized"] = [
    {"saved_at": name, "step": step}
    | fit(loader=stoker.Loader(rows, size, shuffle=True), checkpoint=path, max_epochs=2)
    for name, step in [("steps", 1), ("steps", 3), ("steps", 4), ("validation's end", 4), ("epoch's end", 4)]
    for path in [FOLDER / name / f"step={step}.ckpt"]
    for size in (3, 8)
]


def resume_with_a_moved_count(size):
    """Resumes under a Lightning whose count of batches is no longer where Stoker looks for it."""
    with mock.patch("stoker.distributed.lightning_count._COUNTS", ("ready", "begun")):
        try:
            path = FOLDER / "steps" / "step=1.ckpt"
            return len(fit(loader=stoker.Loader(rows, size, shuffle=True), checkpoint=path)["trained"])
        except stoker.ConfigError as error:
            return str(error)


results["moved"] = [resume_with_a_moved_count(size) for size in (4, 3)]
model = Model()
(validator := trainer()).validate(model, stoker.Loader(rows, 4), verbose=False)
results["validated"] = model.validated
results["predicted"] = trainer().predict(model, stoker.Loader(rows, 4))
results["pairs"], results["standard"] = pairs(), standard_script()
results["overfit"] = fit(loader=stoker.Loader(rows, 4), validate=False, limit_train_batches=2)["trained"]
results["options"] = batch_options()
results["fabric"] = fabric_resume()
results["stand_in"] = [stand_in(torch.utils.data.DataLoader), stand_in(stoker.DataLoader)]
report(validator.global_rank, **results)
