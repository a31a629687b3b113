"""S3 servers on loopback: SeaweedFS, which checks signatures and needs `weed` on the PATH, and moto."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import pytest

from stoker.storage import parallel_map

KEY, SECRET = "dummy-key-id", "dummy/secret+key"


@dataclass(frozen=True)
class Bucket:
    endpoint: str
    client: object
    checks_signatures: bool

    @property
    def options(self):
        return {"endpoint": self.endpoint, "access_key_id": KEY, "secret_access_key": SECRET}

    def put(self, files):
        from obstore.store import S3Store

        store = S3Store("data", client_options={"allow_http": True}, **self.options)
        parallel_map(
            lambda key: store.put(key, files[key], use_multipart=False), files, 1 if len(files) < 100 else 8
        )

    def relay(self, request):
        """The store's answer to a request that a FaultyServer has received."""
        with contextlib.closing(http.client.HTTPConnection(self.endpoint.partition("//")[2])) as connection:
            connection.request(request.method, request.target, headers=request.headers)
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            return reply.status, {n: v for n, v in headers.items() if n != "Transfer-Encoding"}, reply.read()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def _seaweed(folder, ports, address):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    listeners = [
        f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    return [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.ip.bind={address}"),
        *("-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in zip(listeners, ports, strict=True)),
    ]


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The bucket `s3://data`, on SeaweedFS if it is installed. Tests keep to prefixes of their own."""
    with serve_bucket(tmp_path_factory.mktemp("s3"), seaweed=bool(shutil.which("weed"))) as bucket:
        yield bucket


@contextlib.contextmanager
def serve_bucket(folder, *, seaweed, address="127.0.0.1"):
    boto3 = pytest.importorskip("boto3")
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    ports = _free_ports(8)
    moto = [sys.executable, "-m", "moto.server", "-H", address, "-p", str(ports[0])]
    endpoint = f"http://{address}:{ports[0]}"
    with open(folder / "log", "wb") as log:
        command = _seaweed(folder, ports, address) if seaweed else moto
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        config = Config(retries={"total_max_attempts": 1}, signature_version="s3v4")
        client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=endpoint, config=config
        )
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(BotoCoreError, ClientError):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket="data")
                client.put_object(Bucket="data", Key="ready", Body=b"ready")
                break
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield Bucket(endpoint, client, seaweed)
    finally:
        process.kill()
        process.wait()
