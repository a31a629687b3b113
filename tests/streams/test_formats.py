"""`stoker.stream` gives what the readers give, and names what is broken."""

import bz2
import gzip
import json
import lzma
import random

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.sources.shards.writers import tar_bytes, tfrecord_bytes
from tests.storage.faulty_http import FaultyServer
from tests.streams.corpora import corpus, jsonl, loader, ranks, values, write

TEXTS = [f'line {n}, "é" {"x" * (n % 9)}' for n in range(60)]


def _tfrecord(rows):
    def field(tag, data):
        return bytes([tag, len(data)]) + data

    def feature(name, kind, content):
        return field(0x0A, field(0x0A, name) + field(0x12, field(kind, field(0x0A, content))))

    features = (
        b"".join(
            feature(name.encode(), 0x1A if isinstance(v, list) else 0x0A, bytes(v)) for name, v in row.items()
        )
        for row in rows
    )
    return tfrecord_bytes(bytes([0x0A, len(each)]) + each for each in features)


def _file(kind, rows, scratch):
    table = pa.table({"id": rows, "text": [TEXTS[n] for n in rows]})
    if kind == "parquet":
        pq.write_table(table, scratch, row_group_size=7)
    elif kind == "arrow":
        pyarrow.feather.write_feather(table, scratch, chunksize=7)
    elif kind == "tfrecord":
        return _tfrecord({"id": [n], "text": TEXTS[n].encode()} for n in rows)
    elif kind == "tar":
        members = ((f"{n}.cls", b"%d" % n, f"{n}.txt", TEXTS[n].encode()) for n in rows)
        return tar_bytes(pair for each in members for pair in (each[:2], each[2:]))
    elif kind == "csv":
        return "".join(["id,text\r\n", *(f'{n},"two\nlines, ""{n}"""\r\n' for n in rows)]).encode()
    else:
        return "".join(
            f"{json.dumps(row) if kind == 'jsonl' else row['text']}\n" for row in table.to_pylist()
        ).encode()
    return scratch.read_bytes()


CODECS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": bytes}
CASES = [
    (kind, codec) for kind in ("jsonl", "csv", "txt", "tar", "tfrecord") for codec in ("", ".gz", ".zst")
]
CASES += [("jsonl", ".bz2"), ("jsonl", ".xz"), ("parquet", ""), ("arrow", "")]


def _folder(tmp_path, kind, codec):
    for index, rows in enumerate((range(35), range(35, 60))):
        data = _file(kind, list(rows), tmp_path / "scratch")
        write(
            tmp_path / "data" / f"lang=l{index}" / f"p.{kind}{codec}",
            data if codec == ".gz" else CODECS[codec](data),
        )
    return tmp_path / "data"


@pytest.mark.parametrize(("kind", "codec"), CASES)
def test_a_stream_has_the_rows_of_its_reader_and_writes_nothing(tmp_path, cache_home, kind, codec):
    stream = stoker.stream(folder := _folder(tmp_path, kind, codec))
    rows = list(stream)
    job = ranks(stream, 4, 3, shuffle=True, shuffle_window=6, collate_fn=list)
    shared = [row for rank in job for batch in rank for row in batch]
    assert not list(cache_home.iterdir())
    expected = list((stoker.read_text if kind == "txt" else stoker.read)(folder))
    assert len(expected) == 60
    assert rows == expected
    assert sorted(map(repr, shared)) == sorted(map(repr, expected))


@pytest.mark.parametrize(("kind", "codec"), [("jsonl", ""), ("jsonl", ".zst"), ("parquet", ""), ("tar", "")])
def test_remote_files_are_streamed_alike(tmp_path, cache_home, kind, codec):
    folder = _folder(tmp_path, kind, codec)
    with FaultyServer(folder) as server:
        urls = [server.url(f"lang=l{index}/p.{kind}{codec}") for index in range(2)]
        made = [
            loader(stoker.stream(path), 8, shuffle_window=9, collate_fn=list, num_workers=2)
            for path in (urls, folder)
        ]
        assert list(made[0]) == list(made[1])
    assert [folder.name for folder in cache_home.iterdir()] == ["indexes"] * (kind == "parquet")


@given(
    st.lists(st.text("ab é\t", max_size=9), min_size=1, max_size=30),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(1, 5),
)
def test_a_text_can_be_entered_at_any_byte(tmp_path_factory, lines, end, encoding, window):
    lines = ["the first of some lines", *lines, "the last"]
    path = write(tmp_path_factory.mktemp("text") / "a.txt", end.join(lines).encode(encoding))
    write(path.with_name("empty.txt"), b"")
    job = ranks(stoker.stream(path.parent), 4, 2, shuffle=True, shuffle_window=window)
    assert sorted(line for rank in job for batch in rank for line in batch["text"]) == sorted(lines)


