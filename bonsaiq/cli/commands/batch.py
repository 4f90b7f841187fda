"""bonsaiq batch"""

import asyncio
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import pydantic_core
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from bonsaiq.cli.batch_files import Line, Results, aside_path, index_lines, open_results, read_lines
from bonsaiq.cli.batch_replies import Expected, cut_off, expected_of
from bonsaiq.cli.client import DEFAULT_URL, ApiKey, Tenant, Url, client_options, error_message, unreachable
from bonsaiq.protocol.errors import BonsaiqError

# How long an API that has answered before may be away, as in a restart, before the run stops.
OUTAGE_PATIENCE_S = 120
_SHOWN_FAILURES = 5

app = typer.Typer(add_completion=False)


@app.command()
def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="OpenAI batch lines, or plain request bodies.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.jsonl", envvar="BONSAIQ_OUTPUT", help="One result a line.")
    ],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    parallel: Annotated[
        int, typer.Option(min=1, max=512, envvar="BONSAIQ_PARALLEL", help="Requests to keep in the queue.")
    ] = 16,
) -> None:
    """Run a JSONL file of requests in the background class. Run it again to do only what is missing or failed."""
    options = client_options(url, api_key, tenant)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = [TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()]
    try:
        with requests.open("rb") as source:
            if not source.seekable():
                raise BonsaiqError(f"{requests}: the input must be a plain file, since it is read twice")
            index = index_lines(source)
            if not index:
                raise BonsaiqError(f"{requests}: it holds no requests")
            with (
                open_results(output, index) as results,
                Progress(*columns, TimeElapsedColumn(), TimeRemainingColumn(), console=console) as progress,
            ):
                if results.set_aside:
                    console.print(f"Earlier replies to mended lines ({results.set_aside}): {aside_path(output)}")
                earlier = len(results.answered)
                bar = progress.add_task("requests", total=len(index), completed=earlier)
                missing = (line for line in read_lines(source) if line.id not in results.answered)
                asyncio.run(_run(missing, results, options, parallel, lambda: progress.advance(bar)))
    except OSError as error:
        raise BonsaiqError(f"{error.filename or output}: {error.strerror}") from None
    except KeyboardInterrupt:
        console.print("Interrupted. The same command goes on from here.")
        raise typer.Exit(130) from None

    for message in results.failures[:_SHOWN_FAILURES]:
        console.print(message)
    answered, failed = len(results.answered), len(results.failures)
    console.print(f"{answered} of {len(index)} answered ({earlier} in earlier runs), {failed} failed: {output}")
    if failed:
        raise typer.Exit(1)


async def _run(
    lines: Iterator[Line], results: Results, options: dict[str, Any], parallel: int, advance: Callable[[], None]
) -> None:
    async def work(sender: _Sender) -> None:
        for line in lines:
            if line.fault:
                results.add(line, error=("invalid_line", line.fault))
            else:
                response = await sender.send(line)
                body, error = _body(response), None
                if not response.is_success:
                    error = (f"http_{response.status_code}", error_message(response))
                elif cause := cut_off(await sender.expected(line.body or {}), body):
                    error = ("cut_off", cause)
                results.add(line, response={"status_code": response.status_code, "body": body}, error=error)
            advance()

    # A background job may wait for hours, so only connecting has a time limit.
    timeout, limits = httpx.Timeout(None, connect=10), httpx.Limits(max_connections=parallel)
    async with httpx.AsyncClient(**options, timeout=timeout, limits=limits) as client:
        sender = _Sender(client)
        await sender.check_access()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(parallel):
                    group.create_task(work(sender))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _body(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        if response.is_success:
            raise BonsaiqError(error_message(response)) from None
        return None


class _Sender:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._constraints: dict[str, str | None] = {}

    async def check_access(self) -> None:
        """A wrong address or key is one message, not an error for every line."""
        try:
            response = await self._client.get("/v1/models", timeout=30)
        except httpx.RequestError as error:
            raise unreachable(self._client.base_url, error) from None
        if not response.is_success:
            raise BonsaiqError(error_message(response))

    async def expected(self, body: dict[str, Any]) -> Expected:
        """Only the API knows whether a name leads to a preset with a constraint."""
        name = body.get("model") or ""
        if name and name not in self._constraints:
            response = await self._request("GET", f"/v1/models/{quote(name, safe='')}")
            self._constraints[name] = _body(response).get("constraint") if response.is_success else None
        return expected_of(body, self._constraints.get(name))

    async def send(self, line: Line) -> httpx.Response:
        body = pydantic_core.to_json({**(line.body or {}), "stream": False, "priority": "background"})
        return await self._request("POST", line.route, body)

    async def _request(self, method: str, path: str, body: bytes | None = None) -> httpx.Response:
        """Waits out full queues and short outages. Raises for what would fail every other line too."""
        outage_start = None
        while True:
            sent = time.monotonic()
            try:
                response = await self._client.request(method, path, content=body)
            except httpx.RequestError as error:
                problem = unreachable(self._client.base_url, error)
            else:
                if response.status_code == 429:
                    delay = response.headers.get("retry-after", "")
                    await asyncio.sleep(int(delay) if delay.isdecimal() else 1)
                    continue
                if response.status_code not in (401, 403, 502, 503):
                    return response
                problem = BonsaiqError(error_message(response))
                if response.status_code in (401, 403):
                    raise problem
            now = time.monotonic()
            if outage_start is None or now - sent > OUTAGE_PATIENCE_S:
                outage_start = now
            if now - outage_start > OUTAGE_PATIENCE_S:
                raise problem
            await asyncio.sleep(1)
