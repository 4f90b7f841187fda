"""How a reply is shown, whole and as it streams."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser.samples import CODE, MARKDOWN, tokens_of
from tests.browser.stage import hold

HOSTILE = """<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b>

[a](javascript:document.title=3) ![b](http://127.0.0.1:9/b.png) <iframe src="http://127.0.0.1:9"></iframe>

```"><img src=x>
</pre><style>@import "http://127.0.0.1:9";</style>
```"""
_FROM_END = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"


def test_markdown_is_shown_and_copied_as_it_was_written(visit, stage):
    user = visit(stage.url, permissions=["clipboard-read", "clipboard-write"])
    text = MARKDOWN + "\n```one()``` line\n\n````md\n```c\nx\n```\n````\nSo: ```sh\nls```\nafter"
    stage.script = [piece for token in tokens_of(text, len(text))[:90] for piece in (token, 0.01)]
    stage.script.append(text.removeprefix("".join(stage.script[::2])))
    user.chat("Oak")
    answer = user.answer
    expect(answer.locator("> p").last).to_have_text("after")
    expect(answer.get_by_role("heading")).to_have_text("Caring for a juniper")
    expect(answer.locator("> p").first).to_contain_text("when 2**3 + 4**2 hours")
    expect(answer.locator("ol ul li")).to_have_text("from above")
    expect(answer.get_by_role("cell")).to_have_text(["Summer", "1"])
    expect(answer.get_by_role("link")).to_have_attribute("href", "http://127.0.0.1:9/guide")
    expect(answer.locator("pre .keyword").first).to_have_text("def")
    expect(answer.locator("p code")).to_have_text(["water()", "one()"])
    assert answer.locator("pre").all_text_contents() == [CODE, "```c\nx\n```", "ls"]
    for label, copied in {"Copy code": CODE, "Copy reply": text}.items():
        user.button(label).first.click()
        expect(user.button(label).first).to_contain_class("copied")
        assert user.page.evaluate("navigator.clipboard.readText()") == copied


def test_markup_runs_no_script_and_loads_no_address(visit, stage):
    user = visit(stage.url)
    stage.script = [HOSTILE]
    user.chat(HOSTILE)
    expect(user.answer.locator("pre")).to_contain_text("</pre><style>")
    expect(user.answer.locator("p").first).to_have_text(HOSTILE.partition("\n")[0])
    assert user.questions.text_content() == HOSTILE
    assert user.page.locator(":is(#messages, #chat-list, #title) :is(img, script, b, iframe, style)").count() == 0
    assert all(link.get_attribute("href").startswith("http://") for link in user.answer.locator("a").all())


@pytest.mark.parametrize("name", ["json_schema", "grammar"])
def test_a_constrained_reply_is_verbatim_and_wraps(visit, stage, name):
    user = visit(stage.url)
    stage.script = [text := json.dumps({"*a*": ["# fir"] * 99, "b": "x" * 300})]
    user.set(**{name: {"json_schema": '{"type": "object"}', "grammar": "root ::= .*"}[name]})
    user.chat("Oak")
    code = user.answer.locator("pre")
    expect(code).to_have_text(text)
    assert code.evaluate("(node) => node.scrollWidth <= node.clientWidth && node.clientHeight > 100")


@pytest.mark.parametrize("opening", ["", "- ", "```python\n"], ids=["paragraph", "list", "code"])
def test_a_selection_stays_while_the_reply_grows(visit, stage, opening):
    user = visit(stage.url)
    stage.script = [f"{opening}juniper needles", rest := hold(), " are sharp", 0.2, "\n\nand green."]
    user.say("Oak")
    expect(user.answer.locator("p:not(.plain), pre")).to_have_text("juniper needles")
    user.answer.locator("p, pre").dblclick(position={"x": 30, "y": 18})
    rest.set()
    user.await_end()
    expect(user.answer).to_contain_text("and green.")
    assert user.page.evaluate("String(getSelection())") == "juniper"


def test_the_end_is_followed_until_the_reader_scrolls_up(visit, stage):
    user = visit(stage.url)
    second, third = hold(), hold()
    stage.script = [MARKDOWN * 2, 0.2, "\n" + MARKDOWN * 2, second, "\n" + MARKDOWN, third, "\n" + MARKDOWN * 2]
    user.say("Oak")
    tables = user.answer.locator("table")
    expect(tables).to_have_count(4)
    user.until(f"{_FROM_END} < 2")
    user.page.mouse.move(700, 300)
    user.page.mouse.wheel(0, -9000)
    user.until("scroller.scrollTop === 0")
    second.set()
    expect(tables).to_have_count(5)
    assert user.page.evaluate("scroller.scrollTop") == 0
    user.button("Go to the end").click()
    third.set()
    expect(tables).to_have_count(7)
    user.until(f"{_FROM_END} < 2")
