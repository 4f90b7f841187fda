"""Who is asking: from a request's key and headers to a tenant."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from bonsaiq.api.access.config_file import ConfigFile, Key, Limits, hash_key
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.records import Tenant
from bonsaiq.queue.tenant_names import check_tenant_name, stored_name

REVOKED = "the API key was revoked"
_DEFAULT_TENANT = "default"


@dataclass(frozen=True)
class Caller:
    # The tenant that the key or the X-Tenant header names.
    account: str
    limits: Limits
    # None where the API is open.
    key: Key | None = None
    # From `_hashed`.
    user: str | None = None

    @property
    def admin(self) -> bool:
        return self.key is None or self.key.admin

    @property
    def oversees(self) -> bool:
        """Whether it sees every tenant's usage and jobs. Not while it speaks for a user, or for an X-Tenant."""
        return self.key.admin and not self._is_user if self.key else self.account == _DEFAULT_TENANT

    @property
    def _is_user(self) -> bool:
        return bool(self.key and self.key.front_end and self.user)

    @cached_property
    def tenant(self) -> str:
        """Owns the jobs. It is the queue's form of the name."""
        return stored_name(self.account) + (f".{self.user}" if self._is_user else "")

    def policy(self) -> Tenant:
        return Tenant(name=self.tenant, **self.limits.model_dump(exclude={"deadline", "models"}))

    def deadline_s(self, asked: float | None) -> float | None:
        return min(filter(None, (asked, self.limits.deadline)), default=None)

    def for_user(self, user: str | None) -> "Caller":
        """The header wins over the body, which a front end may pass on as its user wrote it."""
        return replace(self, user=self.user or _hashed(user))


def _hashed(user: str | None) -> str | None:
    """A user's id may hold any character, and may be an email address."""
    return hashlib.sha256(user.encode()).hexdigest()[:20] if user else None


def unauthorized(message: str) -> ApiError:
    return ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})


def anonymous(config: ConfigFile, headers: Mapping[str, str]) -> Caller:
    try:
        tenant = check_tenant_name(headers.get("x-tenant") or _DEFAULT_TENANT)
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
            return Caller(key.tenant, config.limits(key.tenant), key, _hashed(headers.get("x-openwebui-user-id")))
    if keys:
        raise unauthorized("the API key has expired")
    if not config.revoked_digests.isdisjoint(digests):
        raise unauthorized(REVOKED)
    raise unauthorized(
        "the API key is not known" if digests else "an API key is required: send `Authorization: Bearer KEY`"
    )
