"""The Trainer's arguments, checkpoints and inputs on one process."""

import dataclasses
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stoker

transformers = pytest.importorskip("transformers")
ROWS = stoker.from_table({"row": np.arange(64)})


class Model(torch.nn.Module):
    """Notes the rows of each batch, and runs out of memory for one of more than `room`."""

    def __init__(self, room=99):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.room, self.batches = room, []

    def forward(self, row):
        if len(row) > self.room:
            raise RuntimeError("CUDA out of memory.")
        self.batches.append(row.tolist())
        return {"loss": (row * self.weight).mean()}


@pytest.fixture
def make(tmp_path):
    def trainer(data, model=None, collator=None, kind=None, **settings):
        settings = {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, **settings}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, **settings)
        return (kind or stoker.integrations.Trainer)(model or Model(), args, collator, data)

    handler = signal.getsignal(signal.SIGTERM)
    yield trainer
    signal.signal(signal.SIGTERM, handler)


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.batches


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("hook", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_on_preemption_resumes_after_the_last_finished_step(make, tmp_path, hook, accumulation):
    settings = {"gradient_accumulation_steps": accumulation}
    whole = trained(make(ROWS, **settings))
    trainer = make(ROWS, enable_jit_checkpoint=True, **settings)
    (saver,) = [one for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager")]

    def preempt(args, state, control, **others):
        saver.jit_manager.is_checkpoint_requested |= state.global_step == 2

    trainer.callback_handler.callbacks.insert(0, preemption := transformers.TrainerCallback())
    setattr(preemption, hook, preempt)
    assert len(trained(trainer)) < len(whole)
    assert trained(make(ROWS, **settings), tmp_path / "checkpoint-2") == whole[2 * accumulation :]


def test_a_checkpoint_of_the_model_alone_resumes(make, tmp_path):
    whole = trained(make(ROWS, save_only_model=True, save_strategy="steps", save_steps=3))
    assert trained(make(ROWS), tmp_path / "checkpoint-3") == whole[3:]


@pytest.mark.parametrize("as_loader", [False, True])
def test_the_batch_size_is_lowered_until_it_fits(make, as_loader):
    data = stoker.Loader(ROWS, 16) if as_loader else ROWS
    size = 8 if as_loader else 16
    batches = trained(make(data, Model(room=12), per_device_train_batch_size=size, auto_find_batch_size=True))
    assert [len(batch) for batch in batches] == [12] * 5 + [4]
    assert sorted(row for batch in batches for row in batch) == list(range(64))


@pytest.mark.parametrize("as_loader", [False, True])
def test_the_report_is_that_of_the_loader_that_trained(make, as_loader):
    trainer = make(stoker.Loader(ROWS, 5) if as_loader else ROWS, dataloader_drop_last=True)
    trainer.train()
    assert trainer.get_train_dataloader().report().rows == (60 if as_loader else 64)


LENGTHS = np.random.default_rng(0).permutation(64) + 1
SIZED = {
    "length": {"length": LENGTHS},
    "tokens": {"input_ids": [[7] * length for length in LENGTHS]},
}


@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.parametrize("kind", SIZED)
def test_rows_are_grouped_by_length(make, kind, as_loader):
    dataset = stoker.from_table({"row": np.arange(64), **SIZED[kind]})
    dataset = dataset.pad("input_ids") if kind == "tokens" else dataset
    data = stoker.Loader(dataset, 8, shuffle=True) if as_loader else dataset
    batches = trained(make(data, train_sampling_strategy="group_by_length"))
    assert sorted(sorted(LENGTHS[batch]) for batch in batches) == np.arange(1, 65).reshape(8, 8).tolist()


def test_a_checkpoint_whose_run_did_not_group_goes_on_without_grouping(make, tmp_path):
    dataset = stoker.from_table({"row": np.arange(64), "length": LENGTHS})
    whole = trained(make(dataset, save_strategy="steps", save_steps=3))
    with pytest.warns(RuntimeWarning, match="did not group"):
        rest = trained(make(dataset, train_sampling_strategy="group_by_length"), tmp_path / "checkpoint-3")
    assert rest == whole[3:]


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ("batch_rebalance", "Choose one of"),
        ("group_by_length", "length_column_name"),
        ("sequential", "shuffle"),
    ],
)
def test_an_order_that_cannot_be_given_is_refused(make, strategy, words):
    with pytest.raises(stoker.ConfigError, match=words):
        make(stoker.Loader(ROWS, 8, shuffle=True), train_sampling_strategy=strategy).train()


def test_every_argument_about_data_has_been_considered(make):
    """A new version of Transformers fails here until docs/distributed.md says what its new argument does."""
    fields = [*dataclasses.fields(transformers.TrainingArguments)]
    fields += dataclasses.fields(make(ROWS).args.accelerator_config)
    words = ("data", "sampl", "column", "batch_size", "_batches")
    names = [field.name for field in fields if any(word in field.name for word in words)]
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    assert len(names) > 15
    assert [name for name in names if f"`{name}" not in page] == []


SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize("column", ["label", "labels"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "bool", "float64"])
def test_labels_of_any_type_give_the_stock_trainers_loss(make, dtype, column):
    def loss(data, kind=None):
        torch.manual_seed(0)
        config = transformers.BertConfig(**SMALL, intermediate_size=8, num_labels=1 + (dtype != "float64"))
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0
        model = transformers.BertForSequenceClassification(config)
        return make(data, model, kind=kind, train_sampling_strategy="sequential").train().training_loss

    column = "label" if dtype == "bool" else column
    tokens = pa.FixedSizeListArray.from_arrays(np.arange(16, dtype=np.uint16), 2)
    table = pa.table({"input_ids": tokens, column: (np.arange(8) % 2).astype(dtype)})
    assert loss(stoker.from_table(table)) == loss(table.to_pylist(), transformers.Trainer)


