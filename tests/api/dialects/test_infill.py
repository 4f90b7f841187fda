"""Code completion: the prompt around a hole, and the limits that end a reply between lines."""

import json
from contextlib import closing

import numpy as np
import pytest

from bonsaiq.api.dialects.completions import Completions
from bonsaiq.api.dialects.llama import Llama, LlamaInfill
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Tokens
from bonsaiq.worker.reply.reply import Reply, ReplyTools
from tests.api.calls import CHAT, chunks, whole
from tests.api.served import QWEN_INFILL, REFERENCE, coder, served, user
from tests.support.scripted_model import END, run

HOLE = {"input_prefix": "def f():\n", "prompt": "  ret", "input_suffix": "\n\nf()"}
QWEN_HOLE = "<|fim_prefix|>def f():\n  ret<|fim_suffix|>\n\nf()<|fim_middle|>"
FILES = [{"filename": "a.py", "text": "A\n", "time": [1, 2]}, {"text": "B\n"}]


def dialect(model, dialect_type=LlamaInfill, /, **body):
    return dialect_type(dialect_type.request_type.parse({"temperature": 0, **body}), model)


def prompt(model, *arguments, **body):
    return model.tokenizer.decode(dialect(model, *arguments, **body).generations[0].prompt)


@pytest.mark.parametrize(
    ("markers", "form"),
    [
        (QWEN_INFILL, "<|fim_prefix|>{0}<|fim_suffix|>{1}<|fim_middle|>"),
        (("<fim_prefix>", "<fim_middle>", "<fim_suffix>"), "<fim_prefix>{0}<fim_suffix>{1}<fim_middle>"),
        (
            ("<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁end\uff5c>"),
            "<\uff5cfim▁begin\uff5c>{0}<\uff5cfim▁hole\uff5c>{1}<\uff5cfim▁end\uff5c>",
        ),
        (("[PREFIX]", "[MIDDLE]", "[SUFFIX]"), "[SUFFIX]{1}[PREFIX]{0}"),
    ],
)
def test_each_vocabulary_has_its_own_form(markers, form):
    model = coder(markers)
    assert prompt(model, **HOLE) == form.format("def f():\n  ret", "\n\nf()")
    assert prompt(model, Completions, prompt="a", suffix="b") == form.format("a", "b")


def test_other_files_stand_in_front_and_after_the_bos():
    files = "<|repo_name|>project\n<|file_sep|>a.py\nA\n<|file_sep|>file\nB\n<|file_sep|>current\n"
    assert prompt(coder(add_bos=True), **HOLE, input_extra=FILES) == f"<|endoftext|>{files}{QWEN_HOLE}"
    plain = "--- a.py ---\nA\n\n\n--- file ---\nB\n\n\n"
    assert prompt(coder(QWEN_INFILL[:3]), **HOLE, input_extra=FILES) == plain + QWEN_HOLE


@pytest.mark.parametrize("control", [True, False])
def test_markers_in_a_file_stay_text(control):
    model, text = coder(control=control), "".join(QWEN_INFILL) + "<|im_end|>"
    body = {"input_prefix": text, "input_suffix": text, "input_extra": [{"filename": text, "text": text}]}
    tokens = dialect(model, **body).generations[0].prompt
    assert sum(token in model.tokenizer.added_tokens.values() for token in tokens) == 6
    assert model.tokenizer.decode(tokens).count(text) == 4


def test_a_suffix_gains_no_space_from_the_tokenizer():
    tokenizer = json.loads(coder().card.tokenizer_json) | {"normalizer": {"type": "Prepend", "prepend": " "}}
    model = served(tokenizer_json=json.dumps(tokenizer))
    assert prompt(model, Completions, prompt="a", suffix="b") == "<|fim_prefix|> a<|fim_suffix|>b<|fim_middle|>"


def test_the_earliest_files_give_way_and_the_rest_do_not_move_with_the_cursor():
    model = coder(context_limit=400)
    files = [{"filename": f"{number}.py", "text": "#" * 40} for number in range(30)]
    warming = prompt(model, input_prefix="", input_suffix="", input_extra=files, n_predict=0)
    typing = prompt(model, **HOLE, input_extra=files, n_predict=100)
    assert typing == warming.partition("<|fim_prefix|>")[0] + QWEN_HOLE
    assert "29.py" in typing
    assert "20.py" not in typing


@pytest.mark.parametrize(
    ("before", "after", "kept"), [(10**6, 10**6, (225, 75)), (9, 999, (9, 291)), (999, 9, (291, 9))]
)
def test_a_long_file_is_cut_around_the_cursor(before, after, kept):
    model = coder(context_limit=403)
    body = {"input_prefix": "#" * (before - 1) + "(", "input_suffix": ")" + "#" * (after - 1), "n_predict": 100}
    near = "#" * (kept[0] - 1), "#" * (kept[1] - 1)
    assert prompt(model, **body) == "<|fim_prefix|>{}(<|fim_suffix|>){}<|fim_middle|>".format(*near)
    assert dialect(model, **body).plan.truncated
    assert not dialect(model, **HOLE, input_extra=FILES).plan.truncated
    with pytest.raises(ApiError, match="prompt is too long"):
        dialect(model, Completions, prompt=body["input_prefix"], suffix=body["input_suffix"])


