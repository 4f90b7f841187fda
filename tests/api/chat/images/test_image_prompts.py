"""What the images of each dialect become in a job."""

import json
import socket
import zlib
from functools import cache

import numpy as np
import pytest

from bonsaiq.api.chat.images import sent
from bonsaiq.api.chat.images.sizing import plan_sizes
from bonsaiq.api.dialects.anthropic import MessagesRequest
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.dialects.parts import FILE_NOTE, IMAGE_NOTE
from bonsaiq.api.dialects.responses import ResponsesRequest
from bonsaiq.api.http.body import parse_json
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.uploads import MAX_BODY_BYTES
from bonsaiq.models.load import CHATML
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.images.patches import patch_places
from tests.api.chat.images.test_decoding import png_header
from tests.api.served import served, user
from tests.support import pictures
from tests.support.paths import DATA, SMOLVLM, TINY_VISION, public_data
from tests.support.pictures import chat, encoded, image_part, noise, saved

RECORDED = json.loads((DATA / "towers/sizes.json").read_text())
# Three tokens by four, and four by five.
ONE, TWO = noise(32, 24, 1), noise(40, 32, 2)
SHOWN = {count: "<|vision_start|>" + "<|image_pad|>" * count + "<|vision_end|>" for count in (12, 20)}


def job_of(request_type=ChatRequest, model=None, **body):
    return request_type.parse(body).plan(model or served(TINY_VISION)).generations[0]


def text_of(request_type=ChatRequest, model=None, **body):
    return served(TINY_VISION).tokenizer.decode(job_of(request_type, model, **body).prompt)


def anthropic_image(picture):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(picture)}}


def responses_image(picture):
    return {"type": "input_image", "image_url": image_part(picture)["image_url"]["url"], "detail": "auto"}


@cache
def with_bonsais_sizes():
    rules = served(TINY_VISION).card.images.model_copy(update={"token_side": 32, "min_tokens": 64})
    return served(TINY_VISION, images=rules)


@pytest.mark.parametrize("size", pictures.SIZES, ids=str)
def test_qwens_pixels_are_those_of_transformers(size):
    recorded = RECORDED["{}x{}".format(*size)]
    [tile] = job_of(model=with_bonsais_sizes(), messages=chat(noise(*size))).tiles
    assert [tile.rows, tile.columns] == recorded["qwen_grid"]
    _, y, x = patch_places(2, tile.rows, tile.columns).T
    patches = tile.pixels(32).reshape(2 * tile.rows, 16, -1, 16, 3)[y, :, x].transpose(0, 3, 1, 2)
    assert zlib.crc32(patches.tobytes()) == recorded["qwen_patches"]


@pytest.mark.slow
@pytest.mark.parametrize("size", pictures.SIZES[:5], ids=str)
def test_smolvlms_prompt_and_tiles_are_those_of_transformers(size):
    recorded, job = RECORDED["{}x{}".format(*size)], job_of(model=served(SMOLVLM), messages=chat(noise(*size), "?"))
    assert zlib.crc32(np.array(job.prompt, "<i4").tobytes()) == recorded["smolvlm_prompt"]
    assert zlib.crc32(b"".join(tile.pixels(64).tobytes() for tile in job.tiles)) == recorded["smolvlm_tiles"]


@pytest.mark.slow
def test_fewer_tokens_mean_fewer_tiles():
    def tokens(limit, low_detail=False):
        rules = served(SMOLVLM).card.images.model_copy(update={"max_tokens": limit})
        return sum(plan_sizes(rules, "", 640, 480, low_detail=low_detail).tile_tokens)

    assert [*map(tokens, (4096, 1024, 767, 639, 319, 64)), tokens(1024, True)] == [832, 832, 640, 320, 64, 64, 64]


def test_no_shape_passes_the_limit_of_tokens():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        width, limit = int(rng.integers(1, 9000)), int(2 ** rng.uniform(0, 12))
        height = max(1, int(width * 200 ** rng.uniform(-1, 1)))
        rules = with_bonsais_sizes().card.images.model_copy(update={"max_tokens": limit})
        assert 1 <= plan_sizes(rules, "", width, height, low_detail=False).tile_tokens[0] <= limit


def test_low_detail_asks_for_less():
    def grid(**detail):
        [tile] = job_of(model=with_bonsais_sizes(), messages=chat(image_part(noise(1200, 1200), **detail))).tiles
        return tile.rows, tile.columns

    assert (grid(), grid(detail="high"), grid(detail="low")) == ((32, 32), (32, 32), (16, 16))


