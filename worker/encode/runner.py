"""The half of a worker that runs an embedding model or a reranker."""

import time
from collections.abc import Sequence

import numpy as np

from bonsaiq.models.architecture import Architecture
from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.protocol.encoder import Encoder
from bonsaiq.protocol.encoding import Encoding
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Event, Failed, Progress, Tokens, Vectors
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.worker.encode import readout
from bonsaiq.worker.encode.packing import Cursor, Piece, take_step
from bonsaiq.worker.model.loading import LoadedModel
from bonsaiq.worker.model.memory_plan import ENCODE_ROWS
from bonsaiq.worker.stepper import Update


class _Job(Cursor):
    def __init__(self, job_id: str, encoding: Encoding) -> None:
        super().__init__([len(text.tokens) for text in encoding.texts])
        self.id, self.encoding = job_id, encoding
        self.parked = False
        self.began = time.perf_counter()
        self.results: list[readout.Rows] = []
        # Of a text that takes several steps: its KV pages, and the rows so far that pooling needs.
        self.pages: list[int] = []
        self.rows: list[readout.Rows] = []


class EncodeRunner:
    """A `Stepper`. A job is small, so one that comes from another worker starts again."""

    def __init__(self, loaded: LoadedModel, encoder: Encoder, architecture: Architecture) -> None:
        self._engine, self._card, self._encoder = loaded.engine, loaded.card, encoder
        self._projections, self._both_ways = len(architecture.projections), architecture.both_ways
        self._free_pages = list(range(loaded.plan.pages))
        self._jobs: dict[str, _Job] = {}
        self._refused: dict[str, Update] = {}

    def start(self, job_id: str, tenant: str, job: AnyJob, history: Sequence[Tokens]) -> None:
        self.release(job_id)
        try:
            self._jobs[job_id] = _Job(job_id, self._checked(job))
        except InvalidRequest as error:
            self._refused[job_id] = Update(job_id, [Failed(code="invalid", message=str(error))])

    def park(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.parked = True

    def unpark(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.parked = False

    def release(self, job_id: str) -> None:
        self._refused.pop(job_id, None)
        if job := self._jobs.pop(job_id, None):
            self._free_pages += job.pages

    def step(self) -> list[Update]:
        updates, self._refused = list(self._refused.values()), {}
        before = {job: job.processed for job in self._jobs.values() if not job.parked}
        if pieces := take_step(list(before), ENCODE_ROWS, divisible=not self._both_ways):
            self._run(pieces)
        return updates + [self._update(job, job.processed - old) for job, old in before.items() if job.processed > old]

    def write_out(self, timeout_s: float, *, stopping: bool = False) -> bool:
        return True

    def progress(self) -> int:
        return self._engine.progress()

    def _run(self, pieces: Sequence[Piece[_Job]]) -> None:
        spans = [self._span(piece) for piece in pieces]
        rows = self._engine.step_to_vectors(spans, self._engine.trunk, normed=not self._both_ways)
        pooled, owners, end = [], [], 0
        for (job, text, _, stop), span in zip(pieces, spans, strict=True):
            start, end = end, end + span.logit_rows
            if stop < job.lengths[text]:
                job.pages, job.rows = list(span.pages), [*job.rows, rows[start:end]]
                continue
            whole = np.concatenate([*job.rows, rows[start:end]]) if job.rows else rows[start:end]
            self._free_pages += span.pages
            job.rows = []
            pooled.append(readout.pool(self._encoder, whole, min(job.encoding.texts[text].body_start, len(whole) - 1)))
            owners.append(job)
        if pooled:
            results = np.array(pooled)
            for number in range(self._projections):
                results = self._engine.project(number, results)
            for job, result in zip(owners, results, strict=True):
                job.results.append(result)

    def _span(self, piece: Piece[_Job]) -> Span:
        job, index, start, stop = piece
        text = job.encoding.texts[index]
        tokens = text.tokens[start:stop]
        if self._both_ways:
            return Span(tokens, 0, (), 0, len(tokens), pair_at=text.body_start if self._encoder.typed_pairs else 0)
        pages, job.pages = job.pages, []
        pages += (self._free_pages.pop() for _ in range(len(pages), -(-stop // PAGE_TOKENS)))
        return Span(tokens, start, pages, 0, 1 if self._encoder.pooling == ("lasttoken",) else len(tokens))

    def _update(self, job: _Job, prefilled: int) -> Update:
        elapsed_ms = 1000 * (time.perf_counter() - job.began)
        events: list[Event] = [Progress(processed=job.processed, total=job.total, elapsed_ms=elapsed_ms)]
        if not job.left:
            self.release(job.id)
            events += self._ending(job, elapsed_ms)
        return Update(job.id, events, prefilled)

    def _ending(self, job: _Job, elapsed_ms: float) -> list[Event]:
        if not np.isfinite(job.results).all():
            return [Failed(code="internal", message="the model gave values that are not numbers; is its file damaged?")]
        if self._encoder.task == "rerank":
            rows = readout.scores(job.results, normalize=job.encoding.normalize)
        else:
            rows = readout.vectors(job.results, job.encoding.dimensions, normalize=job.encoding.normalize)
        done = Done(reason="eos", prompt_tokens=job.total, completion_tokens=0, prompt_ms=elapsed_ms, predicted_ms=0)
        return [Vectors(rows=rows.astype("<f4").tobytes()), done]

    def _checked(self, job: AnyJob) -> Encoding:
        """The API has checked this too, but one bad span would stop the whole step."""
        card = self._card
        if not isinstance(job, Encoding):
            raise InvalidRequest(f"{card.name} can only {card.task}")
        if (longest := job.cost().context) > card.context_limit:
            raise InvalidRequest(f"a text has {longest} tokens, but the limit is {card.context_limit}")
        if (token := max(max(text.tokens) for text in job.texts)) >= card.vocab_size:
            raise InvalidRequest(f"token {token} is not among the model's {card.vocab_size} tokens")
        if job.dimensions > self._encoder.dimensions:
            raise InvalidRequest(f"the model has only {self._encoder.dimensions} dimensions")
        return job
