"""JSON Schema and regular expressions, turned into grammars.

document -> keywords -> shapes -> normalise -> form -> lark or gbnf. Callers need only `compile` and `engine`.
"""
