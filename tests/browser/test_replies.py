"""A reply's wait, its stop, and trouble on the way."""

import pytest
from playwright.sync_api import expect

from bonsaiq.protocol.events import Failed, Progress
from tests.browser.stage import ANSWER, hold
from tests.browser.user import PHONE


def test_the_place_in_the_queue_the_time_left_and_a_failure_are_shown(visit, stage, picture):
    user = visit(stage.url)
    stage.script = [hold()]
    ahead = [stage.job() for _ in range(2)]
    user.open_panel("settings")
    user.field("reasoning_effort").select_option("none")
    user.say("Oak")
    expect(user.figures).to_have_text("Number 2 in the queue")
    # Ten tokens a second, once the cached ones are left out.
    reading = Progress(processed=1500, cached=500, total=9300, workers=3, elapsed_ms=100_000)
    stage.script = [hold(reading), Failed(code="invalid", message="the grammar allows no token")]
    for job in reversed(ahead):
        stage.api.http.delete(f"/v1/jobs/{job}")
    expect(user.figures).to_have_text("Reading the prompt: 1,500 of 9,300 tokens · about 13 min left · 3 workers")
    picture(user.page, "reading")
    stage.script[0].set()
    expect(user.reply.get_by_role("alert")).to_contain_text("the grammar allows no token")
    picture(user.page, "failed")


def test_a_reply_goes_on_after_a_reload_and_escape_stops_it(visit, stage):
    user = visit(stage.url)
    stage.script = ["Begun", more := hold(), " and more", hold()]
    user.say("Oak")
    expect(user.answer).to_have_text("Begun")
    user.page.reload()
    more.set()
    expect(user.answer).to_have_text("Begun and more")
    user.page.keyboard.press("Escape")
    expect(user.figures).to_contain_text("Stopped after")
    stage.api.await_status(stage.last_job, "canceled")


def test_an_ended_reply_never_looks_unstarted_while_it_is_stored(visit, stage):
    user = visit(stage.url)
    stage.script = ["Begun", rest := hold()]
    user.say("Oak")
    expect(user.answer).to_have_text("Begun")
    user.page.evaluate("IDBIndex.prototype.getAll = () => ({})")  # The chat is never read again.
    rest.set()
    user.await_end()
    with user.page.expect_response("**/v1/status"):
        pass
    expect(user.answer).to_have_text("Begun")
    user.await_end()


def test_a_broken_stream_resumes_with_nothing_doubled(visit, stage):
    user, resumed_from = visit(stage.url), []
    stage.script = [piece for letter in ANSWER for piece in (letter, 0.02)]

    def cut_inside_an_event(route):
        resumed_from.append(route.request.headers.get("last-event-id"))
        frames = route.fetch().text().split("\n\n")
        body = "\n\n".join(frames[:5]) + "\n\n" + "".join(frames[5:6])[:12]
        route.fulfill(body=body, content_type="text/event-stream")

    user.page.route("**/events", cut_inside_an_event)
    user.chat("Oak")
    expect(user.answer).to_have_text(ANSWER)
    assert len(resumed_from) > 1 and all(resumed_from[1:])


def test_a_partial_reply_stays_if_its_job_is_gone(visit, stage):
    user = visit(stage.url)
    stage.script = ["Half a reply", hold()]
    user.say("Oak")
    expect(user.answer).to_have_text("Half a reply")
    address, job = user.page.url, stage.last_job
    user.page.goto(f"{stage.url}/docs")
    for _ in ("cancel", "erase"):
        stage.api.http.delete(f"/v1/jobs/{job}")
    user.page.goto(address)
    expect(user.reply.get_by_role("alert")).to_have_text("The service no longer has the rest of this reply.")
    expect(user.answer).to_have_text("Half a reply")


def test_trouble_is_shown_on_an_idle_phone_and_goes_on_recovery(visit, stage):
    user = visit(stage.url, PHONE)
    expect(user.page.locator("#model")).to_have_value("sapling")
    user.page.context.set_offline(True)
    expect(user.trouble).to_have_text("The service cannot be reached.")
    expect(user.trouble).to_be_in_viewport()
    user.say("Oak")
    expect(user.notice).to_contain_text("Not sent.")
    user.page.context.set_offline(False)
    expect(user.trouble).to_be_hidden()
    expect(user.notice).to_be_hidden()
    expect(user.draft).to_have_value("Oak")


def test_a_hung_service_is_reported_and_stop_still_works(visit, stage):
    user = visit(stage.url)
    stage.script = ["Begun", hold()]
    user.say("Oak")
    expect(user.answer).to_have_text("Begun")
    with stage.hung():
        expect(user.trouble).to_have_text("The service is not answering.")
        user.button("Stop").click()
        expect(user.figures).to_contain_text("Stopped after")
        user.say("Elm")
        user.draft.press("Escape")
        expect(user.button("Send")).to_be_visible()
        expect(user.draft).to_have_value("Elm")
    expect(user.trouble).to_be_hidden()
    stage.api.await_status(stage.last_job, "canceled")
    expect(user.questions).to_have_text(["Oak"])


def test_a_double_click_on_send_does_not_stop_the_reply(visit, stage):
    user = visit(stage.url)
    stage.script = ["Begun", rest := hold()]
    user.draft.fill("Oak")
    user.button("Send").dblclick(delay=60)
    expect(user.answer).to_have_text("Begun")
    rest.set()
    user.await_end()


@pytest.mark.parametrize("panel", ["chats", "settings"])
def test_escape_that_closes_something_else_leaves_the_reply_alone(visit, stage, panel):
    user = visit(stage.url, PHONE)
    stage.script = ["Begun", rest := hold()]
    user.say("Oak")
    expect(user.answer).to_have_text("Begun")
    user.draft.dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    user.open_panel(panel)
    user.page.keyboard.press("Escape")
    expect(user.page.locator(f"#{panel}-panel")).to_be_hidden()
    for opener in ("Rename, export or delete", "Edit question"):
        user.button(opener).click()
        user.page.keyboard.press("Escape")
    rest.set()
    user.await_end()


def test_enter_sends_but_on_a_phone_it_starts_a_line(visit, stage):
    desktop, phone = visit(stage.url), visit(stage.url, PHONE)
    for key in ("a", "Shift+Enter", "b"):
        desktop.draft.press(key)
    desktop.draft.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    for key in ("c", "Enter"):
        desktop.draft.press(key)
    phone.draft.press_sequentially("a\nbc")
    phone.button("Send").tap()
    for user in (desktop, phone):
        assert user.questions.text_content() == "a\nbc"
    for name in ("grammar", "json_schema", "dry_sequence_breakers"):
        assert phone.field(name).evaluate("(f) => [f.autocapitalize, f.spellcheck]") == ["none", False]
