import math
import os
import pickle
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from benchmarks import publish
from benchmarks.catalogue import BENCHMARKS
from benchmarks.harness import agreement, turns
from benchmarks.harness.agreement import Disagreement, Record
from benchmarks.harness.memory import Peak
from benchmarks.harness.process import ROOT, Failure, Process, apart
from benchmarks.harness.race import race
from benchmarks.harness.workload import Check, Contender, Data, Settings, Target, Unavailable, Workload, peer
from benchmarks.workloads.slow_server import serving
from tests.benchmarks import contenders

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")

CHECK = Check("id", contenders.square_of, agreement.equal)


def test_a_contender_that_disagrees_gets_no_figure_on_the_published_page(tmp_path):
    workload = Workload(
        "squares",
        "Squares numbers",
        lambda settings: Data(tmp_path / "none", 100, "100 numbers", 1),
        (
            Contender("Stoker", contenders.squares, ()),
            peer("right", contenders.squares),
            peer("wrong", partial(contenders.squares, wrong=42)),
        ),
        CHECK,
        (Target(1e-6, ("right",)), Target(1e6, ("right",)), Target(1, ("right", "wrong"))),
    )
    result = race(workload, Settings(tmp_path, cores=1, runs=3, seconds=0.1))
    _, right, wrong = result["contenders"]
    assert (len(right["rates"]), right["compared"]) == (3, 100)
    assert (wrong["rates"], wrong["failed"]) == ([], "1 of 100 rows differ")

    page = tmp_path / "performance.md"
    page.write_text(f"before\n{publish.START}\nstale\n{publish.END}\nafter")
    publish.publish([{"name": "squares", "job": workload.job, "machine": "a machine", **result}], page)
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("before", "after")
    assert "stale" not in lines
    verdicts = [line.split("|")[-2].strip() for line in lines if line.startswith("| squares")]
    assert verdicts == ["met", "MISSED", "not run"]
    assert "right, " in page.with_suffix(".svg").read_text()


def test_publishing_one_result_keeps_the_other_figures(tmp_path):
    published = (ROOT / "docs" / "performance.md").read_text()
    (page := tmp_path / "performance.md").write_text(published)
    publish.publish([{"name": "tiny", "job": "A job", "machine": "a machine", "skipped": "no data"}], page)
    tiny = published[published.index("### tiny") :].split("\n### ")[0].splitlines()
    lost = set(published.splitlines()) - set(page.read_text().splitlines())
    assert [line for line in lost - set(tiny) if not line.startswith(("| tiny |", "Measured on"))] == []
    assert "A job. Not run: no data." in page.read_text()
    assert "| tiny |" not in page.read_text()
    assert "Petastorm" not in (chart := page.with_suffix(".svg").read_text())
    assert "hand-written loop" in chart


def test_the_readme_repeats_the_published_figures(tmp_path):
    readme = (ROOT / "README.md").read_text()
    (copy := tmp_path / "README.md").write_text(readme.replace("images/s", "stale"))
    publish.write_headlines(ROOT / "docs" / "performance.md", copy)
    assert copy.read_text() == readme


def test_workers_do_nothing_between_turns(tmp_path):
    file = tmp_path / "work"
    file.touch()
    with closing(Process(tmp_path)) as process:
        process.turn(contenders.start_a_busy_worker, file)
        _, worker = process.family()
        time.sleep(0.1)
        size = file.stat().st_size
        time.sleep(0.2)
        assert (file.stat().st_size, worker.status()) == (size, "stopped")
        process.turn(contenders.wait_for_more, file, size)


def test_memory_includes_workers(tmp_path):
    with closing(Process(tmp_path)) as process:
        process.turn(turns.load, ())
        peak = Peak(process)
        process.turn(contenders.start_a_large_worker, 100_000_000)
        peak.sample()
    assert 90 < peak.megabytes < 140


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ((os._exit, 1), Failure, "died"),
        ((int, "x"), Failure, "ValueError"),
        ((turns.load, ("no_such_peer",)), Unavailable, "no_such_peer is not installed"),
    ],
)
def test_what_goes_wrong_in_a_process_is_reported(tmp_path, call, error, message):
    with pytest.raises(error, match=message):
        apart(tmp_path, *call)


def test_runs_take_up_where_the_last_one_stopped():
    stream, seen = turns.Stream([{"id": [row]} for row in range(5)], "id"), []
    stream.start()
    cut_off, _ = stream.run(0, -1, 2, seen.append)
    rest, _ = stream.run(0, math.inf, 2, seen.append)
    whole, _ = stream.run(0, math.inf, 2, seen.append)
    assert (cut_off, rest, whole) == (2, 3, 5)
    assert [batch["id"][0] for batch in seen] == [0, 1, 2, 3, 4] * 2


@pytest.mark.parametrize(("keys", "message"), [([0, 1, 1], "twice"), ([0, 1], "had 2 rows, not 3")])
def test_a_repeated_or_lost_row_fails_the_check(keys, message):
    with pytest.raises(Disagreement, match=message):
        agreement.check_epoch(Record(np.array(keys), None, None, {}), CHECK, 3)


def test_random_outputs_must_follow_their_rows_and_have_the_same_mean():
    rng = np.random.default_rng(0)
    photos = rng.normal(size=(250, 5))
    one, other = (photos + rng.normal(0, 0.5, photos.shape) for _ in range(2))
    agreement.alike(one, other)
    with pytest.raises(Disagreement, match="unrelated"):
        agreement.alike(one, rng.permutation(other))
    with pytest.raises(Disagreement, match="mean"):
        agreement.alike(one, other + 0.5)


def test_the_slow_server_gives_the_bytes_asked_for(tmp_path):
    content = os.urandom(300_000)
    (tmp_path / "file").write_bytes(content)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(Data(tmp_path, 1, "", 1)) as data:
        for asked, part in [
            (None, content),
            ("5-9", content[5:10]),
            ("-4", content[-4:]),
            ("7-", content[7:]),
        ]:
            request = urllib.request.Request(
                f"{data.url}/file", None, {"Range": f"bytes={asked}"} if asked else {}
            )
            assert opener.open(request).read() == part
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(f"{data.url}/other")


def test_every_contender_can_be_sent_to_its_process():
    for workload in (one for one in BENCHMARKS.values() if isinstance(one, Workload)):
        sent = pickle.loads(pickle.dumps((workload.contenders, workload.check)))[0]
        assert [one.name for one in sent] == [one.name for one in workload.contenders]
