"""The docs' examples run, their links resolve, and the public names are as they and the contract say."""

import ast
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stoker
import stoker.integrations
from tests.pretrained import downloaded

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: tests/examples/test_task_pages.py runs these, with smaller settings.
TASKS = {"classify.md", "detect.md", "pretrain.md", "finetune.md", "tables.md"}
#: An example that cannot run here has `<!-- not run: the reason -->` on the line above it.
EXAMPLE = re.compile(r"^(?:<!-- not run: (?P<reason>\w.*?) -->\n)?```python\n(?P<code>(?s:.*?))^```", re.M)
FENCED = re.compile(r"^```.*?^```", re.M | re.S)

#: Programs are written against these. A later release may only add parameters after them.
CONTRACT = """
read(path, **options)
read_images(path, classes=None)
read_coco(annotations, images, masks=False)
read_files(path, classes=None)
read_audio(path, classes=None)
read_videos(path, classes=None)
read_arrow(path, split=None)
read_parquet(path)
read_lance(path, version=None)
read_csv(path, *, types=None, delimiter=None, encoding=None, decimal=None, skip_rows=None, names=None,
    quote='"', escape=None, date_format=None, null_values=())
read_jsonl(path, *, types=None)
read_json(path, field=None)
read_text(path)
read_numpy(path)
read_tokens(path, length=None, stride=None, dtype=None, offset=None)
read_tar(path)
read_tfrecord(path)
read_recordio(path)
read_hdf5(path, columns=None)
read_zarr(path, columns=None)
from_source(obj)
from_table(table)
from_dataset(obj)
stream(path, **options)
from_iterable(obj)
flat_map(fn)
select(*names)
with_row_index(name="row")
filter(predicate)
take(n_or_indices)
split(*fractions, seed=0)
map(fn, merge=False)
map_batches(fn, merge=False)
load_files(name, template, *, missing="error")
map_image(*steps, column="image", output=None, masks=(), exif=True, mode="RGB", max_pixels=250_000_000,
    device=None, boxes=None, box_format="xyxy", per_box=(), keypoints=None, mask_fill=0)
map_audio(*steps, column="audio", sample_rate=16000, mono=True, start=None, duration=None)
map_video(*steps, column="video", frames=16, stride=1, fps=None, clip="random", start=None)
Trim(seconds)
LogMel(n_mels=80, n_fft=400, hop=160)
unique(column)
encode(values, unknown=None)
stack(name, columns, dtype=None)
fill_null(value_or_dict)
pad(column, length=None, value=0, axis=0, side="right")
ragged(column)
cache(path=None, key=None)
tokenize(tokenizer, column="text", bos=False, eos=True)
pack_tokens(column, length, pad_value=0, overlong="split", method="best_fit", style=None)
zip(datasets, aligned=True)
concat(datasets)
mix(datasets, weights, length=None)
pack(dataset, dst)
Ragged(values, offsets)
Views(*pipelines)
Compose(steps)
Letterbox(size, fill=114)
AspectBuckets(sizes, crop="random")
ToFloat(dtype="float32")
Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), dtype="float32")
Loader(dataset, batch_size, *, shuffle=False, drop_last=False, seed=0, shuffle_window=None,
    fixed_shares=False, weights=None, bucket_by=None, on_error="raise", max_error_rate=0.05, refill=False,
    memory="1GiB", num_workers=None, executor="auto", collate_fn=None, output="torch", device=None,
    rank=None, world_size=None, timeout=None, progress=False, max_tokens=None, group_by=None, order=None,
    steps=None, equal_steps=True)
load_state_dict(state)
"""


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def named_data(tmp_path_factory):
    """A little of everything that the examples open."""
    root, random = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)

    def at(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(at("train/000000.jpg"))
    Image.fromarray(random.integers(0, 3, (48, 64), np.uint8)).save(at("mask.png"))
    photo = at("train/000000.jpg").read_bytes()
    for number in range(16):
        at(f"train/{number:06d}.jpg").write_bytes(photo)
        at(f"photos/{['train', 'val'][number // 12]}/{['cat', 'dog'][number % 2]}/{number}.jpg").write_bytes(
            photo
        )
    for name in ("train2017/0.jpg", "images/train/0.jpg"):
        at(name).write_bytes(photo)
    at("labels/train/0.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    at("annotations/instances_train2017.json").write_text(
        '{"images": [{"id": 1, "file_name": "0.jpg"}], '
        '"annotations": [{"image_id": 1, "category_id": 1, "bbox": [8, 8, 30, 20]}]}'
    )
    at("labels.csv").write_text("id,label\n0,1\n1,0\n")
    at("train.csv").write_text("zip,price\n02134,1.5\n10001,2.5\n")
    at("reviews.csv").write_text("text,stars\nA fine film,5\nToo long,2\n")
    at("squad.json").write_text('{"version": 2, "data": [{"title": "one"}]}')
    at("book.txt").write_text("It was a dark night.\n")
    at("corpus/0.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    at("corpus/1.jsonl.zst").write_bytes(pa.compress(b'{"text": "three"}\n', "zstd", asbytes=True))
    for name in ("code", "prose", "tokens"):
        pq.write_table(pa.table({"input_ids": [[11, 12, 13], [21, 22]] * 2000}), at(f"{name}/0.parquet"))
    pq.write_table(pa.table({"price": [1.5, 2.5]}), at("sales/year=2024/part-0.parquet"))
    pq.write_table(pa.table({"image": [photo], "mask": [at("mask.png").read_bytes()]}), at("scenes.parquet"))
    np.arange(4096, dtype=np.uint16).tofile(at("train.bin"))
    at("records/0.bin").write_bytes(bytes(3073 * 4))
    np.save(at("features/0.npy"), random.random((4, 3)))
    np.savez(at("mnist.npz"), x_train=np.zeros((4, 28, 28), np.uint8), y_train=np.arange(4), y_test=[1])
    return root


def write_for_other_libraries(text):
    """Only for a page that names these, since the imports take seconds."""
    if "saved/food101" in text:
        datasets = pytest.importorskip("datasets")
        features = datasets.Features(label=datasets.ClassLabel(names=["pho", "ramen"]))
        part = datasets.Dataset.from_dict({"label": [0, 1]}, features)
        datasets.DatasetDict(train=part, validation=part).save_to_disk("saved/food101")
    for model in re.findall(r'AutoTokenizer.from_pretrained\("(.*?)"\)', text):
        # A folder of that name is preferred to the Hub.
        Path(model).parent.mkdir(exist_ok=True)
        Path(model).symlink_to(downloaded(model))
    if "scans.h5" in text:
        with pytest.importorskip("h5py").File("scans.h5", "w") as file:
            file["train/x"], file["train/y"] = np.zeros((4, 2)), np.arange(4)
        pytest.importorskip("zarr").save_group("cells.zarr", x=np.zeros((4, 2)))
    if "segments.csv" in text:
        from tests.media.recordings import encoded, noise, write_video

        for label in ("no", "yes"):
            write_video(Path("videos", label, "0.mp4"), 4)
            Path("speech", label).mkdir(parents=True)
            Path("speech", label, "0.wav").write_bytes(encoded(noise(1)))
        Path("segments.csv").write_text("file,offset,seconds\nno/0.wav,0.25,0.5\n")
    if "embeddings.lance" in text:
        vectors = pa.array([[0.0, 1.0]] * 4, pa.list_(pa.float32(), 2))
        pytest.importorskip("lance").write_dataset(pa.table({"vector": vectors}), "embeddings.lance")


def run(tree, page, names):
    """Datasets are lazy, so a row of each one that a statement makes is computed too."""
    for statement in tree.body:
        before = dict(names)
        if isinstance(statement, ast.Expr):
            names["_"] = eval(compile(ast.Expression(statement.value), page, "eval"), names)
        else:
            exec(compile(ast.Module([statement], []), page, "exec"), names)
        for name, value in list(names.items()):
            if isinstance(value, stoker.Dataset) and value is not before.get(name):
                assert next(iter(value), None) is not None, f"{page.name}:{statement.lineno} gives no row"


@each_page([page for page in PAGES if "```python" in text_of(page) and page.name not in TASKS])
def test_a_pages_examples_run_in_order(page, named_data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(named_data, tmp_path / "scratch"))
    text, names = text_of(page), {"__name__": "__main__"}
    write_for_other_libraries(text)
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python")
    try:
        for example in examples:
            # Tracebacks then point into the page.
            tree = ast.parse("\n" * text.count("\n", 0, example.start("code")) + example["code"], page)
            compile(tree, page, "exec")
            if not example["reason"]:
                run(tree, page, names)
    finally:
        for value in names.values():
            if isinstance(value, stoker.Loader):
                value.close()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(sorted({*PAGES, *ROOT.glob("*.md")}))
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text_of(page)))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_the_manuals_index_and_that_to_every_page():
    index = ROOT / "docs" / "README.md"
    assert "(docs/README.md)" in text_of(PAGES[0])
    assert [page.name for page in PAGES[1:] if page != index and f"({page.name})" not in text_of(index)] == []


