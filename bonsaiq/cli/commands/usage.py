"""bonsaiq usage"""

import csv
import json
import sys
from typing import Annotated, Any

import typer

from bonsaiq.cli.client import DEFAULT_URL, ApiKey, Url, call_api
from bonsaiq.cli.tables import print_table
from bonsaiq.protocol.errors import BonsaiqError

_COLUMNS = ("day", "tenant", "key", "model")
_COUNTS = {"requests": "Requests", "prompt_tokens": "Prompt", "cached_tokens": "Cached", "completion_tokens": "Reply"}
_BAR_WIDTH = 20
_EIGHTHS = " ▏▎▍▌▋▊▉"

Row = dict[str, Any]

app = typer.Typer(add_completion=False)


@app.command()
def usage(
    since: Annotated[str, typer.Option(metavar="WHEN", help="The first day, in UTC, or a span such as 7d.")] = "30d",
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day. Default: today.")] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="tenant|key|model|day", help="What a row is. Repeats. Default: tenant, or all for CSV."),
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant, with its users.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", envvar="BONSAIQ_CSV", help="Print CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", envvar="BONSAIQ_JSON", help="Print JSON.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Show who used how many tokens. A key that is not an admin's sees only its own tenant."""
    if as_csv and as_json:
        raise BonsaiqError("give --csv or --json, not both")
    wanted = ",".join(by or (_COLUMNS if as_csv or as_json else ["tenant"])).lower()
    answer = call_api("GET", "/v1/usage", url, api_key, since=since, until=until, by=wanted, tenant=tenant)
    columns = [column for column in _COLUMNS if column in wanted]
    if as_json:
        typer.echo(json.dumps(answer, indent=2))
    elif as_csv:
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow([*columns, *_COUNTS])
        for row in answer["data"]:
            writer.writerow([*(_as_text(row[name] or "") for name in columns), *(row[name] for name in _COUNTS)])
    else:
        typer.echo(f"Tokens from {answer['since']} to {answer['until']} (UTC)\n")
        _show(answer["data"], columns)


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, even in quotes."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _tokens(row: Row) -> int:
    return int(row["prompt_tokens"] + row["completion_tokens"])


def _show(rows: list[Row], columns: list[str]) -> None:
    rows = sorted(rows, key=lambda row: (row.get("day", ""), -_tokens(row)))
    most = max(map(_tokens, rows), default=0) or 1
    total = dict.fromkeys(columns, " ") | {columns[0]: "(all)"} | {n: sum(row[n] for row in rows) for n in _COUNTS}
    cells: Row = {name.title(): lambda row, name=name: row[name] or "none" for name in columns}
    cells |= {heading: lambda row, name=name: row[name] for name, heading in _COUNTS.items()}
    cells["Prompt_and_reply"] = lambda row: "" if row is total else _bar(_tokens(row) / most)
    print_table([*rows, total] if len(rows) > 1 else rows, "Nothing was used.", **cells)


def _bar(part: float) -> str:
    whole, rest = divmod(round(part * _BAR_WIDTH * 8), 8)
    return "█" * whole + _EIGHTHS[rest] if sys.stdout.encoding.lower() == "utf-8" else "#" * whole
