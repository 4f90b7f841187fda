"""What an encoder gets in the same way from every kind of file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bonsaiq.models.architecture import Architecture, Projection
from bonsaiq.models.description import StoredTensor, Tensor
from bonsaiq.models.rearranged import stacked
from bonsaiq.models.roles import EMBEDDING, OUTPUT
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.encoder import Encoder, Frame, Task
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tokenizer import Tokenizer

# What Qwen's embedding models and rerankers are asked, unless a request says otherwise.
SEARCH_TASK = "Given a web search query, retrieve relevant passages that answer the query"
_JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def named_task(*names: str) -> Task | None:
    """Qwen3-Reranker's checkpoint, and the first GGUF files of both it and Qwen3-Embedding, have no other sign."""
    found = re.search("qwen3.?(rerank|embed)", " ".join(names).lower())
    return found and ("rerank" if found[1] == "rerank" else "embed")


def encoder_card(name: str, tokenizer_json: str, a: Architecture, encoder: Encoder, limit: int) -> ModelCard:
    limit = min(limit, a.position_rows - a.first_position) if a.position_rows else limit
    if limit <= len(encoder.frame):
        raise ModelError(f"its limit of {limit} tokens leaves no room for a text")
    return ModelCard(
        name=name,
        tokenizer_json=tokenizer_json,
        vocab_size=a.vocab_size,
        chat_template=None,
        bos_token=None,
        eos_token=None,
        add_bos=False,
        end_tokens=(),
        sampling_defaults={},
        trained_context=limit,
        context_limit=limit,
        encoder=encoder,
    )


def with_classifier(a: Architecture) -> Architecture:
    """The head of a BERT that scores pairs."""
    return replace(a, projections=(Projection(a.width, a.width, True, "tanh"), Projection(a.width, 1, True)))


def judge(tokenizer: Tokenizer) -> Encoder:
    """Qwen3-Reranker: a chat model whose score is how much likelier it is to answer yes than no."""
    for marker in ("<|im_start|>", "<|im_end|>"):
        needed_token(tokenizer, marker)
    before, after = (tuple(tokenizer.encode(text, parse_special=True)) for text in (_JUDGE_OPENING, _JUDGE_CLOSING))
    return Encoder(
        task="rerank",
        dimensions=1,
        frame=Frame(before=before, after=after),
        pooling=("lasttoken",),
        default_prompt=SEARCH_TASK,
        labels=("<Instruct>: ", "\n<Query>: ", "\n<Document>: "),
    )


def needed_token(tokenizer: Tokenizer, text: str) -> int:
    if (token := tokenizer.token_id(text)) is None:
        raise ModelError(f"its vocabulary lacks the token {text}")
    return token


def with_verdict(
    a: Architecture, tensors: Mapping[str, Tensor], tokens: Sequence[int]
) -> tuple[Architecture, dict[str, Tensor]]:
    """Of the output layer, a judge needs only the rows of its answers."""
    table = tensors.get(OUTPUT, tensors[EMBEDDING])
    row_bytes = table.type.size_bytes(table.columns)
    rows = [StoredTensor(table.type.name, (a.width,), table.file, table.offset + n * row_bytes) for n in tokens]
    head = replace(table, rows=len(rows), file=stacked(rows).file, offset=0)
    return replace(a, projections=(Projection(a.width, len(rows)),)), {**tensors, "projection.0.weight": head}


def without_output(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name != OUTPUT}