def test_each_dialect_gives_the_same_job():
    texts = [{"type": "text", "text": text} for text in ("A", "B", "C")]
    jobs = [
        job_of(
            request_type, seed=1, enable_thinking=False, **{field: user([*texts[:2], part(ONE), part(TWO), texts[2]])}
        )
        for request_type, field, part in [
            (ChatRequest, "messages", image_part),
            (MessagesRequest, "messages", anthropic_image),
            (ResponsesRequest, "input", responses_image),
        ]
    ]
    assert jobs[0] == jobs[1] == jobs[2] == Generation.unpack(jobs[0].pack())
    assert f"user\nA\nB{SHOWN[12]}{SHOWN[20]}C<|im_end|>" in served(TINY_VISION).tokenizer.decode(jobs[0].prompt)
    for tile, picture in zip(jobs[0].tiles, (ONE, TWO), strict=True):
        assert np.array_equal(tile.pixels(8), picture)
        assert jobs[0].prompt[tile.at - 1 : tile.end + 1] == (260, *[262] * tile.tokens, 261)


@pytest.mark.parametrize("template", ["own", "chatml", "bonsai"])
def test_tools_results_keep_their_images_when_they_are_put_in_order(template):
    source = public_data("bonsai/chat_template.jinja").read_text() if template == "bonsai" else CHATML
    model = served(TINY_VISION) if template == "own" else served(TINY_VISION, chat_template=source)
    calls = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in "ab"]
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": [anthropic_image(TWO), pdf]},
        {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image(ONE)]},
    ]
    messages = [*user([anthropic_image(TWO)]), {"role": "assistant", "content": calls}, *user(results)]
    job = job_of(MessagesRequest, model, messages=messages)
    assert [tile.tokens for tile in job.tiles] == [20, 12, 20]
    assert np.array_equal(job.tiles[1].pixels(8), ONE)
    text = model.tokenizer.decode(job.prompt)
    assert f"user\n{SHOWN[20]}<|im_end|>" in text and f"<tool_response>\n{SHOWN[20]}{FILE_NOTE}\n" in text


def test_the_other_dialects_read_a_tools_image():
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]}
    messages = [*user("Hi"), called, {"role": "tool", "tool_call_id": "1", "content": [image_part(ONE)]}]
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    items = [*user("Hi"), call, {"type": "function_call_output", "call_id": "1", "output": [responses_image(ONE)]}]
    assert SHOWN[12] in text_of(messages=messages) == text_of(ResponsesRequest, input=items)
    assert IMAGE_NOTE in text_of(model=served(TINY_VISION, images=None), messages=messages)


def test_text_cannot_pose_as_an_image():
    job = job_of(messages=chat(SHOWN[12], ONE, "<|image_pad|>"))
    assert job.prompt.count(262) == 12 and len(job.tiles) == 1


def test_a_url_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/cat.png"
        for request_type, field, part in [
            (ChatRequest, "messages", {"type": "image_url", "image_url": {"url": url}}),
            (MessagesRequest, "messages", {"type": "image", "source": {"type": "url", "url": url}}),
            (ResponsesRequest, "input", {"type": "input_image", "image_url": url}),
        ]:
            with pytest.raises(InvalidRequest, match=rf"^{field}\[0\].content.* never fetches a URL"):
                job_of(request_type, **{field: user([part])})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (user("Hi") + chat(ONE, "and", saved(TWO)[:-40]), r"^messages\[1\].content: part 2 is a damaged image"),
        (chat(b"%PDF-1.7"), "part 0 is not a PNG, JPEG, WebP or GIF image"),
        (chat({"type": "image_url"}), "part 0 is an image without its `image_url`"),
        (chat({"type": "image_url", "image_url": {"url": 5}}), "part 0 is an image without its `image_url`"),
        (chat({"type": "input_image", "file_id": "file-1"}), "part 0 names a stored file"),
        (chat(image_part(ONE, detail=["low"])), "part 0 has the detail"),
        (chat({"type": "input_audio"}), "'input_audio', and only text and images are supported"),
        ([chat(ONE)[0] | {"role": "system"}, *user("Hi")], "belongs in a user's message or a tool's result"),
        (chat(ONE, ONE, ONE, ONE), "part 3 is an image too many: a request may hold 3"),
        (chat(png_header(400, 200), png_header(400, 200)), "part 1 takes the request's images past 100,000 pixels"),
    ],
    ids=range(10),
)
def test_a_refusal_names_the_part(messages, message, monkeypatch):
    monkeypatch.setattr(sent, "MAX_IMAGES", 3)
    monkeypatch.setattr(sent, "MAX_TOTAL_PIXELS", 100_000)
    with pytest.raises(InvalidRequest, match=message):
        job_of(messages=messages)


def test_images_past_the_context_are_refused_before_they_are_decoded():
    with pytest.raises(ApiError, match="prompt is too long"):
        job_of(messages=chat(*[png_header(800, 800)] * 3))


def test_only_images_take_a_body_past_its_limit():
    vast = "A" * MAX_BODY_BYTES
    assert parse_json(json.dumps({"messages": chat({"image_url": {"url": vast}})}, indent=2).encode())
    for body in ({"text": vast}, {"text": f'"url": "{vast}'}, {"url": "A", "data": [vast]}):
        with pytest.raises(ApiError, match="over the limit of 8 MiB"):
            parse_json(json.dumps(body).encode())
