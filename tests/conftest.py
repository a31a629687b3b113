import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    DO_NOT_TRACK="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    DAFT_ANALYTICS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
)

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The frameworks' modules are millions of objects. A full collection, which Accelerate and several tests
# ask for, would take a second to go through them, so they are frozen as they come.
MODULES_BETWEEN_FREEZES = 50
FROZEN_MODULES = pytest.StashKey[int]()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if len(sys.modules) > item.config.stash.get(FROZEN_MODULES, 0) + MODULES_BETWEEN_FREEZES:
        item.config.stash[FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_unconfigure():
    # Some extension modules report what is still alive at exit as a leak.
    gc.unfreeze()


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("STOKER_TEST_DATA")
    if not folder:
        pytest.skip("STOKER_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def cache_homes(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def cache_home(cache_homes, monkeypatch):
    """Keeps indexes and caches out of the user's own cache folder."""
    # pytest would list all earlier folders to number each new one.
    folder = Path(tempfile.mkdtemp(dir=cache_homes))
    monkeypatch.setenv("STOKER_CACHE_DIR", str(folder))
    return folder
