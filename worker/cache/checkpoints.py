"""Where a hybrid model's prefill stops to leave a checkpoint, since a recurrent state cannot be cut back."""

from collections.abc import Sequence, Set

from bonsaiq.text.infill import InfillMarkers

# Each costs one more pass over the weights, and a copy of the state.
INTERVAL_TOKENS = 1024
BOUNDARY_SPACING_TOKENS = 128
# A boundary this close to the end, such as the one before the assistant's header, stands in for the prompt's end.
END_SLACK_TOKENS = 16
# A key may change the tokens just before the cursor, and a place on a grid serves many keys in a row.
CURSOR_SLACK_TOKENS, CURSOR_GRID_TOKENS = 8, 16


def message_boundaries(prompt: Sequence[int], end_tokens: Set[int], control_tokens: Set[int]) -> list[int]:
    """Where messages begin: at the first control token after each end token.

    Reading them off the tokens serves prompts that a client templated itself, too.
    """
    boundaries, ended = [], False
    for position, token in enumerate(prompt):
        if token in end_tokens:
            ended = True
        elif ended and token in control_tokens:
            boundaries.append(position)
            ended = False
    return boundaries


def hole_boundaries(prompt: Sequence[int], markers: InfillMarkers | None) -> list[int]:
    """Where an editor's next prompt parts from this one: after the other files, or shortly before the cursor."""
    if markers is None or markers.prefix not in prompt:
        return []
    start = len(prompt) - 1 - prompt[::-1].index(markers.prefix)
    cursor = prompt.index(markers.suffix, start) if markers.suffix in prompt[start:] else len(prompt)
    near_cursor = (cursor - CURSOR_SLACK_TOKENS) // CURSOR_GRID_TOKENS * CURSOR_GRID_TOKENS
    return [place for place in sorted({start, max(start, near_cursor)}) if place]


def checkpoint_positions(prompt_length: int, boundaries: Sequence[int]) -> list[int]:
    # Prompts part most often after the system message, and around the last question and the answer before it.
    wanted = {*boundaries[:1], *boundaries[-3:]}
    # A repeated prompt must compute its last token again, for the logits.
    if not boundaries or prompt_length - boundaries[-1] > END_SLACK_TOKENS:
        wanted.add(prompt_length - 1)
    positions = [0]
    for position in sorted(wanted.union(boundaries)):
        positions += range(positions[-1] + INTERVAL_TOKENS, position - BOUNDARY_SPACING_TOKENS, INTERVAL_TOKENS)
        if position in wanted or position - positions[-1] >= BOUNDARY_SPACING_TOKENS:
            positions.append(position)
    return [position for position in positions if position]
