"""What a listing says of a model's weights. No reply depends on it."""

from bonsaiq.protocol.record import Record


class Summary(Record):
    """The defaults stand for a worker that published none."""

    family: str = "unknown"
    format: str = ""
    width: int = 0
    parameters: int = 0
    size_bytes: int = 0
    # All of `size_bytes` or none.
    gpu_bytes: int = 0
    # The one that most weights have.
    weight_type: str = ""
