import pytest

from bonsaiq.native.gpu import open_gpu


@pytest.fixture
def fault(monkeypatch):
    if open_gpu().name != "the CPU shim":
        pytest.skip("only the shim can be told to misbehave")
    return lambda name: monkeypatch.setenv("BONSAIQ_SHIM_FAULT", name)
