"""The --config file: keys, tenants, presets and aliases."""

import hashlib
import re
import tomllib
import unicodedata
from datetime import UTC, date, datetime, time
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from bonsaiq.api.catalog.names import Names
from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.http.body import describe
from bonsaiq.api.request.generations import MAX_DEADLINE_S
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.tenant_names import check_tenant_name


class ConfigError(BonsaiqError):
    pass


def hash_key(key: str) -> str:
    """Keys are long and random, so a fast hash without salt is enough."""
    return hashlib.sha256(key.encode()).hexdigest()


def key_id(digest: str) -> str:
    """Names a key in lists, logs and jobs. It is no secret."""
    return digest[:12]


def _check_digest(digest: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
        raise ValueError("should be the 64 hex digits of the key's SHA-256, not the key; `bonsaiq key` makes both")
    return digest.lower()


def check_label(label: str) -> str:
    if len(label) > 200 or any(unicodedata.category(character) in ("Cc", "Cs") for character in label):
        raise ValueError("should be one line of at most 200 characters, without control characters")
    return label


def _moment(value: Any) -> datetime:
    """Replicas in different time zones must agree, so a time without a zone is in UTC."""
    if not isinstance(value, date):
        raise ValueError("should be a date or a time without quotes, such as 2030-01-31 or 2030-01-31T12:00:00Z")
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _check_alias_target(target: Any) -> Any:
    if isinstance(target, dict):
        raise ValueError('a name with a dot needs quotes, as in "gpt-4.1" = "bonsai"')
    return target


def _check_no_subtable(limits: Any) -> Any:
    if isinstance(limits, dict) and any(isinstance(limits[name], dict) for name in limits.keys() - Limits.model_fields):
        raise ValueError('a name with a dot needs quotes, as in [tenants."ann@example.org"]')
    return limits


TenantName = Annotated[str, AfterValidator(check_tenant_name)]
_Digest = Annotated[str, AfterValidator(_check_digest)]
_Moment = Annotated[datetime, BeforeValidator(_moment)]
_ModelName = Annotated[str, Field(min_length=1, max_length=200)]


class _Table(BaseModel):
    # A misspelt limit that was ignored would be no limit.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)


class Limits(_Table):
    weight: float = Field(1.0, ge=0.001, le=1000)
    max_queued: int = Field(1000, ge=1, le=10**6)
    max_slots: int | None = Field(None, ge=1, le=10**6)
    tokens_per_minute: int | None = Field(None, ge=1, le=10**12)
    # Seconds from enqueue to the end of the reply. A request may ask for less.
    deadline: float | None = Field(None, gt=0, le=MAX_DEADLINE_S)
    # Names or patterns of the models and presets that it may use.
    models: list[_ModelName] = ["*"]


class Key(_Table):
    sha256: _Digest
    tenant: TenantName
    front_end: bool = False
    admin: bool = False
    label: Annotated[str, AfterValidator(check_label)] = ""
    created: _Moment | None = None
    expires: _Moment | None = None

    @property
    def id(self) -> str:
        return key_id(self.sha256)

    def describe(self) -> dict[str, Any]:
        return {"id": self.id} | self.model_dump(mode="json", exclude={"sha256"})

    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC)


class Revocation(_Table):
    sha256: _Digest


class ConfigFile(_Table):
    defaults: Limits = Limits()
    tenants: dict[TenantName, Annotated[Limits, BeforeValidator(_check_no_subtable)]] = {}
    presets: dict[_ModelName, Preset] = {}
    # From a pattern of names to a model or a preset.
    aliases: dict[_ModelName, Annotated[_ModelName, BeforeValidator(_check_alias_target)]] = {}
    # For `serve`, which checks them against a worker's flags.
    models: dict[_ModelName, dict[str, Any]] = {}
    keys: list[Key] = []
    # `key revoke` appends here, and so never rewrites what the operator wrote.
    revoked: list[Revocation] = []

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        spelling = {name.lower(): name for name in self.tenants}
        seen = set()
        for index, key in enumerate(self.keys):
            if key.sha256 in seen:
                raise ValueError(f"keys[{index}].sha256: this key is listed twice")
            seen.add(key.sha256)
            if key.tenant not in self.tenants and (other := spelling.get(key.tenant.lower())):
                raise ValueError(f"keys[{index}].tenant: {key.tenant} and [tenants.{other}] differ only in case")
        return self

    @cached_property
    def revoked_digests(self) -> frozenset[str]:
        return frozenset(entry.sha256 for entry in self.revoked)

    @cached_property
    def key_by_digest(self) -> dict[str, Key]:
        """The keys that are not revoked."""
        return {key.sha256: key for key in self.keys if key.sha256 not in self.revoked_digests}

    @cached_property
    def digest_by_id(self) -> dict[str, str]:
        return {key_id(digest): digest for digest in self.key_by_digest}

    @property
    def all_digests(self) -> frozenset[str]:
        return self.revoked_digests.union(self.key_by_digest)

    @cached_property
    def tenant_names(self) -> frozenset[str]:
        return frozenset(self.tenants) | {key.tenant for key in self.keys}

    @cached_property
    def names(self) -> Names:
        return Names(self.presets, self.aliases)

    def names_for(self, limits: Limits) -> Names:
        return Names(self.presets, self.aliases, limits.models)

    def limits(self, tenant: str) -> Limits:
        own = self.tenants.get(tenant)
        return self.defaults.model_copy(update=own.model_dump(exclude_unset=True)) if own else self.defaults


def parse_config(text: str, path: Path) -> ConfigFile:
    try:
        return ConfigFile.model_validate(tomllib.loads(text))
    except RecursionError:
        raise ConfigError(f"{path}: its values are nested too deeply") from None
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe(error).replace('.[key]', '')}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None


def read_config_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: not UTF-8 text at byte {error.start}; save it as UTF-8") from None


def load_config(path: Path) -> ConfigFile:
    return parse_config(read_config_text(path), path)
