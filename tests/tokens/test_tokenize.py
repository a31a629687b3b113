import copy
import functools
import json
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.tokens import accelerator, encoders, packing, plain
from tests.pretrained import downloaded

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

GPT2, ROBERTA, SMOL = (
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"


@functools.cache
def pretrained(name):
    return transformers.AutoTokenizer.from_pretrained(downloaded(name))


def awkward_texts(count=150):
    rng = random.Random(0)
    bits = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "'s",
        "'LL",
        "The",
        "fox",
        "12345",
        ".",
        "?!",
        "é",
        "e\u0301",
        "你好",
    ]
    bits += ["🙂", "\u00a0", "\x00", "<|endoftext|>", "<mask>", "</s>", "[SEP]", "<extra_id_3>", "Ж"]
    texts = ["".join(rng.choices(bits, k=rng.randrange(30))) for _ in range(count)]
    return ["", Path(random.__file__).read_text(), *texts]


TEXTS = awkward_texts()


def table(**columns):
    return stoker.from_table(pa.table(columns))


def rows_of(dataset, column="input_ids", **options):
    rows = []
    with stoker.Loader(
        dataset.ragged(column), 16, **{"num_workers": 0, "output": "numpy", **options}
    ) as loader:
        for batch in loader:
            values, offsets = batch[column]
            assert values.dtype == np.int64
            rows += [row.tolist() for row in np.split(values, offsets[1:-1])]
    return rows


def own_ids(tokenizer, texts=TEXTS):
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def small_tokenizer():
    """Every byte is a token, and "ab" is one too."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*alphabet, "ab"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def small_transformers(template=None, **options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=small_tokenizer(), eos_token="<end>", chat_template=template, **options
    )


@pytest.fixture
def accelerated(monkeypatch):
    """The copies of gigatoken's tokenizer that were given rows, once for each call."""
    pytest.importorskip("gigatoken")
    calls, encode = [], accelerator._Copy.encode
    monkeypatch.setattr(accelerator._Copy, "encode", lambda *given: calls.append(given[0]) or encode(*given))
    return calls


@pytest.mark.parametrize("name", [GPT2, ROBERTA, T5, BERT])
def test_the_ids_are_the_tokenizers_own(name, accelerated):
    tokenizer = pretrained(name)
    found = rows_of(table(text=TEXTS).tokenize(tokenizer, eos=False), num_workers=2)
    assert found == own_ids(tokenizer)
    assert bool(accelerated) == (name in (GPT2, ROBERTA))


@pytest.mark.parametrize("kernel", [packing.kernel, plain])
def test_bos_and_eos_are_the_tokenizers_or_given_ids_also_without_gigatoken(monkeypatch, kernel):
    monkeypatch.setattr(packing, "kernel", kernel)
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    monkeypatch.setattr(encoders, "_CALL_CHARACTERS", 100)
    tokenizer = small_transformers(bos_token="a")
    end, start, data = tokenizer.eos_token_id, tokenizer.bos_token_id, table(text=TEXTS)
    assert rows_of(data.tokenize(tokenizer)) == [[*ids, end] for ids in own_ids(tokenizer)]
    assert rows_of(data.tokenize(tokenizer, bos=True, eos=0)) == [[start, *i, 0] for i in own_ids(tokenizer)]
    assert rows_of(data.tokenize(tokenizer, bos=1, eos=False)) == [[1, *ids] for ids in own_ids(tokenizer)]


def test_a_tokenizers_tokenizer_neither_cuts_nor_pads_and_is_left_as_it_was():
    tokenizer = small_tokenizer()
    expected = [[*tokenizer.encode(text).ids, 257] for text in TEXTS]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=9)
    before = tokenizer.to_str()
    assert rows_of(table(text=TEXTS).tokenize(tokenizer, eos=257)) == expected
    assert tokenizer.to_str() == before


def test_split_special_tokens_is_honoured():
    tokenizer, texts = small_transformers(split_special_tokens=True), ["a<end>b"]
    assert rows_of(table(text=texts).tokenize(tokenizer, eos=False)) == own_ids(tokenizer, texts)
    assert len(own_ids(tokenizer, texts)[0]) == 7


