"""Grammars from public repositories, with llama.cpp's verdict on each."""

import json

import pytest

from bonsaiq.grammar.gbnf.errors import GrammarError
from bonsaiq.grammar.gbnf.parser import parse
from tests.support.paths import public_data

REFUSALS = {
    "expert-elastic--grammar.gbnf": ("_term", "`_` cannot be part of a rule name"),
    "expert-sql--grammar.gbnf": ("", "left recursion"),
    "gbnf-nice-parser--elixir.gbnf": ("", "left recursion"),
    "sqlite2gbnf--sqlite-select.gbnf": ("select-stmt", "`select-stmt` is not defined"),
}


def test_the_verdicts_are_those_of_llama_cpp():
    folder = public_data("gbnf")
    verdicts = json.loads((folder / "verdicts.json").read_text())
    assert {name for name, verdict in verdicts.items() if not verdict["accepted"]} == set(REFUSALS)
    for name in verdicts.keys() - REFUSALS:
        assert parse((folder / name).read_text()).rules


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_has_place_and_cause(name):
    text = (public_data("gbnf") / name).read_text()
    culprit, cause = REFUSALS[name]
    with pytest.raises(GrammarError, match=cause) as caught:
        parse(text)
    error = caught.value
    if not culprit:
        culprit = error.cause.rpartition(" -> ")[2]
    assert text.splitlines()[error.line - 1][error.column - 1 :].startswith(culprit)
