"""The manual's guide to chatting with documents, with its real models."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.service import Serve

# More than the script retrieves, so that each stage has to choose.
PLACES = [f"The {thing} is kept in room {room}." for room, thing in enumerate(("mop", "ladder", "paint", "flag"), 11)]
ROTA = [f"In week {week}, team {week % 5} answers the telephone." for week in range(1, 25)]
TREES = [
    "The juniper in the lobby is pruned by Ingrid.",
    "The juniper in the lobby gets water from Osvaldo.",
    "The fig on the roof gets water from Priya.",
    "盆栽は小さな木です。" * 60,
]


def block(language):
    return re.search(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs/documents.md").read_text())[1]


@pytest.mark.slow
def test_one_serve_indexes_retrieves_reranks_and_answers(tmp_path):
    (tmp_path / "models.toml").write_text(block("toml"))
    for name, paragraphs in {"places": PLACES, "rota": ROTA, "trees": TREES}.items():
        (tmp_path / f"{name}.md").write_text("\n\n".join(paragraphs), "utf-8")
    with Serve("--config", tmp_path / "models.toml", model=None, timeout_s=280) as serve:
        models = serve.http.get("/v1/models").json()["data"]
        listed = {model["id"]: model["architecture"]["output_modalities"] for model in models}
        assert listed == {"chat": ["text"], "minilm": ["embeddings"], "reranker": ["rerank"]}

        script = block("python").replace("http://127.0.0.1:8080", serve.url)
        assert serve.url in script
        command = [sys.executable, "-c", script, tmp_path, "Who waters the juniper?"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        answer, sources = done.stdout.split("\nFrom:\n")
        assert "Osvaldo" in answer and sources.split("\n\n")[:2] == [TREES[1], TREES[0]]
        used = serve.http.get("/v1/usage").json()["data"]
        assert {row["model"] for row in used if row["prompt_tokens"]} == set(listed)
