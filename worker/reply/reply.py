"""One job's reply: how its next token is chosen, and all that follows from accepting one."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Literal

from bonsaiq.native.sampler import Logits
from bonsaiq.protocol.events import Logprobs, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.text.phases import Phase, PhaseTracker, Piece
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply.answer_gate import AnswerGate, mask_without
from bonsaiq.worker.reply.constraints.factory import ConstraintFactory
from bonsaiq.worker.reply.lines import LineLimits
from bonsaiq.worker.reply.samplers import SamplerFactory
from bonsaiq.worker.reply.stops import ReplyStops
from bonsaiq.worker.reply.thought import ThoughtCloser


@dataclass
class StageTimes:
    """Running totals. `step_s` is all of `Runner.step`, and so holds the others."""

    steps: int = 0
    step_s: float = 0.0
    engine_s: float = 0.0
    # Masking and advancing constraints.
    mask_s: float = 0.0
    # The sampler chain, the draw and log-probabilities.
    sample_s: float = 0.0
    # Making drafts, the MTP head included.
    draft_s: float = 0.0


class ReplyTools:
    """What the replies of one model share."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int], suppressed: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = frozenset(end_tokens)
        self.samplers = SamplerFactory(tokenizer, end_tokens, suppressed)
        self.constraints = ConstraintFactory(tokenizer, end_tokens)
        self.times = StageTimes()

    def warm_up(self) -> None:
        """Builds what no file can hold and few jobs need, which would otherwise fall on the first of those."""
        self.tokenizer.compiled()
        self.constraints.warm_up()

    def close(self) -> None:
        self.constraints.close()
        self.samplers.close()


class Reply:
    """Live and replayed tokens take the same path, so a resumed reply is in the state that the lost one was in."""

    def __init__(self, generation: Generation, tenant: str, tools: ReplyTools) -> None:
        """May run on any thread, and may take a second for a large grammar or many sequence breakers."""
        self._generation = generation
        self._tools = tools
        self._phases = PhaseTracker(generation, tools.tokenizer, tools.end_tokens)
        self._stops = ReplyStops(generation, tools.tokenizer)
        self._lines = LineLimits(generation)
        self._closer = ThoughtCloser(generation.reasoning, self._phases)
        with ExitStack() as owned:
            capacity = len(generation.prompt) + generation.max_tokens
            self.sampler = owned.enter_context(tools.samplers.create(generation.sampling, capacity, generation.choice))
            self.sampler.accept(generation.prompt)
            self._gate = None
            if generation.constraint is not None:
                constraint = tools.constraints.create(generation.constraint, tenant)
                owned.enter_context(closing(constraint))
                self._gate = AnswerGate(constraint, generation, self._phases, tools.tokenizer)
            self._owned = owned.pop_all()
        self.length = 0
        self.end: Literal["eos", "word", "limit"] | None = None if generation.max_tokens else "limit"

    @property
    def stop_word(self) -> str | None:
        return None if self._lines.reached else self._stops.matched

    @property
    def reached_line_limit(self) -> bool:
        return self._lines.reached

    @property
    def room(self) -> int:
        """How many more tokens the limit allows."""
        return self._generation.max_tokens - self.length

    def copy_gate(self) -> AnswerGate | None:
        """The copy is closed with this reply."""
        return None if self._gate is None else self._owned.enter_context(closing(self._gate.copy()))

    def replay(self, history: Sequence[Tokens]) -> None:
        for event in history:
            for token in event.tokens:
                self._accept(token, is_late=event.late)
            if event.mirostat_mu is not None:
                self.sampler.mu = event.mirostat_mu
            if event.thought_cut is not None:
                self._closer.cut(event.thought_cut)

    def advance(self, logits: Logits, elapsed_ms: float = 0) -> Tokens:
        """Choose the next token and accept it. `elapsed_ms` is the time since the first."""
        began = time.perf_counter()
        mask = None if self._gate is None else self._gate.mask()
        if mask is None and self._closer.owes_answer:
            mask = mask_without(self._tools.tokenizer, self._phases.end_tokens)
        masked = time.perf_counter()
        due, cut = self._closer.due_token(), None
        token = self.sampler.draw(logits, mask) if due is None else due
        if token in self._phases.end_tokens and self._phases.phase is Phase.THOUGHT:
            self._closer.cut(cut := self._phases.thought_tokens)
            due = self._closer.due_token()
            token = token if due is None else due
        count = self._generation.top_logprobs
        logprobs = None if count is None else (self._logprobs(logits, token, count, is_drawn=due is None),)
        self._tools.times.mask_s += masked - began
        self._tools.times.sample_s += time.perf_counter() - masked
        mu = self.sampler.mu if self._generation.sampling.mirostat else None
        late = 0 < self._generation.time_limit_ms < elapsed_ms
        text = self._accept(token, is_late=late)
        return Tokens(tokens=(token,), text=text, logprobs=logprobs, mirostat_mu=mu, thought_cut=cut, late=late)

    def score(self, logits: Logits, token: int) -> Logprobs:
        """The model's own log-probabilities at a token that it did not choose."""
        self.sampler.candidates.load(logits)
        chosen, top = self.sampler.candidates.logprobs(token, self._generation.top_logprobs or 0)
        return Logprobs(chosen=chosen, top=top)

    def close(self) -> None:
        self._owned.close()

    def _logprobs(self, logits: Logits, token: int, count: int, *, is_drawn: bool) -> Logprobs:
        if not self._generation.post_sampling_probs:
            return self.score(logits, token)
        chosen, top = self.sampler.candidates.logprobs(token, count) if is_drawn else (0.0, ((token, 0.0),)[:count])
        return Logprobs(chosen=chosen, top=top)

    def _accept(self, token: int, *, is_late: bool) -> str:
        """The text that `token` makes certain. The last token brings all that was still held back."""
        text = self._lines.push(self._text_of(token), is_late=is_late)
        if self._lines.reached:
            self.end = "limit"
        return text if self.end is None else text + self._lines.flush()

    def _text_of(self, token: int) -> str:
        self.sampler.accept((token,))
        self.length += 1
        if token in self._phases.end_tokens:
            return self._finish("eos")
        if self._stops.stops_at(token, self._phases.phase):
            return self._finish("word")
        pieces = self._track(token)
        if self._phases.phase is Phase.CALL and self._generation.answer.ends_at_call:
            return self._finish("eos", [piece for piece in pieces if piece.phase is not Phase.CALL])
        text = self._stops.push(pieces, token if self._phases.phase is Phase.ANSWER else None)
        if self._stops.matched is not None:
            self.end = "word"
        elif not self.room:
            text += self._finish("limit")
        return text

    def _track(self, token: int) -> list[Piece]:
        began, phase = time.perf_counter(), self._phases.phase
        pieces = (self._gate or self._phases).accept(token)
        if self._phases.phase is Phase.CALL and phase is not Phase.CALL:
            # A tool's arguments must often copy the prompt.
            self.sampler.pause_dry(True)
        if self._gate is not None:
            self._tools.times.mask_s += time.perf_counter() - began
        return pieces

    def _finish(self, reason: Literal["eos", "word", "limit"], last: list[Piece] | None = None) -> str:
        text = self._stops.push(self._phases.flush() if last is None else last) + self._stops.flush()
        self.end = reason if self._stops.matched is None else "word"
        return text
