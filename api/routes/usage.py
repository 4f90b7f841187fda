"""The usage ledger. A tenant reads its own rows, and an admin everybody's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta

from fastapi import APIRouter, Request, Response

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import Pieces, stream_json, to_json
from bonsaiq.api.http.openapi import parameters
from bonsaiq.api.routes.admin import named_tenant
from bonsaiq.api.service import Service, admit_user
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.ledger import KEPT_DAYS, Counts
from bonsaiq.queue.tenant_names import is_within, shown_name

_COLUMNS = ("day", "tenant", "key", "model")
_DEFAULT_SINCE = "30d"

router = APIRouter()


@router.get(
    "/v1/usage",
    openapi_extra=parameters("query", **dict.fromkeys(["since", "until", "by", "tenant", "user"], "string")),
)
async def usage(request: Request) -> Response:
    """Requests and tokens by day, tenant, key and model."""
    service, caller = await admit_user(request)
    query, today = request.query_params, (await service.queue.ledger.now()).date()
    until = _day("until", query.get("until", "1d"), today)
    since = _day("since", query.get("since", _DEFAULT_SINCE), until)
    if since > until:
        raise InvalidRequest(f"since: {since} is after the last day, {until}")
    by = [word.strip() for words in query.getlist("by") for word in words.split(",")] or _COLUMNS
    if not set(by) <= set(_COLUMNS):
        raise InvalidRequest(f"by: should list some of {', '.join(_COLUMNS)}")

    tenant = named_tenant(query["tenant"]) if "tenant" in query else None
    if not caller.oversees:
        if tenant and not is_within(tenant, caller.tenant):
            raise ApiError(404, "tenant: this key sees no tenant of that name")
        tenant = tenant or caller.tenant

    kept = (today - timedelta(back) for back in range(KEPT_DAYS, -1, -1))
    rows = _rows(service, caller, [day for day in kept if since <= day <= until], tenant, by)

    async def document() -> Pieces:
        yield to_json({"object": "list", "since": since, "until": until}).removesuffix(b"}") + b',"data":['
        comma = b""
        async for row in rows:
            yield comma + row
            comma = b","
        yield b"]}"

    return await stream_json(document(), service.connections)


def _day(name: str, text: str, last: date) -> date:
    """A span counts `last` as its first day, so that 7d is a week."""
    try:
        if span := re.fullmatch(r"([1-9][0-9]{0,3})([dw])", text):
            return last - timedelta(int(span[1]) * (7 if span[2] == "w" else 1) - 1)
        return date.fromisoformat(text)
    except (ValueError, OverflowError):
        raise InvalidRequest(f"{name}: should be a date such as 2030-01-31, or a span such as 7d or 4w") from None


async def _rows(
    service: Service, caller: Caller, days: Sequence[date], tenant: str | None, by: Sequence[str]
) -> Pieces:
    """Where rows are by day, only one day's are held."""
    columns, pacer = [column for column in _COLUMNS if column in by], service.pacer(caller)
    sums: defaultdict[tuple[str, ...], Counts] = defaultdict(Counts)
    for day in days:
        for spender, counts in (await service.queue.ledger.day(day, tenant)).items():
            await pacer.turn()
            values = spender._asdict() | {"day": day.isoformat(), "tenant": shown_name(spender.tenant)}
            group = tuple(values[column] for column in columns)
            sums[group] = sums[group].plus(counts)
        if "day" in columns or day == days[-1]:
            for group in sorted(sums):
                await pacer.turn()
                names = {column: value or None for column, value in zip(columns, group, strict=True)}
                yield to_json(names | sums.pop(group)._asdict())
