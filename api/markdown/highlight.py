"""Code as runs of text, each of one of the few kinds that the page colours."""

from functools import lru_cache
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType
from pygments.util import ClassNotFound

_KINDS = {
    "comment": (Comment, Generic.Prompt),
    "keyword": (Keyword, Operator.Word, Generic.Heading, Generic.Subheading),
    "string": (String, Generic.Inserted),
    "number": (Number, Name.Constant, Name.Builtin),
    "name": (Name.Function, Name.Class, Name.Tag, Name.Decorator, Name.Attribute),
    "removed": (Generic.Deleted,),
}


def highlight(code: str, language: str) -> list[tuple[str, str]]:
    """(kind, text), where the kind of plain text is empty. The texts, joined, are `code`."""
    lexer = _lexer(language.lower())
    # Some lexers skip a last line that has no end. `get_tokens` would also rewrite the text.
    tokens = lexer.get_tokens_unprocessed(code + "\n") if lexer else ()
    runs = [(kind, "".join(text for *_, text in run)) for kind, run in groupby(tokens, lambda token: _kind(token[1]))]
    if "".join(text for _, text in runs) != code + "\n":
        return [("", code)]
    kind, text = runs.pop()
    return [*runs, (kind, text[:-1])]


@lru_cache(256)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None


@lru_cache(1024)
def _kind(token: _TokenType) -> str:
    return next((kind for kind, parents in _KINDS.items() if set(parents) & set(token.split())), "")
