"""Chats in Sapling's format, as token ids."""

import random

WORDS = "the otter crane river lived by a and one day it found stone went home capital of Peru is Lima Oslo".split()  # noqa: SIM905


def prose(tokenizer, length, seed):
    rng = random.Random(seed)
    return tokenizer.encode(" ".join(rng.choices(WORDS, k=length)), parse_special=False)[:length]


def message(tokenizer, role, content):
    """`content` is text or tokens."""
    body = tokenizer.encode(content, parse_special=True) if isinstance(content, str) else content
    start, end = (tokenizer.encode(text, parse_special=True) for text in (f"<|im_start|>{role}\n", "<|im_end|>\n"))
    return [*start, *body, *end]


def header(tokenizer):
    return tokenizer.encode("<|im_start|>assistant\n<think>\n", parse_special=True)
