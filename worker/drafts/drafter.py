"""One job's guesses at its next tokens, from all sources."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from bonsaiq.native.handle import NativeError
from bonsaiq.native.sampler import Logits
from bonsaiq.worker.drafts import odds
from bonsaiq.worker.drafts.forced import forced_guess
from bonsaiq.worker.drafts.lookup import Lookup
from bonsaiq.worker.reply.answer_gate import AnswerGate
from bonsaiq.worker.reply.constraints.base import ConstraintError, Mask, allows
from bonsaiq.worker.reply.reply import Reply, ReplyTools

T = TypeVar("T")


class Guess(NamedTuple):
    token: int
    kind: odds.Kind
    # That this guess and all before it are right.
    chance: float


class Drafter:
    """A round is `begin`, any calls of `add_head_guess`, and `finish`."""

    def __init__(self, reply: Reply, tokens: Sequence[int], tools: ReplyTools) -> None:
        """`tokens` are the job's own, which go on growing."""
        self._tokens = tokens
        self._reply = reply
        self._tools = tools
        self._odds = odds.Odds()
        self._lookup = self._lookup_ahead = Lookup.of(tokens)
        # A gate of its own: a wrong guess must not spend the real constraint's work budget, or break it.
        self._gate = reply.copy_gate()
        self._mask: Mask | None = None
        self._room = 0
        self.guesses: list[Guess] = []

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    @property
    def has_room(self) -> bool:
        return len(self.guesses) < self._room

    @property
    def head_chance(self) -> float:
        """What the next guess's chance would be if the MTP head made it."""
        return self._chance_so_far * self._odds.chance(odds.UNSEEN_HEAD_GUESS)

    @property
    def _chance_so_far(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1

    def begin(self, depth: int) -> None:
        self._learn(self._tokens[len(self._lookup.text) :])
        self.guesses = []
        # The step gives one token beyond its drafts.
        self._room = min(depth, self._reply.room - 1)
        self._lookup_ahead = self._lookup
        self._reply.sampler.mark()
        self._use_gate(AnswerGate.mark)
        self._mask = self._use_gate(AnswerGate.mask)

    def free_guess(self) -> Guess | None:
        """The likelier of the guesses that need no model."""
        found = []
        token = self._lookup_ahead.guess
        if token is not None and allows(self._mask, token):
            found.append(self._guess(token, odds.match_kind(self._lookup_ahead.length)))
        if self._mask is not None and (forced := forced_guess(self._mask, self._tools.tokenizer.pieces)):
            found.append(self._guess(forced[0], odds.FORCED_TEXT if forced[1] else odds.FEW_CHOICES))
        return max(found, key=lambda guess: guess.chance, default=None)

    def add_head_guess(self, logits: Logits) -> None:
        """The real sampler draws it, so head and model agree as often as their logits allow."""
        try:
            token = self._reply.sampler.draw(logits, self._mask)
        except NativeError:
            self._room = 0
            return
        candidates = self._reply.sampler.candidates
        candidates.load(logits)
        logprob, _ = candidates.logprobs(token, 0)
        self._add(self._guess(token, odds.head_kind(math.exp(logprob))))

    def finish(self, least_chance: float) -> None:
        """Adds the guesses that need no model, and puts sampler and constraint back."""
        while self.has_room and (guess := self.free_guess()) and guess.chance >= least_chance:
            self._add(guess)
        self._reply.sampler.rewind()
        self._use_gate(AnswerGate.rewind)

    def _learn(self, drawn: Sequence[int]) -> None:
        """The tokens since the last round. They also judge a first guess that did not seem worth verifying."""
        for guess, token in zip(self.guesses, drawn, strict=False):
            self._odds.observe(guess.kind, guess.token == token)
            if guess.kind.source == "mtp":
                self._odds.observe(odds.UNSEEN_HEAD_GUESS, guess.token == token)
        for token in drawn:
            self._lookup = self._lookup.after(token)
            self._use_gate(AnswerGate.accept, token)

    def _guess(self, token: int, kind: odds.Kind) -> Guess:
        return Guess(token, kind, self._chance_so_far * self._odds.chance(kind))

    def _add(self, guess: Guess) -> None:
        if guess.token in self._tools.end_tokens:
            # Nothing follows it, so its row would be of no use.
            self._room = 0
            return
        self.guesses.append(guess)
        if self.has_room:
            self._lookup_ahead = self._lookup_ahead.after(guess.token)
            self._reply.sampler.accept((guess.token,))
            self._use_gate(AnswerGate.accept, guess.token)
            self._mask = self._use_gate(AnswerGate.mask)

    def _use_gate(self, action: Callable[..., T], *arguments: int) -> T | None:
        """If the gate fails, this job goes on drafting without it. Only a real token can fail the job."""
        if self._gate is not None:
            try:
                return action(self._gate, *arguments)
            except ConstraintError:
                self._gate = None
        return None
