"""Prints the normal form in llguidance's Lark dialect.

Its lexer is greedy and never goes back, so a lexeme is a whole JSON token, and white space belongs to the punctuation
beside it. There is no %ignore, and the rules can stand inside any other grammar.
"""

import json
import re
from collections.abc import Callable, Iterator

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.charsets import CharSet
from bonsaiq.grammar.schema.form import Form, Rule
from bonsaiq.grammar.schema.limits import MAX_RULE_DEPTH, TooComplex
from bonsaiq.grammar.schema.normalise import json_text
from bonsaiq.grammar.schema.printer import MAX_INDENT, Entry, Printer, bracket, either, expression, sequence
from bonsaiq.grammar.schema.regex import Kind, Regex, Regexes

_GAP = rf"( |(\r?\n){{1,2}}[ \t]{{0,{MAX_INDENT}}})?"
_MARKS = {
    "{": ("open-object", rf"/\{{{_GAP}/"),
    "}": ("close-object", rf"/{_GAP}\}}/"),
    "[": ("open-array", rf"/\[{_GAP}/"),
    "]": ("close-array", rf"/{_GAP}\]/"),
    ",": ("comma", f"/,{_GAP}/"),
    ":": ("colon", f"/:{_GAP}/"),
}
_PIECE = re.compile(r""""[^"\\]*(?:\\.[^"\\]*)*"|/[^/]*/|(\w+|[()])""")
_PARAMETER_BITS = 64
# Under & and ~, llguidance can take uncounted time on shared parts that would be huge if written out.
_MAX_COMBINED_WEIGHT = 200_000
_MAX_COUNTED = 255


def print_schema(form: Form, name: str) -> str:
    """Rules of which `name` matches the schema. Every other name starts with it too."""
    printer = LarkPrinter(form.regexes, name, strict=form.strict)
    return printer.text(printer.reference(form.root))


def print_pattern(regexes: Regexes, pattern: Regex, name: str) -> str:
    printer = LarkPrinter(regexes, name)
    body = printer.pattern(pattern, "part")
    return printer.text(printer.define("pattern", body, token=True) if body else '""')


def _mentions(body: str) -> Iterator[tuple[str, int]]:
    """The names in a rule's body, each with the number of brackets around it."""
    brackets = 0
    for piece in _PIECE.findall(body):
        if piece in ("(", ")"):
            brackets += 1 if piece == "(" else -1
        elif piece:
            yield piece, brackets


def _all(*conditions: str) -> str:
    conditions = tuple(filter(None, conditions))
    return f"and({conditions[0]}, {_all(*conditions[1:])})" if len(conditions) > 1 else "".join(conditions)


def _when(text: str, *conditions: str) -> str:
    return f"{text} %if {condition}" if (condition := _all(*conditions)) else text


