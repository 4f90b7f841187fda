import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _data_dir_of_our_own(tmp_path_factory):
    """So that no `serve` under test writes to the user's data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BONSAIQ_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield
