"""The half of a worker that runs an embedding model or a reranker."""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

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
        # Of a text that takes several steps: its KV pages, and its rows so far.
        self.pages: list[int] = []
        self.rows: list[readout.Rows] = []


# The texts that a step finishes, with their rows.
_Ended = Iterator[tuple[Piece[_Job], readout.Rows]]


def _divided_job(piece: Piece[_Job]) -> _Job | None:
    return None if piece.stop - piece.start == piece.cursor.lengths[piece.text] else piece.cursor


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
        if pieces := take_step(list(before), ENCODE_ROWS):
            self._run(pieces)
        return updates + [self._update(job, job.processed - old) for job, old in before.items() if job.processed > old]

    def write_out(self, timeout_s: float, *, stopping: bool = False) -> bool:
        return True

    def progress(self) -> int:
        return self._engine.progress()

    def _run(self, pieces: Sequence[Piece[_Job]]) -> None:
        pooled, owners = [], []
        for (job, text, _, _), rows in (self._read_both_ways if self._both_ways else self._read_in_order)(pieces):
            pooled.append(readout.pool(self._encoder, rows, min(job.encoding.texts[text].body_start, len(rows) - 1)))
            owners.append(job)
        if pooled:
            results = np.array(pooled)
            for number in range(self._projections):
                results = self._engine.project(number, results)
            for job, result in zip(owners, results, strict=True):
                job.results.append(result)

    def _read_both_ways(self, pieces: Sequence[Piece[_Job]]) -> _Ended:
        """Such a text cannot be cut, so a piece of a long one stands for the same share of the layers."""
        depth = len(self._engine.trunk)
        for _, run in groupby(pieces, _divided_job):  # the engine has room for only one long text
            alike, spans = list(run), []
            length = alike[0].cursor.lengths[alike[0].text]
            if not (layers := range(depth * alike[0].start // length, depth * alike[0].stop // length)):
                continue
            for job, index, _, _ in alike:
                tokens, body_start = job.encoding.texts[index].tokens, job.encoding.texts[index].body_start
                vectors = job.rows.pop() if layers.start else None
                pair_at = body_start if self._encoder.typed_pairs else 0
                spans.append(Span(tokens, 0, (), 0, len(tokens), vectors=vectors, pair_at=pair_at))
            for piece, rows in zip(alike, self._rows_of(spans, layers), strict=True):
                if layers.stop < depth:
                    piece.cursor.rows.append(rows)
                else:
                    yield piece, rows

    def _read_in_order(self, pieces: Sequence[Piece[_Job]]) -> _Ended:
        spans = []
        for job, index, start, stop in pieces:
            pages, job.pages = job.pages, []
            pages += (self._free_pages.pop() for _ in range(len(pages), -(-stop // PAGE_TOKENS)))
            wanted = 1 if self._encoder.pooling == ("lasttoken",) else stop - start
            spans.append(Span(job.encoding.texts[index].tokens[start:stop], start, pages, 0, wanted))
        for piece, span, rows in zip(pieces, spans, self._rows_of(spans, self._engine.trunk), strict=True):
            job = piece.cursor
            job.rows.append(rows)
            if piece.stop < job.lengths[piece.text]:
                job.pages = list(span.pages)
            else:
                self._free_pages += span.pages
                parts, job.rows = job.rows, []
                yield piece, np.concatenate(parts)

    def _rows_of(self, spans: Sequence[Span], layers: range) -> list[readout.Rows]:
        rows = self._engine.step_to_vectors(spans, layers, normed=not self._both_ways)
        return np.split(rows, list(accumulate(span.logit_rows for span in spans[:-1])))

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
