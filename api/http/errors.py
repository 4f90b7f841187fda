"""Refusals, and their form on the wire."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Failed
from bonsaiq.queue.errors import IdempotencyConflict, NoSpace, NotFound, OverLimit, Unavailable

log = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
    504: "timeout_error",
}
# Clients retry 409, 429 and 5xx, so a job that somebody cancelled gets none of these.
_FAILURE_STATUS = {"invalid": 400, "canceled": 410, "deadline": 504, "unavailable": 503, "internal": 500}


class ApiError(Exception):
    """An answer other than success. `details` join, or replace, the fields of the error object."""

    def __init__(self, status: int, message: str, *, headers: dict[str, str] | None = None, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.fields = {"message": message, "type": _TYPES.get(status, "invalid_request_error"), "code": status}
        self.fields.update(details)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, str(error))
        case NoSpace():
            return ApiError(413, str(error))
        case NotFound():
            return ApiError(404, str(error))
        case IdempotencyConflict():
            return ApiError(422, str(error))
        case OverLimit():
            return ApiError(429, str(error), headers={"Retry-After": str(max(1, error.retry_after_s))})
        case Unavailable():
            return ApiError(503, str(error), headers={"Retry-After": "1"})
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
    # The exception's own text is left out, since it may quote a prompt.
    log.error("A request failed with %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, "the server failed; its log has the place")


def job_error(failure: Failed) -> ApiError:
    details = {"type": "canceled_error"} if failure.code == "canceled" else {}
    return ApiError(_FAILURE_STATUS[failure.code], failure.message, headers=None, **details)


def prompt_too_long(tokens: int, context_limit: int, *, exact: bool = True) -> ApiError:
    # Clients recognise an overflow by its words: LangChain by the first four, LiteLLM by those before the limit.
    count = f"{tokens}" if exact else f"at least {tokens}"
    return ApiError(
        400,
        f"prompt is too long: it has {count} tokens, and this model's maximum context length is {context_limit}, "
        "prompt and reply together",
        type="exceed_context_size_error",
        n_prompt_tokens=tokens,
        n_ctx=context_limit,
    )
