"""Samplers over made-up vocabularies."""

from types import SimpleNamespace

import numpy as np

from bonsaiq.protocol.sampling import Sampling
from bonsaiq.worker.reply.samplers import SamplerFactory


def make_sampler(vocab_size, history=(), *, choice=0, room=0, end_tokens=(), **settings):
    """Its tokens have no text, so there are no sequence breakers."""
    factory = SamplerFactory(SimpleNamespace(pieces=[b"x"] * vocab_size), end_tokens)
    sampler = factory.create(Sampling(**settings), len(history) + room, choice)
    sampler.accept(list(history))
    return sampler


def floats(values):
    return np.array(values, np.float32)


def pack_mask(allowed):
    """From one bool per token."""
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.uint32)


def survivors(sampler, logits, mask=None):
    return np.flatnonzero(sampler.apply(logits, mask).logits() > -np.inf).tolist()
