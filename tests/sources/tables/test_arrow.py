import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import stoker
from stoker.core.errors import ConfigError, DataError
from stoker.sources.tables import arrow
from stoker.sources.tables.arrow_messages import INDEX_VERSION, build_index
from stoker.storage import open_file
from tests.sources.tables.reading import GOLDEN, LOCAL, check_source, every_type, read_rows, table_values


def write(path, table, rows=None, stream=False, **options):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def opened(path, columns=None, split=None):
    return arrow.open_arrow(path, split, columns, LOCAL)


def blobs(count, size=20_000, seed=0):
    random = np.random.default_rng(seed)
    return [random.bytes(size + number) for number in range(count)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lz4"},
        {"compression": "zstd"},
        {"use_legacy_format": True, "metadata_version": pa.MetadataVersion.V4},
    ],
)
def test_every_type_reads_as_it_was_written(tmp_path, stream, options):
    table = every_type()
    if "metadata_version" in options:
        table = table.drop_columns("runs")
    source = opened(write(tmp_path / "a.arrow", table, 37, stream, **options))
    assert not source.direct
    check_source(source, table_values(table))


def test_every_type_reads_in_any_order_from_several_files_of_large_rows(tmp_path):
    tables = [every_type(40, seed).append_column("blob", pa.array(blobs(40, seed=seed))) for seed in range(3)]
    for number, table in enumerate(tables):
        write(tmp_path / f"{number}.arrow", table.select(table.schema.names[:: -1 if number == 1 else 1]), 11)
    source = opened(tmp_path)
    assert source.direct
    check_source(source, table_values(pa.concat_tables(tables)))
    check_source(pickle.loads(pickle.dumps(source)), table_values(pa.concat_tables(tables)))
    assert source.place(85) == f"{tmp_path}/2.arrow, row 5"


def test_the_public_files_read_as_in_pyarrow(public_data):
    paths = [path for path in (public_data / "arrow").iterdir() if path.suffix != ".txt"]
    assert len(paths) > 40
    for path in paths:
        if "duplicate_fieldnames" in path.name:
            with pytest.raises(DataError, match=r'2 columns are called "ints" \(int8, int32\)'):
                opened(path)
            continue
        table = (pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file)(path).read_all()
        if "union" in path.name:
            with pytest.raises(DataError, match='2 columns are called "sparse"'):
                opened(path)
            continue
        if "interval" in path.name:
            # pyarrow has no Python values for the two older kinds of interval.
            table = table.select([field.name for field in table.schema if "interval" not in str(field.type)])
        check_source(opened(path, table.schema.names), table_values(table))


def test_a_large_row_costs_one_read_of_its_own_bytes(tmp_path, fetched):
    images = [{"bytes": data, "path": f"{'long/' * 9}.jpg"} for data in blobs(200)]
    source = opened(write(tmp_path / "a.arrow", pa.table({"image": images, "label": range(200)}), 50, True))
    read_rows(source, [0, 50, 100, 150])
    fetched.clear()
    rows = [199, 3, 77, 3, 120]
    assert read_rows(source, rows) == {"image": [images[row]["bytes"] for row in rows], "label": rows}
    assert fetched == [sum(len(images[row]["bytes"]) for row in rows)]