@pytest.mark.parametrize("name", ["gpt2", "mine"])
def test_tiktoken_gives_its_ordinary_ids(name, accelerated):
    tiktoken = pytest.importorskip("tiktoken")
    from tiktoken_ext.openai_public import r50k_pat_str

    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b"The", b"  ", b"12"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    special = {"<|endoftext|>": 300}
    encoding = tiktoken.Encoding(name, pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
    found = rows_of(table(text=TEXTS).tokenize(encoding))
    assert found == [[*encoding.encode_ordinary(text), 300] for text in TEXTS]
    assert bool(accelerated) == (name == "gpt2")


def test_a_tokenizer_in_python_runs_in_workers_and_can_be_cached():
    tokenizer = transformers.ByT5Tokenizer()
    data = table(text=TEXTS[2:40]).tokenize(tokenizer, eos=False)
    assert "Python" in data.explain()
    assert rows_of(data.cache(), num_workers=2) == own_ids(tokenizer, TEXTS[2:40])


def test_a_subclass_that_changes_the_text_is_called():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    tokenizer = Shouting(tokenizer_object=small_tokenizer())
    found = rows_of(table(text=["ab"]).tokenize(tokenizer, eos=False))
    assert found == [small_tokenizer().encode("AB").ids]


def test_gigatoken_is_given_up_where_it_differs_on_the_real_rows(monkeypatch, accelerated):
    other = small_tokenizer()
    other.add_tokens(["quokka"])
    monkeypatch.setattr(encoders.RustEncoder, "in_gigatoken", lambda _, giga: giga.Tokenizer(other))
    monkeypatch.setattr(accelerator, "_BYTES_PER_EXCERPT", 16)
    data = table(text=["ab cd"] * 4 + ["a quokka " * 9] * 2).tokenize(small_tokenizer(), eos=False)
    assert data[0]["input_ids"].tolist() == small_tokenizer().encode("ab cd").ids
    with pytest.warns(RuntimeWarning, match="different ids for .*quokka"):
        assert data[5]["input_ids"].tolist() == small_tokenizer().encode("a quokka " * 9).ids
    data[1]
    assert len(accelerated) == 1


@pytest.mark.filterwarnings("error")
def test_rows_with_characters_that_gigatoken_takes_for_something_else_go_to_the_tokenizer(accelerated):
    """Unicode 17 added the first two letters, which not every library knows yet."""
    texts = ["It's", "\u088f's", "€'s 🙂", "", "cd " * 30_000 + "\U00010940's", "end €"]
    assert rows_of(table(text=texts).tokenize(pretrained(GPT2), eos=False)) == own_ids(
        pretrained(GPT2), texts
    )
    assert accelerated


def test_gigatoken_is_not_used_for_rules_that_it_passes_over(accelerated):
    tokenizer = small_tokenizer()
    tokenizer.normalizer = tokenizers.normalizers.Replace("quokka", "ab")
    texts = ["cd " * 30_000 + "quokka"]
    assert rows_of(table(text=texts).tokenize(tokenizer, eos=False)) == [tokenizer.encode(texts[0]).ids]


def test_gigatokens_memory_of_words_is_given_up_now_and_then(monkeypatch, accelerated):
    monkeypatch.setattr(accelerator, "_BYTES_PER_COPY", 25)
    data = table(text=["0123456789"] * 9).tokenize(small_tokenizer(), eos=False)
    list(data)
    assert [accelerated.count(one) for one in accelerated] == [3] * 9


def test_it_follows_a_function_into_worker_processes_and_survives_pickling():
    tokenizer = small_transformers()
    data = table(body=TEXTS).map(lambda row: {"text": row["body"] + "ab"}).tokenize(tokenizer, eos=False)
    expected = own_ids(tokenizer, [text + "ab" for text in TEXTS])
    assert rows_of(data) == expected
    assert rows_of(data, num_workers=2, executor="processes") == expected
    used = table(text=TEXTS).tokenize(tokenizer, eos=False)
    assert rows_of(used) == rows_of(pickle.loads(pickle.dumps(used))) == own_ids(tokenizer)


def test_a_cache_follows_the_tokenizer_but_not_what_calls_leave_in_it(tmp_path):
    pq.write_table(pa.table({"text": ["ab cd<end>"]}), tmp_path / "a.parquet")
    tokenizer = small_transformers()

    def caches(**options):
        data = stoker.read(tmp_path / "a.parquet").tokenize(tokenizer, **options).cache(tmp_path / "kept")
        assert rows_of(data)[0][:-1] == own_ids(tokenizer, ["ab cd<end>"])[0]
        return sum(path.is_dir() for path in (tmp_path / "kept").iterdir())

    assert caches() == 1
    tokenizer("abc", truncation=True, max_length=2)
    assert caches() == 1
    assert caches(eos=3) == 2
    tokenizer.add_tokens(["cd"])
    assert caches() == 3


def test_other_columns_stay_and_a_bad_row_is_named_or_skipped():
    tokenizer = small_transformers()
    data = table(text=[b"ab", None, b"\xff", "é".encode()], n=range(4)).tokenize(tokenizer, eos=False)
    assert data.columns == ["n", "input_ids"]
    with pytest.raises(stoker.DataError, match=r"row 1.*is null here"):
        data[1]
    with pytest.raises(stoker.DataError, match=r"row 2.*not UTF-8"):
        data[2]
    returned = ["ab", None, "\ud800", 3, "é"]
    mapped = table(n=range(5)).map(lambda row: {"text": returned[row["n"]]}).tokenize(tokenizer, eos=False)
    for each in (data, mapped):
        assert rows_of(each, on_error="skip", max_error_rate=1) == own_ids(tokenizer, ["ab", "é"])


def test_what_cannot_work_is_refused_at_once():
    data, tokenizer = table(text=["a"], n=[1], chat=[[{"role": "user"}]]), small_transformers()
    random_one = tokenizers.Tokenizer(tokenizers.models.BPE(dropout=0.1))
    for call, message in [
        (lambda: data.tokenize("gpt2"), "needs a tokenizer of"),
        (lambda: data.tokenize(tokenizer, "txt"), 'Did you mean "text"'),
        (lambda: data.tokenize(tokenizer, "n"), "holds int64"),
        (lambda: data.tokenize(tokenizer, ["text"]), "one column"),
        (lambda: data.tokenize(tokenizer, bos=True), "names no bos token"),
        (lambda: data.tokenize(small_tokenizer()), 'eos=False, or the id of a token: "<end>" is 257'),
        (lambda: data.tokenize(tokenizer, eos="<end>"), "the id of a token"),
        (lambda: data.tokenize(random_one, eos=False), "dropout"),
        (lambda: data.tokenize(tokenizer, "chat"), "no chat template"),
        (lambda: data.tokenize(small_transformers("x"), "chat", eos=3), "Leave out bos and eos"),
        (lambda: data.rename({"n": "input_ids"}).tokenize(tokenizer), 'would replace "input_ids"'),
    ]:
        with pytest.raises(stoker.ConfigError, match=message):
            call()


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


CHATS = [chat("Hi", "Hello é🙂", "And you?", " Fine."), chat("assistant", "user"), chat("Nothing yet")]


def trained_texts(tokenizer, ids, labels):
    """The text of each run of labelled tokens."""
    assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
    edges = np.flatnonzero(np.diff(np.array([-100, *labels, -100]) != -100)).reshape(-1, 2)
    return [tokenizer.backend_tokenizer.decode(ids[start:stop], False) for start, stop in edges]


def test_a_chat_has_its_templates_ids_and_labels_for_the_assistant_alone(tmp_path):
    tokenizer = pretrained(SMOL)
    chats = copy.deepcopy(CHATS)
    chats[0][0]["name"] = "Ada"
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in chats))
    data = stoker.read(tmp_path / "a.jsonl").tokenize(tokenizer, "messages")
    assert data.columns == ["input_ids", "labels"]
    ids, labels = rows_of(data.select("input_ids"), num_workers=2), rows_of(data.select("labels"), "labels")
    packed = data.pack_tokens(["input_ids", "labels"], 256, style="transformers")[0]["labels"]
    assert packed[packed >= 0].tolist() == [label for row in labels for label in row if label >= 0]
    assert ids == [tokenizer.apply_chat_template(one)["input_ids"] for one in chats]
    assert [trained_texts(tokenizer, *row) for row in zip(ids, labels, strict=True)] == [
        [message["content"] + "<|im_end|>\n" for message in one[1::2]] for one in chats
    ]


