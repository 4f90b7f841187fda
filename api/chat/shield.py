"""Keeps the text of messages from becoming control tokens.

A template mixes its own markers with users' text, and afterwards nothing tells them apart. So a control token's
spelling in a message is swapped for a stand-in before the template runs, and swapped back once the prompt has been
cut at the markers that remain, which are the template's.
"""

import re
from typing import Any

import re2

from bonsaiq.text.tokenizer import Tokenizer

# A Unicode noncharacter. A stand-in is MARK, the token's id, MARK; a MARK in the text itself is doubled.
_MARK = "\ufdd0"
_STAND_IN = re.compile(f"{_MARK}([0-9]*){_MARK}")
# Stands for no text. It keeps the template from completing a marker, as by putting `>` after the name `<|im_end|`.
_BREAK = f"{_MARK}00{_MARK}"


class ControlShield:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spelled = {tokenizer.decode([token]): token for token in tokenizer.control_tokens}
        self._tokens = {text: token for text, token in spelled.items() if text}
        self._stand_ins = {text: f"{_MARK}{token}{_MARK}" for text, token in self._tokens.items()} | {_MARK: 2 * _MARK}
        self._originals = {stand_in: text for text, stand_in in self._stand_ins.items()} | {_BREAK: ""}
        self._beginnings = {text[:length] for text in self._tokens for length in range(2, len(text))}
        self._longest = max(map(len, self._beginnings), default=0)
        # RE2, since a vocabulary may have a thousand control tokens that all begin alike.
        longest_first = sorted(self._stand_ins, key=len, reverse=True)
        self._pattern = re2.compile("|".join(re2.escape(text) for text in longest_first))

    def hide(self, value: Any) -> Any:
        """A copy of a JSON value, with stand-ins in all of its strings."""
        if isinstance(value, str):
            hidden = self._pattern.sub(lambda match: self._stand_ins[match.group()], value)
            endings = (hidden[-length:] for length in range(2, min(len(hidden), self._longest) + 1))
            return hidden if self._beginnings.isdisjoint(endings) else hidden + _BREAK
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def disguise(self, hidden: str, word: str) -> str:
        """Keeps the template from finding `word` in a hidden text."""
        return hidden.replace(word, word[0] + _BREAK + word[1:])

    def reveal(self, text: str) -> str:
        return _STAND_IN.sub(lambda match: self._originals.get(match.group(), match.group()), text)

    def encode(self, prompt: str) -> list[int]:
        """Tokenise what a template made of hidden values."""
        if _MARK not in prompt:
            return self._tokenizer.encode(prompt, parse_special=True)
        tokens: list[int] = []
        start = 0
        for match in self._pattern.finditer(prompt):
            if match.group() != _MARK:
                tokens += self._tokenizer.encode(self.reveal(prompt[start : match.start()]), parse_special=False)
                tokens.append(self._tokens[match.group()])
                start = match.end()
        return tokens + self._tokenizer.encode(self.reveal(prompt[start:]), parse_special=False)
