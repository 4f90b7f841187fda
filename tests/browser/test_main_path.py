"""Against `bonsaiq serve` and a real model, in both browsers."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.user import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("browser", ["chromium", "firefox"])
def test_a_chat_is_held_branched_kept_and_counted(visit, sapling, picture, browser, device):
    user = visit(sapling.url, DEVICES[device], browser)
    expect(user.field("top_k")).to_have_attribute("placeholder", "40")
    user.set(temperature="0")
    user.chat("Count from 3 to 30.")
    expect(user.answer).to_contain_text("29, 30")
    expect(user.answer).not_to_contain_text("think>")
    user.chat("What is the capital of Peru?")
    assert int(re.search(r"(\d+) cached", user.figures.inner_text())[1]) >= 14  # up to the stripped thought
    expect(user.page.locator("#context")).to_contain_text(re.compile(r"^\d+ / 2,048 tokens"))

    user.set(json_schema=json.dumps({"const": {"tree": "fir"}}))
    user.reply.get_by_label("Retry").click()
    expect(user.reply.locator(".branches")).to_have_text("2 / 2")
    user.await_end()
    user.page.reload()
    expect(user.answer.locator("pre .name")).to_have_text('"tree"')
    picture(user.page, "chat")

    user.new_chat()
    user.go_to("Count from 3")
    expect(user.questions).to_have_count(2)
    user.go_to("Fleet")
    expect(user.page.locator("#workers")).to_contain_text("0 of 2")
    expect(user.page.locator("#usage rect")).not_to_have_count(0)
    picture(user.page, "fleet")
