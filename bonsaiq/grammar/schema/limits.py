"""What a schema may cost. Work is counted, never timed, so a verdict does not depend on the machine or its load."""

import math

from bonsaiq.protocol.errors import InvalidRequest

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 128
MAX_PATTERN_CHARACTERS = 20_000
MAX_PATTERN_DEPTH = 32
# Schemas that apply to one value through $ref, allOf and the like, one inside the other.
MAX_COMBINATOR_DEPTH = 32
MAX_ALTERNATIVES = 512
# llguidance takes about 3.3 kB of stack for each rule on a path, and a thread may have as little as 2 MB.
MAX_RULE_DEPTH = 500
# A step is about a microsecond.
MAX_STEPS = 500_000


class TooComplex(Exception):
    """A limit was passed. Whoever catches this knows the place, and names it."""


class Budget:
    def __init__(self) -> None:
        self.steps = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise TooComplex(f"it takes more than the limit of {MAX_STEPS:,} steps to compile")


def check_json(schema: object) -> None:
    """Refuse what is too large, too deep or not JSON, before anything recurses into it."""
    values = characters = 0
    level = [schema]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
                if characters > MAX_CHARACTERS:
                    raise InvalidRequest(f"JSON Schema is larger than the limit of {MAX_CHARACTERS:,} characters")
                check_unicode(value, "JSON Schema")
            elif isinstance(value, dict | list):
                values += len(value)
                if values > MAX_VALUES:
                    raise InvalidRequest(f"JSON Schema is larger than the limit of {MAX_VALUES:,} values")
                below += value
                if isinstance(value, dict):
                    below += value.values()
            elif isinstance(value, int | float):
                if not -math.inf < value < math.inf or abs(value) >= 2**1024:
                    raise InvalidRequest("JSON Schema holds a number that is not finite or is too large")
            elif value is not None:
                raise InvalidRequest(f"JSON Schema holds a {type(value).__name__}, which is not JSON")
        if not below:
            return
        level = below
    raise InvalidRequest(f"JSON Schema is nested deeper than the limit of {MAX_DEPTH} levels")


def check_unicode(text: str, subject: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{subject} holds half of a surrogate pair, which is not text") from None
