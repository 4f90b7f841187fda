"""What the commands that call a running API have in common."""

from typing import Annotated, Any

import httpx
import typer

from bonsaiq.protocol.errors import BonsaiqError

DEFAULT_URL = "http://127.0.0.1:8080"

Url = Annotated[str, typer.Option("--url", envvar="BONSAIQ_URL", help="The API's address.")]
ApiKey = Annotated[
    str | None,
    typer.Option("--api-key", envvar="BONSAIQ_API_KEY", help="The key, if the API has keys. Prefer the variable."),
]
Tenant = Annotated[
    str | None, typer.Option("--tenant", envvar="BONSAIQ_TENANT", help="The tenant, if the API has no keys.")
]


def client_options(url: str, api_key: str | None, tenant: str | None = None) -> dict[str, Any]:
    """For an httpx client. The address may be OpenAI's base URL, with /v1 at its end."""
    try:
        base_url = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise BonsaiqError(f"--url: {error}") from None
    if base_url.scheme not in ("http", "https") or not base_url.host:
        raise BonsaiqError(f"--url should look like {DEFAULT_URL}")
    headers = {"X-Api-Key": (api_key or "").strip(), "X-Tenant": (tenant or "").strip()}
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise BonsaiqError("--api-key and --tenant may hold only printable ASCII characters")
    return {"base_url": base_url, "headers": {name: value for name, value in headers.items() if value}}


def call_api(method: str, path: str, url: str, api_key: str | None, **query: str | int | None) -> Any:
    """The answer's JSON. A parameter that is None is left out."""
    given = {name: str(value).encode(errors="replace").decode() for name, value in query.items() if value is not None}
    with httpx.Client(**client_options(url, api_key), timeout=60) as client:
        try:
            response = client.request(method, path, params=given)
        except httpx.RequestError as error:
            raise unreachable(client.base_url, error) from None
    if not response.is_success or response.headers.get("content-type") != "application/json":
        raise BonsaiqError(error_message(response))
    return response.json()


def unreachable(url: httpx.URL, error: httpx.RequestError) -> BonsaiqError:
    return BonsaiqError(
        f"no answer from the API at {url.copy_with(userinfo=b'')}: {str(error) or type(error).__name__}"
    )


def error_message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {response.status_code}, and the answer is not this API's"
