import contextlib
import io
import json
import os
import pty
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stoker
from tests.storage.faulty_http import FaultyServer


def first_batch(snippet):
    scope = {}
    exec(snippet.replace("    ...", "    break").replace("shuffle=True", 'output="numpy"'), scope)
    return scope["batch"]


def test_inspect_gives_the_format_rows_blocks_and_types(stoker_command, tmp_path):
    table = pa.table({"n": np.arange(50), "x": np.ones(50, np.float32), "s": ["a"] * 50})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=20)
    facts = stoker_command("inspect", tmp_path, "--json").json
    assert (facts["format"], facts["rows"], facts["blocks"]) == ("parquet", 50, 3)
    assert {c["name"]: c["type"] for c in facts["columns"]} == {"n": "int64", "x": "float32", "s": "string"}
    assert "3, of 10 to 20 rows" in stoker_command("inspect", tmp_path).out


@pytest.mark.parametrize(
    "name",
    [
        "[bold]x[red]",
        'it\'s "q" \\n',
        "a\nb\x1b[2J",
        "é {1..2} *",
        os.fsdecode(b"\xff"),
        ":smile:" + "x" * 120,
    ],
)
def test_the_printed_snippet_runs_whatever_the_path_holds(stoker_command, pets, name):
    (pets / "dog").rename(pets / name)
    result = stoker_command("inspect", pets.rename(pets.with_name(name)))
    assert all(letter.isprintable() for letter in result.out.replace("\n", ""))
    assert name in result.out or not name.isprintable()
    assert first_batch(result.out.partition("To load it:")[2])["image"].shape == (12, 3, 224, 224)


def test_inspect_lists_the_doubts_that_the_reader_warns_of_and_the_option_ends_them(stoker_command, pets):
    (pets / "bird").mkdir()
    with pytest.warns(RuntimeWarning) as caught:
        stoker.read_images(pets)
    (message,) = [str(warning.message).removeprefix("stoker: ") for warning in caught]
    result = stoker_command("inspect", pets)
    assert (result.out + result.err).count(message) == 1
    assert "--classes" in result.out
    (doubt,) = stoker_command("inspect", pets, "--json").json["doubts"]
    assert "bird" in doubt["assumed"]
    assert stoker_command("inspect", pets, "--classes", "cat,dog", "--json").json["doubts"] == []


def test_the_snippet_fills_nulls_pads_lists_and_repeats_the_options(stoker_command, tmp_path):
    rows = [
        {"n": None if n == 3 else n, "ok": None if n else True, "ids": [1] * n, "other": 1} for n in range(5)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    facts = stoker_command("inspect", tmp_path, "--columns", "n,ok,ids", "--type", "n=int16", "--json").json
    batch = first_batch(facts["snippet"])
    assert set(batch) == {"n", "ok", "ids", "ids_length"}
    assert (batch["n"].tolist(), batch["n"].dtype, batch["ids"].shape) == ([0, 1, 2, 0, 4], np.int16, (5, 4))


def test_the_snippet_reaches_into_structs_and_lists(stoker_command, tmp_path):
    rows = [
        {"box": {"id": None, "xs": [1.5]}, "tags": [1, None]},
        {"box": {"id": 7, "xs": []}, "tags": [2, 3]},
    ]
    table = pa.Table.from_pylist(rows).append_column("at", pa.array([None, 5], pa.timestamp("s")))
    pq.write_table(table, tmp_path / "t.parquet")
    batch = first_batch(stoker_command("inspect", tmp_path, "--json").json["snippet"])
    assert (batch["box"]["id"].tolist(), batch["box"]["xs"].tolist()) == ([0, 7], [[1.5], [0]])
    assert batch["tags"].tolist() == [[1, 0], [2, 3]]


def test_secrets_are_not_printed_and_the_snippet_takes_them_from_variables(
    stoker_command, tmp_path, monkeypatch
):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with FaultyServer(tmp_path) as server:
        url = server.url("t.csv") + "?sig=hunter2"
        result = stoker_command("inspect", url)
        monkeypatch.setenv("DATA_URL", url)
        assert first_batch(result.out.partition("To load it:")[2])["b"].tolist() == [2]
    local = stoker_command("inspect", tmp_path, "--storage-option", "secret_access_key=hunter2")
    assert 'os.environ["SECRET_ACCESS_KEY"]' in local.out
    assert "hunter2" not in result.out + result.err + local.out + local.err


def test_check_lists_exactly_the_bad_images(stoker_command, pets):
    assert stoker_command("check", pets).status == 0
    cut = pets / "cat" / "02.jpg"
    cut.write_bytes(cut.read_bytes()[:-300])
    (pets / "dog" / "[red]\x1b.jpg").write_text("<html>")
    result = stoker_command("check", pets, "--json")
    assert (result.status, result.json["rows"], result.json["bad_rows"]) == (1, 13, 2)
    assert [error["place"] for error in result.json["errors"]] == [str(cut), rf"{pets}/dog/[red]\x1b.jpg"]
    printed = stoker_command("check", pets)
    assert r"dog/[red]\x1b.jpg" in printed.out
    assert "HTML page" in printed.out
    assert printed.err == ""


def test_check_lists_more_bad_rows_than_a_report_keeps_and_counts_nulls(stoker_command, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "1,2\n1,\n" * 3000 + "1,2,3\n" * 1200)
    facts = stoker_command("check", tmp_path, "--json").json
    assert (facts["bad_rows"], facts["nulls"]) == (1200, {"b": 3000})
    assert facts["errors"][0]["place"].endswith("line 6002")


def test_check_counts_nulls_of_every_type_and_says_what_each_becomes(stoker_command, tmp_path):
    columns = {
        "float": [1.0, None, float("nan"), None],
        "floats": [[1.0, None], [1.0, 2.0], None, [None, None]],
        "text": ["a", None, "b", "c"],
        "whole": [1, 2, 3, None],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    nulls = stoker_command("check", tmp_path, "--json").json["nulls"]
    assert nulls == {"float": 2, "floats": 3, "text": 1, "whole": 1}
    printed = " ".join(stoker_command("check", tmp_path).out.split())
    assert '"float" has a null in 2 rows, which is NaN' in printed
    assert '"whole" has a null in 1 row, which a tensor of its type cannot hold' in printed


def test_check_names_a_bad_block_once(stoker_command, tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"n": np.arange(3000)}), path, row_group_size=1000, use_dictionary=False)
    start = pq.read_metadata(path).row_group(1).column(0).data_page_offset
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 64)
    [error] = stoker_command("check", path, "--json").json["errors"]
    assert (error["row"], error["rows"]) == (1000, 1000)


