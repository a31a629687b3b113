"""Jobs across two network namespaces with no route out, whose links to each other and to a store fail."""

import importlib.util
import json
import re
import subprocess

import pytest

ROWS = list(range(200))
HAS_RAY = bool(importlib.util.find_spec("ray"))
#: The message names an object, and says that the rows are not to blame.
OUTAGE = re.compile(r"DataError: .*s3://data/rows/\d+\.bin.*not skipped", re.DOTALL)


@pytest.fixture(scope="module")
def folder(launcher, tmp_path_factory):
    pytest.importorskip("boto3")
    if subprocess.run(launcher.isolated("ip", "link", "add", "type", "veth")).returncode:
        pytest.skip("needs virtual Ethernet links")
    folder = tmp_path_factory.mktemp("hosts")
    # In its one-machine mode, Ray takes the addresses that it is given and looks for no route out.
    launcher.run("two_hosts.py", folder, *["ray"] * HAS_RAY, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    return folder


@pytest.fixture(scope="module")
def torchrun(folder):
    return json.loads((folder / "report-torchrun.json").read_text())


@pytest.fixture(scope="module")
def journal(folder):
    return [json.loads(line) for line in (folder / "journal").read_text().splitlines()]


@pytest.fixture(scope="module")
def on_ray(folder):
    if not HAS_RAY:
        pytest.skip("Ray is not installed")
    return json.loads((folder / "report-ray.json").read_text())


def test_the_hosts_can_reach_only_each_other(torchrun):
    for routes in torchrun["routes"]:
        assert [line.split()[0] for line in routes.splitlines()] == ["10.77.0.0/24", "10.77.1.0/24"]


def test_torchrun_outlasts_short_cuts_and_ends_with_a_clear_error_after_a_lasting_one(torchrun, journal):
    near, far = torchrun["first"]
    assert [step for step, _ in journal[:16]] == list(range(1, 17))
    assert near["status"]
    assert far["status"]
    assert OUTAGE.search(far["output"]), far["output"]


def test_torchrun_resumes_with_no_row_lost(torchrun, journal):
    assert [host["status"] for host in torchrun["resume"]] == [0, 0], torchrun["resume"]
    # A step after the last checkpoint is done again, and its later entry is the one that counts.
    assert sorted(row for batches in dict(journal).values() for batch in batches for row in batch) == ROWS


def test_a_ray_node_that_loses_the_store_ends_the_loop_with_a_clear_error_and_loses_no_row(on_ray):
    assert OUTAGE.search(on_ray["error"])
    assert on_ray["resumed"] == on_ray["local"]
    assert sorted(on_ray["local"]) == ROWS


def test_ray_finishes_the_epoch_without_a_node_that_is_cut_off_in_mid_task(on_ray):
    assert "far" not in on_ray["alive"]
    assert on_ray["cut_off"] == on_ray["local"]
