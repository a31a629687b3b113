"""executor="ray" on real clusters. Each fixture runs one job, which the tests then read."""

import importlib.util
import sys

import pyarrow as pa
import pytest

import stoker
from stoker.executors.pickling import wrap

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@pytest.fixture(scope="module")
def local(launcher, tmp_path_factory):
    return launcher.results("ray_local.py", tmp_path_factory.mktemp("ray"))[0]


@pytest.fixture(scope="module")
def nodes(launcher, tmp_path_factory):
    # Ray's one-machine mode keeps both nodes on 127.0.0.1.
    folder = tmp_path_factory.mktemp("ray")
    return launcher.results("ray_nodes.py", folder, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")[0]


@pytest.mark.parametrize("kind", ["blocks", "direct", "images", "lambda", "module", "mix", "stream", "rank"])
def test_batches_and_skipped_rows_are_the_local_ones(local, kind):
    on_threads, on_ray = local["batches"][kind]
    epochs, errors = on_ray
    assert on_ray == on_threads
    assert len(epochs[0]) > 1
    assert bool(errors) == (kind == "images")


def test_a_cluster_of_its_own_is_private_and_does_the_work(local):
    assert not local["ran_here"]
    assert local["listening"]
    assert all(address.endswith("127.0.0.1") for address in local["listening"])


def test_the_last_loader_to_close_stops_that_cluster(local):
    assert local["left"] == {"connected": False, "processes": [], "threads": []}


def test_the_loader_and_the_object_store_stay_within_the_budget(local):
    counted, stored = local["budget"]
    assert 4 << 20 <= counted <= 32 << 20
    assert 0 < stored <= 32 << 20


def test_an_error_names_its_row(local):
    assert local["error"].startswith("DataError")
    assert "table.parquet, row 7" in local["error"]
    assert "ZeroDivisionError" in local["error"]


def test_a_row_that_kills_its_worker_is_skipped_alone(local):
    batches, (error,) = local["crash"]
    assert batches == [[0, 1, 2, 3, 4, 6, 7]]
    assert "row 5" in error
    assert "killed its Ray worker twice" in error


def test_a_hang_times_out_and_closing_frees_the_cluster(local):
    assert local["hang"].startswith("WorkerError")
    assert local["after_hang"] == 4


def test_two_nodes_give_the_local_batches_also_when_one_is_killed_in_mid_epoch(nodes):
    assert len(set(nodes["local"])) == 60
    assert nodes["two_nodes"] == nodes["local"]
    assert nodes["killed"] == nodes["local"]


def test_the_users_connection_outlives_the_loaders(nodes):
    assert nodes["connected"]


def test_the_cluster_at_ray_address_is_joined(nodes):
    assert nodes["joined"]


def test_a_shutdown_under_a_loader_is_an_error(nodes):
    assert "Ray was shut down" in nodes["shut_down"]


def test_a_cluster_with_every_cpu_reserved_is_named_as_the_cause(nodes):
    assert ["no CPU free" in message for message in nodes["starved"]] == [True]


def test_ray_trains_workers_share_an_epoch_with_either_executor(nodes):
    for rank in nodes["train"]:
        assert rank["ray"]["rows"] == rank["threads"]["rows"]
        assert (rank["ray"]["elsewhere"], rank["threads"]["elsewhere"]) == (True, False)
    rows = [row for rank in nodes["train"] for batch in rank["ray"]["rows"] for row in batch]
    assert sorted(rows) == list(range(101))


@pytest.mark.parametrize("value", [7, "text", [1.5, 2.5], {"a": b"bytes"}])
def test_a_slice_of_a_block_travels_without_the_rest(value):
    rows = pa.chunked_array([pa.array([value, None] * 50_000)]).slice(501, 10)
    parcel = wrap(rows)
    assert parcel.size() < 2000
    assert parcel.open().equals(rows)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(stoker.ConfigError, match=r"stoker\[ray\]"):
        list(stoker.Loader(stoker.from_table({"row": [1]}), 1, executor="ray", output="numpy"))
