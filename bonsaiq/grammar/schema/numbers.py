"""Sets of numbers, and the pattern of the decimal numerals that spell their members.

A numeral has a bounded number of digits, and is valid whether its reader keeps it exact or rounds it to a double.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.limits import TooComplex
from bonsaiq.grammar.schema.regex import Regex, Regexes

INTEGER_DIGITS = 20
FRACTION_DIGITS = 20
_DOUBLE_DIGITS = 15  # decimals of this many digits stay distinct as doubles
_MAX_DIGITS = 40
_MAX_EXPONENT = 99


def exact(value: float) -> Fraction:
    """The number that the schema's author wrote: 0.1 is a tenth."""
    return Fraction(repr(value)) if isinstance(value, float) and abs(value) < 2**53 else Fraction(value)


@dataclass(frozen=True)
class Bound:
    value: Fraction
    exclusive: bool = False

    def opposite(self) -> "Bound":
        return Bound(self.value, not self.exclusive)


@dataclass(frozen=True)
class NumberSet:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    # Members are multiples of none of these.
    avoided_steps: tuple[Fraction, ...] = ()
    # Spelled without a point, as older drafts and typed languages want an integer.
    integer: bool = False

    def __and__(self, other: "NumberSet") -> "NumberSet":
        step = self.step or other.step
        if self.step and other.step:
            step = self.step * (self.step / other.step).denominator
            if step.numerator.bit_length() > 2048:
                raise TooComplex("the common multiple of its `multipleOf` values is too large")
        return NumberSet(
            max(filter(None, (self.low, other.low)), key=lambda b: (b.value, b.exclusive), default=None),
            min(filter(None, (self.high, other.high)), key=lambda b: (b.value, not b.exclusive), default=None),
            step,
            tuple(dict.fromkeys(self.avoided_steps + other.avoided_steps)),
            self.integer or other.integer,
        )

    def __contains__(self, value: Fraction) -> bool:
        low, high = self.low, self.high
        return (
            (low is None or value > low.value or (value == low.value and not low.exclusive))
            and (high is None or value < high.value or (value == high.value and not high.exclusive))
            and (self.step is None or value % self.step == 0)
            and all(value % step for step in self.avoided_steps)
        )

    def complement(self) -> list["NumberSet"]:
        outside = [NumberSet(step=step, integer=step == 1) for step in self.avoided_steps]
        if self.low:
            outside.append(NumberSet(high=self.low.opposite()))
        if self.high:
            outside.append(NumberSet(low=self.high.opposite()))
        if self.step:
            outside.append(NumberSet(avoided_steps=(self.step,)))
        return outside

    def without(self, points: list[Fraction]) -> list["NumberSet"]:
        cuts = [Bound(point, exclusive=True) for point in sorted(points) if point in self]
        return [replace(self, low=a, high=b) for a, b in zip([self.low, *cuts], [*cuts, self.high], strict=True)]

    def is_surely_empty(self) -> bool:
        if self.step and any(self.step % step == 0 for step in self.avoided_steps):
            return True
        if self.low and self.high and not self.step:
            return self.low.value >= self.high.value and self.low.value not in self
        return self.integers(0) == [] if self.integer else False

    def integers(self, limit: int) -> list[int] | None:
        """Every member, if they are integers and about `limit` at most."""
        if not (self.low and self.high and self.step and self.step.denominator == 1):
            return None
        first, last = math.ceil(self.low.value / self.step), math.floor(self.high.value / self.step)
        if last - first > limit + 1:
            return None
        return [int(value) for index in range(first, last + 1) if (value := index * self.step) in self]


def numerals(regexes: Regexes, numbers: NumberSet) -> Regex:
    mirrored = replace(numbers, low=_negated(numbers.high), high=_negated(numbers.low))
    positive, negative = _magnitudes(regexes, numbers), _magnitudes(regexes, mirrored)
    minus = regexes.text("-")
    if positive is negative:
        return regexes.seq(regexes.optional(minus), positive)
    if numbers.low and numbers.low.value >= 0:
        return positive  # "-0" would be the only way on from a minus
    return regexes.alt([positive, regexes.seq(minus, negative)])


