"""Record llama.cpp's ids for test_vocabulary.py: python -m tests.models.record_token_ids PATH/TO/llama-tokenize"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.models.vocabularies import MIXED_TEXT, RECORDED_IDS, VOCABULARIES, write_model


def llama_cpp_ids(program, path, *flags):
    command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--no-bos", "--log-disable", *flags]
    return json.loads(subprocess.run(command, input=MIXED_TEXT.encode(), capture_output=True, check=True).stdout)


def main():
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name in VOCABULARIES:
            path = write_model(Path(folder) / f"{name}.gguf", name)
            ids = {
                "special": llama_cpp_ids(sys.argv[1], path),
                "plain": llama_cpp_ids(sys.argv[1], path, "--no-parse-special"),
            }
            lines.append(f"{json.dumps(name)}: {json.dumps(ids, separators=(',', ':'))}")
    RECORDED_IDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
