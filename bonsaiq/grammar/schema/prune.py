"""Removes what can never be finished, so that a grammar has no dead ends."""

from dataclasses import dataclass, replace

from bonsaiq.grammar.schema.form import Containing, Items, Members, Option, Rule, Subset
from bonsaiq.grammar.schema.shapes import least


@dataclass
class _Waiting:
    """An option that becomes possible once enough of its children have."""

    rule: Rule
    needed: int
    spare: int  # how many optional members must be possible too


def prune(rules: list[Rule], root: Rule) -> list[Rule]:
    """Prunes in place. If that would leave nothing, returns a path from `root` to the cause."""
    alive = find_alive(rules)
    if root not in alive:
        path = {root: None}
        rule: Rule | None = root
        while rule and len(rule.options) == 1:
            path[rule] = None
            rule = next((child for child in _needs(rule.options[0]) if child not in alive and child not in path), None)
        return [*path, rule] if rule else list(path)
    for rule in rules:
        rule.options = [kept for option in rule.options if (kept := _trim(option, alive))]
    return []


def _needs(option: Option) -> list[Rule]:
    match option:
        case Items(prefix, rest, low):
            return [*prefix, rest][:low] if rest else list(prefix[:low])
        case Containing(hit, _, low) if low:
            return [hit]
        case Members(members):
            return [member.value for member in members if member.required]
    return []


def _fits(option: Option) -> bool:
    """Whether the counts can be met, children apart."""
    match option:
        case Members(members, _, low, high):
            return high is None or max(low, sum(member.required for member in members)) <= high
        case Subset(texts, low, high):
            return low <= len(texts) and (high is None or low <= high)
        case Items(low=low, high=high) | Containing(low=low, high=high):
            return high is None or low <= high
    return True


def find_alive(rules: list[Rule]) -> set[Rule]:
    watchers: dict[Rule, list[tuple[_Waiting, bool]]] = {rule: [] for rule in rules}
    found = []
    for rule in rules:
        for option in filter(_fits, rule.options):
            needs = _needs(option)
            waiting = _Waiting(rule, len(needs), option.low - len(needs) if isinstance(option, Members) else 0)
            for child in needs:
                watchers[child].append((waiting, True))
            if isinstance(option, Members) and waiting.spare > 0:
                for member in option.members:
                    if not member.required:
                        watchers[member.value].append((waiting, False))
            elif not needs:
                found.append(rule)
    alive: set[Rule] = set()
    while found:
        if (rule := found.pop()) not in alive:
            alive.add(rule)
            for waiting, needed in watchers[rule]:
                waiting.needed -= needed
                waiting.spare -= not needed
                if waiting.needed == 0 and waiting.spare <= 0:
                    found.append(waiting.rule)
    return alive


def _trim(option: Option, alive: set[Rule]) -> Option | None:
    if not _fits(option) or not alive.issuperset(_needs(option)):
        return None
    match option:
        case Items(prefix, rest, low, high):
            dead = next((index for index, item in enumerate((*prefix, rest)) if item not in alive), None)
            high = least(high, dead)
            return Items(prefix[:high], rest if high is None or high > len(prefix) else None, low, high)
        case Containing(hit, miss, low, high):
            if hit not in alive or high == 0:
                return _trim(Items((), miss, 0, None), alive)
            return option if miss in alive else Items((), hit, low, high)
        case Members(members, _, low, high):
            full = high == sum(member.required for member in members)
            kept = tuple(member for member in members if member.required or (member.value in alive and not full))
            named = all(isinstance(member.key, str) for member in kept)
            high = None if named and high is not None and high >= len(kept) else high
            return replace(option, members=kept, high=high) if len(kept) >= low else None
        case Subset(texts, low, high):
            return Subset(texts if high != 0 else (), low, high if high and high < len(texts) else None)
    return option