def test_options_are_those_of_the_reader(tmp_path):
    path = write(tmp_path / "a.csv", b"007;1,5\n010;2,5\n")
    stream = stoker.stream(path, names=["zip", "x"], delimiter=";", decimal=",", types={"zip": "string"})
    assert list(stream) == [{"zip": "007", "x": 1.5}, {"zip": "010", "x": 2.5}]
    with pytest.raises(stoker.ConfigError, match='no option "field"'):
        stoker.stream(write(tmp_path / "a.tar", tar_bytes([("a.txt", b"a")])), field="x")
    np.save(tmp_path / "a.npy", np.arange(3))
    with pytest.raises(stoker.ConfigError, match=r"read\(\.\.\.\)\.stream"):
        stoker.stream(tmp_path / "a.npy")


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "tfrecord"])
def test_a_later_conflict_in_a_column_that_is_used_names_types(tmp_path, kind):
    for name, (number, x) in {"a": (0, 5), "b": (1, 2.5)}.items():
        path = tmp_path / f"{name}.{kind}"
        if kind == "parquet":
            pq.write_table(pa.table({"id": [number], "x": [x]}), path)
        elif kind == "tfrecord":
            write(path, _tfrecord([{"id": [number], "x": [5] * (number + 1)}]))
        else:
            path.write_text(f"id,x\n{number},{x}\n" if kind == "csv" else json.dumps({"id": number, "x": x}))
    with pytest.raises(stoker.DataError, match=rf"b\.{kind}.*types="):
        list(loader(stoker.stream(tmp_path), 1))
    assert values(loader(stoker.stream(tmp_path).select("id"), 1)) == [0, 1]
    given, expected = ("list", [[5], [5, 5]]) if kind == "tfrecord" else ("float64", [5, 2.5])
    assert values(loader(stoker.stream(tmp_path, types={"x": given}), 1), "x") == expected


@pytest.mark.parametrize(
    ("first", "later"),
    [("", "late"), ("5", "007"), ("5", " -01"), ("5", "0x1F"), ("0.5", "007"), ("0.5", "9007199254740993")],
)
def test_no_later_cell_of_a_csv_is_changed_in_silence(tmp_path, first, later):
    (tmp_path / "a.csv").write_text(f"id,x\n0,{first}\n")
    (tmp_path / "b.csv").write_text(f"id,x\n1,{first}\nbroken\n2,{later}\n3,NA\n")
    skipping = loader(stoker.stream(tmp_path), 9, on_error="skip", collate_fn=list)
    assert [row["id"] for batch in skipping for row in batch] == [0, 1, 3]
    error = skipping.report().errors[-1]
    assert error.place.endswith("b.csv, line 4")
    assert f'"{later.strip()}"' in error.cause
    assert "types=" in error.cause
    assert values(loader(stoker.stream(tmp_path).select("id"), 9, on_error="skip")) == [0, 1, 2, 3]
    as_text = loader(stoker.stream(tmp_path, types={"x": "string"}), 9, on_error="skip")
    assert list(next(iter(as_text))["x"]) == [first, first, later, "NA"]


def test_later_numbers_that_only_look_like_codes_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text("n,x,note\n1,0.5,a\n")
    (tmp_path / "b.csv").write_text("n,x,note\n0,1e-05,007\n9007199254740993,9007199254740992,b\n")
    rows = [tuple(row.values()) for row in stoker.stream(tmp_path)]
    assert rows == [(1, 0.5, "a"), (0, 1e-5, "007"), (2**53 + 1, 2.0**53, "b")]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]])
def test_no_later_integer_of_json_is_rounded_in_silence(tmp_path, wrap):
    jsonl(tmp_path / "a.jsonl", [{"x": wrap(0.5)}])
    jsonl(tmp_path / "b.jsonl", [{"x": wrap(1e300)}, {"x": wrap(2**53 + 1)}])
    with pytest.raises(stoker.DataError, match=r"b\.jsonl, line 2.*types="):
        list(stoker.stream(tmp_path))


def test_no_later_image_of_another_format_is_lost_in_silence(tmp_path):
    write(tmp_path / "a.tar", tar_bytes([("a.jpg", b"one"), ("a.cls", b"1")]))
    write(tmp_path / "b.tar", tar_bytes([("b.png", b"two"), ("b.cls", b"2"), ("c.cls", b"3")]))
    with pytest.raises(stoker.DataError, match=r'b\.tar, sample "b".*"jpg;png"'):
        list(stoker.stream(tmp_path))
    assert values(loader(stoker.stream(tmp_path).select("cls"), 3), "cls") == [1, 2, 3]
    either = stoker.stream(tmp_path, columns={"image": "jpg;png"})
    assert [row["image"] for row in either] == [b"one", b"two", None]