def _made_plain(regexes: Regexes, node: Regex, known: dict[Regex, Regex]) -> Regex:
    """A finite language without AND and NOT. llguidance spends uncounted, exponential time on "no multiple of 3"."""
    if not node.plain and node not in known:
        moves = regexes.moves(node).items()
        options = [regexes.seq(regexes.chars(chars), _made_plain(regexes, rest, known)) for rest, chars in moves]
        known[node] = regexes.repeat(regexes.alt(options), 0 if node.nullable else 1, 1)
    return known.get(node, node)


def _negated(bound: Bound | None) -> Bound | None:
    return bound and Bound(-bound.value, bound.exclusive)


def _inclusive(bound: Bound, inward: int) -> Fraction:
    """The nearest value that is inside the bound even after it is rounded to a double."""
    if not bound.exclusive:
        return bound.value
    if abs(bound.value) >= 2**53:
        return bound.value + inward
    return exact(math.nextafter(float(bound.value), inward * math.inf))


def _places(step: Fraction) -> int:
    for places in range(_MAX_DIGITS):
        if 10**places % step.denominator == 0:
            return places
    raise TooComplex(f"its `multipleOf` has more than {_MAX_DIGITS} decimal places")


def _magnitudes(regexes: Regexes, numbers: NumberSet) -> Regex:
    """Unsigned numerals for the members that are not negative."""
    regexes.budget.spend(60)
    low = max(Fraction(0), _inclusive(numbers.low, 1)) if numbers.low else Fraction(0)
    if low >= 10 ** (_MAX_DIGITS - 1):
        raise TooComplex(f"its `minimum` or `maximum` calls for numbers of {_MAX_DIGITS} digits or more")
    high = _inclusive(numbers.high, -1) if numbers.high else Fraction(10 ** (_MAX_EXPONENT + 1))
    step = numbers.step

    def spell(digits: int, places: int) -> Regex:
        speller = _Speller(regexes, places, low, min(high, 10**digits - Fraction(1, 10**places)))
        avoided = (regexes.negate(speller.multiples(avoided)) for avoided in numbers.avoided_steps)
        return _made_plain(regexes, regexes.both(speller.multiples(step), *avoided), {})

    digits = max(INTEGER_DIGITS if step in (None, 1) else _DOUBLE_DIGITS, len(str(int(low))) + 1)
    if numbers.integer:
        return spell(digits, 0)
    if step or numbers.avoided_steps:
        places = max(1, _places(step)) if step else 6
        short = _DOUBLE_DIGITS - places
        return spell(max(short, 1), places) if low < 10**short or short < 1 else spell(digits, 0)
    options = [spell(_DOUBLE_DIGITS, FRACTION_DIGITS)]
    # Between 0 and 1, a model that began with 7.5 would be trapped into 7.5e-9. So an exponent is never the only way
    # on, unless the bounds leave nothing else.
    if (low <= 1 and high >= 10) or high < Fraction(1, 10**_DOUBLE_DIGITS):
        options.append(_scientific(regexes, low, high))
    if high >= 10**_DOUBLE_DIGITS:
        low = max(low, Fraction(10**_DOUBLE_DIGITS))
        options.append(spell(digits, 0))
    return regexes.alt(options)


