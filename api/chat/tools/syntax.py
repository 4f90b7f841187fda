"""How a model writes its tool calls."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bonsaiq.api.chat.tools.arguments import JSON, ArgumentSyntax
from bonsaiq.api.chat.tools.patterns import NAME, as_regex, written
from bonsaiq.api.http.body import JsonObject


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are: tag, lead, head, arguments, and for each further one separator, head and arguments; then closing.

    All but the tags are patterns. Where there is a choice, the first is what the template writes.
    """

    name: str
    # A tag commits the model to a call. The empty one does not: the head of an offered tool then does.
    tags: tuple[str, ...]
    lead: str = ""
    # They differ only after the name.
    heads: tuple[str, ...]
    arguments: ArgumentSyntax = JSON
    # What may follow the arguments.
    trailer: str = ""
    # None if a reply has only one call.
    separator: str | None
    closing: str = ""
    # What stands for tag and lead when a model leaves the tag out. It counts only before the head of an offered tool,
    # and one of `bare_proofs` after that.
    bare_leads: tuple[str, ...] = ()
    bare_proofs: tuple[str, ...] = ("",)
    # Text by which a prompt teaches this syntax, for templates that never write a call themselves.
    taught_by: tuple[str, ...] = ()
    # How text before a call is written in a history.
    preamble: str = "{}\n"
    # Markup around plain text, and a beginning of it that the template's prompt ends with and the model should write.
    wrappers: tuple[str, ...] = ()
    left_to_model: str = ""

    def write(self, calls: Sequence[tuple[str, JsonObject]]) -> str:
        texts = [written(self.heads[0], name) + self.arguments.write(values) for name, values in calls]
        opening, closing = self.tags[0] + written(self.lead), written(self.closing)
        between = f"{closing}\n{opening}" if self.separator is None else written(self.separator)
        return opening + between.join(texts) + closing

    def all_markup(self) -> str:
        """Every tag and pattern, to look for tokens in."""
        own = (*self.tags, self.lead, *self.heads, self.separator or "", self.closing, *self.wrappers)
        return " ".join((*own, self.arguments.write({"text": "", "number": 0})))

    def head_regex(self, names: Iterable[str]) -> re.Pattern[str]:
        """Finds the head of one of these tools. The name is its only group that takes part."""
        choice = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

        def regex(head: str) -> str:
            # A name that nothing closes is complete only at the next character.
            word = f"({choice})" + ("" if written(head.partition(NAME)[2]).strip() else r"(?=[\s<({])")
            return as_regex(head.strip(), word, any_spacing=True)

        return re.compile("|".join(map(regex, self.heads)))

    def start_before(self, text: str, name_at: int) -> int | None:
        """Where the calls begin whose first name stands at `name_at`, if they are in this syntax."""
        tags = "|".join(map(re.escape, self.tags))
        leads = (as_regex(self.lead + head.partition(NAME)[0], any_spacing=True) for head in self.heads)
        match = re.compile(f"(?:{tags})(?:{'|'.join(leads)})\\Z").search(text, max(0, name_at - 200), name_at)
        return match.start() if match else None
