"""Replies and chats for the page's tests and its benchmark."""

import re

CODE = 'def water(days: int) -> str:\n\t# Junipers like 2**3 hours of sun.\n\treturn "now" if days > 2 else "later"'
MARKDOWN = f"""## Caring for a juniper

Keep it **outdoors**, and call `water()` when 2**3 + 4**2 hours have passed.

1. Feel the soil.
2. Water *slowly*:
   - from above

| Season | Days |
|---|--:|
| Summer | 1 |

```python
{CODE}
```

> See [the guide](http://127.0.0.1:9/guide).
"""


def tokens_of(text, count):
    """`text` over and over, in pieces of about a token's size."""
    pieces = re.findall(r"\s*\S{1,4}|\s+", text)
    return (pieces * (count // len(pieces) + 1))[:count]


ADD_CHATS = """async (count) => {
    const chats = Array.from({length: count}, (_, n) => (
        {id: `c${n}`, title: `Chat ${n}`, updated: Date.now() - n * 7e6, leaf: `m${n}`}));
    const messages = chats.map(({id, leaf}, n) => (
        {id: leaf, chat: id, parent: "", created: n, role: "user", text: `Of tree${n}. `.repeat(99), attachments: []}));
    await (await import("./web/chats/store.js")).add({chats, messages});
}"""
