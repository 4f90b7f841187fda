"""Checks that need every rule: the start rule, undefined names and left recursion."""

import difflib
import heapq
from collections.abc import Collection, Iterator

from bonsaiq.grammar.gbnf.errors import GrammarError, quoted
from bonsaiq.grammar.gbnf.tree import Choice, Item, Repeat, RuleRef, TokenRef


def check_rules(text: str, rules: dict[str, Choice], root: str) -> tuple[TokenRef, ...]:
    """Returns the token terminals, which only a vocabulary can check."""
    if root not in rules:
        hint = _suggestion(root, rules) or f"a grammar starts from a rule `{root[:60]} ::= ...`"
        raise GrammarError(text, 0, f"there is no start rule {quoted(root)}", hint)

    # As in llama.cpp, only an alternative with nothing written in it counts. The matcher copes with what this misses.
    optional = {name for name, body in rules.items() if _has_empty_alternative(body)}
    tokens = []
    for item in _every_item(rules):
        if isinstance(item, RuleRef) and item.name not in rules:
            cause = f"the rule {quoted(item.name)} is not defined"
            raise GrammarError(text, item.offset, cause, _suggestion(item.name, rules))
        if isinstance(item, TokenRef):
            tokens.append(item)
        elif isinstance(item, Repeat) and item.most is None and _is_optional(item.item, optional):
            cause = "left recursion: this repeats an item that has an empty alternative"
            raise GrammarError(text, item.offset, cause, "drop the empty alternative, and repeat with *")
    _refuse_cycles(text, {name: list(_leading_refs(body, optional)) for name, body in rules.items()})
    return tuple(tokens)


def _every_item(rules: dict[str, Choice]) -> Iterator[Item]:
    """In the order of the text, so that the first fault is the one reported."""
    pending: list[Item] = list(reversed(rules.values()))
    while pending:
        yield (item := pending.pop())
        if isinstance(item, Repeat):
            pending.append(item.item)
        elif isinstance(item, Choice):
            for alternative in reversed(item.alternatives):
                pending.extend(reversed(alternative))


def _has_empty_alternative(choice: Choice) -> bool:
    return not all(choice.alternatives)


def _is_optional(item: Item, optional_rules: set[str]) -> bool:
    if isinstance(item, RuleRef):
        return item.name in optional_rules
    return isinstance(item, Choice) and _has_empty_alternative(item)


def _leading_refs(body: Choice, optional_rules: set[str]) -> Iterator[RuleRef]:
    """The rules that `body` can enter before it has matched anything."""
    pending: list[Item] = [body]
    while pending:
        item = pending.pop()
        if isinstance(item, RuleRef):
            yield item
        elif isinstance(item, Repeat) and item.most != 0:
            pending.append(item.item)
        elif isinstance(item, Choice):
            for alternative in reversed(item.alternatives):
                for inner in alternative:
                    pending.append(inner)
                    if isinstance(inner, Repeat):
                        if inner.least and not _is_optional(inner.item, optional_rules):
                            break
                    elif not _is_optional(inner, optional_rules):
                        break


def _refuse_cycles(text: str, leading: dict[str, list[RuleRef]]) -> None:
    cleared: set[str] = set()
    for start in leading:
        # A depth-first search. The keys of `path` are the rules entered and not yet left, in order.
        path = {start: iter(leading[start])}
        while path:
            name, refs = path.popitem()
            ref = next((ref for ref in refs if ref.name not in cleared), None)
            if ref is None:
                cleared.add(name)
                continue
            path[name] = refs
            if ref.name in path:
                names = [*path, ref.name]
                cycle = names[names.index(ref.name) :]
                if len(cycle) > 6:
                    cycle[3:-2] = ["..."]
                cause = "left recursion: " + " -> ".join(name[:60] for name in cycle)
                hint = 'a rule cannot begin with itself: write `a ::= a "+" b | b` as `a ::= b ("+" b)*`'
                raise GrammarError(text, ref.offset, cause, hint)
            path[ref.name] = iter(leading[ref.name])


def _suggestion(name: str, names: Collection[str]) -> str:
    wanted = name[:60].lower()
    letters = set(wanted)
    # difflib is slow, so it sees only the names with the most similar letters.
    nearest = heapq.nsmallest(30, names, key=lambda other: len(letters.symmetric_difference(other[:60].lower())))
    spellings = {other[:60].lower(): other for other in nearest}
    close = difflib.get_close_matches(wanted, spellings, n=1)
    return f"did you mean {quoted(spellings[close[0]])}?" if close else ""
