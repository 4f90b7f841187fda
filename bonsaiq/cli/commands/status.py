"""bonsaiq status"""

import json
from typing import Annotated, Any

import typer

from bonsaiq.cli.client import DEFAULT_URL, ApiKey, Url, call_api
from bonsaiq.cli.tables import print_table

_SHOWN_TENANTS = 30

Row = dict[str, Any]

app = typer.Typer(add_completion=False)


@app.command()
def status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", envvar="BONSAIQ_JSON", help="Print all of it as JSON.")] = False,
) -> None:
    """Show workers, slots, queues and tenants' shares. A key that is not an admin's sees only its own tenant."""
    fleet = call_api("GET", "/v1/status", url, api_key)
    if as_json:
        typer.echo(json.dumps(fleet, indent=2))
    else:
        _show(fleet)


def _show(fleet: dict[str, list[Row]]) -> None:
    print_table(
        fleet.get("models", []),
        "No model is listed.",
        Model=lambda model: model["name"],
        State=lambda model: model["state"],
        Jobs=lambda model: model["jobs"],
    )
    print_table(
        fleet["workers"],
        "No worker is running.",
        Worker=lambda worker: worker["name"],
        Model=lambda worker: worker["model"],
        Busy_slots=lambda worker: f"{worker['running']}/{worker['slots']}",
        Parked=lambda worker: worker["parked"],
        Context=lambda worker: worker["context_limit"],
        State=lambda worker: "draining" if worker["draining"] else "helping" if worker.get("helping") else "ready",
    )
    if fleet["workers"]:
        print_table(
            [worker["store"] | {"name": worker["name"]} for worker in fleet["workers"] if worker.get("store")],
            "No worker has a prompt store.",
            Worker=lambda store: store["name"],
            Prompt_store=lambda store: store["kind"],
            Used=lambda store: f"{store['used_bytes'] / 1e9:.2f} of {store['size_bytes'] / 1e9:.3g} GB",
            Tokens_found=lambda store: f"{store['hit_tokens']:,}",
            State=lambda store: store["fault"] or "working",
        )
    print_table(
        fleet["queues"],
        "The queues are empty.",
        Queue=lambda queue: queue["model"],
        Class=lambda queue: queue["priority"],
        Queued=lambda queue: queue["queued"],
        Running=lambda queue: queue["running"],
        Parked=lambda queue: queue.get("parked", 0),
    )
    tenants = sorted(fleet["tenants"], key=lambda tenant: (-tenant["share"], -tenant["queued"]))
    print_table(
        tenants[:_SHOWN_TENANTS],
        "No tenant has jobs.",
        Tenant=lambda tenant: tenant["name"],
        Weight=lambda tenant: f"{tenant['weight']:g}",
        Queued=lambda tenant: tenant["queued"],
        Running=lambda tenant: tenant["running"],
        Tokens=lambda tenant: f"{tenant['prompt_tokens'] + tenant['completion_tokens']:,}",
        Recent_share=lambda tenant: f"{tenant['share']:.0%}",
    )
    if len(tenants) > _SHOWN_TENANTS:
        typer.echo(f"{len(tenants) - _SHOWN_TENANTS} more tenants are left out; --json shows all.")
