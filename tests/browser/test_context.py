"""What goes to the model with a question, and what happens when it is too much."""

import re

import pytest
from playwright.sync_api import expect

from bonsaiq.api.http.uploads import MAX_BYTES_WITH_IMAGES
from bonsaiq.protocol.events import Done
from tests.browser.stage import CONTEXT
from tests.support.paths import TINY_VISION
from tests.support.pictures import as_a_camera_saves, landscape, saved, shapes
from tests.support.service import Serve

# Playwright is slow to copy a large body of text, and leaves a blob alone.
_BODIES_AS_BLOBS = """() => {
    const send = fetch;
    fetch = (path, options) => send(path, {...options, body: options.body && new Blob([options.body])});
}"""


def test_a_text_file_is_sent_as_text_and_any_other_is_refused(visit, stage):
    user = visit(stage.url)
    for name, content, kind, cause in [
        ("a.txt", "é".encode("utf-16"), "text/plain", "a.txt is not text in UTF-8"),
        ("b.pdf", b"%PDF-1.7", "application/pdf", "b.pdf is not text"),
        ("c.txt", b"", "text/plain", "c.txt is empty"),
        ("d.log", b"x" * (5 << 20), "text/plain", "d.log has 5 MiB, and the limit is 4 MiB"),
        ("e.png", saved(shapes()), "image/png", "this model does not take images"),
    ]:
        user.attach(name, content, kind)
        expect(user.notice).to_contain_text(cause)
    user.attach("unwanted.txt", b"No")
    user.attach("NOTES.MD", "\ufeffone\r\n```\r\ntwo\r\n".encode(), "")
    user.button("Remove unwanted.txt").click()
    expect(user.page.locator("#attached li")).to_have_text(["NOTES.MD"])
    user.chat("Oak")
    assert "user\nFile: NOTES.MD\n````\none\n```\ntwo\n````\n\nOak" in stage.last_prompt


@pytest.fixture(scope="module")
def seeing():
    with Serve("--threads", 1, "--ctx-size", 1024, "--image-max-tokens", 64, model=TINY_VISION) as service:
        yield service


def test_images_reach_a_model_that_sees_and_are_kept(visit, seeing, picture):
    user = visit(seeing.url)
    user.set(max_tokens="2")
    user.chat("What is this?")
    without = _prompt_tokens(user)
    user.new_chat()
    user.attach("cut.png", saved(shapes())[:20], "image/png")
    expect(user.notice).to_contain_text("cut.png is damaged")
    user.attach("photo.jpg", as_a_camera_saves(landscape()), "image/jpeg")
    expect(user.page.locator("#attached img")).to_be_visible()
    picture(user.page, "attached")
    user.chat("What is this?")
    assert _prompt_tokens(user) > without + 32
    user.page.reload()
    expect(user.page.get_by_alt_text("photo.jpg")).to_have_js_property("naturalWidth", 640)
    picture(user.page, "sent")

    user.button("Rename, export or delete").click()
    other = visit(seeing.url)
    other.import_chats(user.download("Export JSON").read_bytes())
    other.go_to("What is this?")
    expect(other.page.get_by_alt_text("photo.jpg")).to_have_js_property("naturalWidth", 640)


def test_a_chat_whose_images_outgrow_a_request_goes_on_without_the_oldest(visit, seeing, tmp_path):
    # In Base64, one of these fits a request and two do not.
    (large := tmp_path / "large.png").write_bytes(saved(shapes()).ljust(MAX_BYTES_WITH_IMAGES * 3 // 8, b"\0"))
    user = visit(seeing.url)
    user.page.evaluate(_BODIES_AS_BLOBS)
    user.set(max_tokens="2")
    user.attach_from_disk(large)
    user.chat("Oak")
    alone = _prompt_tokens(user)
    user.attach_from_disk(large)
    user.say("Oak")
    expect(user.notice).to_contain_text("48 MiB with a chat's images")
    user.button("Leave out the oldest messages").click()
    expect(user.answers).to_have_count(2)
    user.await_end()
    assert _prompt_tokens(user) == alone
    expect(user.page.locator("#messages img")).to_have_count(2)


def _prompt_tokens(user):
    return int(re.search(r"prompt (\d+)", user.figures.inner_text())[1])


def test_a_full_context_offers_ways_on(visit, stage, picture):
    user = visit(stage.url)
    user.say("1" * CONTEXT)
    expect(user.notice).to_contain_text("Too long: the message")
    expect(user.notice.get_by_role("button")).to_have_count(0)
    user.chat("Oak " + "1" * 9000)
    user.chat("Elm")
    used = len(stage.last_generation.prompt) + 3
    expect(user.page.locator("#context")).to_have_text(f"{used:,} / 16,384 tokens")

    user.say(ash := "Ash " + "1" * 9000)
    expect(user.notice).to_contain_text("The context is full")
    picture(user.page, "full")
    user.button("Leave out the oldest messages").click()
    expect(user.answers).to_have_count(3)
    user.await_end()
    assert "Oak" not in stage.last_prompt and "Elm" in stage.last_prompt
    expect(user.page.locator(".divider")).to_have_text("The model is not sent the 1 turn above")
    user.say(ash)
    user.button("Go on in a new chat").click()
    expect(user.answers).to_have_count(0)
    expect(user.draft).to_have_value(ash)


def test_a_reply_that_fills_the_context_can_be_retried_with_more_room(visit, stage, picture):
    user = visit(stage.url)
    user.chat("Oak")
    counts = {"prompt_tokens": CONTEXT - 3, "completion_tokens": 3}
    stage.script = ["Cut", Done(reason="limit", prompt_ms=1, predicted_ms=1, **counts)]
    user.chat("Elm")
    picture(user.page, "cut")
    stage.script = ["Whole"]
    user.button("Retry without the oldest messages").click()
    expect(user.answer).to_have_text("Whole")
    assert "Oak" not in stage.last_prompt