def _scientific(regexes: Regexes, low: Fraction, high: Fraction) -> Regex:
    """Forms such as 1.5e-07, for the powers of ten that lie wholly between `low` and `high`."""
    if high <= low:
        return regexes.nothing
    # A logarithm is close enough to guess from, and an exact comparison settles it.
    first = max(-_MAX_EXPONENT, round(math.log10(low))) if low else -_MAX_EXPONENT
    first += Fraction(10) ** first < low
    last = round(math.log10(min(high, 10 ** (_MAX_EXPONENT + 1)))) - 1
    last -= Fraction(10) ** (last + 1) > high

    def exponents(least: int, most: int) -> Regex:
        speller = _Speller(regexes, 0, Fraction(0), Fraction(0))
        return regexes.alt(speller.digits(width, least, min(most, 10**width - 1), 1) for width in (1, 2))

    small = regexes.seq(regexes.text("-"), exponents(max(1, -last), -first))
    large = regexes.seq(regexes.optional(regexes.text("+")), exponents(max(0, first), last))
    digit = regexes.chars(charsets.DIGIT)
    fraction = regexes.optional(regexes.seq(regexes.text("."), regexes.repeat(digit, 1, FRACTION_DIGITS)))
    lead, letter = regexes.chars(charsets.of("123456789")), regexes.chars(charsets.of("eE"))
    return regexes.seq(lead, fraction, letter, regexes.alt([small, large]))


class _Speller:
    """Numerals from `low` to `high` with at most `places` decimals. It counts in units of the last place."""

    def __init__(self, regexes: Regexes, places: int, low: Fraction, high: Fraction) -> None:
        self._regexes = regexes
        self._places = places
        self._low = math.ceil(low * 10**places)
        self._high = math.floor(high * 10**places)
        self._known: dict[tuple[int, int, int, int], Regex] = {}

    def multiples(self, step: Fraction | None) -> Regex:
        regexes, places = self._regexes, self._places
        stride: int = (step * 10**places).numerator if step else 1
        options, whole_widths = [], []
        for width in range(places + 1, max(len(str(self._high)), places + 1) + 1):
            least, most = 10 ** (width - 1) if width > places + 1 else 0, 10**width - 1
            if stride == 1 and least and self._low <= least and most <= self._high:
                whole_widths.append(width - places)
            else:
                first = max(self._low, least)
                options.append(self.digits(width, first + -first % stride, min(self._high, most), stride))
        if whole_widths:
            more = regexes.repeat(regexes.chars(charsets.DIGIT), whole_widths[0] - 1, whole_widths[-1] - 1)
            lead = regexes.chars(charsets.of("123456789"))
            options.append(regexes.seq(lead, more, self._after_digit(places, 0, 10**places - 1, 1)))
        return regexes.alt(options)

    def digits(self, count: int, first: int, last: int, stride: int) -> Regex:
        """`count` digits, leading zeros included, whose value is one of first, first + stride, ... up to last."""
        regexes = self._regexes
        if first > last:
            return regexes.nothing
        key = (count, first, last - (last - first) % stride, stride)
        if key not in self._known:
            self._known[key] = self._digits(*key)
        return self._known[key]

    def _digits(self, count: int, first: int, last: int, stride: int) -> Regex:
        regexes, places = self._regexes, self._places
        regexes.budget.spend(25)
        if last == 0 or (stride == 1 and first == 0 and last == 10**count - 1):
            digit = regexes.chars(charsets.DIGIT if last else charsets.of("0"))
            if count <= places:
                return regexes.repeat(digit, 1, count)
            whole = regexes.repeat(digit, count - places, count - places)
            return regexes.seq(whole, self._after_digit(places, 0, min(last, 10**places - 1), stride))
        unit = 10 ** (count - 1)
        leads: dict[Regex, str] = {}
        for lead in range(first // unit, last // unit + 1):
            start = first - lead * unit
            rest = self._after_digit(
                count - 1, start if start >= 0 else start % stride, min(last - lead * unit, unit - 1), stride
            )
            leads[rest] = leads.get(rest, "") + str(lead)
        return regexes.alt(regexes.seq(regexes.chars(charsets.of(chars)), rest) for rest, chars in leads.items())

    def _after_digit(self, count: int, first: int, last: int, stride: int) -> Regex:
        """Like `digits`, but the point comes where it is due, and trailing zeros may be left out."""
        regexes = self._regexes
        if count == 0:
            return regexes.empty if first == 0 else regexes.nothing
        rest = self.digits(count, first, last, stride)
        if count == self._places:
            rest = regexes.seq(regexes.text("."), rest)
        return regexes.optional(rest) if count <= self._places and first == 0 else rest