def test_no_key_of_a_later_object_is_lost_in_silence(tmp_path):
    chats = [[{"role": "user"}], [{"role": "tool", "name": "sum"}]]
    jsonl(tmp_path / "a.jsonl", [{"chat": chats[0], "meta": {"a": 1}}])
    jsonl(tmp_path / "b.jsonl", [{"chat": chats[1], "meta": {"a": 1, "b": 2}, "late": 3}])
    assert [row["chat"] for row in stoker.stream(tmp_path).select("chat")] == chats
    with pytest.raises(stoker.DataError, match=r'b\.jsonl, line 1: column "meta"'):
        list(stoker.stream(tmp_path))
    late = stoker.stream(tmp_path, columns=["late"], types={"late": "int32"}).fill_null(0)
    assert values(loader(late, 2), "late") == [0, 3]


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_a_broken_line_is_named_or_skipped_and_counted_once(tmp_path, suffix):
    lines = [b'{"id": %d}\n' % n for n in range(200)]
    lines[130], lines[131], lines[199] = b'{"id": \n', b'{"id": "\xff"}\n', b'{"id": null}'
    stream, seen = stoker.stream(write(tmp_path / f"a{suffix}", b"".join(lines)), types={"id": "int64"}), []
    with pytest.raises(stoker.DataError, match=rf"a\{suffix}, line 131: the row is not valid JSON"):  # noqa: PT012
        for batch in loader(stream, 10, shuffle_window=32, num_workers=2):
            seen += values([batch])
    assert seen == list(range(130))
    job = ranks(stream, 10, 3, shuffle=True, shuffle_window=32, on_error="skip")
    assert sorted(row for rank in job for row in values(rank)) == [*range(130), *range(132, 199)]
    places = sorted(error.place.rpartition(", ")[2] for rank in job for error in rank.report().errors)
    assert places == ["line 131", "line 132", "line 200"]
    for rank in ranks(stream, 10, 3, on_error="skip", steps=30):
        assert [len(batch["id"]) for batch in rank] == [10] * 30


@pytest.mark.parametrize(
    ("kind", "codec"), [("jsonl", ".gz"), ("jsonl", ".zst"), ("tar", ""), ("tfrecord", ""), ("parquet", "")]
)
@pytest.mark.parametrize("index", [0, 1])
def test_a_truncated_shard_is_named_or_skipped_and_counted(tmp_path, kind, codec, index):
    folder = _folder(tmp_path, kind, codec)
    whole = [repr(row) for row in stoker.stream(folder)]
    path = folder / f"lang=l{index}" / f"p.{kind}{codec}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 5 // 8 + 3])
    with pytest.raises(stoker.DataError, match=f"l{index}/p.{kind}.*cut short") as raised:
        list(loader(stoker.stream(folder), 4, collate_fn=list))
    assert str(raised.value).count(str(path)) == 1
    skipping = loader(stoker.stream(folder), 4, on_error="skip", collate_fn=list)
    rows = {repr(row) for batch in skipping for row in batch}
    assert set(whole[:35] if index else whole[35:]) <= rows < set(whole)
    assert [error.place for error in skipping.report().errors] == [str(path)]
    for rank in ranks(stoker.stream(folder), 4, 2, on_error="skip", steps=20, collate_fn=list):
        assert list(map(len, rank)) == [4] * 20


def test_the_lines_before_the_damage_still_come(tmp_path):
    draw = random.Random(0)
    path = jsonl(tmp_path / "a.jsonl.gz", ({"id": n, "text": draw.randbytes(40).hex()} for n in range(3000)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    rows = values(skipping := loader(stoker.stream(path), 100, on_error="skip"))
    assert rows == list(range(len(rows)))
    assert (len(rows) > 1200, skipping.report().skipped) == (True, 1)


def test_too_many_bad_rows_end_the_loop(tmp_path):
    write(tmp_path / "a.jsonl", b'{"id": 1}\n' + b"oops\n" * 500)
    with pytest.raises(stoker.DataError, match="max_error_rate"):
        list(loader(stoker.stream(tmp_path), 4, on_error="skip"))


def test_a_tar_whose_samples_are_scattered_is_refused(tmp_path):
    path = write(
        tmp_path / "a.tar", tar_bytes([("a.cls", b"1"), ("b.cls", b"2"), ("a.txt", b"x"), ("b.txt", b"y")])
    )
    with pytest.raises(stoker.DataError, match="do not lie together"):
        list(stoker.stream(path))


def test_the_first_batch_of_many_shards_opens_few_of_them(tmp_path, cache_home):
    first = corpus(tmp_path, [1500], ".jsonl.zst") / "part-0000.jsonl.zst"
    for index in range(1, 5000):
        (tmp_path / f"part-{index:04}.jsonl.zst").hardlink_to(first)
    calls = []
    stream = stoker.stream(tmp_path).flat_map(lambda row: calls.append(1) or [{"id": row["id"]}])
    assert len(values([next(iter(loader(stream, 8, shuffle=True, shuffle_window=4000)))])) == 8
    assert len(calls) < 8000
    assert not list(cache_home.iterdir())


@pytest.mark.parametrize("opened", [stoker.read, stoker.stream])
def test_a_file_may_start_with_many_broken_lines(tmp_path, opened):
    path = write(tmp_path / "a.jsonl", b"{oops}\n" * 40 + b'{"id": 1}\n' * 60)
    assert values(loader(opened(path), 10, on_error="skip", max_error_rate=1)) == [1] * 60
