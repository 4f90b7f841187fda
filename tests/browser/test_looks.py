"""Every screen and state, checked by axe and for what a finger and a small screen need."""

import pytest
from playwright.sync_api import expect

from tests.browser.samples import MARKDOWN
from tests.browser.stage import hold
from tests.browser.user import DESKTOP, PHONE
from tests.support.paths import ROOT

AXE = ROOT / "build/npm/node_modules/axe-core/axe.min.js"
_SERIOUS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => impact === "serious" || impact === "critical")
    .map(({id, nodes}) => [id, nodes[0].html, nodes[0].failureSummary])"""
_SMALL_TARGETS = """[...document.querySelectorAll("button, .button, nav a, select, textarea, .tick, aside summary")]
    .filter((node) => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44)
    .map((node) => node.outerHTML)"""
_TOO_WIDE = """[document.documentElement, ...document.querySelectorAll("#centre, [role=region], aside, dialog")]
    .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id)"""


@pytest.mark.parametrize(("device", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop", "phone"])
def test_every_state_is_accessible_and_fits(visit, stage, picture, device, scheme):
    user = visit(stage.url, device, color_scheme=scheme)
    page = user.page

    def check(state):
        picture(page, state)
        if not page.evaluate("'axe' in window"):
            page.evaluate(AXE.read_text() + ";null")
        assert page.evaluate(_SERIOUS) == [], state
        assert page.evaluate(_TOO_WIDE) == [], state
        assert device is DESKTOP or page.evaluate(_SMALL_TARGETS) == [], state

    expect(page.locator("#welcome")).to_be_visible()
    check("welcome")
    stage.script = [MARKDOWN]
    user.attach("notes on junipers.txt", b"Water them.")
    user.chat("How do I care for a juniper? " + "x" * 100)
    expect(user.answer.locator("table")).to_be_visible()
    check("reply")
    page.get_by_label("Edit question").click()
    check("edit")
    stage.script = [hold()]
    user.button("Send as a new branch").click()
    expect(page.locator(".branches")).to_be_visible()
    user.set(top_p="95", json_schema='{"requierd": [],\n "type": "array",\n "uniqueItems": true}')
    user.attach("tree.png", b"x", "image/png")
    expect(user.notice).to_be_visible()
    check("running")
    user.button("Stop").click()
    user.say("Again")
    expect(page.locator(".notes .error")).to_be_visible()
    check("mistake")
    user.button("Close settings").click()
    user.button("Rename, export or delete").click()
    check("options")
    user.button("Cancel").click()
    user.open_panel("chats")
    check("chats")
    user.button("Key").click()
    check("key")
    user.button("Cancel").click()
    for tenant in ("ann", "bob", "ann"):
        stage.job(tenant)
    user.go_to("Fleet")
    expect(page.locator("#jobs tbody tr")).to_have_count(3)
    check("fleet")
    page.locator("#usage").scroll_into_view_if_needed()
    page.context.set_offline(True)
    expect(user.trouble).to_be_visible()
    check("offline")
    page.context.set_offline(False)
    page.goto(f"{stage.url}/docs")
    page.get_by_text("POST /v1/jobs").click()
    check("docs")


def test_the_theme_follows_the_system_until_one_is_chosen(visit, stage):
    user = visit(stage.url, color_scheme="dark")
    expect(user.page.locator("body")).to_have_css("background-color", "rgb(21, 25, 21)")
    user.open_panel("settings")
    user.page.get_by_text("This browser", exact=True).click()
    user.page.get_by_label("Theme").select_option("light")
    user.page.reload()
    expect(user.page.locator("body")).to_have_css("background-color", "rgb(252, 251, 248)")
