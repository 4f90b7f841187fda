"""Record llama.cpp's ids for test_vocabulary.py: python -m tests.models.record_token_ids PYTHON_WITH_LLAMA_CPP"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.models.vocabularies import RECORDED_IDS, VOCABULARIES, text_for, write_vocabulary

PEER = """
import json, sys, llama_cpp
for path, text in json.load(sys.stdin).items():
    tokenize = llama_cpp.Llama(path, vocab_only=True, verbose=False).tokenize
    special, plain = (tokenize(text.encode(), add_bos=False, special=flag) for flag in (True, False))
    ids = {"special": special, "plain": plain, "add_bos": bool(tokenize(b"", add_bos=True))}
    print(json.dumps(ids, separators=(",", ":")))
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        texts = {str(write_vocabulary(Path(folder, name), name)): text_for(name) for name in VOCABULARIES}
        ids = subprocess.check_output([sys.argv[1], "-c", PEER], input=json.dumps(texts), text=True).splitlines()
    lines = [f"{json.dumps(name)}: {line}" for name, line in zip(VOCABULARIES, ids, strict=True)]
    RECORDED_IDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
