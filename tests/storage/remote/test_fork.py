"""Remote data in processes that are forked after their parent has read some."""

import base64
import json
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.storage.trees import make_tree

SCRIPT = """
import json, multiprocessing, sys, warnings
import stoker

warnings.simplefilter("ignore")
url, options = sys.argv[1], json.loads(sys.argv[2])
azure = {"endpoint": url, "account_name": "test", "anon": True}
datasets = {
    "http": stoker.read_files([f"{url}/forked/{name}" for name in "abc"]),
    "s3": stoker.read_files("s3://data/forked", storage_options=options),
    "sealed": stoker.read_files("s3://data/forked-sealed", storage_options=options | json.loads(sys.argv[3])),
    "lance": stoker.read_lance("s3://data/forked.lance", storage_options=options),
    "azure": stoker.read_files("az://forked/a", storage_options=azure),
}

def attempt(action):
    try:
        return action()
    except stoker.StokerError as error:
        return str(error)

def rows(dataset):
    with stoker.Loader(dataset, 2, output="numpy") as loader:
        return [path for batch in loader for path in batch["path"]]

def report():
    results = {name: attempt(lambda: rows(dataset)) for name, dataset in datasets.items()}
    results["listing"] = attempt(lambda: len(stoker.read_files("s3://data/forked", storage_options=options)))
    print(json.dumps(results), flush=True)

report()
for dataset in datasets.values():
    dataset[0]  # The parent has open connections when it forks.
child = multiprocessing.get_context("fork").Process(target=report, daemon=True)
child.start()
child.join(100)
report()
sys.exit(child.exitcode != 0)
"""


def test_a_forked_child_reads_or_is_told_to_spawn_and_the_parent_goes_on(server, s3):
    lance = pytest.importorskip("lance")
    names = [f"forked/{name}" for name in "abc"]
    make_tree(server.root, names)
    s3.put({name: name.encode() for name in names})
    options = {**s3.options, "region": "us-east-1"}
    sse = {"server_side_encryption": "sse-c", "sse_customer_key_base64": base64.b64encode(b"k" * 32).decode()}
    for name in "abc":
        sealed = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": b"k" * 32}
        s3.client.put_object(Bucket="data", Key=f"forked-sealed/{name}", Body=b"plain", **sealed)
    table = pa.table({"path": list("abc")})
    lance.write_dataset(table, "s3://data/forked.lance", storage_options={**options, "allow_http": "true"})

    command = [sys.executable, "-c", SCRIPT, server.url().rstrip("/"), json.dumps(options), json.dumps(sse)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    before, child, after = map(json.loads, done.stdout.splitlines())
    readable = dict.fromkeys(("http", "s3", "sealed", "lance"), list("abc"))  # noqa: RUF024
    assert before == after == {**readable, "azure": ["a"], "listing": 3}
    assert {name: child[name] for name in readable} == readable
    assert '"spawn"' in child["azure"]
    assert '"spawn"' in child["listing"]
