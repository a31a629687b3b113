"""Lightning, Accelerate and the Trainer on a stream: each runs unbroken, and again from a checkpoint."""

import logging
import os

import accelerate
import lightning
import torch
import transformers
from reports import FOLDER, report

import stoker
from stoker.integrations import Trainer

logging.disable(logging.WARNING)
rows = stoker.stream(FOLDER / "corpus").select("id")


def loader(**options):
    return stoker.Loader(rows, 4, shuffle=True, shuffle_window=20, num_workers=1, **options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, id, labels=None):
        if not self.training:
            return {"logits": id[:, None]}
        self.trained.append(id.tolist())
        return {"loss": (id * self.weight).mean()}

    def training_step(self, batch):
        return self(batch["id"])["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def with_trainer(checkpoint=None, **settings):
    settings = {"max_steps": 6, "save_steps": 2, "gradient_accumulation_steps": 2, **settings}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    args = transformers.TrainingArguments(
        FOLDER / "trainer", use_cpu=True, disable_tqdm=True, **sizes, **settings
    )
    trainer = Trainer(Model(), args, train_dataset=rows)
    trainer.train(checkpoint and str(FOLDER / "trainer" / checkpoint))
    trainer.accelerator.wait_for_everyone()
    return trainer


def with_accelerate():
    accelerator, first, second = accelerate.Accelerator(cpu=True), loader(steps=9), loader(steps=9)
    accelerator.register_for_checkpointing(first)
    batches = []
    for batch in accelerator.prepare(first):
        batches.append(batch["id"].tolist())
        if len(batches) == 4:
            accelerator.save_state(FOLDER / "accelerate")
    accelerator.wait_for_everyone()
    (resumed := accelerate.Accelerator(cpu=True)).register_for_checkpointing(second)
    resumed.load_state(FOLDER / "accelerate")
    return batches, [batch["id"].tolist() for batch in second]


def with_lightning(checkpoint=None):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"enable_checkpointing": False} if checkpoint else {"callbacks": [saving]}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet, **settings
    )
    trainer.fit(model := Model(), loader(steps=4), ckpt_path=checkpoint and FOLDER / checkpoint)
    return model.trained


unbroken = with_trainer()
report(
    int(os.environ["RANK"]),
    trainer=[unbroken.model.trained, with_trainer("checkpoint-2").model.trained],
    predicted=unbroken.predict(rows.filter(lambda row: row["id"] < 47 or row["id"] % 9 == 0))
    .predictions.ravel()
    .tolist(),
    accelerate=with_accelerate(),
    lightning=[with_lightning(), with_lightning("step=6.ckpt"), with_lightning("step=8.ckpt")],
)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
