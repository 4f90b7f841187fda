"""A gate that guesses ahead and rewinds gives the masks of one that never did."""

import random
from contextlib import closing

import numpy as np
import pytest

from bonsaiq.api.chat.formats import granite, harmony, hermes, qwen
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.reply.constraints.base import allows
from bonsaiq.worker.reply.reply import Reply, ReplyTools
from tests.support.scripted_model import chat, model_using, run

TOOLS = {"tools": [{"function": {"name": "f"}}]}
CASES = [
    ("text", hermes.THOUGHT, qwen.CALLS, TOOLS),
    ("text", hermes.THOUGHT, qwen.CALLS, TOOLS | {"tool_choice": "required"}),
    ("text", granite.THOUGHT, granite.CALLS, TOOLS | {"json_schema": {"type": "object"}}),
    ("control", harmony.THOUGHT, harmony.CALLS, TOOLS),
    ("control", harmony.THOUGHT, harmony.CALLS, TOOLS | {"json_schema": {"type": "object"}}),
    ("text", hermes.THOUGHT, qwen.CALLS, {"grammar": 'root ::= "<" [^&]*'}),
]


@pytest.mark.parametrize(("kind", "thought", "calls", "body"), CASES, ids=range(len(CASES)))
def test_rewinding_leaves_no_trace(kind, thought, calls, body):
    model, generator = model_using(kind, calls=calls, thought=thought), random.Random(0)
    outcome = run(model, f"{thought.start}Hm{thought.end}\n{calls.write([('f', {})])}", seed=1, **body)
    assert outcome.reasoning == "Hm" and outcome.end == "eos"
    with (
        closing(ReplyTools(model.tokenizer, model.card.end_tokens)) as tools,
        closing(Reply(chat(model, **body).generations[0], "", tools)) as reply,
    ):
        steady, guessing = reply.copy_gate(), reply.copy_gate()
        for event in outcome.events[:-1]:
            guessing.mark()
            for _ in range(4):
                mask = guessing.mask()
                allowed = [token for token in range(model.tokenizer.vocab_size) if allows(mask, token)]
                if not (allowed := [token for token in allowed if token not in model.card.end_tokens]):
                    break
                guessing.accept(event.tokens[0] if event.tokens[0] in allowed else generator.choice(allowed))
            guessing.rewind()
            assert np.array_equal(guessing.mask(), steady.mask())
            assert guessing.accept(*event.tokens) == steady.accept(*event.tokens)


def test_a_stored_job_that_names_single_tokens_keeps_its_markers():
    reasoning = {"end_token": 7, "start_token": 6, "budget": 3, "closing": [5]}
    job = Generation.model_validate({"prompt": [1], "max_tokens": 1, "reasoning": reasoning, "verbatim": [8, 9]})
    assert job.reasoning.model_dump() == {"starts": ((6,),), "end": (7,), "budget": 3, "closing": (5,)}
    assert (job.answer.call_starts, job.answer.text_first, job.answer.text_is_free) == (((8,),), True, False)
