"""`bonsaiq batch` and `bonsaiq status`, against a running API."""

import codecs
import json
import signal
import subprocess
import sys

import pytest
import typer

from bonsaiq.api.access.config_file import hash_key
from bonsaiq.cli.batch_files import aside_path, open_results
from bonsaiq.cli.commands.batch import batch
from bonsaiq.cli.commands.status import status
from bonsaiq.protocol.errors import BonsaiqError
from tests.api.harness import ANSWER, ENDLESS, Api
from tests.api.served import user
from tests.support.redis_server import wait_until

CHAT = {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": user("Hi")}}


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def write(path, *lines):
    path.write_bytes(b"".join((line if type(line) is bytes else json.dumps(line).encode()) + b"\n" for line in lines))


def results(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["line"])


def batch_process(api, files, *options):
    command = [sys.executable, "-m", "bonsaiq.cli", "batch", files[0], "-o", files[1], "--url", api.url, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_bad_lines_get_errors_and_the_rest_go_on(api, files):
    bad = [b"{oops", b'{"prompt": "\xff"}', [1], {"url": "/v1/moderations", "body": {}}, {"prompt": "a", "top_k": "b"}]
    write(files[0], CHAT, b"", *bad, {"prompt": "Hi", "stream": True})
    process = batch_process(api, files, "--tenant", "mixed")
    assert "2 of 7 answered (0 in earlier runs), 5 failed" in process.communicate()[1]
    assert process.returncode == 1

    chat, *errors, plain = results(files[1])
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("chat", None, 200)
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == ANSWER
    assert (plain["line"], plain["response"]["body"]["choices"][0]["text"]) == (8, ANSWER)
    causes = ["line 3: not valid JSON", "line 4: not valid JSON", "line 5: a line", "line 6: `url`", "line 7: top_k"]
    assert [error["error"]["message"][: len(cause)] for error, cause in zip(errors, causes, strict=True)] == causes
    assert [job["priority"] for job in api.jobs({"X-Tenant": "mixed"})] == ["background"] * 2

    # Mended, and with the first line moved, only what has no reply is sent.
    write(files[0], {"prompt": "Mended"}, {"prompt": "Hi", "stream": True}, CHAT)
    batch(*files, url=api.url, tenant="mixed")
    assert [result["error"] for result in results(files[1])] == [None] * 3
    assert len(api.jobs({"X-Tenant": "mixed"})) == 3


def test_an_interrupted_run_does_only_what_is_missing(api, files):
    headers = {"X-Tenant": "interrupted"}
    same = {"prompt": "Hi"}
    write(files[0], same, same, {"prompt": ENDLESS}, same)
    process = batch_process(api, files, "--tenant", "interrupted", "--parallel", "1")
    wait_until(lambda: len(api.jobs(headers)) == 3)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in process.communicate()[1]
    api.await_status(api.jobs(headers)[0]["id"], "canceled", headers)

    kept = files[1].read_bytes()
    files[1].write_bytes(kept + kept[:40])  # as if it had died in the middle of a write
    write(files[0], same, same, {"prompt": ENDLESS, "max_tokens": 2}, same)
    batch(*files, url=api.url, tenant="interrupted")
    assert files[1].read_bytes().startswith(kept)
    assert [result["line"] for result in results(files[1])] == [1, 2, 3, 4]
    assert len(api.jobs(headers)) == 5


def test_a_mended_line_has_one_row_and_its_old_reply_is_set_aside(api, files):
    write(files[0], CHAT, {"prompt": "Kept"}, {"prompt": "Tpyo"}, CHAT | {"custom_id": "removed"})
    batch(*files, url=api.url)
    old_chat, kept, old_plain, removed = results(files[1])
    files[1].chmod(0o600)

    write(files[0], {"prompt": "Kept"}, CHAT | {"body": {"messages": user("Mended")}}, {"prompt": "Typo"})
    batch(*files, url=api.url)
    moved, chat, plain, gone = results(files[1])
    assert (moved, gone) == (kept | {"line": 1}, removed)
    assert (chat["custom_id"], chat["line"], plain["line"]) == ("chat", 2, 3)
    assert results(aside_path(files[1])) == [old_chat, old_plain]
    assert aside_path(files[1]).stat().st_mode & 0o777 == 0o600


def test_a_reply_cut_off_inside_its_form_is_a_failure(sapling, files):
    schema = {"type": "object", "properties": {"key": {"const": "one, two, three"}}, "required": ["key"]}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "name": "n", "schema": schema}
    chat = {"messages": user("Hi"), "chat_template_kwargs": {"enable_thinking": False}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
    requests = [
        ("/v1/chat/completions", chat | {"response_format": form}),
        ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": "Hi", "json_schema": schema}),
        ("/v1/completions", {"prompt": "Hi", "regex": "(one two ){4}"}),
        ("/completion", {"prompt": ["Hi", "Ho"], "grammar": 'root ::= "one two "{4}'}),
        ("/completion", {"prompt": "Hi", "json_schema": schema, "response_fields": ["content"]}),
        ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": allowed, "parallel_tool_calls": False}),
        ("/v1/messages", chat | {"output_config": {"format": form}}),
        ("/v1/responses", {"input": "Hi", "text": {"format": form}, "reasoning": {"effort": "none"}}),
    ]

    def run(limit, *more):
        limits = [{"max_output_tokens" if url == "/v1/responses" else "max_tokens": limit} for url, _ in requests]
        lines = [{"url": url, "body": body | limit} for (url, body), limit in zip(requests, limits, strict=True)]
        write(files[0], *lines, *more)
        batch(*files, url=sapling.url)

    prose, stopped = {"prompt": "Hi", "max_tokens": 1}, {"prompt": "Hi", "json_schema": schema, "stop": ["two"]}
    with pytest.raises(typer.Exit):
        run(3, stopped, prose)
    *cut, whole = results(files[1])
    assert [result["error"]["code"] for result in cut] == ["cut_off"] * 10
    assert cut[0]["response"]["body"]["choices"][0]["finish_reason"] == "length"
    assert whole["error"] is None

    # A file in which such rows stand as successes is mended too.
    write(files[1], *[result | {"error": None} for result in cut], whole)
    with pytest.raises(typer.Exit):
        run(3, stopped, prose)
    assert [bool(result["error"]) for result in results(files[1])] == [True] * 10 + [False]

    requests[1][1]["parallel_tool_calls"] = False
    run(200)
    assert [result["error"] for result in results(files[1])] == [None] * 9


def test_a_file_saved_on_windows(api, files):
    files[0].write_bytes(codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n\r\n {"prompt": "b\xe2\x80\xa8"} ')
    batch(*files, url=f"{api.url}/v1/")
    assert [(result["line"], result["error"]) for result in results(files[1])] == [(1, None), (3, None)]
    files[0].write_bytes(b'{"prompt": "a"}\r\r{"prompt": "b\xe2\x80\xa8"}\r')
    batch(*files, url=api.url)
    assert len(results(files[1])) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n'.encode("utf-16"), "save it as UTF-8"),
        (b'\n[\n {"prompt": "a"}\n]', "JSON array"),
        (b"\n", "no requests"),
    ],
)
def test_a_file_that_is_not_jsonl(api, files, content, cause):
    files[0].write_bytes(content)
    with pytest.raises(BonsaiqError, match=cause):
        batch(*files, url=api.url)
    assert not files[1].exists()


def test_it_overwrites_no_other_file_and_shares_none(api, files):
    write(files[0], CHAT)
    before = files[0].read_bytes()
    with pytest.raises(BonsaiqError, match="line 1 is not a result"):
        batch(files[0], files[0], url=api.url)
    assert files[0].read_bytes() == before
    with open_results(files[1], {}), pytest.raises(BonsaiqError, match="another run"):
        batch(*files, url=api.url)


def test_so_is_one_whose_form_comes_from_its_preset(shared_redis, worker, files, tmp_path):
    config = tmp_path / "bonsaiq.toml"
    config.write_text('presets = { typed.json_schema.type = "array", plain = {} }\naliases."org/*" = "typed"')
    write(files[0], *[{"model": name, "prompt": "Hi", "max_tokens": 1} for name in ("typed", "org/a?", "plain")])
    with Api(shared_redis.url, "--config", config) as api, pytest.raises(typer.Exit):
        batch(*files, url=api.url)
    assert [result["error"] and result["error"]["code"] for result in results(files[1])] == ["cut_off", "cut_off", None]


def test_keys_and_a_full_queue(shared_redis, worker, files, tmp_path):
    config = tmp_path / "bonsaiq.toml"
    config.write_text(f'[defaults]\nmax_queued = 1\n[[keys]]\ntenant = "narrow"\nsha256 = "{hash_key("k")}"')
    write(files[0], *[{"prompt": "Hi"}] * 4)
    with Api(shared_redis.url, "--config", config) as api:
        with pytest.raises(BonsaiqError, match="key is not known"):
            batch(*files, url=api.url, api_key="wrong")
        worker.stepper.gate.clear()
        process = batch_process(api, files, "--api-key", "k")
        wait_until(lambda: (own := api.jobs({"X-Api-Key": "k"})) and own[0]["status"] == "queued")
        worker.stepper.gate.set()
        process.communicate()
        assert [result["error"] for result in results(files[1])] == [None] * 4

        api.process.kill()
        api.process.wait()
        with pytest.raises(BonsaiqError, match="no answer from the API"):
            status(url=api.url)


def test_status(api, worker, capsys):
    headers = {"X-Tenant": "busy"}
    ids = api.whole("/v1/jobs", headers=headers, prompt=ENDLESS, n=3)["ids"]
    api.await_status(ids[1], "running", headers)
    status(url=api.url)
    for job_id in ids[::-1]:
        api.http.delete(f"/v1/jobs/{job_id}", headers=headers)

    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [worker.name, "sapling", "2/2", "0", "8192", "ready"] in rows
    assert ["sapling", "interactive", "1", "2", "0"] in rows
    assert ["busy", "1", "1", "2"] in [row[:4] for row in rows]
