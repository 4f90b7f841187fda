"""Driving a Runner in tests, with no queue."""

from collections import defaultdict

from bonsaiq.protocol.events import Done, Failed, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.sampling import Sampling

_CIRCUMSTANCES = {"prompt_ms", "predicted_ms", "cached_tokens", "prefill_workers"}
_CIRCUMSTANCES |= {"draft_tokens", "accepted_draft_tokens"}


def generation(prompt, max_tokens=24, **fields):
    """Takes the fields of Generation and of Sampling alike."""
    sampling = {name: fields.pop(name) for name in list(fields) if name in Sampling.model_fields}
    return Generation(prompt=prompt, max_tokens=max_tokens, sampling=Sampling(**sampling), **fields)


class Log(list):
    """One job's events."""

    @property
    def ended(self):
        return bool(self) and isinstance(self[-1], Done | Failed)

    @property
    def drawn(self):
        return [event for event in self if isinstance(event, Tokens)]

    @property
    def tokens(self):
        return [token for event in self.drawn for token in event.tokens]

    @property
    def text(self):
        return "".join(event.text for event in self.drawn)

    @property
    def reply(self):
        """All that the promise covers, which leaves out progress, timings and how the work was saved."""
        return self.drawn, self[-1].model_dump(exclude=_CIRCUMSTANCES)


class Driver:
    def __init__(self, runner):
        self.runner = runner
        self.logs = defaultdict(Log)

    def start(self, job_id, request, history=(), tenant="tenant"):
        self.logs[job_id] = Log(history)
        self.runner.start(job_id, tenant, request, history)
        return self.logs[job_id]

    def step(self):
        updates = self.runner.step()
        for update in updates:
            assert not self.logs[update.job_id].ended
            self.logs[update.job_id] += update.events
        return updates

    def finish(self, *logs):
        while not all(log.ended for log in logs):
            self.step()

    def run(self, request, history=(), tenant="tenant"):
        log = self.start("alone", request, history, tenant)
        self.finish(log)
        return log