DOCUMENTS = [[3, 4, 5, 6, 7], [8, 9, 10], [11, 12, 13, 14, 15, 16, 17], [18, 19]]
PACKED = stoker.from_table({"input_ids": DOCUMENTS}).pack_tokens("input_ids", 12)


def collator(**options):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"zero": 0, "pad": 1, "mask": 2}, "zero"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", mask_token="mask"
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, **options)


def causal_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL, intermediate_size=8, initializer_range=1.0)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("given", ["dataset", "loader", "collate_fn", "saved"])
@pytest.mark.filterwarnings("error:.*rows are packed")
def test_packed_rows_give_the_loss_of_their_documents_one_by_one(make, tmp_path, given):
    model, causal = causal_model(), collator(mlm=False)
    each = [model(ids := torch.tensor([one]), labels=ids).loss.item() for one in DOCUMENTS]
    expected = np.average(each, weights=[len(one) - 1 for one in DOCUMENTS])
    own = causal if given == "collate_fn" else None
    data = PACKED if given == "dataset" else stoker.Loader(PACKED, 8, collate_fn=own)
    if given == "saved":
        rows = [{name: values.tolist() for name, values in row.items()} for row in PACKED]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "packed.parquet")
        data = stoker.read(tmp_path / "packed.parquet")
    trainer = make(data, model, None if own else causal, learning_rate=0, use_cache=True)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("given", ["nothing", "loader", "causal", "padding", "mapped"])
@pytest.mark.filterwarnings("error:.*rows are packed")
def test_rows_in_the_transformers_style_keep_their_own_labels_under_stock_collators(make, given):
    model, causal = causal_model(), collator(mlm=False)
    labels = [[*one[:-1], -100] if len(one) > 2 else one for one in DOCUMENTS]
    pairs = list(zip(DOCUMENTS, labels, strict=True))
    each = [model(torch.tensor([ids]), labels=torch.tensor([own])).loss.item() for ids, own in pairs]
    expected = np.average(each, weights=[sum(label >= 0 for label in own[1:]) for own in labels])
    table = stoker.from_table({"input_ids": DOCUMENTS, "labels": labels})
    data = table.pack_tokens(["input_ids", "labels"], len(PACKED[0]["input_ids"]), style="transformers")
    padding = transformers.DataCollatorWithPadding(causal.tokenizer)
    chosen = {"causal": causal, "padding": padding, "mapped": padding}.get(given)
    data = stoker.Loader(data, 8) if given == "loader" else data.map(dict) if given == "mapped" else data
    trainer = make(data, model, chosen, learning_rate=0, use_cache=True)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mlm", [True, False])
def test_packed_rows_whose_documents_cannot_be_kept_apart_are_refused(make, mlm):
    data = PACKED if mlm else PACKED.select("input_ids")
    with pytest.raises(stoker.ConfigError, match=r'padding of packed rows.*style="transformers"'):
        make(data, causal_model(), collator(mlm=mlm)).train()


@pytest.mark.parametrize("remove", [True, False])
def test_a_collator_that_lets_packed_documents_see_each_other_is_warned_of(make, remove):
    causal = collator(mlm=False)
    with pytest.warns(RuntimeWarning, match="rows are packed"):
        make(PACKED, causal_model(), lambda rows: causal(rows), remove_unused_columns=remove).train()


@pytest.mark.filterwarnings("error:.*rows are packed")
def test_a_collator_that_keeps_packed_documents_apart_is_not_warned_of(make):
    def collate(rows):
        batch = torch.utils.data.default_collate(rows)
        tokens = batch["input_ids"].long()
        return {"input_ids": tokens, "labels": tokens, "position_ids": batch["positions"].long()}

    assert make(PACKED, causal_model(), collate, remove_unused_columns=False).train().global_step == 1


def test_accelerates_skipping_is_refused_with_the_way_to_resume():
    import accelerate

    with pytest.raises(stoker.ConfigError, match="register_for_checkpointing"):
        accelerate.Accelerator(cpu=True).skip_first_batches(stoker.Loader(ROWS, 4), 2)


KINDS = stoker.from_table({"row": np.arange(64), "kind": np.arange(64) % 3, "length": LENGTHS})
TOKENS = {"shuffle": True, "bucket_by": "length", "max_tokens": 200}


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "group_by": "kind"},
        {"order": lambda epoch: np.roll(LENGTHS - 1, epoch)},
        {"steps": 9, **TOKENS},
    ],
    ids=["group_by", "order", "steps"],
)
def test_batch_options_give_a_plain_loops_batches_and_resume(make, tmp_path, options):
    plain, *loaders = (stoker.Loader(KINDS, 8, **options) for _ in range(3))
    whole = trained(make(loaders[0], num_train_epochs=3, save_strategy="steps", save_steps=11))
    assert whole == [batch["row"].tolist() for _ in range(3) for batch in plain]
    assert trained(make(loaders[1], num_train_epochs=3), tmp_path / "checkpoint-11") == whole[11:]


def test_epochs_that_differ_in_length_are_refused_for_training_only(make):
    trainer = make(stoker.Loader(KINDS, 8, **TOKENS))
    with pytest.raises(stoker.ConfigError, match="Pass the loader `steps`"):
        trainer.train()
    trainer.evaluate(stoker.Loader(KINDS, 8, **TOKENS))
    assert sorted(row for batch in trainer.model.batches for row in batch) == list(range(64))
