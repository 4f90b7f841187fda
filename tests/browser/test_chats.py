"""Chats are kept, found, branched and moved, and tabs share them."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser.samples import ADD_CHATS
from tests.browser.stage import ANSWER, hold


def test_chats_are_searched_renamed_deleted_and_brought_back(visit, stage):
    user = visit(stage.url)
    user.chat("Junipers")
    user.new_chat()
    stage.script = ["An Érable is a maple."]
    user.chat("Maples")
    user.page.reload()
    expect(user.chats).to_have_text(["Maples", "Junipers"])
    search = user.page.get_by_label("Search chats")
    search.fill("erable MAPLES")
    expect(user.chats).to_have_text(["MaplesAn Érable is a maple."])
    search.press("Escape")

    user.button("Options for Junipers").click()
    user.page.get_by_label("Title").fill("<b>Conifers</b>")
    user.button("Rename").click()
    expect(user.chats).to_have_text(["Maples", "<b>Conifers</b>"])
    user.button("Options for Maples").click()
    user.button("Delete").click()
    expect(user.page.locator("#welcome")).to_be_visible()
    assert len(user.stored()["messages"]) == 2
    user.button("Undo").click()
    user.go_to("Maples")
    expect(user.answer).to_have_text("An Érable is a maple.")


def test_an_edit_or_a_retry_makes_a_branch_and_loses_nothing(visit, stage):
    user = visit(stage.url)
    user.chat("Oak")
    user.chat("Elm")
    first = stage.last_generation
    stage.script = ["Again."]
    user.reply.get_by_label("Retry").click()
    expect(user.answers).to_have_text([ANSWER, "Again."])
    assert stage.last_generation.prompt == first.prompt and stage.last_generation.sampling.seed != first.sampling.seed

    user.page.get_by_label("Edit question").first.click()
    user.page.get_by_label("Edited question").fill("Ash")
    user.button("Send as a new branch").click()
    expect(user.questions).to_have_text(["Ash"])
    user.await_end()
    assert "Oak" not in stage.last_prompt
    user.page.reload()
    user.page.get_by_label("Previous branch").click()
    expect(user.answers).to_have_text([ANSWER, "Again."])
    user.reply.get_by_label("Previous branch").click()
    expect(user.answers).to_have_text([ANSWER, ANSWER])


def test_two_tabs_keep_what_the_other_wrote(visit, stage):
    one = visit(stage.url)
    one.chat("Oak")
    two = one.second_tab()
    two.button("Rename, export or delete").click()
    two.page.get_by_label("Title").fill("Trees")
    two.button("Rename").click()
    # Both answer the same message: the first tab's job is taken only after the second's reply.
    held = []
    one.page.route("**/v1/jobs", lambda route: held.append(route))
    with one.page.expect_request("**/v1/jobs"):
        one.say("From one")
    two.chat("From two")
    expect(one.questions).to_have_text(["Oak", "From two"])
    held[0].continue_()
    expect(one.questions).to_have_text(["Oak", "From one"])
    expect(two.page.locator(".branches")).to_be_visible()
    expect(two.questions).to_have_text(["Oak", "From two"])
    expect(one.chats).to_have_text(["Trees"])


def test_a_reply_goes_on_while_another_chat_is_open(visit, stage):
    user = visit(stage.url)
    stage.script = ["Begun", rest := hold(), " and ended."]
    user.say("Oak")
    expect(user.answer).to_have_text("Begun")
    user.draft.fill("A draft")
    user.new_chat()
    expect(user.draft).to_have_value("")
    expect(user.page.get_by_label("Replying")).to_be_visible()
    rest.set()
    expect(user.page.get_by_label("Replying")).to_be_hidden()
    user.page.context.set_offline(True)
    user.go_to("Oak")
    expect(user.answer).to_have_text("Begun and ended.")
    expect(user.draft).to_have_value("A draft")


def test_an_export_holds_every_branch_and_imports_elsewhere(visit, stage):
    user = visit(stage.url)
    user.attach("notes.txt", b"Water them.")
    user.chat("Oak")
    stage.script = ["**Again.**"]
    user.reply.get_by_label("Retry").click()
    expect(user.answer).to_have_text("Again.")
    user.await_end()
    user.button("Rename, export or delete").click()
    assert user.download("Export Markdown").read_text() == (
        "# Oak\n\n## You\n\nFile: notes.txt\n```\nWater them.\n```\n\nOak\n\n"
        "## sapling\n\n> I think so.\n\n**Again.**\n"
    )
    exported = user.download("Export JSON").read_bytes()

    other = visit(stage.url)
    for content in (exported, b"\xef\xbb\xbf" + exported.replace(b"\n", b"\r\n")):
        other.import_chats(content)
        expect(other.toast).to_contain_text("Imported 1 chat.")
        other.button("Dismiss").click()
    other.go_to("Oak")
    expect(other.reply.locator(".branches")).to_have_text("2 / 2")
    expect(other.answer.locator("strong")).to_have_text("Again.")
    assert len(other.stored()["messages"]) == 3


def test_a_wrong_file_is_not_imported(visit, stage):
    user = visit(stage.url)
    chat = {"id": "c", "title": "Oak", "updated": 1, "leaf": "m"}
    message = {"id": "m", "chat": "c", "parent": "", "created": 1, "role": "user", "text": "", "attachments": []}
    good = {"format": "bonsaiq-chats", "version": 1, "chats": [chat], "messages": [message]}
    for content, cause in [
        ([], "not exported from this page"),
        (good | {"version": 2}, "its version is 2"),
        (good | {"chats": [chat | {"title": 1}]}, '"title"'),
        (good | {"messages": [message | {"parent": "m"}]}, "do not form conversations"),
        (good | {"messages": [message | {"attachments": [{"name": "a", "image": "http://127.0.0.1:9"}]}]}, "an image"),
    ]:
        user.import_chats(json.dumps(content).encode())
        expect(user.toast).to_contain_text(cause)
    assert user.stored() == {"chats": [], "messages": []}


def test_five_hundred_chats_are_listed_and_searched(visit, stage):
    user = visit(stage.url)
    user.page.evaluate(ADD_CHATS, 500)
    user.page.reload()
    expect(user.chats).to_have_count(500)
    user.page.get_by_label("Search chats").fill("tree499.")
    expect(user.chats).to_have_count(1)
    user.chats.click()
    expect(user.questions).to_contain_text("Of tree499.")


@pytest.mark.parametrize("ending", [{"ended": True}, {}], ids=["stopped", "running"])
def test_the_first_releases_conversation_becomes_a_chat(visit, stage, ending):
    user = visit(stage.url)
    reply = {"job": stage.job(), "raw": "Hello,", "tokens": 1, "thinking": False} | ending
    turns = json.dumps([{"question": "Oak", "reply": reply}])
    user.page.evaluate("(turns) => sessionStorage.setItem('turns', turns)", turns)
    user.page.reload()
    expect(user.chats).to_have_text(["Oak"])
    expect(user.answer).to_have_text("Hello," if ending else ANSWER)
