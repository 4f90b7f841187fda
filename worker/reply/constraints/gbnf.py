"""From GBNF source to a constraint, through a cache of compiled grammars."""

import hashlib
import threading
from collections.abc import Collection

from bonsaiq.grammar.gbnf.errors import GrammarError
from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.gbnf.tree import Grammar
from bonsaiq.grammar.gbnf.triggers import Triggers
from bonsaiq.grammar.gbnf.vocabulary import Vocabulary as Tokenizer
from bonsaiq.grammar.gbnf.vocabulary import resolve_tokens
from bonsaiq.native.grammar import CompiledGrammar, Limits, Matcher, Vocabulary
from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.reply.constraints.base import Constraint, ConstraintError
from bonsaiq.worker.reply.constraints.gbnf_matching import GbnfConstraint, LazyConstraint
from bonsaiq.worker.reply.constraints.gbnf_program import compile_grammar

CACHE_BYTES = 64 << 20
CACHE_GRAMMARS = 128
LIMITS = Limits()


class GbnfCompiler:
    """Makes constraints for one model, from any thread. They stay usable after it is closed."""

    def __init__(
        self, tokenizer: Tokenizer, end_tokens: Collection[int], limits: Limits = LIMITS, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = frozenset(end_tokens)
        self._vocabulary = Vocabulary(tokenizer.pieces, tokenizer.control_tokens, end_tokens)
        self._limits = limits
        self._cache_bytes = cache_bytes
        self._cache: dict[tuple[str, str, bytes], CompiledGrammar] = {}  # least recently used first
        self._lock = threading.Lock()

    def create(self, source: GbnfSource, tenant: str = "") -> Constraint:
        """The cache is per tenant, so that a quick start tells nobody what others have sent."""
        try:
            triggers = Triggers(source.triggers, self._tokenizer) if source.triggers else None
            matcher = self._matcher(source, tenant)
        except (InvalidRequest, NativeError) as error:
            raise ConstraintError(str(error)) from None
        if triggers is None:
            return GbnfConstraint(matcher)
        return LazyConstraint(matcher, triggers, self._tokenizer.pieces, self._end_tokens)

    def cached_bytes(self) -> int:
        return sum(compiled.held_bytes() for compiled in self._cache.values())

    def close(self) -> None:
        with self._lock:
            while self._cache:
                self._cache.popitem()[1].close()
            self._vocabulary.close()

    def _matcher(self, source: GbnfSource, tenant: str) -> Matcher:
        key = (tenant, source.root, hashlib.sha256(source.text.encode(errors="surrogatepass")).digest())
        with self._lock:
            compiled = self._cache.pop(key, None)
            if compiled is None:
                grammar = parse(source.text, source.root)
                token_ids = resolve_tokens(grammar, self._tokenizer)
                compiled = compile_grammar(grammar, self._vocabulary, token_ids, self._limits)
            self._cache[key] = compiled
            try:
                return compiled.matcher(self._vocabulary)
            finally:
                self._trim_cache()

    def _trim_cache(self) -> None:
        excess = self.cached_bytes() - self._cache_bytes
        while excess > 0 or len(self._cache) > CACHE_GRAMMARS:
            with self._cache.pop(next(iter(self._cache))) as oldest:
                excess -= oldest.held_bytes()


def first_mismatch(grammar: Grammar, text: bytes) -> int | None:
    """None if the grammar matches `text`, else how many of its bytes fit. Needs no model."""
    for ref in grammar.tokens:
        if ref.negated or isinstance(ref.token, int):
            raise GrammarError(grammar.text, ref.offset, "what this token terminal matches depends on the model")
    with (
        Vocabulary([b""], (), ()) as vocabulary,
        compile_grammar(grammar, vocabulary, None, LIMITS) as compiled,
        compiled.matcher(vocabulary) as matcher,
    ):
        fitting = matcher.accept_text(text)
        return None if fitting == len(text) and matcher.is_complete() else fitting
