"""Who is asking: from a request's key and headers to a tenant."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bonsaiq.api.access.config_file import ConfigFile, Key, Limits, check_tenant_name, hash_key
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.records import Tenant

REVOKED = "the API key was revoked"


@dataclass(frozen=True)
class Caller:
    # The tenant that the key or the X-Tenant header names.
    account: str
    limits: Limits
    # None where the API is open.
    key: Key | None = None
    user: str | None = None

    @property
    def admin(self) -> bool:
        return self.key is None or self.key.admin

    @property
    def tenant(self) -> str:
        """Owns the jobs. A user's id is hashed, since it may hold any character and may be an email address."""
        if not (self.key and self.key.front_end and self.user):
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


def unauthorized(message: str) -> ApiError:
    return ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})


def anonymous(config: ConfigFile, headers: Mapping[str, str]) -> Caller:
    try:
        tenant = check_tenant_name(headers.get("x-tenant") or "default")
    except ValueError as error:
        raise InvalidRequest(f"X-Tenant: {error}") from None
    return Caller(tenant, config.limits(tenant))


def authenticate(config: ConfigFile, headers: Mapping[str, str]) -> Caller:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key"))
    digests = [hash_key(text) for text in offered if text]
    keys = [config.key_by_digest[digest] for digest in digests if digest in config.key_by_digest]
    for key in keys:
        if not key.has_expired():
            return Caller(key.tenant, config.limits(key.tenant), key, headers.get("x-openwebui-user-id"))
    if keys:
        raise unauthorized("the API key has expired")
    if not config.revoked_digests.isdisjoint(digests):
        raise unauthorized(REVOKED)
    raise unauthorized(
        "the API key is not known" if digests else "an API key is required: send `Authorization: Bearer KEY`"
    )
