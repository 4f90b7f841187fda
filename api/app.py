"""The ASGI application."""

import logging
from collections.abc import Awaitable
from contextlib import ExitStack
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bonsaiq.api.dialects.anthropic import Messages
from bonsaiq.api.dialects.base import Dialect
from bonsaiq.api.dialects.ollama import OllamaChat
from bonsaiq.api.http.errors import ApiError, api_error
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.http.openapi import describe_api
from bonsaiq.api.http.origins import OriginPolicy
from bonsaiq.api.metrics import Metrics
from bonsaiq.api.routes import (
    admin,
    batches,
    files,
    jobs,
    models,
    ollama,
    operations,
    page,
    replies,
    stored_responses,
    text,
    usage,
    vectors,
)
from bonsaiq.api.service import Service

log = logging.getLogger(__name__)

# nginx's number for a request whose client left first. It is only counted, never sent.
_CLIENT_LEFT = 499
_LOGGED_REFUSALS = 20


def create_app(service: Service, origins: OriginPolicy) -> FastAPI:
    app = FastAPI(title="bonsaiq", version=version("bonsaiq"), docs_url=None, redoc_url=None)
    app.openapi = lambda: describe_api(app)  # type: ignore[method-assign]
    app.state.service = service
    for module in (
        replies,
        vectors,
        stored_responses,
        jobs,
        files,
        batches,
        usage,
        admin,
        models,
        ollama,
        text,
        operations,
        page,
    ):
        app.include_router(module.router)
    app.add_exception_handler(HTTPException, _answer_routing_error)
    app.add_middleware(_Outcomes, metrics=service.metrics)
    # Any page that gets this far may read the answer. Keys travel in headers and never in cookies.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=["*"],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "Location"],
    )
    app.add_middleware(_OriginGuard, service=service, origins=origins)
    return app


def _error_response(error: Exception, path: str) -> Response:
    refusal = api_error(error)
    dialect = Messages if path.startswith("/v1/messages") else OllamaChat if path.startswith("/api/") else Dialect
    return json_response(dialect.error_body(refusal), refusal.status, refusal.headers)


async def _answer_routing_error(request: Request, error: Exception) -> Response:
    return _error_response(error, request.scope["path"])


class _OriginGuard:
    """Without keys, refuses foreign web pages and their preflights before any route sees them."""

    def __init__(self, app: ASGIApp, service: Service, origins: OriginPolicy) -> None:
        self._app = app
        self._service = service
        self._origins = origins
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.watcher.refresh()
        if self._service.config.key_by_digest or not (refusal := self._origins.refusal(Headers(scope=scope))):
            await self._app(scope, receive, send)
            return
        # A browser hides the answer from the page, so the log is where its author learns the cause.
        if refusal not in self._logged and len(self._logged) < _LOGGED_REFUSALS:
            self._logged.add(refusal)
            log.warning("Refused a request: %s", refusal)
        self._service.metrics.count_response("unknown", 403)
        await _error_response(ApiError(403, refusal), scope["path"])(scope, receive, send)


class _Outcomes:
    """Turns what a route raises into an error response, counts every response, and ends what a request held."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def count(status: int) -> None:
            # The route's pattern and not the path, which a client could vary without end.
            self._metrics.count_response(getattr(scope.get("route"), "path", "unknown"), status)

        def counting_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                count(message["status"])
            return send(message)

        try:
            with ExitStack() as scope["held"]:
                await self._app(scope, receive, counting_send)
        except ClientDisconnect:
            count(_CLIENT_LEFT)
        except Exception as error:
            response = _error_response(error, scope["path"])
            # Its frames hold the parsed body and, through a future, the error itself: a cycle that would linger.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            await response(scope, receive, counting_send)
