"""Where test data lies."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
SAPLING = DATA / "sapling/sapling-PQ2_0-mtp.gguf"
SAPLING_FILES = sorted(DATA.glob("sapling/*.gguf"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# A random Qwen3.5 checkpoint with a tower. Its tokens are 8 pixels a side.
TINY_VISION = DATA / "towers/qwen35"

# Corpora that other people wrote. They are not ours to ship.
PUBLIC_DATA = ROOT.parent / "shared/data"


def public_data(name):
    path = PUBLIC_DATA / name
    if not path.exists():
        pytest.skip(f"the public corpus {name} is not at {PUBLIC_DATA}")
    return path
