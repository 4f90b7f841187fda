"""A tenant's name as people write it, and as the queue has it, where a dot parts a front end from its user."""

import re

_USER = r"(\.[0-9a-f]{20})?"
_ACCOUNT = r"[A-Za-z0-9_-][A-Za-z0-9_.@+'-]{0,127}?"


def check_tenant_name(name: str) -> str:
    parts = re.fullmatch(f"{_ACCOUNT}{_USER}", name)
    if not parts:
        raise ValueError("a tenant's name has 1 to 128 letters, digits, _ and -, and after the first also . @ + and '")
    if parts[1]:
        raise ValueError("a name that ends in a dot and 20 hex digits is that of a front end's user")
    return name


def stored_name(name: str) -> str:
    """Of a tenant, or of a front end's user. Raises ValueError."""
    if not (parts := re.fullmatch(f"({_ACCOUNT}){_USER}", name)):
        raise ValueError("is not a tenant's name")
    return parts[1].replace(".", "~") + (parts[2] or "")


def shown_name(stored: str) -> str:
    return stored.replace("~", ".")


def account_of(stored: str) -> str:
    return shown_name(stored.partition(".")[0])


def is_within(stored: str, parent: str) -> bool:
    """Whether it is the tenant `parent`, or one of its users."""
    return stored == parent or stored.startswith(parent + ".")