class LarkPrinter(Printer):
    def __init__(self, regexes: Regexes, name: str, *, strict: bool = False) -> None:
        super().__init__(regexes, strict=strict)
        self._name = name
        self._parametric_names: set[str] = set()

    def text(self, root: str) -> str:
        self.finish()
        self._check_depth(root)
        lines = [f"{name}{'::_' * (name in self._parametric_names)}: {body}\n" for name, body in self.bodies.items()]
        return f"{self._name}: {root}\n" + "".join(lines)

    def _check_depth(self, root: str) -> None:
        """Walk the rules as llguidance does. It recurses, and a chain too long for its stack would end the process."""
        seen = set()
        path = [(_mentions(root), 0)]
        while path:
            mentions, depth = path[-1]
            name, brackets = next(mentions, ("", 0))
            if not name:
                path.pop()
            elif name in self.bodies and name not in seen:
                seen.add(name)
                path.append((_mentions(self.bodies[name]), depth + 2 + brackets))
                if path[-1][1] > 2 * MAX_RULE_DEPTH:
                    raise TooComplex(f"its grammar has a chain of rules longer than the limit of {MAX_RULE_DEPTH}")

    def spell_name(self, name: str, *, token: bool) -> str:
        name = f"{self._name}__{name}".replace("-", "_")
        return name.upper() if token else name

    def spell_text(self, text: str) -> str:
        return json.dumps(text)

    def char_class(self, chars: CharSet) -> str:
        def spell(point: int) -> str:
            return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"

        if chars == charsets.ALL:
            return "/(?s:.)/"
        negated = chars[-1][1] == charsets.LAST
        ranges = charsets.invert(chars) if negated else chars
        inside = "".join(spell(low) if low == high else f"{spell(low)}-{spell(high)}" for low, high in ranges)
        return f"/[{'^' * negated}{inside}]/"

    def mark(self, sign: str) -> str:
        return self.define(*_MARKS[sign], token=True)

    def combination(self, node: Regex, spell: Callable[[Regex], str], *, quoted: bool) -> str:
        if node.weight > _MAX_COMBINED_WEIGHT:
            raise TooComplex("its pattern has too many anchors or lookaheads")
        parts = list(node.parts) if node.kind is Kind.AND else [node]
        if all(part.kind is Kind.NOT for part in parts):
            parts.insert(0, self.regexes.anything)  # a bare ~ would match any bytes

        def operand(part: Regex) -> str:
            if part.kind is Kind.NOT:
                return "~" + bracket(spell(part.parts[0]) or '""')
            return bracket(spell(part), 2)

        return expression(" & ".join(map(operand, parts)), 3)

    def free_key(self, keys: Regex, names: tuple[str, ...], rule: Rule) -> str:
        key = self.quote(self.pattern(keys, "key", quoted=True))
        self.regexes.budget.spend(2 * len(names))
        taken = f" & ~({either(self.literal(json_text(name)) for name in names)})" if names else ""
        return self.define("key", key + taken, token=True)

    def entries(self, signs: str, entries: list[Entry], low: int, high: int | None, rule: Rule) -> str:
        """Entries in any order, each once unless it repeats.

        A rule's 64-bit parameter has a bit for each entry that was written, the required ones lowest. Above them lies
        either a count of the optional entries or, if the bits run out, a cursor over the remaining entries, which
        keep their order. Repeating entries wait until the end is allowed, so a model that invents keys can still stop.
        """
        comma, close = self.mark(","), self.mark(signs[1])
        required = sum(entry.required for entry in entries)
        empty = low == required == 0

        wanted = max(low - required, 0) if low > 1 else 0  # optional entries, beyond not being empty
        room = None if high is None else min(high - required, _MAX_COUNTED)
        repeating = [entry.text for entry in entries if entry.repeats]
        tracked = [entry for entry in entries if entry.required or wanted or not entry.repeats]
        tracked.sort(key=lambda entry: not entry.required)
        bits = min(len(tracked), _PARAMETER_BITS - (0 if room is None else _MAX_COUNTED.bit_length()))
        if bits < len(tracked):
            if wanted or room is not None:
                least, most = ("minProperties", "maxProperties") if signs != "[]" else ("minItems", "maxItems")
                reason = f"`{least}` and `{most}` can count at most {bits} distinct entries"
                raise rule.place.too_complex(reason, least, most)
            bits = _PARAMETER_BITS - len(tracked).bit_length()
        ordered = tracked[bits:]
        upper = f"[{bits}:{_PARAMETER_BITS}]"
        last_required = max(required - bits, 0)

        may_end = _all(
            f"is_ones([0:{min(required, bits)}])" if required else "",
            f"ge({upper}, {last_required})" if last_required else "",
            f"bit_count_ge([{required}:{bits}], {wanted})" if wanted else "",
        )
        has_room = "" if room is None else f"lt({upper}, {room})"
        entry, after = self.reserve(f"{rule.name}-entry"), self.reserve(f"{rule.name}-after")
        counted = self._parametric(self.reserve(f"{rule.name}-count"), f"{after}::incr({upper})") if room else after

        options = []
        for bit, (text, needed, *_) in enumerate(tracked[:bits]):
            step = f"{text} {after if needed else counted}::set_bit({bit})"
            options.append(_when(step, f"bit_clear({bit})", "" if needed else has_room))
        if ordered:
            for position, (text, *_) in enumerate(ordered):
                move = self._parametric(
                    self.reserve(f"{rule.name}-move"), f"{after}::bit_or({position + 1 << bits:#x})"
                )
                reached = f"ge({upper}, {passed})" if (passed := min(position, last_required)) else ""
                step = f"{text} {move}::bit_and({(1 << bits) - 1:#x})"
                options.append(_when(step, f"le({upper}, {position})", reached))

        # A comma is offered only if an entry can follow it.
        unwritten = [f"not(is_ones([0:{bits}]))"] if bits else []
        if ordered:
            unwritten = [f"or({unwritten[0]}, lt({upper}, {len(ordered)}))"]
        more = "" if repeating else unwritten[0]
        if room is not None:
            more = _all(more, has_room)
            more = f"or({more}, not(is_ones([0:{required}])))" if required else more
        if repeating and room:
            options += [_when(f"{text} {counted}::_", may_end, has_room) for text in repeating]
        elif repeating and room is None:
            # A loop, not a recursion, so that a long map costs no more for each key.
            one = self.define(f"{rule.name}-other", either(repeating))
            run = self.define(f"{rule.name}-others", sequence(one, self.repeat(sequence(comma, one), 0, None)))
            if not options:
                del self.bodies[entry], self.bodies[after]
                return self.enclose(signs, run, empty=empty)
            declared = self._parametric(self.reserve(f"{rule.name}-declared"), *options)
            options = [f"{declared}::_", _when(f"{run} {close}", may_end)]
            options.append(_when(f"{run} {comma} {declared}::_", may_end, unwritten[0]))
        self._parametric(entry, *options)
        self._parametric(after, _when(close, may_end), _when(f"{comma} {entry}::_", more))
        start = f"{entry}::0x0"
        if empty:
            start = self.define(f"{rule.name}-entries", either([start, self.literal(signs[1])]))
        return sequence(self.mark(signs[0]), start)

    def _parametric(self, name: str, *options: str) -> str:
        if len(options) == 1:
            # llguidance 1.9.1 inlines a rule with one option, and loses its parameter. This option is never taken.
            options += (f"{name}::_ %if lt(_, 0)",)
        self.bodies[name] = "\n  | ".join(options)
        self._parametric_names.add(name)
        return name
