"""Models as the API sees them, with no queue behind them."""

import json
from functools import cache

from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.models.load import load_model
from bonsaiq.queue.routing import Route
from tests.support.paths import DATA, SAPLING

REFERENCE = json.loads((DATA / "sapling/reference.json").read_text())
IM_START, IM_END, THINK, END_THINK = 749, 750, 755, 756
QWEN_INFILL = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")


@cache
def served(spec=SAPLING, **changes):
    card = load_model(str(spec)).card.model_copy(update=changes)
    return ServedModel(ModelText(card), Route(card.name, "fingerprint", 1, 0, (card.context_limit,)))


@cache
def coder(markers=QWEN_INFILL, *, control=True, **changes):
    """Sapling, with fill-in-the-middle tokens where its vocabulary has only padding."""
    tokenizer = json.loads(served().card.tokenizer_json)
    added = [token for token in tokenizer["added_tokens"] if token["id"] <= END_THINK]
    for token, text in enumerate(markers, END_THINK + 1):
        added.append(added[0] | {"id": token, "content": text, "special": control})
    vocabulary = {text: token for text, token in tokenizer["model"]["vocab"].items() if token <= END_THINK}
    tokenizer["model"]["vocab"] = vocabulary | {token["content"]: token["id"] for token in added}
    return served(tokenizer_json=json.dumps(tokenizer | {"added_tokens": added}), **changes)


def user(text):
    return [{"role": "user", "content": text}]