TURNS = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}assistant:%s{%% endif %%}"
PLAIN = "{{ m.role }}:{{ m.content }}<end>"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS % (PLAIN, ""), ["x|y<end>", "z|w<end>"]),
        # The last turn alone keeps its reasoning.
        (
            TURNS % ("{{ m.role }}:{{ m.content if loop.last else m.content.split('|')[-1] }}<end>", ""),
            ["y<end>", "z|w<end>"],
        ),
        # The prompt has more than a finished turn does, and a whole chat ends unlike a turn.
        (
            TURNS % (PLAIN, "think") + "{% if not add_generation_prompt %}#{% endif %}",
            ["x|y<end>", "z|w<end>#"],
        ),
        (
            TURNS
            % (
                "{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
                "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end>",
                "",
            ),
            ["x|y", "z|w"],
        ),
    ],
    ids=["plain", "reasoning", "prompt", "marked"],
)
def test_the_assistants_turns_are_found_in_other_kinds_of_template(template, expected):
    tokenizer, messages = small_transformers(template), chat("x|y", "x|y", "?", "z|w")
    row = table(n=[0]).map(lambda _: {"text": messages}).tokenize(tokenizer)[0]
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained_texts(tokenizer, row["input_ids"].tolist(), row["labels"].tolist()) == expected


