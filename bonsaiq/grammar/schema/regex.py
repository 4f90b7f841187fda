"""Regular languages over code points, closed under `and` and `not`, and decided by Brzozowski derivatives.

Nothing here backtracks, and every step is charged to a budget. Equal expressions are one object.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.charsets import CharSet
from bonsaiq.grammar.schema.limits import Budget, TooComplex

_MAX_DEPTH = 160


class Kind(Enum):
    EMPTY = auto()  # the empty string
    CHARS = auto()
    SEQ = auto()  # (head, tail); the head is never a SEQ, so a long text is a chain and not a deep tree
    ALT = auto()
    REPEAT = auto()
    AND = auto()
    NOT = auto()


@dataclass(eq=False, slots=True, repr=False)
class Regex:
    serial: int
    kind: Kind
    parts: tuple["Regex", ...]
    chars: CharSet
    low: int
    high: int | None
    nullable: bool = False
    # Bounds on the length of a match; exact if `plain`.
    shortest: float = 0
    longest: float = math.inf
    plain: bool = True  # free of AND and NOT
    depth: int = 0
    weight: float = 1  # its size when written out

    def chain(self) -> Iterator["Regex"]:
        node = self
        while node.kind is Kind.SEQ:
            yield node.parts[0]
            node = node.parts[1]
        yield node


def _measure(node: Regex) -> None:
    parts = node.parts
    if parts:
        node.plain = node.kind not in (Kind.AND, Kind.NOT) and all(part.plain for part in parts)
        node.weight = sum([part.weight for part in parts], 0.5)
        node.depth = 1 + max(part.depth for part in parts)
    match node.kind:
        case Kind.SEQ:
            head, tail = parts
            node.nullable = head.nullable and tail.nullable
            node.shortest, node.longest = head.shortest + tail.shortest, head.longest + tail.longest
            node.depth = max(head.depth + 1, tail.depth)
        case Kind.CHARS:
            node.shortest, node.longest = (1, 1) if node.chars else (math.inf, 0)
        case Kind.ALT:
            node.nullable = any(part.nullable for part in parts)
            node.shortest, node.longest = min(p.shortest for p in parts), max(p.longest for p in parts)
        case Kind.AND:
            node.nullable = all(part.nullable for part in parts)
            node.shortest, node.longest = max(p.shortest for p in parts), min(p.longest for p in parts)
        case Kind.REPEAT:
            node.nullable = node.low == 0
            node.shortest = node.low * parts[0].shortest
            node.longest = math.inf if node.high is None else float(node.high) * parts[0].longest
        case Kind.NOT:
            node.nullable = not parts[0].nullable
            node.shortest = 0 if node.nullable else 1
        case Kind.EMPTY:
            node.nullable, node.longest = True, 0


class Regexes:
    """Makes and examines the expressions of one compilation."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._nodes: dict[object, Regex] = {}
        self._derivatives: dict[tuple[Regex, int], Regex] = {}
        self._moves: dict[Regex, dict[Regex, CharSet]] = {}
        self._inhabited: dict[tuple[Regex, int, int | None], bool] = {}
        self.nothing = self.chars(())
        self.empty = self._node(Kind.EMPTY)
        self.any_char = self.chars(charsets.ALL)
        self.anything = self._node(Kind.REPEAT, (self.any_char,))

    def _node(
        self, kind: Kind, parts: tuple[Regex, ...] = (), chars: CharSet = (), low: int = 0, high: int | None = None
    ) -> Regex:
        key = (kind.value, parts, chars, low, high)
        node = self._nodes.get(key)
        self.budget.spend(1 + len(parts) // 2 + len(chars) // 8 if node else 5 + len(parts) + len(chars) // 8)
        if node is None:
            node = self._nodes[key] = Regex(len(self._nodes), kind, parts, chars, low, high)
            _measure(node)
            if node.depth > _MAX_DEPTH:
                raise TooComplex("its pattern is nested too deeply")
        return node

    def chars(self, chars: CharSet) -> Regex:
        return self._node(Kind.CHARS, chars=chars)

    def text(self, text: str) -> Regex:
        return self.seq(*(self.chars(((ord(char), ord(char)),)) for char in text))

    def seq(self, *items: Regex) -> Regex:
        if self.nothing in items:
            return self.nothing
        tail = self.empty
        for item in reversed(items):
            if tail is self.empty:
                tail = item
            elif item is not self.empty:
                for head in reversed(list(item.chain())):
                    if not (head is self.anything and next(tail.chain()) is head):
                        tail = self._node(Kind.SEQ, (head, tail))
        return tail

    def alt(self, items: Iterable[Regex]) -> Regex:
        parts = self._flatten(Kind.ALT, items) - {self.nothing}
        if self.anything in parts:
            return self.anything
        sets = [part for part in parts if part.kind is Kind.CHARS]
        if len(sets) > 1:
            ranges = [span for part in sets for span in part.chars]
            self.budget.spend(len(ranges))
            parts = parts.difference(sets) | {self.chars(charsets.union(ranges))}
        return self._combine(Kind.ALT, parts) if parts else self.nothing

    def both(self, *items: Regex) -> Regex:
        parts = self._flatten(Kind.AND, items) - {self.anything}
        if self.nothing in parts or any(part.kind is Kind.NOT and part.parts[0] in parts for part in parts):
            return self.nothing
        if self.empty in parts:
            return self.empty if all(part.nullable for part in parts) else self.nothing
        node = self._combine(Kind.AND, parts) if parts else self.anything
        return node if node.shortest <= node.longest else self.nothing

    def _flatten(self, kind: Kind, items: Iterable[Regex]) -> set[Regex]:
        parts = [part for item in items for part in (item.parts if item.kind is kind else (item,))]
        self.budget.spend(2 + len(parts) // 4)
        return set(parts)

    def _combine(self, kind: Kind, parts: set[Regex]) -> Regex:
        return parts.pop() if len(parts) == 1 else self._node(kind, tuple(sorted(parts, key=lambda p: p.serial)))

    def negate(self, item: Regex) -> Regex:
        if item.kind is Kind.NOT:
            return item.parts[0]
        if item is self.nothing or item is self.anything:
            return self.anything if item is self.nothing else self.nothing
        return self._node(Kind.NOT, (item,))

    def repeat(self, item: Regex, low: int, high: int | None) -> Regex:
        if high is not None and low > high:
            return self.nothing
        if high == 0 or item is self.empty:
            return self.empty
        if item is self.nothing:
            return self.nothing if low else self.empty
        if high == 1 and (low == 1 or item.nullable):
            return item
        return self._node(Kind.REPEAT, (item,), low=0 if item.nullable else low, high=high)

    def optional(self, item: Regex) -> Regex:
        return self.repeat(item, 0, 1)

    def sized(self, item: Regex, low: int, high: int | None) -> Regex:
        """The matches of `item` whose length is in low..high."""
        if low <= item.shortest and (high is None or item.longest <= high):
            return item
        if item.kind is Kind.REPEAT and item.parts[0].kind is Kind.CHARS:
            ends = [end for end in (high, item.high) if end is not None]
            return self.repeat(item.parts[0], max(low, item.low), min(ends, default=None))
        return self.both(item, self.repeat(self.any_char, low, high))

    def derive(self, node: Regex, point: int) -> Regex:
        """What may follow the character `point` in a match of `node`."""
        self.budget.spend(1)
        if node.kind is Kind.CHARS:
            return self.empty if charsets.contains(node.chars, point) else self.nothing
        result = self._derivatives.get((node, point))
        if result is None:
            result = self._derivatives[node, point] = self._derive(node, point)
        return result

    def _derive(self, node: Regex, point: int) -> Regex:
        match node.kind:
            case Kind.SEQ:
                options = []
                while node.kind is Kind.SEQ:
                    head, node = node.parts
                    options.append(self.seq(self.derive(head, point), node))
                    if not head.nullable:
                        return self.alt(options) if len(options) > 1 else options[0]
                return self.alt([*options, self.derive(node, point)])
            case Kind.REPEAT:
                rest = self.repeat(node.parts[0], max(node.low - 1, 0), node.high and node.high - 1)
                return self.seq(self.derive(node.parts[0], point), rest)
            case Kind.ALT:
                return self.alt([self.derive(part, point) for part in node.parts])
            case Kind.AND:
                return self.both(*[self.derive(part, point) for part in node.parts])
            case Kind.NOT:
                return self.negate(self.derive(node.parts[0], point))
        return self.nothing

    def matches(self, node: Regex, text: str) -> bool:
        for char in text:
            if node is self.nothing or node is self.anything:
                break
            node = self.derive(node, ord(char))
        return node.nullable

    def moves(self, node: Regex) -> dict[Regex, CharSet]:
        """The derivatives of `node`, each with the characters that lead to it."""
        if node not in self._moves:
            targets: dict[Regex, list[tuple[int, int]]] = {}
            for ranges in self._classes(node):
                targets.setdefault(self.derive(node, ranges[0][0]), []).extend(ranges)
            targets.pop(self.nothing, None)
            self._moves[node] = {target: charsets.union(ranges) for target, ranges in targets.items()}
        return self._moves[node]

    def _classes(self, node: Regex) -> Iterable[list[tuple[int, int]]]:
        """Split the alphabet so that `node` cannot tell the characters of one class apart as a first character."""
        sets, seen, pending = [charsets.ALL], {node}, [node]
        while pending:
            item = pending.pop()
            if item.chars:
                sets.append(item.chars)
            for part in item.parts[:1] if item.kind is Kind.SEQ and not item.parts[0].nullable else item.parts:
                if part not in seen:
                    seen.add(part)
                    pending.append(part)
        self.budget.spend(4 + len(seen) + 2 * sum(map(len, sets)))
        flips: dict[int, int] = {}
        for index, chars in enumerate(sets):
            for low, high in chars:
                for edge in (low, high + 1):
                    flips[edge] = flips.get(edge, 0) ^ 1 << index
        classes: dict[int, list[tuple[int, int]]] = {}
        start = inside = 0
        for edge in sorted(flips):
            if inside:
                classes.setdefault(inside, []).append((start, edge - 1))
            start, inside = edge, inside ^ flips[edge]
        return classes.values()

    def inhabited(self, node: Regex, low: int = 0, high: int | None = None) -> bool:
        """Whether `node` matches any string whose length is in low..high."""
        key = (node, low, high)
        if key not in self._inhabited:
            self._inhabited[key] = self._search(node, low, math.inf if high is None else high)
        return self._inhabited[key]

    def _search(self, start: Regex, low: int, high: float) -> bool:
        # Best first: the state that may be nearest to a match, so that most searches follow a single path.
        queue = [(0.0, 0, start.serial, start)]
        least_length: dict[tuple[Regex, int], int] = {}
        while queue:
            _, length, _, node = heapq.heappop(queue)
            if node is self.nothing or max(low, length + node.shortest) > min(high, length + node.longest):
                continue
            if node is self.anything or ((node.plain or node.nullable) and length + node.shortest >= low):
                return True
            for target in self.moves(node):
                self.budget.spend(3)
                state = (target, min(length + 1, low))
                if state not in least_length or (high < math.inf and length + 1 < least_length[state]):
                    least_length[state] = length + 1
                    distance = max(target.shortest, low - length - 1)
                    heapq.heappush(queue, (distance, length + 1, target.serial, target))
        return False

    def holds_more_than(self, language: Regex, texts: Collection[str]) -> bool:
        if language.plain and language.longest > max(map(len, texts), default=0):
            return True
        taken = self.alt(self.text(text) for text in texts if self.matches(language, text))
        return self.inhabited(self.both(language, self.negate(taken)))

    def words(self, node: Regex, limit: int) -> list[str] | None:
        """Every match, or None if there may be more than `limit`."""
        if node.longest == math.inf:
            return None
        found: list[str] = []
        pending = [("", node)]
        while pending:
            prefix, node = pending.pop()
            if node.nullable:
                found.append(prefix)
            for target, chars in self.moves(node).items():
                if len(found) + len(pending) + charsets.size(chars) > limit:
                    return None
                self.budget.spend(charsets.size(chars))
                pending += [(prefix + chr(point), target) for low, high in chars for point in range(low, high + 1)]
        return sorted(found)
