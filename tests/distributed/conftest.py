"""Runs the programs in jobs/ and examples/ where they can reach nothing but each other."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

JOBS = Path(__file__).parent / "jobs"
SET_UP = 'ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@"'


def pytest_collection_modifyitems(items):
    # A test may be the first to need several jobs, each of which starts several interpreters.
    for item in items:
        if item.path.parent == JOBS.parent:
            item.add_marker(pytest.mark.timeout(1200))


@dataclass
class Launcher:
    home: Path

    def isolated(self, *command):
        namespaces = ["unshare", "--map-root-user", "--net", "--mount"]
        return list(map(str, [*namespaces, "sh", "-c", SET_UP, self.home / "hosts", *command]))

    def run(self, program, *arguments, ranks=None, imports=None, restarts=0, fails=False, **variables):
        """Returns its output. With `ranks`, it runs under torchrun.

        Each rank is then a new interpreter, or with `imports` a fork of one that has imported those modules.
        """
        torchrun = ["-m", "torch.distributed.run"]
        if imports is not None:
            torchrun = [JOBS / "forking_torchrun.py", ",".join(imports)]
        torchrun += [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
        torchrun += ["--master-addr=127.0.0.1", "--master-port=29500"]
        command = [sys.executable, *(torchrun if ranks else []), JOBS / program, *arguments]
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                self.isolated(*command),
                env=self._environment() | variables,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(500)
            finally:
                _end(process)
            log.seek(0)
            output = log.read()
        if bool(process.returncode) != fails:
            pytest.fail(f"{program} ended with {process.returncode}:\n{output[-8000:]}", pytrace=False)
        return output

    def results(self, program, folder, *arguments, **options):
        """What each rank has reported with `jobs.reports.report`."""
        self.run(program, folder, *arguments, **options)
        return [json.loads(path.read_text()) for path in sorted(folder.glob("report-*.json"))]

    def _environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        return inherited | {
            "HOME": str(self.home),
            "STOKER_CACHE_DIR": str(self.home / "cache"),
            # Compiling the frameworks anew in every process would take most of the time.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPATH": os.pathsep.join(map(str, [self.home / "site", JOBS.parents[2]])),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": str(self.home),
            "RAY_raylet_start_wait_time_s": "120",
            "RAY_USAGE_STATS_ENABLED": "0",
        }


def _end(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="session")
def launcher():
    # Ray's socket paths must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="st", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # With these lines, no look-up of an address goes to a name server.
        names = f"localhost {socket.gethostname()}"
        Path(home, "hosts").write_text(f"127.0.0.1 {names}\n::1 {names}\n::ffff:127.0.0.1 localhost\n")
        # The garbage collector takes a third of the time that the frameworks need to be imported.
        Path(home, "site").mkdir()
        Path(home, "site/sitecustomize.py").write_text("import gc\ngc.set_threshold(100_000)\n")
        launcher = Launcher(Path(home))
        if not shutil.which("unshare") or subprocess.run(launcher.isolated("true")).returncode:
            pytest.skip("needs a loopback-only network namespace (unshare and ip)")
        yield launcher
