"""How much of Redis a batch of 50,000 lines holds, from its upload to its end.

    python -m bench.batch_memory [--lines 50000]

Sapling writes one token for each line, so that the queue is all the work. It fails if a line has no result, or if the
batch passes its bound: the files as they are charged, and a window of jobs.
"""

import argparse
import json
import sys
import tempfile
import time

import openai

from bonsaiq.api.batches.run import WINDOW_BYTES, WINDOW_JOBS
from bonsaiq.queue.keys import OWN_PREFIX
from tests.api.batches.calls import jsonl, line, start
from tests.support.redis_server import RedisServer
from tests.support.service import Serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lines", type=int, default=50_000)
    count = parser.parse_args().lines
    content = jsonl(*(line(number, prompt=f"Day {number}", max_tokens=1) for number in range(count)))

    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        Serve("--redis-url", redis.url, "--data-dir", folder, "--threads", 1, "--slots", 8, "--ctx-size", 256) as serve,
    ):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{serve.url}/v1", api_key="none", http_client=http_client)
        before = redis.client.info("memory")["used_memory"]
        batch, most_jobs, most_bytes, files = start(client, content), 0, 0, 0
        while batch.status in ("validating", "in_progress"):
            time.sleep(1)
            batch = client.batches.retrieve(batch.id)
            files = int(redis.client.hget(f"{OWN_PREFIX}shelf_space", "*"))
            most_jobs = max(most_jobs, redis.client.zcard(f"{OWN_PREFIX}jobs:default"))
            most_bytes = max(most_bytes, redis.client.info("memory")["used_memory"] - before - files)
            print(f"\r{batch.request_counts.completed:,} lines, {most_bytes:,} bytes", end="", file=sys.stderr)
        output = client.files.content(batch.output_file_id).content

    print(f"\nfiles: {len(content) + len(output):,} bytes, which take {files:,} of Redis")
    print(f"beside them, at most: {most_jobs} jobs and {most_bytes:,} bytes")
    is_whole = [json.loads(row)["custom_id"] for row in output.splitlines()] == list(map(str, range(count)))
    if not (is_whole and most_jobs <= WINDOW_JOBS and most_bytes <= WINDOW_BYTES):
        sys.exit("The batch lost a line, or passed its bound.")


if __name__ == "__main__":
    main()
