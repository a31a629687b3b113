"""Transformers' Trainer and Accelerate. Alone, it also resumes the checkpoint in its second argument."""

import json
import os
import shutil
import sys

import accelerate
import numpy as np
import torch
import transformers
from hugging_face_scripts import standard_scripts
from reports import FOLDER, refusal, report, rows_of

import stoker
from stoker.integrations import Trainer

RANK = int(os.environ.get("RANK", 0))
transformers.logging.set_verbosity_error()
numbers = np.arange(37)
rows = stoker.from_table({"row": numbers, "label": numbers * 2.0, "unused": list(map(str, numbers))})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained = []

    def forward(self, row, labels):
        if self.training:
            self.trained.append(row.tolist())
        logits = row[:, None] * self.weight
        return {"loss": (logits[:, 0] - labels).square().mean(), "logits": logits}


def trainer(name, train=None, validation=None, metrics=None, **settings):
    settings = {"num_train_epochs": 2, "learning_rate": 0.01, "save_steps": 1, **settings}
    args = transformers.TrainingArguments(FOLDER / name, use_cpu=True, disable_tqdm=True, **settings)
    return Trainer(Model(), args, train_dataset=train, eval_dataset=validation, compute_metrics=metrics)


def train(name, checkpoint=None, data=None, **settings):
    made = []
    counted = rows.map(lambda row: made.append(1) or row)
    data = data or stoker.Loader(counted, 4, shuffle=True, num_workers=0)
    each = trainer(name, data, data, gradient_accumulation_steps=2, **settings)
    each.train(checkpoint and str(checkpoint))
    each.accelerator.wait_for_everyone()
    return {
        "trained": each.model.trained,
        "weight": each.model.weight.item(),
        "made": len(made),
        "steps": [each.state.global_step, each.state.max_steps],
    }


def evaluate(data, **settings):
    def metrics(results):
        join = (lambda parts: parts) if settings.get("eval_do_concat_batches", True) else np.concatenate
        return {"rows": join(results.predictions)[:, 0].tolist(), "labels": join(results.label_ids).tolist()}

    measured = trainer("evaluate", None, {"a": data}, metrics, **settings).evaluate()
    return {name: measured[f"eval_a_{name}"] for name in ("rows", "labels", "loss")}


def evaluate_by_batch():
    seen = []

    def metrics(results, compute_result):
        seen.extend(results.predictions[:, 0].tolist())
        return {"rows": sorted(seen)} if compute_result else None

    return trainer("evaluate", None, stoker.Loader(rows, 4), metrics, batch_eval_metrics=True).evaluate()


def with_accelerate(**options):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(stoker.Loader(rows, 4, shuffle=True, device=accelerator.device, **options))
    accelerator.register_for_checkpointing(loader)
    whole = []
    for batch in loader:
        whole.append(accelerator.gather_for_metrics(batch["row"].tolist()))
        if len(whole) == 2:
            accelerator.save_state(FOLDER / "accelerate")
    accelerator.wait_for_everyone()
    accelerator.load_state(FOLDER / "accelerate")
    return {"whole": whole, "resumed": [accelerator.gather_for_metrics(batch) for batch in rows_of(loader)]}


def stand_in(kind):
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(make())

    def make():
        plain = [{"row": row, "labels": 2.0 * row} for row in range(37)]
        return kind(plain, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(1))

    own = Own(Model(), trainer("own", save_strategy="no").args)
    own.train()
    prepared = own.accelerator.prepare(make())
    return [own.model.trained, rows_of(prepared), rows_of(accelerate.skip_first_batches(prepared, 2))]


results = {"whole": train("whole")}
saved = {step: FOLDER / f"whole/checkpoint-{step}" for step in range(1, results["whole"]["steps"][0])}
results["from"] = {step: train("resumed", path, save_strategy="no") for step, path in saved.items()}
results["evaluating"] = train("evaluating", eval_strategy="steps", eval_steps=1, save_strategy="no")
results["dataset"] = train(
    "dataset", data=rows, per_device_train_batch_size=4, data_seed=0, save_strategy="no"
)
dropping = rows.map(lambda row: None if 4 <= row["row"] < 9 else row)
results["evaluated"] = {
    "uneven": evaluate(stoker.Loader(rows, 5)),
    "padded": evaluate(stoker.Loader(rows, 1)),
    "dataset": evaluate(rows),
    "unequal": evaluate(stoker.Loader(rows, 6, equal_steps=False)),
    "apart": evaluate(stoker.Loader(rows, 5), eval_do_concat_batches=False),
    "unsharded": evaluate(stoker.Loader(rows, 5, rank=0, world_size=1)),
    "dropped": evaluate(stoker.Loader(dropping, 4, executor="threads")),
    "refilled": evaluate(stoker.Loader(dropping, 4, executor="threads", refill=True)),
}
results["by_batch"] = evaluate_by_batch()["eval_rows"]
results["predicted"] = trainer("predict").predict(stoker.Loader(rows, 6)).predictions[:, 0].tolist()
results["accelerate"] = with_accelerate()
results["accelerate_steps"] = with_accelerate(steps=24, bucket_by="row", max_tokens=60)
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    results["unequal"] = refusal(lambda: train("unequal", data=stoker.Loader(rows, 4, equal_steps=False)))
    results["own_orders"] = refusal(lambda: rows_of(stoker.Loader(rows, 4, order=lambda epoch: [RANK] * 8)))
results.update(standard_scripts())
results["stand_in"] = [stand_in(torch.utils.data.DataLoader), stand_in(stoker.DataLoader)]
if len(sys.argv) > 2:
    results["elastic"] = train("elastic", sys.argv[2])
    results["elastic_again"] = train("again", FOLDER / "elastic/checkpoint-3", save_strategy="no")
    results["stored"] = json.loads((saved[1] / "stoker_loader.json").read_text())
    shutil.copytree(saved[1], FOLDER / "foreign", ignore=shutil.ignore_patterns("stoker_*"))
    results["foreign"] = refusal(lambda: train("resumed", FOLDER / "foreign"))
    results["restarted"] = train("resumed", FOLDER / "foreign", ignore_data_skip=True, save_strategy="no")
    results["no_columns"] = refusal(lambda: trainer("none").predict(stoker.Loader(rows.select("unused"), 4)))
report(RANK, **results)