def exported(module):
    return {name: getattr(module, name) for name in module.__all__}


def public_members(kind):
    return {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
    }


@pytest.mark.parametrize(
    "module", [stoker, stoker.image, stoker.audio, stoker.integrations], ids=lambda one: one.__name__
)
def test_every_public_name_has_a_docstring(module):
    if module is stoker.integrations:
        pytest.importorskip("transformers")
    things = exported(module)
    if module is stoker:
        things["Rows"] = stoker.Dataset.__base__
        things["Report"] = type(stoker.Loader(stoker.from_table({"x": [1]}), 1, output="numpy").report())
    # A dataclass without a docstring is given its signature.
    bare = [name for name, thing in things.items() if (thing.__doc__ or f"{name}(").startswith(f"{name}(")]
    for name, kind in things.items():
        for member in public_members(kind) if inspect.isclass(kind) else ():
            # An override is described by the framework that calls it.
            if not getattr(kind, member).__doc__ and not any(hasattr(b, member) for b in kind.__bases__):
                bare.append(f"{name}.{member}")
    assert bare == []


def signature_of(name):
    owners = (stoker, stoker.image, stoker.audio, stoker.Dataset, stoker.Loader)
    found = (getattr(one, name) for one in owners if name in getattr(one, "__all__", dir(one)))
    if not callable(thing := next(found, None)) or name == "DataLoader":
        return None
    signature = inspect.signature(thing)
    return signature.replace(parameters=[one for one in signature.parameters.values() if one.name != "self"])


