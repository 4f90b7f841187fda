"""Who is asking: from a request's key and headers to a tenant."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bonsaiq.api.access.config_file import Config, Limits, check_tenant_name, hash_key
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.records import Tenant


@dataclass(frozen=True)
class Caller:
    # The tenant that the key or the X-Tenant header names.
    account: str
    limits: Limits
    admin: bool
    front_end: bool = False
    user: str | None = None

    @property
    def tenant(self) -> str:
        """Owns the jobs. A user's id is hashed, since it may hold any character and may be an email address."""
        if not (self.front_end and self.user):
            return self.account
        return f"{self.account}.{hashlib.sha256(self.user.encode()).hexdigest()[:20]}"

    def policy(self) -> Tenant:
        return Tenant(name=self.tenant, **self.limits.model_dump(exclude={"deadline"}))

    def deadline_s(self, asked: float | None) -> float | None:
        return min(filter(None, (asked, self.limits.deadline)), default=None)

    def for_user(self, user: str | None) -> "Caller":
        """The header wins over the body, which a front end may pass on as its user wrote it."""
        return replace(self, user=self.user or user)


def account_of(tenant: str) -> str:
    return tenant.partition(".")[0]


def authenticate(config: Config, headers: Mapping[str, str]) -> Caller:
    if not config.keys:
        try:
            tenant = check_tenant_name(headers.get("x-tenant") or "default")
        except ValueError as error:
            raise InvalidRequest(f"X-Tenant: {error}") from None
        return Caller(tenant, config.limits(tenant), admin=True)

    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [
        text for text in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key")) if text
    ]
    for text in offered:
        if key := config.key_by_digest.get(hash_key(text)):
            user = headers.get("x-openwebui-user-id")
            return Caller(key.tenant, config.limits(key.tenant), key.admin, key.front_end, user)
    message = "the API key is not known" if offered else "an API key is required: send `Authorization: Bearer KEY`"
    raise ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})
