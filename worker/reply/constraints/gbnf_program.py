"""A parsed grammar as the postfix program that the native matcher compiles."""

from collections.abc import Mapping
from itertools import chain

from bonsaiq.grammar.gbnf.tree import CharSet, Choice, Grammar, Item, Literal, Repeat, RuleRef
from bonsaiq.native.grammar import UNBOUNDED, CompiledGrammar, Limits, Op, Vocabulary


def compile_grammar(
    grammar: Grammar, vocabulary: Vocabulary, token_ids: Mapping[int | str, int] | None, limits: Limits
) -> CompiledGrammar:
    """Without `token_ids`, a token terminal stands for its spelling. Rules that the root never uses are left out."""
    names = [grammar.root]
    numbers = {grammar.root: 0}
    program: list[int] = []

    def emit(item: Item) -> None:
        if isinstance(item, RuleRef):
            if item.name not in numbers:
                numbers[item.name] = len(names)
                names.append(item.name)
            program.extend((Op.CALL, numbers[item.name]))
        elif isinstance(item, Literal):
            text = item.text.encode()
            program.extend((Op.LITERAL, len(text), *text))
        elif isinstance(item, CharSet):
            program.extend((Op.SET, len(item.ranges), *chain.from_iterable(item.ranges)))
        elif isinstance(item, Choice):
            for alternative in item.alternatives:
                for inner in alternative:
                    emit(inner)
                program.extend((Op.SEQUENCE, len(alternative)))
            program.extend((Op.CHOICE, len(item.alternatives)))
        elif isinstance(item, Repeat):
            emit(item.item)
            program.extend((Op.REPEAT, item.least, UNBOUNDED if item.most is None else item.most))
        elif token_ids is None:
            emit(Literal(str(item.token)))
        else:
            program.extend((Op.OTHER_TOKEN if item.negated else Op.TOKEN, token_ids[item.token]))

    for name in names:  # which grows as rules are met
        emit(grammar.rules[name])
        program.append(Op.RULE)
    return CompiledGrammar(vocabulary, program, len(names), limits)
