"""Tool results reach the calls that they answer."""

from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.api.chat.history import NO_RESULT, bind_results, past_call

ASK = {"role": "user", "content": "?"}


def calls(*ids, name="f", content=""):
    made = [past_call(call_id, name, {"place": place}) for place, call_id in enumerate(ids)]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(call_id, content, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


def contents(*messages):
    return [message["content"] for message in bind_results(messages)]


@given(st.permutations([result(name, name.upper()) for name in "abcd"] + [ASK]))
def test_results_in_any_order(heard):
    assert contents(calls(*"abcd"), *heard) == ["", *"ABCD", "?"]


def test_a_missing_result_does_not_shift_the_others():
    assert contents(calls("a", "b"), result("b", "B")) == ["", NO_RESULT, "B"]
    assert contents(calls("a"), ASK) == ["", NO_RESULT, "?"]
    assert contents(ASK, calls("a")) == ["?", ""]


def test_without_a_known_id_the_name_decides_and_then_the_order():
    assert contents(calls("a", "b"), result("mangled", "B"), result("a", "A")) == ["", "A", "B"]
    assert contents(calls(None, None), result("", "A"), result("", "B")) == ["", "A", "B"]
    assert contents(calls("x", "x"), result("x", "A"), result("x", "B")) == ["", "A", "B"]
    assert contents(calls(None), calls(None, name="g"), result("", "G", name="g"), result("", "F")) == ["", "F", "G"]


def test_calls_in_successive_messages_are_one_turn():
    said = [calls("a", content="One."), calls("b"), {"role": "assistant", "content": "Two."}]
    assert contents(*said, result("b", "B"), result("a", "A")) == ["One.\n\nTwo.", "A", "B"]


def test_further_results_of_a_call_are_kept():
    assert contents(calls("a", "b"), result("a", "1"), result("b", "B"), result("a", "2")) == ["", "1\n2", "B"]


def test_a_late_result_names_its_call_and_takes_no_others_place():
    *_, open_result, late = bind_results([calls("a"), ASK, calls("b", name="g"), result("a", "A")])
    assert (open_result["content"], late["role"]) == (NO_RESULT, "user")
    assert late["content"] == (
        'The result of the earlier call {"name": "f", "arguments": {"place": 0}}:\n<tool_response>\nA\n</tool_response>'
    )


IDS = st.sampled_from(["", "a", "b", "call_0_0", "call_1_0"])
TURNS = st.lists(
    st.just(ASK)
    | st.lists(IDS, min_size=1, max_size=3).map(lambda ids: calls(*ids))
    | IDS.map(lambda i: result(i, "")),
    max_size=8,
)


@given(TURNS, TURNS)
def test_any_history_keeps_its_text_and_its_prefix_and_pairs_off(first, second):
    messages = [message | {"content": f"<{place}>"} for place, message in enumerate([*first, ASK, calls("a"), *second])]
    bound = bind_results(messages)
    text = "".join(message["content"] for message in bound)
    assert all(text.count(message["content"]) == 1 for message in messages)
    earlier = bind_results(messages[: len(first) + 1])
    assert bound[: len(earlier)] == earlier

    ids = [call["id"] for message in bound for call in message.get("tool_calls", ())]
    assert all(ids) and len(set(ids)) == len(ids)
    answered = ids[: len(ids) - len(bound[-1].get("tool_calls", ()))]
    assert [message["tool_call_id"] for message in bound if message["role"] == "tool"] == answered
