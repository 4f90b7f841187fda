"""Images through real processes and real clients."""

import signal
import subprocess

import anthropic
import numpy as np
import openai
import pytest

from bonsaiq.protocol.images import Tile
from tests.fleet.harness import Fleet, reply_of
from tests.support.paths import TINY_VISION
from tests.support.pictures import chat, encoded, image_part, noise, saved
from tests.support.service import BONSAIQ

pytestmark = pytest.mark.slow

# Four tokens by five.
PICTURE = noise(40, 32)
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def fleet():
    with Fleet("valkey") as fleet:
        fleet.workers = {
            each.name: each for each in fleet.start_workers(2, "--split-prefill", "off", model=TINY_VISION, step_s=0.05)
        }
        fleet.call("GET", "/v1/models")  # waits for the API, since the clients here do not
        yield fleet
        fleet.assert_clean_logs()


def test_each_client_gets_the_same_answer_and_pays_for_the_image(fleet, tmp_path):
    ours = {"api_key": "none", "max_retries": 0}
    with openai.OpenAI(base_url=fleet.url("/v1"), **ours) as client:
        [model] = client.models.list()
        said = client.chat.completions.create(model=model.id, messages=chat(PICTURE, "Hi"), **GREEDY)
        blind = client.chat.completions.create(model=model.id, messages=chat("Hi"), **GREEDY)
        parts = [{"type": "input_image", "image_url": image_part(PICTURE)["image_url"]["url"]}, "Hi"]
        response = client.responses.create(model=model.id, input=chat(*parts), temperature=0, max_output_tokens=8)
        after = client.responses.create(
            model=model.id, input="So?", previous_response_id=response.id, max_output_tokens=1
        )
    with anthropic.Anthropic(base_url=fleet.url(""), **ours) as client:
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(PICTURE)}}
        message = client.messages.create(model=model.id, messages=chat(block, "Hi"), max_tokens=8, extra_body=GREEDY)
        counted = client.messages.count_tokens(model=model.id, messages=chat(block, "Hi"))
    PICTURE.save(tmp_path / "a picture.png")
    flags = ["--url", fleet.url(""), "--temperature", "0", "--max-tokens", "8", "--image", tmp_path / "a picture.png"]
    printed = subprocess.check_output([*BONSAIQ, "chat", "Hi", *flags], stdin=subprocess.DEVNULL).decode()

    text = said.choices[0].message.content
    assert text == response.output_text == message.content[0].text == printed[:-1] != blind.choices[0].message.content
    assert said.usage.prompt_tokens == counted.input_tokens == blind.usage.prompt_tokens + 20 + 2
    assert after.usage.input_tokens > said.usage.prompt_tokens and "image" in model.architecture["input_modalities"]


def test_a_damaged_image_is_a_400_that_names_the_part(fleet):
    answer = fleet.http.post(fleet.url("/v1/jobs"), json={"messages": chat("Hi", saved(PICTURE)[:-60])})
    assert answer.status_code == 400 and "messages[0].content: part 1 is a damaged" in answer.json()["error"]["message"]


def holds(fleet, data):
    client = fleet.redis.client
    readers = {b"string": lambda key: [client.get(key) or b""], b"hash": client.hvals}
    return any(
        data in value for key in client.scan_iter() for value in readers.get(client.type(key), lambda _: [])(key)
    )


def test_a_worker_dies_inside_an_image_and_the_pixels_go_with_the_prompt(fleet):
    picture = noise(240, 240, 7)
    pixels = Tile.of(np.asarray(picture), 8).packed[:2000]
    body = {"messages": chat(picture, "Hi"), "seed": 5, "max_tokens": 8, "logprobs": True, "cache_prompt": False}
    expected = fleet.run(body)
    assert not holds(fleet, pixels)

    job_id = fleet.submit(body)
    events = fleet.events(job_id)
    next(data for name, data in events if name == "progress" and data["processed"] > 10)
    fleet.workers[fleet.job(job_id)["worker"]].signal(signal.SIGKILL)
    stopped = fleet.job(job_id)
    assert stopped["progress"]["processed"] < 900 and holds(fleet, pixels)
    assert reply_of(events) == expected
    assert fleet.job(job_id)["worker"] != stopped["worker"] and not holds(fleet, pixels)