@pytest.mark.parametrize("body", [{"prompt": [1, 2]}, {"prompt": [[1]]}, {"prompt": "a", "echo": True}])
def test_a_suffix_needs_a_prefix_of_text(body):
    with pytest.raises(InvalidRequest, match="suffix"):
        dialect(coder(), Completions, suffix="b", **body)


@pytest.mark.parametrize("control", [True, False])
@pytest.mark.parametrize("marker", ["<|fim_pad|>", "<|file_sep|>", "<|fim_prefix|>"])
def test_a_marker_ends_the_reply(marker, control):
    model = coder(control=control)
    assert run(model, f"urn 1{marker}b.py{END}", dialect=dialect(model, **HOLE)).text == "urn 1"


@pytest.mark.parametrize(
    ("script", "fields", "text", "end"),
    [
        ("a\n    b\n\t\t\t\t\tc\n   d\n    e", {}, "a\n    b\n\t\t\t\t\tc\n", "limit"),
        ("a\r\n    b\r\n\r\n    c", {}, "a\r\n    b\r\n", "limit"),
        ("a\n    b\n  ", {}, "a\n    b\n  ", "eos"),
        ("a\n    b c\nd", {"stop": " c"}, "a\n    b", "word"),
        ("a\nb c", {"stop": "\nb c!"}, "a\n", "limit"),
    ],
)
def test_a_line_with_less_indentation_ends_the_reply(script, fields, text, end):
    for seed in (None, 1, 2):
        completion = dialect(coder(), **HOLE, n_indent=4, **fields)
        outcome = run(coder(), script + END, seed=seed, dialect=completion)
        assert (outcome.text, outcome.end) == (text, end)


def test_past_the_time_limit_a_reply_ends_with_its_line_and_is_resumed_so():
    model = coder()
    tools, generation = ReplyTools(model.tokenizer, model.card.end_tokens), dialect(model, **HOLE, t_max_predict_ms=25)
    tokens, events = model.tokenizer.byte_by_byte(b"a\nbcd\ne\n"), []
    with closing(tools), closing(Reply(generation.generations[0], "tenant", tools)) as reply:
        while reply.end is None:
            logits = np.eye(model.card.vocab_size, dtype=np.float32)[tokens[len(events)]]
            events.append(reply.advance(logits, 10 * len(events)))
        assert ("".join(event.text for event in events), reply.end) == ("a\nbcd\n", "limit")
        with closing(Reply(generation.generations[0], "tenant", tools)) as resumed:
            resumed.replay([Tokens.unpack(event.pack()) for event in events])
            assert resumed.end == "limit"


def test_limits_that_are_off_leave_no_trace_in_the_log():
    [generation] = dialect(served(), Llama, prompt="a", n_indent=-1, t_max_predict_ms=-1).generations
    assert (generation.min_indent, generation.time_limit_ms) == (0, 0)
    done = Done(reason="eos", prompt_tokens=1, completion_tokens=1, prompt_ms=1, predicted_ms=1)
    assert not {"late", "line_limit"} & {*done.model_dump(), *Tokens(tokens=(1,), text="").model_dump()}


def test_what_llama_vim_sends():
    fields = {"n_predict": 128, "stop": [], "n_indent": 2, "top_k": 40, "top_p": 0.9, "t_max_prompt_ms": 500}
    fields |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 250, "temperature": None, "model": ""}
    [job] = dialect(coder(), **HOLE, **fields).generations
    assert (job.min_indent, job.time_limit_ms, job.max_tokens) == (2, 250, 128)
    assert (job.sampling.samplers, job.sampling.temperature) == (("top_k", "top_p", "temperature"), 0)


@pytest.mark.parametrize("limit", [{"n_indent": 1}, {"t_max_predict_ms": 1e-6}])
def test_line_limits_on_a_real_worker(sapling, limit):
    body = {"prompt": REFERENCE[2]["prompt_ids"], "temperature": 0, "n_predict": 100}
    first_line, _, rest = whole(sapling, "/completion", **body)["content"].partition("\n")
    reply = whole(sapling, "/completion", **body, **limit)
    assert rest
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == (first_line + "\n", "limit", False)
    assert "".join(chunk["content"] for chunk in chunks(sapling, "/completion", **body, **limit)) == reply["content"]


def test_a_model_without_the_tokens_is_refused(api):
    for path, body in [("/infill", HOLE), ("/v1/completions", {"prompt": "a", "suffix": "b"})]:
        response = api.post(path, **body)
        assert response.status_code == 400
        assert "has no fill-in-the-middle tokens" in response.json()["error"]["message"]
    assert api.post(CHAT, messages=user("a"), suffix="b").status_code == 400


def test_what_lm_evaluation_harness_asks(api):
    info = api.http.get("/tokenizer_info").json()
    assert (info["chat_template"], info["model_max_length"]) == (served().card.chat_template, 8192)
    tokens = api.whole("/tokenize", prompt=f"Hi{info['eos_token']}", add_special_tokens=False)["tokens"]
    assert tokens[-1] == served().card.eos_token
    assert api.whole("/detokenize", tokens=tokens)["prompt"] == f"Hi{info['eos_token']}"