def test_a_sample_needs_one_image_of_any_kind(stoker_command, tmp_path):
    with tarfile.open(tmp_path / "s.tar", "w") as shard:
        for name in ("a.jpg", "b.png", "c.txt"):
            Image.new("RGB", (9, 9)).save(data := io.BytesIO(), "PNG")
            member, content = tarfile.TarInfo(name), b"words" if name == "c.txt" else data.getvalue()
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    assert [error["row"] for error in stoker_command("check", tmp_path, "--json").json["errors"]] == [2]
    assert "--columns 'image=jpg;png'" in stoker_command("inspect", tmp_path).out
    facts = stoker_command("inspect", tmp_path, "--columns", "image=jpg;png", "--json").json
    assert [column["name"] for column in facts["columns"]] == ["image"]


def test_show_writes_the_datasets_sheet(stoker_command, pets, tmp_path):
    assert stoker_command("show", pets, "-o", tmp_path / "grid.png", "-n", 6, "--seed", 3).status == 0
    with Image.open(tmp_path / "grid.png") as sheet:
        assert sheet.tobytes() == stoker.read(pets).show(rows=6, seed=3).tobytes()


def test_bench_reports_on_the_data(stoker_command, pets, tmp_path):
    arguments = ("bench", pets, "--seconds", 0, "-b", 3, "--size", 16)
    facts = stoker_command(*arguments, "--json", "--trace", tmp_path / "t.json").json
    assert facts["report"]["rows"] == 12
    assert any(name.startswith("map_image") for name in facts["report"]["stages"])
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert "Bottleneck: training" in stoker_command(*arguments, "--step-ms", 200).out


def test_pack_keeps_the_bytes_and_never_overwrites_unasked(stoker_command, pets, tmp_path):
    shards = tmp_path / "shards"
    assert stoker_command("pack", pets, shards, "--json").json["rows"] == 12
    assert {row["image"] for row in stoker.read(shards)} == {f.read_bytes() for f in pets.glob("*/*")}
    refused = stoker_command("pack", pets, shards, "--max-side", 32)
    assert (refused.status, "--overwrite" in refused.err) == (1, True)
    assert stoker_command("pack", pets, shards, "--max-side", 32, "--overwrite").status == 0
    assert stoker.read(shards).map_image()[0]["image"].shape == (3, 24, 32)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("inspect", "{pets}/[/]none"), 1, "[/]none"),
        (("inspect", "{pets}", "--split", "train"), 1, "--split does not apply"),
        (("inspect", "{pets}", "--storage-option", "oops"), 1, "equals sign"),
        (("check", "{pets}", "--columns", "imgae"), 1, 'Did you mean "image"'),
        (("show", "{pets}", "-o", "{pets}/none/grid.png"), 1, "No such file"),
        (("bench", "{pets}", "--memory", "lots"), 1, "not a size"),
        (("bench", "{pets}", "--[/]bogus"), 2, "No such option"),
        (("pack", "{pets}"), 2, "Missing argument"),
    ],
)
def test_a_failure_is_a_message_and_a_status(stoker_command, pets, arguments, status, words):
    result = stoker_command(*(argument.format(pets=pets) for argument in arguments))
    assert (result.status, result.out) == (status, "")
    assert words in result.err
    assert "Traceback" not in result.err


def test_info_gives_the_versions_in_use(stoker_command):
    facts = stoker_command("info", "--json").json
    assert (facts["versions"]["numpy"], facts["versions"]["pyarrow"]) == (np.__version__, pa.__version__)
    assert f"numpy {np.__version__}" in stoker_command("info").out


def test_a_terminal_gets_a_bar_and_no_command_imports_torch(pets):
    script = f"""
import runpy, sys
for command in (["check"], ["inspect"], ["bench", "--seconds", "0"], ["show", "-o", {str(pets / "g.png")!r}]):
    sys.argv = ["stoker", *command, {str(pets / "cat")!r}]
    try:
        runpy.run_module("stoker", run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
assert "torch" not in sys.modules
"""
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=terminal, stderr=terminal, env=environment
    ) as child:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert child.returncode == 0, shown.decode()
    assert b"Checking" in shown
