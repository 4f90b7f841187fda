import functools

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.worker.split import splitter
from tests.support.paths import SAPLING
from tests.support.random_models import llama, qwen35, write_random_gguf
from tests.support.redis_server import redis_server  # noqa: F401
from tests.worker.split.crowd import Crowd

SHAPES = {"dense": llama(7), "hybrid": qwen35(8, draft_head=True)}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def model(name):
        if name == "sapling":
            return load_model(str(SAPLING))
        return load_model(str(write_random_gguf(tmp_path_factory.mktemp("m") / "m.gguf", SHAPES[name], "Q8_0")))

    return model


@pytest.fixture
def crowd(request, models, redis_server, monkeypatch):  # noqa: F811
    """Of the hybrid, unless the test is given a model's name for it."""
    for wait in ("_WAIT_S", "_GATHERING_S"):  # nobody else computes while one waits
        monkeypatch.setattr(splitter, wait, 0.0002)
    with Crowd(redis_server, models(getattr(request, "param", "hybrid"))) as crowd:
        yield crowd
