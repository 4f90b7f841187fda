"""Models as the API sees them, with no queue behind them."""

import json
from functools import cache

from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.models.load import load_model
from bonsaiq.queue.routing import Route
from tests.support.paths import DATA, SAPLING

REFERENCE = json.loads((DATA / "sapling/reference.json").read_text())
IM_START, IM_END, THINK, END_THINK = 749, 750, 755, 756


@cache
def served(spec=SAPLING, **changes):
    card = load_model(str(spec)).card.model_copy(update=changes)
    return ServedModel(ModelText(card), Route(card.name, "fingerprint", 1, 0, (card.context_limit,)))


def user(text):
    return [{"role": "user", "content": text}]
