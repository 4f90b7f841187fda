"""Judges of schema grammars: the jsonschema package, labelled corpora, and random walks through the masks."""

import json
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import jsonschema
import numpy as np
from referencing import Registry

from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.schema.compile import schema_gbnf, schema_source, standard_source
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.reply.constraints.factory import ConstraintFactory
from bonsaiq.worker.reply.constraints.gbnf import first_mismatch


class Letters:
    """A vocabulary of every byte, and a few tokens that span JSON's own."""

    END = 256
    control_tokens = frozenset({END})
    pieces = (*(bytes([byte]) for byte in range(256)), b"<end>", b'{"', b'":', b'",', b'"}', b'","', b"},", b"]}")


@cache
def _factory():
    return ConstraintFactory(Letters, [Letters.END])


# The standard's reading, and a request's narrower one.
_LARK_SOURCES = {"lark": standard_source, "request": schema_source}


def lark_constraint(schema):
    return _factory().create(standard_source(schema))


def gbnf_constraint(schema):
    return _factory().create(GbnfSource(text=schema_gbnf(schema)))


def constraint_of(source):
    return _factory().create(source)


PRINTERS = {"lark": lark_constraint, "gbnf": gbnf_constraint}


def allowed(constraint):
    return np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")


def matcher(schema, printer="lark"):
    """A function that says whether the schema's grammar matches a text."""
    if printer in _LARK_SOURCES:
        texts = TextMatcher(_LARK_SOURCES[printer](schema).text)
        return lambda text: texts.first_mismatch(text.encode(errors="surrogatepass")) is None
    grammar = parse(schema_gbnf(schema))
    return lambda text: first_mismatch(grammar, text.encode(errors="surrogatepass")) is None


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def _multiple_of(validator, step, instance, schema):
    """jsonschema divides doubles, and finds that 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {step}")


@cache
def _exact(draft):
    return jsonschema.validators.extend(draft, {"multipleOf": _multiple_of})


def oracle(schema):
    """A validator that asserts formats. Its registry is empty, so it fetches nothing."""
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return _exact(draft)(schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER)


def _weights(favourites, weight):
    weights = np.array([1.0 if piece.isascii() and piece.decode().isprintable() else 0.05 for piece in Letters.pieces])
    weights[[Letters.pieces.index(piece) for piece in favourites]] = weight
    return weights


_CURIOUS = _weights([b'"', b",", b"{", b"[", b"}", b"]", b"a", b"b", b"0", b"1", b"9", b".", b"@", b":", b"<end>"], 15)
_HURRIED = _weights([b'"', b"}", b"]", b"<end>"], 1000)
_HURRIED[list(b",.@:/-")] = 50


def walk(constraint, rng, hurry_after=40, limit=3000):
    """A random text that the masks allow, or None if it did not end within `limit` tokens."""
    constraint.reset()
    text = b""
    for step in range(limit):
        weights = np.cumsum((_CURIOUS if step < hurry_after else _HURRIED) * allowed(constraint)[: len(Letters.pieces)])
        assert weights[-1], f"dead end after {text!r}"
        token = int(np.searchsorted(weights, rng.random() * weights[-1], side="right"))
        if token == Letters.END:
            return text.decode()
        constraint.accept(token)
        text += Letters.pieces[token]
    return None


class Verdict(NamedTuple):
    name: str
    outcome: str  # right, narrow (a valid instance fails), refused, or unsound (an invalid one passes)
    detail: str = ""


def judge(case, printer):
    try:
        matches = matcher(case["schema"], printer)
    except InvalidRequest as error:
        return Verdict(case["name"], "refused", str(error))
    wrong = [test for test in case["tests"] if matches(dumps(test["data"])) != test["valid"]]
    if not wrong:
        return Verdict(case["name"], "right")
    worst = min(wrong, key=lambda test: test["valid"])
    return Verdict(case["name"], "narrow" if worst["valid"] else "unsound", dumps(worst["data"])[:200])


def real_schemas(folder):
    with (folder / "schemas.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def suite_groups(folder):
    return [
        {**group, "name": f"{path.relative_to(folder)}: {group['description']}"}
        for path in sorted(folder.rglob("*.json"))
        for group in json.loads(path.read_bytes())
    ]
