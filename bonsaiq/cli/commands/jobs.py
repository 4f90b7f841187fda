"""bonsaiq jobs: an admin's view of every tenant's jobs."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer

from bonsaiq.cli.client import DEFAULT_URL, ApiKey, Url, call_api
from bonsaiq.cli.tables import print_table
from bonsaiq.protocol.errors import BonsaiqError

_PAGE = 1000

app = typer.Typer(add_completion=False)


@app.command()
def jobs(
    action: Annotated[Literal["list", "cancel", "clear"], typer.Argument(metavar="[list|cancel|clear]")] = "list",
    target: Annotated[
        str | None, typer.Argument(metavar="[ID|TENANT]", help="The job to cancel, or the tenant to clear.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="List only this tenant's, with its users'.")] = None,
    status: Annotated[str, typer.Option(help="active, queued, running, finished, failed, canceled or any.")] = "active",
    as_json: Annotated[bool, typer.Option("--json", envvar="BONSAIQ_JSON", help="Print the list as JSON.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """List every tenant's jobs without their text, cancel one, or cancel all of a tenant's. Needs an admin's key."""
    if (action == "list") == bool(target):
        raise BonsaiqError("give `jobs`, `jobs cancel ID` or `jobs clear TENANT`")
    name = quote(target or "", safe="", errors="replace")
    if action == "cancel":
        job = call_api("DELETE", f"/v1/admin/jobs/{name}", url, api_key)
        outcome = "is cancelled" if job["status"] == "canceled" else f"had already {job['status']}"
        typer.echo(f"The job {job['id']} of {job['tenant']} {outcome}.")
    elif action == "clear":
        answer = call_api("DELETE", f"/v1/admin/tenants/{name}/jobs", url, api_key)
        typer.echo(f"Cancelled of {target}: jobs {answer['canceled_jobs']}, batches {answer['canceled_batches']}.")
    else:
        rows, cursor = [], ""
        while cursor is not None:
            query = {"tenant": tenant, "status": status, "limit": _PAGE, "cursor": cursor}
            page = call_api("GET", "/v1/admin/jobs", url, api_key, **query)
            rows += page["data"]
            cursor = page["next_cursor"]
        if as_json:
            typer.echo(json.dumps(rows, indent=2))
        else:
            _show(rows, "There are no jobs." if status == "any" else f"No job is {status}.")


def _show(rows: list[dict[str, Any]], when_empty: str) -> None:
    print_table(
        rows,
        when_empty,
        Job=lambda job: job["id"],
        Tenant=lambda job: job["tenant"],
        Model=lambda job: job["model"],
        Class=lambda job: job["priority"],
        Status=lambda job: "parked" if job["parked"] else job["status"],
        Created_UTC=lambda job: f"{datetime.fromtimestamp(job['created'], UTC):%Y-%m-%d %H:%M}",
        Prompt=lambda job: job["usage"]["prompt_tokens"],
        Reply=lambda job: job["usage"]["completion_tokens"],
    )
