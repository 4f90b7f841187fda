"""Turns a client's JSON Schema or regex into a grammar. Each function raises InvalidRequest and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager

from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.schema import gbnf, lark
from bonsaiq.grammar.schema.engine import HEADER, check_compiles
from bonsaiq.grammar.schema.limits import Budget, TooComplex, check_unicode
from bonsaiq.grammar.schema.normalise import normalise
from bonsaiq.grammar.schema.pattern import PatternError, parse_pattern
from bonsaiq.grammar.schema.regex import Regexes
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.protocol.errors import InvalidRequest


def schema_source(schema: object, *, strict: bool = False) -> LarkSource:
    return lark_source("start: json\n" + schema_rules(schema, "json", strict=strict), "JSON Schema")


def standard_source(schema: object) -> LarkSource:
    """For judging a text: it allows the keys and types that the standard does, which a request's grammar does not."""
    with _refusing("JSON Schema"):
        rules = lark.print_schema(normalise(schema, closed=False, typed=False), "json")
    return lark_source("start: json\n" + rules, "JSON Schema")


def schema_rules(schema: object, name: str, *, strict: bool = False) -> str:
    """Lark rules for a larger grammar. The rule `name` matches one value, with no white space around it.

    `name` is lower case, without a double underscore; the rules of two names never collide.
    """
    with _refusing("JSON Schema"):
        return lark.print_schema(normalise(schema, strict=strict), name)


def schema_gbnf(schema: object) -> str:
    with _refusing("JSON Schema"):
        text = gbnf.print_schema(normalise(schema, strict=True, typed=False))
    try:
        parse(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"JSON Schema cannot be printed as GBNF: {error}") from None
    return text


def regex_source(pattern: str) -> LarkSource:
    """The whole reply must match `pattern`."""
    check_unicode(pattern, "regex")
    regexes = Regexes(Budget())
    with _refusing("regex"):
        language = parse_pattern(regexes, pattern, search=False)
        if not regexes.inhabited(language):
            raise PatternError("no text matches it")
        return lark_source("start: regex\n" + lark.print_pattern(regexes, language, "regex"), "regex")


def lark_source(rules: str, subject: str) -> LarkSource:
    """A grammar that a worker is sure to compile. `subject` opens the message if it is too complex."""
    with _refusing(subject):
        check_compiles(HEADER + rules)
    return LarkSource(text=HEADER + rules)


@contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except (TooComplex, PatternError) as error:
        raise InvalidRequest(f"{subject} cannot be enforced: {error}") from None
    except RecursionError:
        # Each kind of nesting has a counted limit, but all of them at once may not fit on a caller's deep stack.
        raise InvalidRequest(f"{subject} cannot be enforced: it is nested too deeply") from None
