"""Models with a tower in tests, with no queue and no API process."""

from contextlib import closing
from itertools import pairwise

import numpy as np

from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Span
from bonsaiq.queue.routing import Route
from bonsaiq.worker.images.prompt import PromptImages
from bonsaiq.worker.model.loading import load
from tests.support.pictures import chat


def opened(model, **options):
    sizes = {"slots": 2, "parking_places": 1, "ctx_size": 1024, "threads": 1, "kv_type": "q8"}
    return closing(load(model if isinstance(model, Model) else load_model(str(model)), **sizes | options))


def job_of(card, content, then=(), **fields):
    """As the API makes it of a user's message with that content, and the messages that `then` follow."""
    model = ServedModel(ModelText(card), Route(card.name, "fingerprint", 1, 0, (card.context_limit,)))
    body = {"messages": [*chat(*content), *then], "max_tokens": 12, "seed": 1, **fields}
    return ChatRequest.parse(body).plan(model).generations[0]


def reply_logprobs(loaded, job, reply):
    """Before each token of `reply`, the log-probabilities of all."""
    images, tokens, logits = PromptImages(loaded.tower, job.tiles), [*job.prompt, *reply], []
    starts = [*range(0, len(job.prompt), 256), *range(len(job.prompt), len(tokens))]
    for start, end in pairwise(starts):
        while images.awaits(range(start, end)):
            images.advance()
        span = Span(tokens[start:end], start, [*range(loaded.plan.pages)], 0, int(end >= len(job.prompt)))
        logits.append(loaded.engine.step([images.filled(images.placed(span))]).astype(np.float64))
    rows = np.vstack(logits)
    return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)
