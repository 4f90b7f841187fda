"""bonsaiq grammar"""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from bonsaiq.cli.commands.grammar import app

GRAMMAR = '# A price\nroot ::= "€" digits\n\ndigits ::= [0-9]+\n'
SCHEMA = '{"type": "array", "items": {"type": "integer"}, "maxItems": 2}'


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, name, content, *texts):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return CliRunner().invoke(app, [command, name, *(f"--text={text}" for text in texts)])

    return run


def test_a_schema_is_judged_by_the_standard_and_not_as_in_a_request(run):
    result = run("check", "open.json", '{"properties": {"a": {"type": "null"}}}', '{"a":null,"b":1}', "3", '{"a":1}')
    assert result.stdout == "match\nmatch\nno match at byte 5\n"


def test_the_real_command_prints_a_line_per_text(tmp_path):
    (tmp_path / "price.gbnf").write_text(GRAMMAR)
    texts = ["--text", "€12", "--text", "€1x", "--text", "€", "--text", b"\xe2\xff"]
    command = [sys.executable, "-m", "bonsaiq.cli", "grammar", "check", tmp_path / "price.gbnf", *texts]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "match\nno match at byte 4\nno match at byte 3\nno match at byte 1\n"
    assert result.returncode == 1


@pytest.mark.parametrize("content", [GRAMMAR, "\ufeff" + GRAMMAR.replace("\n", "\r\n"), GRAMMAR.strip()])
def test_a_good_grammar_however_it_was_saved(run, content):
    assert (result := run("check", "price.gbnf", content, "€1")).stdout == "match\n"
    assert result.exit_code == 0
    assert run("check", "price.gbnf", content).exit_code == 0


def test_an_error_shows_the_line_a_caret_and_a_hint(run):
    result = run("check", "price.gbnf", GRAMMAR.replace("[0-9]", r"[\d]"), "€1")
    assert result.stderr.splitlines() == [
        r"bonsaiq: price.gbnf: line 4, column 13: unknown escape `\d`",
        r"digits ::= [\d]+",
        r"            ^",
        r"hint: GBNF has no \d: write the set [0-9]",
    ]
    assert (result.exit_code, result.stdout) == (2, "")


def test_token_terminals_without_a_model(run):
    assert run("check", "t.gbnf", 'root ::= <think> "a"', "<think>a").stdout == "match\n"
    assert run("check", "t.gbnf", "root ::= !<[7]>").exit_code == 0
    assert "depends on the model" in run("check", "t.gbnf", None, "a").stderr


@pytest.mark.parametrize(("name", "content"), [("s.json", SCHEMA), ("S.JSON", SCHEMA.encode("utf-8-sig"))])
def test_a_schema(run, name, content):
    result = run("check", name, content, "[1, 2]", "[1,2,3]")
    assert (result.exit_code, result.stdout) == (1, "match\nno match at byte 4\n")


def test_a_printed_schema_is_a_grammar_for_the_same_texts(run):
    printed = run("from-schema", "s.json", SCHEMA).stdout
    assert run("check", "s.gbnf", printed, "[1, 2]", "[1,2,3]").stdout == "match\nno match at byte 4\n"


@pytest.mark.parametrize(
    ("command", "name", "content", "said"),
    [
        ("check", "missing.gbnf", None, "No such file"),
        ("check", ".", None, "directory"),
        ("check", "empty.gbnf", "", "no start rule"),
        ("check", "wide.gbnf", GRAMMAR.encode("utf-16"), "not UTF-8"),
        ("check", "large.gbnf", "#" * 2_000_000, "larger than the limit"),
        ("check", "comma.json", '{\n"type": "array"\n"items": {}}', "line 3, column 1: not valid JSON"),
        ("check", "deep.json", "[" * 100_000, "JSON"),
        ("check", "latin.json", '{"title": "é"}'.encode("latin-1"), "not UTF-8"),
        ("check", "unique.json", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("from-schema", "unique.json", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_exits_with_2_and_the_cause(run, command, name, content, said):
    result = run(command, name, content)
    assert said in result.stderr
    assert (result.exit_code, result.stdout) == (2, "")
