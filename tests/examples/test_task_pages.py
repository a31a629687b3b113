"""The program of each task page in docs/ runs and learns. Only its settings in capitals are made smaller."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import stoker
from tests.pretrained import downloaded

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a page's program in an empty folder. Returns the losses or accuracies that it has printed."""

    def run(page, **settings):
        [program] = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)
        for name, value in settings.items():
            program, found = re.subn(rf"^{name} = .*", f"{name} = {value!r}", program, flags=re.M)
            assert found == 1
        names = {"__name__": "__main__"}
        torch.manual_seed(0)
        try:
            exec(compile(program, page, "exec"), names)
        finally:
            for value in names.values():
                if isinstance(value, stoker.Loader):
                    value.close()
        return list(map(float, re.findall(r": (?:loss|accuracy) ([\d.]+)", capsys.readouterr().out)))

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_classify_tells_tints_apart(run):
    noise = np.random.default_rng(0)
    for split, count in (("train", 80), ("val", 8)):
        for channel, colour in enumerate(("red", "green", "blue")):
            (folder := Path("photos", split, colour)).mkdir(parents=True)
            for index in range(count):
                pixels = noise.integers(0, 100, (48, 64, 3), np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(folder / f"{index}.jpg")
    [accuracy] = run("classify.md", SIZE=16, BATCH_SIZE=16, EPOCHS=1)
    assert accuracy > 90


def test_detect_learns_where_a_square_is(run):
    Path("train2017").mkdir()
    Path("annotations").mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
    for number, corners in enumerate([[20], [10, 55]]):
        picture = Image.new("RGB", (100, 100))
        for corner in corners:
            picture.paste("white", (corner, corner, corner + 40, corner + 40))
            coco["annotations"].append(
                {"image_id": number, "category_id": 1, "bbox": [corner, corner, 40, 40]}
            )
        picture.save(f"train2017/{number}.jpg")
        coco["images"].append({"id": number, "file_name": f"{number}.jpg"})
    Path("annotations/instances_train2017.json").write_text(json.dumps(coco))
    losses = run("detect.md", BATCH_SIZE=2, EPOCHS=8)
    assert sum(losses[-3:]) < 0.9 * sum(losses[:3])


def small_copy_of(model, **sizes):
    """Writes the folder "small", with a model's tokenizer and its configuration at other sizes."""
    transformers = pytest.importorskip("transformers")
    shutil.copytree(downloaded(model), "small", ignore=shutil.ignore_patterns("*.safetensors"))
    config = transformers.AutoConfig.from_pretrained("small", **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained("small")


def test_pretrain_learns_and_goes_on_from_its_checkpoint_as_an_unbroken_run_does(run):
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    small_copy_of("openai-community/gpt2", n_embd=16, n_head=1, n_layer=1, **no_dropout)
    choose = random.Random(0).choice
    lines = [json.dumps({"text": f"The fox slept {choose(range(50))} times."}) for _ in range(200)]
    Path("corpus").mkdir()
    Path("corpus/0.jsonl.zst").write_bytes(pa.compress("\n".join(lines).encode(), "zstd"))
    settings = {"MODEL": "small", "LENGTH": 16, "STEPS": 2}

    first, second = run("pretrain.md", ROUNDS=2, **settings)
    assert second < first
    unbroken = torch.load("checkpoint.pt")[1]["model"]
    Path("checkpoint.pt").unlink()
    assert run("pretrain.md", ROUNDS=1, **settings) == [first]
    assert run("pretrain.md", ROUNDS=2, **settings) == [second]
    torch.testing.assert_close(torch.load("checkpoint.pt")[1]["model"], unbroken, rtol=0, atol=0)


def test_finetune_lowers_the_loss_on_other_chats(run):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    small_copy_of(
        "HuggingFaceTB/SmolLM2-135M-Instruct", num_attention_heads=1, num_key_value_heads=1, **sizes
    )
    with open("chats.jsonl", "w") as file:
        for number in range(20):
            turns = {"system": "Help.", "user": f"Where is fox {number}?", "assistant": "It is at home."}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    before, after = run("finetune.md", MODEL="small", LENGTH=64)
    assert after < before
    assert Path("tuned/model.safetensors").exists()


def test_tables_learns_a_rule_over_numbers_and_a_category(run):
    rng, rows = np.random.default_rng(0), 5000
    for year in (2022, 2023, 2024):
        income, debt, visits = rng.normal(size=rows), rng.normal(size=rows), rng.poisson(2, rows)
        city = rng.choice(["Lima", "Oslo", "Rome"], rows)
        columns = {
            "income": income,
            "visits": pa.array(visits, mask=rng.random(rows) < 0.05),
            "debt": pa.array(debt, mask=rng.random(rows) < 0.05),
            "city": city,
            "basket": [rng.integers(50, size=count) for count in visits],
            # The year that the program filters out has the opposite rule.
            "bought": (income - debt + 2 * (city == "Oslo") > 0.7) != (year == 2022),
        }
        Path(f"customers/year={year}").mkdir(parents=True)
        pq.write_table(pa.table(columns), f"customers/year={year}/part.parquet", row_group_size=2000)
    assert run("tables.md")[-1] > 92
