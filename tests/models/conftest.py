import pytest

from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError


@pytest.fixture
def refusal():
    """The message with which a model is refused, once it is known to be one short line that names the model."""

    def message(spec):
        with pytest.raises(ModelError) as caught:
            load_model(str(spec))
        line = str(caught.value)
        assert line.startswith(f"{spec}: ") and line.isprintable() and len(line) < 600
        return line

    return message
