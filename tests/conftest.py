import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _data_dir_of_our_own(tmp_path_factory):
    """So that no process under test writes to the user's data folder, or finds the prompts that another test stored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BONSAIQ_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield


_for_the_session, _for_a_module, _for_a_test = (
    pytest.fixture(_data_dir_of_our_own, scope=scope, autouse=True, name=f"data_dir_of_the_{scope}")
    for scope in ("session", "module", "function")
)
