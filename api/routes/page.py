"""The web page and the API's reference. They are clients like any other, so their files need no key."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from bonsaiq.api.http.body import Fields, parse_json
from bonsaiq.api.markdown.renderer import Renderer
from bonsaiq.api.service import admit

MAX_MARKDOWN_CHARS = 1 << 20
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def _read(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _read(entry, f"{prefix}{entry.name}/")
        elif entry.name.rpartition(".")[2] in _MEDIA_TYPES:
            yield prefix + entry.name, entry.read_bytes()


def _digest(content: bytes) -> str:
    return base64.b64encode(hashlib.sha256(content).digest()).decode()


_FILES = dict(_read(files("bonsaiq.api") / "web"))
_INLINE_SCRIPTS = [f"'sha256-{_digest(code)}'" for code in re.findall(rb"<script>(.*?)</script>", _FILES["index.html"])]
_HEADERS = {
    # Even if a reply did become markup, it could run no script and reach no other host. Attached images are blobs.
    "Content-Security-Policy": f"default-src 'self'; script-src 'self' {' '.join(_INLINE_SCRIPTS)}; "
    "img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)
_renderer = Renderer()


class RenderRequest(Fields):
    text: str = Field(max_length=MAX_MARKDOWN_CHARS)
    language: str | None = Field(None, max_length=100)


def _file(request: Request, name: str) -> Response:
    headers = _HEADERS | {"ETag": f'"{_digest(_FILES[name])}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(_FILES[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]], headers=headers)


@router.get("/")
@router.head("/")  # how Ollama's command looks for its server
async def page(request: Request) -> Response:
    return _file(request, "index.html")


@router.get("/docs")
async def docs(request: Request) -> Response:
    return _file(request, "docs.html")


@router.get("/docs/")
async def docs_with_slash() -> Response:
    """The router's own redirect is absolute, and would lose a proxy's base path."""
    return RedirectResponse("../docs")


@router.get("/web/{name:path}")
async def page_file(request: Request, name: str) -> Response:
    if name not in _FILES or name.endswith(".html"):
        raise HTTPException(404)
    return _file(request, name)


@router.post("/web/markdown")
async def render_markdown(request: Request) -> Response:
    service, caller = await admit(request)
    async with service.uploads.read(request, caller.account) as body:
        fields = await service.compute(caller, lambda: RenderRequest.parse(parse_json(body)))
    with service.memory(caller, body, 0):
        tree = await _renderer.render(caller.account, fields.text, fields.language)
    return Response(tree, media_type="application/json")
