"""Why the queue refused. Each message is written for the user."""

from bonsaiq.protocol.errors import BonsaiqError

NO_SUCH_JOB = "There is no such job. It may have expired, or been erased."


class Unavailable(BonsaiqError):
    """Redis does not answer, or no worker has published the model. Over HTTP this is a 503."""


class OverLimit(BonsaiqError):
    """A queue cap, a token rate or the cap on tenants. Over HTTP this is a 429."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class NoSpace(BonsaiqError):
    """The space for files is used up. Waiting would not help, so over HTTP this is a 413."""


class NotFound(BonsaiqError):
    """No such thing of this tenant. Over HTTP this is a 404."""


class JobNotFound(NotFound):
    """The job never existed, has expired, or is another tenant's."""


class IdempotencyConflict(BonsaiqError):
    """The idempotency key was already used for a different request."""
