"""Settings reach the worker as they were typed, and a mistake is shown where it was made."""

import pytest
from playwright.sync_api import expect

from tests.browser.user import DEVICES

# A setting, its text with | where the caret should come, and a part of the message.
MISTAKES = [
    ("grammar", 'root ::= "🌳" a\n' + "\n" * 30 + 'a ::= "🌳" |missing', "missing"),
    ("json_schema", '{"type": "object",\n |required: []}', "line 2, column 2"),
    ("json_schema", '{"enum": [1|,]}', "the comma has nothing after it"),
    ("json_schema", '{"properties": {"a": {"type": "array", |"uniqueItems": true}}}', "uniqueItems"),
    ("dry_allowed_length", "-4|", "greater than or equal to"),
    ("max_tokens", "1,000|", "should be a number"),
]


@pytest.mark.parametrize("device", DEVICES)
def test_a_mistake_is_in_view_with_the_caret_on_it(visit, stage, device):
    user = visit(stage.url, DEVICES[device])
    for name, marked, cause in MISTAKES:
        before, _, after = marked.partition("|")
        user.set(**{name: before + after})
        user.say("Oak")
        message, field = user.page.locator(f"#{name}-notes .error"), user.field(name)
        expect(message).to_contain_text(cause)
        expect(message).to_be_in_viewport(ratio=1)
        expect(field).to_be_in_viewport(ratio=1)
        expect(field).to_be_focused()
        assert field.evaluate("(field) => field.value.slice(0, field.selectionStart)") == before
        assert before.count("\n") < 9 or field.evaluate("(field) => field.scrollTop") > 0
        user.button("Reset").click()
    expect(user.draft).to_have_value("Oak")
    expect(user.questions).to_have_count(0)


def test_what_is_allowed_but_seldom_meant_gets_a_warning(visit, stage):
    user = visit(stage.url)
    schema = '{"properties": {"requierd": {"maxLenght": 3}}, "requierd": [], "const": {"any": 1}, "x-own": 1}'
    user.set(top_p="95", temperature="70", json_schema=schema)
    user.button("Check Top-p").click()
    expect(user.field("top_p")).to_be_focused()
    expect(user.page.locator(".notes .warning")).to_contain_text(
        ["70 is unusual", "Did you mean 0.95?", "Did you mean “maxLength”?", "Did you mean “required”?"]
    )
    expect(user.page.locator(".notes .warning")).to_have_count(4)


def test_settings_reach_the_worker_unrounded(visit, stage):
    user = visit(stage.url)
    user.set(system="Be brief.", dry_multiplier="0,8", dry_sequence_breakers='["|"]', seed="9007199254740993")
    user.set(json_schema='{"const": 1234567890123456789}')
    user.page.reload()
    user.chat("Oak")
    sampling = stage.last_generation.sampling
    assert (sampling.dry_multiplier, sampling.dry_sequence_breakers, sampling.seed) == (0.8, ("|",), 2**53 + 1)
    assert "1234567890123456789" in repr(stage.last_generation) and "Be brief." in stage.last_prompt
