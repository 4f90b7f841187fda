"""Random small schemas, judged by the jsonschema package from both sides."""

import json
import random
from collections import Counter
from contextlib import closing

import pytest

from bonsaiq.protocol.errors import InvalidRequest
from tests.support.random_schemas import SCALARS, random_schema, random_value
from tests.support.schemas import PRINTERS, dumps, matcher, oracle, walk


def check(seed, printer, tally):
    rng = random.Random(seed)
    schema = random_schema(rng, 1 + seed % 3)
    validator = oracle(schema)
    values = [*SCALARS, *(random_value(rng) for _ in range(25))]
    try:
        matches = matcher(schema, printer)
    except InvalidRequest as error:
        unsatisfiable = "unsatisfiable" in str(error)
        assert not (unsatisfiable and any(map(validator.is_valid, values))), (seed, schema)
        tally["unsatisfiable" if unsatisfiable else "refused"] += 1
        return
    tally["compiled"] += 1
    for value in values:
        if validator.is_valid(value):
            tally["valid"] += 1
            tally["valid and matched"] += matches(dumps(value))
        else:
            assert not matches(dumps(value)), (seed, schema, value)
    with closing(PRINTERS[printer](schema)) as constraint:
        for _ in range(6):
            text = walk(constraint, rng, hurry_after=20, limit=300)
            tally["walks"] += 1
            if text is not None:
                tally["finished"] += 1
                assert validator.is_valid(json.loads(text)), (seed, schema, text)


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 800), marks=pytest.mark.slow)], ids=str)
def test_what_matches_is_valid_and_most_of_what_is_valid_matches(seeds, printer):
    tally = Counter()
    for seed in seeds:
        check(seed, printer, tally)
    assert tally["refused"] < 0.15 * len(seeds)
    assert tally["valid and matched"] > 0.9 * tally["valid"]
    assert tally["finished"] > 0.95 * tally["walks"]
