import html
import random
import re

import pytest

from bonsaiq.api.markdown import tree
from bonsaiq.api.markdown.budget import Budget
from bonsaiq.api.markdown.highlight import highlight
from bonsaiq.api.markdown.tree import render


def markup(node):
    if isinstance(node, str):
        return html.escape(node, quote=False)
    tag, attributes, *children = node
    inside = "".join(map(markup, children))
    values = "".join(f" {value}" for value in attributes.values() if value)
    return inside if tag == "span" else f"<{tag}{values}>{inside}</{tag}>"


def shown(text):
    return "".join(map(markup, render(text)["blocks"]))


@pytest.mark.parametrize(
    "text",
    [
        "2**3 + 4**2",
        "a*b*c and x**(2) + y**(3) and (a+b)*(c+d)*(e)",
        "2 ** 3 * 4 * 5",
        "f(*args, **kwargs) and int *p, *q;",
        "src/*.py and lib/*.js",
        "/* a */ x /* b */",
        "*.py or main.* and **/*.js or lib/**",
        "SELECT *, count(*) FROM t",
        "__init__ and __main__.py and snake_case_name",
        r"\(x_1\) \[a \\ b\] \{c\} \\server\share C:\*.txt logs\old\_x",
        "&amp; &lt; &#65; (c) -- ...",
        '<img src=x onerror="alert(1)"><script>alert(2)</script>',
        "[1]: note",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](/v1/jobs) [d](//host) <file:///etc> [e]()",
    ],
)
def test_text_stays_as_it_was_written(text):
    assert shown(text) == f"<p>{html.escape(text, quote=False)}</p>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**a**: *b*, (_c_) ~~d~~ \\*e", "<p><strong>a</strong>: <em>b</em>, (<em>c</em>) <s>d</s> *e</p>"),
        ("***a*** 盆**栽**木", "<p><em><strong>a</strong></em> 盆<strong>栽</strong>木</p>"),
        ("## A\r\nb\r\nc\n---", "<h2>A</h2><p>b<br></br>c</p><hr></hr>"),
        ("3. a\n7. b", "<ol><li 3><p>a</p></li><li 7><p>b</p></li></ol>"),
        ("a|b\n-|-:\n1|2", "<table><thead><tr><th>a</th><th right>b</th></tr></thead>"
                           "<tbody><tr><td>1</td><td right>2</td></tr></tbody></table>"),
        ("a|b\n-|-\n1|2|lost", "<p plain>a|b\n-|-\n1|2|lost</p>"),
        ("![a](http://127.0.0.1/é)", "<p>!<a http://127.0.0.1/%C3%A9>a</a></p>"),
        ("(see http://127.0.0.1/a_(b)).", "<p>(see <a http://127.0.0.1/a_(b)>http://127.0.0.1/a_(b)</a>).</p>"),
        ("```print(1)```\nafter", "<p><code>print(1)</code><br></br>after</p>"),
        ("````md\n```c\nx\n```\n````\nafter", "<pre md>```c\nx\n```</pre><p>after</p>"),
        ("```md\n```c\nx\n```\nin\n```\nafter", "<pre md>```c\nx\n```\nin</pre><p>after</p>"),
        ("- a\n  ```c\n  x\n  ```\n- b", "<ul><li><p>a</p><pre c>x</pre></li><li><p>b</p></li></ul>"),
        ("```\n  f(x)```\nafter", "<pre>  f(x)</pre><p>after</p>"),
        ("```\ns = '''```\n# or ```\n```", "<pre>s = '''```\n# or ```</pre>"),
        ("a\n*Run*: ```x\nls\n```\nafter", "<p>a</p><div><p><em>Run</em>:</p><pre x>ls</pre></div><p>after</p>"),
        ("So:\n$$\nx\n- y\n+ z\n$$\n- a", "<p>So:</p><p plain>$$\nx\n- y\n+ z\n$$</p><ul><li><p>a</p></li></ul>"),
        ("- a\n  \\[\n  + b\n  \\]", "<ul><li><p>a</p><p plain>\\[\n+ b\n\\]</p></li></ul>"),
        ("a|b\n-|-\n1|2|✓", "<p plain>a|b\n-|-\n1|2|✓</p>"),
        ("**.env** and **/etc**", "<p><strong>.env</strong> and <strong>/etc</strong></p>"),
        ("```python\n\n\tstill  open", "<pre python>\n\tstill  open</pre>"),
    ],
)  # fmt: skip
def test_markdown_is_rendered(text, expected):
    assert shown(text) == expected


@pytest.mark.parametrize("text", ["> " * 500 + "deep", "*a " * 700 + "deep" + " b*" * 700])
def test_deep_nesting_is_plain_text(text):
    assert shown(text) == f"<p plain>{html.escape(text)}</p>"


@pytest.mark.parametrize("language", ["python", "JSON", "c", "console", "pycon", "html", "robotframework", "unknown"])
def test_highlighting_keeps_every_character(language):
    code = '\n\ufeff>>> def f(x):\r\n\treturn "a" # 1\n$ ls  \n\n<b>'
    assert "".join(text for _, text in highlight(code, language)) == code


def test_code_is_coloured_until_the_time_for_it_is_spent(monkeypatch):
    keyword = ["span", {"class": "keyword"}, "pass"]
    assert render("pass", "python")["blocks"] == [["pre", {"label": "python"}, keyword]]
    monkeypatch.setattr(tree, "HIGHLIGHT_S", 0.01)
    assert render("x = 1\n" * 100_000, "python")["blocks"] == [["pre", {"label": "python"}, "x = 1\n" * 100_000]]


def test_a_budget_breaks_into_a_regex_and_then_runs_nothing():
    budget = Budget(0.02)
    assert budget.run(lambda: re.match(r"(a+)+$", "a" * 64 + "b") or "ended") is None
    assert budget.run(lambda: "ran") is None


def test_a_text_rendered_as_it_grows_ends_as_the_whole_does():
    lines = [
        "",
        "",
        "a *b*",
        "1. x",
        "22. y",
        "- z",
        "  w",
        "    v",
        "```",
        "```c",
        "so: ```c",
        "x```",
        "$$",
        "> q",
        "# h",
        "a|b",
        "-|-",
        "--- x",
    ]
    generator = random.Random(1)
    for _ in range(150):
        text = generator.choice(["\n", "\r\n"]).join(generator.choices(lines, k=12))
        settled, start, end = [], 0, 0
        while end < len(text):
            end += generator.randint(1, 5)
            answer = render(text[start:end])
            blocks = settled + answer["blocks"]
            settled += answer["blocks"][: answer["settled_blocks"]]
            start += sum(map(len, text[start:end].splitlines(keepends=True)[: answer["settled_lines"]]))
        assert blocks == render(text)["blocks"], text
