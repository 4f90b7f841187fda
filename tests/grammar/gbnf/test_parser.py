"""The syntax: what parses, what it means, and what is said about the rest."""

import random

import pytest

from bonsaiq.grammar.gbnf.errors import GrammarError
from bonsaiq.grammar.gbnf.parser import MAX_BYTES, MAX_DEPTH, MAX_PARTS, parse
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.reply.constraints.gbnf import first_mismatch

EXPRESSION = "\nexpr ::= term ([-+*/] term)*\nterm ::= [0-9]+"
RICH_EXPRESSION = r"""
expr ::= term ([-+*/] term)*
term ::= ident | num | "(" ws expr ")" ws
ident ::= [a-z] [a-z0-9_]* ws
num ::= [0-9]+ ws
ws ::= [ \t\n]*"""

# What follows `root ::=`, texts that match, and texts that do not.
LANGUAGES = [
    ('"a"{0,5000}', ["", "a" * 6000], ["b"]),
    ('"a"{3,5000}', ["aaa", "a" * 6000], ["aa"]),
    ('"a"', ["a"], ["", "aa"]),
    ('"a" | [bdx-z] | [^1-3]', ["a", "y", "4", "é"], ["1", "2", "3", "", "ab"]),
    ('"a"+', ["a", "aaa"], [""]),
    ('"a"?', ["", "a"], ["aa"]),
    ('"a"*', ["", "aaa"], ["b"]),
    ('a+\na ::= "a"', ["a", "aaa"], [""]),
    ('a?\na ::= "a"', ["", "a"], ["aa"]),
    ('a*\na ::= "a"', ["", "aaa"], ["b"]),
    ('"a"{2}', ["aa"], ["a", "aaa"]),
    ('"a"{2,}', ["aa", "aaaaa"], ["a"]),
    ('"a"{ 4}', ["aaaa"], ["aaa", "aaaaa"]),
    ('"a"{2,4}', ["aa", "aaaa"], ["a", "aaaaa"]),
    ('"a" { 2 , 3 }', ["aa", "aaa"], ["a", "aaaa"]),
    (r'(expr "=" term "\n")+' + EXPRESSION, ["1+2=3\n", "1=1\n2*2=4\n"], ["1+2=3", "1+=3\n"]),
    (r'(expr "=" ws term "\n")+' + RICH_EXPRESSION, ["x_1 +( 2 *y) = z \n"], ["(x=1\n", "_x=1\n"]),
    ('"a"{1999}', ["a" * 1999], ["a" * 1998, "a" * 2000]),
    ('"a"{0,' + "9" * 5000 + "}", ["aaa"], ["b"]),
    ('"a"{0} "b"', ["b"], ["ab"]),
    ('"ab"+?', ["", "abab"], ["abb"]),
    ('"a"{2}{3}', ["a" * 6], ["a" * 4, "a" * 8]),
    ('("a"?)*', ["", "aaa"], ["b"]),
    ('("a"*)*', ["", "aaa"], ["b"]),
    ('"a"?*', ["", "aaa"], ["b"]),
    ('"" [] [^] "a"', ["a"], ["", "aa"]),
    (".", ["\n", "é", "😀", "\0"], ["", "ab"]),
    ("[-a] [a-] [a-c-e]", ["---", "aae"], ["b--", "--d"]),
    ("[z-a] | [b]", ["b"], ["a", "z"]),
    (r'"\xe9\u4e2d\U0001F600"', ["é中😀"], ["e"]),
    (r'"\t\r\n\\\"\[\]\-"', ['\t\r\n\\"[]-'], [""]),
    (r"[\]\[\-\\^]", ["]", "[", "-", "\\", "^"], ["a", ","]),
    (r"[\U0001F600-\U0001F64F] | [\U00110000-\UFFFFFFFF]", ["😀", "🙏"], ["🙐"]),
    (r'"\ud83d" | "\U00110000" | "a"', ["a"], ["", "?"]),
    ('"a\nb"', ["a\nb"], ["ab"]),
    ('"#" [#] # "x"', ["##"], ["##x"]),
    ('| " "', ["", " "], ["  "]),
    ('("a" | ) "b"', ["ab", "b"], ["a"]),
    ('\n\n  "a" | # note\n\n  "b"', ["a", "b"], ["ab"]),
    ('( "a"\n | "b" # note )\n "c"\n)', ["a", "bc"], ["b"]),
    ('"a"\nroot ::= "b"', ["b"], ["a"]),
    ('A a\nA ::= "1"\na ::= "2"', ["12"], ["11"]),
    ('-1\r-1::="a"', ["a"], [""]),
    ("", [""], ["a"]),
    # Nothing is greedy.
    ('w "s"\nw ::= [a-z]+', ["cats", "ss"], ["s", "cat"]),
    ("n n\nn ::= [0-9]+", ["12", "123"], ["1"]),
    # Left recursion behind a rule that can be empty without saying so, which llama.cpp's check lets through.
    ('e root "x" | "y"\ne ::= "z"?', ["y", "yxx", "zyx", "zyxx"], ["zy", "zzyx"]),
]


