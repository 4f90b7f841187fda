import json
import re

import pytest
from playwright.sync_api import expect

from bonsaiq.api.access.config_file import hash_key
from tests.api.harness import ANSWER, BREAK, ENDLESS, Api, scripted_worker
from tests.support.redis_server import RedisServer

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b>'


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def worker(redis):
    with scripted_worker(redis.url, slots=1) as running:
        yield running


@pytest.fixture(scope="module")
def scripted(redis, worker):
    with Api(redis.url) as api:
        yield api


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def set_field(page, name, value):
    field = page.locator(f"[name={name}]")
    if not field.is_visible():
        page.locator(f"details:has([name={name}]) > summary").click()
    field.fill(value)


def last(page, part):
    return page.locator(".assistant").last.locator(part)


def finished(page):
    expect(last(page, ".figures")).to_contain_text("tokens/s")


def test_a_chat_folds_the_thought_and_reuses_the_cache(visit, sapling):
    page = visit(sapling.url)
    expect(page.locator("[name=top_k]")).to_have_attribute("placeholder", "40")
    set_field(page, "temperature", "0")
    say(page, "Count from 3 to 30.")
    finished(page)
    expect(last(page, ".answer")).to_contain_text("29, 30")
    expect(last(page, ".answer")).not_to_contain_text("think>")
    say(page, "What is the capital of Peru?")
    expect(page.locator(".assistant")).to_have_count(2)
    finished(page)
    assert int(re.search(r"(\d+) cached", last(page, ".figures").inner_text())[1]) == 14  # up to the stripped thought
    expect(page.locator("#fleet-view")).to_contain_text(re.compile(r"of 2 slots.*default100%", re.S))


def test_markup_in_a_question_or_reply_stays_text(visit, sapling):
    page = visit(sapling.url)
    set_field(page, "grammar", f"root ::= {json.dumps(MARKUP)}")
    say(page, MARKUP)
    finished(page)
    expect(last(page, ".answer")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    # The path that unconstrained replies take.
    tags = page.evaluate(
        "async (text) => (await import('./web/dom.js')).formatted(text).map((n) => [n.tagName, n.textContent])",
        f"{MARKUP} `<i>` **<u>**\n```html\n{MARKUP}\n```",
    )
    assert [tag for tag in tags if tag[0]] == [["CODE", "<i>"], ["STRONG", "<u>"], ["PRE", MARKUP]]
    assert page.title() == "bonsaiq" and page.locator("#messages :is(img, script, b)").count() == 0


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("grammar", "root ::= my_rule", "line 1, column"),
        ("json_schema", "{type: object}", "JSON"),
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("dry_allowed_length", "-4", "dry_allowed_length"),
        ("max_tokens", "1,000", "should be a number"),
    ],
)
def test_a_bad_setting_is_shown_in_place_and_the_question_is_kept(visit, sapling, name, value, cause):
    page = visit(sapling.url)
    set_field(page, name, value)
    say(page, "Hello")
    expect(page.locator(f"label:has([name={name}]) + .error")).to_contain_text(cause)
    expect(page.locator(f"[name={name}]")).to_be_focused()
    expect(page.locator("#draft")).to_have_value("Hello")
    expect(page.locator("#messages li")).to_have_count(0)


def test_settings_reach_the_worker_and_regenerate_replaces_the_reply(visit, scripted, worker):
    page = visit(scripted.url)
    for name, value in {"dry_multiplier": "0,8", "dry_sequence_breakers": '["|"]', "top_k": "7"}.items():
        set_field(page, name, value)
    say(page, "Hello")
    finished(page)
    expect(last(page, ".thought .text")).to_be_hidden()
    last(page, "summary").click()
    expect(last(page, ".thought .text")).to_have_text("I think so.")
    first = worker.stepper.started[-1][1]
    assert (first.sampling.dry_multiplier, first.sampling.dry_sequence_breakers, first.sampling.top_k) == (
        0.8,
        ("|",),
        7,
    )

    with page.expect_response("**/events"):
        page.get_by_role("button", name="Regenerate").click()
    finished(page)
    again = worker.stepper.started[-1][1]
    assert again.prompt == first.prompt and again.sampling.seed != first.sampling.seed
    expect(page.locator(".assistant")).to_have_count(1)


