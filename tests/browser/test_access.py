"""Keys, a proxy's base path, and pages from elsewhere."""

import json

from playwright.sync_api import expect

from bonsaiq.api.access.config_file import hash_key
from tests.browser.proxy import proxied
from tests.browser.stage import Stage, hold


def test_a_key_is_asked_for_changed_and_forgotten(visit, tmp_path, picture):
    config = tmp_path / "config.toml"
    config.write_text("".join(f'[[keys]]\nsha256 = "{hash_key(n + "-key")}"\ntenant = "{n}"\n' for n in ("ann", "bob")))
    with Stage("--config", config) as stage:
        user = visit(stage.url)
        page, field = user.page, user.page.get_by_label("API key")
        field.fill("ann-k")
        field.press("Escape")
        expect(user.trouble).to_contain_text("This service needs a key.")
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
        picture(page, "keyless")
        user.button("Enter a key").click()
        field.fill("wrong")
        field.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("It was refused")
        picture(page, "refused")
        field.fill(" ann-key ")
        field.press("Enter")
        page.reload()
        user.chat("Oak")
        assert stage.worker.stepper.started[-1][0] == "ann"

        user.button("Key").click()
        field.fill("bob-key")
        page.get_by_label("Remember it").check()
        field.press("Enter")
        stage.script = ["Begun", hold()]
        other = user.second_tab()
        other.say("Elm")
        expect(other.answer).to_have_text("Begun")
        assert stage.worker.stepper.started[-1][0] == "bob"
        other.go_to("Fleet")
        expect(other.page.locator("#jobs")).to_contain_text("Your jobs")
        expect(other.page.locator("#jobs tbody tr")).to_have_count(1)
        expect(other.page.locator("#fleet-view").get_by_text("ann", exact=True)).to_have_count(0)
        expect(other.button("Cancel all")).to_have_count(0)
        other.page.close()

        user.button("Key").click()
        user.button("Forget").click()
        expect(user.trouble).to_contain_text("This service needs a key.")
        assert "-key" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        page.close()


def test_everything_works_under_a_base_path(visit, stage):
    with proxied(stage.url) as base:
        # Without the last slash, the browser looks ahead for files one folder up before the page adds it.
        slashless = visit(base, within=base.rpartition("/")[0]).page
        expect(slashless).to_have_url(f"{base}/")
        slashless.close()
        user = visit(f"{base}/")
        stage.script = ["**Fir**"]
        user.chat("Oak")
        expect(user.answer.locator("strong")).to_have_text("Fir")
        user.go_to("Fleet")
        expect(user.page.locator("#usage rect")).not_to_have_count(0)
        user.go_to("API")
        route = user.page.locator("#routes > details", has_text="POST /v1/chat/completions")
        route.locator("summary").first.click()
        route.get_by_text("ChatRequest").click()
        expect(route.locator("dt:has-text('messages') + dd")).to_contain_text("required")
        route.get_by_label("Body").fill(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
        route.get_by_role("button", name="Send").click()
        expect(route.locator("pre")).to_contain_text("chat.completion")
        user.page.goto(f"{base}/docs/")
        user.page.get_by_role("link", name="Chat").click()
        expect(user.chats).to_have_text(["Oak"])
        user.page.close()


def test_a_page_from_elsewhere_can_neither_read_nor_queue(chromium, stage, tmp_path):
    (tmp_path / "page.html").write_text("<title>A downloaded file, whose origin is null</title>")
    before = stage.api.jobs()
    with chromium.new_context() as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        script = """(url) => Promise.allSettled([
            fetch(url), fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "Hi"}'})])"""
        outcomes = page.evaluate(script, f"{stage.url}/v1/jobs")
    assert [outcome["status"] for outcome in outcomes] == ["rejected", "fulfilled"]
    assert len(stage.api.jobs()) == len(before)
