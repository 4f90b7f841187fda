"""Records tests/data/encoders: what sentence-transformers makes of real and random models, and GGUF files of those.

Run it from the project's root, in an environment with sentence-transformers, given a checkout of llama.cpp:

    python -m tests.models.encoders.record_encoders LLAMA_CPP
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import encoders
from tests.support.encoders import DECODER_CONTEXT, PAIRS, TEXTS

OUT = Path("tests/data/encoders")
# The frame that Qwen3-Reranker's model card gives.
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
ASKED = "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}"  # noqa: E501
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def vectors(model):
    return SentenceTransformer(str(model), device="cpu").encode(TEXTS, batch_size=1)


def logits(model):
    return CrossEncoder(str(model), device="cpu").predict(PAIRS, batch_size=1, activation_fn=torch.nn.Identity())


@torch.no_grad()
def verdicts(folder):
    """Only of the pairs whose query is short, since this model's query is never cut."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    opening, closing = tokenizer.encode(OPENING), tokenizer.encode(CLOSING)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    scores = []
    for pair in PAIRS[: len(TEXTS)]:
        asked = tokenizer.encode(ASKED.format(*pair))[: DECODER_CONTEXT - len(opening) - len(closing)]
        last = model(torch.tensor([opening + asked + closing])).logits[0, -1]
        scores.append(last[yes] - last[no])
    return np.array(scores, np.float32)


def convert(llama_cpp, folder):
    """The converter knows pre-tokenizers by a hash of the published vocabularies, so it is told the name."""
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "qwen2" if "qwen3" in folder.name else "bert-bge"
    sys.argv = ["convert", str(folder), "--outtype", "q8_0", "--outfile", str(OUT / f"{folder.name}.gguf")]
    runpy.run_path(f"{llama_cpp}/convert_hf_to_gguf.py", run_name="__main__")


def main(llama_cpp):
    torch.set_num_threads(1)
    OUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as parent:
        folders = {name: encoders.write_encoder(Path(parent), name) for name in encoders.EMBEDDERS + encoders.RERANKERS}
        recorded = {name: vectors(folders[name]) for name in encoders.EMBEDDERS}
        for name in encoders.RERANKERS:
            recorded[name] = (verdicts if "qwen3" in name else logits)(folders[name])
        for name in folders.keys() - {"bert-bare", "bert-modules"}:
            convert(llama_cpp, folders[name])
    recorded |= {name: vectors(name) for name in (encoders.MINILM, encoders.E5, encoders.MULTILINGUAL)}
    recorded[encoders.MS_MARCO] = logits(encoders.MS_MARCO)
    np.savez_compressed(OUT / "references.npz", **{Path(name).name: values for name, values in recorded.items()})


if __name__ == "__main__":
    main(sys.argv[1])
