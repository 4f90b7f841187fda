"""`bonsaiq chat`."""

import base64
import contextlib
import importlib
import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console

from bonsaiq.cli.client import DEFAULT_URL, ApiKey, Tenant, Url, client_options, error_message, unreachable
from bonsaiq.cli.constraint_files import read_grammar, read_schema, reporting
from bonsaiq.cli.settings import with_flags
from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.schema.compile import schema_source
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.protocol.images import MAX_FILE_BYTES
from bonsaiq.settings import Flag

Json = dict[str, Any]

CONNECT_TIMEOUT_S = 10
INTERRUPTED = 130
# A model must not be able to steer the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

app = typer.Typer(add_completion=False)


@app.command()
@with_flags
def chat(
    prompt: Annotated[str | None, typer.Argument(help="Ask this and end. Piped text follows it.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    name: Annotated[str | None, Flag("The model, if the API serves several.")] = None,
    system: Annotated[str | None, Flag("A system message.")] = None,
    # Not a `Flag`, whose lists are split at spaces and commas.
    image: Annotated[
        list[Path] | None, typer.Option(envvar="BONSAIQ_IMAGE", help="A picture that goes with the first question.")
    ] = None,
    grammar: Annotated[Path | None, Flag("A GBNF file that every answer obeys.")] = None,
    schema: Annotated[Path | None, Flag("A JSON Schema file that every answer obeys.")] = None,
    temperature: Annotated[float | None, Flag("0 is greedy.")] = None,
    seed: Annotated[int | None, Flag("Makes replies repeatable.")] = None,
    max_tokens: Annotated[int | None, Flag("Per reply.", min=1)] = None,
    reasoning_budget: Annotated[int | None, Flag("Tokens of thought per reply.", min=0)] = None,
) -> None:
    """Chat with a running API. Ctrl-C cancels a reply, /new forgets the conversation, and Ctrl-D ends it."""
    if grammar and schema:
        raise BonsaiqError("give --grammar or --schema, not both")
    settings: Json = {
        "model": name,
        "temperature": temperature,
        "seed": seed,
        "max_tokens": max_tokens,
        "reasoning_budget": reasoning_budget,
    }
    if grammar:
        with reporting(grammar):
            settings["grammar"] = text = read_grammar(grammar)
            parse(text)  # for an error with the file's name and a caret
    if schema:
        with reporting(schema):
            settings["json_schema"] = read_schema(schema)
            schema_source(settings["json_schema"])
    opening = [{"role": "system", "content": system}] if system else []
    pictures = [*map(_image_part, image or ())]
    timeout = httpx.Timeout(None, connect=CONNECT_TIMEOUT_S)
    with httpx.Client(**client_options(url, api_key, tenant), timeout=timeout) as client:
        if prompt is None and sys.stdin.isatty():
            _converse(client, settings, opening, pictures)
        else:
            _answer_once(client, settings, [*opening, _asking(pictures, _question(prompt))])


def _image_part(path: Path) -> Json:
    """The API tells the kind of image from its bytes."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BonsaiqError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise BonsaiqError(f"{path}: an image may have {MAX_FILE_BYTES >> 20} MiB at most")
    return {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{base64.b64encode(data).decode()}"}}


def typed_path(text: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it. A person types it as it is."""
    if not text:
        raise BonsaiqError("name a file, as in /image scan.png")
    with contextlib.suppress(ValueError):
        [text] = shlex.split(text)
    return Path(text)


def _asking(pictures: Sequence[Json], text: str) -> Json:
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if pictures else text}


def _question(argument: str | None) -> str:
    try:
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BonsaiqError(f"standard input is not UTF-8 text: {error}") from None
    parts = (argument or "", piped.replace("\r\n", "\n").strip("\n"))
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise BonsaiqError("the prompt is empty")
    return question


def _answer_once(client: httpx.Client, settings: Json, messages: list[Json]) -> None:
    """Standard output gets the answer and nothing else."""
    finish_reason = None
    try:
        for choice, _ in _stream(client, settings, messages):
            text = choice["delta"].get("content") or ""
            print(_printable(text) if sys.stdout.isatty() else text, end="", flush=True)
            finish_reason = choice["finish_reason"]
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    print()
    if finish_reason == "length":
        print("bonsaiq: the reply was cut off at the token limit", file=sys.stderr)


def _converse(client: httpx.Client, settings: Json, opening: list[Json], pictures: list[Json]) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives input() line editing and history
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print("Ctrl-C cancels a reply, /image FILE adds a picture, /new starts over, Ctrl-D ends.", style="dim")
    history = opening
    while True:
        try:
            line = input("\n> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            print()
            return
        if line.strip() == "/new":
            history, pictures = opening, []
            continue
        try:
            command, _, rest = line.strip().partition(" ")
            if command == "/image":
                pictures.append(_image_part(typed_path(rest.strip())))
            elif line.strip():
                asked, pictures = [*history, _asking(pictures, line)], []
                history = [*asked, _show_reply(console, _stream(client, settings, asked))]
        except KeyboardInterrupt:
            console.print("\nCancelled, and left out of the conversation.", style="dim")
        except BonsaiqError as error:
            console.print(_printable(str(error)), style="red")


def _show_reply(console: Console, chunks: Iterator[tuple[Json, Json | None]]) -> Json:
    reply = {"role": "assistant", "reasoning_content": "", "content": ""}
    for choice, timings in chunks:
        for part, style in (("reasoning_content", "dim italic"), ("content", None)):
            if text := choice["delta"].get(part):
                gap = "\n\n" if part == "content" and reply["reasoning_content"] and not reply["content"] else ""
                console.print(gap + _printable(text), style=style, end="")
                reply[part] += text
        if timings:
            ending = ", cut off at the limit" if choice["finish_reason"] == "length" else ""
            speed = f"{timings['predicted_n']} tokens, {timings['predicted_per_second'] or 0:.1f} a second{ending}"
            console.print(f"\n{speed}; {timings['cache_n']} prompt tokens were cached", style="dim")
    return reply


def _stream(client: httpx.Client, settings: Json, messages: list[Json]) -> Iterator[tuple[Json, Json | None]]:
    """Each chunk's choice and timings. Closing the connection is what cancels the job."""
    body = json.dumps({**settings, "messages": messages, "stream": True})
    try:
        with client.stream("POST", "/v1/chat/completions", content=body) as response:
            if not response.is_success:
                response.read()
                raise BonsaiqError(error_message(response))
            # Not iter_lines(), which also splits at separators that JSON strings may hold.
            held = b""
            for received in response.iter_bytes():
                *lines, held = (held + received).split(b"\n")
                for line in lines:
                    if line == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        chunk = json.loads(line.removeprefix(b"data: "))
                        if "error" in chunk:
                            raise BonsaiqError(chunk["error"]["message"])
                        yield from ((choice, chunk.get("timings")) for choice in chunk["choices"])
    except httpx.RequestError as error:
        raise unreachable(client.base_url, error) from None
    raise BonsaiqError("the connection ended before the reply did")


def _printable(text: str) -> str:
    return _CONTROLS.sub("", text)
