"""Real schemas and the JSON Schema Test Suite, by their labelled instances and by random walks."""

import json
import random
from collections import Counter
from contextlib import closing

import pytest

from bonsaiq.protocol.errors import InvalidRequest
from tests.support.paths import public_data
from tests.support.schemas import PRINTERS, judge, oracle, real_schemas, suite_groups, walk


def outcomes(cases, printer):
    verdicts = [judge(case, printer) for case in cases]
    assert [verdict for verdict in verdicts if verdict.outcome == "unsound"] == []
    return Counter(verdict.outcome for verdict in verdicts)


@pytest.mark.parametrize(
    ("printer", "right"),
    [
        ("lark", 194),
        pytest.param("request", 184, marks=pytest.mark.slow),
        pytest.param("gbnf", 175, marks=pytest.mark.slow),
    ],
)
def test_real_schemas(printer, right):
    assert outcomes(real_schemas(public_data("schemas")), printer)["right"] >= right


@pytest.mark.parametrize(("printer", "right"), [("lark", 362), pytest.param("gbnf", 343, marks=pytest.mark.slow)])
def test_no_invalid_instance_of_the_suite_passes(printer, right):
    assert outcomes(suite_groups(public_data("schema-suite")), printer)["right"] >= right


@pytest.mark.slow
@pytest.mark.parametrize("printer", PRINTERS)
def test_random_walks_through_real_schemas_end_in_valid_values(printer):
    tally = Counter()
    for case in real_schemas(public_data("schemas")):
        try:
            constraint = PRINTERS[printer](case["schema"])
        except InvalidRequest:
            continue
        validator, rng = oracle(case["schema"]), random.Random(case["name"])
        with closing(constraint):
            for _ in range(4):
                text = walk(constraint, rng, hurry_after=200, limit=1500)
                tally[text is not None] += 1
                assert text is None or validator.is_valid(json.loads(text)), (case["name"], text)
    assert tally[True] > 10 * tally[False]
