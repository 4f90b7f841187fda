"""Requests to Sapling that between them use every sampler and every way for a reply to end."""

import json

from bonsaiq.grammar.schema.compile import schema_source
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.markup import Reasoning
from tests.support.paths import DATA
from tests.support.runner import generation

END, THINK, END_THINK = 750, 755, 756
NO_END = ((748, None), (END, None))
THOUGHT_OPEN = Reasoning(end=[END_THINK])
CHATS = json.loads((DATA / "sapling/reference.json").read_text())
PERU, COUNT, STORY, JAPANESE, ICELAND = (chat["prompt_ids"] for chat in CHATS[:5])
WORDS = GbnfSource(text='root ::= ([a-z]+ " "){3,8} "é盆."')
CITY = GbnfSource(text=r'root ::= "{\"capital\": \"" [A-Za-z]{1,12} "\"}"')
SCHEMA = {
    "type": "object",
    "properties": {"country": {"type": "string", "maxLength": 9}},
    "required": ["country"],
    "additionalProperties": False,
}
HOT = {"temperature": 2.0, "min_p": 0.0, "seed": 7, "top_logprobs": 3}
REQUESTS = {
    "greedy": generation(JAPANESE, 40, temperature=0, top_logprobs=0),
    "default": generation(STORY, seed=1, top_logprobs=2, post_sampling_probs=True),
    "no cuts": generation(STORY, **HOT, top_k=0, top_p=1, choice=2),
    "penalties": generation(COUNT, **HOT, repeat_penalty=1.5, frequency_penalty=1, logit_bias=((11, None), (13, 2))),
    "dry": generation(STORY + CHATS[2]["tokens"][:60], **HOT, dry_multiplier=3, dry_sequence_breakers=("l and",)),
    "typical": generation(STORY, **HOT, typical_p=0.7, samplers=("temperature", "typ_p")),
    "top-n-sigma": generation(STORY, **HOT, top_n_sigma=2, top_p=1),
    "xtc": generation(STORY, **HOT, xtc_probability=0.5, xtc_threshold=0.02),
    "dynamic temperature": generation(STORY, **HOT, dynatemp_range=1.5, top_p=1),
    "mirostat 1": generation(STORY, **HOT, mirostat=1, mirostat_eta=0.8, post_sampling_probs=True),
    "mirostat 2": generation(STORY, **HOT, mirostat=2, mirostat_eta=0.8, post_sampling_probs=True),
    "held stop text": generation(COUNT, 40, temperature=0, stop=("4, 5, 7", "8, 9")),
    "indentation": generation(STORY, 50, temperature=0, min_indent=2),
    "grammar": generation(ICELAND, 60, **HOT, constraint=WORDS),
    "schema": generation(ICELAND, 60, **HOT, constraint=schema_source(SCHEMA)),
    "grammar after a thought": generation(PERU, 50, temperature=0, constraint=CITY, reasoning=THOUGHT_OPEN),
}