def test_only_the_rows_and_columns_asked_for_are_read_from_a_huge_batch(tmp_path, fetched):
    numbers = np.arange(1_500_000)
    source = opened(write(tmp_path / "a.arrow", pa.table({"a": numbers, "b": -numbers})))
    assert source.blocks.max() * source.row_bytes < 5 << 20
    fetched.clear()
    assert read_rows(source, range(700_000, 700_100), ["b"]) == {"b": list(range(-700_000, -700_100, -1))}
    assert sum(fetched) == 800


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_a_huge_compressed_batch_is_streamed_once(tmp_path, monkeypatch, fetched, compression):
    monkeypatch.setattr(arrow, "_MOST_AT_ONCE", 1000)
    monkeypatch.setattr("stoker.sources.tables.cursors.STEP_BYTES", 95_000)
    table = every_type(300).append_column("blob", pa.array(blobs(300, 3000)))
    path = write(tmp_path / "a.arrow", table, compression=compression)
    source = opened(path)
    fetched.clear()
    pieces = [read_rows(source, range(start, start + 30)) for start in range(0, 300, 30)]
    assert {name: [v for piece in pieces for v in piece[name]] for name in pieces[0]} == table_values(table)
    assert sum(fetched) < 1.1 * path.stat().st_size
    assert max(fetched) < 120_000
    assert read_rows(source, [7, 250]) == table_values(pa.concat_tables([table[7:8], table[250:251]]))


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_may_change_between_batches(tmp_path, deltas):
    words = [["a", "b"], ["a", "b", "c"], ["z", None, "y"], ["z", None, "y", "x"]]
    chunks = [pa.DictionaryArray.from_arrays([len(some) - 1, 0, None, 1], some) for some in words]
    table = pa.table({"word": pa.chunked_array(chunks)})
    path = write(tmp_path / "a.arrows", table, stream=True, emit_dictionary_deltas=deltas)
    check_source(opened(path), table_values(table))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_row_bytes_is_the_decoded_size(tmp_path, compression):
    text = pa.array(["x" * 1000, "y" * 1000] * 500)
    table = pa.table({"text": text if compression else text.dictionary_encode(), "n": range(1000)})
    source = opened(write(tmp_path / "a.arrow", table, compression=compression))
    assert source.row_bytes == pytest.approx(1016, rel=0.02)
    assert source.bytes_per_row(["n"]) == 8


def test_threads_may_read_one_source_at_once(tmp_path):
    data = blobs(120)
    source = opened(write(tmp_path / "a.arrow", pa.table({"data": data}), 7))
    wanted = np.random.default_rng(0).integers(0, 120, (60, 9))
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda rows: read_rows(source, rows)["data"], wanted))
    assert found == [[data[row] for row in rows] for rows in wanted]


def test_the_fingerprint_follows_the_data_and_the_cache_key_its_place(tmp_path):
    a = opened(write(tmp_path / "a.arrow", pa.table({"n": [1, 2, 3]})))
    copy = opened(shutil.copy(tmp_path / "a.arrow", tmp_path / "copy.arrow"))
    other = opened(write(tmp_path / "b.arrow", pa.table({"n": [1, 2, 4]})))
    assert a.fingerprint == copy.fingerprint != other.fingerprint
    assert a.cache_key() != copy.cache_key()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_file_cut_short_is_never_read_in_silence(tmp_path, stream):
    path = write(tmp_path / "a.arrow", pa.table({"n": range(40)}), 10, stream)
    data = path.read_bytes()
    for size in range(1, len(data), 4 if stream else 23):
        path.write_bytes(data[: size + 3 * stream])
        if size + 3 * stream < len(data):
            with pytest.raises((DataError, RuntimeWarning), match=r"a\.arrow"):
                stoker.read_arrow(path)


@pytest.mark.filterwarnings("ignore:stoker")
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_damage_gives_an_error_with_the_place_or_sound_arrays(tmp_path, compression):
    path = write(tmp_path / "a.arrow", every_type(20).drop_columns("time"), 12, True, compression=compression)
    data, random, failures = path.read_bytes(), np.random.default_rng(0), []
    for _ in range(40):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(0, len(data), 3)] = random.choice([0, 1, 127, 255], 3)
        path.write_bytes(damaged)
        try:
            read_rows(opened(path))
        except DataError as error:
            failures.append(str(error))
    assert len(failures) > 10
    assert all("a.arrow" in failure for failure in failures)


def test_junk_and_empty_files_are_ignored(tmp_path):
    write(tmp_path / "b.arrow", pa.table({"n": [1]}))
    write(tmp_path / "c", pa.table({"n": [2]}))
    write(tmp_path / "a.arrow", pa.table({"n": pa.array([], pa.string())}))
    for name, text in {"empty.arrow": "", "_SUCCESS": "", "README": "About", "notes.md": "x"}.items():
        (tmp_path / name).write_text(text)
    assert read_rows(opened(tmp_path)) == {"n": [1, 2]}