@pytest.mark.parametrize(("body", "matching", "others"), LANGUAGES, ids=[case[0][:40] for case in LANGUAGES])
def test_language(body, matching, others):
    grammar = parse("root ::= " + body)
    assert [text for text in matching + others if first_mismatch(grammar, text.encode()) is None] == matching


# A grammar with ▸ where the error points, and a part of the message.
FAULTS = [
    ('root ::= "a"▸{,}"', "m is required"),
    ('root ::= "a"▸{,10}"', "m is required"),
    ('root ::= "a"▸{,}', "m is required"),
    ('root ::= "a"▸{,10}', "m is required"),
    ("root ::= (((((([^x]*){0,99})▸{0,99}){0,99}){0,99}){0,99}){0,99}", "too large"),
    ('root ::= "a"▸{5000}', "minimum"),
    ('root ::= "a"▸{5000,}', "minimum"),
    ('root ::= "a"▸{5000,6000}', "minimum"),
    ('root ::= "a"▸{2000}', "too large"),
    ('root ::= "a"▸{0,2000}', "too large"),
    ('root ::= ("a"{0,50})▸{0,50}', "is 2550"),
    ('root ::= "a"{50}▸{40}', "is 2000"),
    ('root ::= "a"▸{3,2}', "above its maximum"),
    ("root ::= ▸*", "nothing to repeat"),
    ('root ::= "a" | ▸+', "nothing to repeat"),
    ('root ::= "a" ""▸?', "nothing to repeat"),
    ("root ::= []▸*", "nothing to repeat"),
    ('root ::= my▸_rule\nmy_rule ::= "a"', "use `-`"),
    ('root ::= "a"\nmy▸_rule ::= "a"', "use `-`"),
    ('root ::= "a"\n  ▸| "b"', "cannot begin with `|`"),
    ('root ::= "a"\n  ▸"b"', "ends with its line"),
    ('root ::= "a" |\nnext ▸::= "b"', "ends in `|`"),
    ('root ::=\nnext ▸::= "b"', "has no body"),
    ('root ▸= "a"', "expected `::=`"),
    ('root▸\n::= "a"', "expected `::=`"),
    (r'root ::= "a▸\d"', r"write the set [0-9]"),
    (r"root ::= [▸\w]", "[a-zA-Z0-9_]"),
    (r"root ::= ▸\d+", r"write the set [0-9]"),
    (r'root ::= "▸\/"', "without the backslash"),
    (r"root ::= [a-▸\']", "without the backslash"),
    (r'root ::= "▸\x4"', "exactly 2 hex digits"),
    (r'root ::= "▸\u00e"', "exactly 4 hex digits"),
    ("root ::= ▸'a'", "double quotes"),
    ("root ::= ▸“a”", "double quotes"),
    ('root ::= "a"▸\xa0"b"', "only spaces and tabs"),
    ('root ::= "a"▸;', "comment starts with #"),
    ('root ::= ▸"a', "never closed"),
    ('root ::= ▸"a\\', "never closed"),
    ("root ::= ▸[a", "never closed"),
    ('root ::= ▸("a"', "never closed"),
    ('root ::= ▸("a"\nnext ::= "b"', "not closed before the next rule"),
    ('root ::= "a"▸)', "closes nothing"),
    ("root ::= ▸<think", "a token is written"),
    ("root ::= ▸<[x]>", "a token is written"),
    ('root ::= ▸!"a"', "a token is written"),
    ('root ::= "é" ▸numbr\nnumber ::= [0-9]', "did you mean `number`?"),
    ('root ::= "a"\nunused ::= ▸missing', "`missing` is not defined"),
    ('▸Root ::= "a"', "did you mean `Root`?"),
    ("▸", "no start rule `root`"),
    ('root ::= ▸root "a" | "a"', "left recursion: root -> root"),
    ('root ::= a\na ::= b "x"\nb ::= "y" | (▸a "z")', "left recursion: a -> b -> a"),
    ('root ::= "a"\nunused ::= ▸unused', "left recursion"),
    ('root ::= ws ▸root\nws ::= | " "', "left recursion"),
    ('root ::= "a"? ▸root', "left recursion"),
    ('root ::= ("a" | )▸*', "left recursion"),
    ('root ::= ws▸+\nws ::= " " | ""', "left recursion"),
    ('root ::= "a▸\0"', "NUL"),
    ('root ::= "▸\ud800"', "not valid Unicode"),
]


