"""Short ways to run a batch through the `openai` client."""

import json

from tests.support.redis_server import wait_until


def jsonl(*records):
    return b"".join(record if isinstance(record, bytes) else json.dumps(record).encode() + b"\n" for record in records)


def line(custom_id, url="/v1/completions", **body):
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": {"max_tokens": 3, **body}}


def start(client, content, endpoint="/v1/completions", completion_window="24h", **fields):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **fields
    )


def await_batch(client, batch, condition=lambda batch: batch.status in ("completed", "failed", "cancelled", "expired")):
    def reached():
        latest = client.batches.retrieve(batch.id)
        return condition(latest) and latest

    return wait_until(reached, "the batch", timeout_s=120, every_s=0.1)


def rows(client, file_id):
    return [json.loads(row) for row in client.files.content(file_id).text.splitlines()] if file_id else []
