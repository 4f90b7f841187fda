"""The sizes at which a tower sees an image. Up to the limit of tokens, they are those that transformers chooses."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from bonsaiq.protocol.images import ImageRules, Pixels, Tiling

# `detail: low` gets at most these pixels, and a quarter of the usual tokens.
LOW_DETAIL_PIXELS = 512 * 512


class Sizes(NamedTuple):
    # Widths and heights that the image is stretched to, one after another.
    steps: list[tuple[int, int]]
    # The tokens of each tile, and the prompt's text, with one image token for each tile.
    tile_tokens: list[int]
    markup: str


def plan_sizes(rules: ImageRules, token_text: str, width: int, height: int, *, low_detail: bool) -> Sizes:
    limit = rules.max_tokens
    if low_detail:
        limit = max(1, min(limit // 4, LOW_DETAIL_PIXELS // rules.token_side**2))
    if rules.tiling:
        return _tiled(rules, rules.tiling, token_text, width, height, limit)
    columns, rows = _grid(rules, width, height, limit)
    size = (columns * rules.token_side, rows * rules.token_side)
    return Sizes([size], [rows * columns], rules.opening + token_text + rules.closing)


def cut_tiles(rules: ImageRules, picture: Image.Image, sizes: Sizes) -> list[Pixels]:
    """Each tower has the filter that it was trained with."""
    resampling = Image.Resampling.LANCZOS if rules.tiling else Image.Resampling.BICUBIC
    for size in sizes.steps:
        picture = picture.resize(size, resampling)
    pixels = np.asarray(picture)
    if not rules.tiling or len(sizes.tile_tokens) == 1:
        return [pixels]
    side = rules.tiling.side * rules.token_side
    corners = ((top, left) for top in range(0, picture.height, side) for left in range(0, picture.width, side))
    overview = np.asarray(picture.resize((side, side), resampling))
    return [*(pixels[top : top + side, left : left + side] for top, left in corners), overview]


def _grid(rules: ImageRules, width: int, height: int, limit: int) -> tuple[int, int]:
    """Columns and rows of tokens."""
    side, least = rules.token_side, min(rules.min_tokens, limit)
    columns, rows = round(width / side), round(height / side)
    if columns * rows < least:
        scale = math.sqrt(least * side**2 / (width * height))
        columns, rows = math.ceil(width * scale / side), math.ceil(height * scale / side)
    if columns * rows > limit:
        scale = math.sqrt(width * height / (limit * side**2))
        columns, rows = (min(max(math.floor(length / scale / side), 1), limit) for length in (width, height))
    return columns, rows


def _tiled(rules: ImageRules, tiling: Tiling, token_text: str, width: int, height: int, limit: int) -> Sizes:
    side, each = tiling.side * rules.token_side, tiling.side**2
    overview = rules.opening + tiling.overview_label + token_text + rules.closing
    for across in range(tiling.most_across, 1, -1):
        scaled = _with_longer_side(width, height, across * side, even=True)
        columns, rows = (math.ceil(length / side) for length in _with_longer_side(*scaled, across * side, even=False))
        # The tiling that the model was trained on need not pay for its overview: a square has 16 tiles of 64 tokens.
        if (rows * columns + (across < tiling.most_across)) * each <= limit:
            lines = (
                "".join(rules.opening + tiling.label.format(row=row + 1, column=column + 1) + token_text
                        for column in range(columns))
                for row in range(rows)
            )  # fmt: skip
            markup = "\n".join([*lines, "", overview])
            return Sizes([scaled, (columns * side, rows * side)], [each] * (rows * columns + 1), markup)
    scaled = _with_longer_side(width, height, tiling.most_across * side, even=True)
    return Sizes([scaled, (side, side)], [each], overview)


def _with_longer_side(width: int, height: int, length: int, *, even: bool) -> tuple[int, int]:
    ratio = width / height
    shorter = int(length / ratio if width >= height else length * ratio)
    shorter = max(shorter + (even and shorter % 2), 1)
    return (length, shorter) if width >= height else (shorter, length)
