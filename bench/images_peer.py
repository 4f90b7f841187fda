"""Times transformers from an image file to the first token. It runs in the peer's Python, and imports nothing of ours.

python images_peer.py FOLDER DTYPE THREADS QUESTION WARM_UP_IMAGE IMAGE...
"""

import io
import json
import sys
import time
from pathlib import Path

import torch
import transformers
from PIL import Image


def main(folder: str, dtype: str, threads: str, question: str, *paths: str) -> None:
    torch.set_num_threads(int(threads))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    runs = []
    for number, path in enumerate(paths):
        file, began = io.BytesIO(Path(path).read_bytes()), time.perf_counter()
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(file)], do_image_splitting=number > 0, return_tensors="pt")
        [tokens] = model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
        seconds = time.perf_counter() - began
        runs.append({"seconds": seconds, "prompt_tokens": len(tokens) - 1, "text": processor.decode(tokens[-1:])})
    print(json.dumps(runs[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
