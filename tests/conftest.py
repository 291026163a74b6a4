import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache():
    """Keeps the tests out of the user's cache, unless RECIR_CACHE_DIR asks for a folder."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECIR_CACHE_DIR", os.environ.get("RECIR_CACHE_DIR", folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def usual_ctrl_c():
    """Lets Ctrl-C reach the tests and their child processes: a background job ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
