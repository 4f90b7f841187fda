"""How a model marks its thought."""

from dataclasses import dataclass

# Between two of these, a tag is something that the answer speaks of.
_BESIDE_A_WORD = (" ", "`", '"', "'")


@dataclass(frozen=True, kw_only=True)
class ThoughtSyntax:
    start: str
    end: str
    # Whether the end is also the header of every turn, so that a prompt which ends with it has closed nothing.
    end_is_header: bool = False
    # What the model writes inside each of the two.
    padding: str = ""
    # Markup around the answer that stands for no text.
    wrappers: tuple[str, ...] = ()
    # If the model uses this syntax only where its prompt asks for it: the words that do.
    asked_by: str = ""
    # Whether a past thought belongs in the message's content, tags and all.
    in_content: bool = False

    def is_closed_by(self, prompt: str) -> bool:
        return not self.end_is_header and prompt.rstrip().endswith(self.end)

    def split(self, content: str, *, is_opened: bool) -> tuple[str, str | None]:
        """The thought that `content` begins with, and what follows it: None if the thought does not end.

        With `is_opened`, the start may have been the prompt's.
        """
        has_start = content.lstrip().startswith(self.start)
        thought, end, rest = content.lstrip().removeprefix(self.start).partition(self.end)
        is_mention = thought.endswith(_BESIDE_A_WORD) and rest.startswith((*_BESIDE_A_WORD, ".", ",", ")"))
        if end and (has_start or (is_opened and self.start not in thought and not is_mention)):
            rest = rest.lstrip("\n")
            for wrapper in self.wrappers:
                rest = rest.removeprefix(wrapper).removesuffix(wrapper)
            return thought.strip(), rest
        return (thought.lstrip(), None) if has_start else ("", content)
