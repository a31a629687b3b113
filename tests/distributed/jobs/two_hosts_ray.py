"""One epoch on a Ray node on each host. The far one loses the store, and later every link.

The arguments after the folder run a command on the far host.
"""

import socket
import subprocess
import sys
import time
from functools import partial

import ray
from links import FAR, LINKS, NEAR, address, make_loader, rows_in, stored_rows
from reports import FOLDER, refusal, report

THERE = sys.argv[2:]
# `ray start` refuses to join a cluster in the mode in which Ray does not look for a route out.
NODE = """
import sys, ray
from ray._private.node import Node
from ray._private.parameter import RayParams
options = dict(num_cpus=1, object_store_memory=100 << 20, node_manager_port=0, include_log_monitor=False)
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address=sys.argv[2], **options), head=False)
sys.stdin.read()
"""


def cut_if_told(row):
    """On the far host, it cuts the links that are named in the file `cut`, in the middle of its task."""
    if socket.gethostname() == "far" and (order := FOLDER / "cut").exists():
        for link in order.read_text().split():
            subprocess.run(["ip", "link", "set", link, "down"], check=True)
        order.unlink()
    time.sleep(0.005)
    return row


def read_into(rows, loader):
    for batch in loader:
        rows += rows_in(batch)


def far_links_up():
    for link in LINKS:
        subprocess.run([*THERE, "ip", "link", "set", link, "up"], check=True)


health = {"initial_delay_ms": 0, "period_ms": 500, "timeout_ms": 3000, "failure_threshold": 3}
# By default, a task on a silent node is given up only after seven minutes.
keepalive = {"grpc_client_keepalive_time_ms": 2000, "grpc_client_keepalive_timeout_ms": 6000}
ray.init(
    _node_ip_address=address("work", NEAR),
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _system_config={f"health_check_{name}": value for name, value in health.items()} | keepalive,
)
command = [*THERE, sys.executable, "-c", NODE, ray.get_runtime_context().gcs_address]
with subprocess.Popen([*command, address("work", FAR)], stdin=subprocess.PIPE) as node:
    while len(ray.nodes()) < 2:
        assert node.poll() is None
        time.sleep(0.1)
    with make_loader(stored_rows().map(cut_if_told), executor="ray", output="numpy") as loader:
        # Ray need not give the far host a task in every epoch, so each is repeated until the cut has told.
        (FOLDER / "cut").write_text("store")
        error = None
        while not error:
            loader.set_epoch(0)
            resumed = []
            error = refusal(partial(read_into, resumed, loader))
        far_links_up()
        loader.load_state_dict(loader.state_dict())
        read_into(resumed, loader)

        (FOLDER / "cut").write_text("store work")
        while (FOLDER / "cut").exists():
            loader.set_epoch(0)
            read_into(cut_off := [], loader)
    alive = [one["NodeManagerHostname"] for one in ray.nodes() if one["Alive"]]
    read_into(local := [], make_loader(stored_rows(), output="numpy"))
    report("ray", error=error, resumed=resumed, cut_off=cut_off, local=local, alive=alive)
