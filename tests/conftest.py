import os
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


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("STOKER_TEST_DATA")
    if not folder:
        pytest.skip("STOKER_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """Keeps indexes and caches out of the user's own cache folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STOKER_CACHE_DIR", str(folder))
    return folder
