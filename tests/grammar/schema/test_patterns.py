"""Patterns and formats, against Python's `re` and other parsers on texts of our own."""

import datetime
import ipaddress
import itertools
import json
import random
import re
import uuid

import pydantic
import pytest

from bonsaiq.grammar.schema.compile import regex_source
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.grammar.schema.formats import FORMATS
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.schemas import PRINTERS, dumps, lark_constraint, matcher, walk

TEXTS = ["".join(letters) for size in range(5) for letters in itertools.product('ab"', repeat=size)]


def random_pattern(rng, depth, *, anchors=True):
    kind = rng.randrange(8) if depth else 0
    if kind < 2:
        return rng.choice(["a", "b", '"', ".", "[ab]", "[^a]", r"\w", r"\W", *["^", "$", r"\b"] * anchors])
    first, second = (random_pattern(rng, depth - 1, anchors=anchors and kind != 2) for _ in range(2))
    if kind == 2:
        return f"(?:{first}){rng.choice(['*', '+', '*?', '{2,}'])}"
    shapes = ["({}){{1,2}}", "({}|{})", "{}{}", "{}{}", rng.choice(["(?={}){}", "(?!{}){}"]) if anchors else "({})?"]
    return shapes[kind - 3].format(first, second)


def full_match(pattern):
    texts = TextMatcher(regex_source(pattern).text)
    return lambda text: texts.first_mismatch(text.encode()) is None


@pytest.mark.parametrize("printer", PRINTERS)
def test_random_patterns_search_as_python_does(printer):
    rng = random.Random(printer)
    for _ in range(50):
        pattern = random_pattern(rng, 3)
        matches = matcher({"pattern": pattern}, printer)
        for text in rng.sample(TEXTS, 25):
            assert matches(dumps(text)) == bool(re.search(pattern, text)), (pattern, text)


def test_a_regex_matches_the_whole_reply():
    rng = random.Random(0)
    for _ in range(100):
        pattern = random_pattern(rng, 3)
        expected = [text for text in TEXTS if re.fullmatch(pattern, text)]
        try:
            assert list(filter(full_match(pattern), TEXTS)) == expected, pattern
        except InvalidRequest as error:
            assert not expected and "no text matches" in str(error), pattern


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("", "", "a"),
        (r"\d\w\s", "1_\xa0", "٣_ "),
        (r"\p{Lu}\p{Script=Greek}\PL", "Éα1", "éα1"),
        ("(?i)yes|[^n]é", "YeS", "NÉ"),
        ("(?s:.).", "\na", "\n\n"),
        (r"[\U0001F600-\U0001F64F]+", "😀🙏", "😀a"),
        (r"(?P<n>\x41)\u{1F600}\ud83d\ude00\Z", "A😀😀", "A😀"),
        (r"[\w-.]{a}/", "-{a}/", ",{a}/"),
        ("((?!ab).)*", "ba", "bab"),
    ],
)
def test_dialect(pattern, good, bad):
    matches = full_match(pattern)
    assert matches(good) and not matches(bad)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("(a", r"\) is missing"),
        ("a)", "closes nothing"),
        ("[a", "] is missing"),
        ("[z-a]", "out of order"),
        ("*a", "nothing to repeat"),
        ("a{,3}", "dialects disagree"),
        ("[[:alpha:]]", "POSIX"),
        (r"(a)\1", "backreference"),
        ("(?<!a)b", "lookbehind"),
        ("(?m)^a$", "flags"),
        (r"\q", "not a known escape"),
        (r"\p{Klingon}", "Klingon"),
        ("(a$)*", "inside a repeated group"),
        ("(" * 999, "nested deeper"),
        ("a^", "no text matches"),
        ("\ud800", "surrogate"),
    ],
    ids=ascii,
)
def test_a_bad_regex_is_refused_with_its_cause(pattern, words):
    with pytest.raises(InvalidRequest, match=words):
        regex_source(pattern)


def test_any_string_of_pattern_characters_compiles_or_is_refused():
    rng = random.Random(0)
    pieces = [*r"ab1,-()[]{}|*+?^$.\:=!<>", r"\u", r"\ud800", r"\x", r"\b", r"\p", "(?", "(?i)", "{2}", "[^"]
    for _ in range(1500):
        try:
            regex_source("".join(rng.choices(pieces, k=rng.randint(1, 7))))
        except InvalidRequest as error:
            assert "matcher" not in str(error)


PARSERS = {
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "date-time": pydantic.TypeAdapter(pydantic.AwareDatetime).validate_python,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
    "uuid4": pydantic.TypeAdapter(pydantic.UUID4).validate_python,
    "regex": re.compile,
}


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_format_writes_is_valid_and_lies_within_what_may_be(name):
    constraint, rng = lark_constraint({"type": "string", "format": name}), random.Random(name)
    possible = full_match(FORMATS[name].possible)
    for _ in range(12):
        text = json.loads(walk(constraint, rng))
        assert possible(text), text
        PARSERS.get(name, str)(text)
