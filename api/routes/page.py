"""The chat page and the API's reference. They are clients like any other, so their files need no key."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (files("bonsaiq.api") / "web").iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
_HEADERS = {
    # Even if a reply did become markup, it could run no script and reach no other host.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/docs")
async def docs() -> Response:
    return await page_file("docs.html")


@router.get("/web/{name}")
async def page_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    content, media_type = _FILES[name]
    return Response(content, media_type=media_type, headers=_HEADERS)
