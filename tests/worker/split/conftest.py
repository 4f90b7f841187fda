import functools
from dataclasses import replace

import pytest

from bonsaiq.models.architecture import Experts
from bonsaiq.models.load import load_model
from bonsaiq.worker.split import line, splitter
from tests.support.engines import random_model
from tests.support.layer_zoo import DECODERS
from tests.support.paths import SAPLING, SMOLLM
from tests.support.random_models import llama, qwen35, write_random_gguf
from tests.support.redis_server import redis_server  # noqa: F401
from tests.worker.split.crowd import Crowd

_LAYER, _GEMMA = llama(1).layers[0], DECODERS["norms around"]
TRAINED = {"sapling": SAPLING, "smollm": SMOLLM}
SHAPES = {"dense": llama(9), "hybrid": qwen35(8, draft_head=True)}
# No file holds these.
LAYER_KINDS = {
    "experts": replace(llama(5), layers=(replace(_LAYER, ffn=Experts(16, 4, 32)),) * 5),
    "windows": DECODERS["sinks"],
    # Its pages hold nothing.
    "only windows": replace(llama(5), layers=(replace(_LAYER, mixer=replace(_LAYER.mixer, window=100)),) * 5),
    # The layers that share KV stay with one worker, so another needs some before them.
    "shared KV": replace(_GEMMA, layers=_GEMMA.layers[:1] * 3 + _GEMMA.layers),
    "convolutions": DECODERS["convolutions"],
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def model(name):
        if name in TRAINED:
            return load_model(str(TRAINED[name]))
        if name in LAYER_KINDS:
            return random_model(tmp_path_factory.mktemp("m"), LAYER_KINDS[name])
        return load_model(str(write_random_gguf(tmp_path_factory.mktemp("m") / "m.gguf", SHAPES[name], "Q8_0")))

    return model


@pytest.fixture
def crowd(request, models, redis_server, monkeypatch):  # noqa: F811
    """Of the hybrid, unless the test is given a model's name for it."""
    for wait in ("_WAIT_S", "_GATHERING_S"):  # nobody else computes while one waits
        monkeypatch.setattr(splitter, wait, 0.0002)
    for patience in ("_PATIENCE", "_MOST_PATIENCE_S"):  # an invited worker's turn may be long in coming
        monkeypatch.setattr(line, patience, 60)
    with Crowd(redis_server, models(getattr(request, "param", "hybrid"))) as crowd:
        yield crowd
