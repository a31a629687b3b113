"""Makes a second host, starts a store on this one, and runs torchrun and Ray across both."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from links import FAR, LINKS, NEAR, ROWS, address, set_links
from reports import FOLDER, report

from tests.storage.s3_server import serve_bucket

HERE = Path(__file__).parent


def replace_file(path, text):
    (copy := FOLDER / Path(path).name).write_text(text)
    subprocess.run(["mount", "--bind", copy, path], check=True)


def start_far_host():
    """Returns the process that keeps the host alive, and the prefix that runs a command there."""
    names = {NEAR: socket.gethostname(), FAR: "far"}
    lines = [f"{mapped}{address('work', host)} {names[host]}" for host in names for mapped in ("", "::ffff:")]
    replace_file("/etc/hosts", "\n".join(["127.0.0.1 localhost", *lines, ""]))
    replace_file("/etc/nsswitch.conf", "hosts: files\n")
    command = ["unshare", "--net", "--uts", "sh", "-c", "hostname far && ip link set lo up && echo && cat"]
    keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert keeper.stdout.readline()
    there = ["nsenter", f"--target={keeper.pid}", "--net", "--uts"]
    for link in LINKS:
        subprocess.run(
            f"ip link add {link} type veth peer name {link} netns {keeper.pid}".split(), check=True
        )
        for host, prefix in ((NEAR, []), (FAR, there)):
            for change in (f"address add {address(link, host)}/24 dev {link}", f"link set {link} up"):
                subprocess.run([*prefix, "ip", *change.split()], check=True)
    return keeper, there


def torchrun(there, phase):
    """Returns each host's exit status and output."""
    command = [sys.executable, HERE / "forking_torchrun.py", "", "--nnodes=2"]
    command += [f"--master-addr={address('work', NEAR)}", f"--master-port={29500 + (phase == 'resume')}"]
    logs = [FOLDER / f"{phase}-{rank}.log" for rank in (0, 1)]
    agents = []
    for rank, prefix in enumerate([[], there]):
        with logs[rank].open("w") as log:
            job = [f"--node-rank={rank}", HERE / "two_hosts_training.py", FOLDER, phase]
            agents.append(subprocess.Popen([*prefix, *command, *job], stdout=log, stderr=log))
    statuses = [agent.wait() for agent in agents]
    set_links("up")
    return [{"status": status, "output": log.read_text()} for status, log in zip(statuses, logs, strict=True)]


keeper, there = start_far_host()
(FOLDER / "store").mkdir()
seaweed = bool(shutil.which("weed"))
with serve_bucket(FOLDER / "store", seaweed=seaweed, address=address("store", NEAR)) as bucket:
    bucket.put({f"rows/{row:03}.bin": bytes([row]) * (128 << 10) for row in range(ROWS)})
    os.environ.update(
        AWS_ENDPOINT_URL=bucket.endpoint,
        AWS_ACCESS_KEY_ID=bucket.options["access_key_id"],
        AWS_SECRET_ACCESS_KEY=bucket.options["secret_access_key"],
        GLOO_SOCKET_IFNAME="work",
    )
    routes = [subprocess.check_output([*prefix, "ip", "route"], text=True) for prefix in ([], there)]
    report("torchrun", routes=routes, **{phase: torchrun(there, phase) for phase in ("first", "resume")})
    if "ray" in sys.argv[2:]:
        subprocess.run([sys.executable, HERE / "two_hosts_ray.py", FOLDER, *there], check=True)
