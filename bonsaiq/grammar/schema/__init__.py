"""JSON Schema and regular expressions, turned into grammars.

document -> reader -> shapes -> normalise -> form -> lark or gbnf. Callers need `compile`, `tools` and `engine`.
"""
