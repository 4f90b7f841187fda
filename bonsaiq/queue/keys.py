"""The few key names that Python needs. The Lua scripts name the rest; docs/storage.md lists them all."""

from rq.defaults import RQ_KEY_PREFIX

from bonsaiq.protocol.record import FORMAT_VERSION

RQ_PREFIX = f"{RQ_KEY_PREFIX}:"
OWN_PREFIX = f"{RQ_PREFIX}bq{FORMAT_VERSION}:"
HAD_KEYS = f"{OWN_PREFIX}had_keys"


def log_key(job_id: str) -> str:
    """The job's stream of events, and also the channel on which they are published."""
    return f"{OWN_PREFIX}log:{job_id}"


def request_key(job_id: str) -> str:
    """The large values that a request's jobs share. A job's id is its request's, and four digits more."""
    return f"{OWN_PREFIX}request:{job_id[:-4]}"


def attachment_key(tenant: str, job_id: str) -> str:
    return f"{OWN_PREFIX}attachment:{tenant}:{job_id}"


def idempotency_key(tenant: str, digest: str) -> str:
    return f"{OWN_PREFIX}idempotency:{tenant}:{digest}"


def card_key(fingerprint: str) -> str:
    return f"{OWN_PREFIX}card:{fingerprint}"


def default_queue_name(fingerprint: str) -> str:
    return f"{fingerprint}:default"
