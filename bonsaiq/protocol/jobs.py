"""The kinds of job. A new one is a subclass of `Job` that joins this union."""

from bonsaiq.protocol.encoding import Encoding
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.part import Part

AnyJob = Generation | Encoding | Part
