"""Errors whose message is written for the user."""


class BonsaiqError(Exception):
    """A command prints the message as one line and exits with a non-zero status."""


class InvalidRequest(BonsaiqError):
    """The request cannot be served as written. Over HTTP this is a 400."""


class ModelError(BonsaiqError):
    """The model is missing, damaged, unsupported or too large."""
