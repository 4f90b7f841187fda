"""The kinds of job. A new one is a subclass of `Job` that is listed here."""

from bonsaiq.protocol.generation import Generation

AnyJob = Generation
JOB_KINDS: dict[str, type[AnyJob]] = {job.kind: job for job in (Generation,)}