def test_a_reply_goes_on_after_a_reload_and_escape_stops_it(visit, scripted):
    page = visit(scripted.url)
    say(page, ENDLESS)
    expect(last(page, ".answer")).to_contain_text(ANSWER)
    page.reload()
    expect(last(page, ".answer")).to_contain_text(ANSWER)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(last(page, ".figures")).to_contain_text("Stopped after")
    job = scripted.http.get(f"/v1/jobs/{scripted.jobs()[0]['id']}").json()
    assert job["status"] == "canceled"
    assert last(page, ".answer").text_content() == job["text"].partition("</think>\n\n")[2]


def test_a_broken_stream_resumes_with_nothing_doubled(visit, scripted):
    page, resumed_from = visit(scripted.url), []

    def cut_after_three_events(route):
        resumed_from.append(route.request.headers.get("last-event-id"))
        frames = route.fetch().text().split("\n\n")
        route.fulfill(
            body="\n\n".join(frames[:9]) + "\n\n" + "".join(frames[9:10])[:12], content_type="text/event-stream"
        )

    page.route("**/events", cut_after_three_events)
    say(page, "Hello")
    finished(page)
    assert last(page, ".answer").text_content() == ANSWER and len(resumed_from) > 1 and all(resumed_from[1:])


def test_the_place_in_the_queue_the_prefill_and_a_failure_are_shown(visit, scripted, worker):
    ahead = [scripted.post("/v1/jobs", prompt=ENDLESS).json()["id"] for _ in range(2)]
    page = visit(scripted.url)
    say(page, f"{BREAK} " + "word " * 600)
    expect(last(page, ".figures")).to_have_text("Number 2 in the queue")
    expect(page.locator("#fleet-view")).to_contain_text("2 waiting, 1 running")
    worker.stepper.step_s = 0.3
    for job in reversed(ahead):
        scripted.http.delete(f"/v1/jobs/{job}")
    expect(last(page, ".figures")).to_contain_text("Reading the prompt")
    expect(last(page, "progress")).to_be_visible()
    worker.stepper.step_s = 0
    expect(last(page, ".error")).to_be_visible()


def test_it_asks_for_a_key_and_keeps_it_over_a_reload(visit, redis, worker, tmp_path):
    (tmp_path / "config.toml").write_text(f'[[keys]]\nsha256 = "{hash_key("right")}"\ntenant = "ann"\n')
    with Api(redis.url, "--config", tmp_path / "config.toml") as api:
        page = visit(api.url)
        for key in ("wrong", " right "):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            if key == "wrong":
                expect(page.locator("dialog .error")).to_contain_text("key")
        expect(page.locator("#model option")).to_have_count(1)
        page.reload()
        say(page, "Hello")
        finished(page)
        assert worker.stepper.started[-1][0] == "ann"
        page.close()


def test_on_a_phone_in_the_dark(visit, scripted):
    page = visit(scripted.url, viewport={"width": 360, "height": 700}, is_mobile=True, color_scheme="dark")
    say(page, "x" * 300)
    finished(page)
    assert page.evaluate("Math.max(document.documentElement.scrollWidth, scroller.scrollWidth)") <= 360
    red, green, blue = map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor")))
    assert max(red, green, blue) < 50
    expect(page.get_by_label("Temperature")).to_be_hidden()
    page.get_by_role("button", name="Settings").press("Enter")
    expect(page.get_by_label("Temperature")).to_be_in_viewport()


def test_the_reference_shows_a_routes_fields_and_tries_it(visit, scripted):
    page = visit(scripted.url)
    page.goto(f"{scripted.url}/docs")
    route = page.locator("#routes > details", has_text="POST /v1/chat/completions")
    route.locator("summary").first.click()
    route.get_by_text("ChatRequest").click()
    expect(route.locator("dt:has-text('messages') + dd")).to_contain_text("required")
    route.get_by_label("Body").fill(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("chat.completion")


def test_a_page_from_elsewhere_can_neither_read_nor_queue(browser, scripted, tmp_path):
    (tmp_path / "page.html").write_text("<title>A downloaded file, whose origin is null</title>")
    before = scripted.jobs()
    with browser.new_context() as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        script = """(url) => Promise.allSettled([
            fetch(url), fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "Hi"}'})])"""
        outcomes = page.evaluate(script, f"{scripted.url}/v1/jobs")
    assert [outcome["status"] for outcome in outcomes] == ["rejected", "fulfilled"]
    assert len(scripted.jobs()) == len(before)
