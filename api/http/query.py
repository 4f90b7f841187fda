"""Checked values from a request's query string."""

import re
from collections.abc import Collection

from starlette.requests import Request

from bonsaiq.protocol.errors import InvalidRequest


def page_size(request: Request, default: int, most: int) -> int:
    limit = request.query_params.get("limit", str(default))
    if not (re.fullmatch(r"[0-9]{1,9}", limit) and 1 <= int(limit) <= most):
        raise InvalidRequest(f"limit: should be a whole number from 1 to {most}")
    return int(limit)


def choice(request: Request, name: str, known: Collection[str], default: str) -> str:
    value = request.query_params.get(name, default)
    if value not in known:
        raise InvalidRequest(f"{name}: should be {' or '.join(map(repr, known))}")
    return value