def test_a_bad_chat_fails_alone():
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('Users go first') }}{% endif %}"
    tokenizer = small_transformers(strict + TURNS % (PLAIN, ""))
    data = table(text=[CHATS[0], CHATS[0][1:], [], None, [{"content": "a"}], CHATS[1]]).tokenize(tokenizer)
    for row, message in enumerate(["Users go first", "no messages", "no messages", 'no "role"'], 1):
        with pytest.raises(stoker.DataError, match=f"row {row}.*{message}"):
            data[row]
    found = rows_of(data.select("input_ids"), on_error="skip", max_error_rate=1)
    assert found == [tokenizer.apply_chat_template(one)["input_ids"] for one in CHATS[:2]]


def test_text_is_packed_with_or_without_a_cache():
    tokenizer = small_transformers()
    data = table(text=TEXTS).tokenize(tokenizer)
    expected = [token for ids in own_ids(tokenizer) for token in [*ids, tokenizer.eos_token_id]]
    for documents in (data, data.cache()):
        rows = rows_of(documents.pack_tokens("input_ids", 512, -1, method="concat"))
        assert [token for row in rows for token in row if token >= 0] == expected


@pytest.mark.parametrize("kind", ["stream", "cache"])
def test_labels_that_packing_would_replace_are_noticed_after_a_function_too(kind, recwarn):
    def packed(column, rows):
        data = table(**{column: rows}).map(dict).tokenize(small_transformers(TURNS % (PLAIN, "")), column)
        return list(getattr(data, kind)().pack_tokens("input_ids", 64, style="transformers"))

    assert packed("text", ["Hello"])
    assert not [one for one in recwarn if "labels" in str(one.message)]
    with pytest.warns(RuntimeWarning, match='leaves out the column "labels"'):
        packed("messages", CHATS)


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_a_chats_tools_reach_its_template(stored):
    tokenizer = small_transformers("{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS % (PLAIN, ""))
    tools = [{"name": "weather"}]
    data = table(messages=CHATS[:2], tools=[stored(tools), None]).tokenize(tokenizer, "messages")
    expected = [tokenizer.apply_chat_template(CHATS[0], tools=tools), tokenizer.apply_chat_template(CHATS[1])]
    assert rows_of(data.select("input_ids")) == [one["input_ids"] for one in expected]
    assert trained_texts(tokenizer, data[0]["input_ids"], data[0]["labels"]) == [
        message["content"] + "<end>" for message in CHATS[0][1::2]
    ]


def test_roles_that_leave_nothing_to_train_on_are_warned_of():
    chat = [{"role": "human", "content": "Hi"}, {"role": "gpt", "content": "Hello"}]
    data = table(text=[chat]).tokenize(small_transformers(TURNS % (PLAIN, "")))
    with pytest.warns(RuntimeWarning, match='roles "gpt", "human" has no token'):
        data[0]


def test_floats_that_a_function_made_are_packed_with_a_float_as_padding():
    data = table(n=[2]).stream().map(lambda row: {"input_ids": [5, 6], "weights": [0.5, 0.25]})
    [row] = data.pack_tokens(["input_ids", "weights"], 3, {"weights": 0.0})
    assert row["weights"].tolist() == [0.5, 0.25, 0]
    with pytest.raises(stoker.ConfigError, match=r'pad_value=\{"weights": 0.0\}'):
        list(data.pack_tokens(["input_ids", "weights"], 3))
