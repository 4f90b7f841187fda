"""What a client asked its reply to stop at: strings, which may spell control tokens, and tokens."""

from bonsaiq.protocol.generation import Generation
from bonsaiq.text.detokenizer import STAND_INS
from bonsaiq.text.phases import Phase, Piece
from bonsaiq.text.stops import StopStrings
from bonsaiq.text.tokenizer import Tokenizer


class ReplyStops:
    """Strings count only in the answer, so they cut neither a thought nor a call. Tokens count in the thought too."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens = set(generation.stop_tokens)
        markup = set(generation.marker_tokens())
        spare = iter(STAND_INS)
        # A control token has no text, so strings that spell one are matched against a stand-in for it.
        self._stand_ins: dict[int, str] = {}
        self._words = {stop: stop for stop in generation.stop}
        for stop in generation.stop:
            word, spelled = stop, tokenizer.encode(stop, parse_special=True)
            for token in sorted(tokenizer.control_tokens.intersection(spelled) - markup):
                spelling = tokenizer.decode([token])
                if spelling == stop:
                    self._tokens.add(token)
                elif stand_in := self._stand_ins.get(token) or next(spare, None):
                    self._stand_ins[token] = stand_in
                    word = word.replace(spelling, stand_in)
            self._words[word] = stop
        self._hidden = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._strings = StopStrings(self._words)
        self._token_word: str | None = None

    @property
    def matched(self) -> str | None:
        return self._token_word if self._strings.matched is None else self._words[self._strings.matched]

    def stops_at(self, token: int, phase: Phase) -> bool:
        if token in self._tokens and phase is not Phase.CALL:
            self._token_word = self._tokenizer.decode([token])
        return self._token_word is not None

    def push(self, pieces: list[Piece], token: int | None = None) -> str:
        """The text that is now certain to be part of the reply. `token` made the pieces, if it is in the answer."""
        if token in self._stand_ins:
            pieces = [*pieces, Piece(Phase.ANSWER, self._stand_ins[token])]
        text = ""
        for piece in pieces:
            if piece.phase is Phase.ANSWER:
                text += self._strings.push(piece.text)
            elif self._strings.matched is None:
                text += self._strings.flush() + piece.text
        return text.translate(self._hidden)

    def flush(self) -> str:
        return self._strings.flush().translate(self._hidden)
