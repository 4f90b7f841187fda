"""The parts of a model card that are made the same way for every kind of file."""

from collections.abc import Collection, Iterable, Mapping

from pydantic import ValidationError

from bonsaiq.models.fields import Fields, shown
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.sampling import Sampling
from bonsaiq.text.tokenizer import Tokenizer

# Files often name one end token where the model was trained to use several.
_END_OF_TURN = {
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|call|>", "<|return|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|observation|>"),
}


def end_of_turn(tokens: Collection[str]) -> set[str]:
    """Where there are channels, <|end|> closes one message of a reply, such as its thought."""
    has_channels = "<|channel|>" in tokens and "<|return|>" in tokens
    return {text for text in _END_OF_TURN if text in tokens and not (has_channels and text == "<|end|>")}


def checked_tokenizer(tokenizer_json: str, vocab_size: int) -> Tokenizer:
    try:
        return Tokenizer(tokenizer_json, vocab_size)
    except ValueError as error:
        raise ModelError(f"the tokenizer is unusable: {shown(str(error))}") from None


def token_ids(fields: Fields, key: str, vocab_size: int) -> list[int]:
    value = fields.get(key, [])
    listed = value if isinstance(value, list) else [value]
    return [Fields({key: token}).integer(key, low=0, high=vocab_size - 1) for token in listed]


def end_tokens(tokenizer: Tokenizer, declared: Iterable[int | None]) -> tuple[int, ...]:
    customary = {tokenizer.added_tokens[text] for text in end_of_turn(tokenizer.added_tokens)}
    return tuple(sorted({token for token in declared if token is not None} | customary))


def sampling_defaults(fields: Fields, names: Mapping[str, str]) -> dict[str, int | float]:
    """`names` maps the file's keys to the fields of `Sampling`."""
    defaults = {}
    for key, name in names.items():
        if key in fields:
            try:
                defaults[name] = getattr(Sampling.model_validate({name: fields.number(key, low=-1, high=2**31)}), name)
            except ValidationError as error:
                raise ModelError(f"{fields.prefix}{key} is {fields.get(key)}: {error.errors()[0]['msg']}") from None
    return defaults