@pytest.mark.parametrize(("marked", "said"), FAULTS, ids=[ascii(case[0])[:50] for case in FAULTS])
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_fault(marked, said, start, newline):
    lines = marked[: marked.index("▸")].split("\n")
    with pytest.raises(GrammarError) as caught:
        parse(start + marked.replace("▸", "").replace("\n", newline))
    assert said in str(caught.value)
    assert f"line {len(lines)}, column {len(lines[-1]) + 1}:" in str(caught.value)


def test_the_caret_stands_under_the_fault_even_in_a_long_line_with_tabs():
    with pytest.raises(GrammarError) as caught:
        parse("root ::=" + '\t"\x1b"' * 500 + " a_b" + ' "z"' * 500)
    line, caret = caught.value.excerpt.split("\n")
    assert line[caret.index("^")] == "_"
    assert line.isprintable()
    assert len(line) < 200


def test_token_terminals_parse_without_a_vocabulary():
    tokens = parse("root ::= <[1000]> !<[1001]> <[1001]> <think> !</think>").tokens
    assert [(ref.token, ref.negated) for ref in tokens] == [
        *[(1000, False), (1001, True), (1001, False)],
        *[("<think>", False), ("</think>", True)],
    ]


def test_another_start_rule():
    grammar = parse('root ::= "a"\nother ::= "b"', "other")
    assert [first_mismatch(grammar, text) for text in (b"a", b"b")] == [0, None]


@pytest.mark.parametrize("root", ["", "ro\0ot", "\ud800", "my_root"])
def test_a_start_rule_that_is_no_name(root):
    with pytest.raises(InvalidRequest, match="is not a name"):
        parse('root ::= "a"', root)


PAST_A_LIMIT = {
    "bytes": ('root ::= "' + "é" * (MAX_BYTES // 2) + '"', "larger than the limit"),
    "items": ("root ::= " + ". " * MAX_PARTS, "parts"),
    "bars": ("root ::= " + "|" * MAX_PARTS, "parts"),
    "escapes": ('root ::= "' + "\\n" * MAX_PARTS + '"', "parts"),
    "members": ("root ::= [" + "ab" * MAX_PARTS + "]", "parts"),
    "open groups": ("root ::= " + "(" * 100_000, "nest deeper"),
    "stacked repeats": ('root ::= "a"' + "?" * 100_000, "nest deeper"),
    "both": ("root ::= " + "(" * 51 + '"a"' + ")?" * 51, "nest deeper"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(name):
    text, said = PAST_A_LIMIT[name]
    with pytest.raises(InvalidRequest, match=said):
        parse(text)


def test_a_json_schema_is_sent_to_its_own_field():
    with pytest.raises(GrammarError, match="a JSON Schema goes in `json_schema`"):
        parse('{"type": "object"}')


def test_each_word_of_a_list_is_one_part():
    words = parse("root ::= " + " | ".join(f'"w{n}"' for n in range(49_000)))
    assert first_mismatch(words, b"w48999") is None


def test_the_deepest_nesting_and_a_long_chain_of_rules_work():
    deep = parse("root ::= " + '("b" | ' * MAX_DEPTH + '"a"' + ")" * MAX_DEPTH)
    assert first_mismatch(deep, b"a") is None
    chain = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(5000))
    assert first_mismatch(parse(chain + 'r5000 ::= "a"'), b"a") is None
    with pytest.raises(GrammarError, match=r"root -> r0 -> r1 -> \.\.\. -> r5000 -> root"):
        parse(chain + "r5000 ::= root")


def test_mutated_grammars_are_refused_in_one_line_or_compile():
    rng = random.Random(0)
    seeds = ["root ::= " + body for body, _, _ in LANGUAGES if len(body) < 300] * 4
    seeds += [marked.replace("▸", "") for marked, _ in FAULTS]
    scraps = [*'"[]()|*+?{},^-\\<>!.#\n\r\t 09axuUé😀\u0660\u2028', "::=", "root", "\\x", "{2,", "<["]
    compiled = 0
    for _ in range(6000):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice([*scraps, rng.choice(seeds)[9:], ""]) + text[at + rng.randint(0, 2) :]
        try:
            first_mismatch(parse(text), b"aab")
            compiled += 1
        except InvalidRequest as error:
            assert str(error).isprintable(), ascii(text)
    assert compiled > 300