def test_the_cached_index_keeps_its_format():
    golden = json.loads((GOLDEN / "arrow-index.json").read_text())
    index = build_index(open_file(GOLDEN / "small.arrows", LOCAL))
    index = {
        key: value.hex() if key == "schema" else np.asarray(value).tolist() for key, value in index.items()
    }
    assert {"version": INDEX_VERSION, **index} == golden


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    )
    images = [{"bytes": data, "path": None} for data in blobs(30)]
    train = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 1] * 10}, features)
    folder = tmp_path_factory.mktemp("saved")
    splits = datasets.DatasetDict(train=train, test=train.select([4, 2]))
    splits.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    return folder, [image["bytes"] for image in images]


def test_a_saved_hugging_face_folder_gives_bytes_and_classes(saved):
    folder, images = saved
    for source in (opened(folder, split="train"), opened(folder / "train")):
        assert (source.direct, source.classes) == (True, ["cat", "dog"])
        check_source(source, {"image": images, "label": [0, 1, 1] * 10})
    assert read_rows(opened(folder, ["image"], "test")) == {"image": [images[4], images[2]]}


def test_splits_are_never_mixed_or_guessed(saved, tmp_path):
    with pytest.raises(ConfigError, match=r'several splits.*"train", "test"'):
        opened(saved[0])
    with pytest.raises(ConfigError, match=r'no split "val".*"train", "test"'):
        opened(saved[0], split="val")
    with pytest.raises(ConfigError, match="Leave split= out"):
        opened(saved[0] / "train", split="test")
    with pytest.raises(ConfigError, match="split= needs"):
        opened(write(tmp_path / "a.arrow", pa.table({"n": [1]})), split="train")


def test_the_state_file_gives_the_files_and_their_order(saved, tmp_path):
    folder, images = shutil.copytree(saved[0] / "train", tmp_path / "train"), saved[1]
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"].reverse()
    (folder / "state.json").write_text(json.dumps(state))
    write(folder / "cache-1234.arrow", pa.table({"indices": [1]}))
    assert read_rows(opened(folder))["image"] == images[20:] + images[10:20] + images[:10]
    (folder / state["_data_files"][1]["filename"]).unlink()
    with pytest.raises(DataError, match="00001-of-00003"):
        opened(folder)


def test_an_image_without_bytes_is_read_from_its_path(tmp_path):
    (tmp_path / "near.jpg").write_bytes(b"near")
    (tmp_path / "far.jpg").write_bytes(b"far")
    pairs = [(None, "near.jpg"), (b"own", "x"), (None, "gone.jpg"), (None, str(tmp_path / "far.jpg"))]
    images = [{"bytes": data, "path": path} for data, path in pairs] + [None]
    source = opened(write(tmp_path / "a.arrow", pa.table({"image": images})))
    stored = source.read(0, np.array([4, 3, 2, 1, 0]), ["image"])
    assert stored.columns["image"].take([0, 1, 3, 4]).to_pylist() == [None, b"far", b"own", b"near"]
    assert list(stored.faults) == [2]
    assert "gone.jpg" in str(stored.faults[2])


def test_files_that_number_the_classes_differently_are_refused(tmp_path):
    for name, classes in {"a": ["cat", "dog"], "b": ["dog", "cat"]}.items():
        info = {"info": {"features": {"label": {"_type": "ClassLabel", "names": classes}}}}
        write(
            tmp_path / f"{name}.arrow", pa.table({"label": [0]}, metadata={"huggingface": json.dumps(info)})
        )
    with pytest.raises(DataError, match=r"a\.arrow but.*b\.arrow"):
        opened(tmp_path)


def test_what_polars_writes_is_read(tmp_path):
    polars = pytest.importorskip("polars")
    words = [f"a word that is long enough {number % 7}" for number in range(500)]
    frame = polars.DataFrame({"text": words, "kind": polars.Series(words, dtype=polars.Categorical)})
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    frame.write_ipc(tmp_path / "a.arrow", compression="zstd")
    frame.write_ipc_stream(tmp_path / "b.arrows")
    for name in ("a.arrow", "b.arrows"):
        check_source(opened(tmp_path / name), frame.to_dict(as_series=False))
