"""Bonsai 2's sampling defaults, from its file to the job that a worker gets."""

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.protocol.recommended import BONSAI_2_27B, BONSAI_2_SMALL, default_sampling
from tests.api.harness import Api, scripted_reply
from tests.api.served import served
from tests.support import random_models
from tests.support.bonsai_shape import VOCAB, bonsai_shape_parts
from tests.support.fake_worker import FakeStepper, FakeWorker, version_of
from tests.support.gguf_writer import write_gguf
from tests.support.redis_server import RedisServer

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
THINKING, PLAIN = (1.0, 0.95, 20, 0.0, 1.0), (0.7, 0.8, 20, 0.0, 1.5)


@pytest.mark.slow
def test_a_file_is_known_by_its_rotation_and_sizes(tmp_path):
    def advice(parts):
        return load_model(str(write_gguf(tmp_path / "m.gguf", *parts, hollow=True))).card.sampling_advice

    small = random_models.qwen35(vocab_size=VOCAB, width=32)
    assert advice(bonsai_shape_parts(layers=4)) == BONSAI_2_27B
    assert advice(random_models.gguf_parts(small, "F16", tied=True, hadamard_block=32)) == BONSAI_2_SMALL
    assert advice(random_models.gguf_parts(small, "F16", tied=True)) is None
    assert served().card.sampling_advice is None


def test_the_file_has_the_last_word_only_on_thinking():
    assert default_sampling({"temperature": 0.6}, BONSAI_2_27B, thinks=True)["temperature"] == 0.6
    assert default_sampling({"temperature": 0.6}, BONSAI_2_27B, thinks=False)["temperature"] == 0.7
    assert default_sampling({"temperature": 0.6}, "from a later release", thinks=False) == {"temperature": 0.6}


def test_advice_changes_neither_the_stored_card_nor_the_fingerprint():
    card = served().card.model_copy(update={"sampling_advice": BONSAI_2_27B})
    assert card.pack() == served().card.pack()
    assert version_of(card).fingerprint == version_of(served().card).fingerprint


def test_a_job_gets_the_defaults_of_its_mode():
    card, seen = served().card.model_copy(update={"sampling_advice": BONSAI_2_SMALL, "sampling_defaults": {}}), []

    def reply(generation):
        s = generation.sampling
        seen.append((s.temperature, s.top_p, s.top_k, s.min_p, s.presence_penalty))
        return scripted_reply(generation)

    with RedisServer() as server, FakeWorker(server.url, FakeStepper(reply), card), Api(server.url) as api:
        api.whole("/v1/chat/completions", **CHAT)
        api.whole("/v1/chat/completions", **CHAT, chat_template_kwargs={"enable_thinking": False})
        api.whole("/v1/chat/completions", **CHAT, reasoning_effort="none", presence_penalty=0)
        api.whole("/v1/completions", prompt="Hi")
        assert api.http.get("/props").json()["default_generation_settings"]["params"]["presence_penalty"] == 1.0
    assert seen == [THINKING, PLAIN, (*PLAIN[:4], 0), THINKING]
