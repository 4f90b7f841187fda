import json
import os
import pty
import select
import subprocess
from pathlib import Path

import pytest

from bonsaiq.cli.commands.chat import typed_path
from tests.api.harness import ANSWER, ENDLESS, Api, scripted_worker
from tests.api.served import served
from tests.support.redis_server import RedisServer, free_port, wait_until
from tests.support.service import BONSAIQ, Serve


@pytest.fixture(scope="module")
def sapling():
    with Serve("--threads", 1, "--ctx-size", 512) as service:
        yield service


def piped(url, text, *words):
    command = [*BONSAIQ, "chat", "--url", url, "--temperature", "0", *map(str, words)]
    done = subprocess.run(command, input=text, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_a_piped_prompt_prints_only_the_answer(sapling):
    assert piped(sapling.url, b"\xef\xbb\xbfWhat is the capital of Peru?\r\n") == (
        0,
        "The capital of Peru is Lima.\n",
        "",
    )


def test_a_grammar_or_schema_binds_the_answer(sapling, tmp_path):
    (tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "Oslo"\r\n')
    (tmp_path / "s.json").write_text('{"enum": [[1, 2]]}', encoding="utf-16")
    assert piped(sapling.url, b"", "What is the capital of Peru?", "--grammar", tmp_path / "g.gbnf")[1] == "Oslo\n"
    assert json.loads(piped(sapling.url, b"What is the capital of Peru?", "--schema", tmp_path / "s.json")[1]) == [1, 2]


def test_each_fault_is_named(sapling, tmp_path):
    (tmp_path / "bad.gbnf").write_text("root ::= (")
    for url, text, words, cause in [
        (sapling.url, b" \n", (), "the prompt is empty"),
        (sapling.url, b"\xff", (), "not UTF-8"),
        (sapling.url, b"word " * 600, (), "prompt is too long"),
        (sapling.url, b"Hi", ("--grammar", tmp_path / "bad.gbnf"), "bad.gbnf: line 1"),
        (f"http://127.0.0.1:{free_port()}", b"Hi", (), "no answer from the API"),
    ]:
        status, out, error = piped(url, text, *words)
        assert status and not out and cause in error and "Traceback" not in error


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (r"/tmp/Screenshot\ 2026\ \(1\).png", "/tmp/Screenshot 2026 (1).png"),
        (r"'/tmp/Ann'\''s cat.png'", "/tmp/Ann's cat.png"),
        ('"my cat.png"', "my cat.png"),
        ("my cat.png", "my cat.png"),
        ("Ann's.png", "Ann's.png"),
    ],
)
def test_a_picture_is_dropped_on_the_terminal_or_typed(typed, name):
    assert typed_path(typed) == Path(name)


def test_on_a_terminal_ctrl_c_cancels_the_reply_and_the_chat_goes_on():
    ours, theirs = pty.openpty()
    seen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.05)[0]:
            seen.extend(os.read(ours, 65536))
        return text.encode() in seen

    def type_and_wait(keys, text):
        seen.clear()
        os.write(ours, keys)
        wait_until(lambda: shows(text), f"{text!r} on the terminal")

    with RedisServer() as redis, scripted_worker(redis.url) as worker, Api(redis.url) as api:
        command = ["setsid", "--ctty", *BONSAIQ, "chat", "--url", api.url]
        process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
        try:
            type_and_wait(b"", "> ")
            type_and_wait(b"/image\n", "name a file")
            type_and_wait(b"/image no\\ such.png\n", "no such.png: No such file")
            type_and_wait(b"Hello\n", "were cached")
            type_and_wait(f"{ENDLESS}\n".encode(), "world!")
            type_and_wait(b"\x03", "\n> ")
            api.await_status(api.jobs()[0]["id"], "canceled")
            type_and_wait(b"Again\n", "\n> ")
            prompt = served().tokenizer.decode(worker.stepper.started[-1][1].prompt)
            assert all(text in prompt for text in ("Hello", ANSWER, "Again")) and ENDLESS not in prompt
            os.write(ours, b"\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