@pytest.mark.parametrize("call", re.split(r"\n(?=\w)", CONTRACT.strip()), ids=lambda call: call.split("(")[0])
def test_signatures_keep_the_contract(call):
    name, _, rest = call.partition("(")
    promised = inspect.signature(eval(f"lambda {' '.join(rest[:-1].split())}: None")).parameters
    actual = {one.name: one.replace(annotation=one.empty) for one in signature_of(name).parameters.values()}
    assert {one: actual.get(one) for one in promised} == dict(promised)
    positional = [one for one in promised if promised[one].kind < inspect.Parameter.KEYWORD_ONLY]
    assert list(actual)[: len(positional)] == positional
    if name.startswith("read_"):
        assert {"columns", "storage_options", "cache_dir", "cache_size"} <= set(actual)


@each_page([page for page in PAGES if page.name != "moving.md"])
def test_signatures_in_tables_and_headings_have_the_real_options_and_defaults(page):
    first_cells = re.findall(r"^(?:#+|\|) ([^|\n]*)", FENCED.sub("", text_of(page)), re.M)
    wrong = []
    for name, arguments in re.findall(r"`(?:stoker\.)?(\w+)(\([^`]*\))`", " ".join(first_cells)):
        if (signature := signature_of(name)) is None or "options" in signature.parameters:
            continue
        for keyword in ast.parse(name + arguments, mode="eval").body.keywords:
            real = signature.parameters.get(keyword.arg)
            # A name stands for any value.
            if real is None or not (
                isinstance(keyword.value, ast.Name) or real.default == eval(ast.unparse(keyword.value))
            ):
                wrong.append(f"{name}({ast.unparse(keyword)})")
    assert wrong == []
