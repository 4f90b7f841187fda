"""Everything that can be known about a GBNF request before it is queued."""

from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.gbnf.triggers import Triggers
from bonsaiq.grammar.gbnf.vocabulary import Vocabulary, resolve_tokens
from bonsaiq.protocol.constraint import GbnfSource


def check_source(source: GbnfSource, vocabulary: Vocabulary) -> None:
    """Raises InvalidRequest unless a worker with this vocabulary can compile `source`."""
    resolve_tokens(parse(source.text, source.root), vocabulary)
    Triggers(source.triggers, vocabulary)
