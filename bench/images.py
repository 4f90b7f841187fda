"""Times SmolVLM from an image file to the first token: through HTTP, beside transformers in process.

It fails if the target is missed, or if the two differ in the prompt's length or the first token.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from bench.servers import Server, bonsaiq_server
from tests.support import pictures
from tests.support.paths import SMOLVLM

QUESTION = "What word is this?"
# How many times as fast as transformers, in the quicker of these types.
TARGET, DTYPES = 1.5, ("bfloat16", "float32")

Run = dict[str, Any]


def make_file(size: tuple[int, int], number: int) -> bytes:
    """A JPEG of a word on grain, which costs as much to decode and pack as a photograph. No two share a tile."""
    picture = Image.blend(pictures.noise(*size, number), Image.new("RGB", size, "white"), 0.85)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), pictures.WORD, "black", anchor="mm", font_size=size[0] / 8)
    file: bytes = pictures.saved(picture, "JPEG", quality=90)
    return file


def ask(server: Server, file: bytes, detail: str) -> Run:
    messages = pictures.chat(pictures.image_part(file, detail=detail), QUESTION)
    body = {"messages": messages, "max_tokens": 1, "temperature": 0, "stream_options": {"include_usage": True}}
    stream = server.stream("/v1/chat/completions", body)
    deltas = ((at, choice["delta"]) for at, event in stream.events for choice in event["choices"])
    at, text = next((at, delta["content"]) for at, delta in deltas if delta.get("content"))
    return {
        "seconds": at - stream.sent_at,
        "prompt_tokens": stream.events[-1][1]["usage"]["prompt_tokens"],
        "text": text,
    }


def run_peer(python: Path, dtype: str, threads: int, files: list[bytes]) -> list[Run]:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch) / f"{number}.jpg" for number in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        words = [Path(__file__).with_name("images_peer.py"), SMOLVLM, dtype, threads, QUESTION, *paths]
        # -P, since this folder has modules with the names of others.
        done = subprocess.run([python, "-P", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"transformers failed:\n{done.stderr[-2000:]}")
    runs: list[Run] = json.loads(done.stdout.splitlines()[-1])
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", type=Path, required=True, help="has torch, transformers and pillow")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--images", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    # The first warms each engine up, as one tile.
    files = [make_file(tuple(options.size), number) for number in range(1 + options.images)]
    with bonsaiq_server(SMOLVLM, "--threads", options.threads) as server:
        ask(server, files[0], "low")
        ours = [ask(server, file, "auto") for file in files[1:]]
    peers = {dtype: run_peer(options.torch_python, dtype, options.threads, files) for dtype in DTYPES}

    def median_s(runs: list[Run]) -> float:
        return statistics.median(float(run["seconds"]) for run in runs)

    def results(runs: list[Run]) -> list[tuple[int, str]]:
        return [(run["prompt_tokens"], run["text"].strip()) for run in runs]

    print("{}x{} pixels,".format(*options.size), f"{ours[0]['prompt_tokens']} tokens, {options.threads} threads")
    checks = {f"bonsaiq: {median_s(ours):.2f} s, with transformers' tokens": results(ours) == results(peers["float32"])}
    for dtype, runs in peers.items():
        ratio = median_s(runs) / median_s(ours)
        line = f"transformers, {dtype}: {median_s(runs):.2f} s; we are {ratio:.2f} times as fast (target {TARGET})"
        checks[line] = ratio >= TARGET
    for line, is_met in checks.items():
        print("met   " if is_met else "MISSED", line)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
