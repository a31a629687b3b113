"""This process's connection to Ray: the user's own, or one that lasts while some loader needs it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stoker.core.errors import ConfigError, WorkerError, describe
from stoker.executors.cores import share_of_cores

#: Re-entrant, because the garbage collector may close a loader in the middle of another's start.
_lock = threading.RLock()
_users = 0
#: The session that `connect` began, as opposed to the user.
_own: object = None


def connect() -> Any:
    """Returns the `ray` module, connected. Each call is to be matched by a `disconnect`."""
    global _users, _own
    try:
        import ray
    except ImportError as error:
        raise ConfigError(
            'executor="ray" needs Ray. Install the extra: pip install "stoker[ray]".'
        ) from error
    with _lock:
        _users += 1
        try:
            if not ray.is_initialized():
                _start(ray)
                _own = session(ray)
        except BaseException:
            _users -= 1
            raise
    return ray


def disconnect(ray: Any) -> None:
    global _users, _own
    with _lock:
        _users -= 1
        # On one of Ray's own threads a shutdown would wait for itself. Ray then stops when Python does.
        if (
            not _users
            and _own
            and _own == session(ray)
            and threading.current_thread() is threading.main_thread()
        ):
            _own = None
            ray.shutdown()


def session(ray: Any) -> object:
    """Differs after `ray.shutdown()`, whether or not Ray has been started again."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def free_cpus(ray: Any) -> float:
    """The cluster's CPUs that no placement group, such as Ray Train's, has reserved."""
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    reserved = sum(bundle.get("CPU", 0) for group in groups for bundle in group["bundles"].values())
    return ray.cluster_resources().get("CPU", 0) - reserved


def _start(ray: Any) -> None:
    from ray._private import services

    # What `ray.init()` would join: RAY_ADDRESS, or the cluster that `ray start` has left on this machine.
    address = services.get_ray_address_from_environment(None, None)
    if address in (None, "local"):
        try:
            with _on_loopback():
                ray.init("local", num_cpus=share_of_cores(), include_dashboard=False, logging_level="warning")
        except Exception as error:
            raise WorkerError(
                f"Ray could not start a cluster on this machine ({describe(error)}). "
                'On one machine, executor="processes" does the same work.'
            ) from error
        return
    try:
        ray.init()
    except ConnectionError as error:
        raise ConfigError(
            f'executor="ray" cannot reach the cluster at {address} ({describe(error)}). Start it, correct '
            "RAY_ADDRESS, or set RAY_ADDRESS=local for a cluster on this machine alone."
        ) from error


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Anyone who can reach Ray's ports can run code, so a private cluster listens on 127.0.0.1 alone.

    Ray turns a node address of 127.0.0.1 into the machine's own, except in the one-machine mode that is its
    default on macOS. It reads that switch on import, and the processes that it starts read it again.
    """
    from ray._private import ray_constants

    settings = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before, enabled = {name: os.environ.get(name) for name in settings}, ray_constants.ENABLE_RAY_CLUSTER
    os.environ.update(settings)
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = enabled
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
