"""Under `on_error="skip"`, a file that keeps failing is skipped, and a host that is out is not."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.storage.faulty_http import FaultyServer
from tests.storage.trees import make_tree

NAMES = [f"data/{at:02}.bin" for at in range(12)]
FAULTS = {
    "reset": "reset",
    "busy": (503, {}, b""),
    "expired": (400, {}, b"<Error><Code>ExpiredToken</Code></Error>"),
}


def opened(kind, server, s3):
    options = {"max_retries": 1}
    if kind == "s3":
        s3.put({f"outage/{name}": name.encode() for name in NAMES})
        server.answers = s3.relay
        options |= {**s3.options, "endpoint": server.url().rstrip("/")}
        return stoker.read_files("s3://data/outage/data", storage_options=options)
    make_tree(server.root, NAMES)
    if kind == "column":
        table = stoker.from_table({"path": [name[5:] for name in NAMES]})
        return table.load_files("bytes", server.url("data/{path}"), storage_options=options)
    if kind == "parquet":
        table = pa.table({"path": [name[5:] for name in NAMES]})
        pq.write_table(table, server.root / "a.parquet", row_group_size=4)
        return stoker.read_parquet(server.url("a.parquet"), storage_options=options)
    return stoker.read_files([server.url(name) for name in NAMES], storage_options=options)


def skipping(dataset):
    return stoker.Loader(dataset, 2, on_error="skip", max_error_rate=1, num_workers=0, output="numpy")


def paths(batches):
    return [f"data/{path}" for batch in batches for path in batch["path"]]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["s3", "http", "column", "parquet"])
def test_an_outage_ends_the_loop_and_a_resume_loses_no_row(server, s3, kind, fault):
    with skipping(opened(kind, server, s3)) as loader:
        assert paths(loader) == NAMES
        working, server.answers = server.answers, lambda request: FAULTS[fault]
        with pytest.raises(stoker.DataError, match=r"(?s)(http|s3)://.*not skipped"):
            paths(loader)
        assert loader.report().skipped == 0
        server.answers = working
        loader.load_state_dict(loader.state_dict())
        assert paths(loader) == NAMES


@pytest.mark.parametrize("fault", ["reset", "busy"])
@pytest.mark.parametrize("kind", ["s3", "http", "column"])
def test_one_file_that_keeps_failing_is_skipped(server, s3, kind, fault):
    with skipping(opened(kind, server, s3)) as loader:
        working = server.answers
        server.answers = lambda request: FAULTS[fault] if NAMES[7] in request.name else working(request)
        assert paths(loader) == NAMES[:7] + NAMES[8:]


def test_links_to_one_host_of_several_are_skipped_when_it_is_out(server):
    make_tree(server.root, NAMES)
    with FaultyServer(server.root) as other:
        urls = [(other if at % 2 else server).url(name) for at, name in enumerate(NAMES)]
        table = stoker.from_table({"url": urls, "path": [name[5:] for name in NAMES]})
        with skipping(table.load_files("bytes", "{url}", storage_options={"max_retries": 1})) as loader:
            assert paths(loader) == NAMES
            other.answers = lambda request: "reset"
            assert paths(loader) == NAMES[::2]


def test_an_outage_under_lance_is_not_skipped(server, s3):
    lance = pytest.importorskip("lance")
    options = {**s3.options, "region": "us-east-1", "allow_http": "true"}
    lance.write_dataset(pa.table({"path": NAMES}), "s3://data/outage.lance", storage_options=options)
    server.answers = s3.relay
    options |= {"endpoint": server.url().rstrip("/"), "client_max_retries": 0, "download_retry_count": 0}
    with skipping(stoker.read_lance("s3://data/outage.lance", storage_options=options)) as loader:
        server.answers = lambda request: "reset"
        with pytest.raises(stoker.DataError, match="not skipped"):
            paths(loader)
