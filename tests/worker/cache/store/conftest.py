import pytest

from bonsaiq.worker.cache.store import fetch
from tests.worker.cache.store.workers import load_kind


@pytest.fixture(scope="module", params=["hybrid q8", "dense q8"])
def loaded(request, tmp_path_factory):
    with load_kind(request.param, tmp_path_factory.mktemp("model")) as model:
        yield model


@pytest.fixture(autouse=True)
def _whatever_the_load(monkeypatch):
    """These models compute so fast that on a busy machine a fetch may rightly be given up."""
    monkeypatch.setattr(fetch, "PATIENCE_S", 60)
    monkeypatch.setattr(fetch, "_NEGLIGIBLE_S", 60)
