"""Ordinary conversations through the templates of published models: none is refused, and no text is lost."""

import re

import pytest

from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.paths import public_data
from tests.support.scripted_model import model_with

NOT_JINJA = "MiroThinker"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "QtoolQ", "parameters": CITY}}]
ROLES = {"s": "system", "u": "user", "a": "assistant"}
# s, u, a: a message of that role. e: an empty answer. c: a call. T: a call beside text. P: two calls.
# r: a result, of the last call first.
SHAPES = [
    "u", "su", "suau", "s", "sau", "ssuu", "uaau", "usu", "uas", "uasu", "suasu", "suasuasu", "suaus",
    "ucr", "sucr", "sucrau", "suTr", "suTrau", "suPrr", "suPrrau", "sucrcr", "sucraucr",
    "sucru", "sucrs", "sucrsau", "sucu", "sucur", "suPr", "scr", "sur", "suacr", "suscr", "sua", "sucra",
    "sueu", "sucreu", "suacrau", "sacr", "ssucrsu", "suTrTrau",
]  # fmt: skip


def chat_of(shape):
    """Each text is a word such as Q3Q. Also returns each city with its weather."""
    messages, open_calls, weathers = [], [], {}
    for place, letter in enumerate(shape):
        text = f"Q{place}Q"
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": text})
        elif letter == "e":
            messages.append({"role": "assistant", "content": ""})
        elif letter == "r":
            city = open_calls.pop() if open_calls else "none"
            weathers[city] = text
            messages.append({"role": "tool", "tool_call_id": city.lower(), "content": text})
        else:
            cities = [f"Q{place}{suffix}Q" for suffix in "xy"[: 1 + (letter == "P")]]
            open_calls += cities
            functions = {city: {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'} for city in cities}
            calls = [{"id": city.lower(), "function": function} for city, function in functions.items()]
            messages.append({"role": "assistant", "content": text if letter == "T" else None, "tool_calls": calls})
    return messages, weathers


def faults_of(model, shape):
    messages, weathers = chat_of(shape)
    body = {"messages": messages, "tools": TOOLS if set(shape) & set("cTPr") else []}
    try:
        prompt = model.tokenizer.decode(ChatRequest.parse(body).prompt(model).tokens)
    except InvalidRequest as error:
        return [f"{shape} is refused: {error}"]
    faults = [f"{shape} loses {word}" for word in re.findall(r"Q\w+Q", repr(body)) if word not in prompt]
    if not faults and sorted(weathers, key=prompt.find) != sorted(
        weathers, key=lambda city: prompt.find(weathers[city])
    ):
        faults.append(f"{shape} gives a result to another call")
    late = [f"Q{place}Q" for place, letter in enumerate(shape) if letter in "su" and place >= shape.find("u") >= 0]
    if not faults and "r" not in shape and sorted(late, key=prompt.find) != late:
        faults.append(f"{shape} changes the order")
    return faults


def test_no_published_template_refuses_or_loses_anything():
    paths = [path for path in sorted(public_data("templates").glob("*.jinja")) if path.stem != NOT_JINJA]
    assert len(paths) == 44
    faults = {}
    for path in [*paths, public_data("bonsai") / "chat_template.jinja"]:
        model = model_with(path.read_text(), "control")
        faults[path.stem] = [fault for shape in SHAPES for fault in faults_of(model, shape)]
    assert {name: found for name, found in faults.items() if found} == {}


def each_message(body):
    return "{% set ns = namespace() %}{% for m in messages %}" + body + "{% endfor %}"


CALLS = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
# Each has one habit of a published template that the public ones above do not show.
HABITS = {
    "content only as parts": ("{% for part in m.content %}|{{ part.text }}{% endfor %}", False),
    "the first system message goes to the top, wherever it is": (
        "{% set first = messages | selectattr('role', 'eq', 'system') | first %}"
        "{{ first.content if loop.first }}|{{ m.content if m != first }}",
        False,
    ),
    "users and the assistant alternate across a system message": (
        "{% if m.role != 'system' %}{{ raise_exception('order') if m.role == ns.last }}{% set ns.last = m.role %}"
        "{% endif %}|{{ m.content }}",
        False,
    ),
    "calls only where the content is null": (
        "{% if m.content is none %}" + CALLS + "{% endif %}{{ m.content or '' }}",
        True,
    ),
    "text only beside the first call": (
        "{{ m.content if not (m.tool_calls and ns.called) }}{% set ns.called = ns.called or m.tool_calls %}" + CALLS,
        True,
    ),
    "ids of nine characters or more": (
        "{{ m.content }}{{ raise_exception('id') if m.role == 'tool' and m.tool_call_id | length < 9 }}"
        "{% for c in m.tool_calls if c.id | length < 9 %}{{ raise_exception('id') }}{% endfor %}" + CALLS,
        True,
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_no_habit_of_a_template_refuses_or_loses_anything(habit):
    body, writes_calls = HABITS[habit]
    model = model_with(each_message(body), "control")
    assert model.chat_format().calls.writes_calls == writes_calls
    assert [fault for shape in SHAPES for fault in faults_of(model, shape)] == []
